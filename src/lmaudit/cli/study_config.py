"""From a command line to a `Study`, and back to the command that reproduces it."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from yaml import safe_load

from lmaudit.analysis.study import GROUPS, expand_study, load_preset
from lmaudit.cli.config import CONFIG_ERRORS, format_config_error, quote_override
from lmaudit.cli.job import Job
from lmaudit.comparison.design import Study
from lmaudit.errors import UserError
from lmaudit.specs import Spec
from lmaudit.specs.study import Settings, StudySpec, flatten_settings


def parse_overrides(job: Job) -> dict[str, Any]:
    """Return the command line's overrides by name, with their values as Hydra parses them."""
    parsed = OverridesParser.create().parse_overrides(list(job.overrides))
    return {override.key_or_group: override.value() for override in parsed}


def compose_study(job: Job) -> Study:
    """Return the study of `job`, under its overrides."""
    option = parse_overrides(job).get("study")
    if isinstance(option, list):
        raise UserError("study takes one name here. To run several, write: -m study=headline,budget")
    spec = job.parse_spec(StudySpec)
    if spec.name == StudySpec.defaults()["name"] and isinstance(option, str):
        spec = spec.replace(name=option)
    overrides = _collect_run_overrides(job)

    def resolve_preset(group: str, option: str) -> Spec:
        if overrides.get(group) == option:
            return job.parse_spec(GROUPS[group])
        if option in GROUPS[group].presets() or "/" in option or "." in option:
            return load_preset(group, option)
        try:
            composed = Job(job.command, {}, ()).with_overrides([quote_override(group, option)])
        except CONFIG_ERRORS as error:
            raise UserError(format_config_error(error, {})) from None
        return composed.parse_spec(GROUPS[group])

    return expand_study(spec, overrides, resolve_preset)


def _collect_run_overrides(job: Job) -> Settings:
    """Return the run settings that the command line or one of the user's config files names."""
    # Unlike the global loader's, these sources include `hydra.searchpath`.
    sources, search_path = HydraConfig.get().runtime.config_sources, ConfigSearchPathImpl()
    for source in sources:
        search_path.append(source.provider, f"{source.schema}://{source.path}")
    defaults = ConfigLoaderImpl(search_path).compute_defaults_list(
        job.command, list(job.overrides), RunMode.RUN
    )
    directories = [
        Path(source.path) for source in sources if source.schema == "file" and source.provider != "main"
    ]
    names = set(flatten_settings(parse_overrides(job)))
    for default in defaults.defaults:
        config_path = str(default.config_path)
        paths = [path for directory in directories if (path := directory / f"{config_path}.yaml").exists()]
        # A preset of a group is a choice, not a set of overrides.
        if paths and config_path.rpartition("/")[0] not in GROUPS:
            prefix = f"{default.package}." if default.package else ""
            names |= flatten_settings(safe_load(paths[0].read_bytes()) or {}, prefix).keys()
    choices = defaults.overrides.override_choices
    overrides: Settings = {group: str(choices[group]) for group in GROUPS if group in choices}
    for group in GROUPS.keys() & job.config.keys():
        settings = flatten_settings(job.config[group], f"{group}.")
        overrides |= {key: value for key, value in settings.items() if key in names}
    return overrides


def format_command_line(job: Job, overrides: Sequence[str] = ()) -> str:
    """Return the command of `job` plus `overrides`, without the settings that only change its output."""
    kept = [item for item in job.overrides if item.partition("=")[0] not in ("json", "dry_run", "go")]
    sources = [
        source for source in HydraConfig.get().runtime.config_sources if source.provider == "command-line"
    ]
    flags = [argument for source in sources for argument in ("--config-dir", source.path)]
    return shlex.join(["lmaudit", job.command, *kept, *overrides, *flags])
