"""The named pretokenization patterns, and the translation of a user's pattern for the tokenizers library."""

import re

from lmaudit.errors import UserError

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEADER = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_LLAMA3 = rf"{CONTRACTION}|{_LEADER}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_WHITESPACE}"
_CASED_WORD = rf"{_LEADER}{_UPPER}*{_LOWER}+|{_LEADER}{_UPPER}+{_LOWER}*"

_SPACED_SCRIPTS = (
    "Latin Cyrillic Arabic Devanagari Hangul Greek Hebrew Ethiopic Bengali Syriac Oriya Tamil Telugu "
    "Gurmukhi Gujarati Sinhala Malayalam Armenian Kannada Georgian"
)
# The generic diacritics, the Arabic vowel signs and the tatweel belong to no script.
_SHARED_MARKS = r"\x{300}-\x{36F}\x{640}\x{64B}-\x{65F}\x{670}"
_SCRIPT_CLASSES = [rf"\p{{{script}}}" for script in _SPACED_SCRIPTS.split()]
WORD_CHARACTER = rf"[[{''.join(_SCRIPT_CLASSES)}{_SHARED_MARKS}]&&[\p{{L}}\p{{M}}]]"
"""A letter or a combining mark of a script that separates words by spaces."""
SCRIPT_RUN = "|".join(rf"[[{script}{_SHARED_MARKS}]&&[\p{{L}}\p{{M}}]]+" for script in _SCRIPT_CLASSES)
UNSPACED_RUN = rf"[[\p{{L}}\p{{M}}]&&[^{WORD_CHARACTER}]]+"
PUNCTUATION = r"[\p{P}\p{S}\p{Cf}]"

PATTERNS: dict[str, str | None] = {
    "raw": None,
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    # The bounded count keeps a long run of spaces from overflowing the backtracking stack.
    "gpt2_marks": (
        r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}[\p{L}\p{M}]*| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s{1,4096}(?!\S)|\s+"
    ),
    "gpt4": _LLAMA3,  # As in the tokenizer.json conversions of cl100k.
    "llama3": _LLAMA3,
    "qwen": _LLAMA3.replace("{1,3}", ""),
    "o200k": (
        rf"{_LEADER}{_UPPER}*{_LOWER}+{CONTRACTION}?|{_LEADER}{_UPPER}+{_LOWER}*{CONTRACTION}?"
        rf"|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_WHITESPACE}"
    ),
    "tekken": rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_WHITESPACE}",
    "superbpe": rf"{_CASED_WORD}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|\s{{1,4096}}(?!\S)|\s+",
    "script": (
        rf" ?(?:{SCRIPT_RUN}|{PUNCTUATION}+)|\p{{N}}+|{UNSPACED_RUN}|\s+"
        r"|[^\s\p{L}\p{M}\p{N}\p{P}\p{S}\p{Cf}]+"
    ),
    "attach": r"\s*\S+|\s+",
}
SECOND_STAGE_PATTERNS = {"superbpe": r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"}
"""Unlike those of `PATTERNS`, their pretokens span words."""
UNIGRAM_WORD, UNIGRAM_RESERVED = " *[^ ]+| +", "<unk|<0x"
TRUSTED_REGEXES = frozenset(
    {*filter(None, PATTERNS.values()), *SECOND_STAGE_PATTERNS.values(), UNIGRAM_WORD, UNIGRAM_RESERVED}
)
"""These never backtrack exponentially, so they need no time limit."""

_ESCAPE = r"\\[pPxu]\{[^}]*\}|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\[pP]\w|\\."
_POSSESSIVE_COUNT = re.compile(r"\{(?:\d+,?\d*|,\d+)\}\+")
_LEXEME = re.compile(
    rf"{_ESCAPE}|\[\^?\]?(?:\\.|\[(?:\\.|[^\]\\])*\]|[^\]\\])*+\]|{_POSSESSIVE_COUNT.pattern}"
    r"|\(\?[a-z]*m[a-z-]*[:)]|.",
    re.DOTALL,
)


def resolve_pattern(pattern: str | None, *, is_tiktoken: bool = False) -> str | None:
    """Return the regex for a `tokenizer.json` that `pattern` names or is; None disables pretokenization.

    A regex is in tiktoken's syntax if `is_tiktoken` is set or if it has a possessive count, such as `{1,3}+`.
    """
    if pattern is None or pattern in PATTERNS:
        return PATTERNS[pattern or "raw"]
    # As a regular expression, a mistyped name would match nothing, and so act as `raw`.
    if re.fullmatch(r"( *\w[\w -]*)?", pattern):
        raise UserError(
            f"There is no pattern '{pattern}'. Give one of {', '.join(PATTERNS)} or a regular expression."
        )
    return _translate_to_oniguruma(pattern) if is_tiktoken or has_possessive_count(pattern) else pattern


def has_possessive_count(regex: str) -> bool:
    return any(map(_POSSESSIVE_COUNT.fullmatch, _LEXEME.findall(regex)))


def _translate_to_oniguruma(regex: str) -> str:
    """Oniguruma, the syntax of `tokenizer.json`, reads `x{1,3}+` as `(x{1,3})+`, and anchors at each line."""
    output: list[str] = []
    group_starts, atom_start = [], 0
    for lexeme in _LEXEME.findall(regex):
        if lexeme.startswith("(?"):
            raise UserError(f"The pattern {regex} sets the flag m, which regex engines read differently.")
        if _POSSESSIVE_COUNT.fullmatch(lexeme):
            output.insert(atom_start, "(?>")
            output.append(f"{lexeme[:-1]})")
            continue
        if lexeme == "(":
            group_starts.append(len(output))
        atom_start = group_starts.pop() if lexeme == ")" and group_starts else len(output)
        output.append({"^": r"\A", "$": r"\z"}.get(lexeme, lexeme))
    return "".join(output)
