"""Read a chat template, and render it as transformers does to find the tokens that it relies on."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import NoReturn

lazy from jinja2.sandbox import ImmutableSandboxedEnvironment

from lmaudit.errors import UserError

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CONTENT = "lmaudit message"
_MARKER = re.compile(r"<\|[\w-]+\|>", re.ASCII)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def read_template(setting: str) -> str:
    if setting == "chatml":
        return CHATML
    try:
        return Path(setting).expanduser().read_bytes().decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise UserError(
            f"chat_template={setting} cannot be read: {reason}. Give chatml or a Jinja file."
        ) from None


def render_conversation(template: str, roles: Mapping[str, str]) -> str:
    """Return a user's turn and a reply, each of `CONTENT`. `roles` has `bos_token` and the like."""

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = json.dumps
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": datetime.now().strftime}
    # transformers' `generation` block only marks the assistant's tokens.
    source = _GENERATION_TAG.sub(lambda match: match[1] + ("endif" if match[2] else "if true"), template)
    messages = [{"role": role, "content": CONTENT} for role in ("user", "assistant")]
    try:
        return environment.from_string(source).render(
            messages=messages, add_generation_prompt=False, tools=None, documents=None, **roles
        )
    except Exception as error:  # A template's expressions can raise any error.
        raise UserError(
            f"The chat template cannot render a conversation of two turns: {error}. "
            "Set chat_template to chatml or to a corrected file."
        ) from None


def list_markers(template: str) -> list[str]:
    """Return the strings of the form `<|name|>` that `template` spells or, like `<|user|>`, assembles."""
    conversation = render_conversation(template, dict.fromkeys(("bos_token", "eos_token", "pad_token"), ""))
    return list(dict.fromkeys(_MARKER.findall(template + conversation)))
