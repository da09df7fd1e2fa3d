"""The card of an exported tokenizer. It holds settings, hashes and counts, and none of the user's text."""

import hashlib
import json
import textwrap
from collections.abc import Sequence
from importlib.metadata import version

from lmaudit.corpus import Corpus
from lmaudit.health.pipeline import TokenizerCheck
from lmaudit.progress import format_bytes
from lmaudit.report.check import describe_finding, describe_text
from lmaudit.report.tables import Column, Table, escape_markdown
from lmaudit.specs.redaction import redact_paths
from lmaudit.tokenization.export.origin import EXPORT_RECORD, Origin
from lmaudit.tokenization.export.rank_file import RANK_FILE, RankFile
from lmaudit.tokenization.export.special_tokens import ExportedTokenizer
from lmaudit.tokenization.export.verification import Verification

BASE_PIECES = "base_pieces.json"
_TRANSFORMERS_USE = """\
```python
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
ids = tokenizer(text, split_special_tokens=True)["input_ids"]
```

**Plain text can spell a special token, and message text can spell a chat marker.** By default, transformers
and tokenizers turn that spelling into the special id, so a message can close its own turn. Encode untrusted
text with `split_special_tokens=True`, as above, and its spelling stays text. In tokenizers, that setting is
`encode_special_tokens`. Do not use it on a rendered chat, whose markers it would split: encode each
message's text with it, and put the markers' ids between the results."""
_TIKTOKEN_USE = """\
```python
import json, tiktoken, tiktoken.load

record = json.load(open("{record}"))
ranks = tiktoken.load.load_tiktoken_bpe("{rank_file}", "{sha256}")
encoding = tiktoken.Encoding(
    "exported", pat_str=record["pattern"], mergeable_ranks=ranks, special_tokens=record["special_tokens"]
)
ids = encoding.encode_ordinary(text)  # The spelling of a special token stays text.
```"""


def describe_verification(verification: Verification) -> str:
    held_out = [reference.text.encode() for reference in verification.references if reference.is_held_out]
    libraries = ", ".join(f"{name} {release}" for name, release in verification.libraries.items())
    return (
        f"Ids equal the source's in {libraries} on {len(held_out):,} held-out documents "
        f"({format_bytes(sum(map(len, held_out)))}) and {len(verification.references) - len(held_out):,} "
        f"built-in texts{', except as noted' * bool(verification.notes)}."
        + " transformers was not installed, and was not run."
        * ("transformers" not in verification.libraries)
    )


def render_card(
    exported: ExportedTokenizer,
    origin: Origin,
    rank_file: RankFile | None,
    verification: Verification,
    check: TokenizerCheck,
    corpus: Corpus,
    evidence: Sequence[Table],
    notes: Sequence[str],
) -> str:
    source = verification.source
    sections = [
        "# Tokenizer",
        f"{exported.vocab_size:,} ids: {source.vocab_size:,} from the source, and then "
        f"{exported.vocab_size - source.vocab_size:,} special tokens. Exported by lmaudit "
        f"{version('lmaudit')} from the file with the SHA-256 `{source.sha256}`.",
        describe_verification(verification),
        *(f"- {escape_markdown(redact_paths(note))}" for note in notes),
        "## Use",
        _TRANSFORMERS_USE,
    ]
    if rank_file:
        digest = hashlib.sha256(rank_file.render_content()).hexdigest()
        sections.append(_TIKTOKEN_USE.format(record=EXPORT_RECORD, rank_file=RANK_FILE, sha256=digest))
    if origin.base_vocab_size is not None:
        sections.append(
            f"Ids below {origin.base_vocab_size:,} are the base's. `{BASE_PIECES}` gives each new id's "
            "pieces in the base: start its embedding from the mean of theirs."
        )
    recipe = json.dumps(redact_paths(origin.recipe), indent=1)
    sections += [
        _build_token_table(exported).to_markdown(),
        "## Recipe",
        textwrap.indent(recipe, "    ") if origin.recipe else "No record of a fit by lmaudit was found.",
        _build_text_table(corpus).to_markdown(),
        "## Evidence",
        *([table.redact_paths().to_markdown() for table in evidence] or [_NO_EVIDENCE]),
        "## Check",
        describe_text(check),
        _build_findings_table(check).to_markdown(),
    ]
    return "\n\n".join(section.strip("\n") for section in sections) + "\n"


_NO_EVIDENCE = (
    "The output directory held no language model that was trained with this file, and no comparison of it."
)


def _build_token_table(exported: ExportedTokenizer) -> Table:
    reserved = set(exported.reserved_tokens)
    rows = [
        [index, token, ", ".join(role for role, name in exported.roles.items() if name == token)]
        for token, index in sorted(exported.special_ids.items(), key=lambda item: item[1])
        if token not in reserved
        and (token in exported.roles.values() or len(exported.special_ids) < 50 + len(reserved))
    ]
    note = (
        f"The last {len(reserved):,} ids are reserved. " * bool(reserved)
        + f"{EXPORT_RECORD} lists every special token."
    )
    return Table(
        "tokens", "Special tokens", [Column("id", format="d"), Column("token"), Column("role")], rows, note
    )


def _build_text_table(corpus: Corpus) -> Table:
    rows = [
        [role, summary.documents, summary.bytes, summary.sha256]
        for role, summary in corpus.manifest.partitions.items()
        if summary.documents and role != "test"
    ]
    columns = [
        Column("role"),
        Column("documents", format=",d"),
        Column("bytes", format=",d"),
        Column("SHA-256"),
    ]
    return Table("text", "The corpus of the verification and the check", columns, rows)


def _build_findings_table(check: TokenizerCheck) -> Table:
    rows = [
        [
            name,
            "inconclusive" if name == "unseen" and not check.is_unseen_conclusive else finding.count,
            describe_finding(check, name),
        ]
        for name, finding in check.findings.items()
    ]
    columns = [Column("finding"), Column("count", format=",d"), Column("meaning")]
    return Table("findings", "Findings for the source's ids", columns, rows, f"Numbers: {check.digit_rule}.")
