"""Check a tokenizer on a corpus, and name the findings."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Corpus, Partition
from lmaudit.health.reachability import find_unreachable_types
from lmaudit.health.segmentation import (
    DomainCosts,
    count_indentation_tokens,
    describe_digits,
    measure_domain_costs,
    split_numbers,
)
from lmaudit.health.suspects import classify_private_data
from lmaudit.health.usage import Usage, measure_usage
from lmaudit.intrinsic.segmentation import is_partial_character
from lmaudit.progress import format_bytes
from lmaudit.specs import CorpusSpec
from lmaudit.specs.check import CheckSpec, FindingName
from lmaudit.store import Store, compute_cache_key
from lmaudit.tokenization import BuiltTokenizer, Tokenizer
from lmaudit.tokenization.byte_level import iter_steps
from lmaudit.tokenization.hf_backend import Ids
from lmaudit.tokenization.probes import EDGE_CASES, encode_probes
from lmaudit.tokenization.provenance import find_fitted_documents
from lmaudit.tokenization.sentencepiece_backend import SentencePieceTokenizer
from lmaudit.tokenization.tokenizer import JsonTokenizer
from lmaudit.tokenization.vocabulary import INVALID_UTF8_BYTES, list_added_tokens

MIN_SINGLE_DOCUMENT_COUNT, MIN_SINGLE_DOCUMENT_CHARACTERS = 5, 4
MAX_INDENTATION_TOKENS = 2
EXAMPLE_COUNT = 20
MIN_MEAN_COUNT_RATIO = 10
"""`unseen` needs a mean count per type of this many times `rare_below`: most types are far below the mean."""
_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_ZERO_COUNT_BOUND = 3
"""The one-sided 95% upper bound on a Poisson mean after no occurrence."""


@dataclass(frozen=True)
class Finding:
    ids: Sequence[int] = ()
    """The types concerned, the most notable first."""
    cases: Sequence[str] = ()
    """What is concerned, for a finding that is not about types."""

    @property
    def count(self) -> int:
        return len(self.ids) + len(self.cases)


@dataclass(frozen=True)
class TokenizerCheck:
    name: str
    tokenizer: Tokenizer
    corpus: CorpusSpec = field(repr=False)
    spec: CheckSpec
    usages: Sequence[Usage] = field(repr=False)
    """Of the text that is counted: what the fit did not read, or the fitting text if there is no other."""
    counts_fitting_text: bool
    excluded_bytes: int
    """The size of the documents of `lm_train`, `tok_val` and `lm_val` that the fit read."""
    counts: NDArray[np.int64] = field(repr=False)
    findings: dict[FindingName, Finding] = field(repr=False)
    digit_rule: str
    numbers: dict[str, list[int]] = field(repr=False)
    indentation_tokens: dict[str, int]
    domain_costs: DomainCosts = field(repr=False)

    @property
    def key(self) -> str:
        settings = self.spec.model_dump(mode="json", exclude={"fail_on"})
        texts = [usage.partition.sha256 for usage in self.usages]
        return compute_cache_key({"tokenizer": self.tokenizer.sha256, "texts": texts, "settings": settings})

    @property
    def text_bytes(self) -> int:
        return sum(usage.partition.text_bytes for usage in self.usages)

    @property
    def token_count(self) -> int:
        return int(self.counts.sum())

    @property
    def required_token_count(self) -> int:
        """The fewest tokens for which `unseen` says more about the types than about the size of the text."""
        return MIN_MEAN_COUNT_RATIO * self.spec.rare_below * self.tokenizer.vocab_size

    @property
    def is_unseen_conclusive(self) -> bool:
        is_enough = self.token_count >= self.required_token_count or not self.findings["unseen"].count
        return is_enough and not self.counts_fitting_text

    @property
    def target_scale(self) -> float:
        """The factor from a count to the expected occurrences in the target's tokens."""
        return self.spec.target_tokens / max(1, self.token_count)

    @property
    def zero_count_bound(self) -> float:
        """An upper bound (95%) on the target's occurrences of a type that never occurred."""
        return _ZERO_COUNT_BOUND * self.target_scale

    def list_caveats(self) -> list[str]:
        """Return sentences on what was left out of the counts, and on why `unseen` is inconclusive."""
        caveats = [f"{format_bytes(self.excluded_bytes)} that the fit read are left out."] * bool(
            self.excluded_bytes
        )
        if self.is_unseen_conclusive:
            return caveats
        required_bytes = self.required_token_count * self.text_bytes // max(1, self.token_count)
        cause = (
            "The fit read all of this text, so `unseen` is inconclusive."
            if self.counts_fitting_text
            else "That is too little text for `unseen`, where many types are rare by chance."
        )
        return [
            *caveats,
            f"{cause} It needs {self.required_token_count:,} tokens (about {format_bytes(required_bytes)}) "
            "that the fit did not read: run `lmaudit check` on such a corpus, with enough sample_bytes.",
        ]

    @property
    def failed(self) -> list[str]:
        """The findings in `fail_on` whose count is above 0."""
        failing_names = self.spec.failing_names
        return [name for name, finding in self.findings.items() if finding.count and name in failing_names]

    def format_type(self, index: int) -> str:
        r"""Return a type's quoted text, with `\xNN` for each byte that is only part of a character."""
        text = self.tokenizer.token_bytes[index].decode(errors="surrogateescape")
        quoted = re.sub(r"(\\\\)|\\udc(..)", lambda match: match[1] or rf"\x{match[2].upper()}", repr(text))
        return quoted + " (duplicate)" * (index in self._duplicate_ids)

    @cached_property
    def _duplicate_ids(self) -> set[int]:
        """The unreachable types with another type's bytes, such as the fallback `<0x41>` beside `A`."""
        tokens = self.tokenizer.token_bytes
        type_counts = Counter(tokens)
        return {index for index in self.findings["unreachable"].ids if type_counts[tokens[index]] > 1}

    def summary(self) -> dict[str, Any]:
        scale = self.target_scale
        findings = {
            name: {
                "count": finding.count,
                "ids": sorted(finding.ids),
                "examples": [
                    {"id": index, "text": self.format_type(index), "count": int(self.counts[index])}
                    | {"expected_in_target": float(self.counts[index] * scale)}
                    for index in finding.ids[:EXAMPLE_COUNT]
                ]
                + [{"text": case} for case in finding.cases[:EXAMPLE_COUNT]],
            }
            for name, finding in self.findings.items()
        }
        return {
            "name": self.name,
            "sha256": self.tokenizer.sha256,
            "vocab_size": self.tokenizer.vocab_size,
            "text_bytes": self.text_bytes,
            "tokens": self.token_count,
            "excluded_bytes": self.excluded_bytes,
            "unseen_conclusive": self.is_unseen_conclusive,
            "target_tokens": self.spec.target_tokens,
            "zero_count_bound": self.zero_count_bound,
            "findings": findings,
            "digits": self.digit_rule,
            "indentation_tokens": self.indentation_tokens,
            "parallel": self.domain_costs.is_parallel,
            "domains": {row.name: asdict(row) for row in self.domain_costs.rows},
            "failed": self.failed,
        }


