"""The rule that confirms a claim, and the inputs that the analyses refuse."""

from datetime import UTC, datetime

import numpy as np
import pytest

from lmaudit.analysis.adhoc import analyse_records
from lmaudit.analysis.claims import build_claim
from lmaudit.analysis.effects import compare
from lmaudit.analysis.receipts import DocumentTable, Receipt
from lmaudit.errors import UserError
from lmaudit.leaderboard.lm_results import find_comparable_runs


@pytest.mark.parametrize(
    ("seed_gaps", "document_sd", "expected"),
    [
        ([0.1, 0.11, 0.12], 0.01, []),
        ([0.1, 0.11, 0.12], 1.0, ["interval"]),
        ([0.1] * 9 + [-0.001], 0.01, ["signs"]),
        ([-0.1, -0.11, -0.12], 0.01, ["signs", "interval"]),
        ([0.1], 0.01, ["interval"]),
    ],
)
def test_confirmation_needs_both_the_signs_and_the_interval(measured, seed_gaps, document_sd, expected):
    count, now = len(seed_gaps), datetime.now(UTC)
    claim = build_claim("x", compare(measured("raw", [2.1] * count), measured("gpt2", [2.0] * count)))
    bits = {}
    for (first, second), gap in zip(claim.models.values(), seed_gaps, strict=True):
        for model, rates in ((first, 2 + gap + document_sd * np.tile([1, -1], 5)), (second, np.full(10, 2))):
            bits[model] = dict.fromkeys(("lm_bpb", "lm_bpb_complete"), (100 * rates).tolist())
    receipt = Receipt(
        key="key",
        claims=(claim,),
        started=now,
        finished=now,
        role_sha256="",
        test_bytes=1000,
        document_hashes=(),
        versions={},
        documents=DocumentTable(sizes=[100] * 10, groups=list(range(10)), domains=None, weights=None),
        document_bits=bits,
        scores={
            model: {metric: sum(row) / 1000 for metric, row in rows.items()} for model, rows in bits.items()
        },
    )
    assert (receipt.list_failed_checks(claim), receipt.is_confirmed(claim)) == (expected, not expected)


def test_two_files_with_identical_ids_are_refused_in_a_study_and_a_report(measured):
    first, second = measured("gpt2", [2.0, 2.1]), measured("gpt4", [2.0, 2.1])
    with pytest.raises(UserError, match="identical ids"):
        compare(first, second)
    findings = analyse_records([*first.records, *second.records])
    assert not findings.analyses
    assert "identical ids" in findings.failures[0]


def test_leaderboard_uses_one_setting_and_the_shared_seeds(measured):
    arms = [measured("raw", [1.0, 2.0, 9.0]), measured("gpt2", [3.0, 4.0])]
    arms += [measured("attach", [0.5], setting="longer", steps=2000), measured("gpt4", [9.0])]
    records = [record for arm in arms for record in arm.records]
    hashes = [arm.records[0].tokenizer_sha256 for arm in arms[:3]]
    trained = find_comparable_runs(records, hashes)
    assert [trained.mean(sha256, "lm_bpb") for sha256 in hashes] == [1.5, 3.5, None]
    assert find_comparable_runs(records, {"unknown"}) is None
