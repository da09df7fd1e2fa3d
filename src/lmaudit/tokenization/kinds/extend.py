"""An existing BPE with more types: merging continues from its own segmentation of the fitting text.

New merges follow all old ones, so they apply only where the source has finished, and each new type is what
its own text encodes to. A pair whose result is already in the vocabulary is skipped. In a vocabulary of
characters, as SentencePiece fits, a missing character is a candidate too, ranked by the tokens that it saves.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmaudit.errors import UserError
from lmaudit.progress import log
from lmaudit.specs import TokenizerSpec
from lmaudit.store import Store
from lmaudit.tokenization.bpe.stored_counts import Splitter, load_counts
from lmaudit.tokenization.build import import_tokenizer
from lmaudit.tokenization.byte_level import build_split_step, bytes_to_unicode, iter_steps
from lmaudit.tokenization.formats.sidecars import SIDECAR_NAMES, Sidecars
from lmaudit.tokenization.hf_backend import CompiledTokenizer
from lmaudit.tokenization.kinds import Details, FitInput, Kind, build_key_fields
from lmaudit.tokenization.provenance import inherit_provenance
from lmaudit.tokenization.sources import find_config_files, hash_source_file
from lmaudit.tokenization.threads import map_batches
from lmaudit.tokenization.tokenizer import JsonTokenizer, Tokenizer
lazy from lmaudit.tokenization.bpe.counting import Pretokens
lazy from lmaudit.tokenization.bpe.pretokenize import count_pipeline_pretokens
lazy from lmaudit.tokenization.bpe.trainer import SEPARATOR, learn_merges

BASE_SIZE_FIELD = "base_vocab_size"
"""A field of the file's `model`, which tokenizers ignores. It identifies a copy as an extension."""
_VERSION = 2
_LETTERS = "\\p{L}\\p{M}\u200c\u200d"
_WORD = rf"[▁ ]*(?:[{_LETTERS}]+|[^▁ \p{{Nd}}{_LETTERS}]+)"
_RANK_FILE_WARNING = (
    "The base is a rank file, which lists no special tokens. If its model has some from id {:,} on, the new "
    "types collide with them: extend the model's tokenizer.json instead."
)
_TO_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_BATCH_BYTES = 1 << 18

type Description = dict[str, Any]
"""A parsed `tokenizer.json`."""


def fit_extension(inputs: FitInput) -> tuple[Tokenizer, Details]:
    spec, base = inputs.spec, _import_base(inputs.spec, inputs.store)
    description = _parse_bpe(base, spec)
    model = description["model"]
    base_vocab_size = max(model["vocab"].values()) + 1
    if spec.vocab_size <= base_vocab_size:
        raise UserError(
            f"tokenizer.vocab_size={spec.vocab_size} is the total after the extension, and {spec.source} "
            f"already has {base_vocab_size:,} types. Set it to more, such as {base_vocab_size + 8192}."
        )
    pretokens = load_counts(inputs.sample, inputs.sharded, _build_splitter(description), inputs.store)
    new_types = _learn_types(description, pretokens, spec.vocab_size - base_vocab_size)
    model["vocab"] |= {"".join(parts): index for index, parts in enumerate(new_types, base_vocab_size)}
    model["merges"] += [parts for parts in new_types if len(parts) == 2]
    assert max(model["vocab"].values()) == base_vocab_size + len(new_types) - 1
    model[BASE_SIZE_FIELD] = base_vocab_size
    details = {"base_vocab_size": base_vocab_size, "base_sha256": base.sha256}
    if base.format == "tiktoken" and not description["added_tokens"]:
        details["warning"] = _RANK_FILE_WARNING.format(base_vocab_size)
        log.warning("%s", details["warning"])
    return JsonTokenizer(json.dumps(description, ensure_ascii=False).encode()), details


def _import_base(spec: TokenizerSpec, store: Store) -> Tokenizer:
    return import_tokenizer(
        TokenizerSpec.preset("pretrained", source=spec.source, pattern=spec.pattern), store
    )


