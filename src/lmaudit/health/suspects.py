"""Recognize types that look like private data."""

import re

_PRIVATE_PATTERNS = {
    "email address": r"[\w.+-]@[\w-]+\.[A-Za-z]{2}",
    "web address": r"(?:://|www\.)[\w-]+\.[A-Za-z]{2}",
    "home directory": r"(?:/home/|[/\\]Users[/\\])\w",
    "IP address": r"(?<!\d)\d{1,3}(?:\.\d{1,3}){3}(?!\d)",
    "street address": r"\d (?:[A-Z][a-z]{1,30} ){1,3}(?:Street|St|Avenue|Ave|Road|Rd|Lane|Drive|Boulevard)\b",
    "phone or account number": r"\d{3}[-. ]\d{2,4}[-. ]\d{4}|(?!(\d)\1{4}|0?123456)\d{9}",
    "key": (
        r"\b(?:AKIA|ASIA|AIza|gh[pousr]_|xox[abp]-|[sp]k[-_](?:live_|test_|proj-)?|hf_|eyJ)"
        r"(?=[a-z_]{0,30}[A-Z0-9])[A-Za-z0-9]{8}"
        # Letters and digits that alternate are random, and not an identifier.
        r"|(?=[A-Za-z0-9]{12})(?:[A-Za-z]{1,8}\d{1,8}){3}"
    ),
}
_COMPILED = {kind: re.compile(pattern, re.ASCII) for kind, pattern in _PRIVATE_PATTERNS.items()}
_MIN_BYTES = 6


def classify_private_data(token: bytes) -> str | None:
    """Return the kind of private data that `token` resembles, or None."""
    if len(token) < _MIN_BYTES or (token.lstrip(b" ").islower() and token.lstrip(b" ").isalpha()):
        return None
    text = token.decode(errors="replace")
    return next((kind for kind, pattern in _COMPILED.items() if pattern.search(text)), None)
