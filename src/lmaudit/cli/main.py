"""`lmaudit COMMAND OVERRIDES`: compose the jobs, run them, and print their results or one error.

A command is a module here with `run(job) -> Result`, and a file of the same name in `conf/`. It may also
have `summarize(results, labels)`, which replaces the separate views of a sweep.
"""

import argparse
import atexit
import gc
import json
import signal
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lmaudit.cli.config import (
    CONFIG_ERRORS,
    GROUPS,
    check_additions,
    check_overrides,
    format_config_error,
    get_command_settings,
    open_hydra,
)
from lmaudit.cli.job import Job, Result
from lmaudit.cli.launch import run_sweep
from lmaudit.cli.messages import format_job_failure, log_to_stderr
from lmaudit.cli.string_settings import Schema, check_config_files, quote_strings
from lmaudit.cli.watchdog import start_watchdog
from lmaudit.errors import Interrupted, UserError, format_error
from lmaudit.lm.distributed import is_main_process
from lmaudit.report.terminal import escape_control_characters, print_view
from lmaudit.specs import Spec

COMMANDS = {
    "compare": "say which tokenizer to train with, and how sure that is",
    "search": "find a tokenizer that beats the usual default on your text",
    "train": "train one language model and report its LM-BPB",
    "evaluate": "score a finished run or a pretrained model on other text",
    "corpus": "build or verify the manifest of a corpus",
    "fit": "fit a tokenizer",
    "intrinsic": "measure tokenizers without a language model",
    "mdl": "choose a vocabulary size by minimum description length",
    "study": "train what a study lacks, analyse it and write its report",
    "report": "write a report from the runs in output_dir",
    "final-test": "score frozen claims once on the sealed test text",
    "leaderboard": "rank existing tokenizers on a suite of domains",
    "check": "find a tokenizer's unreachable, unseen and suspicious types",
    "export": "write a tokenizer or a run's best checkpoint as a Hugging Face directory",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run `argv` and return the exit status. With None, run `sys.argv` as the whole job of this process."""
    args = _build_parser().parse_intermixed_args(argv)
    if args.command is None:
        _build_parser().print_help()
        return 0
    # Importing torch or Numba makes so many objects that collecting them, on the way and at exit, takes long.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_collection)
    if argv is None and not args.help:
        start_watchdog()
    previous = signal.signal(signal.SIGTERM, _raise_interrupted)
    try:
        return _run_command(args)
    except BrokenPipeError:
        # The reader of standard output, such as `head`, has closed it.
        return 1
    except (UserError, OSError) as error:
        return _report_failure(format_error(error), 1)
    except (KeyboardInterrupt, Interrupted) as interruption:
        status = 128 + (signal.SIGTERM if isinstance(interruption, Interrupted) else signal.SIGINT)
        return _report_failure("Interrupted. The same command goes on from what was saved.", status)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lmaudit",
        usage="lmaudit COMMAND [name=value ...] [-m] [--config-dir DIR]",
        description="commands:\n" + "\n".join(f"  {name:<13}{job}" for name, job in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument("command", nargs="?", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-h", "--help", action="store_true", help="show a command's options and settings")
    parser.add_argument("-m", "--multirun", action="store_true", help="run every combination of name=a,b,c")
    parser.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="add your own config directory")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and stop")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    parser.add_argument("--version", action="version", version=f"lmaudit {version('lmaudit')}")
    return parser


def _run_command(args: argparse.Namespace) -> int:
    command, overrides = args.command, list(args.overrides)
    multirun = args.multirun or "hydra.mode=MULTIRUN" in overrides
    check_overrides(overrides, multirun)
    schema = build_schema(command)
    overrides = [quote_strings(override, schema) for override in overrides]
    with open_hydra(command, args.config_dir, overrides) as hydra:
        if args.config_dir:
            check_config_files(args.config_dir, overrides, schema)
        try:
            check_additions(hydra, command, overrides)
            if args.help:
                print(_format_help(hydra, command, overrides))
                return 0
            if args.cfg:
                hydra.show_cfg(command, overrides, args.cfg, None, args.resolve)
                return 0
            task = partial(_run_job, command)
            with log_to_stderr():
                if multirun:
                    jobs = run_sweep(hydra, command, task, overrides)
                else:
                    jobs = [hydra.run(command, task, overrides)]
        except CONFIG_ERRORS as error:
            raise UserError(format_config_error(error, get_command_settings(hydra, command))) from None
    if not is_main_process():
        return int(any(job.return_value.failure for job in jobs))
    return _print_results(command, jobs, multirun)


def build_schema(command: str) -> Schema:
    """Return the schema of `command`, whose top-level settings are the fields of its module's specs."""

    def load_command_specs() -> list[type[Spec]]:
        members = vars(_import_command(command)).values()
        return [member for member in members if isinstance(member, type) and issubclass(member, Spec)]

    return Schema({spec.group: spec for spec in GROUPS}, load_command_specs)


def _run_job(command: str, config: DictConfig) -> Result:
    """Return the result of one job, with a user's error as its `failure`. Launchers call this remotely."""
    with log_to_stderr():
        try:
            job = Job.from_config(command, config, list(HydraConfig.get().overrides.task))
            result: Result = _import_command(command).run(job)
        except (UserError, OSError, OmegaConfBaseException) as error:
            return Result({}, failure=format_job_failure(error))
    return result


def _print_results(command: str, jobs: Sequence[Any], multirun: bool) -> int:
    results: list[Result] = [job.return_value for job in jobs]
    finished = [result for result in results if result.data]
    if jobs[0].cfg.json:
        entries = [result.data | ({"error": result.failure} if result.failure else {}) for result in results]
        if multirun:
            listed = [{"overrides": job.overrides} | entry for job, entry in zip(jobs, entries, strict=True)]
            print(json.dumps({"jobs": listed}, default=str, allow_nan=False))
        elif finished:
            print(json.dumps(entries[0], default=str, allow_nan=False))
    elif multirun and finished and hasattr(_import_command(command), "summarize"):
        common_overrides = set.intersection(*(set(job.overrides) for job in jobs))
        varied = (
            [item for item in job.overrides if item not in common_overrides]
            for job in jobs
            if job.return_value.data
        )
        print_view(
            _import_command(command).summarize(finished, [" ".join(items) for items in varied]), sys.stdout
        )
    else:
        for job, result in zip(jobs, results, strict=True):
            if result.view:
                print_view(
                    [f"\n{' '.join(job.overrides)}", *result.view] if multirun else result.view, sys.stdout
                )
    failures = [
        f"{' '.join(job.overrides)}: {result.failure}" if multirun else result.failure
        for job, result in zip(jobs, results, strict=True)
        if result.failure
    ]
    return _report_failure("\n".join(failures), 1) if failures else 0


def _format_help(hydra: Any, command: str, overrides: list[str]) -> str:
    settings = get_command_settings(hydra, command, overrides)
    groups = ((name, hydra.config_loader.get_group_options(name)) for name in settings)
    options = "".join(f"  {name}: {', '.join(choices)}\n" for name, choices in groups if choices)
    parser = _build_parser()
    parser.usage = str(parser.usage).replace("COMMAND", command)
    parser.description = f"{COMMANDS[command][0].upper()}{COMMANDS[command][1:]}."
    groups_help = f"\ngroups (choose with group=option):\n{options}" if options else ""
    settings_help = f"\nsettings (change with a.b=value):\n{OmegaConf.to_yaml(settings)}"
    return parser.format_help() + groups_help + settings_help


def _import_command(command: str) -> ModuleType:
    return import_module(f"lmaudit.cli.{command.replace('-', '_')}")


def _skip_final_collection() -> None:
    """Freeze the heap at exit, unless Triton is loaded: its bindings report uncollected objects as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def _raise_interrupted(*_: object) -> None:
    raise Interrupted


def _report_failure(message: str, status: int) -> int:
    print(f"lmaudit: {escape_control_characters(message)}", file=sys.stderr)
    return status
