import shutil

import pytest

import lmaudit


@pytest.mark.parametrize("pattern", ["gpt2", "raw"])
def test_tokenizer_fitted_on_suite_is_ineligible(cohort_builder, paragraphs, tmp_path, pattern):
    cohort_builder.write_domain("one", paragraphs[:40])
    cohort_builder.write_domain("two", paragraphs[40:80])
    for name, texts in {"leaked": paragraphs[:80], "clean": paragraphs[300:380]}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "tok_fit.txt").write_text("\n".join(texts))
        corpus = lmaudit.CorpusSpec.preset("presplit", path=tmp_path / name, document="line")
        spec = lmaudit.TokenizerSpec.preset(pattern, vocab_size=2500)
        fitted = lmaudit.fit_tokenizer(spec, corpus, output_dir=tmp_path / "fits")
        shutil.copytree(fitted.path.parent, tmp_path / "entries" / name)
        (tmp_path / "entries" / f"{name}-copy").mkdir()
        shutil.copy(fitted.path, tmp_path / "entries" / f"{name}-copy")
    names = ["leaked", "leaked-copy", "clean", "clean-copy"]
    cohort_builder.write_submissions([(name, name, tmp_path / "entries" / name) for name in names])

    board = lmaudit.rank(
        cohort_builder.directory / "submissions.csv", cohort_builder.suite, output_dir=tmp_path / "out"
    )

    reasons = {row.name: row.reason for row in board.rows}
    assert sorted(row.name for row in board.ranked) == ["clean", "clean-copy"]
    assert "fitted on the suite: its fitting sample holds" in reasons["leaked"]
    assert "absent from one half" in reasons["leaked-copy"]
