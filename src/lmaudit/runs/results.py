"""Derive the result of a budget from a trajectory's checkpoints, and write it to the store."""

import platform
import shutil
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from lmaudit.lm.history import (
    AVERAGE,
    BEST,
    Evaluation,
    History,
    derive_budget_curve,
    find_best_evaluation,
    select_scheduled,
)
from lmaudit.progress import log
from lmaudit.runs.integrity import CHECKPOINT, DOCUMENT_BITS, RECORD, TOKENIZER
from lmaudit.runs.plan import RunPlan, get_eval_schedule
from lmaudit.runs.record import CurvePoint, RunRecord
from lmaudit.runs.score import Score, compute_checkpoint_bits, has_checkpoint, verify_checkpoint
from lmaudit.runs.trajectory import ResumePoint, verify_resume
from lmaudit.specs import ProtocolSpec
from lmaudit.store import compute_cache_key, hash_file, write_atomically, write_checksums

LIBRARIES = ("lmaudit", "torch", "lightning", "tokenizers", "sentencepiece", "numpy")


def list_requested_budgets(protocol: ProtocolSpec) -> list[ProtocolSpec]:
    """Return `protocol` at `steps` and at each of `also_steps`, shortest first."""
    steps = sorted({protocol.steps, *(step for step in protocol.also_steps if step < protocol.steps)})
    return [protocol.replace(steps=step) for step in steps]


@cache
def list_preset_budgets(protocol: ProtocolSpec) -> list[ProtocolSpec]:
    """Return the budgets of the shorter presets that have `protocol`'s evaluation schedule."""
    presets = (ProtocolSpec.preset(name) for name in ProtocolSpec.presets())
    return [
        protocol.replace(name=preset.name, steps=preset.steps, patience=preset.patience, also_steps=())
        for preset in presets
        if preset.steps < protocol.steps and get_eval_schedule(preset) == get_eval_schedule(protocol)
    ]


def is_missing(plan: RunPlan, budget: ProtocolSpec) -> bool:
    """True if `budget` has no result, or is in `also_steps` and has no checkpoint."""
    record = plan.trajectory.read_result(budget)
    return record is None or (budget.steps in budget.also_steps and not has_checkpoint(record))


def list_missing_budgets(plan: RunPlan) -> list[ProtocolSpec]:
    """Return the requested budgets for which `is_missing` is true, shortest first."""
    return [budget for budget in list_requested_budgets(plan.spec.protocol) if is_missing(plan, budget)]


def derive_from_history(
    plan: RunPlan, point: ResumePoint, budget: ProtocolSpec
) -> tuple[History, Path | None] | None:
    """Return `budget`'s curve and best weights; None if `point` lacks data that the result needs."""
    curve = derive_budget_curve(point.history, budget)
    if curve is None:
        return None
    weights = _find_weights(plan, point, find_best_evaluation(curve))
    needs_weights = budget.eval_bytes or budget.steps in budget.also_steps
    return None if needs_weights and not weights else (curve, weights)


def publish_reached(plan: RunPlan, point: ResumePoint, resumed_from: int | None) -> None:
    """Write the missing results of requested and preset budgets that can be derived from `point`.

    `resumed_from` is the step at which this job started training; None if it has not trained.
    """
    presets = [] if plan.spec.optimizer.decays else list_preset_budgets(plan.spec.protocol)
    for budget in list_requested_budgets(plan.spec.protocol) + presets:
        if is_missing(plan, budget) and (derived := derive_from_history(plan, point, budget)):
            curve, weights = derived
            _publish_result(
                plan, budget, curve, weights, curve[-1].step if resumed_from is None else resumed_from
            )


def repair_checkpoint(plan: RunPlan, record: RunRecord) -> None:
    """Restore a damaged checkpoint from an identical file of the trajectory, or else raise a UserError.

    A missing checkpoint is no error: users delete them to free disk space.
    """
    if not record.checkpoint.exists() or has_checkpoint(record):
        return
    with plan.store.lock(f"runs/{plan.key}"):
        for name in (BEST, AVERAGE):
            for candidate in plan.trajectory.directory.glob(f"*-*/{name}"):
                if hash_file(candidate) == record.checkpoint_sha256:
                    with write_atomically(record.checkpoint) as temporary_path:
                        shutil.copyfile(candidate, temporary_path)
                    log.warning("%s was damaged, and has been restored.", record.checkpoint)
                    return
    verify_checkpoint(record)


