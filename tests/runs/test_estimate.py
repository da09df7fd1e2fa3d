"""Time estimates and warnings before training."""

import pytest

from lmaudit.lm import hardware
from lmaudit.runs import estimate_seconds, plan_run
from lmaudit.specs import CorpusSpec, RunSpec


@pytest.mark.parametrize(
    ("accelerator", "precision", "has_sparse_kernel"),
    [("cpu", "32-true", True), ("cpu", "64-true", False), ("cuda", "32-true", False)],
)
def test_sparsification_lowers_estimate_only_with_sparse_kernel(
    toy_corpus, store, monkeypatch, accelerator, precision, has_sparse_kernel
):
    detected = hardware.Hardware(accelerator, precision, (0,), 1)
    monkeypatch.setattr("lmaudit.runs.estimate.find_hardware", lambda _: detected)
    monkeypatch.setattr(hardware.Hardware, "measure_flops", lambda _: 1e9)
    spec = RunSpec().replace(
        corpus=CorpusSpec.preset("presplit", path=str(toy_corpus)), tokenizer={"vocab_size": 300}
    )
    sparsified, exact = estimate_seconds(
        [plan_run(spec.replace(model={"kept_types": kept_types}), store) for kept_types in (64, None)]
    )
    assert sparsified < exact if has_sparse_kernel else sparsified == exact


def test_sweep_warns_once_about_small_lm_train(cli, toy_run, paragraphs, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(paragraphs), "utf-8")
    text = ["corpus=files", f"corpus.path='{tmp_path / 'text.txt'}'", "corpus.document=line"]
    settings = [override for override in toy_run if not override.startswith("corpus")]
    outcome = cli(
        "train", "-m", *text, *settings, "corpus.shares.lm_val=0.2", "corpus.shares.lm_train=0.38", "seed=0,1"
    )
    assert outcome.status == 0, outcome.err
    assert outcome.err.count("lm_train has only") == 1