def check_built_tokenizer(
    built: BuiltTokenizer, corpus: Corpus, spec: CheckSpec, store: Store, *, is_exported: bool = False
) -> TokenizerCheck:
    """With `is_exported`, `round_trip` is for the export's file, which has no NFC normalizer."""
    tokenizer, tokens = built.tokenizer, built.tokenizer.token_bytes

    def measure_partitions(partitions: Iterable[Partition]) -> list[Usage]:
        samples = (partition.shuffle(0).take_prefix(spec.sample_bytes) for partition in partitions)
        return [measure_usage(tokenizer, sample, store) for sample in samples if len(sample)]

    # A type that only the fitting text has is not trained, so that text is left out of the counts.
    # A fit with other shares than those of `corpus` has read documents of other roles too.
    others = list_partitions(corpus, "lm_train", "tok_val", "lm_val")
    masks = {partition: find_fitted_documents(tokenizer, partition, store) for partition in others}
    fitted = [partition.select(np.flatnonzero(mask)) for partition, mask in masks.items()]
    fit_usages = measure_partitions(
        ([built.sample] if built.sample else list_partitions(corpus, "tok_fit")) + fitted
    )
    other_usages = measure_partitions(
        partition.select(np.flatnonzero(~mask)) for partition, mask in masks.items()
    )
    if not fit_usages + other_usages:
        corpus.require("lm_train")
    usages, all_usages = other_usages or fit_usages, fit_usages + other_usages
    counts = np.sum([usage.counts for usage in usages], axis=0)
    all_counts = np.sum([usage.counts for usage in all_usages], axis=0)
    document_counts = np.sum([usage.document_counts for usage in all_usages], axis=0)

    added_tokens = list_added_tokens(tokenizer)
    excluded = {index for index, token in added_tokens.items() if token["special"]} | {tokenizer.unknown_id}
    # A Python class shows part of a character only as U+FFFD, which `token_bytes` holds as the byte FF.
    has_file = isinstance(tokenizer, JsonTokenizer | SentencePieceTokenizer)
    opaque = {index for index, token in enumerate(tokens) if not has_file and b"\xff" in token}
    invalid_bytes = [
        index
        for index, token in enumerate(tokens)
        if len(token) == 1 and token in INVALID_UTF8_BYTES and index not in opaque
    ]
    excluded.update(invalid_bytes)
    texts = {
        index: token.decode(errors="replace")
        for index, token in enumerate(tokens)
        if token and index not in excluded
    }
    # Varied text first: a long name is more notable than a long rule of hyphens.
    ordinary = sorted(texts, key=lambda index: -len(set(texts[index])) - len(texts[index]) / 100)
    candidates = (index for index in texts if not all_counts[index] and index not in opaque)
    unreachable = set(find_unreachable_types(tokenizer, candidates, store))
    unseen = [index for index in ordinary if counts[index] < spec.rare_below and index not in unreachable]
    single_document = [
        index
        for index in np.flatnonzero(
            (document_counts == 1) & (all_counts >= MIN_SINGLE_DOCUMENT_COUNT)
        ).tolist()
        if len(texts.get(index, "").strip()) >= MIN_SINGLE_DOCUMENT_CHARACTERS
    ]
    digit_rule, indentation = describe_digits(tokenizer), count_indentation_tokens(tokenizer)
    costs = measure_domain_costs(tokenizer, usages, spec, store)
    findings: dict[FindingName, Finding] = {
        "unreachable": Finding([index for index in ordinary if index in unreachable]),
        "unseen": Finding(sorted(unseen, key=lambda index: counts[index])),
        "missing_bytes": Finding(cases=_list_missing_bytes(tokenizer)),
        "round_trip": Finding(cases=_list_losses(tokenizer, all_usages, applies_nfc=not is_exported)),
        "special_in_text": Finding(_find_triggered_tokens(tokenizer, added_tokens)),
        "long": Finding([index for index in ordinary if len(texts[index].strip()) >= spec.long_characters]),
        "private_data": Finding([index for index in ordinary if classify_private_data(tokens[index])]),
        "single_document": Finding(sorted(single_document, key=lambda index: -len(set(texts[index])))),
        "irregular_digits": Finding(
            [index for index in texts if digit_rule == "irregular" and re.search(rb"\d\d", tokens[index])]
        ),
        "split_indentation": Finding(
            cases=[
                f"{name}: {count} tokens"
                for name, count in indentation.items()
                if count > MAX_INDENTATION_TOKENS
            ]
        ),
        "expensive_domains": Finding(
            cases=[
                f"{row.name}: {row.ratio:.2f} times"
                for row in costs.rows[::-1]
                if row.ratio > spec.max_cost_ratio
            ]
        ),
        "partial_characters": Finding(
            sorted(
                (index for index in texts if len(tokens[index]) > 1 and is_partial_character(tokens[index])),
                key=lambda index: -counts[index],
            )
        ),
        "invalid_utf8_bytes": Finding(invalid_bytes),
    }
    return TokenizerCheck(
        name=built.spec.labelled().name,
        tokenizer=tokenizer,
        corpus=corpus.spec,
        spec=spec,
        usages=usages,
        counts_fitting_text=not other_usages
        and any(find_fitted_documents(tokenizer, usage.partition, store).any() for usage in usages),
        excluded_bytes=sum(partition.text_bytes for partition in fitted) if other_usages else 0,
        counts=counts,
        findings=findings,
        digit_rule=digit_rule,
        numbers=split_numbers(tokenizer),
        indentation_tokens=indentation,
        domain_costs=costs,
    )


