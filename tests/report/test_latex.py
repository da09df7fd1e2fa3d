from latex import needs_latex, typeset

from lmaudit.report.tables import Column, Table

COLUMNS = [Column("name"), Column("bpb", "BPB ±", "+.2f")]


def test_latex_escapes_names():
    lines = Table("t", "", COLUMNS, [(r"[a]_1 & 5% \input{x}", -1.234), ("-1", None)]).to_latex().splitlines()
    assert r"{[}a{]}\_1 \& 5\% \textbackslash{}input\{x\} & $-$1.23 \\" in lines
    assert r"-1 &  \\" in lines
    assert r"\begin{tabular}{lr}" in lines


@needs_latex
def test_escaped_names_compile_with_only_booktabs(tmp_path):
    names = ["[raw]", "*x", r"\input{f}", "50% & #1", "a--b---c", '"q"', "<a|b>", "$x$", "a,,b"]
    table = Table("odd name#", names[3], COLUMNS, [(name, -1.0) for name in names], "A 'note'.")
    text = typeset([table.to_latex()], tmp_path, "booktabs")
    assert [name for name in names if name not in text] == []
    assert "\N{LEFT SINGLE QUOTATION MARK}note\N{RIGHT SINGLE QUOTATION MARK}" in text


@needs_latex
def test_characters_outside_the_default_fonts_compile(tmp_path):
    latin = "".join(map(chr, range(0xA0, 0x250)))
    names = ["李", "δ", "é", "🙂", *(latin[start : start + 8] for start in range(0, len(latin), 8))]
    text = typeset([Table("t", "李", COLUMNS, [(name, 1.0) for name in names]).to_latex()], tmp_path)
    assert "Table 1: [U+674E]" in text
    assert "[U+03B4]" in text
    assert "U+00E9" not in text


@needs_latex
def test_wide_table_is_scaled_and_long_table_is_split(tmp_path):
    columns = [Column(f"column {index}", format="d") for index in range(20)]
    table = Table("t", "Runs", columns, [[7000 + row] * 20 for row in range(100)])
    long = Table("u", "Long", COLUMNS, [(f"row{row}.", 1.0) for row in range(3000)])
    text = typeset([table.to_latex(), long.to_latex(), Table("v", "Empty", COLUMNS, []).to_latex()], tmp_path)
    assert text.count("Table 1: Runs") == 3
    assert text.count("7099") == 20
    assert all(f"row{row}." in text for row in range(3000))
    assert "Table 3: Empty" in text
