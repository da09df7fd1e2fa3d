from pathlib import Path

import pytest

from lmaudit.leaderboard import measure


@pytest.mark.parametrize("source", ["directory", "csv"])
def test_symlink_out_of_author_directory_is_ineligible_and_unread(cohort_builder, cli, monkeypatch, source):
    root, entries = cohort_builder.directory, cohort_builder.directory / "entries"
    cohort_builder.write_tokenizer("private/tokenizer.json", "a")
    cohort_builder.write_tokenizer("entries/ada/real.json", "b")
    for author in ("bo", "cy", "di", "fay"):
        (entries / author).mkdir()
    (entries / "di/merges.txt").write_text("#version: 0.2\n")
    (entries / "ada/alias.json").symlink_to("real.json")
    links = {
        "bo/t.json": "private/tokenizer.json",
        "cy/nested": "private",
        "di/vocab.json": "private/tokenizer.json",
        "ed": "private",
        "fay/t.json": "entries/ada/real.json",
    }
    for link, target in links.items():
        (entries / link).symlink_to(root / target)
    paths = ["ada/alias.json", "bo/t.json", "cy/nested/tokenizer.json", "di", "ed", "fay/t.json"]
    overrides = cohort_builder.write_submissions(
        [(path, path.split("/")[0], f"entries/{path}") for path in paths]
    )
    if source == "directory":
        overrides[0] = f"submissions='{entries}'"
    hashed, digest = [], measure.hash_source_file
    monkeypatch.setattr(measure, "hash_source_file", lambda path: hashed.append(path) or digest(path))

    result = cli.json("leaderboard", *overrides)
    rejected = [row for row in result["rows"] if not row["eligible"]]
    assert sorted(row["author"] for row in rejected) == ["bo", "cy", "di", "ed", "fay"]
    assert all("symlink" in row["reason"] and row["sha256"] is None for row in rejected)
    assert {path.parent.name for path in hashed} == {"ada"}
    for kind in ("csv", "json", "report"):
        assert str(root.parent) not in Path(result[kind]).read_text()


def test_one_single_document_domain_withholds_rank_intervals(cohort_builder, cli):
    cohort_builder.write_domain("three", ["aabb cc"])
    result = cli.json("leaderboard", *cohort_builder.write_submissions(cohort_builder.write_cohort()))
    assert all(row["rank"] and row["rank_low"] is None for row in result["rows"])


def test_only_passages_file_quotes_the_suite(cohort_builder, cli):
    cohort_builder.write_domain("three", ["xx Confidential"])
    lossy = cohort_builder.write_tokenizer("lossy.json", "a", normalizer={"type": "Lowercase"})
    result = cli.json("leaderboard", *cohort_builder.write_submissions([("lossy", "Ada", lossy)]))
    directory = Path(result["report"]).parent
    assert [path.name for path in directory.rglob("*.*") if b"onfidential" in path.read_bytes()] == [
        "passages.html"
    ]
    assert "three.jsonl line 1: from byte 3." in result["rows"][0]["reason"]
    assert "exact ids, but lossy" in Path(result["report"]).read_text()
