"""Run the orders of steps that tokenizers 0.23 accepts and 1.x rejects, one stage at a time.

The library runs the normalizer, the model and the decoder. Added tokens and pretokenizers are applied here,
with the semantics of 0.23.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
lazy import regex

from lmaudit.tokenization.byte_level import (
    BYTE_ALPHABET,
    build_split_step,
    bytes_to_unicode,
    iter_steps,
    serialize_bpe,
)
from lmaudit.tokenization.hf_backend import CompiledTokenizer, Ids, LibraryError
from lmaudit.tokenization.patterns import PATTERNS, has_possessive_count

_SPLIT_TYPES = ("Split", "Digits", "Punctuation", "Whitespace", "WhitespaceSplit", "CharDelimiterSplit")
_PUNCTUATION = r"[\p{P}!-/:-@\[-`{-~]"


class StagedTokenizer:
    @staticmethod
    def supports_pipeline(pipeline: dict[str, Any]) -> bool:
        steps = list(iter_steps(pipeline.get("pre_tokenizer")))
        return (
            pipeline.get("version", "1.0") == "1.0"
            and all(step.get("type") in (*_SPLIT_TYPES, "ByteLevel", "Metaspace") for step in steps)
            and not any(has_possessive_count(str(step.get("pattern"))) for step in steps)
            and not any(token.get("single_word") for token in pipeline.get("added_tokens") or ())
        )

    def __init__(self, pipeline: dict[str, Any]) -> None:
        self._steps = list(iter_steps(pipeline.get("pre_tokenizer")))
        is_byte_level = any(step["type"] == "ByteLevel" for step in iter_steps(pipeline.get("decoder")))
        bare = {"version": "1.0", "added_tokens": [], "model": pipeline["model"]}
        self._model = CompiledTokenizer(json.dumps(bare))
        added = pipeline.get("added_tokens") or []
        decoder = None if is_byte_level else pipeline.get("decoder")
        self._decoder = CompiledTokenizer(json.dumps(bare | {"added_tokens": added, "decoder": decoder}))
        self._vocabulary = self._decoder.get_vocabulary()
        self._added_tokens = [token for token in added if not token.get("special")]
        self._normalizer = None
        if normalizer := pipeline.get("normalizer"):
            # 1.x cannot run a normalizer alone, but with no merges the ids are the normalized bytes.
            vocab = {character: byte for byte, character in enumerate(BYTE_ALPHABET)}
            description = json.loads(serialize_bpe(vocab, [], None)) | {"normalizer": normalizer}
            self._normalizer = CompiledTokenizer(json.dumps(description))
        try:
            self.encode([" "])
        except (KeyError, TypeError, ValueError, regex.error) as error:
            raise LibraryError(str(error)) from None

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        documents = [list(self._pretokenize(text)) for text in texts]
        distinct = [part for part in dict.fromkeys(chain(*documents)) if isinstance(part, str)]
        ids = dict(zip(distinct, (array.tolist() for array in self._model.encode(distinct)), strict=True))
        return [
            np.fromiter(chain(*(ids[part] if isinstance(part, str) else [part] for part in parts)), np.int64)
            for parts in documents
        ]

    def decode(self, ids: Ids) -> str:
        return self._decoder.decode(ids)

    def get_vocabulary(self) -> dict[str, int]:
        return self._vocabulary

    def _pretokenize(self, text: str) -> Iterator[str | int]:
        """Yield the pretokens of `text`, and the ids of the added tokens between them."""
        is_first = True
        for raw_part in self._extract_added_tokens(text, normalized=False):
            for part in [raw_part] if isinstance(raw_part, int) else self._normalize_part(raw_part):
                if isinstance(part, int):
                    yield part
                else:
                    pretokens = [part]
                    for step in self._steps:
                        pretokens = [
                            output
                            for index, pretoken in enumerate(pretokens)
                            for output in _apply_step(step, pretoken, is_first and index == 0)
                        ]
                    yield from pretokens
                is_first = False

    def _normalize_text(self, text: str) -> str:
        if self._normalizer is None:
            return text
        return self._normalizer.encode([text])[0].astype(np.uint8).tobytes().decode()

    def _normalize_part(self, text: str) -> list[str | int]:
        return self._extract_added_tokens(self._normalize_text(text), normalized=True)

    def _extract_added_tokens(self, text: str, *, normalized: bool) -> list[str | int]:
        tokens = {
            self._normalize_text(token["content"]) if normalized else token["content"]: token
            for token in self._added_tokens
            if bool(token.get("normalized")) == normalized
        }
        parts: list[str | int] = []
        start = 0
        for match in regex.finditer(r"\L<tokens>", text, tokens=list(tokens)) if tokens else ():
            token, before = tokens[match[0]], text[start : match.start()]
            if token.get("lstrip"):  # `str.rstrip` would also remove U+001C to U+001F.
                before = before[: regex.match(r"(?r)\s*", before).start()]
            parts += [before, self._vocabulary[token["content"]]]
            start = regex.compile(r"\s*" if token.get("rstrip") else "").match(text, match.end()).end()
        return [part for part in (*parts, text[start:]) if part != ""]


def _apply_step(step: dict[str, Any], text: str, is_first: bool) -> list[str]:
    """Return the pretokens that `step` makes of `text`, which starts the document if `is_first`."""
    match step["type"]:
        case "ByteLevel":
            text = f" {text}" if step.get("add_prefix_space") and not text.startswith(" ") else text
            parts = regex.findall(PATTERNS["gpt2"], text) if step.get("use_regex", True) else [text]
            return [bytes_to_unicode(part.encode()) for part in parts]
        case "Metaspace":
            marker = step["replacement"]
            scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
            text = text.replace(" ", marker)
            if (scheme == "always" or (scheme == "first" and is_first)) and not text.startswith(marker):
                text = marker + text
            if not step.get("split", True):
                return [text]
            step = build_split_step(regex.escape(marker), "MergedWithNext")
        case "Digits":
            step = build_split_step(r"\p{N}" if step["individual_digits"] else r"\p{N}+")
        case "Punctuation":
            step = build_split_step(_PUNCTUATION, step.get("behavior", "Isolated"))
        case "Whitespace":
            return list(regex.findall(r"\w+|[^\w\s]+", text))
        case "WhitespaceSplit":
            step = build_split_step(r"\s+", "Removed")
        case "CharDelimiterSplit":
            step = build_split_step(regex.escape(step["delimiter"]), "Removed")
    return _split_text(step, text)


def _split_text(step: dict[str, Any], text: str) -> list[str]:
    pattern, behavior = step["pattern"], step["behavior"]
    expression = pattern["Regex"] if "Regex" in pattern else regex.escape(pattern["String"])
    is_inverted, start = bool(step.get("invert")), 0
    spans: list[tuple[str, bool]] = []
    for match in regex.finditer(expression, text, regex.MULTILINE):
        if start < match.start():
            spans.append((text[start : match.start()], is_inverted))
        spans.append((match[0], not is_inverted))
        start = match.end()
    if start < len(text):
        spans.append((text[start:], is_inverted))
    parts: list[str] = []
    was_match = None
    for span, is_match in spans:
        joins_previous = {
            "MergedWithPrevious": is_match and was_match is False,
            "MergedWithNext": was_match and not is_match,
            "Contiguous": is_match == was_match,
        }.get(behavior)
        if joins_previous:
            parts[-1] += span
        elif not (is_match and behavior == "Removed"):
            parts.append(span)
        was_match = is_match
    return [part for part in parts if part]
