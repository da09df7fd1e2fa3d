import base64
import csv

import pytest
from browser import open_page, read_column, verify_copied_report
from latex import typeset_files

from lmaudit.analysis.adhoc import analyse_records
from lmaudit.analysis.claims import build_claim
from lmaudit.analysis.effects import compare
from lmaudit.analysis.findings import Findings
from lmaudit.analysis.sweep import vocab_sweep
from lmaudit.report.figures import Chart
from lmaudit.report.study.claims import build_claims_table
from lmaudit.report.study.page import write_study
from lmaudit.report.study.sweep import build_sweep_section

HOSTILE = r"=1+1 <script>alert(1)</script> $x_{a}$ \input{f} 50%"


@pytest.fixture(scope="module")
def report(measured, tmp_path_factory):
    first = measured(HOSTILE, [2.11, 2.22, 2.33], pattern="raw", fit_bytes=100_000, realized=9000)
    second = measured("gpt2", [2.0, 2.1, 2.2])
    sweep = vocab_sweep([first, second], 0.015)
    analyses = {HOSTILE: [compare(first, second)], "../Effects": [sweep]}
    findings = Findings(HOSTILE, HOSTILE, [first, second], analyses, [HOSTILE])
    return write_study(findings, tmp_path_factory.mktemp("report"), f"lmaudit study '{HOSTILE}'")


def test_the_page_leads_with_the_findings_and_names_stay_text(report, tmp_path):
    with open_page(report.page) as page:
        assert page.locator("h2").first.text_content() == "Findings"
        finding = page.locator("#findings li").first.text_content()
        assert f"gpt2 beats {HOSTILE}" in finding
        assert "+0.1200 BPB (SD 0.0100 over 3 seeds; 95% interval +0.0952 to +0.1448)" in finding
        assert "sigma_between has not been measured" in finding
        assert "9,000 of 16,384" in page.locator("#cautions").text_content()
        assert read_column(page, "conditions", "condition") == [HOSTILE, "gpt2"]
        assert read_column(page, "conditions", "fitted on") == ["101 KB", "6 MB"]
        assert read_column(page, "training", "epochs") == ["2.73", "2.73"]
        for chart in ("paired_differences", "effects_along_training"):
            assert b"minus gpt2" in base64.b64decode(page.get_attribute(f"#{chart} img", "src").split(",")[1])
        typeset_files(verify_copied_report(page, report.page, tmp_path / "copy", "Corpus: sotu"), tmp_path)


def test_names_stay_text_in_files_and_name_no_file(report):
    directory = report.page.parent
    stems = ("effects", "effects_", "differences", "conditions", "training", "hashes")
    files = {f"{stem}.{suffix}" for stem in stems for suffix in ("csv", "md", "tex")}
    assert {path.name for path in (directory / "tables").iterdir()} == files
    assert r"\input" not in (directory / "tables" / "effects.tex").read_text()
    with report.runs_csv.open(newline="") as file:
        row = next(csv.DictReader(file))
    assert (row["arm"], row["lm_bpb"]) == (f"'{HOSTILE}", "2.11")
    assert (row["requested_vocab_size"], row["vocab_size"]) == ("16384", "9000")


def test_one_seed_names_no_winner_and_obsolete_files_are_deleted(measured, tmp_path, monkeypatch):
    monkeypatch.setattr(Chart, "_render", lambda *_: b"drawing")
    sizes = [measured("raw", [2.1], vocab_size=size) for size in (1024, 2048)]
    write_study(Findings("x", "", sizes, {"sweep": [vocab_sweep(sizes, 0.015)]}), tmp_path)
    assert (tmp_path / "tables" / "sweep.csv").exists()
    pair = [measured("raw", [2.1]), measured("gpt2", [2.0])]
    page = write_study(Findings("x", "", pair, {"x": [compare(*pair)]}), tmp_path).page.read_text()
    assert "+0.1000 BPB (one seed" in page
    assert "the interval omits the variance between seeds" in page
    assert "beats" not in page
    assert not (tmp_path / "tables" / "sweep.csv").exists()


