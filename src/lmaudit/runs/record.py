"""The stored result of one run at one budget."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from lmaudit.corpus import Partition
from lmaudit.corpus.domains import normalize_weights
from lmaudit.errors import UserError
from lmaudit.runs.integrity import (
    CHECKPOINT,
    DOCUMENT_BITS,
    RECORD,
    build_damage_error,
    identify_segmentation,
    open_arrays,
    read_arrays,
    read_document_domains,
    read_document_weights,
    verify_result,
)
from lmaudit.specs import RunSpec
from lmaudit.store import Store

__all__ = ["DOCUMENT_BITS", "RECORD", "CurvePoint", "RunRecord", "read_record", "read_records"]


class CurvePoint(BaseModel):
    """One evaluation. Under `protocol.eval_bytes` it covers that subset of `lm_val`."""

    model_config = ConfigDict(frozen=True)

    step: int
    lm_bpb: float
    lm_bpb_complete: float
    train_loss: float
    """Nats per token, averaged over the steps since the last scheduled evaluation."""
    train_seconds: float
    """Cumulative training time, including compilation and excluding evaluation."""


@dataclass(frozen=True)
class DomainScore:
    weight: float
    """From `corpus.weights`, or else the domain's fraction of the bytes of `lm_val`."""
    lm_bpb: float
    lm_bpb_complete: float
    val_bytes: int


@dataclass(frozen=True)
class _DocumentLabels:
    """Labels that replace the stored ones. They take no part in the equality of two records."""

    groups: NDArray[np.uint64] | None = field(default=None, compare=False)
    domains: list[str] | None = field(default=None, compare=False)


class RunRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    run_dir: Path = Field(exclude=True, default=Path())
    """Where the record was read from. It is not stored, so a store can be moved."""
    resumed_from_step: int = 0
    """The step from which the job that produced this result resumed; 0 if it did not resume."""

    algorithm_version: int = 1
    """The `ALGORITHM_VERSION` that produced it. Runs of two versions are never compared."""
    spec: RunSpec
    key: str
    """Shared by all budgets of one training trajectory."""
    setting: str
    """A hash of all that must be equal for two runs to be paired: the text trained and scored on, model,
    optimizer, precision, protocol, budget and algorithm version. It excludes the tokenizer and the seed."""

    lm_bpb: float
    lm_bpb_complete: float
    best_step: int
    last_step: int
    stopped_early: bool
    """Whether `protocol.patience` ended the run before its budget."""
    still_improving: bool
    """Whether the last evaluation was the best."""
    curve: tuple[CurvePoint, ...]

    val_documents: int
    val_bytes: int
    val_tokens: int
    scored_tokens: int
    train_bytes: int
    train_tokens: int
    """The size of `lm_train` under this tokenizer."""
    vocab_size: int
    """The actual size, which can be less than `spec.tokenizer.vocab_size`."""
    fit_bytes: int
    """The actual size of the fitting sample; 0 for a tokenizer that was not fitted here."""
    body_parameters: int
    embedding_parameters: int
    precision: str

    tokenizer_sha256: str
    checkpoint_sha256: str | None
    """None for a budget that was derived from a longer run, which did not keep these weights."""
    partitions: dict[str, str]
    """The content hash of each role."""
    versions: dict[str, str]
    hardware: str

    _labels: _DocumentLabels = PrivateAttr(_DocumentLabels())

    @property
    def parameters(self) -> int:
        return self.body_parameters + self.embedding_parameters

    @property
    def segmentation(self) -> str:
        """Identifies the tokenizer together with its stochastic segmentation in training."""
        return identify_segmentation(self.tokenizer_sha256, self.spec.tokenizer.sampling)

    @property
    def tokens_per_step(self) -> int:
        return self.spec.batch_size * self.spec.context

    @property
    def epochs(self) -> float:
        """Tokens trained on, as a multiple of `lm_train`."""
        return self.last_step * self.tokens_per_step / self.train_tokens

    @property
    def checkpoint(self) -> Path:
        return self.run_dir / CHECKPOINT

    def document_bits(self, step: int | None = None, complete: bool = False) -> NDArray[np.float64]:
        """Return each document's unweighted bits: at the best checkpoint, or at the curve's `step`.

        `complete` adds the first token of each window, as `lm_bpb_complete` does.
        """
        if step is None:
            bits, first = read_arrays(self.run_dir, "best", "first_token")
        else:
            steps, curve, first = read_arrays(self.run_dir, "steps", "curve", "first_token")
            bits = curve[steps.tolist().index(step)]
            first = first[: len(bits)]
        return np.asarray(bits + first if complete else bits)

    def document_bytes(self) -> NDArray[np.int64]:
        return read_arrays(self.run_dir, "document_bytes")[0]

    def document_weights(self, step: int | None = None) -> NDArray[np.float64]:
        """Factors f such that `f @ document_bits(step)`, over those documents' bytes, is the score.

        All are 1 without `corpus.weights`.
        """
        return read_document_weights(self.run_dir, for_curve=step is not None)

    def document_groups(self) -> NDArray[np.uint64] | None:
        """`Partition.groups` of `lm_val`. None for a result of 0.1.0 or 0.2.0 that was read from disk."""
        if self._labels.groups is not None:
            return self._labels.groups
        with open_arrays(self.run_dir) as archive:
            return archive.get("document_groups")

    def document_domains(self) -> list[str] | None:
        """`Partition.domains` of `lm_val`. None for a result of 0.1.0 or 0.2.0 that was read from disk."""
        return self._labels.domains or read_document_domains(self.run_dir)

    def with_labels(self, lm_val: Partition) -> Self:
        """Return a copy with the groups and domains of `lm_val`, which the run key omits."""
        record = self.model_copy()
        record._labels = _DocumentLabels(lm_val.groups, lm_val.domains)
        return record

    def compute_domain_scores(self) -> dict[str, DomainScore]:
        """Return each domain's score, in order of name. It is empty for a corpus without domains."""
        if not self.spec.corpus.has_domains or (domains := self.document_domains()) is None:
            return {}
        names, indices = np.unique(domains, return_inverse=True)
        columns = self.document_bytes(), self.document_bits(), self.document_bits(complete=True)
        totals = (np.bincount(indices, column).tolist() for column in columns)
        weights = normalize_weights(self.spec.corpus.weights) or {}
        return {
            name: DomainScore(
                weights.get(name, size / self.val_bytes), bits / size, complete_bits / size, int(size)
            )
            for name, size, bits, complete_bits in zip(names.tolist(), *totals, strict=True)
        }


