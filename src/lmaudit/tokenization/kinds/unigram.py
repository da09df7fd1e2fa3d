"""A unigram tokenizer: fitted by SentencePiece, and written as a `tokenizer.json`.

SentencePiece's own encoder cannot tell U+2581 from a space. In the file written here pieces hold real spaces,
so U+2581 is one more character with no piece, and falls back to its bytes.
"""

import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

lazy import sentencepiece

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.tokenization.byte_level import build_split_step, serialize_tokenizer
from lmaudit.tokenization.kinds import FitInput, Kind, build_key_fields
from lmaudit.tokenization.patterns import UNIGRAM_RESERVED, UNIGRAM_WORD
from lmaudit.tokenization.sentencepiece_backend import SPACE_MARK
from lmaudit.tokenization.threads import call_interruptibly
from lmaudit.tokenization.tokenizer import JsonTokenizer

_RESERVED_TYPES = 257
"""`<unk>`, which is never emitted, and the 256 bytes."""
_THREAD_COUNT = 4
"""The vocabulary depends on the number of threads, so this does not follow the machine."""
_BARRIER = "\0"
"""The trainer puts this character in no piece, and keeps the text on both sides of it."""
_UNUSABLE = f"{_BARRIER}{SPACE_MARK}\u2585"
_INSIDE_RESERVED_NAME = re.compile(r"(?<=<)(?=unk>)|(?<=<0)(?=x[0-9A-F]{2}>)")
_MAX_RUN_CHARACTERS, _CHUNK_CHARACTERS = 10_000, 2_000
"""The trainer's lattice loses precision on a long run with no space, so such a run is passed in chunks."""
_SCORE_STEP = 2**-12
"""Multiples of this add up exactly, so every release of the library breaks ties alike."""


def fit_unigram(sample: Partition, vocab_size: int) -> JsonTokenizer:
    processor = call_interruptibly(lambda: train_sentencepiece(sample, vocab_size))
    pieces = [
        (
            processor.id_to_piece(index).replace(SPACE_MARK, " "),
            round(processor.get_score(index) / _SCORE_STEP) * _SCORE_STEP,
        )
        for index in range(len(processor))
    ]
    model = {"type": "Unigram", "unk_id": processor.unk_id(), "byte_fallback": True, "vocab": pieces}
    # No piece crosses the first split, which lets the library cache words. The second keeps the names of
    # reserved pieces from matching in text.
    splits = [build_split_step(UNIGRAM_WORD), build_split_step(UNIGRAM_RESERVED, "MergedWithPrevious")]
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    content = serialize_tokenizer(model, {"type": "Sequence", "pretokenizers": splits}, decoder)
    return JsonTokenizer(content.encode(), vocab_size=len(pieces))


def train_sentencepiece(sample: Partition, vocab_size: int) -> Any:
    if vocab_size < _RESERVED_TYPES + 2:
        raise UserError(
            f"A unigram tokenizer reserves {_RESERVED_TYPES} types. "
            f"Set tokenizer.vocab_size to at least {_RESERVED_TYPES + 2}."
        )
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=_iter_sentences(sample, (vocab_size - _RESERVED_TYPES) // 2),
            model_writer=model,
            model_type="unigram",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=1.0,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=1 << 30,
            bos_id=-1,
            eos_id=-1,
            num_threads=_THREAD_COUNT,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise UserError(
            f"SentencePiece could not fit this sample ({error}). "
            "Raise tokenizer.fit_bytes, or use a BPE tokenizer."
        ) from None
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def _iter_sentences(sample: Partition, max_characters: int) -> Iterator[str]:
    """Yield the documents, with `_BARRIER` wherever the trainer would otherwise drop text or fail.

    It skips a document that holds U+2585, strips final line breaks, removes the names of reserved pieces,
    and insists on a piece for every character. Characters beyond the most frequent are left to their bytes.
    """
    counts: Counter[str] = Counter()
    for document in sample:
        counts.update(document)
    usable = [character for character, _ in counts.most_common() if character not in _UNUSABLE]
    barriers = dict.fromkeys(map(ord, (*_UNUSABLE, *usable[max_characters:])), _BARRIER)
    for document in sample:
        text = _INSIDE_RESERVED_NAME.sub(_BARRIER, document).translate(barriers)
        boundaries = [0, *_find_chunk_boundaries(text), len(text)]
        yield from (text[start:end] + _BARRIER for start, end in pairwise(boundaries))


def _find_chunk_boundaries(text: str) -> Iterator[int]:
    """Yield the offsets at which runs of more than `_MAX_RUN_CHARACTERS` without a space are split."""
    start = 0
    while start + _MAX_RUN_CHARACTERS < len(text):
        end = text.rfind(" ", start, start + _MAX_RUN_CHARACTERS + 1)
        if end < 0:
            next_space = text.find(" ", start)
            end = next_space if next_space >= 0 else len(text)
            yield from range(start + _CHUNK_CHARACTERS, end, _CHUNK_CHARACTERS)
        start = end + 1


def build_unigram_key_fields(inputs: FitInput) -> dict[str, Any]:
    """Chunking is part of the key only for a sample that it changes."""
    long_documents = inputs.sample.select(inputs.sample.document_bytes > _MAX_RUN_CHARACTERS)
    is_chunked = any(any(_find_chunk_boundaries(document)) for document in long_documents)
    return build_key_fields(inputs) | ({"chunk_characters": _CHUNK_CHARACTERS} if is_chunked else {})


KIND = Kind(
    fit=lambda inputs: (fit_unigram(inputs.sample, inputs.spec.vocab_size), {}),
    build_key_fields=build_unigram_key_fields,
)
