"""Escape text for LaTeX, so that any name or token compiles under pdfLaTeX and with Unicode engines."""

import re
import unicodedata

from lmaudit.report.terminal import escape_control_characters

_REPLACEMENTS = (
    {character: rf"\{character}" for character in "#$%&_{}"}
    # Brackets and stars at the start of a row would be read as arguments of the \\ before it.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "\N{MINUS SIGN}": "$-$",
        "\N{MULTIPLICATION SIGN}": r"$\times$",
    }
)
_DEFAULT_FONT_SYMBOLS = "ßłŁøØæÆœŒ…·°\N{EN DASH}\N{EM DASH}\u2018\u2019\u201c\u201d"
_UNICODE_MACRO = r"\providecommand{\unichar}[2]{\ifdefined\Umathcode#1\else{[U+#2]}\fi}"
"""XeLaTeX and LuaLaTeX typeset the character, and pdfLaTeX its code point."""


def escape_latex(text: str) -> str:
    """Return `text` on one line, with special characters escaped and ligatures of `-`, `,` and `'` broken."""
    escaped = "".join(map(_escape_character, join_lines(text)))
    return re.sub(r"([-,'])(?=\1)", r"\1{}", escaped)


def add_macros(source: str) -> str:
    """Return `source`, preceded by the definition of the macro that `escape_latex` may have used in it."""
    return f"{_UNICODE_MACRO}\n{source}" if "\\unichar{" in source else source


def format_caption(text: str, label: str) -> str:
    # Notes quote names in straight quotes, of which LaTeX would draw both as closing ones.
    caption = re.sub(r"(?<!\S)'", "`", escape_latex(text))
    return rf"\caption{{{caption}}}\label{{{re.sub(r'[^A-Za-z0-9_:]', '-', label)}}}"


def join_lines(text: str) -> str:
    return escape_control_characters(text).replace("\n", " ")


def _escape_character(character: str) -> str:
    if character.isascii() or character in _REPLACEMENTS:
        return _REPLACEMENTS.get(character, character)
    base, *accents = list(unicodedata.normalize("NFD", character))
    # The default font encoding has no ogonek.
    is_accented_latin = character <= "ž" and base.isalpha() and accents not in ([], ["\N{COMBINING OGONEK}"])
    if is_accented_latin or character in _DEFAULT_FONT_SYMBOLS:
        return character
    return rf"\unichar{{{character}}}{{{ord(character):04X}}}"
