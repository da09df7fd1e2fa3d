"""The evaluations of one trajectory, and the names of the checkpoint files."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmaudit.specs import ProtocolSpec

HISTORY = "history.npz"
STATE = "state.safetensors"
AVERAGE = "average.safetensors"
"""The running average of the weights, which is scored."""
BEST = "best.safetensors"
"""That average at the best scheduled evaluation so far."""


@dataclass(frozen=True)
class Evaluation:
    step: int
    document_bits: NDArray[np.float64]
    train_loss: float
    train_seconds: float
    hardware: str
    document_weights: NDArray[np.float64] | float = 1.0
    """`Partition.document_weights` of the evaluated documents."""

    @property
    def bits(self) -> float:
        """The weighted total, which selects the best checkpoint and drives early stopping."""
        return float((self.document_weights * self.document_bits).sum())


History = list[Evaluation]
# All evaluations of a trajectory have the same document_weights, so those are stored once.
_COLUMNS = [field.name for field in fields(Evaluation) if field.name != "document_weights"]


def find_best_evaluation(evaluations: History) -> Evaluation:
    """Return the evaluation with the fewest bits; the earliest in a tie."""
    return min(evaluations, key=lambda evaluation: evaluation.bits)


def select_scheduled(history: History, protocol: ProtocolSpec) -> History:
    """Return the evaluations on `protocol`'s schedule. Any other belongs only to the budget ending there."""
    return [evaluation for evaluation in history if protocol.on_grid(evaluation.step)]


def derive_budget_curve(history: History, protocol: ProtocolSpec) -> History | None:
    """Return the evaluations of a run under `protocol`; None if `history` lacks any of them."""
    curve: History = []
    min_bits, evaluations_since_best = np.inf, 0
    for evaluation in history:
        if evaluation.step == protocol.steps:
            return [*curve, evaluation]
        if evaluation.step < protocol.steps and protocol.on_grid(evaluation.step):
            curve.append(evaluation)
            min_bits, evaluations_since_best = (
                (evaluation.bits, 0) if evaluation.bits < min_bits else (min_bits, evaluations_since_best + 1)
            )
            if evaluations_since_best == protocol.patience:
                return curve
    return None


def write_history(directory: Path, history: History) -> None:
    columns: dict[str, Any] = {name: [getattr(row, name) for row in history] for name in _COLUMNS}
    np.savez(directory / HISTORY, format_version=1, document_weights=history[-1].document_weights, **columns)


def read_history(directory: Path) -> History:
    with np.load(directory / HISTORY) as archive:
        weights = archive.get("document_weights", 1.0)
        rows = zip(*(archive[name] for name in _COLUMNS), strict=True)
        return [
            replace(
                Evaluation(*(value if value.ndim else value.item() for value in row)),
                document_weights=weights,
            )
            for row in rows
        ]
