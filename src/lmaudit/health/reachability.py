"""Find the types that no text produces.

Encoding a type's own text is no test: `ness` alone is `▁n` `ess`, yet `softness` ends in it, and part of a
character has no text. So a type is reachable if some text around it produces it, and texts are searched.
"""

import json
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, islice, product, repeat
from pathlib import Path

from lmaudit.intrinsic.segmentation import is_partial_character
from lmaudit.store import Store
from lmaudit.tokenization.probes import encode_probes
from lmaudit.tokenization.tokenizer import JsonTokenizer, Tokenizer
from lmaudit.tokenization.vocabulary import INVALID_UTF8_BYTES, find_unmergeable_types

_VERSION = 1
_PREFIXES = ("", "\n", "q", "0", "!", " ", "Q", "zq", "\u5b57", "\U0010fffd")
_SUFFIXES = ("", "\n", "q", "0", "!", " ", " q", " Qz", " QZ", "\U0010fffd")
_CONTEXTS = sorted(product(_PREFIXES, _SUFFIXES), key=lambda context: sum(map(bool, context)))
_COMPLETION_COUNT = 4_000
"""The number of random characters that are tried around a type that holds part of one."""
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_LEAD_BYTES = {2: range(0xC2, 0xE0), 3: range(0xE0, 0xF0), 4: range(0xF0, 0xF5)}
_BATCH_TEXTS = 50_000


def find_unreachable_types(tokenizer: Tokenizer, candidates: Iterable[int], store: Store) -> list[int]:
    """Return those of `candidates` that the merges cannot build, or that no searched text produces."""
    candidates = sorted(candidates)

    def write_entry(directory: Path) -> None:
        unmergeable = _find_unmergeable(tokenizer).intersection(candidates)
        unproduced = _search_texts(tokenizer, [index for index in candidates if index not in unmergeable])
        (directory / "ids.json").write_text(json.dumps(sorted(unmergeable | unproduced)))

    cache_key_fields = {"tokenizer": tokenizer.sha256, "candidates": candidates, "version": _VERSION}
    directory = store.get_or_build("cache/unreachable", cache_key_fields, write_entry)
    return list(json.loads((directory / "ids.json").read_bytes()))


def _find_unmergeable(tokenizer: Tokenizer) -> set[int]:
    if not isinstance(tokenizer, JsonTokenizer):
        return set()
    description = json.loads(tokenizer.content)
    model = description["model"]
    if "merges" not in model or model.get("ignore_merges"):
        return set()
    added_ids = {model["vocab"].get(token["content"]) for token in description.get("added_tokens") or ()}
    return find_unmergeable_types(model).keys() - added_ids


def _search_texts(tokenizer: Tokenizer, candidates: list[int]) -> set[int]:
    """Try 1, 4, 16, ... texts for each type in turn, so that only the hard ones get many."""
    tokens = tokenizer.token_bytes
    neighbors = [token for token in tokens if len(token) > 1 and is_partial_character(token)]
    pending = {index: _iter_texts(tokens[index], neighbors) for index in candidates}
    unproduced, text_count = set(candidates), 1
    while pending:
        exhausted = set()
        for indices in batched(pending, max(1, _BATCH_TEXTS // text_count), strict=False):
            texts = {index: list(islice(pending[index], text_count)) for index in indices}
            exhausted |= {index for index in indices if not texts[index]}
            for ids in encode_probes(tokenizer, [text for index in indices for text in texts[index]]):
                unproduced.difference_update(() if ids is None else ids.tolist())
        pending = {
            index: pending[index] for index in pending if index in unproduced and index not in exhausted
        }
        text_count *= 4
    return unproduced


def _iter_texts(token: bytes, neighbors: Sequence[bytes]) -> Iterator[str]:
    """Yield texts that contain `token`; none if UTF-8 does not allow it."""
    if not set(token).isdisjoint(INVALID_UTF8_BYTES):
        return
    try:
        text = token.decode()
    except UnicodeDecodeError:
        yield from _iter_completions(token, neighbors)
        return
    # A tokenizer may supply the leading space itself, or mark the end of a word by a trailing one.
    for prefix, suffix in _CONTEXTS:
        for core in dict.fromkeys([text, text.strip(" ") or text]):
            yield prefix + core + suffix


def _iter_completions(token: bytes, neighbors: Sequence[bytes]) -> Iterator[str]:
    """Complete the partial characters of `token` at random, alone and then with each of `neighbors`.

    A neighbor can take the rest of a character into a merge of its own, which leaves `token` whole.
    """
    generator = random.Random(token)
    joined = (data for neighbor in neighbors for data in (token + neighbor, neighbor + token))
    for data in chain(repeat(token, _COMPLETION_COUNT), joined):
        tail_length = len(data) - len(data.lstrip(_CONTINUATION_BYTES))
        if tail_length > 3:
            continue
        if tail_length:
            length = generator.randint(tail_length + 1, 4)
            filler = generator.choices(_CONTINUATION_BYTES, k=length - tail_length - 1)
            data = bytes([generator.choice(_LEAD_BYTES[length]), *filler]) + data
        start = data.rstrip(_CONTINUATION_BYTES)
        last_length = next((length for length, leads in _LEAD_BYTES.items() if start[-1] in leads), 1)
        data += bytes(generator.choices(_CONTINUATION_BYTES, k=last_length - 1 - len(data) + len(start)))
        prefix, suffix = generator.choice(_CONTEXTS)
        try:
            yield prefix + data.decode() + suffix
        except UnicodeDecodeError:
            continue
