"""A user's object with `vocab_size`, `encode` and `decode`, as a `Tokenizer`.

Its file, `custom.json`, holds the hash of the code, the fitted state and the bytes of each type. Reading it
imports nothing: the class is looked up, among those that the user named, when text is first encoded.
"""

import copy
import operator
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from lmaudit.errors import UserError
from lmaudit.specs.tokenizer import MAX_VOCAB_SIZE
from lmaudit.store import compute_cache_key
from lmaudit.tokenization.custom.classes import get_named_class, import_class, run_user_code
from lmaudit.tokenization.custom.fingerprint import hash_arguments, hash_attribute_files, hash_code
from lmaudit.tokenization.custom.state import State, load_state
from lmaudit.tokenization.hf_backend import Ids
from lmaudit.tokenization.tokenizer import Tokenizer

SAMPLING_METHOD = "sample_ids"
_PROBE_TEXTS = (
    "the quick brown fox jumps over the lazy dog, and then it thinks about nothing in particular",
    "In 1999, Dr. O'Neil's NASA team paid $1,234.56 for it.\n\n\tdef f(x):  return x ** 2\r\n",
    "Zażółć gęślą jaźń. Съешь ещё. 你好，世界。 नमस्ते 🙂",  # noqa: RUF001
)
_REPEATED_CHARACTERS = 500
_live_instances: dict[str, Any] = {}
"""By the tokenizer's hash: the objects that were built in this process and have no stored state."""


