import csv
import html
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from latex import needs_latex, typeset

from lmaudit import runs
from lmaudit.analysis.execution import plan_study, run_study
from lmaudit.analysis.study import expand_study
from lmaudit.cli import study as study_command
from lmaudit.errors import UserError
from lmaudit.report.figures import Chart
from lmaudit.runs import batch
from lmaudit.specs import StudySpec
from lmaudit.tokenization import open_corpus

ANALYSES = {
    "baselines": ["unigram", "pretrained", "shrinkage"],
    "budget": ["data", "pretokenization"],
    "chinese": ["data", "pretokenization", "count_one", "unigram"],
    "disagreement": ["metrics", "gpt2", "attach"],
    "excess_risk": ["excess"],
    "headline": ["data", "pretokenization"],
    "mdl": ["mdl"],
    "mdl_pick": ["mdl_pick"],
    "sample_variance": ["variance"],
    "scale_check": ["pretokenization", "unigram"],
    "vocab_sweep": ["sweep"],
}


def read_run_rows(result):
    with Path(result["runs_csv"]).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def write_study_config(tmp_path):
    def write(text):
        (tmp_path / "conf" / "study").mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf" / "study" / "mine.yaml").write_text(text)
        return ["--config-dir", tmp_path / "conf", "study=mine"]

    return write


@pytest.mark.parametrize("name", StudySpec.presets())
def test_every_shipped_study_runs(name, cli, toy_study, toy_text):
    sizes = {
        "vocab_sweep": ["study.grid.tokenizer.vocab_size=[260,300,400]"],
        # Enough types for count-one stopping to cut the list.
        "chinese": ["tokenizer.vocab_size=500", "study.small_bytes=1500"],
    }
    more = sizes.get(name, ["tokenizer.vocab_size=400"])
    if name == "baselines":
        substitute = cli.json("fit", *toy_text, "tokenizer=attach", "tokenizer.vocab_size=280")["path"]
        more += [f"study.arms.pretrained.tokenizer='{substitute}'"]
    if name not in ("headline", "sample_variance", "excess_risk"):
        more += ["study.seeds=[0]"]
    toy = [item for item in toy_study if not item.startswith("tokenizer.vocab_size")]
    result = cli.json("study", f"study={name}", *toy, *more)
    assert list(result["analyses"]) == ANALYSES[name]
    assert (result["trained"] == 0) == (name == "mdl") == (read_run_rows(result) == [])
    directory = Path(result["report"]).parent
    figures = {path.stem for path in directory.glob("figures/*.pdf")}
    assert figures == {path.stem for path in directory.glob("figures/*.png")}
    assert len(figures) == Path(result["report"]).read_text().count("<img") > 0


@needs_latex
def test_every_table_of_every_kind_of_analysis_compiles(
    cli, toy_study, write_study_config, tmp_path, monkeypatch
):
    monkeypatch.setattr(Chart, "_render", lambda *_: b"")
    odd, plain = r'[raw] 50% a_b & "é" $x^2$ \{', "gpt2"
    kinds = ("sweep", "excess_risk", "variance", "disagreement", "mdl")
    design = {
        "arms": {odd: {"tokenizer": "raw"}, plain: {"tokenizer": "gpt2"}},
        "grid": {"tokenizer": {"vocab_size": [300, 320], "fit_bytes": [4000, 8000], "sample": [0, 1]}},
        "analyses": {f"{kind} #1": {"kind": kind} for kind in kinds},
    }
    design["analyses"]["a & b"] = {"kind": "paired", "first": odd, "second": plain}
    toy = [item for item in toy_study if not item.startswith("tokenizer.vocab_size")]
    result = cli.json("study", *write_study_config(json.dumps(design)), *toy, "protocol.steps=1")
    tables = sorted(Path(result["report"]).parent.glob("tables/*.tex"))
    assert len(tables) == 11
    text = typeset([path.read_text("utf-8") for path in tables], tmp_path)
    assert f"{abs(result['analyses']['a & b']['points'][0]['mean']):.4f}" in text


