"""Read submissions from a CSV file or a directory, or fit a cohort on a corpus."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

from lmaudit.corpus import Corpus
from lmaudit.corpus.readers.files import is_hidden
from lmaudit.corpus.readers.tables import TableRow, list_names, read_table
from lmaudit.errors import UserError, format_error
from lmaudit.specs.entries import resolve_tokenizer
from lmaudit.specs.leaderboard import CohortSpec
from lmaudit.store import Store
from lmaudit.tokenization.build import build_tokenizer
from lmaudit.tokenization.tokenizer import Tokenizer

MAX_DIRECTORY_DEPTH = 32
_REQUIRED = ("name", "author", "path")
_YES = {"true", "yes", "y", "1", "1.0", "x", "baseline", "reference"}
_NO = {"false", "no", "n", "0", "0.0", ""}
_BLANKS = {"-", "\N{EN DASH}", "\N{EM DASH}", "n/a", "#n/a", "na", "nan", "none", "null"}
_ARTIFACTS = re.compile(r".*\.(json|model|spm|tiktoken)|.*merges\.txt|vocab\.bpe", re.IGNORECASE)
_SIDE_FILES = re.compile(
    r"(.*config|.*vocab|encoder|special_tokens_map|added_tokens|chat_template|about|checksums|.*\.index)\.json"
)
_CONVERTED_FROM = {"merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"}


@dataclass(frozen=True)
class Submission:
    name: str
    author: str
    path: Path | str
    """A file or directory; a string may also be a Hub id."""
    baseline: bool = False
    pattern: str | None = None
    repository: str | None = None
    source_path: str | None = None
    commit: str | None = None
    sha256: str | None = None
    """As stated by the author, of the tokenizer's file."""
    author_directory: Path | None = field(default=None, repr=False, compare=False)
    """Where its files must be after symlinks are resolved. None for a Hub id or a fitted tokenizer."""
    failure: str | None = field(default=None, repr=False, compare=False)
    """Why its files could not be listed."""
    tokenizer: Tokenizer | None = field(default=None, repr=False, compare=False)
    """The user's own Python class in a fitted cohort. It runs in this process, which has imported it."""

    def check_containment(self, path: Path | str) -> None:
        """Raise UserError if `path` resolves to a location outside `author_directory`."""
        if self.author_directory and not _is_within(Path(path), self.author_directory):
            raise UserError(
                f"{path} leads out of its author's directory through a symlink, so it was not read. "
                "Submit the file itself."
            )


