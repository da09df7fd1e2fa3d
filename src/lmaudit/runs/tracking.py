"""The wandb client. wandb only mirrors the local record, so none of its errors may fail a run."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

lazy import wandb
lazy from wandb.sdk.lib.wbauth import authenticate_session

from lmaudit.progress import log
from lmaudit.specs import LoggerSpec
from lmaudit.store import Store

SETTINGS: dict[str, Any] = {
    "silent": True,
    "finish_timeout_raises": True,
    # Only what is logged leaves this machine: the console could quote the corpus in an error.
    "console": "off",
    "save_code": False,
    "disable_git": True,
    "x_save_requirements": False,
    # The system monitor can ask a cloud's metadata service about the machine.
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
}
# In seconds. The variables WANDB_INIT_TIMEOUT and WANDB_FINISH_TIMEOUT override them.
TIMEOUTS = {"init_timeout": 30, "finish_timeout": 60}
DEFAULT_PROJECT = "lmaudit"

_unreachable_servers: set[str] = set()
"""Not tried again by this process, since every run of a sweep would wait for the timeout."""


def get_destination(logger: LoggerSpec) -> tuple[str | None, str]:
    """Return the entity and project: from `logger`, else from wandb's variables, else the defaults."""
    return (
        logger.entity or os.environ.get("WANDB_ENTITY"),
        logger.project or os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
    )


def generate_run_id() -> str:
    return secrets.token_hex(8)


class Tracker:
    """One wandb run. After an error it logs one warning and ignores further calls."""

    def __init__(self, logger: LoggerSpec, store: Store) -> None:
        self.logger, self.store = logger, store
        self.run: Any = None
        self.next_step = 0

    def start(
        self, run_id: str, name: str, job_type: str, group: str, config: Mapping[str, Any], next_step: int = 0
    ) -> None:
        """Create or resume the run `run_id`. `log_row` then ignores the steps that the run already has.

        Offline, those are the steps before `next_step`. Online, the server reports them.
        """
        if self.logger.kind == "none":
            return
        with self._catch_errors():
            # Read on import; wandb would otherwise send telemetry even from an offline run.
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            self.run = self._open_run(
                id=run_id,
                name=name,
                job_type=job_type,
                group=self.logger.run_group or group,
                tags=self.logger.tags or None,
                config=dict(config),
            )
            self.run.define_metric("*", step_metric="updates")
            self.next_step = next_step if self.run.offline else self.run.step

    def _open_run(self, **options: Any) -> Any:
        entity, project = get_destination(self.logger)
        timeouts = {
            name: float(os.environ.get(f"WANDB_{name.upper()}", value)) for name, value in TIMEOUTS.items()
        }
        init_run = partial(
            wandb.init,
            entity=entity,
            project=project,
            dir=self.store.root,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(**SETTINGS | timeouts),
            **options,
        )
        session = wandb.setup().settings
        mode: Any = wandb.Settings(mode=os.environ.get("WANDB_MODE") or session.mode).mode
        if mode != "online":
            return init_run(mode=mode)
        server = session.base_url
        # Unlike wandb.login, this also finds the credentials while the caller has a run open.
        if (
            self.logger.mode == "auto"
            and server not in _unreachable_servers
            and authenticate_session(host=server, source="lmaudit", prompt=False)
        ):
            try:
                run = init_run(mode="online")
            except (wandb.Error, TimeoutError) as error:
                _unreachable_servers.add(server)
                # A failed init leaves its run id registered, which would reject the offline run.
                wandb.setup().ensure_service().inform_finish(options["id"])
                log.warning(
                    "wandb could not start a run on %s (%s). Logging offline; upload with `wandb sync %s`.",
                    *(server, str(error).partition("\n")[0], self.store.root / "wandb" / "offline-run-*"),
                )
            else:
                log.info("wandb: %s", run.url)
                return run
        return init_run(mode="offline")

    def log_row(self, step: int, values: Mapping[str, Any], *, commit: bool) -> None:
        """Add `values` to the history row `step`. The row is sent on `commit`, or with the next step."""
        if self.run and step >= self.next_step:
            with self._catch_errors():
                self.run.log(dict(values), step=step, commit=commit)

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        if self.run:
            with self._catch_errors():
                data = [list(row) for row in rows]
                self.run.log({name: wandb.Table(columns=list(columns), data=data, allow_mixed_types=True)})

    def finish(self, summary: Mapping[str, Any] | None) -> bool:
        """Close the run, as failed if `summary` is None. Return whether wandb recorded a finished run."""
        is_recorded = False
        if self.run:
            with self._catch_errors():
                is_enabled = not self.run.disabled
                self.run.summary.update(dict(summary or {}))
                self.run.finish(exit_code=int(summary is None))
                is_recorded = is_enabled and summary is not None
            self.run = None
        return is_recorded

    @contextmanager
    def _catch_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            log.warning(
                "wandb failed (%s). Continuing without it; the results are in %s.", error, self.store.root
            )


def log_tables(
    name: str,
    tables: Mapping[str, tuple[Sequence[str], Sequence[Sequence[Any]]]],
    logger: LoggerSpec,
    store: Store,
) -> None:
    """Send a study's tables, each as (columns, rows), to a wandb run in the study's group."""
    tracker = Tracker(logger, store)
    tracker.start(generate_run_id(), name, "study", name, {"study_name": name})
    for title, (columns, rows) in tables.items():
        tracker.log_table(title, columns, rows)
    tracker.finish({})
