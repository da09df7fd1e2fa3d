"""`lmaudit final-test`: show the frozen claims, and with `go=true` score them once on `test`."""

from dataclasses import replace

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from lmaudit.analysis.claims import ADMISSION_ADVICE
from lmaudit.analysis.receipts import read_receipts
from lmaudit.analysis.study import GROUPS
from lmaudit.cli.config import quote_override
from lmaudit.cli.job import Job, Result
from lmaudit.cli.study_config import compose_study, format_command_line, parse_overrides
from lmaudit.comparison.design import Study
from lmaudit.errors import UserError
from lmaudit.report.study.claims import build_checkpoints_table, build_claims_table
from lmaudit.specs.study import FinalTestSpec
from lmaudit.workflows import execute_final_test


def run(job: Job) -> Result:
    spec = job.parse_spec(FinalTestSpec)
    # Hydra numbers a job only in a sweep.
    if not OmegaConf.is_missing(HydraConfig.get().job, "num"):
        raise UserError(
            "Under -m the first job would consume the test text and the others would be refused. "
            "Freeze the studies together: 'study=[headline,baselines]'."
        )
    result = execute_final_test(_compose_studies(job, spec), spec, job.store)
    view = build_claims_table(result.claims, result.receipt).build_view()
    if result.state == "finished":
        view += [f"Tables: {result.tables_directory}", f"Receipt: {result.receipt_path}"]
        return Result(result.summary(), view)
    if result.receipt:
        message = "A pass was interrupted. To finish it:"
    elif spec.second_pass:
        message = "The result will be labelled as a second pass. To score these claims:"
    elif read_receipts(job.store):
        message = "An earlier pass had other test text. If the texts overlap, this is refused:"
    else:
        message = "test is still sealed. To use it for these claims:"
    if not result.receipt and any("fitting sample" in (claim.not_admitted or "") for claim in result.claims):
        view.append(ADMISSION_ADVICE)
    checkpoints = build_checkpoints_table(result.claims).build_view()
    return Result(result.summary(), [*checkpoints, *view, message, format_command_line(job, ["go=true"])])


def _compose_studies(job: Job, spec: FinalTestSpec) -> list[Study]:
    """Return the studies that `study` names. With `folders`, the default study is left out."""
    overrides = parse_overrides(job)
    names = overrides.get("study")
    if isinstance(names, list):
        base = replace(job, overrides=tuple(item for item in job.overrides if not item.startswith("study=")))
        return [compose_study(base.with_overrides([quote_override("study", str(name))])) for name in names]
    if names is not None or not spec.folders:
        return [compose_study(job)]
    if unused := [key for key in overrides if key.partition(".")[0] in (*GROUPS, "study")]:
        raise UserError(
            f"{unused[0]} would have no effect: what is in folders is frozen as it was run. "
            "Leave the override out, or add study=NAME."
        )
    return []
