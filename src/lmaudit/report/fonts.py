"""Find fonts for the characters that Matplotlib's own font lacks, and escape those that no font has."""

import re
from contextlib import suppress
from functools import cache

lazy from matplotlib import font_manager
lazy from matplotlib.ft2font import FT2Font

from lmaudit.progress import log

DEFAULT_FAMILY = "DejaVu Sans"


@cache
def find_font_family(character: str) -> str | None:
    """Return the family of an installed font that has `character`, or None if there is none."""
    code = ord(character)
    if character.isascii() or font_manager.get_font(font_manager.findfont(DEFAULT_FAMILY)).get_char_index(
        code
    ):
        return DEFAULT_FAMILY
    for path in _list_system_fonts():
        # FreeType cannot open some files, and Matplotlib refuses bitmap fonts.
        with suppress(RuntimeError, OSError):
            if FT2Font(path).get_char_index(code):
                return _register_font(path)
    return None


def escape_missing_glyphs(text: str) -> list[str]:
    r"""Return each character of `text`, or `\uXXXX` in place of one that would be drawn as a box."""
    pieces = [char if find_font_family(char) else char.encode("unicode_escape").decode() for char in text]
    if pieces != list(text):
        _warn_of_missing_font()
    return pieces


def restore_missing_glyphs(svg: str) -> str:
    """Undo `escape_missing_glyphs` in `svg`, whose text is drawn with the fonts of the reader's browser."""

    def restore(escape: re.Match[str]) -> str:
        character = chr(int(escape[0][2:], 16))
        return character if character.isprintable() and not find_font_family(character) else escape[0]

    return re.sub(r"\\u[0-9a-f]{4}|\\U000[0-9a-f]{5}", restore, svg)


@cache
def _list_system_fonts() -> list[str]:
    """Return regular weights first. Matplotlib's cached list would miss a font that was installed later."""
    return sorted(font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, path))


@cache
def _register_font(path: str) -> str:
    font_manager.fontManager.addfont(path)
    return FT2Font(path).family_name


@cache
def _warn_of_missing_font() -> None:
    log.warning(
        "No installed font has some characters of a name, so PDF and PNG figures show their code points. "
        "Install a font for that script, such as Noto Sans CJK, and delete the figures to redraw them."
    )
