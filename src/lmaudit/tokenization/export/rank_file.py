"""A byte-level BPE as a tiktoken rank file and pattern, where these give the same ids.

tiktoken has no merge list. It looks a whole pretoken up, and otherwise joins the adjacent pair whose bytes
have the lowest rank. That equals the list's result if ids follow the order of the merges, and the file
omits the types that the merges never build.
"""

import base64
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

lazy import regex

from lmaudit.tokenization.byte_level import BYTE_ALPHABET, iter_steps, unicode_to_bytes
from lmaudit.tokenization.patterns import PATTERNS, has_possessive_count
from lmaudit.tokenization.vocabulary import find_unmergeable_types, is_byte_level, list_merges

RANK_FILE = "tokenizer.tiktoken"


class RankFileError(Exception):
    """The tokenizer has no equivalent rank file. The message is the reason."""


@dataclass(frozen=True)
class RankFile:
    ranks: dict[bytes, int]
    pattern: str
    omitted_ids: list[int]
    """The unreachable types, which tiktoken would produce if they had a rank."""

    def render_content(self) -> bytes:
        return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in self.ranks.items())


def build_rank_file(description: Mapping[str, Any]) -> RankFile:
    """Convert the parsed `tokenizer.json`, or raise RankFileError."""
    model, added_tokens = description["model"], description["added_tokens"]
    has_affix = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if "merges" not in model or has_affix or not is_byte_level(description):
        raise RankFileError("it is not byte-level BPE")
    if any(iter_steps(description.get("normalizer"))):
        raise RankFileError("it has a normalizer, and tiktoken has none")
    if matched := [token["id"] for token in added_tokens if not token["special"]]:
        raise RankFileError(f"type {matched[0]} is an added token, which tiktoken cannot match in plain text")
    special_ids = {token["id"] for token in added_tokens}
    vocab = {token: index for token, index in model["vocab"].items() if index not in special_ids}
    if missing := [byte for byte, character in enumerate(BYTE_ALPHABET) if character not in vocab]:
        raise RankFileError(
            f"tiktoken needs all 256 bytes, and {len(missing)} have no type, such as {missing[0]:02X}"
        )
    pattern = _convert_pattern(list(iter_steps(description.get("pre_tokenizer"))))
    unmergeable = {
        index: parts for index, parts in find_unmergeable_types(model).items() if index not in special_ids
    }
    merged_ids = (model["vocab"][left + right] for left, right in list_merges(model))
    for earlier, later in pairwise(index for index in merged_ids if index not in unmergeable):
        if later < earlier:
            raise RankFileError(
                f"type {later} is merged after type {earlier}, and tiktoken merges in id order"
            )
    # With `ignore_merges`, a whole pretoken is looked up as in tiktoken, so those types keep their ranks.
    omitted = {} if model.get("ignore_merges") else unmergeable
    if pairs := [index for index, parts in unmergeable.items() if len(parts) == 2 and index not in omitted]:
        raise RankFileError(f"tiktoken would build type {pairs[0]} from a pair that is not one of its merges")
    ranks = {
        unicode_to_bytes(token): index
        for token, index in sorted(vocab.items(), key=lambda item: item[1])
        if index not in omitted
    }
    return RankFile(ranks, pattern, sorted(omitted))


def _convert_pattern(steps: list[dict[str, Any]]) -> str:
    """Return one regex whose matches are all the pretokens: tiktoken drops the text between matches."""
    regexes = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            regexes += [PATTERNS["gpt2"]] * step.get("use_regex", True)
        elif step["type"] == "Split" and step["behavior"] == "Isolated" and "Regex" in step["pattern"]:
            regexes.append(step["pattern"]["Regex"])
        else:
            raise RankFileError(f"tiktoken's single pattern cannot express its {step['type']} pretokenizer")
    if regexes[1:]:
        raise RankFileError(f"it splits text by {len(regexes)} patterns in turn, and tiktoken takes one")
    if not regexes:
        return r"[\s\S]+"
    pattern = str(regexes[0])
    if pattern in PATTERNS.values():
        return pattern
    if has_possessive_count(pattern):
        raise RankFileError("tiktoken reads a count such as {1,3}+ in its pattern differently")
    # tiktoken panics on an empty match. A syntax that `regex` rejects is left to the verification.
    with suppress(regex.error, TimeoutError):
        if "" in (match[0] for match in regex.finditer(pattern, "Ab 1.\n", timeout=1)):
            raise RankFileError("its pattern matches the empty string, which tiktoken cannot encode")
    # In a `tokenizer.json`, `^` and `$` match at every line.
    return rf"(?m:{pattern})|(?:(?!(?m:{pattern}))[\s\S])+"