def test_headline_shares_its_runs_and_trains_nothing_twice(cli, toy_study, toy_run):
    single = cli.json("train", *toy_run, "tokenizer=raw", "tokenizer.fit_bytes=4000", "seed=1")
    plan = cli.json("study", *toy_study, "dry_run=true")
    assert (plan["cached"], plan["to_train"], len(runs.read_records(cli.store))) == (1, 5, 1)
    assert plan["seconds"] > 0

    first = cli.json("study", *toy_study)
    assert first["trained"] == 5
    bpb = {(row["arm"], int(row["seed"])): float(row["lm_bpb"]) for row in read_run_rows(first)}
    assert bpb["raw_small", 1] == single["lm_bpb"]
    for name, (a, b) in {"data": ("raw_small", "raw"), "pretokenization": ("raw", "gpt2")}.items():
        assert first["analyses"][name]["differences"] == [bpb[a, seed] - bpb[b, seed] for seed in (0, 1)]

    shorter = cli.json("study", *toy_study, "protocol.steps=4")
    assert shorter["trained"] == 0
    assert shorter["report"] != first["report"]
    longer = cli.json("study", *toy_study, "protocol.steps=12")
    assert {
        runs.read_record(cli.store.root / row["run_dir"]).resumed_from_step for row in read_run_rows(longer)
    } == {8}

    ad_hoc = cli.json("report", "logger=none")
    assert len(read_run_rows(ad_hoc)) == 18
    points = ad_hoc["analyses"]["raw fit 4 KB vs raw fit 40 KB"]["points"]
    assert [point["at"] for point in points] == ["steps 4", "steps 8", "steps 12"]
    assert points[1]["differences"] == first["analyses"]["data"]["differences"]


def test_the_command_on_the_page_gives_the_same_result_without_torch(cli, toy_study, write_study_config):
    mine = write_study_config(
        "arms: {a: {tokenizer: raw}, b: }\nanalyses: {x: {kind: paired, first: a, second: b}}"
    )
    result = cli.json("study", *mine, *toy_study)
    command = html.unescape(re.search('id="command">(.*)</pre>', Path(result["report"]).read_text())[1])
    script = "import sys; from lmaudit.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    arguments = [sys.executable, "-c", script, *shlex.split(command)[1:], "json=true"]
    # The page holds no absolute path, so the reader supplies the local ones.
    arguments += [f"output_dir='{cli.store.root}'", *(item for item in toy_study if "corpus.path" in item)]
    arguments += mine[:2]
    again = json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)
    assert (result["study"], result["trained"]) == ("mine", 4)
    assert again == result | {"trained": 0}


def test_budgets_share_one_training_and_keep_their_checkpoints(cli, toy_study, write_study_config, tmp_path):
    mine = write_study_config("arms: {a: {tokenizer: digits}}\ngrid: {protocol.steps: [10, 3, 8]}")
    (tmp_path / "conf" / "tokenizer").mkdir()
    (tmp_path / "conf" / "tokenizer" / "digits.yaml").write_text("name: digits\npattern: '\\d|\\D+'")
    toy = [item for item in toy_study if not item.startswith("protocol.steps")]
    plan = cli.json("study", *mine, *toy, "study.seeds=[0]", "dry_run=true")
    assert [(run["status"], run["steps_left"]) for run in plan["runs"]] == [
        ("train", 10),
        *[("shared", 0)] * 2,
    ]
    result = cli.json("study", *mine, *toy, "study.seeds=[0]")
    records = [runs.read_record(cli.store.root / row["run_dir"]) for row in read_run_rows(result)]
    assert (result["trained"], [record.resumed_from_step for record in records]) == (1, [8, 0, 3])
    for record in records:
        runs.verify_checkpoint(record)
        assert (record.spec.tokenizer.pattern, record.vocab_size) == (r"\d|\D+", 300)


def test_a_study_reads_its_corpus_once_and_keeps_no_files_open(toy_run, store, monkeypatch):
    opened = []
    monkeypatch.setattr(
        runs.plan, "open_corpus", lambda spec, store: opened.append(spec) or open_corpus(spec, store)
    )
    overrides = {key: yaml.safe_load(value) for key, value in (item.split("=") for item in toy_run[:-1])}
    study = expand_study(StudySpec.preset("disagreement", seeds=range(30)), overrides)
    before = len(list(Path("/dev/fd").iterdir()))
    planned = plan_study(study, store)
    assert (len(planned.runs), len(opened)) == (90, 1)
    assert len(list(Path("/dev/fd").iterdir())) < before + 30


def test_a_users_overlay_reaches_the_arms(cli, toy_study, tmp_path):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra" / "mine.yaml").write_text("# @package _global_\nprotocol: {steps: 6}")
    toy = [item for item in toy_study if not item.startswith("protocol.steps")]
    plan = cli.json("study", "--config-dir", tmp_path, "+extra=mine", *toy, "dry_run=true")
    assert {run["steps_left"] for run in plan["runs"]} == {6}


