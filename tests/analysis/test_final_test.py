import hashlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import lmaudit
from lmaudit import runs
from lmaudit.analysis import final_test as final_test_module
from lmaudit.analysis.receipts import read_receipts
from lmaudit.analysis.study import Study
from lmaudit.cli.main import main
from lmaudit.corpus import Partition
from lmaudit.errors import UserError


@pytest.fixture(scope="module")
def finished(toy_study, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    assert main(["study", *toy_study, f"output_dir='{directory}'"]) == 0
    return directory


@pytest.fixture(autouse=True)
def _headline_is_done(finished, store):
    shutil.copytree(finished, store.root)


@pytest.fixture
def calls(monkeypatch):
    """Each opening of `test` and each scoring, in order."""
    seen, open_test, score_run = [], final_test_module.open_test, runs.score_run
    monkeypatch.setattr(
        final_test_module, "open_test", lambda corpus: seen.append("open") or open_test(corpus)
    )
    monkeypatch.setattr(runs, "score_run", lambda *args: seen.append("score") or score_run(*args))
    return seen


def test_without_go_the_claims_are_only_shown(cli, toy_study, calls):
    result = cli.json("final-test", *toy_study)
    data, pretokenization = result["claims"]
    assert (data["admitted"], pretokenization["admitted"], pretokenization["test"]) == (False, True, None)
    shown = cli("final-test", *toy_study).out
    assert pretokenization["models"]["0"][0][:12] in shown
    assert "go=true" in shown
    assert (calls, read_receipts(cli.store)) == ([], [])


def test_one_pass_scores_the_test_text_and_then_only_shows_its_receipt(cli, toy_study, calls, paragraphs):
    before = sorted(cli.store.root.glob("runs/**/*"))
    result = cli.json("final-test", *toy_study, "go=true")
    assert calls == ["open", *["score"] * 4]
    assert sorted(cli.store.root.glob("runs/**/*")) == before
    (receipt,) = read_receipts(cli.store)
    texts = paragraphs[580:600]
    assert set(receipt.document_hashes) == {hashlib.sha256(text.encode()).hexdigest() for text in texts}

    data, claim = result["claims"]
    assert (data["test"], data["confirmed"]) == (None, None)
    assert claim["confirmed"] == (not claim["failed"])
    assert ("interval" in claim["failed"]) == (
        min(claim["sign"] * claim["test"][end] for end in ("low", "high")) <= 0
    )

    shutil.rmtree(cli.store.root / "cache")
    for checkpoint in cli.store.root.glob("runs/*/steps-*/best.safetensors"):
        checkpoint.unlink()
    assert cli.json("final-test", *toy_study, "go=true", "study.name=renamed") == result
    assert cli.json("final-test", *toy_study) == result
    assert len(calls) == 5


def test_the_scores_are_those_of_the_best_checkpoints_on_test(cli, toy_study, paragraphs):
    (_, claim) = cli.json("final-test", *toy_study, "go=true")["claims"]
    text = Partition.from_texts(paragraphs[580:600])
    bpb = {
        (record.spec.tokenizer.name, record.spec.seed): runs.score_run(record, text, cli.store).lm_bpb
        for record in runs.read_records(cli.store)
        if record.spec.tokenizer.fit_bytes == 40_000
    }
    expected = [bpb["raw", seed] - bpb["gpt2", seed] for seed in (0, 1)]
    assert claim["test"]["differences"] == pytest.approx(expected, abs=1e-6)
    assert claim["test"]["differences"] != pytest.approx(claim["validation"]["differences"], abs=1e-4)


def test_other_claims_on_a_consumed_document_are_refused(
    cli, toy_study, toy_corpus, paragraphs, tmp_path, calls
):
    cli.json("final-test", *toy_study, "go=true")
    for other in ("study.seeds=[0]", "+study.analyses.data.claim=false"):
        assert "Refused: 20 of these" in cli.error("final-test", *toy_study, other, "go=true")

    def write_test_text(texts):
        corpus = shutil.copytree(toy_corpus, tmp_path / "edited", dirs_exist_ok=True)
        (corpus / "test.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return "final-test", *toy_study, f"corpus.path='{corpus}'", "study.name=other", "go=true"

    fresh = ["A sentence that no pass has seen.", "And one more of those."]
    overlapping = write_test_text([*fresh, paragraphs[599]])
    assert "An earlier pass" in cli(*overlapping[:-1]).out
    assert "Refused: 1 of these" in cli.error(*overlapping)
    assert calls.count("score") == 4
    assert cli.json(*write_test_text(fresh))["state"] == "finished"


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x7f")]
)
def test_checkpoints_are_checked_before_test_is_opened(cli, toy_study, calls, damage):
    record = next(item for item in runs.read_records(cli.store) if item.spec.tokenizer.name == "gpt2")
    damage(record.checkpoint)
    assert str(record.checkpoint) in cli.error("final-test", *toy_study, "go=true")
    assert (calls, read_receipts(cli.store)) == ([], [])
    cli.json("study", *toy_study, "protocol.also_steps=[8]")
    assert cli.json("final-test", *toy_study, "go=true")["state"] == "finished"


def test_a_budget_whose_checkpoint_was_not_kept_is_refused(cli, toy_study, calls):
    assert cli.json("study", *toy_study, "protocol.steps=4")["trained"] == 0
    assert "was not kept" in cli.error("final-test", *toy_study, "protocol.steps=4", "go=true")
    assert not calls


def test_an_interrupted_pass_holds_its_documents_and_is_finished_later(cli, toy_study, calls, monkeypatch):
    score_run = runs.score_run

    def interrupt_run(*args):
        if calls.count("score") == 3:
            raise KeyboardInterrupt
        return score_run(*args)

    with monkeypatch.context() as patch:
        patch.setattr(runs, "score_run", interrupt_run)
        assert cli("final-test", *toy_study, "go=true").status == 130
    pending = cli.json("final-test", *toy_study)
    assert (pending["state"], pending["claims"][1]["test"]) == ("interrupted", None)
    assert "Refused" in cli.error("final-test", *toy_study, "study.seeds=[0]", "go=true")
    assert cli.json("final-test", *toy_study, "go=true")["state"] == "finished"
    assert calls.count("score") == 4


def test_only_one_of_two_concurrent_passes_succeeds(store, calls):
    study = Study.load(next(store.root.glob("studies/*")))
    fewer = study.model_copy(update={"analyses": {"only": study.analyses["pretokenization"]}})
    competitors, start = (
        [final_test_module.freeze([item], store) for item in (study, fewer)],
        threading.Barrier(2),
    )

    def attempt_pass(frozen):
        start.wait()
        return final_test_module.final_test(frozen, store)

    with ThreadPoolExecutor(2) as pool:
        errors = [
            future.exception() for future in [pool.submit(attempt_pass, frozen) for frozen in competitors]
        ]
    assert sorted(type(error).__name__ for error in errors) == ["NoneType", UserError.__name__]
    assert (len(read_receipts(store)), calls.count("score")) == (1, 4)


def test_changed_bits_in_a_receipt_and_a_damaged_fit_are_named(cli, toy_study):
    path = Path(cli.json("final-test", *toy_study, "go=true")["receipt"])
    fields = json.loads(path.read_bytes())
    next(iter(fields["document_bits"].values()))["lm_bpb"][0] += 1
    path.write_text(json.dumps(fields))
    assert f"{path} is damaged" in cli.error("final-test", *toy_study, "go=true")
    path.unlink()
    about_path = cli.store.root / "tokenizers" / "other" / "about.json"
    about_path.parent.mkdir()
    about_path.write_text("{")
    assert f"{about_path} is damaged" in cli.error("final-test", *toy_study, "go=true", "second_pass=true")


def test_a_damaged_receipt_is_not_ignored(cli, toy_study, calls):
    path = Path(cli.json("final-test", *toy_study, "go=true")["receipt"])
    path.write_text(path.read_text()[:200])
    assert "damaged" in cli.error("final-test", *toy_study, "study.seeds=[0]", "go=true")
    assert calls.count("open") == 1


def test_studies_are_frozen_by_name_or_by_directory(cli, toy_study):
    cli.json("study", "study=disagreement", *toy_study)
    resampled = Path(cli.json("study", *toy_study, "study.resample=true")["report"]).parent
    result = cli.json(
        "final-test", "study=[headline,disagreement]", *toy_study, f"folders=['{resampled}']", "go=true"
    )
    assert [(claim["name"], claim["test"] is not None) for claim in result["claims"]] == [
        ("headline data", False),
        ("headline pretokenization", True),
        ("disagreement gpt2", True),
        ("disagreement attach", True),
        ("headline (2) data", True),
        ("headline (2) pretokenization", True),
    ]


def test_saved_study_rejects_overrides(cli, calls):
    directory = f"folders='{next(cli.store.root.glob('studies/*'))}'"
    assert cli.json("final-test", directory, "logger=none")["state"] == "frozen"
    for override in ("study.seeds=[0]", "protocol.steps=4"):
        assert "would have no effect" in cli.error("final-test", directory, override, "go=true")
    assert not calls


def test_a_sigma_measured_by_another_study_is_used(cli, toy_study):
    variance = cli.json("study", "study=sample_variance", *toy_study, "study.grid.tokenizer.sample=[0,1]")
    sigma = variance["analyses"]["variance"]["sigma_between"]
    data = cli.json("study", *toy_study)["analyses"]["data"]
    assert data["sigma_between"] == sigma
    claim = cli.json("final-test", *toy_study)["claims"][0]
    assert claim["admitted"] == (abs(data["mean"]) >= 2 * sigma)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["study.seeds=[0,1,2]"], "trains nothing"),
        (["+study.analyses.pretokenization.claim=false"], "No claim is admitted"),
        (["study=mdl"], "no claim to freeze"),
        (["-m", "study=headline,disagreement"], "together"),
        (["study=headline", "folders=[nowhere]"], "holds no study.json"),
    ],
)
def test_invalid_request_does_not_open_test(cli, toy_study, calls, overrides, message):
    assert message in cli.error("final-test", *toy_study, *overrides, "go=true")
    assert (calls, read_receipts(cli.store), len(runs.read_records(cli.store))) == ([], [], 6)


def test_tokenizer_that_was_fitted_on_test_text_is_refused(cli, toy_study, toy_corpus, tmp_path):
    leaked = shutil.copytree(toy_corpus, tmp_path / "leaked")
    (leaked / "tok_fit.jsonl").rename(leaked / "swap")
    (leaked / "test.jsonl").rename(leaked / "tok_fit.jsonl")
    (leaked / "swap").rename(leaked / "test.jsonl")
    spec = lmaudit.CorpusSpec.preset("presplit", path=leaked)
    path = lmaudit.fit_tokenizer("gpt2", spec, output_dir=tmp_path / "elsewhere").path
    arguments = [*toy_study, f"study.arms.gpt2.tokenizer='{path}'"]
    cli.json("study", *arguments)
    assert "was fitted on the text of test" in cli.error("final-test", *arguments, "go=true")
    assert not read_receipts(cli.store)
