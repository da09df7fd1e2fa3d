"""Score the best checkpoint of a finished run on any text."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.lm.windows import ScoringWindows
from lmaudit.runs.integrity import TOKENIZER, read_arrays
from lmaudit.runs.record import RunRecord
from lmaudit.specs import RunSpec, TrainerSpec
from lmaudit.store import Store, hash_file
from lmaudit.tokenization import Tokenizer, encode, load_tokenizer
from lmaudit.tokenization.custom.adapter import CustomTokenizer, read_custom_tokenizer
from lmaudit.tokenization.kinds.custom import get_settings
lazy from lmaudit.lm.hardware import find_hardware
lazy from lmaudit.lm.scoring import score_checkpoint


@dataclass(frozen=True)
class Score:
    """A model's bits on `partition`. With weights, a total is the weighted sum of the domains' rates."""

    partition: Partition
    document_bits: NDArray[np.float64]
    """For each document, the bits behind `lm_bpb`, before weighting."""
    first_token_bits: NDArray[np.float64]
    """For each document, the bits of its windows' first tokens."""

    @property
    def complete_document_bits(self) -> NDArray[np.float64]:
        """For each document, the bits behind `lm_bpb_complete`, before weighting."""
        return self.document_bits + self.first_token_bits

    @property
    def text_bytes(self) -> int:
        return self.partition.text_bytes

    @property
    def lm_bpb(self) -> float:
        return self._sum_weighted(self.document_bits) / self.text_bytes

    @property
    def lm_bpb_complete(self) -> float:
        return (
            self._sum_weighted(self.document_bits) + self._sum_weighted(self.first_token_bits)
        ) / self.text_bytes

    def _sum_weighted(self, bits: NDArray[np.float64]) -> float:
        # Unlike a dot product, this rounds exactly as `bits.sum()` does when all weights are 1.
        return float((self.partition.document_weights * bits).sum())


def has_checkpoint(record: RunRecord) -> bool:
    return record.checkpoint.exists() and hash_file(record.checkpoint) == record.checkpoint_sha256


def verify_checkpoint(record: RunRecord) -> None:
    """Raise a UserError unless the weights and tokenizer match the hashes in `record`."""
    if not has_checkpoint(record):
        problem = (
            "is missing or damaged"
            if record.checkpoint_sha256
            else "was not kept by the longer run of its trajectory"
        )
        raise UserError(
            f"The checkpoint {record.checkpoint} {problem}. To recreate it, repeat the command "
            f"that trained it with 'protocol.also_steps=[{record.spec.protocol.steps}]'."
        )
    load_run_tokenizer(record)


def load_run_tokenizer(record: RunRecord) -> Tokenizer:
    """Return the tokenizer of `record`. That of a Python class can encode only once the user has named it."""
    directory, spec = record.run_dir / TOKENIZER, record.spec.tokenizer
    tokenizer = (
        read_custom_tokenizer(directory / CustomTokenizer.file_name, get_settings(spec).init_args)
        if spec.kind == "custom"
        else load_tokenizer(directory)
    )
    if tokenizer.sha256 != record.tokenizer_sha256:
        raise UserError(f"{record.run_dir / TOKENIZER} is not the tokenizer that this run was trained with.")
    return tokenizer


def select_scoring_trainer(record: RunRecord) -> TrainerSpec:
    """Keep the run's precision. The machine that scores need not be the one that trained."""
    accelerator = "cpu" if record.spec.trainer.accelerator == "cpu" else "auto"
    return TrainerSpec.parse({"accelerator": accelerator, "precision": record.precision})


def score_run(record: RunRecord, partition: Partition, store: Store) -> Score:
    verify_checkpoint(record)
    windows = ScoringWindows.from_text(
        encode(load_run_tokenizer(record), partition, store), record.spec.context
    )
    (train_counts,) = read_arrays(record.run_dir, "train_counts")
    first_token_bits = windows.compute_first_token_bits(train_counts)
    spec = record.spec.replace(trainer=select_scoring_trainer(record))
    bits = compute_checkpoint_bits(record.checkpoint, spec, windows, record.precision)
    return Score(partition, bits, first_token_bits)


def compute_checkpoint_bits(
    weights: Path, spec: RunSpec, windows: ScoringWindows, precision: str
) -> NDArray[np.float64]:
    return score_checkpoint(weights, spec, windows, replace(find_hardware(spec.trainer), precision=precision))
