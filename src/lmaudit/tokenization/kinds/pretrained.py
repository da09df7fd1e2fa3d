"""An existing tokenizer, copied into the store under a hash of its files."""

from typing import Any

from lmaudit.errors import UserError
from lmaudit.specs import TokenizerSpec
from lmaudit.tokenization.formats.bpe import NO_PATTERN
from lmaudit.tokenization.kinds import Details, Kind
from lmaudit.tokenization.pretrained import read_tokenizer
from lmaudit.tokenization.sources import find_files, hash_source_file
from lmaudit.tokenization.tokenizer import Tokenizer

READER_VERSION = 2
"""Increase this when a reader changes its result for some file. Stored copies are then verified."""
_PATTERN_HINT = " Set tokenizer.pattern=NAME to the one that it was fitted with, or in a list write {}::NAME."


def read_source(spec: TokenizerSpec) -> tuple[Tokenizer, Details]:
    files = find_files(str(spec.source))
    tokenizer = read_tokenizer(files, spec.pattern)
    if tokenizer.caveat:
        hint = _PATTERN_HINT.format(spec.source) if tokenizer.caveat == NO_PATTERN else ""
        raise UserError(f"The ids of {spec.source} cannot be reproduced: {tokenizer.caveat}.{hint}")
    details = {"read_from": str(files[0]), "reader_version": READER_VERSION}
    return tokenizer, details | {"scoring_note": tokenizer.scoring_note}


def build_source_key_fields(spec: TokenizerSpec) -> dict[str, Any]:
    digests = [hash_source_file(path) for path in find_files(str(spec.source))]
    return {"files": digests, "pattern": spec.pattern, "version": 1}


KIND = Kind(
    fit=lambda inputs: read_source(inputs.spec),
    build_key_fields=lambda inputs: build_source_key_fields(inputs.spec),
    shared_settings={"source", "pattern"},
    is_fitted=lambda _: False,
)