def test_a_page_is_drawn_again_only_if_its_content_changed_or_a_figure_is_damaged(
    measured, tmp_path, monkeypatch
):
    drawn = []
    monkeypatch.setattr(Chart, "_render", lambda chart, suffix: drawn.append(suffix) or b"drawing")

    def is_redrawn(bpb, command=""):
        drawn.clear()
        page = write_study(Findings("x", "", [measured("raw", [bpb])], {}), tmp_path, command).page
        assert f"{bpb:.4f}" in page.read_text()
        return bool(drawn)

    assert [is_redrawn(2.1), is_redrawn(2.1), is_redrawn(2.2), is_redrawn(2.2, "lmaudit report")] == [
        True,
        False,
        True,
        True,
    ]
    (tmp_path / "figures" / "learning_curves.pdf").unlink()
    assert [is_redrawn(2.2, "lmaudit report"), is_redrawn(2.2, "lmaudit report")] == [True, False]


def test_a_page_is_drawn_again_after_its_code_changed(measured, tmp_path, monkeypatch):
    findings, code = Findings("x", "", [measured("raw", [2.1])], {}), tmp_path / "code"
    code.mkdir()
    monkeypatch.setattr("lmaudit.report.writer.DRAWING_CODE", code)
    for text in (b"old", b"new"):
        (code / "figure.py").write_bytes(text)
        monkeypatch.setattr(Chart, "_render", lambda *_, text=text: text)
        write_study(findings, tmp_path / "report")
        assert {path.read_bytes() for path in tmp_path.glob("report/figures/*.png")} == {text}


def test_a_sweep_of_one_size_names_no_best(measured):
    sweep = vocab_sweep([measured("raw", [2.1], vocab_size=v, realized=900) for v in (1024, 2048)], 0.015)
    ((_, text),) = build_sweep_section("sweep", "sweep", [sweep]).findings
    assert text == "Every run has V = 900, so there is no size to choose."


@pytest.mark.parametrize(
    ("largest", "realized", "warns"),
    [
        ([2.004, 2.006], None, True),
        ([1.95, 2.15], None, True),
        ([2.1, 2.101], None, False),
        ([2.004, 2.006], 3000, False),
    ],
    ids=["flat", "not significant", "beaten", "short fit"],
)
def test_sweep_warns_if_the_largest_size_ties_without_leading(measured, largest, realized, warns):
    sizes = [
        measured("raw", bpb, vocab_size=size) for size, bpb in ((1024, [2.3, 2.301]), (2048, [2.0, 2.0]))
    ]
    sweep = vocab_sweep([*sizes, measured("raw", largest, vocab_size=4096, realized=realized)], 0.015)
    ((_, text),) = build_sweep_section("sweep", "sweep", [sweep]).findings
    assert text.startswith("V = 2,048 is best")
    assert ("a larger size may be better" in text) == warns
    assert "smaller" not in text


def test_report_counts_trainings_and_summarizes_many_pairs(measured, tmp_path, monkeypatch):
    monkeypatch.setattr(Chart, "_render", lambda *_: b"")
    records = []
    for index, name in enumerate(("gpt2", "raw", "gpt4", "attach")):
        for steps in (100, 500, 1000):
            bpb = [2 + index / 10, 2 + index / 9.9, 2 + index / 9.8]
            for run in measured(name, bpb, steps=steps, setting=str(steps)).records:
                spec = run.spec.replace(protocol={"also_steps": [100]})
                records.append(run.model_copy(update={"spec": spec}))
    findings = analyse_records(records)
    assert {condition.records[0].last_step for condition in findings.conditions} == {500, 1000}
    lines = [line for line in write_study(findings, tmp_path).view if isinstance(line, str)]
    assert sum("gpt2 has the lowest LM-BPB, 2.0000. It beats" in line for line in lines) == 2
    assert not any(" minus " in line for line in lines)
    assert any(line.startswith("12 of 12 runs") for line in lines)


def test_claims_table_notes_disagreeing_seeds_before_the_pass(measured):
    raw = measured("raw", [2.1, 2.1, 2.1])
    claims = [
        build_claim(name, compare(raw, measured("gpt2", bpb)))
        for name, bpb in (("firm", [2.0, 2.0, 2.0]), ("shaky", [2.0, 2.0, 2.11]))
    ]
    note = build_claims_table(claims, None).note
    assert "'shaky' has its sign on lm_val in only 2 of 3 seeds" in note
    assert "'firm'" not in note
