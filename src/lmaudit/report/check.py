"""The tables and the page of `lmaudit check`."""

from dataclasses import replace
from pathlib import Path

from rich.table import Table as TerminalTable

from lmaudit.health.pipeline import (
    MAX_INDENTATION_TOKENS,
    MIN_SINGLE_DOCUMENT_COUNT,
    Finding,
    TokenizerCheck,
)
from lmaudit.health.suspects import classify_private_data
from lmaudit.progress import format_bytes
from lmaudit.report.page import describe_corpus, render_page
from lmaudit.report.tables import Column, Table
from lmaudit.report.writer import write_directory
from lmaudit.specs.check import FindingName
from lmaudit.specs.redaction import redact_paths

PAGE_EXAMPLE_COUNT = 100
_SUMMARY_EXAMPLE_COUNT, _SUMMARY_CHARACTERS, _UNMASKED_CHARACTERS = 3, 44, 4
_MEANINGS: dict[FindingName, str] = {
    "unreachable": "Types that no text produces, so that their embeddings are never trained.",
    "unseen": "Types that occur fewer than {spec.rare_below} times. They can become glitch tokens.",
    "missing_bytes": "Bytes of UTF-8 with no type. Text that needs one is dropped or becomes unknown.",
    "round_trip": "Documents and built-in edge cases that do not decode to their own bytes.",
    "special_in_text": "Special tokens and markers that plain text produces by spelling them.",
    "long": "Types of at least {spec.long_characters} characters, which are often memorized boilerplate.",
    "private_data": "Types that look like an address, an account number or a key.",
    "single_document": f"Types that occur at least {MIN_SINGLE_DOCUMENT_COUNT} times, all in one document.",
    "irregular_digits": "Types with several digits, if numbers are split by no fixed rule.",
    "split_indentation": f"Indentations that add more than {MAX_INDENTATION_TOKENS} tokens to a line.",
    "expensive_domains": "Domains of {domains} that cost over {spec.max_cost_ratio:g} times the cheapest.",
    "partial_characters": "Types of several bytes that split a character. They are normal in byte-level BPE.",
    "invalid_utf8_bytes": "Bytes that UTF-8 never uses. Every byte-level vocabulary has these 13.",
}
_TYPE_COLUMNS = (
    Column("id", format="d"),
    Column("type"),
    Column("count", "occurrences", ",d", "occurrences"),
    Column("expected_in_target", "expected in the target", ",.0f"),
)


def describe_finding(check: TokenizerCheck, name: FindingName) -> str:
    return _MEANINGS[name].format(spec=check.spec, domains=check.domain_costs.source)


def describe_text(check: TokenizerCheck) -> str:
    never_count = sum(not check.counts[index] for index in check.findings["unseen"].ids)
    roles = ", ".join(usage.partition.role for usage in check.usages)
    return (
        f"Counted {check.token_count:,} tokens in {format_bytes(check.text_bytes)} of {roles}. "
        f"{never_count:,} of {check.tokenizer.vocab_size:,} types are reachable but never occur: in a "
        f"target of {check.spec.target_tokens:,} tokens of such text, each is expected fewer than "
        f"{max(1, check.zero_count_bound):,.0f} times (95% Poisson bound)."
    ) + "".join(f" {caveat}" for caveat in check.list_caveats())


def _format_masked(check: TokenizerCheck, index: int) -> str:
    text = check.format_type(index)
    kind = classify_private_data(check.tokenizer.token_bytes[index])
    return f"{text[: 1 + _UNMASKED_CHARACTERS]}…{text[-1]} ({kind})" if kind else text


def _list_type_rows(check: TokenizerCheck, finding: Finding) -> list[list[object]]:
    scale = check.target_scale
    return [
        [index, _format_masked(check, index), int(check.counts[index]), float(check.counts[index] * scale)]
        for index in finding.ids
    ]


