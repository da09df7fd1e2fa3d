import base64
import csv
import io
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from markdown_it import MarkdownIt

from lmaudit.progress import format_bytes
from lmaudit.report import fonts
from lmaudit.report.figures import (
    Chart,
    add_legend,
    create_figure,
    draw_stacked,
    get_color,
    set_log_scale,
    shorten_label,
)
from lmaudit.report.tables import Column, Table
from lmaudit.report.terminal import print_view
from lmaudit.report.tokens import format_tokens

COLUMNS = [Column("name"), Column("bpb", "BPB", ".2f"), Column("fit_bytes", "fitted on", format_bytes)]


def build_table(*names):
    return Table("t", "Title", COLUMNS, [(name, np.float64(-1.23456), None) for name in names], "A note.")


def test_csv_is_unrounded_and_escapes_formulas():
    names = ["=1+1", "+a", "-a", "@a", "\t=a", " =a", 'a,"b"\nc', "007"]
    header, *rows = csv.reader(io.StringIO(build_table(*names).to_csv(), newline=""))
    assert header == ["name", "bpb", "fit_bytes"]
    assert [row[0] for row in rows] == [f"'{name}" for name in names[:6]] + names[6:]
    assert {tuple(row[1:]) for row in rows} == {("-1.23456", "")}


@pytest.mark.parametrize("name", ["a|b", "*a* _b_ c_d", "<b>&amp;</b>", "[a](b) `c`", "a\\", "~~a~~"])
def test_markdown_escaping_round_trips(name):
    html = MarkdownIt().enable(["table", "strikethrough"]).render(build_table(name).to_markdown())
    cells = ElementTree.fromstring(f"<page>{html}</page>").findall(".//td")
    assert [cell.text for cell in cells] == [name, "-1.23", None]


def test_terminal_escapes_markup_and_control_characters():
    out = io.StringIO()
    print_view(build_table("[bold]a\x1b[2J").build_view(), out)
    assert r"[bold]a\x1b[2J" in out.getvalue()


@pytest.mark.filterwarnings("error")
def test_chart_labels_are_literal_and_reproducible(tmp_path):
    def draw():
        with create_figure(3, columns=2, size=(2, 1.5)) as (figure, panels):
            panels[0].plot([1024, 4096], [1, 2])
            panels[0].set_title("$\\frac$ <中>\x01")
            set_log_scale(panels[0].xaxis, 2)
        assert len(figure.axes) == 3
        return Chart("c", figure, "A caption.")

    uri = draw().to_data_uri()
    texts = set(ElementTree.fromstring(base64.b64decode(uri.split(",")[1])).itertext())
    assert {"$\\frac$ <中>\\x01", "2,048"} <= texts
    assert draw().to_data_uri() == uri
    assert draw().save(tmp_path).read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "c.pdf").read_bytes().startswith(b"%PDF")


def test_max_rows_truncates_every_format_but_csv_and_definitions_follow_the_table():
    files = replace(build_table("a", "b", "zz"), max_rows=2).render_files()
    assert ["zz" in text for text in files.values()] == [True, False, False]
    for name in ("t.md", "t.tex"):
        assert "first 2 of 3 rows" in files[name]
        assert "fitted on: The amount of text" in files[name]


def test_split_characters_read_as_text():
    tokens = format_tokens([b" \xce", b"\xb4\xce", b"\xad", b"v", b"\xe4", b"\xb8"])
    assert [token.text for token in tokens] == ["·", "δ", "έ", "v", "", r"\xe4\xb8"]
    assert [token.partial_bytes for token in tokens[2:4]] == ["ad", None]


@pytest.mark.parametrize("is_stacked", [False, True])
def test_legend_of_32_entries_covers_no_panel_and_repeats_no_colour(is_stacked):
    def draw():
        with create_figure(2, 2) as (figure, panels):
            lines = {f"superbpe@{1024 * n}": panels[0].plot([0, n], c=get_color(n))[0] for n in range(32)}
            add_legend(figure, lines)
        return Chart("c", figure, "")

    figure = (draw_stacked(draw) if is_stacked else draw()).figure
    figure.draw_without_rendering()
    (legend,), (first, second) = figure.legends, (axes.get_tightbbox() for axes in figure.axes)
    box = legend.get_window_extent()
    assert 0 <= box.x0 < box.x1 <= figure.bbox.width
    assert box.y1 <= min(first.y0, second.y0)
    assert (second.y1 <= first.y0) == is_stacked
    assert len({line.get_color() for line in legend.get_lines()}) == 32


@pytest.mark.filterwarnings("error")
def test_characters_get_an_installed_font_or_a_code_point_but_never_a_box(monkeypatch, request):
    # STIX has one kana that DejaVu Sans lacks, and no Han.
    stix = Path(matplotlib.get_data_path(), "fonts", "ttf", "STIXGeneral.ttf")
    monkeypatch.setattr(fonts, "_list_system_fonts", lambda: [str(stix)])
    fonts.find_font_family.cache_clear()
    request.addfinalizer(fonts.find_font_family.cache_clear)
    with create_figure() as (figure, (axes,)):
        axes.set_yticks([0], [shorten_label("の李")])
    figure.draw_without_rendering()  # Outside the style, a missing glyph raises a warning.
    (label,) = axes.get_yticklabels()
    assert (label.get_text(), label.get_fontfamily()[-1]) == (r"の\u674e", "STIXGeneral")
    assert "の李" in base64.b64decode(Chart("c", figure, "").to_data_uri().split(",")[1]).decode()
