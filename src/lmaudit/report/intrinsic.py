"""Intrinsic metrics as tables and a page, with the segmented passages in a separate page."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lmaudit.intrinsic import Measurements
from lmaudit.progress import format_bytes
from lmaudit.report.page import describe_corpus, render_page
from lmaudit.report.tables import Column, Table
from lmaudit.report.tokens import format_tokens
from lmaudit.report.writer import write_directory
from lmaudit.specs.redaction import redact_paths

Record = Mapping[str, Any]

_NAME = Column("name", "tokenizer")
_COLUMNS = {
    column.name: column
    for column in (
        Column("vocab_size", "types", ","),
        Column("fit_bytes", "fitted on", lambda size: format_bytes(size) if size else ""),
        Column("bytes", "bytes", ","),
        Column("tokens", "tokens", ","),
        Column("tpb", "TPB", ".4f"),
        Column("bytes_per_token", "bytes per token", ".3f"),
        Column("unigram_bpb", "unigram BPB", ".4f"),
        Column("bigram_bpb", "bigram BPB", ".4f"),
        Column("renyi_efficiency", "Rényi efficiency", ".4f"),
        Column("renyi_efficiency_vocab", "Rényi over log V", ".4f"),
        Column("used_types", "types used", ","),
        Column("vocab_use", "vocabulary use", ".1%"),
        Column("rare_types", "rare types", ","),
        Column("rare_type_rate", "rare fraction of types", ".1%"),
        Column("rare_token_rate", "rare fraction of tokens", ".2%"),
        Column("fertility", "fertility", ".3f"),
        Column("split_character_rate", "split a character", ".2%"),
        Column("digits_per_token", "digits per token", ".2f"),
        Column("digit_grouping", "digit grouping"),
        Column("unknown_rate", "unknown tokens", ".3%"),
        Column(
            "round_trip_rate", "round trip", lambda rate: f"{rate if rate == 1 else min(rate, 0.999):.1%}"
        ),
        Column("parity", "parity", ".3f"),
        Column("gini", "Gini", ".4f"),
        Column("lossy"),
        Column("loss"),
        Column("weight", "weight", ".1%"),
    )
}


def build_corpus_tables(measurements: Measurements, quote_text: bool = True) -> list[Table]:
    """Return the metrics on `tok_val` as three terminal-width tables, with a row for each tokenizer.

    `quote_text` adds the file name and the text at which each lossy tokenizer first fails to round-trip.
    """
    records, settings = [row.summary() for row in measurements.rows], measurements.settings

    def build_table(name: str, title: str, metrics: str, notes: Sequence[str]) -> Table:
        keys = metrics.split()
        rows = [[_format_label(record), *(record[key] for key in keys)] for record in records]
        note = "\n".join([*notes, *_list_blank_notes({record["name"]: record for record in records}, keys)])
        return Table(name, title, [_NAME, *map(_COLUMNS.__getitem__, keys)], rows, note)

    warnings = [
        f"{record['name']} is lossy" + (f": {record['loss']}" if quote_text else ".")
        for record in records
        if record["lossy"]
    ]
    warnings += [f"{row.name}: {row.built.shortfall}" for row in measurements.rows if row.built.shortfall]
    return [
        build_table(
            "code_length",
            f"Compression and code length, on {format_bytes(records[0]['bytes'])} of tok_val",
            "vocab_size fit_bytes tpb bytes_per_token unigram_bpb bigram_bpb",
            ["Of these, bigram BPB has followed LM-BPB most closely. It is no substitute for it.", *warnings],
        ),
        build_table(
            "vocabulary",
            "Use of the vocabulary",
            "renyi_efficiency renyi_efficiency_vocab vocab_use rare_types rare_type_rate rare_token_rate",
            [
                f"Rényi efficiency is of order {settings.renyi_order:g}, over log2 of the number of types "
                "that occur, as in tokenization-scorer.",
                f"A rare type occurs fewer than {settings.rare_below:,} times in lm_train.",
            ],
        ),
        build_table(
            "cuts",
            "Segmentation and round trips",
            "fertility split_character_rate digits_per_token digit_grouping unknown_rate round_trip_rate",
            ["Fertility is tokens per word. The round trip counts documents; the other rates count tokens."],
        ),
    ]


def build_suite_tables(measurements: Measurements) -> list[Table]:
    """Return a table for each metric, with a row for each domain and a column for each tokenizer."""
    if not measurements.rows[0].domains:
        return []
    records = [row.summary() for row in measurements.rows]
    domains, weights = list(records[0]["domains"]), measurements.rows[0].weights

    def build_table(key: str, title: str, notes: Sequence[str] = ()) -> Table:
        columns = [
            Column(heading, format=_COLUMNS[key].format, term=key) for heading in _build_headings(records)
        ]
        rows = [[domain, *(record["domains"][domain][key] for record in records)] for domain in domains]
        notes = [*notes, *_list_suite_blank_notes(records, key)]
        return Table(f"suite_{key}", title, [Column("text"), *columns], rows, "\n".join(notes))

    notes = [
        f"{record['name']} is lossy on {_join_domains(lossy, domains)}, which may flatter its figures there."
        for record in records
        if (lossy := [domain for domain in domains if record["domains"][domain]["lossy"]])
    ]
    if (
        measurements.reference is None
        and measurements.settings.parallel is None
        and len(domains) > len(weights) + 1
    ):
        notes.append(
            "No parity or Gini: the files do not line up as translations do. If they are, add parallel=true."
        )
    if weights:
        listed = ", ".join(f"{name} {weight:.1%}" for name, weight in weights.items())
        notes.append(f"The totals on tok_val weight its domains as follows: {listed}.")
    tables = [
        build_table("bytes_per_token", "Bytes per token, by text", notes),
        build_table("bigram_bpb", "Bigram BPB, by text", ["The bigrams are those of the corpus's lm_train."]),
        build_table("fertility", "Fertility, by text"),
        build_table("split_character_rate", "Tokens that split a character, by text"),
    ]
    if measurements.reference is not None:
        lossy_anywhere = any(record["gini"] is None for record in records)
        notes = ["Parity and Gini are blank where a tokenizer loses text."] if lossy_anywhere else []
        rows = [[_format_label(record), record["gini"]] for record in records]
        note = "0 means that every language takes equally many tokens."
        tables += [
            build_table("parity", f"Parity: tokens relative to {measurements.reference}", notes),
            Table("gini", "Gini coefficient of the languages' costs", [_NAME, _COLUMNS["gini"]], rows, note),
        ]
    return tables


def write_intrinsic(measurements: Measurements, directory: Path) -> dict[str, Path]:
    """Write `report.html`, `metrics.csv`, `tables/` and `passages.html`. Only the last quotes the text."""
    rows = []
    for summary in (row.summary() for row in measurements.rows):
        for text, metrics in [
            ("tok_val", {"parity": None, "gini": None, "weight": None}),
            *summary["domains"].items(),
        ]:
            record: Record = summary | metrics
            record = {**record, "loss": record["loss_location"]}
            reasons = "; ".join(f"{key}: {reason}" for key, reason in record["blank"].items())
            rows.append([record["name"], text, *(record[key] for key in _COLUMNS), reasons])
    columns = [_NAME, Column("text"), *_COLUMNS.values(), Column("blank")]
    shared: dict[str, Any] = {
        "subtitle": f"Corpus: {describe_corpus(measurements.corpus)}",
        "rows": measurements.rows,
        "format_tokens": format_tokens,
    }
    files = render_page(
        "report.html",
        "intrinsic.html",
        title="Intrinsic metrics",
        corpus_tables=build_corpus_tables(measurements, quote_text=False),
        show_passage=measurements.settings.passage is not None,
        suite_tables=build_suite_tables(measurements),
        **shared,
    )
    files |= render_page("passages.html", "intrinsic_passages.html", title="Segmented passages", **shared)
    files |= Table("metrics", "", columns, rows).render_files(["csv"])
    path = write_directory(directory, "report.html", files)
    return {"csv": path.with_name("metrics.csv"), "report": path, "passages": path.with_name("passages.html")}


def _format_label(record: Record) -> str:
    return f"{record['name']} (lossy)" if record["lossy"] else record["name"]


def _build_headings(records: Sequence[Record]) -> list[str]:
    """Return a column heading for each of `records`: the shortest path suffix that keeps them distinct."""
    paths = [redact_paths(_format_label(record)).split("/") for record in records]
    for parts in range(1, max(map(len, paths))):
        headings = ["/".join(path[-parts:]) for path in paths]
        if len(set(headings)) == len(headings) and not any(
            heading.startswith("tokenizer.") for heading in headings
        ):
            return headings
    return list(map(_format_label, records))


def _join_domains(selected: Sequence[str], domains: Sequence[str]) -> str:
    return "every text" if len(selected) == len(domains) > 1 else ", ".join(selected)


def _list_blank_notes(
    records: Mapping[str, Record], keys: Sequence[str], texts: Sequence[str] = ()
) -> list[str]:
    """Return a note for each reason that one of `keys` is blank, naming the metrics and the `records`."""
    blanks_by_reason: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name, record in records.items():
        for key in filter(record["blank"].__contains__, keys):
            blanks_by_reason[record["blank"][key]].append((_COLUMNS[key].heading, name))
    notes = []
    for reason, blanks in blanks_by_reason.items():
        headings, names = (list(dict.fromkeys(values)) for values in zip(*blanks, strict=True))
        notes.append(f"Blank {', '.join(headings)} for {_join_domains(names, texts)}: {reason}.")
    return notes


def _list_suite_blank_notes(records: Sequence[Record], key: str) -> list[str]:
    """Return the notes on blank values of `key`: once if common to all `records`, else per tokenizer."""
    notes = [_list_blank_notes(record["domains"], [key], list(record["domains"])) for record in records]
    common_notes = [note for note in notes[0] if all(note in record_notes for record_notes in notes)]
    notes_by_record = zip(records, notes, strict=True)
    return [
        *common_notes,
        *(
            f"{record['name']}: {note}"
            for record, record_notes in notes_by_record
            for note in record_notes
            if note not in common_notes
        ),
    ]
