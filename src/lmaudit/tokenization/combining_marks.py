"""Detect a pattern that splits words at combining marks, such as the vowel signs of Hindi, Tamil and Thai."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

lazy import regex

from lmaudit.corpus import Corpus, Partition
from lmaudit.specs import TokenizerSpec

MARKS_PRESET = "gpt2_marks"
MIN_MARK_FRACTION = 0.05
"""Of all characters. Hindi, Tamil, Thai and vowelled Arabic have several times this fraction."""
_SAMPLE_BYTES = 100_000
_PROBE = "\u0915\u093f\u0924"
"""A Devanagari letter, a vowel sign and a letter."""
_SPLITTING_PATTERNS = ("gpt2", "gpt4", "llama3", "qwen")


def compute_mark_fraction(text: Partition) -> float:
    """Return the fraction of combining marks among the characters of a sample of `text`."""
    counts: Counter[str] = Counter()
    for document in text.shuffle(0).take_prefix(_SAMPLE_BYTES):
        counts.update(document[:_SAMPLE_BYTES])
    mark_count = sum(
        count for character, count in counts.items() if unicodedata.category(character)[0] == "M"
    )
    return mark_count / max(1, counts.total())


def splits_at_marks(spec: TokenizerSpec) -> bool:
    """True if `spec` is fitted, and its final vocabulary is confined by a pattern that splits at marks."""
    if not spec.is_fitted or spec.pattern is None or spec.kind == "superbpe":
        return False
    if spec.pattern.isidentifier():
        return spec.pattern in _SPLITTING_PATTERNS
    try:
        return any(match[0] != _PROBE for match in regex.finditer(spec.pattern, _PROBE))
    except regex.error:
        return False


def explain_mark_splitting(spec: TokenizerSpec, text: Partition) -> str | None:
    """Return the cause and the fix if `spec.pattern` splits many words of `text`, and otherwise None."""
    if not splits_at_marks(spec) or (fraction := compute_mark_fraction(text)) < MIN_MARK_FRACTION:
        return None
    return (
        f"the pattern {spec.pattern} splits words at combining marks, which are {fraction:.0%} of the "
        f"characters; the tokenizer {MARKS_PRESET} keeps marks with their letters"
    )


def propose_marks_preset(specs: Sequence[TokenizerSpec], corpus: Corpus) -> str | None:
    """Return advice to add `MARKS_PRESET` if one of `specs` splits a domain of `tok_fit` at its marks."""
    spec = next(filter(splits_at_marks, specs), None)
    if spec is None or any(other.pattern == MARKS_PRESET for other in specs):
        return None
    text = corpus.partition("tok_fit")
    for domain in text.domain_bytes:
        if cause := explain_mark_splitting(spec, text.select(text.find_domain_rows(domain))):
            location = f"the domain '{domain}'" if len(text.domain_bytes) > 1 else "this corpus"
            return f"In {location}, {cause}. Add {MARKS_PRESET} to tokenizers=[...]."
    return None
