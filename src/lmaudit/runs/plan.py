"""What is known about a run before training: its inputs, its cache key and its remaining steps."""

import os
import platform
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Corpus, Partition
from lmaudit.errors import UserError
from lmaudit.lm.cost_model import RunCostModel
from lmaudit.lm.history import derive_budget_curve
from lmaudit.lm.windows import ScoringWindows, TrainingWindows
from lmaudit.progress import log
from lmaudit.runs.integrity import hash_weighting, identify_segmentation
from lmaudit.runs.record import RunRecord
from lmaudit.runs.trajectory import Trajectory
from lmaudit.specs import ProtocolSpec, RunSpec, TokenizerSpec, TrainerSpec
from lmaudit.store import Store, compute_cache_key, write_text
from lmaudit.tokenization import (
    BuiltTokenizer,
    Encoded,
    Tokenizer,
    build_tokenizer,
    encode,
    open_corpus,
    require_unseen,
)
from lmaudit.tokenization.stochastic import SegmentationDraw, is_stochastic
lazy from lmaudit.lm.hardware import find_hardware

# Raise this with any change to the model, the optimizer, the data order or the scoring that changes a result.
ALGORITHM_VERSION = 1
DENSE_BF16_VERSION = 2
"""The least version of a bf16 run without sparsification. Version 1 rounded its gradient too early."""
MAX_DRAWS = 32
"""The stochastic segmentations of `lm_train` that a run stores, one per epoch. Later epochs repeat them."""


