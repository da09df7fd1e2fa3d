"""Find an existing tokenizer's files: a path, a directory, or a repository on the Hugging Face Hub."""

import difflib
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path

lazy import huggingface_hub as hub
lazy from huggingface_hub import errors

from lmaudit.errors import UserError
from lmaudit.progress import format_bytes, log
from lmaudit.specs import TokenizerSpec
from lmaudit.tokenization.formats.gguf import is_gguf
from lmaudit.tokenization.formats.sidecars import SIDECAR_NAMES
from lmaudit.tokenization.tokenizer import MAX_FILE_BYTES

_SELF_CONTAINED_NAMES = ("tokenizer.json", "tekken.json")
_STANDARD_NAMES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("merges.txt", "tekken.json"),
)
_CONFIG_NAMES = (*SIDECAR_NAMES, "chat_template.jinja", "chat_template.json", "generation_config.json")
_SUFFIXES = (".json", ".model", ".tiktoken", ".txt", ".bpe", ".spm", ".gguf")
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?", re.ASCII)


def find_files(source: str | Path) -> list[Path]:
    """Return the main file, then `vocab.json` if that is `merges.txt`, then any of `SIDECAR_NAMES`."""
    path = Path(source).expanduser()
    if path.is_dir():
        path = _select_file(path)
    elif not path.exists():
        if not (hub_id := parse_hub_id(source)):
            name, separator, pattern = str(source).partition("::")
            raise UserError(
                f"The tokenizer {source} does not exist. "
                + (
                    f"Set tokenizer.source={name} and tokenizer.pattern={pattern} separately."
                    if separator
                    else "Give a file, a directory or a Hub id."
                )
            )
        path = _download_files(*hub_id)
    # Symbolic links are not resolved: in the Hub's cache, only they have the file names.
    path = Path(os.path.abspath(path))  # noqa: PTH100
    files = _find_file_pair(path)
    if path.name not in _SELF_CONTAINED_NAMES and path.suffix != ".gguf":
        files += [sidecar for name in SIDECAR_NAMES if (sidecar := path.with_name(name)).exists()]
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is not a regular file. Give a tokenizer's file or directory.")
        if not is_gguf(file):
            _validate_size(str(file), file.stat().st_size)
    return files


def parse_hub_id(source: str | Path) -> tuple[str, str | None] | None:
    """Return the repository and the revision that `source` names, or None if it is a local path."""
    path = Path(source).expanduser()
    if not isinstance(source, str) or path.exists() or path.suffix in _SUFFIXES:
        return None
    return (match[1], match[2]) if (match := _HUB_ID.fullmatch(source)) else None


def find_config_files(source: str | Path) -> list[Path]:
    """Return transformers' files with the special tokens, stop ids and chat template of `source`."""
    main_file = find_files(source)[0]
    if hub_id := parse_hub_id(source):
        return list(_download_config_files(*hub_id))
    paths = [path for name in _CONFIG_NAMES if (path := main_file.with_name(name)).is_file()]
    for path in paths:
        _validate_size(str(path), path.stat().st_size)
    return paths


