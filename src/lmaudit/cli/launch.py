"""Run sweeps, and the preparation and the trainings of a study, through the selected Hydra launcher."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from lmaudit.cli.job import Job, Result
from lmaudit.cli.messages import log_to_stderr
from lmaudit.errors import UserError, format_error
from lmaudit.progress import log
from lmaudit.specs import LoggerSpec, TrainerSpec
from lmaudit.store import Store
lazy from lmaudit.cli.submission import SubmititLauncher
lazy from lmaudit.lm.hardware import find_hardware
lazy from lmaudit.runs import Outcome, Request, run_sequentially

type Trainings = Sequence[Sequence[Request]]
_SUBMITIT_PACKAGE = "hydra_plugins.hydra_submitit_launcher"


def run_sweep(
    hydra: Hydra, command: str, task: Callable[[DictConfig], Result], overrides: list[str]
) -> list[JobReturn]:
    """Do what `hydra.multirun` does, but with a failed `Result` for a submitted job that died."""
    config = hydra.compose_config(command, overrides, RunMode.MULTIRUN, with_log_configuration=True)
    callbacks = Callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=command)
    sweeper: Any = Plugins.instance().instantiate_sweeper(
        config=config, hydra_context=HydraContext(hydra.config_loader, callbacks), task_function=task
    )
    sweeper.launcher = _wrap_launcher(sweeper.launcher, lambda error: Result({}, failure=str(error)))
    batches = sweeper.sweep(arguments=OmegaConf.to_container(config.hydra.overrides.task))
    callbacks.on_multirun_end(config=config, config_name=command)
    return list(chain(*batches))


def prepare_on_slurm(
    job: Job,
    run_command: Callable[[Job], Result],
    list_trainers: Callable[[Job], Sequence[TrainerSpec]] = lambda job: [job.run_spec.trainer],
) -> Job:
    """Fill the caches of `job` in one Slurm job, which runs it with `dry_run=true`, unless that was done.

    Return `job` with the precision of that node, if one of its trainers has `precision=auto`. Under another
    launcher, return `job` unchanged.
    """
    if not _uses_slurm():
        return job
    auto_trainer = next((trainer for trainer in list_trainers(job) if trainer.precision == "auto"), None)
    launcher_settings: Any = HydraConfig.get().launcher

    def submit_preparation(directory: Path) -> None:
        log.info("Reading the text, fitting and encoding in a Slurm job.")
        task = partial(_prepare_job, job, run_command, auto_trainer)
        (result,) = _launch_jobs(job, task, 1, ["hydra.launcher.nodes=1", "hydra.launcher.tasks_per_node=1"])
        if isinstance(result, UserError):
            raise result
        (directory / "overrides").write_text(" ".join(result))

    cache_key_fields = {
        "config": {
            name: value for name, value in job.config.items() if name not in ("json", "logger", "dry_run")
        },
        "nodes": {
            name: str(launcher_settings[name])
            for name in ("partition", "constraint", "gres", "gpus_per_node")
        },
    }
    directory = job.store.get_or_build("cache/prepared", cache_key_fields, submit_preparation)
    return job.with_overrides((directory / "overrides").read_text().split())


def _prepare_job(
    job: Job, run_command: Callable[[Job], Result], auto_trainer: TrainerSpec | None, _: DictConfig
) -> list[str] | UserError:
    with log_to_stderr():
        try:
            overrides = [f"trainer.precision={find_hardware(auto_trainer).precision}"] if auto_trainer else []
            run_command(job.with_overrides([*overrides, "dry_run=true"]))
        except (UserError, OSError) as error:
            return UserError(format_error(error))
    return overrides


def launch_trainings(job: Job, trainings: Trainings) -> list[Outcome]:
    """Launch one job for each of `trainings`, so that each of its budgets continues the last."""
    requests, logger = list(chain(*trainings)), job.parse_spec(LoggerSpec)
    if HydraConfig.get().runtime.choices["hydra/launcher"] == "basic":
        return run_sequentially(requests, job.store, logger)
    results = _launch_jobs(job, partial(_run_launched, trainings, job.store, logger), len(trainings))
    return [
        outcome
        for training, result in zip(trainings, results, strict=True)
        for outcome in ([result] * len(training) if isinstance(result, UserError) else result)
    ]


def _run_launched(
    trainings: Trainings, store: Store, logger: LoggerSpec, config: DictConfig
) -> list[Outcome]:
    with log_to_stderr():
        return run_sequentially(trainings[config.training], store, logger)


def _launch_jobs(
    job: Job, task: Callable[[DictConfig], Any], job_count: int, settings: Sequence[str] = ()
) -> list[Any]:
    """Return the results of `task` in `job_count` jobs; a UserError for one that died."""
    hydra = GlobalHydra.instance().hydra
    assert hydra
    overrides = [*HydraConfig.get().overrides.hydra, *settings, *job.overrides]
    launcher = Plugins.instance().instantiate_launcher(
        hydra_context=HydraContext(hydra.config_loader, Callbacks()),
        task_function=task,
        config=hydra.compose_config(job.command, overrides, RunMode.MULTIRUN),
    )
    job_overrides = [[*job.overrides, f"+training={number}"] for number in range(job_count)]
    results = _wrap_launcher(launcher, lambda error: error).launch(job_overrides, initial_job_idx=0)
    return [result.return_value for result in results]


def _wrap_launcher(launcher: Any, wrap_error: Callable[[UserError], Any]) -> Any:
    is_submitit = type(launcher).__module__.startswith(_SUBMITIT_PACKAGE)
    return SubmititLauncher(launcher, wrap_error) if is_submitit else launcher


def _uses_slurm() -> bool:
    return bool(HydraConfig.get().launcher["_target_"].endswith(".SlurmLauncher"))
