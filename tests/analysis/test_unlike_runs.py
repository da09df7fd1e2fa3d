"""Runs of another algorithm version, precision or optimizer share a store, and never a statistic."""

import json

import pytest

from lmaudit.analysis.adhoc import analyse_records
from lmaudit.analysis.claims import build_claim
from lmaudit.analysis.effects import Comparison, compare
from lmaudit.analysis.variance import list_sample_variances
from lmaudit.leaderboard.lm_results import find_comparable_runs
from lmaudit.report.study.effects import build_effects_section
from lmaudit.runs import plan, read_records


def change_records(condition, change):
    def change_record(run):
        spec = run.spec.replace(optimizer=change.get("optimizer", {}), model=change.get("model", {}))
        fields = {name: change[name] for name in change.keys() & {"algorithm_version", "precision"}}
        return run.model_copy(update={"spec": spec, "setting": f"{run.setting}{change}"} | fields)

    return [change_record(run) for run in condition.records]


CHANGES = [{"algorithm_version": 2}, {"precision": "bf16-mixed"}, {"optimizer": {"lr": 0.5}}]


def test_a_store_from_before_a_new_algorithm_is_reported_and_is_not_reused(cli, toy_study, monkeypatch):
    arguments = [*toy_study, "~study.arms.raw_small", "~study.analyses.data", "study.seeds=[0]"]
    monkeypatch.setattr(plan, "ALGORITHM_VERSION", 1)
    cli.json("study", *arguments)
    # The first release did not store the version.
    for path in cli.store.root.glob("runs/*/*/record.json"):
        stored = json.loads(path.read_text())
        del stored["algorithm_version"]
        path.write_text(json.dumps(stored))

    monkeypatch.setattr(plan, "ALGORITHM_VERSION", 2)
    assert "lacks: raw, seed 0; gpt2, seed 0" in cli.error("final-test", *arguments, "go=true")
    assert cli.json("study", *arguments)["trained"] == 2
    report = cli.json("report", "logger=none")
    assert list(report["analyses"]) == ["gpt2 vs raw"]
    assert [item["at"] for item in report["analyses"]["gpt2 vs raw"]["points"]] == [
        "algorithm 2",
        "algorithm 1",
    ]
    assert len(report["conditions"]) == 4

    (claim,) = cli.json("final-test", *arguments)["claims"]
    records = read_records(cli.store)
    newer = {run.checkpoint_sha256 for run in records if run.algorithm_version == 2}
    assert {model.partition(":")[0] for model in claim["models"]["0"]} == newer
    column = find_comparable_runs(records, {run.tokenizer_sha256 for run in records})
    assert {run.algorithm_version for runs in column.runs.values() for run in runs} == {2}


@pytest.mark.parametrize("change", CHANGES)
def test_runs_with_different_training_are_not_paired(measured, change):
    runs = [*measured("raw", {0: 2.1}).records, *change_records(measured("raw", {1: 2.2}), change)]
    findings = analyse_records([*runs, *change_records(measured("gpt2", {0: 2.0}), change)])
    assert (len(findings.conditions), findings.analyses) == (3, {})


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_is_compared_only_where_nothing_else_differs(measured, change):
    tiny, wide = measured("raw", [2.1, 2.2]), {"model": {"width": 256}}
    ((effect,),) = analyse_records([*tiny.records, *change_records(tiny, wide)]).analyses.values()
    assert isinstance(effect, Comparison)
    assert not analyse_records([*tiny.records, *change_records(tiny, wide | change)]).analyses


def test_a_model_that_is_not_todays_preset_is_named_so_where_the_budget_differs_too(measured):
    older = change_records(measured("raw", [2.1], steps=400), {"model": {"kept_types": None}})
    labels = [item.label for item in analyse_records([*older, *measured("raw", [2.0]).records]).conditions]
    assert labels == ["raw, tiny (kept_types=None)", "raw, tiny"]


@pytest.mark.parametrize("change", [{"model": {"width": 256}}, *CHANGES])
def test_effects_are_set_in_a_ratio_only_across_models_and_budgets(measured, change):
    pair = measured("raw", [2.1, 2.201]), measured("gpt2", [2.0, 2.1])
    runs = [run for side in pair for run in (*side.records, *change_records(side, change))]
    result = analyse_records(runs).analyses["gpt2 vs raw"]
    ((_, text),) = build_effects_section([("x", item) for item in result]).findings
    assert ("1.0 times the last" in text) == ("model" in change)


@pytest.mark.parametrize("change", CHANGES)
def test_a_sigma_from_another_training_admits_no_claim(measured, change):
    samples = [measured("raw", [2.1 + n / 100, 2.101 + n / 100], fit_bytes=100_000, sample=n) for n in (1, 2)]
    pair = measured("raw", [2.5, 2.6], fit_bytes=100_000), measured("raw", [2.0, 2.0])

    def get_rejection(change):
        variances = list_sample_variances(run for sample in samples for run in change_records(sample, change))
        return build_claim("data", compare(*pair, variances)).not_admitted

    assert get_rejection({}) is None
    assert "has not been measured" in get_rejection(change)
