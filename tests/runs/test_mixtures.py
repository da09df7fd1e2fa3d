"""Under `corpus.weights`, every score is the weighted sum of the domains' rates."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from lmaudit.errors import UserError
from lmaudit.lm.history import (
    Evaluation,
    derive_budget_curve,
    find_best_evaluation,
    read_history,
    write_history,
)
from lmaudit.runs import plan_run, read_record, score_run
from lmaudit.specs import ProtocolSpec

WEIGHTS = {"prose": 0.8, "upper": 0.2}
WEIGHTED = ["corpus.domain_by=source", "corpus.weights={prose:4,upper:1}"]


@pytest.fixture(scope="module")
def mixture_run(toy_run, toy_corpus, tmp_path_factory):
    """Overrides for the toy corpus with every third document in upper case, as a second domain."""
    directory = tmp_path_factory.mktemp("mixture")
    for path in toy_corpus.glob("*.jsonl"):
        texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
        rows = (
            {"text": text, "source": "prose"} if index % 3 else {"text": text.upper(), "source": "upper"}
            for index, text in enumerate(texts)
        )
        (directory / path.name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [*toy_run, f"corpus.path='{directory}'"]


def compute_weighted_bpb(record, bits):
    domains, sizes = np.array(record.document_domains())[: len(bits)], record.document_bytes()[: len(bits)]
    return sum(
        weight * bits[domains == name].sum() / sizes[domains == name].sum()
        for name, weight in WEIGHTS.items()
    )


@pytest.mark.parametrize("eval_bytes", ["null", 1, 4000])
def test_every_score_is_the_weighted_sum_of_domain_rates(cli, mixture_run, eval_bytes):
    result = cli.json("train", *mixture_run, *WEIGHTED, f"protocol.eval_bytes={eval_bytes}")
    record = read_record(result["run_dir"])
    plan = plan_run(record.spec, cli.store)
    lm_val = plan.corpus.partition("lm_val")
    score = score_run(record, lm_val, cli.store)
    assert {name: domain["weight"] for name, domain in result["domains"].items()} == WEIGHTS
    for name, complete in (("lm_bpb", False), ("lm_bpb_complete", True)):
        bits = record.document_bits(complete=complete)
        expected = pytest.approx(compute_weighted_bpb(record, bits))
        assert result[name] == expected != bits.sum() / record.val_bytes
        assert getattr(score, name) == expected
        assert record.document_weights() @ bits / record.val_bytes == expected
        assert sum(domain["weight"] * domain[name] for domain in result["domains"].values()) == expected
        for point in record.curve:
            bits = record.document_bits(point.step, complete)
            assert getattr(point, name) == pytest.approx(compute_weighted_bpb(record, bits))
    assert score.complete_document_bits == pytest.approx(record.document_bits(complete=True))
    assert np.array_equal(record.document_groups(), lm_val.groups)
    (resume_point,) = plan.trajectory.read_resume_points()
    assert [evaluation.bits / plan.eval_partition.text_bytes for evaluation in resume_point.history] == [
        point.lm_bpb for point in record.curve
    ]
    (record.run_dir / "checksums.json").unlink()
    assert read_record(record.run_dir) == record


def test_weights_select_the_best_checkpoint_and_drive_early_stopping(tmp_path):
    weights = np.array([1.9, 0.1])
    rows = {1: [5.0, 9.0], 2: [6.0, 2.0], 3: [4.0, 1.0]}
    write_history(
        tmp_path, [Evaluation(step, np.array(bits), 0, 0, "", weights) for step, bits in rows.items()]
    )
    curve = derive_budget_curve(read_history(tmp_path), ProtocolSpec(steps=3, eval_every=1, patience=1))
    assert [evaluation.step for evaluation in curve] == [1, 2]
    assert find_best_evaluation(curve).step == 1


def test_domains_without_weights_reuse_the_cached_run(cli, mixture_run):
    plain = cli.json("train", *mixture_run)
    labeled = cli.json("train", *mixture_run, "corpus.domain_by=source")
    assert (plain["domains"], plain["run_dir"]) == ({}, labeled["run_dir"])
    domains = labeled["domains"]
    assert sum(domain["weight"] * domain["lm_bpb_complete"] for domain in domains.values()) == pytest.approx(
        plain["lm_bpb_complete"]
    )
    assert (
        f"{domains['upper']['lm_bpb_complete']:.4f}"
        in cli("train", *mixture_run, "corpus.domain_by=source").out
    )
    stored = read_record(plain["run_dir"])
    assert set(stored.document_weights()) == {1}
    record = plan_run(stored.spec.replace(corpus={"domain_by": "source"}), cli.store).record
    assert set(pickle.loads(pickle.dumps(record)).document_domains()) == set(WEIGHTS)


def test_key_covers_normalized_weights_on_identical_text(cli, mixture_run):
    first, scaled, other = (
        cli.json("train", *mixture_run, "corpus.domain_by=source", f"corpus.weights={{prose:{weight}}}")
        for weight in ("3,upper:1", "0.3,upper:0.1", "3.000001,upper:1")
    )
    assert first["partitions"] == other["partitions"]
    assert first["key"] == scaled["key"] != other["key"]
    assert first["setting"] != other["setting"]


@pytest.mark.parametrize("name", ["document_weights", "curve_weights", "document_domains"])
def test_edited_weighting_is_rejected_with_and_without_checksums(cli, mixture_run, name):
    run_dir = Path(cli.json("train", *mixture_run, *WEIGHTED)["run_dir"])
    arrays = dict(np.load(run_dir / "document_bits.npz"))
    np.savez(run_dir / "document_bits.npz", **arrays | {name: np.ones_like(arrays[name])})
    with pytest.raises(UserError, match=r"document_bits\.npz is damaged"):
        read_record(run_dir)
    (run_dir / "checksums.json").unlink()
    with pytest.raises(UserError, match=r"record\.json is damaged"):
        read_record(run_dir)
