import csv
import json
from math import exp, log, log2
from pathlib import Path

import pytest
import yaml
from scipy.stats import spearmanr

from lmaudit.leaderboard.pipeline import DEFAULT_SUITE, rank_tokenizers
from lmaudit.specs.corpus import ReadingSpec
from lmaudit.specs.leaderboard import LeaderboardSpec
from lmaudit.store import hash_file


@pytest.fixture
def rank(cohort_builder, store):
    def run(rows, *columns, **settings):
        cohort_builder.write_submissions(rows, *columns)
        spec = LeaderboardSpec(
            submissions=cohort_builder.directory / "submissions.csv", suite=cohort_builder.suite, **settings
        )
        return rank_tokenizers(spec, store)

    return run


def test_ranks_match_manual_computation(cohort_builder, cli):
    result = cli.json("leaderboard", *cohort_builder.write_submissions(cohort_builder.write_cohort()))
    rows = {row["name"]: row for row in result["rows"]}
    order = ["ada-small", "bo", "ada-large", "cy"]

    # Each domain is 100 bytes and 4 words. a, b and c save 20, 10 and 5 in one, and 5, 10 and 30 in two.
    tokens = {"one": [80, 90, 65, 95], "two": [95, 90, 55, 70]}
    # With two sizes the line joins the weighted mean of each, in which Ada's row counts half.
    residuals = {}
    for domain, line in zip(tokens, result["domains"], strict=True):
        assert [rows[name]["domains"][domain]["tokens"] for name in order] == tokens[domain]
        rates = [log(count / 4) for count in tokens[domain]]
        small, large = (rates[0] + 2 * rates[1]) / 3, (rates[2] + 2 * rates[3]) / 3
        assert line["slope"] == pytest.approx((large - small) / 2)
        assert line["intercept"] + line["slope"] * log2(512) == pytest.approx(small)
        residuals[domain] = [rates[0] - small, rates[1] - small, rates[2] - large, rates[3] - large]
        assert [rows[name]["domains"][domain]["residual"] for name in order] == pytest.approx(
            residuals[domain]
        )

    # Worst first, one is cy, bo, ada-small, ada-large, who beat 0.5, 1.5, 2.25 and 2.75 of the weight.
    # Two is cy, ada-small, bo, ada-large: 0.5, 1.25, 2 and 2.75.
    assert [rows[name]["domains"]["one"]["percentile"] for name in order] == pytest.approx(
        [700 / 9, 400 / 9, 100, 0]
    )
    assert [rows[name]["domains"]["two"]["percentile"] for name in order] == pytest.approx(
        [100 / 3, 200 / 3, 100, 0]
    )
    # Both middle rows have the mean 500/9. Their lower quartiles are 400/9 and 50.
    assert [rows[name]["quality"] for name in order] == pytest.approx([480 / 9, 490 / 9, 100, 0])
    assert [(row["name"], row["rank"], row["quality_shown"]) for row in result["rows"]] == [
        ("ada-large", 1, 100.0),
        ("bo", 2, 54.4),
        ("ada-small", 2, 53.3),
        ("cy", 4, 0.0),
    ]
    indices = [exp((one + two) / 2) for one, two in zip(*residuals.values(), strict=True)]
    assert [rows[name]["adjusted_compression_index"] for name in order] == pytest.approx(indices)
    assert [row["labels"] for row in result["rows"]] == [["author_best_of_N_selection_bias"], [], [], []]
    assert [(row["author"], row["author_rows"]) for row in result["rows"][::2]] == [("Ada", 2)] * 2
    assert all(1 <= row["rank_low"] <= row["rank"] <= row["rank_high"] <= 4 for row in result["rows"])
    assert rows["bo"]["rank_low"] < rows["bo"]["rank_high"]

    assert json.loads(Path(result["json"]).read_text())["rows"] == result["rows"]
    with Path(result["csv"]).open(newline="") as file:
        saved = list(csv.DictReader(file))
    assert [float(row["percentile:two"]) for row in saved] == [
        r["domains"]["two"]["percentile"] for r in result["rows"]
    ]


def test_ranking_is_invariant_to_row_order(cohort_builder, rank):
    cohort = [*cohort_builder.write_cohort(), ("gone", "Di", "gone.json")]
    assert rank(cohort).summary() == rank(cohort[::-1]).summary() == rank(cohort[2:] + cohort[:2]).summary()


def test_duplicate_rows_of_one_author_preserve_lines(cohort_builder, rank):
    cohort = cohort_builder.write_cohort()
    once, repeated = rank(cohort), rank(cohort + 4 * [(name, "ADA", path) for name, _, path in cohort[:2]])
    assert len(repeated.ranked) == 12
    for before, after in zip(once.domains, repeated.domains, strict=True):
        assert (after.intercept, after.slope) == pytest.approx((before.intercept, before.slope), abs=1e-13)
    # The same rows under new authors do move it.
    new_authors = rank(cohort + [(name, name, path) for name, _, path in cohort[:2]])
    assert abs(new_authors.domains[0].slope - once.domains[0].slope) > 0.01