def list_partitions(corpus: Corpus, *roles: str) -> list[Partition]:
    """Return those of `roles` that have documents."""
    return [corpus.partition(role) for role in roles if corpus.manifest.partitions[role].documents]


def _find_first_loss(tokenizer: Tokenizer, texts: Sequence[str]) -> list[int | None]:
    """Return the offset of the first byte of each text that does not round-trip, or None."""
    offsets = []
    for text, ids in zip(texts, encode_probes(tokenizer, texts), strict=True):
        expected, decoded = text.encode(), b"" if ids is None else tokenizer.decode(ids)
        differences = (
            index for index, pair in enumerate(zip(expected, decoded, strict=False)) if pair[0] != pair[1]
        )
        offsets.append(None if expected == decoded else next(differences, min(len(expected), len(decoded))))
    return offsets


def _list_missing_bytes(tokenizer: Tokenizer) -> list[str]:
    """Return the bytes of UTF-8 that are no type, unless a rare character with that byte round-trips."""
    code_points = (*range(0x800), *range(0x800, 0x110000, 0x800), *range(0x10FFBD, 0x10FFFD))
    characters = (chr(code) for code in code_points if not 0xD800 <= code < 0xE000)
    probes = {byte: f"a{character}a" for character in characters for byte in character.encode()}
    types = set(tokenizer.token_bytes)
    untyped = [byte for byte in sorted(probes) if bytes([byte]) not in types]
    losses = _find_first_loss(tokenizer, [probes[byte] for byte in untyped])
    return [f"0x{byte:02X}" for byte, loss in zip(untyped, losses, strict=True) if loss is not None]


