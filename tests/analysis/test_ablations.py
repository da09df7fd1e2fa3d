"""Untied embeddings, schedules, equal parameters, tuning, declared differences, and the hand-over."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import lmaudit
from lmaudit.runs import score_run
from lmaudit.specs import LoggerSpec, OptimizerSpec, RunSpec, StudySpec

MANUAL = (Path(__file__).parents[2] / "docs" / "custom.md").read_text("utf-8")


def write_study(directory, text):
    (directory / "conf" / "study").mkdir(parents=True, exist_ok=True)
    (directory / "conf" / "study" / "mine.yaml").write_text(text)
    return "study", "--config-dir", directory / "conf", "study=mine"


def test_default_specs_omit_new_fields():
    new_fields = "tie_embeddings|total_parameters|schedule|decay_fraction|final_lr|dropout|sampling_alpha"
    assert not re.search(new_fields, RunSpec().model_dump_json())


def test_schedule_factors():
    cosine = OptimizerSpec(schedule="cosine", warmup_steps=2, final_lr_fraction=0.2)
    expected = [0.5, 1, 1, 0.2 + 0.8 * 0.75, 0.2 + 0.8 * 0.25]
    assert [cosine.compute_lr_factor(step, 5) for step in range(1, 6)] == pytest.approx(expected)
    wsd = OptimizerSpec(schedule="wsd", warmup_steps=0, decay_fraction=0.5)
    assert [wsd.compute_lr_factor(step, 8) for step in range(1, 9)] == [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_decaying_budgets_are_separate_runs(cli, toy_run):
    train = ["train", *toy_run, "optimizer=cosine", "optimizer.warmup_steps=1"]
    short, long = cli.json(*train, "protocol.steps=4"), cli.json(*train)
    assert long["resumed_from_step"] == 0
    assert short["curve"][0]["lm_bpb"] != long["curve"][0]["lm_bpb"]
    assert "another run" in cli.error(*train, "protocol.also_steps=[4]")


def test_total_parameters_are_equal_and_paired(cli, toy_run):
    settings = ["model.total_parameters=20000", "model.tie_embeddings=false"]
    runs = [cli.json("train", *toy_run, *settings, f"tokenizer.vocab_size={size}") for size in (300, 500)]
    for run in runs:
        weights = load_file(Path(run["run_dir"]) / "best.safetensors")
        assert (
            sum(weight.size for weight in weights.values())
            == run["parameters"]
            == pytest.approx(20000, abs=24)
        )
        assert (weights["embedding"] != weights["unembedding"]).any()
        # Without checksums, the key and the sizes are recomputed from the record.
        (Path(run["run_dir"]) / "checksums.json").unlink()
        assert lmaudit.read_record(run["run_dir"]).key == run["key"]
    assert runs[0]["setting"] == runs[1]["setting"]
    assert "too few" in cli.error("train", *toy_run, "model.total_parameters=1000")


def test_manual_study_is_tuned_and_states_its_differences(cli, toy_run, tmp_path):
    text = re.search(r"```yaml\n(.*?)```", MANUAL, re.S)[1].replace('"custom:methods.CaseFolding"', "raw")
    text = text.replace("0.0075, 0.015, 0.03", "0.001, 0.03")
    undeclared = write_study(tmp_path, text.replace("differences: [model.tie_embeddings]", ""))
    assert "differ in model.tie_embeddings" in cli.error(*undeclared, *toy_run)
    result = cli.json(*write_study(tmp_path, text), *toy_run, "study.seeds=[0]")
    assert (result["trained"], set(result["analyses"])) == (9, {"tying", "folding"})
    assert "the arms differ in model.tie_embeddings" in Path(result["report"]).read_text()
    assert {
        row["model.tie_embeddings"]
        for row in csv.DictReader(Path(result["runs_csv"]).read_text().splitlines())
    } == {"True", "False"}

    trials = [
        run
        for run in lmaudit.read_records(cli.store.root)
        if run.spec.seed and run.spec.tokenizer.name == "raw"
    ]
    tok_val = lmaudit.load_corpus(trials[0].spec.corpus, output_dir=cli.store.root).partition("tok_val")
    best = min(trials, key=lambda run: score_run(run, tok_val, cli.store).lm_bpb_complete)
    assert result["tuned"]["folded"] == {"optimizer.lr": best.spec.optimizer.lr}
    frame = lmaudit.to_dataframe(cli.store.root)
    table = frame.pivot(
        index=["tokenizer.name", "model.tie_embeddings"], columns=["seed", "optimizer.lr"], values="lm_bpb"
    )
    assert table.count().sum() == 9


def test_copied_study_reruns_without_its_source_files(cli, toy_run, toy_corpus, tmp_path):
    source = shutil.copy(
        cli.json("fit", *toy_run[:2], "tokenizer=attach", "tokenizer.vocab_size=300")["path"],
        tmp_path / "mine.json",
    )
    command = write_study(
        tmp_path, f"seeds: [0]\narms: {{a: {{tokenizer: gpt2}}, b: {{tokenizer: {source}}}}}"
    )
    original = Path(cli.json(*command, *toy_run)["report"]).parent
    copy = shutil.copytree(original, tmp_path / "elsewhere" / "copy")
    Path(source).unlink()
    assert not [
        path
        for path in copy.rglob("*")
        if path.is_file() and str(tmp_path.parent).encode() in path.read_bytes()
    ]
    results = json.loads((copy / "results.json").read_bytes())
    results["conditions"][0]["0"]["lm_bpb"] += 0.01
    (copy / "results.json").write_text(json.dumps(results))

    text = shutil.copytree(toy_corpus, tmp_path / "their_text")
    rerun = ["study", f"rerun={copy}", f"output_dir={tmp_path / 'theirs'}", "logger=none"]
    assert "Set corpus.path" in cli.error(*rerun)
    result = cli.json(*rerun, f"corpus.path={text}")
    assert ([row["status"] for row in result["rerun"]], result["agrees"]) == (["differs", "identical"], False)
    (text / "lm_val.jsonl").write_text('{"text": "other text"}\n')
    assert "not the study's text" in cli.error(*rerun, f"corpus.path={text}")


def test_other_precision_is_explained(cli, toy_run, monkeypatch):
    cli.json("train", *toy_run)
    monkeypatch.setattr("lmaudit.runs.plan._find_precision", lambda *_, **__: "64-true")
    assert "add trainer.precision=32-true" in cli("train", *toy_run, "trainer.precision=auto").err


def test_logger_group_and_tags_reach_wandb(store, monkeypatch):
    options = {}
    monkeypatch.setattr("lmaudit.runs.tracking.Tracker._open_run", lambda _, **values: options.update(values))
    lmaudit.runs.log_tables("study", {}, LoggerSpec(group="paper", tags=["a", 2]).replace(project="p"), store)
    assert (options["group"], options["tags"]) == ("paper", ("a", "2"))


def test_study_is_limited_to_10000_runs():
    settings = {"arms": {"a": {}}, "grid": {"tokenizer.sample": list(range(5_000))}}
    assert StudySpec.parse(settings | {"seeds": [0, 1]})
    with pytest.raises(lmaudit.UserError, match="15,000 runs, and the limit is 10,000"):
        StudySpec.parse(settings | {"seeds": [0, 1, 2]})