def _build_summary_table(check: TokenizerCheck, *, with_meanings: bool = False) -> Table:
    rows = []
    for name, finding in check.findings.items():
        types = [_format_masked(check, index) for index in finding.ids[:_SUMMARY_EXAMPLE_COUNT]]
        examples = [
            text if len(text) <= _SUMMARY_CHARACTERS else f"{text[:_SUMMARY_CHARACTERS]}…" for text in types
        ]
        cases = "; ".join(redact_paths(finding.cases[:2]))
        meaning = [redact_paths(describe_finding(check, name))] * with_meanings
        rows.append([name, finding.count, *meaning, " ".join(examples) or cases])
    meaning_column = [Column("meaning")] * with_meanings
    columns = [Column("finding"), Column("count", format=",d"), *meaning_column, Column("examples")]
    return Table("findings", "Number of each finding" * with_meanings, columns, rows, is_verbatim=True)


def _build_finding_table(check: TokenizerCheck, name: FindingName) -> Table:
    finding = check.findings[name]
    note = describe_finding(check, name)
    if finding.cases:
        return Table(
            name, name, [Column("case")], [[case] for case in finding.cases], note, PAGE_EXAMPLE_COUNT
        )
    is_impossible = name in ("unreachable", "invalid_utf8_bytes", "special_in_text")
    zero = "0" if is_impossible else f"< {max(1, check.zero_count_bound):,.0f}"
    expected = replace(_TYPE_COLUMNS[-1], format=lambda count: f"{count:,.0f}" if count else zero)
    rows = _list_type_rows(check, finding)
    return Table(
        name, name, [*_TYPE_COLUMNS[:-1], expected], rows, note, PAGE_EXAMPLE_COUNT, is_verbatim=True
    )


def _build_segmentation_tables(check: TokenizerCheck) -> list[Table]:
    numbers = [[number, " ".join(map(check.format_type, ids))] for number, ids in check.numbers.items()]
    costs = check.domain_costs
    cost_columns = [
        Column("domain"),
        Column("bytes", format=",d"),
        Column("bytes_per_token", "bytes per token", ".2f"),
        Column("ratio", "cost against the best", ".2f", "cost_ratio"),
    ]
    cost_rows = [
        [row.name, row.text_bytes, row.text_bytes / row.token_count, row.ratio] for row in costs.rows
    ]
    cost_note = (
        "The domains are translations, so cost is tokens for the same content."
        if costs.is_parallel
        else "Cost is tokens per byte, which flatters scripts with long characters. "
        "A suite of translations compares the same content."
    )
    indentation_columns = [Column("indentation"), Column("tokens", "tokens added", "d", "indentation_tokens")]
    return [
        Table("digits", f"Numbers: {check.digit_rule}", [Column("number"), Column("tokens")], numbers),
        Table("indentation", "Indentation", indentation_columns, list(check.indentation_tokens.items())),
        Table("domains", f"The domains of {costs.source}", cost_columns, cost_rows, cost_note),
    ]


def build_check_view(check: TokenizerCheck) -> list[TerminalTable | str]:
    return [*_build_summary_table(check).build_view(), describe_text(check), f"Numbers: {check.digit_rule}."]


def write_check(check: TokenizerCheck, directory: Path) -> dict[str, Path]:
    """Write the page and `findings.csv`, and return their paths."""
    files = render_page(
        "check.html",
        "check.html",
        title=f"Check of {check.name}",
        subtitle=f"Corpus: {describe_corpus(check.corpus)}",
        table_prefix="check_tables/",
        counted=describe_text(check),
        summary=_build_summary_table(check, with_meanings=True),
        finding_tables=[
            _build_finding_table(check, name) for name, finding in check.findings.items() if finding.count
        ],
        segmentation_tables=_build_segmentation_tables(check),
    )
    rows = [
        [name, *row]
        for name, finding in check.findings.items()
        for row in (
            *_list_type_rows(check, finding),
            *([None, redact_paths(case), None, None] for case in finding.cases),
        )
    ]
    table = Table("findings", "", [Column("finding"), *_TYPE_COLUMNS], rows)
    path = write_directory(directory, "check.html", files | {"findings.csv": table.to_csv()})
    return {"report": path, "csv": path.with_name("findings.csv")}