@dataclass(frozen=True)
class RunPlan:
    spec: RunSpec
    store: Store
    corpus: Corpus
    tokenizer: BuiltTokenizer
    precision: str

    @cached_property
    def shared_key_fields(self) -> dict[str, Any]:
        """The cache key fields that comparable runs have in common, excluding a constant rate's budget."""
        spec, context_bytes = self.spec, self.spec.protocol.context_bytes
        weights = self.corpus.weights
        weighting = (
            {"weights": hash_weighting(weights, self.corpus.partition("lm_val").domains)} if weights else {}
        )
        is_dense_bf16 = self.precision == "bf16-mixed" and not spec.model.kept_types
        decay = {"decay_steps": spec.protocol.steps} if spec.optimizer.decays else {}
        # Under total_parameters, mlp_width follows from the tokenizer.
        excluded = {"name", "context", "batch_size"} | (
            {"mlp_width"} if spec.model.total_parameters else set()
        )
        return (
            weighting
            | decay
            | {
                "version": max(ALGORITHM_VERSION, DENSE_BF16_VERSION) if is_dense_bf16 else ALGORITHM_VERSION,
                "text": [self.corpus.hashes[role] for role in ("lm_train", "lm_val")],
                "model": spec.model.model_dump(exclude=excluded, exclude_none=True),
                "optimizer": spec.optimizer.model_dump(exclude={"name"}),
                "protocol": get_eval_schedule(spec.protocol),
                "batch": [spec.batch_size, {"bytes": context_bytes} if context_bytes else spec.context],
                "precision": self.precision,
            }
        )

    @cached_property
    def key(self) -> str:
        return compute_cache_key(
            self.shared_key_fields | {"tokenizer": self.segmentation, "seed": self.spec.seed}
        )

    @property
    def segmentation(self) -> str:
        return identify_segmentation(self.tokenizer.tokenizer.sha256, self.spec.tokenizer.sampling)

    @property
    def trajectory(self) -> Trajectory:
        return Trajectory(self.store.root / "runs" / self.key)

    @property
    def cost_model(self) -> RunCostModel:
        return RunCostModel(self.spec, self.tokenizer.tokenizer.vocab_size)

    @property
    def record(self) -> RunRecord | None:
        """The finished result, with this plan's spec and labels: several specs can have one key."""
        stored = self.trajectory.read_result(self.spec.protocol)
        requested_fields = {
            "spec": self.spec,
            "fit_bytes": self.tokenizer.fit_bytes,
            "partitions": self.corpus.hashes,
        }
        return stored and stored.model_copy(update=requested_fields).with_labels(
            self.corpus.partition("lm_val")
        )

    @property
    def steps_left(self) -> int:
        protocol, trajectory = self.spec.protocol, self.trajectory
        if self.record or any(
            derive_budget_curve(point.history, protocol) for point in trajectory.read_resume_points()
        ):
            return 0
        start = trajectory.find_start_point(protocol)
        return protocol.steps - (start.step if start else 0)

    @cached_property
    def train_text(self) -> Encoded:
        """`lm_train` under the segmentation that is scored."""
        return encode(self.tokenizer.tokenizer, self.corpus.partition("lm_train"), self.store)

    @cached_property
    def train_windows(self) -> TrainingWindows:
        spec, text, tokenizer, encode_epoch = self.spec, self.train_text, self.tokenizer.tokenizer, None
        if is_stochastic(tokenizer, spec.tokenizer):
            encode_epoch = partial(
                _encode_epoch, tokenizer, spec, self.corpus.partition("lm_train"), self.store
            )
            text = encode_epoch(0)
        if len(text.ids) <= spec.context:
            raise UserError(
                f"lm_train has {len(text.ids)} tokens, too few for one window of {spec.context + 1}. "
                "Add text to it, or lower protocol.context."
            )
        stride_bytes = spec.protocol.context_bytes or max(1, round(spec.protocol.stride * spec.context))
        return TrainingWindows(text, spec.context, spec.batch_size, stride_bytes, spec.seed, encode_epoch)

    @cached_property
    def val_windows(self) -> ScoringWindows:
        text = encode(self.tokenizer.tokenizer, self.corpus.partition("lm_val"), self.store)
        return ScoringWindows.from_text(text, self.spec.context)

    @cached_property
    def eval_partition(self) -> Partition:
        """The documents behind each point of the curve. They do not depend on the tokenizer."""
        return select_eval_documents(self.corpus.partition("lm_val"), self.spec.protocol.eval_bytes)

    @cached_property
    def eval_windows(self) -> ScoringWindows:
        """The scoring windows of `eval_partition`."""
        windows = self.val_windows
        if len(self.eval_partition) < windows.document_count:
            windows = ScoringWindows.from_text(windows.text, self.spec.context, len(self.eval_partition))
        if not windows.scored_tokens:
            raise UserError(
                "Every document of lm_val is a single token, so nothing can be scored. Use longer documents."
            )
        return windows

    @cached_property
    def first_token_bits(self) -> NDArray[np.float64]:
        """What `lm_bpb_complete` adds to each document of `lm_val`."""
        return self.val_windows.compute_first_token_bits(self.train_text.counts)

    def has_identical_ids(self, other: RunPlan) -> bool:
        """True if both plans' tokenizers give the same ids on `lm_val` and on `lm_train`."""
        if self.segmentation != other.segmentation and any(
            is_stochastic(plan.tokenizer.tokenizer, plan.spec.tokenizer) for plan in (self, other)
        ):
            return False
        for role in ("lm_val", "lm_train"):
            first, second = (
                encode(plan.tokenizer.tokenizer, plan.corpus.partition(role), plan.store).ids
                for plan in (self, other)
            )
            if not np.array_equal(first, second):
                return False
        return True


def _encode_epoch(tokenizer: Tokenizer, spec: RunSpec, text: Partition, store: Store, epoch: int) -> Encoded:
    return encode(SegmentationDraw(tokenizer, spec.tokenizer, spec.seed, epoch % MAX_DRAWS), text, store)


def select_eval_documents(lm_val: Partition, eval_bytes: int | None) -> Partition:
    """Return the shortest prefix of `lm_val` that has `eval_bytes` bytes and every weighted domain."""
    count = len(lm_val.take_prefix(eval_bytes or lm_val.text_bytes))
    if lm_val.weights:
        count = max(count, *(int(lm_val.find_domain_rows(name)[0]) + 1 for name in lm_val.domain_weights))
    return lm_val.select(slice(count))