def test_ineligible_rows_have_reasons_and_do_not_affect_ranks(cohort_builder, rank):
    directory = cohort_builder.directory
    (directory / "merges.json").write_text("[[97, 97]]")
    (directory / "cut.json").write_text(
        (directory / cohort_builder.write_tokenizer("cut.json", "a")).read_text()[:999]
    )
    cohort_builder.write_tokenizer("lossy.json", "abc", normalizer={"type": "NFD"})
    unknown = {"type": "BPE", "unk_token": "?", "vocab": {c: i for i, c in enumerate("?abcx ")}, "merges": []}
    cohort_builder.write_tokenizer("unknown.json", "", model=unknown, pre_tokenizer=None, decoder=None)
    with (directory / "huge.json").open("wb") as file:
        file.truncate(10**10)
    expected = {
        "merges.json": "core_only",
        "cut.json": "cannot be read as a tokenizer",
        "lossy.json": "round trip on 1 of 6 documents, first at two.jsonl line 3: from byte 61",
        "unknown.json": "1 unknown token",
        "huge.json": "the limit for a tokenizer",
        "gone.json": "does not exist",
        "": "no path",
    }
    cohort = cohort_builder.write_cohort()
    board = rank([*cohort, *((path, "Ada", path) for path in expected)])
    assert board.ranked == rank(cohort).rows
    unranked = {row.name: row for row in board.rows[4:]}
    for name, reason in expected.items():
        assert reason in unranked[name].reason
        assert (unranked[name].rank, unranked[name].quality, unranked[name].eligible) == (None, None, False)
    assert (unranked["merges.json"].fidelity, unranked["merges.json"].readiness) == ("core_only", None)
    assert unranked["unknown.json"].unknown_token_rate == 1 / 199


def test_unscored_columns_do_not_affect_quality(cohort_builder, rank):
    cohort = cohort_builder.write_cohort()
    (cohort_builder.directory / "merges.json").write_text("[[97, 97]]")
    digest = hash_file(cohort_builder.directory / "a.json")
    rows = [
        (*cohort[0], "TRUE", "", "ada/code", "out/a.json", "0a1b2c3", digest.upper()),
        (*cohort[1], "", "", "ada/code", "", "main", ""),
        *cohort[2:],
        ("wrong", "Bo", "b.json", "", "", "", "", "", digest),
    ]
    columns = ("baseline", "pattern", "repository", "source_path", "commit", "sha256")
    evidence = cohort_builder.write_table(
        "evidence.csv", [("author", "total"), ("ADA", 17), ("Bo", 0), ("Cyy", 9)]
    )
    board = rank(rows, *columns, evidence=evidence)
    assert [row.quality for row in board.ranked] == [row.quality for row in rank(cohort).rows]
    assert [(row.name, row.evidence_package_score, row.traceability_score) for row in board.rows] == [
        ("ada-large", 85, 25),
        ("bo", 0, 0),
        ("ada-small", 85, 100),
        ("cy", None, 0),
        ("wrong", 0, 0),
    ]
    checks = json.loads(board.rows[0].traceability_checks_json)
    assert checks == {"repository": True, "source_path": False, "commit": False, "sha256": False}
    assert board.rows[0].encode_mb_per_second_info_only is None  # The suite is too small to time.
    assert board.rows[2].labels == ["reference_baseline"]
    assert "sha256 does not match" in board.rows[4].reason
    assert any("cyy" in note for note in board.notes)
    adapted = rank([*cohort, ("list", "Di", "merges.json", "", "raw")], *columns)
    assert {row.name: row.readiness for row in adapted.ranked} == {name: 100 for name, *_ in cohort} | {
        "list": 70
    }


@pytest.mark.parametrize(
    ("tokenizers", "ranks", "note"),
    [
        ([("a", 512)], [None], "too small to rank"),
        ([("a", 512), ("b", 999)], [None, None], "too small to rank"),
        ([("abc", 512), ("b", 512)], [1, 2], "the slope is 0"),
        ([("a", 512), ("a", 512)], [1, 1], "all tie at 50"),
        ([("abc", 512), ("b", 512), ("c", 999), ("c", 999)], [1, 2, None, None], "t3 is alone"),
        ([("abc", 512), ("b", 512), ("c", 999)], [1, 2, None], "t2 is alone"),
        ([("a", 512), ("a", 513), ("abc", 999), ("abc", 4000)], [3, 4, 1, 2], "t0 and t1 have the same"),
    ],
)
def test_degenerate_cohorts_have_expected_ranks_and_notes(cohort_builder, rank, tokenizers, ranks, note):
    board = rank(
        [
            (f"t{i}", "Ada", cohort_builder.write_tokenizer(f"{i}.json", *arguments))
            for i, arguments in enumerate(tokenizers)
        ]
    )
    assert [row.rank for row in sorted(board.rows, key=lambda row: row.name)] == ranks
    assert note in " ".join(board.notes)
    assert all((row.rank is None) == bool(row.reason) for row in board.rows)
    assert ("one author" in " ".join(board.notes)) == bool(board.ranked)
    json.dumps(board.summary(), allow_nan=False)


