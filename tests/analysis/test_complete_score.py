"""No result names a winner on `lm_bpb` that `lm_bpb_complete` contradicts."""

import itertools
import random
from datetime import UTC, datetime

import pytest

from lmaudit.analysis.claims import build_claim, get_model_id
from lmaudit.analysis.disagreement import disagreement
from lmaudit.analysis.effects import compare
from lmaudit.analysis.receipts import Receipt
from lmaudit.analysis.sweep import vocab_sweep
from lmaudit.report.study.effects import build_effects_section
from lmaudit.report.study.sweep import build_sweep_section


@pytest.mark.parametrize(("first_token_bpb", "agree"), [(0.1, True), (0.9, False)])
def test_winner_requires_both_scores(measured, first_token_bpb, agree):
    small = measured("raw", [2.0, 2.01, 2.02], vocab_size=512, first_token_bpb=0.05)
    large = measured("gpt2", [1.4, 1.42, 1.41], vocab_size=16384, first_token_bpb=first_token_bpb)
    comparison, sweep = compare(small, large), vocab_sweep([small, large], 0.015)
    assert comparison.effect.mean == pytest.approx(0.6)
    assert comparison.complete.mean == pytest.approx(0.65 - first_token_bpb)
    assert comparison.winner == ("gpt2" if agree else None)
    assert ("beats" in build_effects_section([("size", comparison)]).findings[0][1]) == agree
    assert sweep.summary()["best_vocab"] == (16384 if agree else None)
    assert ("is best" in build_sweep_section("sweep", "sweep", [sweep]).findings[0][1]) == agree
    assert disagreement([small, large], {}).metrics["lm_bpb"].winners == ["gpt2"] * agree

    claim = build_claim("size", comparison)
    assert (claim.not_admitted is None) == agree
    now = datetime.now(UTC)
    scores = {
        get_model_id(record): {"lm_bpb": record.lm_bpb, "lm_bpb_complete": record.lm_bpb_complete}
        for record in (*small.records, *large.records)
    }
    receipt = Receipt(
        key="key",
        claims=(),
        started=now,
        finished=now,
        role_sha256="",
        test_bytes=1,
        document_hashes=(),
        scores=scores,
        versions={},
    )
    assert receipt.is_confirmed(claim.model_copy(update={"not_admitted": None})) == agree


def test_one_word_documents_give_no_claim(cli, toy_run, tmp_path):
    words = ["".join(letters) for letters in itertools.product("acgt", repeat=6)]
    random.Random(0).shuffle(words)
    (tmp_path / "words").mkdir()
    parts = {"tok_fit": words[::4] + words[1::4], "lm_train": words[2::4]}
    parts |= {"lm_val": words[3::8], "test": words[7::8]}
    for role, lines in parts.items():
        (tmp_path / "words" / f"{role}.txt").write_text("\n".join(lines))
    (tmp_path / "conf/study").mkdir(parents=True)
    (tmp_path / "conf/study/sizes.yaml").write_text(
        "question: Which size?\nseeds: [0, 1]\n"
        "arms:\n  small: {tokenizer: bytes}\n  large: {tokenizer: raw, tokenizer.vocab_size: 2500}\n"
        "analyses:\n  size: {kind: paired, first: small, second: large}\n"
    )
    settings = [setting for setting in toy_run if not setting.startswith(("tokenizer.", "corpus.path"))]
    settings += [f"corpus.path='{tmp_path / 'words'}'", "corpus.document=line", "study=sizes"]
    settings += ["protocol.steps=100", "protocol.eval_every=50"]
    settings += [f"hydra.searchpath=['file://{tmp_path / 'conf'}']"]
    effect = cli.json("study", *settings)["analyses"]["size"]
    assert effect["mean"] > 0 > effect["complete"]["mean"]
    assert effect["winner"] is None
    assert "contradicts" in cli.error("final-test", *settings, "go=true")
