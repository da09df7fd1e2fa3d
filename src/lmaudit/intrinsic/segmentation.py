"""How a tokenizer's token boundaries relate to words, characters and numbers."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from lmaudit.corpus import Partition
from lmaudit.tokenization.round_trip import RoundTrip

UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
MAX_UNSPACED_FRACTION = 0.2
MAX_WORD_CHARACTERS = 30
LONG_NUMBER = 4
MIN_RULE_FRACTION = 0.99

_BATCH_BYTES = 250_000
_DIGITS_AS_ZEROS = bytes(ord("0" if chr(byte) in "0123456789" else " ") for byte in range(256))

Groups = tuple[int, ...]
"""The digits in each token of a number, from the left."""

_RULES: dict[str, Callable[[Groups], bool]] = {
    "single digits": lambda groups: max(groups) == 1,
    "whole": lambda groups: len(groups) == 1,
    "threes from the left": lambda groups: groups[-1] <= 3 and set(groups[:-1]) <= {3},
    "threes from the right": lambda groups: groups[0] <= 3 and set(groups[1:]) <= {3},
}


@dataclass(frozen=True)
class NotApplicable:
    """The value of a metric that is undefined, with the reason."""

    reason: str


def count_words(text: Partition) -> int | NotApplicable:
    """Return the number of words in `text` by `str.split`, unless whitespace does not delimit them."""
    unspaced_run = regex.compile("[" + "".join(rf"\p{{{script}}}" for script in UNSPACED_SCRIPTS) + "]+")
    words = characters = unspaced = 0
    for batch in text.split_batches(_BATCH_BYTES):
        joined = b" ".join([b"", *batch.iter_documents()])
        data = np.frombuffer(joined, np.uint8)
        non_ascii = data[data > 0x7F].tobytes().decode()
        unspaced += len("".join(unspaced_run.findall(non_ascii)))
        for space in set(re.findall(r"\s", non_ascii)):
            joined = joined.replace(space.encode(), b" ")
        data = np.frombuffer(joined, np.uint8)
        in_word = (data > 0x20) | (data < 0x09) | ((data > 0x0D) & (data < 0x1C))
        words += int(np.count_nonzero(in_word[1:] > in_word[:-1]))
        characters += int(np.count_nonzero(in_word & (data & 0xC0 != 0x80)))
    if unspaced > MAX_UNSPACED_FRACTION * characters:
        return NotApplicable("the text is in a script that puts no spaces between words")
    if not words or characters > MAX_WORD_CHARACTERS * words:
        return NotApplicable("the text has too few spaces to be read as words")
    return words


def is_partial_character(token: bytes) -> bool:
    return len(token.decode(errors="ignore").encode()) < len(token)


def segment_numbers(encoded: RoundTrip, token_bytes: Sequence[bytes]) -> Counter[Groups]:
    """Return the count of each segmentation of a run of ASCII digits: `19|845` counts as (2, 3)."""
    # A type with digits is masked as zeros, after a space, or after a bar if it follows another such type.
    digit_masks = np.empty((len(token_bytes), 2), object)
    for index in np.flatnonzero(encoded.counts).tolist():
        if b"0" in (shape := token_bytes[index].translate(_DIGITS_AS_ZEROS)):
            digit_masks[index] = b" " + shape, b"|" + shape
    positions = np.flatnonzero(digit_masks[:, 0].astype(bool)[encoded.ids])
    is_continuation = (np.diff(positions, prepend=-1) == 1) & ~np.isin(
        positions, encoded.offsets, kind="table"
    )
    row = b"".join(digit_masks[encoded.ids[positions], is_continuation.astype(np.intp)].tolist())
    numbers = Counter(re.findall(rb"0+(?:\|0+)*", row))
    return Counter({tuple(map(len, shape.split(b"|"))): count for shape, count in numbers.items()})


def compute_digits_per_token(numbers: Mapping[Groups, float]) -> float | NotApplicable:
    if not numbers:
        return NotApplicable("the text has no digits")
    digits = sum(sum(groups) * count for groups, count in numbers.items())
    return digits / sum(len(groups) * count for groups, count in numbers.items())


def describe_digit_grouping(numbers: Mapping[Groups, float]) -> str | NotApplicable:
    """Return the rule that 99% of both the long and the short `numbers` follow, or "irregular".

    Years alone, split as `201|5`, would pass for threes from the left.
    """
    long = {groups: count for groups, count in numbers.items() if sum(groups) >= LONG_NUMBER}
    short = {groups: count for groups, count in numbers.items() if groups not in long}
    if not long:
        return NotApplicable(f"the text has no number of {LONG_NUMBER} or more digits")
    matching_rules = [
        name
        for name, rule in _RULES.items()
        if all(
            sum(count for groups, count in subset.items() if rule(groups))
            >= MIN_RULE_FRACTION * sum(subset.values())
            for subset in (long, short)
        )
    ]
    # Numbers of six or nine digits are split alike from either end.
    return "threes" if len(matching_rules) > 1 else next(iter(matching_rules), "irregular")
