"""Initialize Hydra over `conf/` and the user's config directory, and translate its errors."""

import difflib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError, safe_load

from lmaudit.cli.yaml_limits import check_yaml_limits
from lmaudit.errors import UserError
from lmaudit.specs import (
    CONF_DIR,
    CorpusSpec,
    LoggerSpec,
    ModelSpec,
    OptimizerSpec,
    ProtocolSpec,
    Spec,
    StudySpec,
    TokenizerSpec,
    TrainerSpec,
)
from lmaudit.specs.check import CheckSpec
from lmaudit.specs.compare import CompareSpec
from lmaudit.specs.export import ExportSpec
from lmaudit.specs.intrinsic import IntrinsicInputs, IntrinsicSpec
from lmaudit.specs.leaderboard import LeaderboardSpec
from lmaudit.specs.overrides import quote_value
from lmaudit.specs.search import SearchSpec
from lmaudit.specs.study import FinalTestSpec

GROUPS = (
    CorpusSpec,
    TokenizerSpec,
    ModelSpec,
    ProtocolSpec,
    OptimizerSpec,
    TrainerSpec,
    LoggerSpec,
    StudySpec,
)
COMMAND_SPECS: dict[str, tuple[type[Spec], ...]] = {
    "check": (CheckSpec,),
    "export": (ExportSpec,),
    "intrinsic": (IntrinsicInputs, IntrinsicSpec),
    "leaderboard": (LeaderboardSpec,),
    "compare": (CompareSpec,),
    "search": (SearchSpec,),
    "final-test": (FinalTestSpec,),
}
"""The specs whose defaults are a command's top-level settings. Its config names `COMMAND_defaults`."""
CUSTOM_SOURCE_HINTS = {
    "tokenizer": " For a file or a Hub id, write tokenizer=pretrained tokenizer.source=...",
    "corpus": " For your own text, write corpus=files corpus.path=...",
    "study": " For your own, save it as DIR/study/NAME.yaml, and write --config-dir DIR study=NAME.",
}
EXAMPLES = {"study.arms": ", such as `arms: {raw: {tokenizer: raw}, gpt2: {tokenizer: gpt2}}`"}
CONFIG_ERRORS = (HydraException, OmegaConfBaseException, YAMLError)
MAX_REQUEUES = 50
"""The default of `hydra.launcher.max_num_timeout`, in place of 0."""


@contextmanager
def open_hydra(command: str, config_dir: Path | None, overrides: Sequence[str]) -> Iterator[Hydra]:
    """Yield a Hydra instance for `command`. `hydra.main` is not used, since it discards the jobs' results."""
    version.setbase("1.3")
    for spec in GROUPS:
        ConfigStore.instance().store(name=f"{spec.group}_settings", node={spec.group: spec.defaults()})
    defaults = {
        name: value for spec in COMMAND_SPECS.get(command, ()) for name, value in spec.defaults().items()
    }
    ConfigStore.instance().store(name=f"{command}_defaults", node=defaults)
    search_path = create_config_search_path(str(CONF_DIR))
    # Creating the search path has registered the installed launchers.
    if slurm_launcher := ConfigStore.instance().repo["hydra"]["launcher"].get("submitit_slurm.yaml"):
        slurm_launcher.node.max_num_timeout = MAX_REQUEUES
    if config_dir is not None:
        _check_config_dir(config_dir, overrides)
        search_path.prepend("command-line", f"file://{config_dir.resolve()}", SearchPathQuery("schema"))
    try:
        yield Hydra.create_main_hydra2(command, search_path)
    finally:
        GlobalHydra.instance().clear()


def _check_config_dir(config_dir: Path, overrides: Sequence[str]) -> None:
    if not config_dir.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a directory.")
    for built_in in sorted(CONF_DIR.rglob("*.yaml")):
        user_file = config_dir / built_in.relative_to(CONF_DIR)
        if user_file.exists() and not user_file.samefile(built_in):
            raise UserError(
                f"{user_file} has the name of a built-in config, which would hide it. Rename the file."
            )
    named = set(re.findall(r"[\w.-]+", " ".join(overrides)))
    for spec_class in GROUPS:
        for path in sorted((config_dir / spec_class.group).glob("*.yaml")):
            if path.stem in named:
                _check_preset(spec_class, path)


