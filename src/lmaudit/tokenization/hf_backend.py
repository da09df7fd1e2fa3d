"""The adapter for the tokenizers library, whose 1.x and 0.23 releases have different APIs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray
lazy import tokenizers

from lmaudit.errors import UserError

Ids = NDArray[np.integer[Any]]


class LibraryError(UserError):
    """The library rejected a tokenizer or a text."""


class Backend(Protocol):
    def encode(self, texts: Sequence[str]) -> list[Ids]: ...
    def decode(self, ids: Ids) -> str: ...
    def get_vocabulary(self) -> dict[str, int]: ...


class CompiledTokenizer:
    """A compiled `tokenizer.json`, with special tokens, truncation and padding disabled."""

    def __init__(self, description: str) -> None:
        with _translate_errors():
            self._tokenizer = cast(Any, tokenizers.Tokenizer.from_str(description))
            self._is_1x = hasattr(self._tokenizer, "compile")
            if self._is_1x:
                self._tokenizer = self._tokenizer.compile()
            else:
                self._tokenizer.no_truncation()
                self._tokenizer.no_padding()
                self._tokenizer.encode_special_tokens = True

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        with _translate_errors():
            if not self._is_1x:
                batch = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
                return [np.array(encoding.ids, np.int64) for encoding in batch]
            batch = self._tokenizer.encode_batch(
                list(texts),
                add_special_tokens=False,
                encode_special_tokens=True,
                padding=None,
                truncation=None,
            )
            return [cast(Ids, np.from_dlpack(encoding.ids_dlpack)) for encoding in batch]

    def decode(self, ids: Ids) -> str:
        with _translate_errors():
            return str(self._tokenizer.decode(ids.tolist(), skip_special_tokens=False))

    def get_vocabulary(self) -> dict[str, int]:
        """Return the id that the library assigns to each token, added tokens included."""
        return dict(self._tokenizer.get_vocab(with_added_tokens=True))


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # 0.23 raises a bare Exception, and a Rust panic arrives as a class that cannot be imported.
        if type(error) in (Exception, ValueError) or type(error).__name__ == "PanicException":
            raise LibraryError(str(error)) from None
        raise
