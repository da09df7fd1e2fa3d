"""One function for each of `compare`, `search`, `study`, `report` and `final-test`, for both interfaces."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lmaudit import runs
from lmaudit.analysis.adhoc import analyse_records
from lmaudit.analysis.claims import Claim
from lmaudit.analysis.execution import run_study
from lmaudit.analysis.final_test import final_test, freeze, preview_receipt
from lmaudit.analysis.findings import Findings
from lmaudit.analysis.handover import Agreement, compare_results, load_rerun, save_results
from lmaudit.analysis.receipts import Receipt
from lmaudit.comparison.design import Study
from lmaudit.comparison.execution import Launcher
from lmaudit.comparison.pipeline import Answer, ComparisonPlan, read_answer, train_comparison
from lmaudit.comparison.verdict import SavedVerdict
from lmaudit.design_search.pipeline import SearchPlan, SearchResult, run_search
from lmaudit.errors import UserError
from lmaudit.lm.distributed import is_main_process
from lmaudit.report.comparison.page import write_comparison
from lmaudit.report.search import write_search
from lmaudit.report.study.ablations import build_agreement_table
from lmaudit.report.study.claims import build_claims_table
from lmaudit.report.study.page import write_study
from lmaudit.report.writer import Report
from lmaudit.specs import LoggerSpec
from lmaudit.specs.study import FinalTestSpec, RerunSpec
from lmaudit.store import Store
from lmaudit.tokenization.kinds.custom import require_named_classes


def execute_comparison(
    plan: ComparisonPlan,
    logger: LoggerSpec,
    launch: Launcher | None = None,
    format_command: Callable[[Sequence[str]], str] | None = None,
) -> tuple[Answer, Report] | None:
    """Train, decide, and save the verdict and the report. Other ranks only train, and get None."""
    training = train_comparison(plan, logger, launch)
    if not is_main_process():
        return None
    answer = read_answer(plan, training)
    report = _save_comparison(answer, format_command)
    _log_tables("compare", report, logger, plan.store)
    return answer, report


def _save_comparison(answer: Answer, format_command: Callable[[Sequence[str]], str] | None = None) -> Report:
    study, store = answer.plan.study, answer.plan.store
    save_results(study, answer.conditions, study.save(store), store)
    return write_comparison(answer, answer.save(), format_command)


def execute_search(
    plan: SearchPlan, logger: LoggerSpec, launch: Launcher | None = None
) -> tuple[SearchResult, dict[str, Path]]:
    """Search, and return the result with the paths of its reports. Only the main process writes them."""
    result, paths = run_search(plan, logger, launch), {}
    if is_main_process():
        paths["report"] = write_search(result, plan.planner.store.root / "studies" / f"search-{plan.key[:8]}")
        if answer := result.confirmation:
            paths["confirmation_report"] = _save_comparison(answer).page
    return result, paths


def execute_study(
    study: Study, store: Store, logger: LoggerSpec, launch: Launcher | None = None, command: str = ""
) -> tuple[Findings, Report | None]:
    """Train, analyse, and save `study.json` and the report. Only the main process writes a report."""
    findings = run_study(study, store, logger, launch)
    if not is_main_process():
        return findings, None
    if not findings.conditions and not findings.analyses:
        raise UserError("\n".join(findings.failures))
    assert findings.study
    directory = findings.study.save(store)
    save_results(findings.study, findings.conditions, directory, store)
    report = write_study(findings, directory, command)
    _log_tables(findings.name, report, logger, store)
    return findings, report


@dataclass(frozen=True)
class Rerun:
    findings: Findings
    report: Report | None
    agreements: Sequence[Agreement]
    """One for each saved run."""

    @property
    def agrees(self) -> bool:
        return all(item.status in ("identical", "agrees") for item in self.agreements)


def execute_rerun(
    spec: RerunSpec,
    overrides: Mapping[str, Any],
    store: Store,
    logger: LoggerSpec,
    launch: Launcher | None = None,
    command: str = "",
) -> Rerun:
    """Run the study in the directory `spec.rerun`, and compare the scores with those saved there."""
    study, saved = load_rerun(spec, overrides, store)
    findings = run_study(study, store, logger, launch)
    agreements = compare_results(study, saved, findings.conditions, spec.tolerance)
    if not is_main_process():
        return Rerun(findings, None, agreements)
    # The original can have the same key, and its saved scores must not be replaced.
    directory = store.root / "studies" / f"{Path(str(spec.rerun)).resolve().name}-rerun"
    report = write_study(findings, directory, command, [build_agreement_table(agreements, spec.tolerance)])
    _log_tables(findings.name, report, logger, store)
    return Rerun(findings, report, agreements)


def execute_report(store: Store, logger: LoggerSpec, command: str = "") -> tuple[Findings, Report]:
    """Analyse the finished runs in `store`, and write `report/`."""
    if not (records := runs.read_records(store)):
        raise UserError(
            f"{store.root} holds no finished run. Set output_dir to the directory that has them, "
            "or train some: lmaudit train -m tokenizer=raw,gpt2 seed=0,1,2"
        )
    findings = analyse_records(records)
    report = write_study(findings, store.root / "report", command)
    _log_tables(findings.name, report, logger, store)
    return findings, report


def _log_tables(name: str, report: Report, logger: LoggerSpec, store: Store) -> None:
    tables = {table.name: ([column.name for column in table.columns], table.rows) for table in report.tables}
    runs.log_tables(name, tables, logger, store)


@dataclass(frozen=True)
class FinalTest:
    """The frozen claims, with their results on `test` once the pass is finished."""

    key: str
    claims: Sequence[Claim]
    second_pass: bool
    receipt: Receipt | None
    receipt_path: Path | None
    tables_directory: Path | None

    @property
    def state(self) -> str:
        return "frozen" if not self.receipt else "finished" if self.receipt.finished else "interrupted"

    def summary(self) -> dict[str, Any]:
        return {
            "state": self.state,
            "key": self.key,
            "second_pass": self.second_pass,
            "earlier_passes": list(self.receipt.earlier_passes) if self.receipt else [],
            "claims": list(map(self._summarize_claim, self.claims)),
            "receipt": self.receipt_path,
        }

    def _summarize_claim(self, claim: Claim) -> dict[str, Any]:
        receipt = self.receipt
        test = receipt.measure_effect(claim) if receipt else None
        complete = receipt.measure_effect(claim, "lm_bpb_complete") if receipt else None
        return claim.model_dump(mode="json", exclude={"not_admitted"}) | {
            "statement": claim.statement,
            "admitted": not claim.not_admitted,
            "reason": claim.not_admitted,
            "test": test and asdict(test),
            "test_complete": complete and asdict(complete),
            "test_domains": receipt.summarize_domains(claim) if receipt else {},
            "test_bytes": receipt and receipt.test_bytes,
            "confirmed": receipt.is_confirmed(claim) if receipt else None,
            "failed": receipt.list_failed_checks(claim) if receipt else None,
        }


def execute_final_test(studies: Sequence[Study], spec: FinalTestSpec, store: Store) -> FinalTest:
    """Freeze the claims of `studies` and of `spec.folders`. With `spec.go`, score them on `test`."""
    saved = [SavedVerdict.find(directory) or Study.load(directory) for directory in spec.folders]
    if untuned := [study.name for study in studies if study.needs_tuning]:
        raise UserError(
            f"The runs of study '{untuned[0]}' depend on its tuning. Run it, and give its directory: "
            "folders=[DIR]."
        )
    stored_runs = (run for item in saved for condition in item.conditions for run in condition.runs)
    require_named_classes((run.tokenizer for run in stored_runs), spec.allow_classes)
    frozen = freeze([*studies, *saved], store)
    receipt = (final_test if spec.go else preview_receipt)(frozen, store, second_pass=spec.second_pass)
    if receipt is None:
        return FinalTest(frozen.key, frozen.claims, spec.second_pass, None, None, None)
    directory = None
    if receipt.finished:
        directory = store.root / "studies" / f"final-test-{receipt.key[:8]}"
        build_claims_table(receipt.claims, receipt).save(directory)
    return FinalTest(
        frozen.key, receipt.claims, receipt.second_pass, receipt, receipt.get_path(store), directory
    )
