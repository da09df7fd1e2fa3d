"""How a tokenizer splits numbers and indentation, and what it costs in each domain."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lmaudit.corpus import Partition
from lmaudit.corpus.suite import load_suite
from lmaudit.health.usage import Usage, measure_usage
from lmaudit.intrinsic.parallel import is_parallel
from lmaudit.intrinsic.segmentation import NotApplicable, describe_digit_grouping, segment_numbers
from lmaudit.specs.check import CheckSpec
from lmaudit.store import Store
from lmaudit.tokenization.probes import encode_probes, read_builtin_domains
from lmaudit.tokenization.round_trip import round_trip
from lmaudit.tokenization.tokenizer import Tokenizer

_NUMBERS = ("380", "381", "1845", "2025", "12345", "1000000", "3.14159")
_INDENTS = {
    **{f"{width} spaces": " " * width for width in (2, 4, 8, 12, 16)},
    **{"1 tab": "\t", "2 tabs": "\t\t", "4 tabs": "\t" * 4},
}


@dataclass(frozen=True)
class DomainCost:
    name: str
    text_bytes: int
    token_count: int
    ratio: float
    """Its cost over that of the cheapest domain."""


@dataclass(frozen=True)
class DomainCosts:
    source: str
    is_parallel: bool
    """True if the domains are translations. Cost is then tokens for the same content, and else per byte."""
    rows: Sequence[DomainCost]


def describe_digits(tokenizer: Tokenizer) -> str:
    """Return the rule by which numbers of 1 to 9 random digits are split, or "irregular"."""
    generator = random.Random(0)
    numbers = [f"n {generator.randrange(10**length)}" for length in range(1, 10) for _ in range(100)]
    encodable = [
        text for text, ids in zip(numbers, encode_probes(tokenizer, numbers), strict=True) if ids is not None
    ]
    encoded = round_trip(tokenizer, Partition.from_texts(encodable))
    rule = describe_digit_grouping(segment_numbers(encoded, tokenizer.token_bytes))
    return "not encodable" if isinstance(rule, NotApplicable) else rule


def split_numbers(tokenizer: Tokenizer) -> dict[str, list[int]]:
    encodings = zip(_NUMBERS, encode_probes(tokenizer, _NUMBERS), strict=True)
    return {number: ids.tolist() for number, ids in encodings if ids is not None}


def count_indentation_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Return the tokens that each indentation adds to a line of code."""
    plain, *indented = encode_probes(
        tokenizer, [f"if x:\n{indent}return" for indent in ("", *_INDENTS.values())]
    )
    return {
        name: len(ids) - len(plain)
        for name, ids in zip(_INDENTS, indented, strict=True)
        if ids is not None and plain is not None
    }


def measure_domain_costs(
    tokenizer: Tokenizer, usages: Sequence[Usage], spec: CheckSpec, store: Store
) -> DomainCosts:
    """Compare the domains of `spec.suite`; else those in `usages`, if several; else the built-in ones."""
    sizes: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    if spec.suite is not None:
        suite = load_suite(spec.suite, spec.reading, "reading", store=store)
        for name, text in suite.items():
            sizes[name], tokens[name] = (
                text.text_bytes,
                int(measure_usage(tokenizer, text, store).counts.sum()),
            )
        return _compare_domains("the suite", is_parallel(suite), sizes, tokens)
    for usage in usages:
        for name, size in usage.partition.domain_bytes.items():
            sizes[name] += size
            tokens[name] += int(usage.document_tokens[usage.partition.find_domain_rows(name)].sum())
    if len(sizes) > 1:
        return _compare_domains("the corpus", False, sizes, tokens)
    sizes, tokens = Counter(), Counter()
    for name, texts in read_builtin_domains().items():
        for document, ids in zip(texts, encode_probes(tokenizer, texts), strict=True):
            if ids is not None:
                sizes[name] += len(document.encode())
                tokens[name] += len(ids)
    return _compare_domains("the built-in suite", False, sizes, tokens)


def _compare_domains(
    source: str, parallel: bool, sizes: Mapping[str, int], tokens: Mapping[str, int]
) -> DomainCosts:
    costs = {name: count / (1 if parallel else sizes[name]) for name, count in tokens.items() if count}
    best = min(costs.values(), default=1)
    rows = [DomainCost(name, sizes[name], tokens[name], cost / best) for name, cost in costs.items()]
    return DomainCosts(source, parallel, sorted(rows, key=lambda row: row.ratio))
