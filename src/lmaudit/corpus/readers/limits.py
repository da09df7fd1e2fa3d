"""Limits on input, and the totals that are kept across the files of one source."""

from dataclasses import dataclass, field
from pathlib import Path

from lmaudit.errors import UserError
from lmaudit.progress import format_bytes

MAX_DOCUMENT_BYTES = 100_000_000
MAX_DIRECTORY_DEPTH = 100
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 20_000_000
"""How far all the files of a source together may expand beyond `MAX_EXPANSION` times their sizes."""


class BadRowError(UserError):
    """An invalid row that does not affect the rows after it, so `skip_bad_rows` can skip it."""


@dataclass
class ReadTotals:
    bad_row_count: int = 0
    excess_bytes: int = 0
    row_group_salt: str | None = None
    """If set, it seeds the order of the row groups of the next Parquet file that is opened."""
    _excess_by_path: dict[Path, int] = field(default_factory=dict)

    def check_expansion(self, path: Path, expanded_bytes: int, stored_bytes: int) -> None:
        """Record that `stored_bytes` of `path` gave `expanded_bytes`; raise `UserError` over the limit."""
        if (excess := expanded_bytes - MAX_EXPANSION * stored_bytes) <= 0:
            return
        previous = self._excess_by_path.get(path, 0)
        self._excess_by_path[path] = max(excess, previous)
        self.excess_bytes += max(0, excess - previous)
        if self.excess_bytes > FREE_EXPANSION_BYTES:
            other_count = len(self._excess_by_path) - 1
            others = f", as do {other_count:,} file(s) before it" if other_count else ""
            raise UserError(
                f"{path} expands to more than {MAX_EXPANSION} times its size{others}. The limit is "
                f"{format_bytes(FREE_EXPANSION_BYTES)} beyond that, over all files; ordinary text expands 3 "
                "to 10 times. If the content is intended, save it uncompressed."
            )


def build_size_error(source_location: str) -> UserError:
    return UserError(
        f"{source_location} is over {format_bytes(MAX_DOCUMENT_BYTES)}, the limit for one document, line or "
        "record. Split it; for a text file, corpus.document=paragraph, corpus.document=line or "
        "corpus.separator does that."
    )
