"""Recognize chat data: lists of turns, each with a speaker and a text."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

TURN_SEPARATOR = "\n\n"
TEXT_KEYS = ("content", "value", "text")
_SPEAKER_KEYS = ("role", "from", "speaker")
_SPEAKERS = {"system", "developer", "user", "human", "assistant", "gpt", "model", "tool", "function"}
_SERIALIZED_TURNS = re.compile(r"""\s*\[\s*\{\s*(["'])""")

type Turn = Mapping[str, Any]


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(key in value for key in _SPEAKER_KEYS)


def is_standalone_turn(value: Any, text_field: str) -> bool:
    """True if the record `value` is one turn, as in a file that holds one conversation."""
    return text_field in ("content", "value") and has_chat_speaker(value)


def has_chat_speaker(turn: Turn) -> bool:
    """True if the speaker of `turn` is a chat role such as `user`, and not a name or an address."""
    return any(str(turn.get(key)).lower() in _SPEAKERS for key in _SPEAKER_KEYS)


def parse_turns(value: Any) -> list[Turn] | None:
    """Return the turns of `value`, a list of turns or a turn of lists; None for any other value."""
    if is_turn(value) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, row, strict=False)) for row in zip(*value.values(), strict=False)]
    is_conversation = isinstance(value, list) and all(map(is_turn, value))
    has_text = is_conversation and (not value or any(key in turn for turn in value for key in TEXT_KEYS))
    return value if has_text else None


def deserialize_turns(text: str) -> list[Turn] | None:
    """Return the turns of a cell that holds them as JSON, or as the Python literal that pandas writes."""
    if not (start := _SERIALIZED_TURNS.match(text)):
        return None
    try:
        return parse_turns(json.loads(text) if start[1] == '"' else ast.literal_eval(text.strip()))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return None


def get_turn_text(turn: Turn) -> Any:
    """Return the content of `turn`. Of a list of parts, such as texts and images, it joins the texts."""
    content = next((turn[key] for key in TEXT_KEYS if turn.get(key) is not None), None)
    if not isinstance(content, list):
        return content
    parts = (part.get("text") if isinstance(part, dict) else part for part in content)
    return TURN_SEPARATOR.join(part for part in parts if isinstance(part, str))
