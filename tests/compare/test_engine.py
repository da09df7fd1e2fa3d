"""The five commands that compare tokenizers, on one set of runs of a weighted mixture."""

import json
import shutil
from pathlib import Path

import pytest

import lmaudit
from lmaudit.comparison.arms import group_into_arms
from lmaudit.report.figures import Chart

WEIGHTS = {"lowerdomain": 0.3, "upperdomain": 0.7}


@pytest.fixture(autouse=True)
def _skip_drawing(monkeypatch):
    monkeypatch.setattr(Chart, "save", lambda *_: None)
    monkeypatch.setattr(Chart, "to_data_uri", lambda _: "")


@pytest.fixture
def settings(toy_run, paragraphs, tmp_path):
    for index, domain in enumerate(WEIGHTS):
        rows = ({"text": text.upper() if index else text} for text in paragraphs[index::2])
        (tmp_path / "text" / domain).mkdir(parents=True)
        (tmp_path / "text" / domain / "part.jsonl").write_text("\n".join(map(json.dumps, rows)))
    corpus = ["corpus=files", f"corpus.path='{tmp_path / 'text'}'", "corpus.domain_by=directory"]
    weights = "corpus.weights={lowerdomain:0.3,upperdomain:0.7}"
    return [*toy_run[2:], *corpus, weights, "tokenizer.fit_bytes=20000"]


def get_interval(gap, sign=1):
    return sorted(sign * gap[key] for key in ("low", "mean", "high"))


def test_five_commands_give_the_same_gap_and_interval(cli, settings, tmp_path):
    compared = cli.json("compare", *settings, "tokenizers=[gpt2,raw]", "budget=updates", "checkpoint=best")
    (pair,) = compared["pairs"]
    expected = pytest.approx(get_interval(pair), abs=1e-12)
    assert pair["text_se"] > 0 < pair["replicate_se"]
    domains = compared["domains"]
    assert {name: domains[name]["weight"] for name in domains} == pytest.approx(WEIGHTS)
    assert pair["mean"] == pytest.approx(sum(WEIGHTS[d] * domains[d]["pairs"][0]["mean"] for d in WEIGHTS))

    (tmp_path / "conf/study").mkdir(parents=True)
    (tmp_path / "conf/study/pair.yaml").write_text(
        "resample: true\narms: {gpt2: {tokenizer: gpt2}, raw: {tokenizer: raw}}\n"
        "analyses: {pair: {kind: paired, first: gpt2, second: raw}}"
    )
    study_arguments = ["--config-dir", tmp_path / "conf", "study=pair", *settings]
    studied = cli.json("study", *study_arguments)
    effect = studied["analyses"]["pair"]
    expected_lm_bpb = pytest.approx(get_interval(effect), abs=1e-12)
    assert studied["trained"] == 0
    assert get_interval(effect["complete"]) == expected
    assert get_interval(effect) != expected

    reported = cli.json("report", "logger=none")
    assert {len(condition["seeds"]) for condition in reported["conditions"]} == {3}
    point = reported["analyses"]["gpt2 vs raw"]["points"][-1]
    assert (get_interval(point["complete"]), get_interval(point)) == (expected, expected_lm_bpb)
    for name in WEIGHTS:
        expected_domain = pytest.approx(get_interval(domains[name]["pairs"][0]))
        assert get_interval(effect["domains"][name]["complete"]) == expected_domain
        assert get_interval(point["domains"][name]["complete"]) == expected_domain

    # The leaderboard and a comparison's claim subtract the leader.
    sign = 1 if pair["mean"] > 0 else -1
    for name, path in compared["paths"].items():
        (tmp_path / "submissions" / name).mkdir(parents=True)
        shutil.copy(path, tmp_path / "submissions" / name / "tokenizer.json")
    board = lmaudit.rank(tmp_path / "submissions", output_dir=cli.store.root)
    (gap,) = board.lm_comparison["gaps"]
    assert (get_interval(gap["complete"], sign), get_interval(gap, sign)) == (expected, expected_lm_bpb)

    directory = Path(compared["report"]).parent
    tested = cli.json("final-test", *study_arguments, f"folders=['{directory}']", "go=true")
    study_claim, verdict_claim = tested["claims"]
    assert get_interval(study_claim["validation"]) == expected_lm_bpb
    assert get_interval(verdict_claim["validation"], sign) == expected
    on_test = study_claim["test_complete"]
    assert get_interval(verdict_claim["test_complete"], sign) == pytest.approx(get_interval(on_test))
    by_domain = study_claim["test_domains"]
    assert on_test["mean"] == pytest.approx(
        sum(WEIGHTS[d] * by_domain[d]["complete"]["mean"] for d in WEIGHTS)
    )
    directories = [Path(studied["report"]).parent, directory]
    result = lmaudit.final_test(directories, output_dir=cli.store.root)
    assert json.loads(json.dumps(result.summary(), default=str)) == tested


def test_one_tokenizer_under_several_fit_weights_logs_no_domain_name(cli, settings, monkeypatch):
    logged = []
    monkeypatch.setattr(lmaudit.runs, "log_tables", lambda name, tables, *_: logged.append(tables))
    variants = "fit_weights=[{lowerdomain:1},{upperdomain:1}]"
    compared = cli.json("compare", *settings, "tokenizers=[gpt2]", variants, "replicates=1", "budget=updates")
    assert (compared["winner"], compared["trained"]) == (None, 2)
    assert compared["fit_weights"] == {"gpt2#1": {"lowerdomain": 1}, "gpt2#2": {"upperdomain": 1}}
    assert [domain["ranking"][0] for domain in compared["domains"].values()] == ["gpt2#1", "gpt2#2"]
    assert "Who wins and who pays" in Path(compared["report"]).read_text()
    assert len(cli.json("report", "logger=none")["conditions"]) >= 2
    assert len(logged) == 2
    assert not [name for name in WEIGHTS if name in str(logged)]
    assert (
        len(group_into_arms([run for run in lmaudit.read_records(cli.store.root) if run.last_step == 8])) == 2
    )
