import base64
import csv
import os
from pathlib import Path

from browser import open_page, read_column, sort_by, verify_copied_report
from latex import typeset_files

SCRIPT = '<img src=x onerror="alert(1)"></td><script>alert(2)</script>'
FORMULA = '=HYPERLINK("x") $\\frac$ {{ 1 + 1 }}'


def test_page_sorts_tables_and_escapes_names(cohort_builder, cli, tmp_path):
    small, large, bo, cy = cohort_builder.write_cohort()
    rows = [
        small,
        (*large, "yes"),
        (SCRIPT, FORMULA, bo[2]),
        (FORMULA, "_李", cy[2]),
        (SCRIPT, "Di", "gone.json"),
    ]
    result = cli.json("leaderboard", *cohort_builder.write_submissions(rows, "baseline"))

    with Path(result["csv"]).open(newline="", encoding="utf-8") as file:
        names = [row["name"] for row in csv.DictReader(file)]
    assert names == ["ada-large", SCRIPT, "ada-small", f"'{FORMULA}", SCRIPT]

    with open_page(Path(result["report"])) as page:
        assert "diagnostic relative to the cohort" in page.inner_text(".callout")
        assert read_column(page, "ranking", "tokenizer") == ["ada-large", SCRIPT, "ada-small", FORMULA]
        assert (
            read_column(page, "ranking", "labels")[0]
            == "reference_baseline; author_best_of_N_selection_bias (N = 2)"
        )
        assert read_column(page, "percentiles", "one") == ["100", "44", "78", "0"]
        assert read_column(page, "unranked", "tokenizer") == [SCRIPT]
        assert "does not exist" in read_column(page, "unranked", "reason")[0]
        assert page.locator("img").count() == 1
        assert page.locator("#lines img").is_visible()
        assert "ada-small" in base64.b64decode(page.get_attribute("#lines img", "src").split(",")[1]).decode()
        page.select_option("#results select", label="ada-small")
        # Its one merge saves 20 of the 100 bytes of the first domain, and 5 of the second.
        assert page.locator("#results tr:visible td:nth-child(5)").all_text_contents() == ["80", "95"]
        typeset_files(
            verify_copied_report(page, Path(result["report"]), tmp_path / "copy", "suite"), tmp_path
        )

        sort_by(page, "ranking", "quality")
        assert read_column(page, "ranking", "quality") == ["0.0", "53.3", "54.4", "100.0"]
        assert read_column(page, "ranking", "tokenizer")[0] == FORMULA
        sort_by(page, "ranking", "quality")
        assert read_column(page, "ranking", "quality") == ["100.0", "54.4", "53.3", "0.0"]
        sort_by(page, "ranking", "V")
        assert read_column(page, "ranking", "V") == ["512", "512", "2,048", "2,048"]
        for _ in ("ascending", "descending"):
            sort_by(page, "apart", "readiness")
            assert read_column(page, "apart", "readiness")[-1] == ""


def test_rows_show_their_scoring_note_and_explain_a_lossy_exact_file(cohort_builder, cli, tmp_path):
    normalizers = {
        "nfc": {"type": "NFC"},
        "lossy": {"type": "Replace", "pattern": {"String": "x"}, "content": "y"},
    }
    rows = [
        (name, "Di", cohort_builder.write_tokenizer(f"{name}.json", "ab", normalizer=normalizer))
        for name, normalizer in normalizers.items()
    ]
    result = cli.json(
        "leaderboard", *cohort_builder.write_submissions([*cohort_builder.write_cohort(), *rows])
    )
    (note,) = (row["scoring_note"] for row in result["rows"] if row["scoring_note"])
    assert "NFC normalizer" in note
    with open_page(Path(result["report"]), width=390) as page:
        assert (
            read_column(page, "ranking", "scoring note")[
                read_column(page, "ranking", "tokenizer").index("nfc")
            ]
            == note
        )
        assert read_column(page, "apart", "fidelity")[-1] == "exact ids, but lossy"
        assert "How the file loads, not how good it is" in page.inner_text("#apart dl")
        assert set(read_column(page, "apart", "encode MB/s")) == {""}
        linked = verify_copied_report(page, Path(result["report"]), tmp_path / "copy", "suite")
    assert tmp_path / "copy" / "passages.html" in linked


def test_page_is_written_without_ranked_rows(cohort_builder, cli, store):
    outcome = cli("leaderboard", *cohort_builder.write_submissions([("[bold]t", "Ada", "gone.json")]))
    assert outcome.status == 0
    assert "Not ranked: [bold]t (Ada)" in outcome.out
    (page,) = store.root.glob("leaderboard/*/leaderboard.html")
    assert "no row passed the gates" in page.read_text()


def test_non_utf8_directory_name_is_escaped(cohort_builder, cli):
    (cohort_builder.directory / "entries" / os.fsdecode(b"Zo\xeb")).mkdir(parents=True)
    (row,) = cli.json("leaderboard", f"submissions='{cohort_builder.directory / 'entries'}'")["rows"]
    assert row["author"] == "Zo\\udceb"
    assert "holds no tokenizer" in row["reason"]
