"""Verify that each library gives an export the ids of its source."""

import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import numpy as np
lazy import tiktoken
lazy import transformers

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.tokenization.export.rank_file import RankFile, RankFileError
from lmaudit.tokenization.export.special_tokens import ExportedTokenizer
from lmaudit.tokenization.hf_backend import Ids
from lmaudit.tokenization.probes import EDGE_CASES, encode_probes, read_builtin_domains
from lmaudit.tokenization.sentencepiece_backend import SentencePieceTokenizer
from lmaudit.tokenization.tokenizer import JsonTokenizer, Tokenizer

_TIE_TOLERANCE = 1e-5
"""The relative difference in a document's unigram score that summing in float32 can cause."""


@dataclass(frozen=True)
class Reference:
    """A text and the source's ids for it."""

    label: str
    text: str
    ids: Ids
    is_held_out: bool


@dataclass
class Verification:
    source: Tokenizer
    references: Sequence[Reference]
    libraries: dict[str, str] = field(default_factory=dict)
    """The version of each library that was compared with the source."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_texts(
        cls, source: Tokenizer, held_out: Iterable[Partition], spellings: Iterable[str]
    ) -> Verification:
        """Encode `held_out`, the built-in texts, and `spellings`, those of special tokens, with `source`."""
        rows = [(part.get_origin(index), text, True) for part in held_out for index, text in enumerate(part)]
        rows += [(label, text, False) for label, text in EDGE_CASES.items()]
        rows += [("the names of special tokens", f"a {token}b", False) for token in spellings]
        rows += [
            (f"the built-in domain {name}", text, False)
            for name, texts in read_builtin_domains().items()
            for text in texts
        ]
        encodings = encode_probes(source, [text for _, text, _ in rows])
        references = [
            Reference(label, text, ids, is_held_out)
            for (label, text, is_held_out), ids in zip(rows, encodings, strict=True)
            if ids is not None
        ]
        return cls(source, references)

    @property
    def texts(self) -> list[str]:
        return [reference.text for reference in self.references]

    def verify_tokenizers(self, files: Mapping[str, bytes], exported: ExportedTokenizer) -> None:
        tokenizer = JsonTokenizer(files["tokenizer.json"])
        _require_special_ids("tokenizers", exported, tokenizer.compiled.get_vocabulary().get)
        self._require_same_ids("tokenizers", tokenizer.encode(self.texts))

    def verify_transformers(self, files: Mapping[str, bytes], exported: ExportedTokenizer) -> None:
        """Do nothing without transformers, which is no dependency: it excludes tokenizers 1.x."""
        if find_spec("transformers") is None:
            return
        with tempfile.TemporaryDirectory() as directory:
            for name, content in files.items():
                Path(directory, name).write_bytes(content)
            tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        _require_special_ids("transformers", exported, tokenizer.convert_tokens_to_ids)
        batch = tokenizer(self.texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        self._require_same_ids("transformers", batch["input_ids"])

    def verify_tiktoken(self, rank_file: RankFile) -> None:
        """Raise RankFileError if tiktoken rejects the pattern or gives other ids."""
        try:
            encoding = tiktoken.Encoding(
                "export", pat_str=rank_file.pattern, mergeable_ranks=rank_file.ranks, special_tokens={}
            )
            mismatches = self._list_mismatches(map(encoding.encode, self.texts))
        except BaseException as error:
            # A Rust panic arrives as a class that cannot be imported.
            if not isinstance(error, ValueError) and type(error).__name__ != "PanicException":
                raise
            raise RankFileError(f"tiktoken cannot run its pattern ({error})") from None
        if mismatches:
            raise RankFileError(f"tiktoken gave other ids for {len(mismatches):,} of the verified texts")
        self.libraries["tiktoken"] = version("tiktoken")

    def _list_mismatches(self, encodings: Iterable[Ids | Sequence[int]]) -> list[tuple[Reference, Ids]]:
        pairs = zip(self.references, map(np.asarray, encodings), strict=True)
        return [(reference, ids) for reference, ids in pairs if not np.array_equal(reference.ids, ids)]

    def _require_same_ids(self, library: str, encodings: Iterable[Ids | Sequence[int]]) -> None:
        """A conversion from SentencePiece may differ in ties and on built-in texts. `notes` say so."""
        tie_count, labels = 0, []
        for reference, ids in self._list_mismatches(encodings):
            if isinstance(self.source, SentencePieceTokenizer) and _is_tie(self.source, reference.ids, ids):
                tie_count += 1
            elif isinstance(self.source, SentencePieceTokenizer) and not reference.is_held_out:
                labels.append(reference.label)
            else:
                raise UserError(
                    f"Nothing was exported: {library} gives other ids than {self.source.entry} for "
                    f"{reference.label}. Export a tokenizer.json that its authors publish, if there is one."
                )
        differences = [
            *[f"in {tie_count:,} of {len(self.references):,} texts, between segmentations of equal score"]
            * bool(tie_count),
            *(f"for {label}" for label in dict.fromkeys(labels)),
        ]
        note = (
            f"tokenizer.json gives other ids than SentencePiece {'; '.join(differences)}. "
            "tokenizer.model, run by SentencePiece, gives the audited ids."
        )
        if differences and note not in self.notes:
            self.notes.append(note)
        self.libraries[library] = version(library)


def _is_tie(source: SentencePieceTokenizer, expected: Ids, actual: Ids) -> bool:
    """True if two segmentations have the same bytes and unigram scores that differ only by rounding."""
    if not source.is_unigram or max(chain(actual, [0])) >= source.vocab_size:
        return False
    expected_text, actual_text = (b"".join(source.token_bytes[i] for i in ids) for ids in (expected, actual))
    scores = (sum(source.processor.get_score(ids.tolist())) for ids in (expected, actual))
    return expected_text == actual_text and math.isclose(*scores, rel_tol=_TIE_TOLERANCE)


def _require_special_ids(
    library: str, exported: ExportedTokenizer, get_id: Callable[[str], int | None]
) -> None:
    for token, index in exported.special_ids.items():
        if (actual := get_id(token)) != index:
            raise UserError(f"Nothing was exported: {library} gives {token} the id {actual}, not {index}.")