def _is_within(path: Path, directory: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(directory)


def _find_author_directory(path: Path, author: str, table_directory: Path) -> Path:
    """Return the directory in `path` that is named after `author`, or else the innermost one.

    Symlinks are resolved only in the part of the path that the author does not control.
    """
    path, table_directory = Path(os.path.normpath(path)), Path(os.path.normpath(table_directory))
    innermost = path if os.path.isdir(path) else path.parent  # noqa: PTH112
    candidates = [
        directory
        for directory in (innermost, *innermost.parents)
        if not table_directory.is_relative_to(directory)
    ]
    if not candidates:
        return Path(os.path.realpath(innermost))
    named = [
        directory for directory in candidates if normalize_author(directory.name) == normalize_author(author)
    ]
    if not named and path.is_relative_to(table_directory):
        return table_directory.resolve() / innermost.relative_to(table_directory)
    # In the Hub's cache, the files of a snapshot are symlinks into their repository's `blobs`.
    repositories = [directory for directory in candidates if directory.name.startswith("models--")]
    directory = (repositories or named or candidates)[0]
    return Path(os.path.realpath(directory.parent)) / directory.name


def normalize_author(author: str) -> str:
    """Return a key for `author` that ignores case, spacing, invisible characters and Unicode form."""
    visible = "".join(c for c in author if c.isspace() or unicodedata.category(c) not in ("Cc", "Cf"))
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


def read_submissions(path: str | os.PathLike[str], encoding: str = "utf-8") -> list[Submission]:
    """Return the submissions in `path`: a CSV file, or a directory with one subdirectory per author."""
    path = Path(path).expanduser().absolute()
    if path.is_dir():
        submissions = list(_scan_submissions(path))
        advice = "Give each author a subdirectory, or name a CSV file."
    else:
        submissions = [_parse_submission(path, row) for row in read_table_rows(path, _REQUIRED, encoding)]
        advice = "Add a row for each tokenizer."
    if not submissions:
        raise UserError(f"{path} holds no submissions. {advice}")
    return submissions


def list_unread_inputs(path: str | os.PathLike[str], encoding: str = "utf-8") -> list[str]:
    """Return notes on ignored input in `path`: unknown columns, or tokenizers with no author."""
    path = Path(path).expanduser()
    if path.is_dir():
        top_level_files = sorted(
            file.name for file in path.iterdir() if file.is_file() and _is_artifact(file)
        )
        note = f"Files outside an author's subdirectory are not entered: {list_names(top_level_files)}."
        return [note] if top_level_files else []
    known = [attribute.name for attribute in fields(Submission) if attribute.compare]
    filled = {
        key: None for row in read_table_rows(path, _REQUIRED, encoding) for key in row.cells if row.cells[key]
    }
    unread = [key for key in filled if key not in ("", "sha_256", *known)]
    note = f"These columns of {path.name} are not read: {list_names(unread)}. It may have {', '.join(known)}."
    return [note] if unread else []


def read_table_rows(path: Path, required: Sequence[str], encoding: str) -> Iterator[TableRow]:
    if not path.exists():
        raise UserError(f"There is nothing at {path.absolute()}. Check the path.")
    return read_table(path, required, encoding=encoding, encoding_setting="encoding")


def get_optional_cell(row: TableRow, column: str) -> str | None:
    """Return the stripped cell of `row` in `column`, or None if it is empty or a placeholder such as n/a."""
    text = row.cells.get(column, "").strip()
    return text if text and text.casefold() not in _BLANKS else None


def _parse_submission(table: Path, row: TableRow) -> Submission:
    name, author, path = (" ".join(row.cells[column].split()) for column in _REQUIRED)
    if path and not normalize_author(author):
        # Authors set the weights, so a guess here would move every other row.
        raise UserError(f"{table} line {row.line} has no author. Fill it in on every row.")
    baseline = (get_optional_cell(row, "baseline") or "").casefold()
    if baseline not in _YES | _NO:
        raise UserError(
            f"{table} line {row.line} has '{row.cells['baseline']}' under baseline. Write yes, no or nothing."
        )
    if "\0" in path:
        return Submission(name, author, "", failure="Its path contains a null character.")
    repository, commit = get_optional_cell(row, "repository"), get_optional_cell(row, "commit")
    location = _resolve_location(row.cells["path"].strip(), table.parent) if path else ""
    # A commit pins a Hub id only if it is a commit of that repository, and not of the author's code.
    if isinstance(location, str) and commit and "@" not in location and _is_hub_page(repository, location):
        location = f"{location}@{commit}"
    # Spaces can be part of a regular expression, so only the name of a pattern is trimmed.
    pattern = get_optional_cell(row, "pattern")
    if pattern:
        pattern = pattern.casefold() if pattern.isalnum() else row.cells["pattern"]
    sha256 = get_optional_cell(row, "sha256") or get_optional_cell(row, "sha_256")
    sha256 = sha256 and sha256.casefold().removeprefix("sha256:")
    source_path = get_optional_cell(row, "source_path")
    directory = _find_author_directory(location, author, table.parent) if isinstance(location, Path) else None
    return Submission(
        name or path,
        author,
        location,
        baseline in _YES,
        pattern,
        repository,
        source_path,
        commit,
        sha256,
        directory,
    )


def _is_hub_page(repository: str | None, hub_id: str) -> bool:
    page = rf"((https?://)?(huggingface|hf)\.co/)?{re.escape(hub_id)}/?"
    return bool(hub_id) and (repository is None or bool(re.fullmatch(page, repository)))


def _resolve_location(text: str, directory: Path) -> Path | str:
    """Return `text` as a path relative to `directory`, or unchanged if it can only be a Hub id."""
    relative = Path(os.path.expanduser(text.strip('"').replace("\\", "/")))  # noqa: PTH111
    starts_here = relative.is_absolute() or os.path.lexists(directory.joinpath(*relative.parts[:1]))
    is_path = (
        starts_here or "\\" in text or text[0] == "." or _ARTIFACTS.fullmatch(text) or os.path.lexists(text)
    )
    return directory / relative if is_path else text


def _scan_submissions(root: Path) -> Iterator[Submission]:
    for author in sorted(path for path in root.iterdir() if path.is_dir() and not is_hidden(path)):
        # An author with nothing to load is still listed, with the loader's reason.
        directory = root.resolve() / author.name
        try:
            paths = [] if author.is_symlink() else list(_find_artifacts(author, directory))
        except (UserError, OSError) as error:
            yield Submission(author.name, author.name, author, failure=format_error(error))
            continue
        for path in paths or [author]:
            name = path.relative_to(root)
            is_named_by_directory = path.name in {"tokenizer.json", *_CONVERTED_FROM} or path == author
            yield Submission(
                str(name.parent if is_named_by_directory and path != author else name),
                author.name,
                path,
                author_directory=directory,
            )


def _find_artifacts(directory: Path, author_directory: Path, depth: int = 0) -> Iterator[Path]:
    """Yield the tokenizer files below `directory`, without the side files of a tokenizer.json."""
    if depth > MAX_DIRECTORY_DEPTH:
        raise UserError(
            f"Its directory is nested more than {MAX_DIRECTORY_DEPTH} levels deep, the limit. Flatten it."
        )
    paths = sorted(path for path in directory.iterdir() if not is_hidden(path))
    converted = _CONVERTED_FROM if directory / "tokenizer.json" in paths else ()
    for path in paths:
        if path.is_symlink() and path.is_dir():
            # One that leads out becomes an ineligible row. Any other repeats a directory that is listed.
            yield from () if _is_within(path, author_directory) else [path]
        elif path.is_dir():
            yield from _find_artifacts(path, author_directory, depth + 1)
        elif _is_artifact(path) and path.name not in converted:
            yield path


def _is_artifact(file: Path) -> bool:
    return bool(_ARTIFACTS.fullmatch(file.name)) and not (_SIDE_FILES.fullmatch(file.name) or is_hidden(file))


def fit_cohort(cohort: CohortSpec, corpus: Corpus, store: Store) -> list[Submission]:
    """Return a submission for each preset and size, with the preset as author. The first is the baseline."""
    fitted: dict[str, Submission] = {}
    for base_spec in map(resolve_tokenizer, cohort.tokenizers):
        # Largest first: a smaller BPE is then a prefix of merges that are already stored.
        sizes = sorted(cohort.vocab_sizes, reverse=True)
        specs = [base_spec.replace(vocab_size=size, fit_bytes=cohort.fit_bytes) for size in sizes]
        for spec in specs if base_spec.is_fitted else [base_spec]:
            tokenizer = build_tokenizer(spec, corpus, store).tokenizer
            name = f"{spec.name}-{tokenizer.vocab_size}" if base_spec.is_fitted else spec.name
            custom = tokenizer if spec.kind == "custom" else None
            submission = Submission(name, spec.name, tokenizer.path, baseline=not fitted, tokenizer=custom)
            fitted.setdefault(name, submission)
    return list(fitted.values())
