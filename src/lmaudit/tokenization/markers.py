"""Word-boundary markers and case codes as steps of a `tokenizer.json`.

The normalizer puts MARKER at both ends of each word, and replaces a space between two marked units by two
markers. The decoder turns two markers into a space and deletes the others. The symbols are control
characters, so each is one base type; where the text has one of them, it is escaped.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lmaudit.tokenization.byte_level import build_replace_step, iter_steps
from lmaudit.tokenization.hf_backend import Ids
from lmaudit.tokenization.patterns import PUNCTUATION, SCRIPT_RUN, UNSPACED_RUN, WORD_CHARACTER

MARKER, TITLE_CODE, UPPER_CODE, ESCAPE = "\x01", "\x02", "\x03", "\x10"
_TAG = "\x04"
"""Follows the letters whose case is about to change. It exists only between steps."""
_ESCAPED = {
    symbol: ESCAPE + chr(0x11 + index)
    for index, symbol in enumerate((ESCAPE, MARKER, TITLE_CODE, UPPER_CODE, _TAG))
}
MAX_UPPER_LETTERS = 32
"""A longer word in capitals gets no code, which bounds the lookahead."""
_MAX_RUN = 4096
"""Keeps a long run of punctuation or digits from overflowing the backtracking stack."""
_CODE = f"[{TITLE_CODE}{UPPER_CODE}]"
_BEFORE_TAG = f"(?=[^{MARKER}{_TAG}]{{0,{MAX_UPPER_LETTERS}}}{_TAG})"
_RESTORE_SPACES = build_replace_step(MARKER * 2, " ")

MarkedUnits = Literal["words", "punctuation", "digits"]
"""Each value includes those before it."""
_MARKED_CHARACTERS = {
    "words": WORD_CHARACTER,
    "punctuation": f"[{WORD_CHARACTER}{PUNCTUATION}]",
    "digits": rf"[{WORD_CHARACTER}{PUNCTUATION}\p{{N}}]",
}


def build_normalizer(units: MarkedUnits, capitals: str) -> dict[str, Any]:
    """Return the normalizer. Only the letters in `capitals` are replaced by a code and their lowercase."""
    marked, word = _MARKED_CHARACTERS[units], WORD_CHARACTER
    steps = [
        *(build_replace_step(symbol, escaped) for symbol, escaped in _ESCAPED.items()),
        build_replace_step(f"(?<={marked}) (?={marked})", MARKER * 2),
        # tokenizers 0.23 panics on an empty match at offset 0, so that marker is added and then checked.
        {"type": "Prepend", "prepend": MARKER},
        build_replace_step(f"(?<={word})(?![{word}{MARKER}])|(?<=[^{word}{MARKER}])(?={word})", MARKER),
        build_replace_step(rf"\A{MARKER}(?!{word})", ""),
    ]
    if capitals:
        upper_word = f"[{capitals}]{{2,{MAX_UPPER_LETTERS}}}"
        steps += [
            build_replace_step(rf"{MARKER}[{capitals}]\K(?=[^\p{{Lu}}\p{{Lt}}{MARKER}]*{MARKER})", _TAG),
            build_replace_step(rf"{MARKER}{upper_word}\K(?={MARKER})", _TAG),
            build_replace_step(f"{MARKER}(?=[{capitals}]{_TAG})", TITLE_CODE + MARKER),
            build_replace_step(f"{MARKER}(?={upper_word}{_TAG})", UPPER_CODE + MARKER),
            *(build_replace_step(capital + _BEFORE_TAG, capital.lower()) for capital in capitals),
            build_replace_step(_TAG, ""),
        ]
    return {"type": "Sequence", "normalizers": steps}


def build_decoder_steps(capitals: str) -> list[dict[str, Any]]:
    """Return the steps that invert `build_normalizer` on the concatenated tokens."""
    case_steps = [
        build_replace_step(rf"{TITLE_CODE}{MARKER}.\K|{UPPER_CODE}{MARKER}[^{MARKER}]+\K", _TAG),
        *(build_replace_step(capital.lower() + _BEFORE_TAG, capital) for capital in capitals),
        build_replace_step(f"{_CODE}|{_TAG}", ""),
    ]
    return [
        *(case_steps if capitals else ()),
        _RESTORE_SPACES,
        build_replace_step(MARKER, ""),
        *(build_replace_step(escaped, symbol) for symbol, escaped in reversed(_ESCAPED.items())),
    ]


def build_pattern(max_digits: int | None) -> str:
    """Return the regex whose matches in normalized text are the units, each with its markers."""
    run = rf"{PUNCTUATION}{{1,{_MAX_RUN}}}|\p{{N}}{{1,{max_digits or _MAX_RUN}}}"
    return (
        f"{_CODE}?{MARKER}?(?:{SCRIPT_RUN}){MARKER}?"
        rf"|{MARKER}?(?:{run})(?:{MARKER}(?={_CODE}?{MARKER}))?|{UNSPACED_RUN}|\s+"
    )


def has_markers(decoder: Any) -> bool:
    return _RESTORE_SPACES in iter_steps(decoder)


@dataclass(frozen=True)
class MarkedTypes:
    """The text that the types of a vocabulary with markers represent."""

    token_bytes: list[bytes]
    """The usual text of each type, in which a leading marker is a space."""
    lengths: NDArray[np.int64]
    """The bytes of text that each type covers, without such a space."""
    starts_with_marker: NDArray[np.bool_]
    """A case code counts, since a marker follows it."""
    ends_with_marker: NDArray[np.bool_]

    @classmethod
    def from_pieces(cls, pieces: Sequence[bytes]) -> MarkedTypes:
        codes = TITLE_CODE + UPPER_CODE
        return cls(
            list(map(_render_piece, pieces)),
            np.array([len(piece.translate(None, (MARKER + codes + ESCAPE).encode())) for piece in pieces]),
            np.array([piece.startswith(tuple(map(str.encode, MARKER + codes))) for piece in pieces]),
            np.array([piece.endswith(MARKER.encode()) for piece in pieces]),
        )

    def measure_tokens(self, ids: Ids, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the bytes of text that each of `ids` covers. Documents start at `offsets`.

        A deleted space belongs to the token after it.
        """
        follows_marker = np.append(False, self.ends_with_marker[ids])
        follows_marker[offsets] = False
        return np.asarray(self.lengths[ids] + (follows_marker[:-1] & self.starts_with_marker[ids]))


def _render_piece(piece: bytes) -> bytes:
    """A piece that has no text, such as a lone case code, is returned unchanged."""
    text = piece.decode(errors="surrogateescape")
    if text.startswith((TITLE_CODE, UPPER_CODE)):
        end = 3 if text[0] == TITLE_CODE else len(text)
        text = text[1:end].upper() + text[end:]
    text = re.sub(f"^{MARKER}", " ", text).replace(MARKER, "")
    for symbol, escaped in reversed(_ESCAPED.items()):
        text = text.replace(escaped, symbol)
    return text.encode(errors="surrogateescape") or piece
