"""The passages on which two trained models differ most."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmaudit.comparison.documents import Bits
from lmaudit.comparison.planning import Trial
from lmaudit.comparison.results import read_trial_record
from lmaudit.corpus import Partition
from lmaudit.runs import score_run
from lmaudit.specs.compare import Budget
from lmaudit.tokenization import round_trip

SEARCHED_BYTES, PASSAGES_PER_ARM = 500_000, 3
# From 160 to 240 characters, ending before white space if there is any; or a whole short document.
_PASSAGE = re.compile(r".{160,239}\S(?=\s|\Z)|.{160,240}|\A.+", re.DOTALL)


@dataclass(frozen=True)
class Passage:
    origin: str
    text: str
    bpb: dict[str, float]
    """By arm, the better one first."""
    tokens: dict[str, list[bytes]]


def find_divergent_passages(trials: dict[str, Trial], budget: Budget, text: Partition) -> list[Passage]:
    """Return the passages that most favour each of two `trials`. Each is scored without earlier context."""
    candidates = [
        (index, passage)
        for index, document in enumerate(text.take_prefix(SEARCHED_BYTES))
        for passage in _PASSAGE.findall(document[:SEARCHED_BYTES])
    ]
    passages = Partition.from_texts((passage for _, passage in candidates), "lm_val")
    # A tokenizer can round-trip a document but not a part of it, such as one with a leading space.
    encodings = {name: round_trip(trial.plan.tokenizer.tokenizer, passages) for name, trial in trials.items()}
    lossy = [mismatch.document for encoding in encodings.values() for mismatch in encoding.mismatches]
    rows = np.delete(np.arange(len(passages)), np.array(lossy, np.intp))
    if not len(rows):
        return []
    passages = passages.select(rows)
    rates = {
        name: _score_passages(trials[name], budget, passages) / passages.document_bytes for name in trials
    }

    def build_passage(index: int) -> Passage:
        row, tokens = rows[index], {}
        for name, encoding in encodings.items():
            token_bytes = trials[name].plan.tokenizer.tokenizer.token_bytes
            ids = encoding.ids[encoding.offsets[row] : encoding.offsets[row + 1]]
            tokens[name] = [token_bytes[token_id] for token_id in ids]
        bpb = sorted(((name, float(rates[name][index])) for name in rates), key=lambda item: item[1])
        return Passage(text.get_origin(candidates[row][0]), candidates[row][1], dict(bpb), tokens)

    first, second = rates.values()
    return [
        build_passage(index)
        for difference in (first - second, second - first)
        for index in np.argsort(difference, kind="stable")[:PASSAGES_PER_ARM].tolist()
        if difference[index] < 0
    ]


def _score_passages(trial: Trial, budget: Budget, passages: Partition) -> Bits:
    store, record = trial.plan.store, read_trial_record(trial, trial.schedule.get_step(budget))

    def write_bits(directory: Path) -> None:
        np.save(directory / "bits.npy", score_run(record, passages, store).complete_document_bits)

    fields = {"run": record.key, "weights": record.checkpoint_sha256, "text": passages.sha256, "version": 1}
    return np.asarray(np.load(store.get_or_build("cache/passages", fields, write_bits) / "bits.npy"))
