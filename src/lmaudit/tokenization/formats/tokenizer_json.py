"""The `tokenizer.json` of the tokenizers library."""

from pathlib import Path
from typing import Any

from lmaudit.errors import UserError
from lmaudit.tokenization.formats.bpe import BpeDefinition, build_added_token, is_byte_level, validate_vocab
from lmaudit.tokenization.hf_backend import LibraryError
from lmaudit.tokenization.tokenizer import JsonTokenizer


def read_tokenizer_json(
    path: Path, content: bytes, description: dict[str, Any], pattern: str | None
) -> JsonTokenizer:
    model = description["model"]
    reject_sampling(path, model)
    validate_vocab(model.get("vocab"))
    added = description.get("added_tokens") or []
    if not isinstance(added, list) or not all(isinstance(token, dict) for token in added):
        raise ValueError("its added_tokens are not a list of tokens")
    if added:
        validate_vocab({index: token.get("id") for index, token in enumerate(added)})
    has_pipeline = any(map(description.get, ("normalizer", "pre_tokenizer"))) or model.get("byte_level")
    if not has_pipeline and (definition := _extract_bpe(model, pattern)):
        definition.added_tokens = [build_added_token(row.get("content"), row["id"], **row) for row in added]
        return definition.to_tokenizer(path)
    reject_pattern(path, pattern)
    tokenizer = JsonTokenizer(content, path)
    try:
        tokenizer.compiled  # noqa: B018
    except LibraryError as error:
        if not (definition := _extract_bpe(model, None)):
            raise
        definition.caveat = f"the tokenizers library cannot run its pipeline ({error})"
        return definition.to_tokenizer(path)
    return tokenizer


def _extract_bpe(model: dict[str, Any], pattern: str | None) -> BpeDefinition | None:
    """Return `model` with no pipeline, or None unless it is byte-level BPE."""
    merges = model.get("merges")
    if (
        not isinstance(merges, list)
        or model.get("byte_fallback")
        or not is_byte_level(model["vocab"], merges)
    ):
        return None
    names = ("ignore_merges", "unk_token", "fuse_unk", "continuing_subword_prefix", "end_of_word_suffix")
    options = {name: model[name] for name in names if model.get(name)}
    return BpeDefinition(JsonTokenizer.file_name, model["vocab"], merges, pattern, options)


def reject_pattern(path: Path, pattern: str | None) -> None:
    if pattern is not None:
        raise UserError(f"{path} defines how text is split, but pattern={pattern}. Leave the pattern out.")


def reject_sampling(path: Path, settings: Any) -> None:
    """Reject BPE dropout and unigram sampling: text is encoded once, so neither would reach training."""
    for name in ("dropout", "alpha"):
        if isinstance(settings, dict) and settings.get(name):
            raise UserError(
                f'{path} sets "{name}": {settings[name]}, but lmaudit trains on one deterministic '
                f'segmentation and would ignore it. Set "{name}" to null to measure the tokenizer without it.'
            )
