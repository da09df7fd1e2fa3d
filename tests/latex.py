"""Compile tables as a paper would."""

import shutil
import subprocess

import pytest

needs_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext"
)


def typeset_files(paths, directory):
    """Compile the `.tex` files among `paths`, which may include figures from beside them."""
    sources = sorted(path for path in paths if path.suffix == ".tex")
    assert sources
    floats = [rf"\graphicspath{{{{{path.parent}/}}}}" + path.read_text("utf-8") for path in sources]
    if not needs_latex.args[0]:
        assert typeset(floats, directory).count(":") >= len(sources)


def typeset(tables, directory, packages="booktabs,graphicx"):
    """Return the text of a PDF of the LaTeX `tables`, compiled in `directory`. Fail if any overflows."""
    body = "\n\\clearpage\n".join(tables)
    source = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
    (directory / "paper.tex").write_text(source, "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout
    assert "Overfull \\hbox" not in process.stdout, process.stdout
    assert "Float too large" not in process.stdout, process.stdout
    return subprocess.check_output(
        ["pdftotext", "-layout", "paper.pdf", "-"], cwd=directory, encoding="utf-8"
    )
