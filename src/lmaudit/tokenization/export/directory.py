"""The files that `AutoTokenizer` loads, and the publication of an export's directory."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from lmaudit.errors import UserError
from lmaudit.store import CHECKSUMS, is_intact, write_atomically, write_checksums, write_text
from lmaudit.tokenization.export.origin import GENERATION_CONFIG, Origin
from lmaudit.tokenization.export.special_tokens import ExportedTokenizer
from lmaudit.tokenization.sentencepiece_backend import SentencePieceTokenizer
from lmaudit.tokenization.tokenizer import Tokenizer

CARD = "README.md"
_SIDE_SETTINGS = ("padding_side", "truncation_side")
_SPANS_WORDS = re.compile(r"\S ")


def render_files(
    source: Tokenizer,
    exported: ExportedTokenizer,
    max_length: int,
    *,
    split_special_tokens: bool,
    origin: Origin | None = None,
) -> dict[str, bytes]:
    """Return the content of each file, by name."""
    roles = exported.roles | exported.other_roles
    named = {*roles.values(), *exported.reserved_tokens}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **roles,
        "additional_special_tokens": [token for token in exported.special_ids if token not in named],
        "split_special_tokens": split_special_tokens,
        "clean_up_tokenization_spaces": False,
        "model_max_length": max_length,
        # transformers 4 would add `token_type_ids`, which `generate` rejects.
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if exported.chat_template is not None:
        config["chat_template"] = exported.chat_template
    generation_config = {}
    if origin:
        config |= {name: side for name in _SIDE_SETTINGS if (side := origin.config.get(name))}
        # Only an extension is for the source's model, to which settings such as `temperature` belong.
        generation_config = origin.generation_config if origin.base_vocab_size else {}
    files = {
        "tokenizer.json": json.dumps(exported.description, ensure_ascii=False).encode(),
        "tokenizer_config.json": render_json(config),
        GENERATION_CONFIG: render_json(generation_config | get_role_ids(exported)),
    }
    return files | ({source.file_name: source.content} if isinstance(source, SentencePieceTokenizer) else {})


def render_json(document: Any) -> bytes:
    return json.dumps(document, indent=1).encode()


def get_role_ids(exported: ExportedTokenizer) -> dict[str, int | list[int]]:
    """Return `bos_token_id`, `eos_token_id` and `pad_token_id`, as a generation config has them."""
    ids = {f"{role}_id": exported.special_ids[token] for role, token in exported.roles.items()}
    stop_ids = exported.stop_ids
    return {**ids, "eos_token_id": stop_ids if stop_ids[1:] else stop_ids[0]}


def describe_word_spanning(source: Tokenizer, exported: ExportedTokenizer) -> list[str]:
    """Return a warning if a type continues past the end of a word, and otherwise nothing."""
    special_ids = set(exported.special_ids.values())
    type_count = sum(
        index not in special_ids and bool(_SPANS_WORDS.search(token.decode(errors="ignore")))
        for index, token in enumerate(source.token_bytes)
    )
    warning = (
        f"{type_count:,} types span words. lm-evaluation-harness encodes a question and its answer together "
        "and cuts the ids at the question's length, so it scores the wrong tokens wherever one crosses that "
        "boundary. Its multiple-choice and loglikelihood results are unreliable for this tokenizer; "
        "perplexity and generation tasks are not cut in this way."
    )
    return [warning] if type_count else []


def check_destination(to: Path, subject: str, is_same_export: Callable[[Path], bool]) -> None:
    """Raise UserError unless `to` is new, empty, or an unedited export that `is_same_export` accepts."""
    if _has_content(to) and not (to.is_dir() and is_intact(to) and is_same_export(to)):
        raise UserError(
            f"{to} exists and is not an export of {subject}. It is unchanged. Set to=DIR to a new directory."
        )


def publish_files(
    to: Path,
    files: Mapping[str, bytes],
    sources: Iterable[Path] = (),
    write_weights: Callable[[Path], None] = lambda _: None,
) -> None:
    """Create the directory `to`, which `check_destination` has accepted, or update the files that differ."""
    if not _has_content(to):
        with write_atomically(to, sources) as directory:
            directory.mkdir()
            write_weights(directory)
            for name, content in files.items():
                (directory / name).write_bytes(content)
            write_checksums(directory)
        return
    checksums = json.loads((to / CHECKSUMS).read_bytes())
    if foreign := [name for name in files if name not in checksums and (to / name).exists()]:
        raise UserError(f"The export would replace {to / foreign[0]}, which lmaudit did not write. Move it.")
    for name, content in files.items():
        if checksums.get(name) != (checksum := xxhash.xxh3_128_hexdigest(content)):
            with write_atomically(to / name, sources) as temporary_path:
                temporary_path.write_bytes(content)
                checksums[name] = checksum
                write_text(to / CHECKSUMS, json.dumps(dict(sorted(checksums.items())), indent=1))


def _has_content(path: Path) -> bool:
    return path.exists() and (path.is_file() or any(path.iterdir()))
