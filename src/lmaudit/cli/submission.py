"""Run the jobs of Hydra's submitit launchers, so that they survive time limits and pre-emption.

Hydra's own `launch` raises at the first failed job, and waits for ever for a killed one unless Slurm has
accounting. Here each job gives its result, or a UserError that names its log.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from omegaconf import OmegaConf
from submitit.core.utils import FailedJobError, UncompletedJobError

from lmaudit.cli.config import MAX_REQUEUES
from lmaudit.errors import Interrupted, UserError, format_error
from lmaudit.lm.preemption import STOP_FILE_VARIABLE
from lmaudit.progress import log

MAX_POLL_SECONDS = 30
RESULT_DELAY_SECONDS = 60
"""How long a network file system may hide the result of a completed job."""
_STOP_FILE = "stop-requested"
_EVICTED_STATES = {"TIMEOUT", "PREEMPTED", "NODE_FAIL"}
_FINAL_STATES = _EVICTED_STATES | {
    "COMPLETED",
    "CANCELLED",
    "FAILED",
    "OUT_OF_MEMORY",
    "BOOT_FAIL",
    "DEADLINE",
    "ENDED",
}


@dataclass(frozen=True)
class _Task:
    """What a job runs. On the scheduler's warning, training saves a checkpoint, and the job is requeued."""

    run_job: Callable[..., JobReturn]
    variables: dict[str, str | None]
    """Environment variables to set, or to remove if None."""

    def __call__(self, *args: Any) -> JobReturn:
        environment = submitit.JobEnvironment()
        stop_path, warning_signal = _get_stop_path(environment.paths), environment._usr_sig()
        if environment.global_rank == 0:
            stop_path.unlink(missing_ok=True)
        for name, value in (self.variables | {STOP_FILE_VARIABLE: str(stop_path)}).items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value

        def terminate(*_: object) -> None:
            # Slurm decides whether a terminated job is requeued, and else the submitter does.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            stop_path.touch()
            sys.exit(128 + signal.SIGTERM)

        requeue = _create_file_on_signal(stop_path, warning_signal)
        signal.signal(signal.SIGTERM, terminate)
        try:
            return self.run_job(*args)
        except Interrupted:
            # Requeuing terminates this job, which is already exiting.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            # A failed requeue must leave no result, so that the submitter resubmits the job.
            try:
                requeue(warning_signal)
            except subprocess.SubprocessError as error:
                sys.exit(f"lmaudit: {error}")
            sys.exit(0)
        finally:
            # Slurm can repeat the signal, and `terminate` would raise inside an exit handler.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def checkpoint(self, *args: Any) -> Any:
        return submitit.helpers.DelayedSubmission(self, *args)


