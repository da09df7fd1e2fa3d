"""`lmaudit search`: the designs, the separation of selection and confirmation, and the claim."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import regex
from browser import open_page, verify_copied_report
from latex import typeset_files

import lmaudit
from lmaudit.comparison.documents import ScoredDocuments
from lmaudit.comparison.ranking import PairedRanking
from lmaudit.design_search import halving, pipeline, screening
from lmaudit.design_search.space import BASELINE, Design
from lmaudit.specs import RunSpec
from lmaudit.specs.search import SearchSpec
from lmaudit.tokenization.patterns import PATTERNS


@pytest.fixture
def small_space(monkeypatch):
    designs = [Design(digits="single"), Design(algorithm="mingram"), Design(markers="words")]
    monkeypatch.setattr(screening, "list_single_changes", lambda **_: designs)
    monkeypatch.setattr(screening, "_list_combinations", lambda _: [Design(markers="digits")])


@pytest.mark.parametrize(
    ("design", "text", "expected"),
    [
        (Design(digits="single"), "a 2027", ["a", " ", "2", "0", "2", "7"]),
        (Design(digits="whole"), "a 2027", ["a", " ", "2027"]),
        (Design(whitespace="runs"), "a.\n b", ["a", ".", "\n", " b"]),
        (Design(word_prefix="space"), "f(x y", ["f", "(", "x", " y"]),
        (Design(marks="attached"), "हिन्दी", ["हिन्दी"]),
        (Design(contractions="attached"), "it's", ["it's"]),
        (Design(contractions="none"), "'twas", ["'twas"]),
    ],
)
def test_each_pattern_choice_changes_its_own_case_only(design, text, expected):
    assert regex.findall(design.build_pattern(), text) == expected != regex.findall(PATTERNS["gpt4"], text)
    other = "Plain words,  spaced out"
    assert regex.findall(design.build_pattern(), other) == regex.findall(PATTERNS["gpt4"], other)


def test_fit_weights_are_a_power_of_the_given_ones():
    baseline = RunSpec().replace(corpus={"kind": "files", "domain_by": "file"})
    run = Design(fit_weights="tempered").build_run(baseline, {"a": 0.64, "b": 0.36, "unused": 0})
    assert run.corpus.fit_weights == {"a": 0.8, "b": 0.6}


def test_forecast_prunes_only_designs_without_markers():
    def screen(gain, rejection=None, **choices):
        return screening.ScreenedDesign(BASELINE.apply(**choices), RunSpec(), gain, 1.0, rejection)

    screened = [
        screen(-0.001, algorithm="unigram"),
        screen(0.001, digits="single"),
        screen(0.002, algorithm="mingram"),
        screen(0.009, "too many tokens", digits="whole"),
        screen(-0.005, markers="words"),
    ]
    names = [item.design.name for item in screening.select_candidates(screened)]
    assert names == ["algorithm:mingram", "markers:words", "digits:single"]


def test_a_gain_that_violates_a_constraint_alone_is_still_combined():
    singles = [
        screening.ScreenedDesign(Design(whitespace="runs"), RunSpec(), 0.001, 1.01, "too many tokens"),
        screening.ScreenedDesign(Design(algorithm="mingram"), RunSpec(), 0.001, 0.98),
    ]
    assert Design(algorithm="mingram", whitespace="runs") in screening._list_combinations(singles)


def test_selection_and_confirmation_share_no_seed_or_text(cli, toy_run, small_space, monkeypatch, tmp_path):
    monkeypatch.setattr(pipeline, "select_candidates", lambda screened: screened[1:])
    monkeypatch.setattr(pipeline, "select_finalist", lambda _, rounds: rounds[-1].order[0])
    monkeypatch.setattr(pipeline, "find_rejection", lambda *_: None)
    arguments = ["search", *toy_run, "candidates=3"]
    result = cli.json(*arguments)
    assert [len(item) for item in result["rounds"]] == [3, 2]
    assert result["trained"] == halving.count_selection_runs(3) + 6 == 13
    hashes = cli.json("corpus", *toy_run[:2])["partitions"]
    seeds = {"tok_val": set(), "lm_val": set()}
    for record in lmaudit.read_records(cli.store.root):
        (role,) = (role for role in seeds if hashes[role]["sha256"] == record.partitions["lm_val"])
        seeds[role].add(record.spec.seed)
    assert seeds == {"tok_val": {1000, 1001}, "lm_val": {0, 1, 2}}

    directory = Path(result["report"]).parent
    assert (directory / "tokenizer.json").read_bytes() == Path(result["path"]).read_bytes()
    assert result["path"] != result["baseline_path"]
    assert "too small to say anything" in Path(result["report"]).read_text()
    with open_page(Path(result["report"])) as page:
        linked = verify_copied_report(page, Path(result["report"]), tmp_path / "copy", "presplit")
    typeset_files(linked, tmp_path)
    assert cli.json(*arguments) == result | {"trained": 0}
    assert cli.json("fit", *toy_run[:2], "tokenizer=gpt4", "tokenizer.vocab_size=300")["sha256"] == (
        lmaudit.load_tokenizer(result["baseline_path"]).sha256
    )
    exported = cli.json(*shlex.split(result["export_command"])[1:])
    fitted = cli.json(*shlex.split(result["fit_command"])[1:])
    assert (
        json.loads(Path(exported["path"], "lmaudit_export.json").read_text())["source_sha256"]
        == (fitted["sha256"])
    )


def test_unconfirmed_finalist_returns_the_baseline(cli, toy_run, small_space, monkeypatch):
    monkeypatch.setattr(pipeline, "select_candidates", lambda screened: screened[2:3])
    result = cli.json("search", *toy_run)
    assert result["finalist"]["name"] == "markers:words"
    assert result["finalist"]["gain"]["mean"] < 0
    assert (result["winner"], result["path"]) == ("gpt4", result["baseline_path"])
    assert [result["gain"][key] for key in ("mean", "low", "high")] == [0, 0, 0]
    assert "No design was confirmed" in Path(result["report"]).read_text()


def test_constraints_reject_designs_before_training(cli, toy_run, small_space, toy_corpus):
    assert cli.json("search", *toy_run, "dry_run=true")["candidates"]
    result = lmaudit.search(
        lmaudit.CorpusSpec.preset("presplit", path=str(toy_corpus)),
        require_tiktoken=True,
        max_extra_tokens=-0.5,
        output_dir=cli.store.root,
    )
    assert (result.winner, result.trained, list(result.plan.size_losses)) == ("gpt4", 0, [512])
    assert all("max_extra_tokens" in item.rejection for item in result.plan.screened[1:])
    names = cli.json("search", *toy_run, "dry_run=true", "require_tiktoken=true")["candidates"]
    assert set(names) <= {"digits:single"}


def test_time_limit_lowers_the_candidate_count_once(cli, toy_run, small_space, monkeypatch):
    monkeypatch.setattr(pipeline, "estimate_seconds", lambda _: [60, 60])
    arguments = ["search", *toy_run, "dry_run=true"]
    assert len(cli.json(*arguments, "max_minutes=9")["candidates"]) == 2
    assert "max_minutes=5 is too short" in cli.error(*arguments, "max_minutes=5")
    monkeypatch.setattr(pipeline, "estimate_seconds", lambda _: [1, 1])
    assert len(cli.json(*arguments, "max_minutes=9")["candidates"]) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tokenizer=unigram", "search chooses the tokenizer"),
        ("max_domain_loss=0", "needs domains"),
        ("corpus.score_tok_val=true", "would confirm on the text"),
        ("replicates=2", "replicates"),
    ],
)
def test_invalid_settings_are_rejected(cli, toy_run, override, message):
    assert message in cli.error("search", *toy_run, override)


def simulate_ranking(rng, gains, replicate_count, domains=None):
    """Return a ranking on 40 new documents, with noise for each replicate, document and pair of them."""
    sizes = rng.integers(500, 5_000, 40)
    bits = {}
    for name, gain in gains.items():
        noise = sum(
            rng.normal(0, 0.003, shape) for shape in [(replicate_count, 1), 40, (replicate_count, 40)]
        )
        bits[name] = sizes * (2 - gain + noise)
    return PairedRanking(bits, ScoredDocuments.create(sizes, np.arange(40), domains))


def simulate_search(rng, gains):
    """Return the design whose gain is claimed, or None."""
    order, rounds = list(gains), []
    for number, size in enumerate(halving.list_round_sizes(len(order)), 1):
        ranking = simulate_ranking(rng, {"gpt4": 0} | {name: gains[name] for name in order[:size]}, number)
        order = halving.order_candidates(ranking, None)
        rounds.append(halving.Round(ranking, order))
    if not (finalist := pipeline.select_finalist(order, rounds)):
        return None
    ranking = simulate_ranking(rng, {"gpt4": 0, finalist: gains[finalist]}, 3)
    return None if pipeline.find_rejection(ranking, None, finalist, SearchSpec()) else finalist


def test_gains_are_seldom_claimed_among_equal_candidates_and_found_when_real():
    rng, equal = np.random.default_rng(0), dict.fromkeys("abcdef", 0.0)
    assert 0 < np.mean([bool(simulate_search(rng, equal)) for _ in range(1_000)]) < 0.05
    assert np.mean([simulate_search(rng, equal | {"d": 0.03}) == "d" for _ in range(100)]) > 0.9


def test_a_losing_domain_demotes_and_rejects_a_candidate():
    domains = np.repeat(["large", "small"], [36, 4])
    gains = {"gpt4": 0, "uneven": np.where(domains == "small", -0.05, 0.2), "even": 0.05}
    ranking = simulate_ranking(np.random.default_rng(0), gains, 3, domains)
    assert halving.order_candidates(ranking, None) == ["uneven", "even"]
    assert halving.order_candidates(ranking, 0.01) == ["even", "uneven"]
    pair = replace(ranking, bits={name: ranking.bits[name] for name in ("gpt4", "uneven")})
    assert pipeline.find_rejection(pair, None, "uneven", SearchSpec()) is None
    assert "max_domain_loss=0.01" in pipeline.find_rejection(
        pair, None, "uneven", SearchSpec(max_domain_loss=0.01)
    )
    forecast = SimpleNamespace(compute_token_ratio=lambda *_: 1.02)
    assert "max_extra_tokens" in pipeline.find_rejection(
        pair, forecast, "uneven", SearchSpec(max_extra_tokens=0.01)
    )