def _check_preset(spec_class: type[Spec], path: Path) -> None:
    """Raise UserError if the preset at `path` is not UTF-8 YAML with the structure of `spec_class`."""
    try:
        text = path.read_bytes().decode()
        check_yaml_limits(path, text)
        values = safe_load(text) or {}
    except (UnicodeDecodeError, YAMLError) as error:
        raise UserError(f"{path} must be YAML, saved as UTF-8: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold its settings as `name: value` lines.")
    for name, default in spec_class.defaults().items():
        if {type(default), type(values.get(name))} == {dict, list}:
            form = "a list" if isinstance(default, list) else "`name: value` pairs and not a list"
            raise UserError(
                f"In {path}, {name} takes {form}{EXAMPLES.get(f'{spec_class.group}.{name}', '')}."
            )


def quote_override(key: str, value: str) -> str:
    """Return an override that sets `key` to the string `value`, whatever characters it holds."""
    return f"{key}={quote_value(value)}"


def check_overrides(overrides: Sequence[str], multirun: bool) -> None:
    """Raise UserError, with the quoted form, for any of `overrides` that Hydra's grammar rejects."""
    for override in overrides:
        key, equals, value = override.partition("=")
        quoted = shlex.quote(quote_override(key, value))
        if value.startswith("[") and value.endswith("]"):
            items = (quote_value(item.strip(" '\"")) for item in value[1:-1].split(","))
            quoted = shlex.quote(f"{key}=[{','.join(items)}]")
        try:
            (parsed,) = OverridesParser.create().parse_overrides([override])
        except RecursionError:
            raise UserError(f"The value of {key} is nested too deeply. Flatten it.") from None
        except HydraException:
            if not equals:
                raise UserError(f"'{override}' is not an override. Write settings as name=value.") from None
            raise UserError(f"Hydra needs quotes in {override}. Write it as: {quoted}") from None
        if parsed.is_sweep_override() and not multirun:
            raise UserError(f"{override} lists several values. Add -m to run each, or write one as: {quoted}")


def check_additions(hydra: Hydra, command: str, overrides: Sequence[str]) -> None:
    """Raise UserError for an unknown top-level `+name=value`. Specs reject those within a group."""
    for name in (
        re.split("[=./@]", override.lstrip("+"))[0] for override in overrides if override.startswith("+")
    ):
        settings = get_command_settings(hydra, command)
        if name not in settings and name not in hydra.config_loader.list_groups(""):
            raise UserError(_format_unknown_setting(name, settings))


def get_command_settings(hydra: Hydra, command: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    settings: Any = OmegaConf.to_container(hydra.compose_config(command, list(overrides), RunMode.RUN))
    return {name: value for name, value in settings.items() if name != "hydra"}


def format_config_error(error: Exception, settings: Mapping[str, Any]) -> str:
    """Return the message for Hydra's `error`, given the command's default `settings`."""
    text = str(error).split("Config search path:")[0].strip()
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, option = re.findall(r"^((?:hydra/)?[^/]*)/?(.*)", error.missing_cfg_file)[0]
        hint = CUSTOM_SOURCE_HINTS.get(group, "")
        return f"There is no {group} '{option}'. Choose from: {', '.join(error.options)}.{hint}"
    if unknown := re.match(r"Could not override '([^']+)'", text):
        return _format_unknown_setting(unknown[1], settings)
    if clash := re.match(r"Error merging override (\S+?)=[\[{]", text):
        return f"{clash[1]} does not take a value of that form. --help shows the form of each setting."
    return text


def _format_unknown_setting(name: str, settings: Mapping[str, Any]) -> str:
    close_matches = difflib.get_close_matches(name, list(_iter_setting_names(settings)), n=1)
    hint = f"Did you mean {close_matches[0]}? " if close_matches else ""
    return f"{name} is not a setting of this command. {hint}--help lists the settings."


def _iter_setting_names(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in settings.items():
        yield f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _iter_setting_names(value, f"{prefix}{name}.")