class CustomFile(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", defer_build=True)

    lmaudit_custom_tokenizer: Literal[1] = 1
    class_path: str
    code: str
    definitions: str
    """`code` without the variables that it reads, which can change while it runs."""
    arguments: str
    """The hash of `init_args`, which can hold local paths and so stay in the spec."""
    behavior: str
    """The hash of the ids of `_PROBE_TEXTS`."""
    files: list[str]
    """The hashes of the files that the object's attributes name, which it may read at any time."""
    is_stochastic: bool
    token_bytes: list[bytes]
    state: State | None
    unstored_state: str | None
    """For an object whose state could not be stored: the hash of all that determined it."""


class CustomTokenizer(Tokenizer):
    file_name = "custom.json"
    has_exact_token_bytes = False
    _library_objects = ("_encoder", "_decoder", "recreate_instance")

    init_args: Mapping[str, Any] = {}
    recreate_instance: Callable[[], Any] | None = None
    """Repeats the fit, for an object whose state could not be stored."""

    @classmethod
    def from_instance(
        cls,
        instance: Any,
        class_path: str,
        init_args: Mapping[str, Any],
        state: State | None = None,
        unstored_state: str | None = None,
    ) -> CustomTokenizer:
        """Without `state` and `unstored_state`, the class and `init_args` must determine `instance`."""
        description = CustomFile(
            class_path=class_path,
            code=hash_code(type(instance)),
            definitions=hash_code(type(instance), with_data=False),
            arguments=compute_cache_key(hash_arguments(init_args)),
            behavior=_hash_behavior(instance),
            files=hash_attribute_files(instance),
            is_stochastic=callable(getattr(instance, SAMPLING_METHOD, None)),
            token_bytes=_list_token_bytes(instance, class_path),
            state=state,
            unstored_state=unstored_state,
        )
        tokenizer = cls(description.model_dump_json().encode())
        tokenizer.init_args, tokenizer.entry = init_args, class_path
        if unstored_state:
            _live_instances[tokenizer.sha256] = instance
        # This fails now, and not in a later command, if `load` does not restore what `save` wrote.
        tokenizer.verify_class()
        return tokenizer

    @cached_property
    def description(self) -> CustomFile:
        try:
            return CustomFile.model_validate_json(self.content)
        except ValidationError:
            raise UserError(f"{self.entry} is damaged or from a newer lmaudit.") from None

    @property
    def token_bytes(self) -> Sequence[bytes]:
        return self.description.token_bytes

    @property
    def unknown_id(self) -> None:
        return None

    def verify_class(self) -> None:
        """Raise UserError unless the user has named the class, and it restores this tokenizer."""
        _ = self._encoder

    @cached_property
    def _encoder(self) -> Any:
        return self._create_instance()

    @cached_property
    def _decoder(self) -> Any:
        """A second instance, so that no text can reach `decode` other than through the ids."""
        return self._create_instance()

    def _create_instance(self) -> Any:
        description, class_path = self.description, self.description.class_path
        user_class = get_named_class(class_path)
        with run_user_code(f"Restoring {class_path}"):
            if hash_code(user_class, with_data=False) != description.definitions:
                raise UserError(
                    f"The code of {class_path} differs from the code that this tokenizer was stored with. "
                    "Restore that version, or train again."
                )
            if description.unstored_state:
                instance = self._copy_live_instance()
            elif description.state is None:
                instance = user_class(**self.init_args)
            else:
                instance = load_state(user_class, self.init_args, description.state)
            is_restored = _hash_behavior(instance) == description.behavior
            if description.state is None and not description.unstored_state:
                is_restored &= compute_cache_key(hash_arguments(self.init_args)) == description.arguments
        if not is_restored:
            raise UserError(
                f"A second instance of {class_path} differs from the stored tokenizer. encode must be "
                f"deterministic, {SAMPLING_METHOD} may draw only from its rng, save and load must keep every "
                "attribute that these use, and the files that the class reads must be unchanged."
            )
        return instance

    def _copy_live_instance(self) -> Any:
        if self.sha256 not in _live_instances:
            if self.recreate_instance is None:
                raise UserError(
                    f"The state of {self.description.class_path} was not stored, since it holds more than "
                    "plain data. Give the class save(directory) and load(directory), and train again."
                )
            _live_instances[self.sha256] = self.recreate_instance()
        return copy_instance(_live_instances[self.sha256])

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        with run_user_code(f"{self.description.class_path}.encode"):
            for text in texts[:1]:
                prefix = text[:_REPEATED_CHARACTERS]
                if not np.array_equal(
                    _encode_text(self._encoder, prefix), _encode_text(self._encoder, prefix)
                ):
                    raise UserError(
                        f"{self.description.class_path}.encode gave different ids for the same text. Scoring "
                        f"needs it to be deterministic: put randomness in {SAMPLING_METHOD}(text, rng)."
                    )
            return [self._validate_ids(_encode_text(self._encoder, text), "encode") for text in texts]

    def sample_ids(self, text: str, seed: int) -> Ids:
        with run_user_code(f"{self.description.class_path}.{SAMPLING_METHOD}"):
            ids = getattr(self._encoder, SAMPLING_METHOD)(text, random.Random(seed))
            return self._validate_ids(ids, SAMPLING_METHOD)

    def _validate_ids(self, values: Any, method: str) -> Ids:
        ids, name = (
            np.asarray(list(values) if isinstance(values, bytes) else values),
            self.description.class_path,
        )
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise UserError(f"{name}.{method} must return a sequence of integers, not {values!r:.60}.")
        if len(invalid := ids[(ids < 0) | (ids >= self.vocab_size)]):
            raise UserError(
                f"{name}.{method} returned the id {invalid[0]}, but vocab_size={self.vocab_size} allows 0 to "
                f"{self.vocab_size - 1}."
            )
        return ids.astype(np.int64)

    def decode(self, ids: Ids | Sequence[int]) -> bytes:
        with run_user_code(f"{self.description.class_path}.decode"):
            return _decode_ids(self._decoder, np.asarray(ids, np.int64).tolist())

    def decode_part(self, ids: Sequence[int]) -> bytes | None:
        """Return the text of some of a document's `ids`; None if the class rejects them."""
        with suppress(UserError):
            return self.decode(ids)
        return None

    def as_tokenizer_json(self) -> str:
        raise UserError(
            f"{self.description.class_path} is a Python class, so it has no tokenizer.json and cannot be "
            "exported. `lmaudit evaluate` scores its runs on other text."
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only lmaudit's own processes exchange pickles, and the sender's user has named the class."""
        vars(self).update(state)
        with suppress(UserError):
            import_class(self.description.class_path)


def read_custom_tokenizer(path: Path, init_args: Mapping[str, Any]) -> CustomTokenizer:
    tokenizer = CustomTokenizer(path.read_bytes(), path)
    tokenizer.init_args, tokenizer.entry = init_args, tokenizer.description.class_path
    return tokenizer


def copy_instance(instance: Any) -> Any:
    """Return a deep copy, or a shallow one if `instance` holds an object that cannot be copied."""
    try:
        return copy.deepcopy(instance)
    except TypeError:
        return copy.copy(instance)


def _encode_text(instance: Any, text: str) -> Any:
    return instance.encode_documents([text])[0] if isinstance(instance, Tokenizer) else instance.encode(text)


def _decode_ids(instance: Any, ids: list[int]) -> bytes:
    text = instance.decode(np.array(ids, np.int64) if isinstance(instance, Tokenizer) else ids)
    if not isinstance(text, str | bytes):
        raise TypeError(f"it must return a str, not {type(text).__name__}")
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


def _hash_behavior(instance: Any) -> str:
    results: list[Any] = []
    with run_user_code("encode"):
        for text in _PROBE_TEXTS:
            try:
                results.append(list(map(int, _encode_text(instance, text))))
                if sample_ids := getattr(instance, SAMPLING_METHOD, None):
                    results += [list(map(int, sample_ids(text, random.Random(seed)))) for seed in range(4)]
            except Exception as error:  # Its alphabet need only cover the corpus.
                results.append(type(error).__name__)
    return compute_cache_key({"ids": results})


def _list_token_bytes(instance: Any, class_path: str) -> list[bytes]:
    """Return the object's `token_bytes`, or else what `decode` gives for each id alone."""
    with run_user_code(f"{class_path}.vocab_size"):
        vocab_size = operator.index(instance.vocab_size)
    if not 2 <= vocab_size <= MAX_VOCAB_SIZE:
        raise UserError(f"{class_path}.vocab_size={vocab_size} must be from 2 to {MAX_VOCAB_SIZE:,}.")
    with run_user_code(f"{class_path}.token_bytes"):
        table = getattr(instance, "token_bytes", None)
        if isinstance(table, Sequence) and len(table) == vocab_size:
            return [memoryview(token).tobytes() for token in table]
        table = [_decode_type(instance, index) for index in range(vocab_size)]
    # Training windows are located by these lengths, so they cannot all be 0.
    return table if any(table) else [b"\xff"] * vocab_size


def _decode_type(instance: Any, index: int) -> bytes:
    """Part of a character has no text of its own. It counts as one byte for each replacement character."""
    try:
        return _decode_ids(instance, [index]).replace("\ufffd".encode(), b"\xff")
    except UnicodeDecodeError as error:
        return bytes(error.object)
    except Exception:  # A marker can be invalid without the token that it modifies.
        return b""