def read_record(run_dir: str | Path) -> RunRecord:
    """Read and verify the result in `run_dir`. Raise a UserError that names any damaged file."""
    run_dir = Path(run_dir).expanduser().resolve()
    while True:
        inode = _get_inode(run_dir)
        try:
            return _read_verified_record(run_dir)
        except UserError, FileNotFoundError:
            # A concurrent job replaces the directory when it adds the checkpoint to a result.
            if _get_inode(run_dir) == inode:
                raise


def _get_inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError, NotADirectoryError:
        return None


def _read_verified_record(run_dir: Path) -> RunRecord:
    try:
        content = (run_dir / RECORD).read_bytes()
        record = RunRecord.model_validate_json(content)
    except FileNotFoundError, NotADirectoryError:
        raise UserError(f"{run_dir} has no {RECORD}. Pass the run_dir of a finished run.") from None
    except ValidationError as error:
        raise UserError(
            f"{run_dir / RECORD} is damaged or from a newer lmaudit ({error.errors()[0]['msg']}). "
            f"Upgrade lmaudit, or delete {run_dir} to recompute that result."
        ) from None
    verify_result(run_dir, json.loads(content))
    return record.model_copy(update={"run_dir": run_dir})


def read_records(store: Store) -> list[RunRecord]:
    """Read every finished result in the store. A result without its record is an error, not an omission."""
    run_dirs = sorted(store.root.glob("runs/*/steps-*/"))
    for run_dir in run_dirs:
        if not (run_dir / RECORD).exists():
            raise build_damage_error(run_dir, RECORD, "it is missing")
    return [read_record(run_dir) for run_dir in run_dirs]
