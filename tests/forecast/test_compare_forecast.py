import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

import lmaudit
from lmaudit.comparison import forecast, planning
from lmaudit.comparison.recommendation import format_recommendation
from lmaudit.forecast.calibration import Calibration, Fit
from lmaudit.forecast.gaps import Candidate, ForecastGap
from lmaudit.forecast.scaling import Target

PAIR = ["tokenizers=[bytes,gpt2]", "budget=updates", "target.parameters=1e9", "target.tokens=2e10"]


@pytest.fixture
def toy_compare(toy_run):
    return [item for item in toy_run if not item.startswith("tokenizer.")] + ["tokenizer.vocab_size=600"]


def set_calibration(monkeypatch, token_coefficient):
    """Use a precise calibration that favours fewer tokens if `token_coefficient` is positive."""
    fit = Fit(coefficients={"tokens": token_coefficient}, margins=(1e-4, 1e-4))
    monkeypatch.setattr(forecast, "load_calibration", lambda: Calibration(fits={1: fit}, ranges={}))


def test_only_sufficient_runs_that_agree_let_the_forecast_name_a_winner(cli, toy_compare, monkeypatch):
    set_calibration(monkeypatch, 0.1)
    toy = cli.json("compare", *toy_compare, *PAIR)
    (pair,) = toy["forecast"]["pairs"]
    assert (toy["winner"], toy["forecast"]["winner"]) == ("gpt2", None)
    assert pair["low"] == 0 < pair["mean"] < pair["high"]
    assert "Train with" not in Path(toy["report"]).read_text() + cli("compare", *toy_compare, *PAIR).out
    assert "Runs too small" in [advice["subject"] for advice in toy["advice"]]

    monkeypatch.setattr(forecast, "MIN_BODY_PARAMETERS", 1)
    monkeypatch.setattr(forecast, "MIN_TRAINED_TOKENS", 1)
    agreeing = cli.json("compare", *toy_compare, *PAIR, "target.gpu_hour_price=2")
    (pair,) = agreeing["forecast"]["pairs"]
    assert agreeing["forecast"]["winner"] == "gpt2"
    assert "Train with gpt2. For 1B parameters and 20B tokens" in Path(agreeing["report"]).read_text()
    gpu_hours = 6 * (1e9 + 600 * 1_728) * 2e10 / 400e12 / 3_600
    assert pair["money_saved"] == pytest.approx(2 * gpu_hours * pair["compute_saved"])
    assert (agreeing["pairs"], agreeing["trained"]) == (toy["pairs"], 0)

    set_calibration(monkeypatch, -0.1)
    conflicting = cli.json("compare", *toy_compare, *PAIR)["forecast"]
    assert (conflicting["winner"], conflicting["contradicted"]) == (None, [["bytes", "gpt2"]])


def test_forecast_interval_includes_the_measured_effect_of_sampling(cli, toy_compare, monkeypatch):
    set_calibration(monkeypatch, 0.1)
    result = cli.json("compare", *toy_compare, "tokenizers=[gpt2,bpe_dropout]", "replicates=1")
    (measured,), (forecast_pair,) = result["pairs"], result["forecast"]["pairs"]
    assert forecast_pair["mean"] == 0 != measured["mean"]
    assert forecast_pair["low"] <= measured["low"] < measured["high"] <= forecast_pair["high"]


def test_vocabulary_sizes_get_a_best_size_and_one_scaled_sample(cli, toy_run, monkeypatch):
    set_calibration(monkeypatch, 0.1)
    monkeypatch.setattr(planning, "DEFAULT_FIT_BYTES", 20_000)
    monkeypatch.setattr(planning, "FIT_BYTES_PER_TYPE", 100)
    overrides = [item for item in toy_run if not item.startswith("tokenizer.")] + ["replicates=1", *PAIR[1:]]
    result = cli.json("compare", *overrides, "tokenizers=gpt2", "vocab_sizes=[300,880,900]")
    sizes = result["forecast"]["vocab_sizes"]["gpt2"]
    assert (sizes["best"], sizes["as_good"]) == (900, [880, 900])
    assert sizes["embedding_fraction"] == pytest.approx(900 * 1_728 / (1e9 + 900 * 1_728))
    assert "A larger size than those tried may be better" in Path(result["report"]).read_text()
    assert {record.spec.tokenizer.fit_bytes for record in lmaudit.read_records(cli.store.root)} == {90_000}


def test_close_tokenizers_are_called_immaterial_only_if_the_interval_is_narrow():
    narrow = forecast.Forecast(
        target=Target(1e9, 2e10, 1_728),
        budget="updates",
        candidates={"fine": Candidate({"tokens": 0.25}, 1_000), "coarse": Candidate({"tokens": 0.2}, 1_000)},
        gaps={("fine", "coarse"): ForecastGap(-0.001, -0.004, 0.002)},
        counted_bytes=1,
        extrapolation={},
        has_sufficient_runs=True,
        contradicted=[],
        size_groups={},
    )
    assert "too close to matter" in format_recommendation(narrow)
    assert "coarse is the cheapest to serve, with 20.0% fewer" in format_recommendation(narrow)
    wide = replace(narrow, gaps={("fine", "coarse"): ForecastGap(-0.001, -0.02, 0.018)})
    assert format_recommendation(wide).startswith("Cannot tell")


def test_a_target_size_in_the_wrong_unit_is_refused(cli):
    assert "target.parameters=7" in cli.error("compare", "tokenizers=[gpt2,raw]", "target.parameters=7")


def test_printed_fit_command_fits_the_leader_on_all_training_text(cli, toy_run, paragraphs, tmp_path):
    path = tmp_path / "my text, 2024.jsonl"
    rows = ({"text": text, "kind": "ab"[index % 2]} for index, text in enumerate(paragraphs))
    path.write_text("\n".join(map(json.dumps, rows)))
    corpus = [
        "corpus=files",
        f"corpus.path='{path}'",
        "corpus.domain_by=kind",
        "corpus.weights={a:0.5,b:0.5}",
    ]
    overrides = [item for item in toy_run if not item.startswith(("corpus", "tokenizer."))]
    arms = ["tokenizers=gpt2", "vocab_sizes=[300,500]", "replicates=1", "budget=updates"]
    result = cli.json("compare", *corpus, *overrides, *arms)
    fit = cli.json(*shlex.split(result["fit_command"])[1:])
    partitions = cli.json("corpus", *corpus)["partitions"]
    assert (result["forecast"]["ranking"][0], fit["vocab_size"]) == ("gpt2@500", 500)
    assert fit["fit_bytes"] > 0.9 * (partitions["tok_fit"]["bytes"] + partitions["lm_train"]["bytes"])
