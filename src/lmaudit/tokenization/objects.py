"""The spec of a tokenizer that was passed as a Python object."""

from pathlib import Path
from typing import Any

from lmaudit.errors import UserError
from lmaudit.specs import TokenizerSpec
from lmaudit.store import Store, hash_file
from lmaudit.tokenization.kinds.custom import register_object
from lmaudit.tokenization.sentencepiece_backend import SentencePieceTokenizer
from lmaudit.tokenization.tokenizer import JsonTokenizer


def resolve_object(tokenizer: Any, store: Store) -> TokenizerSpec:
    """A result of `fit_tokenizer` or `load_tokenizer` is read as an existing tokenizer, from a copy."""
    if type(tokenizer) not in (JsonTokenizer, SentencePieceTokenizer):
        return register_object(tokenizer)
    if tokenizer.caveat:
        raise UserError(f"The ids of {tokenizer.entry} cannot be reproduced: {tokenizer.caveat}.")

    def write_entry(directory: Path) -> None:
        tokenizer.save(directory)
        for path in provenance_files:
            path.copy_into(directory)

    directory = tokenizer.source_directory or (tokenizer.entry != "in memory" and tokenizer.path.parent)
    provenance_files = sorted(directory.glob(f"{tokenizer.sha256[:20]}.provenance")) if directory else []
    key_fields = {"tokenizer": tokenizer.sha256, "provenance": [hash_file(path) for path in provenance_files]}
    source = store.get_or_build("tokenizer_objects", key_fields, write_entry) / tokenizer.file_name
    name = f"tokenizer-{tokenizer.sha256[:8]}" if Path(tokenizer.entry).is_absolute() else tokenizer.entry
    return TokenizerSpec.preset("pretrained", name=name, source=source)
