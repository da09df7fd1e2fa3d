"""The settings of a tokenizer's export."""

from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from lmaudit.specs.base import Location, Positive, Spec

DEFAULT_MAX_LENGTH = 8192
Token = Annotated[str, Field(min_length=1, max_length=200)]


class ExportSpec(Spec):
    special_tokens: Annotated[
        tuple[Token, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
    ] = ()
    """They get the first ids after the source's, in this order."""
    bos_token: Token | None = None
    eos_token: Token | None = None
    pad_token: Token | None = None
    """Null takes a special token with a conventional name, or else adds `<|bos|>`, `<|eos|>` or `<|pad|>`."""
    chat_template: Location | None = None
    """`chatml`, or a Jinja file. Null keeps the source's template, if it has one."""
    model_max_length: Positive | None = None
    """Null takes the source's, or else `DEFAULT_MAX_LENGTH`."""
    pad_to_multiple_of: Positive | None = Field(default=None, le=65_536)
    """Reserved special tokens fill the vocabulary up to a multiple of this, such as 128."""

    @field_validator("special_tokens")
    @classmethod
    def _reject_duplicates(cls, tokens: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(tokens)) < len(tokens):
            raise ValueError(f"it lists {max(tokens, key=tokens.count)} twice")
        return tokens