class _NormalizingTokenizer(JsonTokenizer):
    """Encodes documents with the file's NFC normalizer, which lmaudit otherwise leaves out."""

    def encode_documents(self, texts: Sequence[str]) -> list[Ids]:
        return self.encode(texts)


def _has_nfc(tokenizer: Tokenizer) -> bool:
    normalizer = isinstance(tokenizer, JsonTokenizer) and json.loads(tokenizer.content).get("normalizer")
    return any(step["type"] == "NFC" for step in iter_steps(normalizer or None))


def _list_losses(tokenizer: Tokenizer, usages: Sequence[Usage], *, applies_nfc: bool) -> list[str]:
    """Name the built-in edge cases and the documents that do not round-trip, with no quotation."""

    def describe_loss(text: bytes, offset: int) -> str:
        start = len(text[:offset].decode(errors="ignore").encode())
        character = text[start : start + 4].decode(errors="ignore")[:1]
        return f"at byte {offset:,}" + (f", U+{ord(character):04X}" if character else ", the end")

    if applies_nfc and _has_nfc(tokenizer):
        tokenizer = _NormalizingTokenizer(tokenizer.content)
    losses = ["every text: it decodes with an added leading space"] * tokenizer.adds_prefix_space
    for usage in usages:
        partition, document_offsets = usage.partition, dict(usage.mismatches.tolist())
        if isinstance(tokenizer, _NormalizingTokenizer):
            texts = {
                row: text for row, text in enumerate(partition) if not unicodedata.is_normalized("NFC", text)
            }
            document_offsets |= zip(texts, _find_first_loss(tokenizer, list(texts.values())), strict=True)
        losses += [
            f"{partition.get_origin(index)}: {describe_loss(partition.get_document(index), offset)}"
            for index, offset in sorted(document_offsets.items())
            if offset is not None
        ]
    offsets = _find_first_loss(tokenizer, list(EDGE_CASES.values()))
    return losses + [
        f"built-in text with {label}: {describe_loss(text.encode(), offset)}"
        for (label, text), offset in zip(EDGE_CASES.items(), offsets, strict=True)
        if offset is not None
    ]


def _find_triggered_tokens(tokenizer: Tokenizer, added_tokens: dict[int, dict[str, Any]]) -> list[int]:
    """Return the special tokens and added markers that the file's library produces from their spelling.

    By default, tokenizers matches every added token in text. SentencePiece matches no control piece.
    """
    if not isinstance(tokenizer, JsonTokenizer):
        return []
    return [
        index
        for index, token in added_tokens.items()
        if token["special"] or _MARKER.fullmatch(token["content"])
    ]
