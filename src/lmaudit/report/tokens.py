"""Tokens as a page draws them: readable text, also where a token holds only part of a character."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from lmaudit.intrinsic.segmentation import is_partial_character
from lmaudit.report.terminal import escape_control_characters

_SPACES = str.maketrans({" ": "\N{MIDDLE DOT}", "\n": "↵", "\t": "→", "\r": r"\r"})


@dataclass(frozen=True)
class DisplayedToken:
    text: str
    """The characters that end in this token, which can be none."""
    partial_bytes: str | None
    """The token in hexadecimal, if it starts or ends inside a character."""


def format_tokens(tokens: Sequence[bytes]) -> list[DisplayedToken]:
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    return [
        DisplayedToken(
            escape_control_characters(decoder.decode(token, final=number == len(tokens)).translate(_SPACES)),
            token.hex(" ") if is_partial_character(token) else None,
        )
        for number, token in enumerate(tokens, 1)
    ]