def _parse_bpe(base: Tokenizer, spec: TokenizerSpec) -> Description:
    """Return the description of `base`, with each merge as a pair. Raise UserError unless it is plain BPE."""
    converted = base.as_tokenizer_json()
    # The conversion would drop an NFC normalizer, and the settings for truncation and padding.
    description: Description = json.loads(base.content if isinstance(base, JsonTokenizer) else converted)
    model = description["model"]
    if "merges" not in model:
        raise UserError(
            f"tokenizer=extend needs a BPE, but {base.entry} is a {model.get('type', 'different')} model, "
            "which has no merges to continue."
        )
    if affix := next(filter(model.get, ("continuing_subword_prefix", "end_of_word_suffix")), None):
        raise UserError(f"tokenizer=extend does not support a BPE with {affix}, which {base.entry} sets.")
    model["merges"] = [row.split(" ") if isinstance(row, str) else row for row in model["merges"]]
    description["added_tokens"] = description.get("added_tokens") or []
    _pin_added_tokens(description, str(spec.source))
    return description


def _pin_added_tokens(description: Description, source: str) -> None:
    """List the added tokens in the model's vocabulary. The library would renumber them after the new types.

    That includes tokens that only the source's `tokenizer_config.json` declares, as transformers adds those.
    """
    vocab = JsonTokenizer(json.dumps(description).encode()).compiled.get_vocabulary()
    added_tokens = [token | {"id": vocab[token["content"]]} for token in description["added_tokens"]]
    try:
        sidecars = Sidecars.from_files(
            [path for path in find_config_files(source) if path.name in SIDECAR_NAMES]
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"The configuration files of {source} cannot be read: {error}.") from None
    used_ids = set(vocab.values())
    for token in sidecars.added_tokens:
        if token["content"] not in vocab and token["id"] not in used_ids:
            vocab[token["content"]] = token["id"]
            added_tokens.append(token)
    description["added_tokens"] = added_tokens
    description["model"]["vocab"] = dict(sorted(vocab.items(), key=lambda item: item[1]))


def _is_byte_level(description: Description) -> bool:
    return any(step["type"] == "ByteLevel" for step in iter_steps(description.get("pre_tokenizer")))


def _build_word_pattern(model: Description) -> str:
    """Return SentencePiece's default limits on a type, for a vocabulary of characters.

    Its file often has no pretokenizer, so only its merges show these limits. Letters, digits and other
    characters stay apart, and digits stay single unless a merge of `model` joins two.
    """
    joins_digits = any(left[-1:].isdecimal() and right[:1].isdecimal() for left, right in model["merges"])
    number = r"[▁ ]*\p{Nd}+" if joins_digits else r"\p{Nd}"
    return f"{_WORD}|{number}|[▁ ]+"


def _build_splitter(description: Description) -> Splitter:
    steps = list(iter_steps(description.get("pre_tokenizer")))
    if not _is_byte_level(description):
        steps += [build_split_step(_build_word_pattern(description["model"])), _TO_BYTES]
    pipeline = {
        "normalizer": description.get("normalizer"),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "added_tokens": [token for token in description["added_tokens"] if not token.get("special")],
    }
    return Splitter(pipeline, lambda partition: count_pipeline_pretokens(partition, pipeline))