def _create_file_on_signal(path: Path, signal_number: int) -> Any:
    """Create `path` when this process receives `signal_number`, and return the previous handler.

    Slurm signals every process of a job, which would kill spawned ranks and compile workers. So this thread
    blocks the signal, its children inherit the mask, and another thread receives it.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def watch_signals() -> None:
        while True:
            if signal_number in os.read(reader, 1024):
                path.touch()

    threading.Thread(target=watch_signals, daemon=True).start()
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    previous = signal.signal(signal_number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal_number])
    return previous


@dataclass
class _Submission:
    arguments: tuple[Any, ...]
    job: Any
    resubmission_count: int = 0
    end_time: float | None = None


class SubmititLauncher:
    """Replaces `launch` of `plugin`, an instance of one of Hydra's submitit launchers."""

    def __init__(self, plugin: Any, wrap_error: Callable[[UserError], Any]) -> None:
        """`wrap_error` gives the return value of a job that ended without one."""
        self.plugin, self.wrap_error, self.is_slurm = plugin, wrap_error, plugin._EXECUTOR == "slurm"
        self.max_requeues = plugin.params.get("max_num_timeout", MAX_REQUEUES)
        # The local executor hides every GPU, or gives all jobs the same ones. Jobs lock their own.
        variables = {} if self.is_slurm else {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
        self.task = _Task(plugin, variables)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        arguments = [
            (list(overrides), "hydra.sweep.dir", number, f"job_id_for_{number}", Singleton.get_state())
            for number, overrides in enumerate(job_overrides, initial_job_idx)
        ]
        self._warn_if_no_gpu()
        jobs = self._submit_jobs(arguments)
        pending = dict(enumerate(map(_Submission, arguments, jobs, strict=True)))
        results: dict[int, JobReturn] = {}
        start_time = query_time = time.monotonic()
        try:
            while pending:
                states = {}
                if (now := time.monotonic()) >= query_time:
                    states = self._query_states([submission.job for submission in pending.values()])
                    query_time = now + min(MAX_POLL_SECONDS, (now - start_time) / 10) * self.is_slurm
                for index, submission in list(pending.items()):
                    if result := self._poll_job(submission, states.get(submission.job.job_id)):
                        results[index] = result
                        del pending[index]
                time.sleep(0.5 * bool(pending))
        finally:
            if pending and self.is_slurm:
                log.warning(
                    "The jobs go on. To cancel them: scancel %s",
                    _format_ids([item.job for item in pending.values()]),
                )
        return [results[index] for index in sorted(results)]

    def _warn_if_no_gpu(self) -> None:
        is_auto = OmegaConf.select(self.plugin.config, "trainer.accelerator") == "auto"
        settings = ("gpus_per_node", "gpus_per_task", "gres", "additional_parameters")
        if self.is_slurm and is_auto and not any(map(self.plugin.params.get, settings)):
            log.warning("No GPU is requested, so jobs may train on CPUs. Add hydra.launcher.gpus_per_node=1.")

    def _submit_jobs(self, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        settings, cluster = dict(self.plugin.params), self.plugin._EXECUTOR
        directory = settings.pop("submitit_folder")
        settings.pop("max_num_timeout", None)
        if self.is_slurm and settings["signal_delay_s"] > 30 * settings["timeout_min"]:
            # A warning at the start of a job would arrive before its handler is installed.
            settings["signal_delay_s"] = 15 * settings["timeout_min"]
        common = BaseQueueConf.__dataclass_fields__
        try:
            executor = submitit.AutoExecutor(
                directory, cluster, **{f"{cluster}_max_num_timeout": self.max_requeues}
            )
            executor.update_parameters(
                **{name if name in common else f"{cluster}_{name}": value for name, value in settings.items()}
            )
            jobs = executor.map_array(self.task, *zip(*arguments, strict=True))
        except (RuntimeError, ValueError) as error:
            raise UserError(f"The jobs were not submitted: {str(error).strip()}") from None
        log.info(
            "Submitted %d job(s): %s. Logs are in %s",
            len(jobs),
            _format_ids(jobs),
            jobs[0].paths.folder.parent,
        )
        return jobs

    def _query_states(self, jobs: Sequence[Any]) -> dict[str, str]:
        """Return each job's state by id; nothing while Slurm's controller does not answer."""
        if not self.is_slurm:
            return {job.job_id: "ENDED" if job.done() else "RUNNING" for job in jobs}
        command = ["squeue", "--me", "--all", "--array", "--states=all", "--noheader", "--format=%i %T"]
        # A user's SQUEUE_PARTITION or SQUEUE_NAMES would hide jobs.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        listing = subprocess.run(command, env=variables, capture_output=True, text=True)
        if listing.returncode:
            return {}
        states = dict(line.partition(" ")[::2] for line in listing.stdout.splitlines())
        return {job.job_id: states.get(job.job_id, "ENDED") for job in jobs}

    def _poll_job(self, submission: _Submission, state: str | None) -> JobReturn | None:
        """Return the job's result, or None if it is unfinished. An evicted job is resubmitted."""
        job = submission.job.task(0) if submission.job.num_tasks > 1 else submission.job
        if job.paths.result_pickle.exists():
            try:
                result: JobReturn = job.result()
            except FailedJobError as error:
                is_timeout = UncompletedJobError.__name__ in str(error)
                return self._build_failure(
                    submission, self._describe_limit() if is_timeout else "raised an exception"
                )
            # Ranks raise a user's error, and do not return it.
            if (
                isinstance(cause := result._return_value, UserError | OSError)
                and result.status == JobStatus.FAILED
            ):
                return self._build_failure(submission, f"failed: {format_error(cause).removesuffix('.')}")
            return result
        if state not in _FINAL_STATES:
            return None
        if state in _EVICTED_STATES or (state != "CANCELLED" and _get_stop_path(job.paths).exists()):
            if submission.resubmission_count == self.max_requeues:
                return self._build_failure(submission, self._describe_limit())
            log.info("Job %s was stopped before it finished (%s), so it is resubmitted.", job.job_id, state)
            (submission.job,) = self._submit_jobs([submission.arguments])
            submission.resubmission_count += 1
            return None
        submission.end_time = submission.end_time or time.monotonic()
        if state == "COMPLETED" and time.monotonic() < submission.end_time + RESULT_DELAY_SECONDS:
            return None
        return self._build_failure(submission, "ended without a result" + f" ({state})" * (state != "ENDED"))

    def _describe_limit(self) -> str:
        setting = "timeout_min" + " or hydra.launcher.max_num_timeout" * self.is_slurm
        return f"was still unfinished after {self.max_requeues} requeue(s); raise hydra.launcher.{setting}"

    def _build_failure(self, submission: _Submission, reason: str) -> JobReturn:
        job, overrides = submission.job, submission.arguments[0]
        error = UserError(
            f"Job {job.job_id} {reason}. Its logs are in {job.paths.folder}. "
            "The same command goes on from what was saved."
        )
        config = self.plugin.hydra_context.config_loader.load_sweep_config(self.plugin.config, overrides)
        return JobReturn(overrides, config, status=JobStatus.COMPLETED, _return_value=self.wrap_error(error))


def _get_stop_path(paths: Any) -> Path:
    return Path(paths.folder, f"{paths.job_id}_{_STOP_FILE}")


def _format_ids(jobs: Sequence[Any]) -> str:
    """Return the ids of `jobs`, with one id for each job array."""
    return " ".join(dict.fromkeys(job.job_id.partition("_")[0] for job in jobs))
