"""What a store has measured about one tokenizer, as tables for its card."""

from collections.abc import Mapping
from typing import Any

from lmaudit.comparison.verdict import BUDGET_LABELS, VERDICT_SUFFIX, SavedVerdict
from lmaudit.report.tables import Column, Table
from lmaudit.runs import read_records
from lmaudit.specs import CorpusSpec, RunSpec, TokenizerSpec
from lmaudit.store import Store
from lmaudit.tokenization.patterns import resolve_pattern
from lmaudit.tokenization.sources import parse_hub_id

_CORPUS_LOCATION = {"kind", "path", "subset", "split", "sources"}


def build_evidence_tables(
    sha256: str, recipe: Mapping[str, Any], corpus: CorpusSpec, store: Store
) -> list[Table]:
    """Return the comparisons of the file `sha256`, or of its kind and pattern on `corpus`, and its runs.

    A comparison fits its arms on samples, so a winner that was fitted again on more text is another file.
    """
    records = [record for record in read_records(store) if record.tokenizer_sha256 == sha256]
    file_specs = [(record.spec.tokenizer, record.spec.corpus) for record in records]
    location = corpus.model_dump(include=_CORPUS_LOCATION)

    def describe_relation(run: RunSpec) -> str:
        if (run.tokenizer, run.corpus) in file_specs:
            return "this file, in one replicate or more"
        is_same_corpus = run.corpus.model_dump(include=_CORPUS_LOCATION) == location
        if is_same_corpus and _has_same_method(run.tokenizer, recipe):
            return f"this kind and pattern in another fit, of {run.tokenizer.vocab_size:,} types"
        return ""

    tables = []
    for path in sorted(store.root.glob(f"studies/*/*{VERDICT_SUFFIX}")):
        if verdict := SavedVerdict.find(str(path).removesuffix(VERDICT_SUFFIX)):
            relations = {
                arm.arm: min(filter(None, map(describe_relation, arm.runs)), default="")
                for arm in verdict.conditions
            }
            if any(relations.values()):
                tables.append(_build_comparison_table(verdict, relations))
    if records:
        columns = [
            *(Column(name, format=",d") for name in ("parameters", "steps", "seed", "validation bytes")),
            Column("lm_val SHA-256"),
            Column("complete LM-BPB", format=".4f"),
        ]
        rows = [
            [
                run.parameters,
                run.last_step,
                run.spec.seed,
                run.val_bytes,
                run.partitions["lm_val"][:12],
                run.lm_bpb_complete,
            ]
            for run in records
        ]
        tables.append(Table("runs", "Language models trained with this file", columns, sorted(rows)))
    return tables


def _has_same_method(spec: TokenizerSpec, recipe: Mapping[str, Any]) -> bool:
    settings = spec.parse_kind_settings().model_dump(mode="json", exclude_defaults=True)
    return (
        not spec.is_external
        and spec.kind == recipe.get("kind")
        and resolve_pattern(spec.pattern) == recipe.get("pattern")
        and settings == recipe.get("settings", {})
    )


def _label_arm(name: str, spec: TokenizerSpec, number: int) -> str:
    """The name of an arm that has a local source is that source's path, which can be private."""
    if spec.source is None or parse_hub_id(spec.source):
        return name
    return f"arm {number}: " + (f"{spec.kind} of " * (spec.kind != "pretrained")) + "a local file"


def _build_comparison_table(verdict: SavedVerdict, relations: Mapping[str, str]) -> Table:
    run = verdict.conditions[0].runs[0]
    labels = {
        arm.arm: _label_arm(arm.arm, arm.runs[0].tokenizer, number)
        for number, arm in enumerate(verdict.conditions, 1)
    }
    rows: list[list[object]] = [[labels[verdict.leader], relations[verdict.leader], 0.0, None, None]]
    rows += [
        [labels[arm], relations[arm], gap.mean, gap.low, gap.high] for arm, gap in verdict.effects.items()
    ]
    columns = [
        Column("tokenizer"),
        Column("relation"),
        *(Column(name, format=".4f") for name in ("gap", "low", "high")),
    ]
    title = (
        f"A comparison at {BUDGET_LABELS[verdict.budget]}, with {len(verdict.conditions[0].runs)} "
        f"replicate(s) of a model of width {run.model.width} and {run.model.layers} layer(s)"
    )
    note = "A gap is complete LM-BPB minus the leader's, with an uncorrected 95% interval."
    return Table("comparison", title, columns, rows, note)
