"""The one pass over `test`.

`freeze` turns finished studies and comparisons into claims, and reads no test text. `final_test` checks the
checkpoints, opens the text, and writes the receipt before it scores anything: from then on those documents
belong to these claims, even if the pass is interrupted. The store's lock covers the pass, and a per-user lock
covers the reuse check and the receipt, so passes in different stores cannot race either.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version

from lmaudit import runs
from lmaudit.analysis.claims import ADMISSION_ADVICE, Claim, build_claim, compute_claims_key, get_model_id
from lmaudit.analysis.effects import Comparison
from lmaudit.analysis.execution import plan_study
from lmaudit.analysis.findings import analyse_study
from lmaudit.analysis.receipts import DocumentTable, Receipt, read_receipts
from lmaudit.analysis.text_reuse import ReuseDetector, open_user_state, record_scored_text
from lmaudit.comparison.design import Study
from lmaudit.comparison.documents import ScoredDocuments
from lmaudit.comparison.execution import PlannedRun, StudyPlan, plan_conditions
from lmaudit.comparison.verdict import BUDGET_LABELS, SavedVerdict
from lmaudit.corpus import Corpus, Partition
from lmaudit.corpus.test_split import open_test
from lmaudit.errors import UserError
from lmaudit.progress import open_progress_bar
from lmaudit.runs import RunRecord
from lmaudit.specs.study import Paired
from lmaudit.store import Store
from lmaudit.tokenization import Tokenizer, encode, require_unseen

_REUSE_ADVICE = (
    "New claims need test text that no pass has scored. "
    "For a deliberate repeat, set second_pass=true: the result is labelled as a second pass."
)


@dataclass(frozen=True)
class Frozen:
    claims: Sequence[Claim]
    corpus: Corpus
    models: Mapping[str, tuple[RunRecord, Tokenizer]]
    """By model id."""

    @property
    def key(self) -> str:
        return compute_claims_key(self.claims, self.corpus.hashes["test"])


def freeze(studies: Sequence[Study | SavedVerdict], store: Store) -> Frozen:
    """Make a claim of each paired effect of a study, and of each gap to the leader of a comparison."""
    claims: list[Claim] = []
    planned: list[PlannedRun] = []
    name_counts: Counter[str] = Counter()
    for source in studies:
        name = source.name if isinstance(source, Study) else "compare"
        name_counts[name] += 1
        title = name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"
        if isinstance(source, Study):
            new_claims, plan = _freeze_study(source, title, store)
        else:
            new_claims, plan = _freeze_verdict(source, title, store)
        claims += new_claims
        planned += plan.runs
    if not claims:
        raise UserError(
            "There is no claim to freeze. Choose a study that has an analysis of the kind `paired`, or the "
            "report directory of a comparison."
        )
    corpora = [run.plan.corpus for run in planned]
    if (
        len({(corpus.hashes["test"], corpus.spec.exclude_lossy, str(corpus.weights)) for corpus in corpora})
        > 1
    ):
        raise UserError("These studies have different test text. Freeze together only those of one corpus.")
    models = {
        get_model_id(record): (record, run.plan.tokenizer.tokenizer)
        for run in planned
        if (record := run.plan.record)
    }
    return Frozen(claims, corpora[0], models)


def _freeze_study(study: Study, title: str, store: Store) -> tuple[list[Claim], StudyPlan]:
    analyses = {
        name: item for name, item in study.analyses.items() if isinstance(item, Paired) and item.claim
    }
    if not analyses:
        return [], StudyPlan([], [])
    arms = {arm for analysis in analyses.values() for arm in analysis.arms}
    conditions = tuple(condition for condition in study.conditions if condition.arm in arms)
    study = study.model_copy(update={"analyses": analyses, "conditions": conditions})
    plan = plan_study(study, store)
    _require_finished(plan, f"study '{study.name}'", "study")
    findings = analyse_study(study, plan.collect_conditions(), store)
    if failures := [*plan.failures, *findings.failures]:
        raise UserError("\n".join([*failures, "To leave a claim out, set `claim: false` on its analysis."]))
    named = ((name, finding) for name, points in findings.analyses.items() for finding in points)
    return [
        build_claim(f"{title} {name}", item) for name, item in named if isinstance(item, Comparison)
    ], plan


def _freeze_verdict(verdict: SavedVerdict, title: str, store: Store) -> tuple[list[Claim], StudyPlan]:
    plan = plan_conditions(verdict.conditions, store)
    if plan.failures:
        raise UserError("\n".join(plan.failures))
    _require_finished(plan, "the comparison", "compare")
    arms = {condition.arm: condition for condition in plan.collect_conditions()}
    claims = []
    for arm, effect in verdict.effects.items():
        name = f"{title} {arm}, {BUDGET_LABELS[verdict.budget]}"
        claims.append(Claim.create(name, arms[arm], arms[verdict.leader], effect, "lm_bpb_complete"))
    return claims, plan


def _require_finished(plan: StudyPlan, subject: str, command: str) -> None:
    records = {run.label: run.plan.record for run in plan.runs}
    if missing := [label for label, record in records.items() if not record]:
        raise UserError(
            f"The final test trains nothing, and {subject} lacks: {'; '.join(missing)}. "
            f"Run `lmaudit {command}` with the same overrides first."
        )
    for record in records.values():
        if record and not record.checkpoint_sha256:
            runs.verify_checkpoint(record)


def preview_receipt(frozen: Frozen, store: Store, *, second_pass: bool = False) -> Receipt | None:
    """Return the receipt of `frozen`, if any. Verify the checkpoints without opening the test text."""
    receipt = _find_receipt(frozen, store, second_pass)
    for record, _ in _list_unscored_models(frozen, receipt).values():
        runs.verify_checkpoint(record)
    return receipt


def _list_unscored_models(frozen: Frozen, receipt: Receipt | None) -> dict[str, tuple[RunRecord, Tokenizer]]:
    """Return the models to score. Once a pass has begun, the admissions in `receipt` are final."""
    claims, scored = (receipt.claims, receipt.scores) if receipt else (frozen.claims, {})
    pairs = (pair for claim in claims if not claim.not_admitted for pair in claim.models.values())
    return {model: frozen.models[model] for pair in pairs for model in pair if model not in scored}


def _find_receipt(frozen: Frozen, store: Store, second_pass: bool) -> Receipt | None:
    receipts = read_receipts(store)
    for receipt in receipts:
        if receipt.key == frozen.key:
            return receipt
    for receipt in receipts:
        if not second_pass and receipt.role_sha256 == frozen.corpus.hashes["test"]:
            raise _build_consumed_error(receipt, store)
    return None


def final_test(frozen: Frozen, store: Store, *, second_pass: bool = False) -> Receipt:
    """Score the admitted claims on `test`, or finish their interrupted pass, or return their receipt.

    `second_pass` allows text that was scored before, and labels the receipt.
    """
    state = open_user_state()
    with store.lock("final-test"):
        receipt = preview_receipt(frozen, store, second_pass=second_pass)
        if receipt and receipt.finished:
            with state.lock("scored-test"):
                record_scored_text(receipt, store, state)
            return receipt
        unscored = _list_unscored_models(frozen, receipt)
        if not receipt and not unscored:
            reasons = "\n".join(f"{claim.name}: {claim.not_admitted}." for claim in frozen.claims)
            advice = f"\n{ADMISSION_ADVICE}" if "fitting sample" in reasons else ""
            raise UserError(f"No claim is admitted, so test stays sealed.\n{reasons}{advice}")
        test = open_test(frozen.corpus)
        if receipt and tuple(test.list_document_hashes()) != receipt.document_hashes:
            raise _build_consumed_error(receipt, store)
        detector = ReuseDetector(test)
        if receipt is None:
            detector.check_unused_by_runs(frozen.corpus, store)
            # A round-trip failure after the receipt is written would leave a pass that cannot finish.
            for record, tokenizer in unscored.values():
                encode(tokenizer, test, store)
                if record.spec.tokenizer.is_external:
                    require_unseen(tokenizer, test, frozen.corpus, store)
        with state.lock("scored-test"):
            if receipt is None or not (receipt.scores or receipt.second_pass):
                overlaps = detector.find_earlier_passes(store, state, receipt)
                if overlaps and not second_pass:
                    raise UserError(f"Refused: {overlaps[0]}. {_REUSE_ADVICE}")
                label = {"second_pass": second_pass, "earlier_passes": tuple(overlaps)}
                receipt = (receipt or _create_receipt(frozen, test)).model_copy(update=label)
                receipt.save(store)
            record_scored_text(receipt, store, state)
        with open_progress_bar("Scoring on test", len(unscored), "checkpoint") as bar:
            for model, (record, _) in unscored.items():
                score = runs.score_run(record, test, store)
                receipt.scores[model] = {"lm_bpb": score.lm_bpb, "lm_bpb_complete": score.lm_bpb_complete}
                receipt.document_bits[model] = {
                    "lm_bpb": score.document_bits.tolist(),
                    "lm_bpb_complete": score.complete_document_bits.tolist(),
                }
                receipt.save(store)
                bar.update()
        receipt = receipt.model_copy(update={"finished": datetime.now(UTC)})
        receipt.save(store)
        return receipt


def _create_receipt(frozen: Frozen, test: Partition) -> Receipt:
    documents = ScoredDocuments.from_partition(test, frozen.corpus.spec)
    table = DocumentTable(
        sizes=documents.sizes.tolist(),
        groups=documents.groups.tolist(),
        domains=None if documents.domains is None else documents.domains.tolist(),
        weights=dict(documents.weights) if documents.weights else None,
    )
    return Receipt(
        key=frozen.key,
        claims=tuple(frozen.claims),
        started=datetime.now(UTC),
        role_sha256=frozen.corpus.hashes["test"],
        documents=table,
        test_bytes=test.text_bytes,
        document_hashes=tuple(test.list_document_hashes()),
        versions={name: version(name) for name in ("lmaudit", "torch", "tokenizers")},
    )


def _build_consumed_error(receipt: Receipt, store: Store) -> UserError:
    return UserError(
        f"Refused: {len(receipt.document_hashes):,} of these test documents were used on "
        f"{receipt.started:%Y-%m-%d} for other claims or checkpoints "
        f"({'; '.join(claim.name for claim in receipt.claims)}). "
        f"The receipt is {receipt.get_path(store)}. {_REUSE_ADVICE}"
    )
