"""The choices that a search covers, and the run that a design stands for."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from lmaudit.specs import RunSpec, TokenizerSpec
from lmaudit.tokenization.patterns import CONTRACTION

BASELINE_NAME = "gpt4"
PATTERN_CHOICES = {
    "digits": ("single", "whole"),
    "whitespace": ("runs",),
    "word_prefix": ("space",),
    "marks": ("attached",),
    "contractions": ("attached", "none"),
}
ALGORITHMS = ("mingram", "unigram", "superbpe")
MARKERS = ("words", "punctuation", "digits")
WEIGHT_EXPONENTS = {"tempered": 0.5, "uniform": 0.0}
"""A domain's fitting weight is proportional to this power of its given weight."""

_DIGIT_COUNTS = {"threes": 3, "single": 1, "whole": None}


@dataclass(frozen=True)
class Design:
    """One value for each choice. The defaults are the baseline."""

    algorithm: str = "bpe"
    markers: str = "none"
    case_codes: bool = False
    digits: str = "threes"
    whitespace: str = "newlines"
    word_prefix: str = "any"
    marks: str = "split"
    contractions: str = "split"
    fit_weights: str = "given"

    @property
    def changes(self) -> dict[str, Any]:
        """The choices that differ from the baseline's."""
        return {name: value for name, value in asdict(self).items() if value != getattr(Design, name)}

    @property
    def name(self) -> str:
        labels = (name if value is True else f"{name}:{value}" for name, value in self.changes.items())
        return " + ".join(labels) or BASELINE_NAME

    @property
    def has_markers(self) -> bool:
        return self.markers != "none"

    def apply(self, **changes: Any) -> Self:
        """Return a copy with `changes`, and without the pattern choices that it then ignores."""
        design = replace(self, **changes)
        ignored = set(PATTERN_CHOICES) if design.algorithm == "unigram" else set()
        ignored |= set(PATTERN_CHOICES) - {"digits"} if design.has_markers else set()
        return replace(design, **{name: getattr(Design, name) for name in ignored})

    def build_pattern(self) -> str:
        if not self.changes.keys() & PATTERN_CHOICES.keys():
            return BASELINE_NAME
        prefix = " ?" if self.word_prefix == "space" else r"[^\r\n\p{L}\p{N}]?"
        word = prefix + (r"\p{L}[\p{L}\p{M}]*" if self.marks == "attached" else r"\p{L}+")
        words = {"split": [CONTRACTION, word], "attached": [f"{word}{CONTRACTION}?"], "none": [word]}
        count = _DIGIT_COUNTS[self.digits]
        number = r"\p{N}" + (f"{{1,{count}}}" if count else "+")
        symbols = r" ?[^\s\p{L}\p{N}]+"
        separators = [symbols] if self.whitespace == "runs" else [symbols + r"[\r\n]*", r"\s*[\r\n]+"]
        # The bounded count keeps a long run of spaces from overflowing the backtracking stack.
        return "|".join([*words[self.contractions], number, *separators, r"\s{1,4096}(?!\S)|\s+"])

    def build_run(self, baseline: RunSpec, domain_weights: Mapping[str, float]) -> RunSpec:
        """Return `baseline` with this design, at its size and on its sample."""
        settings = baseline.tokenizer.model_dump(include={"vocab_size", "fit_bytes", "sample"})
        preset = BASELINE_NAME if self.algorithm == "bpe" else self.algorithm
        if self.has_markers:
            preset = "boundary_markers"
            settings |= {"marked": self.markers, "case_codes": self.case_codes, "algorithm": self.algorithm}
            settings |= {"max_digits": _DIGIT_COUNTS[self.digits]}
        elif self.algorithm != "unigram":
            settings |= {"pattern": self.build_pattern()}
            settings |= {"second_pattern": "superbpe"} if self.algorithm == "superbpe" else {}
        corpus = baseline.corpus
        if self.fit_weights != "given":
            exponent = WEIGHT_EXPONENTS[self.fit_weights]
            corpus = corpus.with_fit_weights(
                {name: round(weight**exponent, 4) for name, weight in domain_weights.items() if weight}
            )
        tokenizer = TokenizerSpec.preset(preset, name=self.name, **settings)
        return baseline.model_copy(update={"tokenizer": tokenizer, "corpus": corpus})


BASELINE = Design()


def list_single_changes(*, has_domains: bool) -> list[Design]:
    """Return each design that differs from the baseline in one choice."""
    choices: dict[str, tuple[str, ...]] = {**PATTERN_CHOICES, "algorithm": ALGORITHMS, "markers": MARKERS}
    if has_domains:
        choices |= {"algorithm": (*ALGORITHMS, "parity_bpe"), "fit_weights": tuple(WEIGHT_EXPONENTS)}
    return [BASELINE.apply(**{name: value}) for name, values in choices.items() for value in values]
