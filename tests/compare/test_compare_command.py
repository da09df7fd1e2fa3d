import csv
import json
import random
import shlex
from collections import Counter
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from browser import open_page, read_column, verify_copied_report
from latex import typeset_files

from lmaudit.comparison.advice import list_advice
from lmaudit.comparison.intervals import RequiredSampleSize
from lmaudit.comparison.pipeline import plan_comparison, read_answer, train_comparison
from lmaudit.comparison.planning import ComparisonConfig
from lmaudit.comparison.results import ModelSizeResult
from lmaudit.comparison.validation_set import build_validation_set
from lmaudit.report.figures import Chart
from lmaudit.runs import read_records
from lmaudit.specs import CorpusSpec, ModelSpec, ProtocolSpec, RunSpec, TokenizerSpec
from lmaudit.specs.compare import CompareSpec
from lmaudit.store import Store
from lmaudit.tokenization import open_corpus

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def no_figure_files(monkeypatch):
    """Drawing costs more than the toy runs do."""
    monkeypatch.setattr(Chart, "save", lambda *_: None)
    monkeypatch.setattr(Chart, "to_data_uri", lambda _: "")


@pytest.fixture
def fitted(cli, toy_text):
    return Path(cli.json("fit", *toy_text, "tokenizer.vocab_size=300")["path"])