def test_a_failed_run_is_named_and_the_rest_is_kept(cli, toy_study, monkeypatch):
    def fail_run(spec, *args, **labels):
        if (labels["study"].condition, spec.seed) == ("raw_small", 0):
            raise UserError("The loss became NaN.")
        return runs.run(spec, *args, **labels)

    with monkeypatch.context() as patch:
        patch.setattr(batch, "run", fail_run)
        outcome = cli("study", *toy_study, "json=true")
    result = json.loads(outcome.out)
    assert outcome.status == 1
    assert "raw_small, seed 0: The loss became NaN." in outcome.err
    assert (list(result["analyses"]), len(read_run_rows(result))) == (["pretokenization"], 5)
    assert "The loss became NaN" in Path(result["report"]).read_text()
    assert cli.json("study", *toy_study)["trained"] == 1


def test_interrupted_study_resumes(cli, toy_study, monkeypatch):
    def interrupt_run(spec, *args, **labels):
        if spec.seed == 1:
            raise KeyboardInterrupt
        return runs.run(spec, *args, **labels)

    with monkeypatch.context() as patch:
        patch.setattr(batch, "run", interrupt_run)
        assert cli("study", *toy_study).status == 130
    assert cli.json("study", *toy_study)["trained"] == 3


def test_failed_arm_fails_only_its_analyses(cli, toy_study):
    outcome = cli(
        "study", *toy_study, "study.arms.gpt2.tokenizer=./gone.json", "study.seeds=[0]", "json=true"
    )
    assert outcome.status == 1
    assert outcome.err.index("gone.json") < outcome.err.index("Training")
    assert list(json.loads(outcome.out)["analyses"]) == ["data"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["study=excess_risk", "study.large_bytes=5e7"], "tok_fit"),
        (["tokenizer.vocab_size=256"], "one and the same tokenizer"),
        (["study=sample_variance", "study.seeds=[0]"], "two or more"),
        (["+study.arms.raw.corpus.bytes.lm_val=2000"], "differ in their text"),
        (["study=[headline,budget]"], "-m study="),
        (["study=nothing"], "Choose from: baselines"),
        (["tokenizer.fit_bytes=9000"], "study.small_bytes"),
    ],
)
def test_study_without_a_feasible_analysis_fails_before_training(cli, toy_study, overrides, message):
    assert message in cli.error("study", *toy_study, *overrides)
    assert not (cli.store.root / "runs").exists()


def test_the_studies_of_the_manual_are_valid(cli, write_study_config, monkeypatch):
    def stop(study, *_, **__):
        studies.append(study)
        raise UserError("composed")

    page, studies = (Path(__file__).parents[2] / "docs" / "studies.md").read_text("utf-8"), []
    monkeypatch.setattr(study_command, "execute_study", stop)
    reduced = re.search(r"### At a reduced size\n+```sh\n(.*?)```", page, re.S)[1].replace("\\\n", "")
    commands = [words[2:] for line in reduced.splitlines() if (words := shlex.split(line, comments=True))]
    for arguments in [*commands, write_study_config(re.search(r"```yaml\n(.*?)```", page, re.S)[1])]:
        assert "composed" in cli.error("study", *arguments)
    assert [len(study.conditions) for study in studies] == [6, 6, 6, 3, 4]
    # Otherwise the runs of headline would not be the ones that go on.
    headline = expand_study(StudySpec.preset("headline")).conditions
    assert [item.runs for item in studies[0].conditions[:3]] == [item.runs for item in headline]
    assert {item.runs[0].protocol.patience for item in studies[0].conditions[3:]} == {5}


def test_a_report_needs_runs(cli):
    assert "holds no finished run" in cli.error("report")


def test_python_runs_a_study_without_hydra_and_the_command_finds_its_runs(cli, toy_study, toy_run):
    overrides = {key: yaml.safe_load(value) for key, value in (item.split("=") for item in toy_run[:-1])}
    design = StudySpec.preset("headline", seeds=[0, 1], small_bytes=4000, large_bytes=40000)
    findings = run_study(expand_study(design, overrides), cli.store)
    result = cli.json("study", *toy_study)
    assert (findings.trained, result["trained"]) == (6, 0)
    assert findings.analyses["data"][0].effect.mean == result["analyses"]["data"]["mean"]


def test_tables_go_to_wandb(cli, toy_study):
    cli.json("study", *toy_study, "study.seeds=[0]")
    result = cli.json("study", *toy_study, "study.seeds=[0]", "logger=wandb")
    (logged,) = cli.store.root.glob("**/offline-run-*/**/effects*.table.json")
    table = json.loads(logged.read_text())
    assert table["data"][0][table["columns"].index("mean")] == result["analyses"]["data"]["mean"]
