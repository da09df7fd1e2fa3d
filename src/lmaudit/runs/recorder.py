"""The training callback on rank 0: it saves checkpoints and results, and logs progress and metrics."""

import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from lmaudit.lm.history import History, select_scheduled
from lmaudit.progress import format_bytes, format_duration, log, open_progress_bar
from lmaudit.runs.plan import RunPlan
from lmaudit.runs.result_log import ResultLog
from lmaudit.runs.results import build_curve_point, publish_reached


class Recorder:
    def __init__(self, plan: RunPlan, result_log: ResultLog) -> None:
        self.plan, self.result_log, self.last_step = plan, result_log, result_log.budget.steps
        self.verbose = log.isEnabledFor(logging.INFO)
        self.bar: Any = None
        self.start_step, self.start_train_seconds = 0, 0.0

    def on_start(self, history: History) -> None:
        if self.verbose and not log.hasHandlers():
            # A spawned rank starts with unconfigured logging.
            log.addHandler(logging.StreamHandler())
            log.setLevel(logging.INFO)
        if history:
            self.start_step, self.start_train_seconds = history[-1].step, history[-1].train_seconds
        spec, cost_model, study = self.plan.spec, self.plan.cost_model, self.result_log.study
        log.info(
            f"Training {spec.model.name} ({cost_model.parameters:,} parameters, {self.plan.precision}) "
            f"with {study.condition if study else spec.tokenizer.name}, {cost_model.vocab_size:,} types, "
            f"seed {spec.seed}: updates {self.start_step + 1:,} to {self.last_step:,}"
        )
        actual_bytes, expected_bytes = self.plan.train_windows.text.text_bytes, spec.protocol.train_bytes
        if 2 * actual_bytes < expected_bytes == self.plan.corpus.spec.bytes.lm_train:
            _warn_once(
                self.plan.store.root,
                f"lm_train has only {format_bytes(actual_bytes)} of the {format_bytes(expected_bytes)} "
                f"that protocol={spec.protocol.name} is meant for, so text will repeat sooner.",
            )
        # An evaluation off the schedule belongs only to the shorter budget that ended there.
        curve = [
            build_curve_point(self.plan, evaluation)
            for evaluation in select_scheduled(history, spec.protocol)
        ]
        self.result_log.start(
            curve, self.plan.train_windows.text.text_bytes / len(self.plan.train_windows.text.ids)
        )
        self.bar = open_progress_bar(
            "Training", self.last_step, "update", initial=self.start_step, smoothing=0
        )

    def on_step(self, step: int) -> None:
        self.bar.update()

    def on_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.result_log.log_metrics(step, metrics)

    def on_evaluation(self, history: History, write_checkpoint: Callable[[Path], None]) -> None:
        point = build_curve_point(self.plan, history[-1])
        publish_reached(
            self.plan, self.plan.trajectory.save_checkpoint(history, write_checkpoint), self.start_step
        )
        if point.step == self.last_step or self.plan.spec.protocol.on_grid(point.step):
            self.result_log.log_point(point)
        self.bar.set_postfix_str(f"lm_bpb {point.lm_bpb:.4f}", refresh=False)
        if self.bar.disable and point.step < self.last_step:
            seconds_per_step = (point.train_seconds - self.start_train_seconds) / (
                point.step - self.start_step
            )
            remaining = format_duration(seconds_per_step * (self.last_step - point.step))
            qualifier = "at most" if self.plan.spec.protocol.patience else "about"
            log.info(f"  update {point.step:,}: lm_bpb {point.lm_bpb:.4f}, {qualifier} {remaining} left")

    def on_end(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.result_log.finish()


@cache
def _warn_once(_output_dir: Path, message: str) -> None:
    """Log `message` once per output directory, not once per run of a study."""
    log.warning(message)
