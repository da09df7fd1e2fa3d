"""Stores for timing reports. lmaudit writes each record, from synthetic losses and blank weights."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
lazy from safetensors.torch import save_file

from lmaudit.analysis.execution import plan_study
from lmaudit.analysis.study import expand_study
from lmaudit.comparison.pipeline import plan_comparison
from lmaudit.comparison.planning import ComparisonConfig
from lmaudit.lm.history import Evaluation
from lmaudit.runs import Planner, RunPlan, results
from lmaudit.specs import RunSpec, StudySpec
from lmaudit.specs.compare import CompareSpec
from lmaudit.specs.entries import resolve_tokenizers
from lmaudit.store import Store
from lmaudit.tokenization import build_tokenizer
lazy from lmaudit.lm.model import Decoder

Settings = dict[str, Any]


def write_submissions(root: Path, settings: Settings, rows: int) -> None:
    """Write `rows.csv`. Every ten rows cover the same range of sizes, so a row's work stays the same."""
    store, run = Store(root), _build_run_spec(settings)
    corpus, lines = Planner(store).corpus(run.capped_corpus), ["name,author,path"]
    for row in range(rows):
        pattern, size = ("gpt2", "attach", "raw")[row % 3], 8192 - 512 * (row % 10) - row // 10
        built = build_tokenizer(run.tokenizer.replace(pattern=pattern, vocab_size=size), corpus, store)
        lines.append(f"row {row},author {row % 7},{built.tokenizer.path}")
    (root / "rows.csv").write_text("\n".join(lines))


def write_study(root: Path, settings: Settings, design: Settings) -> None:
    planned = plan_study(expand_study(StudySpec.parse(design), settings), Store(root))
    _publish_synthetic_results(run.plan for run in planned.runs)


def write_comparison(root: Path, settings: Settings, compare_settings: Settings) -> None:
    spec, base = CompareSpec.parse(compare_settings), _build_run_spec(settings)
    tokenizers = [
        tokenizer.replace(fit_bytes=base.tokenizer.fit_bytes)
        for tokenizer in resolve_tokenizers(spec.tokenizers)
    ]
    config = ComparisonConfig.create(spec, base, tokenizers)
    _publish_synthetic_results(trial.plan for trial in plan_comparison(config, Store(root)).trials)


def _build_run_spec(settings: Settings) -> RunSpec:
    return expand_study(StudySpec(arms={"only": {}}), settings).conditions[0].runs[0]


def _publish_synthetic_results(plans: Iterable[RunPlan]) -> None:
    random = np.random.default_rng(0)
    with tempfile.NamedTemporaryFile() as weights:
        for plan in plans:
            spec, budgets = plan.spec, results.list_missing_budgets(plan)
            save_file(
                Decoder(spec.model, plan.cost_model.vocab_size, spec.context).state_dict(), weights.name
            )
            sizes = plan.corpus.partition("lm_val").document_bytes
            rates = random.normal(20 / np.log2(plan.cost_model.vocab_size), 0.01, len(sizes))
            plan = replace(plan)  # The windows of a copy are closed again.
            for budget in budgets:
                steps = [*filter(budget.on_grid, range(1, budget.steps)), budget.steps]
                curve = [Evaluation(step, sizes * (rates + 5 / step**0.5), 5, step, "none") for step in steps]
                results._publish_result(plan, budget, curve, Path(weights.name), resumed_from=0)