def get_eval_schedule(protocol: ProtocolSpec) -> dict[str, Any]:
    """Return the fields of `protocol` that affect a trajectory, as opposed to where it stops."""
    return protocol.model_dump(include={"eval_every", "eval_bytes", "stride"})


class Planner:
    """Plans many runs, and caches corpora, tokenizers and the detected precision between them."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.corpus = cache(partial(open_corpus, store=store))
        self._build_tokenizer = cache(partial(_build_unseen_tokenizer, store=store))
        self._read_cached_precision = cache(partial(_read_cached_precision, store=store))
        self._find_precision = cache(partial(_find_precision, store=store))

    def plan(self, spec: RunSpec) -> RunPlan:
        """Read the corpus, build the tokenizer and check its round trips. Train nothing."""
        precision = self._read_cached_precision(spec.trainer) or self._find_precision(spec.trainer)
        corpus = self.corpus(spec.capped_corpus)
        corpus.require("lm_train", "lm_val")
        built = self._build_tokenizer(spec.tokenizer, corpus)
        if spec.protocol.context_bytes:
            text = encode(built.tokenizer, corpus.partition("lm_train"), self.store)
            context = round(spec.protocol.context_bytes * len(text.ids) / text.text_bytes)
            spec = spec.replace(protocol={"context": max(1, context)})
        spec = spec.model_copy(update={"model": spec.model.fit_total_parameters(built.tokenizer.vocab_size)})
        plan = RunPlan(spec, self.store, corpus, built, precision)
        if plan.record:
            return plan
        _ = plan.eval_windows, plan.train_windows
        # The copy has no cached windows, whose memory maps would stay open for a whole study.
        plan = replace(plan, precision=self._find_precision(spec.trainer))
        if spec.trainer.precision == "auto" and not plan.trajectory.directory.exists():
            for precision in ("bf16-mixed", "32-true"):
                if replace(plan, precision=precision).trajectory.directory.exists():
                    _explain_precision(self.store.root, precision, plan.precision)
        return plan


@cache
def _explain_precision(_output_dir: Path, stored: str, detected: str) -> None:
    log.warning(
        f"output_dir has runs with these settings in {stored}, but trainer.precision=auto is {detected} on "
        f"this machine, so they are trained again. To use the stored runs, add trainer.precision={stored}."
    )


def _build_unseen_tokenizer(spec: TokenizerSpec, corpus: Corpus, store: Store) -> BuiltTokenizer:
    built = build_tokenizer(spec, corpus, store)
    if spec.is_external:
        require_unseen(built.tokenizer, corpus.partition("lm_val"), corpus, store)
    return built


def plan_run(spec: RunSpec, store: Store) -> RunPlan:
    return Planner(store).plan(spec)


def _get_precision_cache_path(trainer: TrainerSpec, store: Store) -> Path:
    machine = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "ONEDNN_MAX_CPU_ISA")}
    machine |= {"host": platform.node(), "torch": version("torch"), "trainer": trainer.model_dump_json()}
    return store.root / "cache" / "precision" / compute_cache_key(machine)


def _read_cached_precision(trainer: TrainerSpec, store: Store) -> str | None:
    """Return the explicit or cached precision, or None. Detection imports torch, which is slow."""
    if trainer.precision != "auto":
        return trainer.precision
    path = _get_precision_cache_path(trainer, store)
    return path.read_text(errors="replace") if path.exists() else None


def _find_precision(trainer: TrainerSpec, store: Store) -> str:
    """Detect and cache the precision, unless it is explicit: this host may only submit the run."""
    if trainer.precision != "auto":
        return trainer.precision
    precision = find_hardware(trainer).precision
    write_text(_get_precision_cache_path(trainer, store), precision)
    return precision