def hash_source_file(path: Path) -> str:
    """Return the SHA-256 of the first `MAX_FILE_BYTES` of `path`. Only GGUF tensors lie beyond them."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(min(1 << 20, MAX_FILE_BYTES - file.tell())):
            digest.update(chunk)
    return digest.hexdigest()


def _find_file_pair(path: Path) -> list[Path]:
    for merges, vocab in (("merges.txt", "vocab.json"), ("vocab.bpe", "encoder.json")):
        for suffix in (merges, vocab):
            pair = [path.with_name(path.name.removesuffix(suffix) + name) for name in (merges, vocab)]
            if path.name.endswith(suffix) and all(file.exists() for file in pair):
                return pair
    return [path]


def _validate_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UserError(
            f"{name} has {format_bytes(size)}, and the limit for a tokenizer is "
            f"{format_bytes(MAX_FILE_BYTES)}. Check that it is the tokenizer and not the model."
        )


def _select_file(directory: Path) -> Path:
    for name in _STANDARD_NAMES:
        if (directory / name).exists():
            return directory / name
    for patterns in (("*.model", "*.tiktoken", "*merges.txt", "vocab.bpe"), ("*.gguf",), ("*.json",)):
        paths = (path for pattern in patterns for path in directory.glob(pattern))
        matches = sorted(path for path in paths if path.name[0] != "." and path.name not in _CONFIG_NAMES)
        if len(matches) == 1:
            return matches[0]
        if matches:
            names = ", ".join(path.name for path in matches[:8])
            raise UserError(
                f"{directory} has no tokenizer.json, and several other files ({names}). Name one."
            )
    raise UserError(
        f"{directory} holds no tokenizer: none of {', '.join(_STANDARD_NAMES)} or a .tiktoken file."
    )


def _download_files(repository: str, revision: str | None) -> Path:
    """Fetch data files only."""
    fetch_file = partial(_fetch_file, repository, revision)
    with _translate_hub_errors(repository):
        for name in _STANDARD_NAMES:
            if (name != "merges.txt" or fetch_file("vocab.json")) and (path := fetch_file(name)):
                for sidecar in () if name in _SELF_CONTAINED_NAMES else SIDECAR_NAMES:
                    fetch_file(sidecar)
                return path
    raise UserError(
        f"The Hub repository {repository} has none of {', '.join(_STANDARD_NAMES)}. Give a local file."
    )


@cache
def _download_config_files(repository: str, revision: str | None) -> tuple[Path, ...]:
    """The repository is known to exist, so any 404 is a missing file. Mirrors do not say which it is."""
    paths = []
    with _translate_hub_errors(repository):
        for name in _CONFIG_NAMES:
            try:
                paths.append(_fetch_file(repository, revision, name))
            except errors.OfflineModeIsEnabled:
                log.warning("Offline: %s of %s is not in the Hub's cache, and is left out.", name, repository)
            except errors.HfHubHTTPError as error:
                if error.response.status_code != HTTPStatus.NOT_FOUND:
                    raise
    return tuple(filter(None, paths))


def _fetch_file(repository: str, revision: str | None, name: str) -> Path | None:
    """Return the file `name`, or None if there is none. A copy in the Hub's cache needs no request."""
    cached = hub.try_to_load_from_cache(repository, name, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    if cached is not None:
        return None  # The cache records that the file does not exist.
    # Unlike the download, this request is not retried for minutes when there is no network.
    try:
        size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, name, revision=revision)).size
    except errors.RemoteEntryNotFoundError:
        size = 0  # The download fails in the same way, and records in the cache that there is no file.
    _validate_size(f"{repository}/{name}", size or 0)
    with suppress(errors.RemoteEntryNotFoundError):
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    return None


@contextmanager
def _translate_hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except errors.HfHubHTTPError as error:
        raise _build_not_found_error(
            repository,
            f"the Hugging Face Hub answered {error.response.status_code} for it. Check the name and "
            "revision; for a private or gated repository, run `hf auth login`.",
        ) from None
    except Exception as error:  # The client's network errors have no public base class.
        raise _build_not_found_error(
            repository,
            f"it could not be fetched from the Hugging Face Hub ({error}). "
            "Check the name and the network, or give a local copy.",
        ) from None


def _build_not_found_error(name: str, hub_failure: str) -> UserError:
    """A name with no owner is more often a mistyped preset than a repository."""
    if "/" in name:
        return UserError(f"{name} is not a file or directory here, and {hub_failure}")
    presets = TokenizerSpec.presets()
    suggestion = "".join(
        f"Did you mean {match}? " for match in difflib.get_close_matches(name.lower(), presets, 1)
    )
    return UserError(
        f"There is no tokenizer '{name}'. {suggestion}The presets are: {', '.join(presets)}.\n"
        f"It is not a file or directory here either, and {hub_failure}"
    )