def _learn_types(description: Description, pretokens: Pretokens, limit: int) -> list[list[str]]:
    """Return the parts of up to `limit` new types, best first: a pair of types, or one character."""
    model, is_byte_level = description["model"], _is_byte_level(description)
    savings = {} if is_byte_level else _count_character_savings(pretokens, model["vocab"])
    tokens = [""] * (max(model["vocab"].values()) + 1)
    vocab = model["vocab"] | {character: index for index, character in enumerate(savings, len(tokens))}
    tokens += savings
    for token, index in vocab.items():
        tokens[index] = token
    symbols, counts = _encode_pretokens(model | {"vocab": vocab}, pretokens, is_byte_level).to_symbols()
    # These stand for other text than their names, so their concatenations would not decode.
    unmergeable = [model.get("unk_token")]
    unmergeable += [f"<0x{byte:02X}>" for byte in range(256) if model.get("byte_fallback")]
    symbols[np.isin(symbols, [vocab[token] for token in unmergeable if token in vocab])] = SEPARATOR
    existing = [token.encode() for token in tokens]
    pairs, applied_counts = learn_merges(
        symbols, counts, list(map(len, existing)), limit, existing_tokens=existing
    )
    # A character occurs at least as often as any merge that holds it, so it is ranked before that merge.
    candidates = [(saving, [character]) for character, saving in savings.items()]
    for (left, right), saving in zip(
        pairs.tolist(), np.minimum.accumulate(applied_counts).tolist(), strict=True
    ):
        candidates.append((saving, [tokens[left], tokens[right]]))
        tokens.append(tokens[left] + tokens[right])
    return [parts for _, parts in sorted(candidates, key=lambda candidate: -candidate[0])[:limit]]


def _count_character_savings(pretokens: Pretokens, vocab: dict[str, int]) -> dict[str, int]:
    """Return the byte tokens that a type would save, for each multi-byte character that `vocab` lacks."""
    savings: Counter[str] = Counter()
    for text, count in zip(
        _iter_texts(pretokens, is_byte_level=False), pretokens.counts.tolist(), strict=True
    ):
        for character in () if text.isascii() else text:
            if character not in vocab and not character.isascii():
                savings[character] += count * (len(character.encode()) - 1)
    return dict(sorted(savings.items()))


def _encode_pretokens(model: Description, pretokens: Pretokens, is_byte_level: bool) -> Pretokens:
    """Return `pretokens` as the ids that `model` gives each."""
    backend = CompiledTokenizer(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))

    def encode_batch(rows: slice) -> tuple[NDArray[np.int32], Sequence[int]]:
        encoded = backend.encode(list(_iter_texts(pretokens.select(rows), is_byte_level)))
        return np.concatenate(encoded, dtype=np.int32, casting="unsafe"), list(map(len, encoded))

    batches = list(map_batches(encode_batch, np.diff(pretokens.offsets), _BATCH_BYTES))
    ids = np.concatenate([np.empty(0, np.int32), *(batch_ids for batch_ids, _ in batches)])
    offsets = np.cumsum(np.concatenate([[0], *(sizes for _, sizes in batches)]))
    return Pretokens(ids, offsets, pretokens.counts)


def _iter_texts(pretokens: Pretokens, is_byte_level: bool) -> Iterator[str]:
    """Yield each of `pretokens` in the characters of the model's vocabulary."""
    text, convert = pretokens.text.tobytes(), bytes_to_unicode if is_byte_level else bytes.decode
    return (convert(text[start:end]) for start, end in pairwise(pretokens.offsets.tolist()))


def build_extension_key_fields(inputs: FitInput) -> dict[str, Any]:
    config_files = find_config_files(str(inputs.spec.source))
    return build_key_fields(inputs) | {
        "base": _import_base(inputs.spec, inputs.store).sha256,
        "extension_version": _VERSION,
        "config_files": {path.name: hash_source_file(path) for path in config_files},
    }


def copy_source_files(inputs: FitInput, tokenizer: Tokenizer, directory: Path) -> None:
    """Keep the special tokens' roles, the stop ids and the template, which `tokenizer.json` does not hold."""
    for path in find_config_files(str(inputs.spec.source)):
        (directory / path.name).write_bytes(path.read_bytes())
    inherit_provenance(tokenizer, _import_base(inputs.spec, inputs.store), directory, inputs.store)


KIND = Kind(
    fit=fit_extension,
    build_key_fields=build_extension_key_fields,
    build_splitter=lambda spec, store: _build_splitter(_parse_bpe(_import_base(spec, store), spec)),
    write_files=copy_source_files,
    shared_settings={"source", "pattern"},
    is_streamed=lambda _: True,
)