def build_curve_point(plan: RunPlan, evaluation: Evaluation) -> CurvePoint:
    partition = plan.eval_partition
    score = Score(partition, evaluation.document_bits, plan.first_token_bits[: len(partition)])
    return CurvePoint(
        step=evaluation.step,
        lm_bpb=score.lm_bpb,
        lm_bpb_complete=score.lm_bpb_complete,
        train_loss=evaluation.train_loss,
        train_seconds=evaluation.train_seconds,
    )


def _find_weights(plan: RunPlan, point: ResumePoint, best: Evaluation) -> Path | None:
    scheduled = select_scheduled(point.history, plan.spec.protocol)
    if best.step == point.step or (scheduled and best.step == find_best_evaluation(scheduled).step):
        name = AVERAGE if best.step == point.step else BEST
        verify_resume(point.directory, name)
        return point.directory / name
    for other in plan.trajectory.read_results():
        is_same_evaluation = other.best_step == best.step and np.array_equal(
            other.document_bits(best.step), best.document_bits
        )
        if is_same_evaluation and has_checkpoint(other):
            return other.checkpoint
    return None


def _publish_result(
    plan: RunPlan, budget: ProtocolSpec, curve: History, weights: Path | None, resumed_from: int
) -> None:
    spec, val, best = plan.spec.replace(protocol=budget), plan.val_windows, find_best_evaluation(curve)
    bits = best.document_bits
    if len(bits) < val.document_count:
        assert weights
        bits = compute_checkpoint_bits(weights, spec, val, plan.precision)
    partition = plan.corpus.partition("lm_val")
    score = Score(partition, bits, plan.first_token_bits)
    domain_names, domain_indices = np.unique(partition.domains, return_inverse=True)
    arrays: dict[str, Any] = {
        "steps": [evaluation.step for evaluation in curve],
        "curve": [evaluation.document_bits for evaluation in curve],
        "best": bits,
        "first_token": plan.first_token_bits,
        "document_bytes": val.text.document_bytes,
        "document_weights": partition.document_weights,
        "curve_weights": plan.eval_partition.document_weights,
        "document_groups": partition.groups,
        "document_domains": domain_indices,
        "domain_names": domain_names,
    }
    record = RunRecord(
        algorithm_version=plan.shared_key_fields["version"],
        spec=spec,
        key=plan.key,
        setting=compute_cache_key(plan.shared_key_fields | {"budget": [budget.steps, budget.patience]}),
        resumed_from_step=resumed_from,
        lm_bpb=score.lm_bpb,
        lm_bpb_complete=score.lm_bpb_complete,
        best_step=best.step,
        last_step=curve[-1].step,
        stopped_early=curve[-1].step < budget.steps,
        still_improving=best is curve[-1],
        curve=tuple(build_curve_point(plan, evaluation) for evaluation in curve),
        val_documents=val.document_count,
        val_bytes=val.text.text_bytes,
        val_tokens=len(val.text.ids),
        scored_tokens=val.scored_tokens,
        train_bytes=plan.train_text.text_bytes,
        train_tokens=len(plan.train_text.ids),
        vocab_size=plan.cost_model.vocab_size,
        fit_bytes=plan.tokenizer.fit_bytes,
        body_parameters=spec.model.body_parameters,
        embedding_parameters=plan.cost_model.embedding_parameters,
        precision=plan.precision,
        tokenizer_sha256=plan.tokenizer.tokenizer.sha256,
        checkpoint_sha256=hash_file(weights) if weights else None,
        partitions=plan.corpus.hashes,
        versions={"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
        hardware=best.hardware,
    )
    with write_atomically(_choose_result_directory(plan, record)) as directory:
        (directory / TOKENIZER).mkdir(parents=True)
        plan.tokenizer.tokenizer.save(directory / TOKENIZER)
        if weights:
            shutil.copyfile(weights, directory / CHECKPOINT)
        np.savez(directory / DOCUMENT_BITS, **arrays, train_counts=plan.train_text.counts)
        (directory / RECORD).write_text(record.model_dump_json(indent=1), "utf-8")
        write_checksums(directory)


def _choose_result_directory(plan: RunPlan, record: RunRecord) -> Path:
    """Return the replay directory if `record` differs from a stored score, which must not change."""
    budget = record.spec.protocol
    existing = plan.trajectory.read_result(budget)
    if existing is None or existing.lm_bpb == record.lm_bpb:
        return plan.trajectory.get_result_directory(budget)
    log.warning(
        f"The replay of {budget.steps:,} steps scores {record.lm_bpb:.6f}, and the first run scored "
        f"{existing.lm_bpb:.6f}. Both are kept; commands with this protocol.also_steps get the replay."
    )
    return plan.trajectory.get_replay_directory(budget)