@pytest.fixture(scope="module")
def records(paragraphs, tmp_path_factory):
    """Two directories of records, whose `topic` says how long the text is."""
    directory = tmp_path_factory.mktemp("records")
    for name, texts in (("early", paragraphs[:200]), ("late", paragraphs[200:400])):
        rows = ({"text": text, "topic": get_topic(text), "author": len(text) % 50} for text in texts)
        (directory / name).mkdir()
        (directory / name / "part.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return directory


def get_topic(text):
    return MARKUP if len(text) > 520 else "short"


def build_toy_spec(records, **protocol):
    return RunSpec(
        corpus=CorpusSpec(path=records),
        tokenizer=TokenizerSpec(vocab_size=400, fit_bytes=10_000),
        model=ModelSpec(width=16, layers=1, mlp_width=32, heads=2, context=32, batch_size=4),
        protocol=ProtocolSpec(steps=8, eval_every=4, **protocol),
    )


def plan_bytes_and_gpt2(base, store, **settings):
    sizes = base.tokenizer.model_dump(include={"vocab_size", "fit_bytes"})
    tokenizers = [TokenizerSpec.preset("bytes"), TokenizerSpec.preset("gpt2", **sizes)]
    return plan_comparison(ComparisonConfig.create(CompareSpec(**settings), base, tokenizers), store)


def write_edited(source, path, edit):
    description = json.loads(source.read_text())
    edit(description)
    path.write_text(json.dumps(description))
    return str(path)


def format_tokenizers(*entries):
    return f"tokenizers={json.dumps(list(map(str, entries)))}"


def test_command_writes_the_verdict_the_page_and_a_continuation_command(
    cli, toy_run, records, request, tmp_path
):
    line = [*toy_run[2:], "corpus=files", f"corpus.path='{records}'", "tokenizers=[bytes,gpt2]", "by=topic"]
    line += ["tokenizer.vocab_size=1000"]
    output = cli.json("compare", *line)
    assert (output["trained"], output["budget"]) == (6, "bytes")
    (pair,) = output["pairs"]
    assert (pair["first"], pair["second"]) == ("bytes", "gpt2")
    assert pair["corrected_low"] < pair["low"] < pair["mean"] < pair["high"] < pair["corrected_high"]
    assert output["winner"] == "gpt2"

    # Equal bytes, worked out again from the stored records.
    runs = [run for run in read_records(cli.store) if run.last_step == 8]
    bytes_per_token = np.mean([run.train_bytes / run.train_tokens for run in runs if run.fit_bytes])
    assert output["budgets"]["bytes"]["amount"] == pytest.approx(8 * 4 * 32)
    updates = output["budgets"]["bytes"]["updates"]
    assert updates == pytest.approx({"bytes": 8, "gpt2": 8 / bytes_per_token}, rel=0.04)
    assert 7.9 < output["budgets"]["flops"]["updates"]["gpt2"] < 8
    parts = output["parts"].values()
    total = sum(part["bytes"] * part["lm_bpb_complete"]["gpt2"] for part in parts)
    assert total / runs[0].val_bytes == pytest.approx(output["lm_bpb_complete"]["gpt2"])

    with open_page(Path(output["report"])) as page:
        assert page.locator("#verdict").text_content() == output["forecast"]["verdict"]
        assert page.locator("#measured").text_content() == output["verdict"]
        linked = verify_copied_report(page, Path(output["report"]), tmp_path / "copy", records.name)
        largest = max(output["parts"], key=lambda label: output["parts"][label]["gap_fraction"])
        assert page.inner_text("#largest-part").startswith(f"{largest} accounts for")
        assert sorted(read_column(page, "parts", "topic")) == [MARKUP, "short"]
        notes = page.locator("#notes").text_content()
        beside = page.locator("#ranking").text_content()
        commands = page.locator("#notes pre").all_text_contents()
    with open_page(Path(output["report"]).with_name("passages.html")) as page:
        assert page.locator(".passage").count() == len(output["passages"]) > 0
        favoured = dict.fromkeys(next(iter(passage["bpb"])) for passage in output["passages"])
        assert page.locator("h2").all_inner_texts() == [f"Passages that favour {name}" for name in favoured]
    typeset_files(linked, tmp_path)
    winner_copy = tmp_path / "copy" / "tokenizers" / "gpt2.json"
    assert winner_copy in linked
    assert winner_copy.read_bytes() == Path(output["winner_path"]).read_bytes()
    for name, column in (("runs.csv", "budget_lm_bpb_complete"), ("tables/scores.csv", "lm_bpb_complete")):
        rows = csv.DictReader((tmp_path / "copy" / name).read_text().splitlines())
        scores = [float(row[column]) for row in rows if row["tokenizer"] == "gpt2"]
        assert np.mean(scores) == pytest.approx(output["lm_bpb_complete"]["gpt2"])
    for part in parts:
        gap = part["lm_bpb_complete"]["bytes"] - part["lm_bpb_complete"]["gpt2"]
        assert part["gap_fraction"] == pytest.approx(gap * part["bytes"] / runs[0].val_bytes / pair["mean"])
    for caveat in ("One model size", "Too little text favours small", "cover none of", "still improving"):
        assert caveat in notes
    assert "model tiny (modified)" in beside
    assert "± covers seeds and validation documents" in beside

    request.getfixturevalue("no_figure_files")
    at_updates = cli.json("compare", *line, "budget=updates")
    sign = {"bytes": 1, "gpt2": -1}
    expected = sum(sign[run.spec.tokenizer.name] * run.lm_bpb_complete for run in runs) / 3
    assert (at_updates["trained"], at_updates["pairs"][0]["mean"]) == (0, pytest.approx(expected))
    assert f"Candidate, gpt2: {output['winner_path']}" in cli("compare", *line).out.splitlines()

    (longer,) = (shlex.split(item) for item in commands if "protocol.steps=16" in item)
    cli.json(
        *(argument for argument in longer[1:] if not argument.startswith(("output_dir=", "corpus.path="))),
        f"corpus.path='{records}'",
    )
    assert {run.resumed_from_step for run in read_records(cli.store) if run.last_step == 16} == {8}


@pytest.mark.usefixtures("no_figure_files")
def test_permuted_ids_give_no_winner_and_a_lossy_entry_is_excluded(cli, toy_run, fitted, tmp_path):
    def shuffle_ids(description):
        vocab = description["model"]["vocab"]
        vocab.update(zip(vocab, random.Random(0).sample(range(len(vocab)), len(vocab)), strict=True))

    duplicate = write_edited(fitted, tmp_path / "twin.json", shuffle_ids)
    normalizer = {"type": "Replace", "pattern": {"String": "?"}, "content": "."}
    lossy = write_edited(fitted, tmp_path / "lossy.json", lambda item: item.update(normalizer=normalizer))
    line = [*toy_run, format_tokenizers(fitted, duplicate, lossy)]
    output = cli.json("compare", *line)
    assert output["winner"] is None
    assert output["verdict"].startswith("Cannot tell these apart")
    assert [(pair["first"], pair["second"]) for pair in output["pairs"]] == [(str(fitted), duplicate)]
    (excluded,) = output["excluded"]
    assert excluded["name"] == lossy
    option = [*shlex.split(excluded["option"]), "dry_run=true"]
    admitted = cli.json("compare", *toy_run, format_tokenizers(duplicate, lossy), *option)
    assert (admitted["excluded"], admitted["to_train"]) == ([], 6)
    # Without the documents that it loses, the lossy entry gives the ids of its original.
    assert "are identical" in cli.error("compare", *line, *option)
    assert "Fewer than two" in cli.error("compare", *toy_run, format_tokenizers(fitted, lossy))


@pytest.mark.usefixtures("no_figure_files")
def test_vocab_sizes_and_custom_model_presets(cli, toy_run, tmp_path):
    (tmp_path / "conf" / "model").mkdir(parents=True)
    for name, width in (("wide", 16), ("narrow", 8)):
        (tmp_path / "conf" / "model" / f"{name}.yaml").write_text(f"width: {width}\n")
    line = [item for item in toy_run if not item.startswith(("model.width", "protocol.steps"))]
    line += ["protocol.steps=2", "tokenizers=[gpt2]", "vocab_sizes=[400]", "models=[wide,narrow]"]
    output = cli.json("compare", *line, "--config-dir", tmp_path / "conf")
    assert (list(output["models"]), output["model"], output["trained"]) == (["narrow", "wide"], "wide", 12)
    assert sorted(output["ranking"]) == ["gpt2@300", "gpt2@400"]
    assert output["pairs"] == output["models"]["wide"]["pairs"] != output["models"]["narrow"]["pairs"]
    assert list(output["with_scale"]) == output["ranking"][1:]
    end = "largest" if output["ranking"][0] == "gpt2@400" else "smallest"
    assert f"{output['ranking'][0]} has the {end} size that was tried" in str(output["advice"])
    assert 'id="sizes"' in Path(output["report"]).read_text()
    reported = cli("report", "logger=none").out
    assert " of 12 runs were still improving" in reported
    assert "@300@300" not in reported


@pytest.mark.usefixtures("no_figure_files")
def test_tied_edge_sizes_get_advice_before_any_tokenizer_file(cli, toy_run):
    # One replicate beats nothing, so the size that does not lead is tied.
    output = cli.json("compare", *toy_run, "tokenizers=[gpt2]", "vocab_sizes=[400]", "replicates=1")
    page = Path(output["report"]).read_text()
    for advice in ("gpt2@300 has the smallest size", "gpt2@400 has the largest size"):
        assert page.index(advice) < page.index('href="tokenizers/')
    assert Path(output["paths"]["gpt2@300"]).parent.name not in page


def test_a_dry_run_shows_the_intrinsic_table_and_the_time(cli, toy_run):
    outcome = cli("compare", *toy_run, "tokenizers=[gpt2,raw]", "dry_run=true")
    assert "bigram BPB" in outcome.err
    assert "6 of 6 runs are to be trained, in about" in outcome.out
    assert not read_records(cli.store)


def test_from_python_with_the_context_matched_in_bytes(records, tmp_path):
    plan = plan_bytes_and_gpt2(build_toy_spec(records, context_bytes=32), Store(tmp_path))
    answer = read_answer(plan, train_comparison(plan))
    (result,) = answer.model_results
    assert len({trial.plan.tokenizer.tokenizer.sha256 for trial in result.trials["gpt2"]}) == 3
    assert [trial.plan.spec.seed for trial in result.trials["gpt2"]] == [0, 1, 2]
    assert [result.get_step(name, "bytes") for name in result.trials] == pytest.approx([8, 8], rel=0.04)
    assert result.get_step("bytes", "flops") < 5
    assert sorted(answer.rank_parts()) == ["early", "late"]


def test_equal_bytes_are_the_bytes_that_training_reads(paragraphs, store, tmp_path):
    rng = random.Random(0)
    noise = ["".join(chr(rng.randrange(0x4E00, 0x9FFF)) for _ in range(200)) for _ in range(300)]
    path = tmp_path / "mixed.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs[:300] + noise))
    base = build_toy_spec(path).replace(tokenizer={"vocab_size": 2_000, "fit_bytes": 100_000})
    plan = plan_bytes_and_gpt2(base, store)
    trial = plan.trials_by_model[0]["gpt2"][0]
    token_bytes = trial.plan.tokenizer.tokenizer.token_bytes
    targets = (trial.plan.train_windows.get_batch(update)[:, 1:].flat for update in range(600))
    read = np.mean([sum(len(token_bytes[item]) for item in batch) for batch in targets])
    assert trial.schedule.cost_per_step["bytes"] == pytest.approx(read, rel=0.02)


def test_advice_under_eval_bytes(records, store, monkeypatch):
    plan = plan_bytes_and_gpt2(build_toy_spec(records, eval_bytes=3_000), store)
    answer = read_answer(plan, train_comparison(plan))
    scored, whole = answer.summary()["val_bytes"], answer.plan.corpus.partition("lm_val").text_bytes
    assert 3_000 <= scored < whole < 8 * scored

    def get_advice(**verdict):
        modified = replace(answer, verdict=replace(answer.verdict, reversals={}, **verdict))
        return {item.subject: item for item in list_advice(modified)}

    assert "Part of lm_val" in get_advice()
    assert get_advice(required_size=RequiredSampleSize(4, 8))["To settle it"].overrides == (
        "replicates=4",
        f"corpus.bytes.lm_val={8 * scored}",
        f"protocol.eval_bytes={8 * scored}",
    )

    assert not any(
        "replicates" in item
        for item in get_advice(required_size=RequiredSampleSize(3, 8))["To settle it"].overrides
    )

    assert get_advice()["Not converged"].text.startswith("All runs were")
    monkeypatch.setattr(ModelSizeResult, "count_improving_runs", lambda *_: Counter(bytes=1, gpt2=1))
    assert get_advice()["Not converged"].text.startswith("2 of 6 runs, with bytes and gpt2, were")


@pytest.mark.usefixtures("no_figure_files")
def test_breakdown_is_ordered_by_gap_fraction_and_complete_in_csv(cli, toy_run, records):
    line = [*toy_run[2:], "corpus=files", f"corpus.path='{records}'", "tokenizers=[bytes,gpt2]", "by=author"]
    output = cli.json(
        "compare", *line, "replicates=1", "corpus.shares.lm_val=0.2", "corpus.shares.lm_train=0.38"
    )
    rows = list(
        csv.DictReader(Path(output["report"]).parent.joinpath("tables/parts.csv").read_text().splitlines())
    )
    fractions = [float(row["gap_fraction"]) for row in rows]
    assert fractions == sorted(fractions, key=abs, reverse=True)
    assert sum(fractions) == pytest.approx(1)
    assert f"first 20 of {len(output['parts'])} rows" in Path(output["report"]).read_text()


def test_field_values_and_groups_match_their_documents(records, store):
    base = build_toy_spec(records).replace(
        corpus={"group_field": "author", "shares": {"lm_val": 0.2, "lm_train": 0.38}}
    )
    scored = plan_bytes_and_gpt2(base, store, by="topic").validation
    assert scored.labels == [get_topic(text) for text in scored.text]
    authors = [len(text) % 50 for text in scored.text]
    assert (
        len(set(zip(authors, scored.documents.groups, strict=True)))
        == len(set(scored.documents.groups))
        == len(set(authors))
    )


def test_adjacent_lines_of_a_presplit_file_form_one_group(paragraphs, store, tmp_path):
    (tmp_path / "split").mkdir()
    for start, role in enumerate(("lm_val", "tok_fit", "tok_val", "lm_train", "test")):
        (tmp_path / "split" / f"{role}.txt").write_text("\n".join(paragraphs[start::5]))
    corpus = open_corpus(CorpusSpec(kind="presplit", path=tmp_path / "split", document="line"), store)
    scored = build_validation_set(corpus, ProtocolSpec(), None, store)
    group = dict(zip(scored.text, scored.documents.groups.tolist(), strict=True))
    blocks = [block for block, _ in groupby(group[line] for line in paragraphs[::5])]
    assert len(blocks) == len(set(blocks))
    assert 3 <= len(blocks) <= scored.text.text_bytes / 5_000 + 1 < len(scored.text) / 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "from 2 to 32 tokenizers, not 0"),
        ("tokenizers=[gpt2,gpt2]", "lists gpt2 twice"),
        ("tokenizers=[gpt2,./missing.json]", "missing.json"),
        ("tokenizers=[gpt2,superbpe] tokenizer.pattern=attach", "under the same names"),
        ("tokenizers=[raw,bytes] tokenizer.kind=shrinkage", "under the same names"),
        ("tokenizers=[gpt2,raw] protocol.eval_bytes=10", "Raise protocol.eval_bytes"),
        ("tokenizers=[gpt2,raw] replicates=0", "replicates=0 is not valid"),
        ("tokenizers=[gpt2,raw] budget=time", "budget=time is not valid"),
        ("tokenizers=[gpt2,raw] target_model=huge", "There is no model 'huge'"),
        ("tokenizers=[gpt2,raw] models=[tiny,small]", "same size"),
        ("tokenizers=[gpt2,raw] protocol.patience=2", "unequal budgets"),
        ("tokenizers=[gpt2,raw] corpus.bytes.lm_val=10", "lm_val holds one document"),
        ("tokenizers=[gpt2,raw] by=topic", "has no field 'topic'. It has: 'text'. Choose with by=NAME"),
    ],
)
def test_invalid_settings_fail_before_training(cli, toy_run, overrides, message):
    assert message in cli.error("compare", *toy_run, *overrides.split())
    assert not read_records(cli.store)


def test_one_tokenizer_under_two_names_is_refused(cli, toy_run, fitted, tmp_path):
    (tmp_path / "copy.json").write_bytes(fitted.read_bytes())
    assert "one and the same" in cli.error(
        "compare", *toy_run, format_tokenizers(fitted, tmp_path / "copy.json")
    )
