"""The final test's claims as tables."""

from collections.abc import Sequence

from lmaudit.analysis.claims import Claim
from lmaudit.analysis.receipts import Receipt
from lmaudit.progress import format_bytes
from lmaudit.report.tables import Column, Table

_FAILURES = {"signs": "the signs disagree", "interval": "the interval does not rule out zero"}


def build_claims_table(claims: Sequence[Claim], receipt: Receipt | None) -> Table:
    """Return the effects on `lm_val`, and beside them those on `test` once the pass is finished."""
    columns = [
        Column("claim"),
        Column("statement"),
        Column("validation", "on lm_val", "+.4f"),
        Column("validation_sd", "SD", ".4f"),
        Column("test", "on test", "+.4f"),
        Column("test_sd", "SD", ".4f"),
        Column("test_low", "95% from", "+.4f"),
        Column("test_high", "to", "+.4f"),
        Column("test_complete", "complete", "+.4f"),
        Column("agreeing", "seeds that agree"),
        Column("outcome"),
    ]
    rows = []
    notes = [
        "An effect is the first arm minus the second: in lm_bpb for a study, lm_bpb_complete for compare."
    ]
    for claim in claims:
        test = receipt.measure_effect(claim, claim.metric) if receipt else None
        complete = receipt.measure_effect(claim, "lm_bpb_complete") if receipt else None
        row = [claim.name, claim.statement, claim.validation.mean, claim.validation.sd]
        if receipt and test and complete:
            agreeing = f"{receipt.count_agreeing_seeds(claim)} of {len(test.seeds)}"
            failures = " and ".join(_FAILURES[name] for name in receipt.list_failed_checks(claim) or ())
            outcome = ("NOT confirmed" if failures else "confirmed") + " (second pass)" * receipt.second_pass
            rows.append([*row, test.mean, test.sd, test.low, test.high, complete.mean, agreeing, outcome])
            notes += [f"'{claim.name}' is not confirmed: {failures}."] if failures else []
            notes += [test.limitation] if test.limitation else []
        else:
            rows.append([*row, *[None] * 6, "not admitted" if claim.not_admitted else "admitted"])
        if claim.not_admitted:
            notes.append(f"'{claim.name}' is not admitted: {claim.not_admitted}.")
        elif (count := claim.count_agreeing_seeds(claim.validation)) < len(claim.models):
            notes.append(
                f"'{claim.name}' has its sign on lm_val in only {count} of {len(claim.models)} seeds."
            )
    notes.append(
        "A claim is confirmed only if every seed has its sign on test, also in lm_bpb_complete, and its "
        "interval on test excludes zero, which takes two or more seeds."
    )
    if receipt and receipt.second_pass:
        notes.append("This is a second pass (second_pass=true): the test text does not count as unseen.")
    if receipt and receipt.finished:
        notes.append(
            f"Scored on {receipt.finished:%Y-%m-%d}: {len(receipt.document_hashes):,} test documents, "
            f"{format_bytes(receipt.test_bytes)}, against {format_bytes(claims[0].val_bytes)} of lm_val."
        )
    return Table("claims", "Claims", columns, rows, " ".join(dict.fromkeys(notes)))


def build_checkpoints_table(claims: Sequence[Claim]) -> Table:
    columns = [Column("claim"), Column("seed", format="d"), Column("first"), Column("second")]
    rows = [
        [claim.name, seed, f"{claim.first} {first[:12]}", f"{claim.second} {second[:12]}"]
        for claim in claims
        for seed, (first, second) in claim.models.items()
    ]
    return Table("checkpoints", "Frozen checkpoints, by the start of their SHA-256", columns, rows)