def test_single_document_domains_have_no_rank_intervals(cohort_builder, rank):
    cohort_builder.write_domain("one", ["aaaabb"])
    cohort_builder.write_domain("two", [" \n\t"])
    board = rank(cohort_builder.write_cohort())
    assert {(row.rank_low, row.domains["two"].percentile) for row in board.ranked} == {(None, 50)}
    assert "no rank intervals" in board.notes[-1]


def test_modified_files_are_remeasured(cohort_builder, cli):
    overrides = cohort_builder.write_submissions(cohort_builder.write_cohort())
    first = cli.json("leaderboard", *overrides)
    cohort_builder.write_tokenizer("b.json", "c")
    cohort_builder.write_domain("two", ["cc", "cccc"])
    second = cli.json("leaderboard", *overrides)
    (row,) = (row for row in second["rows"] if row["name"] == "bo")
    assert [domain["tokens"] for domain in row["domains"].values()] == [95, 3]
    assert second["report"] == first["report"]
    assert json.loads(Path(second["json"]).read_text())["rows"] == second["rows"]
    assert "6 B" in Path(second["report"]).read_text()


def test_fitted_cohort_has_lm_bpb_from_stored_runs(cli, toy_text, toy_run):
    runs = {name: cli.json("train", *toy_run, f"tokenizer={name}") for name in ("gpt2", "attach", "raw")}
    cli.json("train", *toy_run, "protocol.steps=12")  # Longer, but comparable with no other tokenizer.
    result = cli.json("leaderboard", *toy_text, "cohort.vocab_sizes=[300,400]")
    assert len(result["rows"]) == 8
    assert all(row["rank"] for row in result["rows"])
    assert len(result["domains"]) == 10 == len(list(DEFAULT_SUITE.glob("*.jsonl")))
    assert "model-written synthetic text" in result["notes"][-2]
    trained = [row for row in result["rows"] if row["lm_bpb"] is not None]
    assert {row["name"]: row["lm_bpb"] for row in trained} == {
        f"{k}-300": run["lm_bpb"] for k, run in runs.items()
    }
    expected = spearmanr(
        [row["quality_shown"] for row in trained], [-row["lm_bpb_complete"] for row in trained]
    )
    assert result["lm_comparison"]["rank_correlation"] == pytest.approx(expected.statistic)
    assert all(row["encode_mb_per_second_info_only"] < 5_000 for row in result["rows"])
    assert len({row["decode_mb_per_second_info_only"] for row in result["rows"]}) == 8
    assert "Spearman" in Path(result["report"]).read_text()


def test_config_defaults_match_spec(cli):
    config = yaml.safe_load(cli("leaderboard", "--cfg", "job").out)
    settings = {name: config[name] for name in LeaderboardSpec.model_fields}
    assert settings["reading"].keys() == ReadingSpec.model_fields.keys()
    assert LeaderboardSpec.parse(settings) == LeaderboardSpec()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["submissions=gone.csv"], "There is nothing at"),
        (["suite=gone"], "no file or directory"),
        (["evidence=."], "directory"),
        (["encoding=klingon"], "text encoding"),
        (["resamples=5"], "resamples=100"),
        (["reading.document=line"], "Add suite=DIR"),
        (["submissions=a.csv", "cohort.fit_bytes=9"], "Leave one of them out"),
    ],
)
def test_invalid_settings_fail_before_fitting(cli, store, overrides, message):
    assert message in cli.error("leaderboard", *overrides)
    assert not (store.root / "tokenizers").exists()


@pytest.mark.parametrize("setting", ["submissions", "suite"])
def test_output_dir_inside_input_is_refused(cli, cohort_builder, setting):
    override = f"{setting}='{cli.store.root.parent}'"
    assert "its own results" in cli.error(
        "leaderboard", *cohort_builder.write_submissions(cohort_builder.write_cohort()), override
    )


def test_unknown_column_and_authorless_file_are_reported(cli, cohort_builder):
    rows = [(*row, "00ff", "") for row in cohort_builder.write_cohort()]
    notes = cli.json("leaderboard", *cohort_builder.write_submissions(rows, "SHA256 hash", "remarks"))[
        "notes"
    ]
    assert any("are not read: 'sha256_hash'." in note for note in notes)
    cohort_builder.write_tokenizer("class/ada/a.json", "a")
    cohort_builder.write_tokenizer("class/late.json", "b")
    notes = cli.json("leaderboard", f"submissions='{cohort_builder.directory / 'class'}'")["notes"]
    assert any("not entered: 'late.json'." in note for note in notes)
