"""Score a finished run or a pretrained model on any corpus's `lm_val`. Nothing is trained or selected."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from lmaudit.corpus import Corpus, Partition
from lmaudit.errors import UserError
from lmaudit.lm.sliding import compute_token_bits
from lmaudit.progress import log
from lmaudit.runs.exposure import check_exposure
from lmaudit.runs.integrity import read_arrays
from lmaudit.runs.record import DomainScore, RunRecord, read_record
from lmaudit.runs.score import Score, load_run_tokenizer, select_scoring_trainer, verify_checkpoint
from lmaudit.runs.token_table import write_token_table
from lmaudit.specs import TokenizerSpec
from lmaudit.specs.evaluate import EvaluateSpec
from lmaudit.store import Store, compute_cache_key, hash_file
from lmaudit.tokenization import Encoded, Tokenizer, encode, import_tokenizer
from lmaudit.tokenization.code_length import compute_unigram_bits
from lmaudit.tokenization.custom.adapter import CustomTokenizer
from lmaudit.tokenization.kinds.custom import require_named_classes
lazy from lmaudit.lm.hardware import find_hardware
lazy from lmaudit.lm.pretrained import MAX_DEFAULT_CONTEXT, find_model_files, load_pretrained_model
lazy from lmaudit.lm.scoring import load_causal_model

_VERSION = 1
type Bits = NDArray[np.float64]


class ScoringSetup(BaseModel):
    parameters: int
    context: int
    eval_stride: int | None
    add_bos: bool = False


@dataclass(frozen=True)
class ModelScore:
    """One model on the evaluated text."""

    name: str
    setup: ScoringSetup
    score: Score
    val_tokens: int
    scored_tokens: int
    token_table: Path | None
    """Under `token_bits`: a CSV file with a row for each token."""

    @property
    def domains(self) -> dict[str, DomainScore]:
        text, domains = self.score.partition, {}
        for name, size in text.domain_bytes.items():
            rows = text.find_domain_rows(name)
            bits = self.score.document_bits[rows].sum(), self.score.complete_document_bits[rows].sum()
            domains[name] = DomainScore(text.domain_weights[name], bits[0] / size, bits[1] / size, size)
        return domains


@dataclass(frozen=True)
class TextEvaluation:
    """`lm_bpb`, `lm_bpb_complete` and `domains` are those of the run, or else of the pretrained model."""

    models: list[ModelScore]
    """The run, then the pretrained model."""
    has_domains: bool
    warnings: list[str]

    @property
    def lm_bpb(self) -> float:
        return self.models[0].score.lm_bpb

    @property
    def lm_bpb_complete(self) -> float:
        return self.models[0].score.lm_bpb_complete

    @property
    def val_bytes(self) -> int:
        return self.models[0].score.text_bytes

    @property
    def domains(self) -> dict[str, DomainScore]:
        return self.models[0].domains if self.has_domains else {}

    def summary(self) -> dict[str, Any]:
        first, *others = (
            {
                "model": model.name,
                "lm_bpb": model.score.lm_bpb,
                "lm_bpb_complete": model.score.lm_bpb_complete,
                "val_bytes": model.score.text_bytes,
                "val_documents": len(model.score.partition),
                "val_tokens": model.val_tokens,
                "scored_tokens": model.scored_tokens,
                "domains": {name: asdict(row) for name, row in model.domains.items() if self.has_domains},
                **model.setup.model_dump(),
                "token_bits": model.token_table,
            }
            for model in self.models
        )
        return first | {"reference": others[0] if others else None, "warnings": self.warnings}


def evaluate_models(spec: EvaluateSpec, corpus: Corpus, store: Store) -> TextEvaluation:
    text, record = corpus.partition("lm_val"), read_record(spec.run) if spec.run else None
    warnings, models = check_exposure(corpus, record, store), []
    if record:
        models.append(_score_run(record, spec, text, store))
    if spec.pretrained_model:
        models.append(_score_pretrained(spec.pretrained_model, spec, text, store))
    return TextEvaluation(models, corpus.spec.has_domains, warnings)


def _choose_context(spec: EvaluateSpec, default: int, limit: int | None, name: str) -> int:
    context = spec.eval_context or default
    if limit and context > limit:
        raise UserError(f"eval_context={context} exceeds the context of {name}, which is {limit} tokens.")
    if (spec.eval_stride or 0) > context:
        raise UserError(
            f"eval_stride={spec.eval_stride} exceeds the context of {name} ({context} tokens), so some "
            "tokens would be skipped. Lower it."
        )
    return context


def _score_run(record: RunRecord, spec: EvaluateSpec, text: Partition, store: Store) -> ModelScore:
    require_named_classes([record.spec.tokenizer], spec.allow_classes)
    verify_checkpoint(record)
    context = _choose_context(spec, record.spec.context, record.spec.context, "the run")
    tokenizer = load_run_tokenizer(record)
    if isinstance(tokenizer, CustomTokenizer):
        tokenizer.verify_class()

    def compute_bits(encoded: Encoded) -> tuple[Bits, Bits, ScoringSetup]:
        hardware = find_hardware(select_scoring_trainer(record))
        model = load_causal_model(record.checkpoint, record.spec, hardware)
        bits = compute_token_bits(model, encoded.ids, encoded.offsets, context, spec.eval_stride)
        setup = ScoringSetup(parameters=record.parameters, context=context, eval_stride=spec.eval_stride)
        return bits, compute_unigram_bits(read_arrays(record.run_dir, "train_counts")[0]), setup

    name = f"{record.spec.tokenizer.labelled().name}, {record.spec.model.name}"
    key_fields = {"run": record.key, "weights": record.checkpoint_sha256}
    return _get_or_score(name, key_fields, compute_bits, tokenizer, spec, text, store)


def _score_pretrained(source: str, spec: EvaluateSpec, text: Partition, store: Store) -> ModelScore:
    directory = find_model_files(source)
    tokenizer = import_tokenizer(TokenizerSpec.preset("pretrained", source=source), store)

    def compute_bits(encoded: Encoded) -> tuple[Bits, Bits, ScoringSetup]:
        log.info("Loading %s", source)
        loaded = load_pretrained_model(directory, source)
        if (largest_id := int(encoded.ids.max())) >= loaded.vocab_size:
            raise UserError(f"The tokenizer of {source} gives the id {largest_id}, which its model lacks.")
        default_context = min(loaded.max_context or MAX_DEFAULT_CONTEXT, MAX_DEFAULT_CONTEXT)
        context = _choose_context(spec, default_context, loaded.max_context, source)
        add_bos = loaded.adds_bos if spec.add_bos is None else spec.add_bos
        ids, offsets, stride = encoded.ids.astype(np.int64), encoded.offsets, spec.eval_stride
        if add_bos:
            if loaded.bos_id is None:
                raise UserError(f"add_bos=true needs a BOS or EOS token, and {source} has neither.")
            ids, offsets = np.insert(ids, offsets[:-1], loaded.bos_id), offsets + np.arange(len(offsets))
            stride = stride or context
        bits = compute_token_bits(loaded.model, ids, offsets, context, stride)
        setup = ScoringSetup(
            parameters=loaded.parameters, context=context, eval_stride=stride, add_bos=add_bos
        )
        return np.delete(bits, offsets[:-1]) if add_bos else bits, loaded.first_token_bits, setup

    key_fields = {
        "files": {path.name: hash_file(path) for path in sorted(directory.iterdir()) if path.is_file()},
        "add_bos": spec.add_bos,
        "transformers": version("transformers"),
    }
    return _get_or_score(source, key_fields, compute_bits, tokenizer, spec, text, store)


def _get_or_score(
    name: str,
    key_fields: dict[str, Any],
    compute_bits: Callable[[Encoded], tuple[Bits, Bits, ScoringSetup]],
    tokenizer: Tokenizer,
    spec: EvaluateSpec,
    text: Partition,
    store: Store,
) -> ModelScore:
    """`compute_bits` returns each token's bits, and each type's bits where no window predicts a token."""
    encoded = encode(tokenizer, text, store)

    def write_entry(directory: Path) -> None:
        bits, first_token_bits, setup = compute_bits(encoded)
        is_scored = ~np.isnan(bits)
        bits = np.where(is_scored, bits, first_token_bits[encoded.ids])
        np.savez(directory / "tokens.npz", bits=bits, is_scored=is_scored)
        (directory / "setup.json").write_text(setup.model_dump_json())

    key_fields |= {"text": encoded.directory.name, "windows": [spec.eval_context, spec.eval_stride]}
    directory = store.get_or_build("cache/evaluations", key_fields | {"version": _VERSION}, write_entry)
    with np.load(directory / "tokens.npz") as archive:
        bits, is_scored = archive["bits"], archive["is_scored"]
    if not is_scored.any():
        raise UserError("Every document of lm_val is a single token, so nothing can be scored.")
    documents = np.repeat(np.arange(len(text)), np.diff(encoded.offsets))
    totals = (
        np.bincount(documents, bits * mask, len(text)).astype(float) for mask in (is_scored, ~is_scored)
    )
    table = None
    if spec.token_bits:
        key = compute_cache_key({"bits": directory.name, "domains": text.hash_domains()})[:8]
        table = store.root / "evaluations" / key / "token_bits.csv"
        write_token_table(table, tokenizer, text, encoded, bits, is_scored)
    setup = ScoringSetup.model_validate_json((directory / "setup.json").read_bytes())
    return ModelScore(name, setup, Score(text, *totals), len(bits), int(is_scored.sum()), table)
