"""`lmaudit check`: find a tokenizer's faults before a model is trained with it."""

from lmaudit.cli.job import Job, Result
from lmaudit.cli.source import build_source_tokenizer
from lmaudit.health.pipeline import check_built_tokenizer
from lmaudit.report.check import build_check_view, write_check
from lmaudit.specs import CorpusSpec, Spec
from lmaudit.specs.check import CheckSpec
from lmaudit.tokenization import open_corpus


class Settings(Spec):
    source: str | None


def run(job: Job) -> Result:
    spec = job.parse_spec(CheckSpec)
    corpus = open_corpus(job.parse_spec(CorpusSpec).with_train_bytes(spec.sample_bytes), job.store)
    built = build_source_tokenizer(job, job.parse_spec(Settings).source, corpus)
    check = check_built_tokenizer(built, corpus, spec, job.store)
    paths = write_check(check, job.store.root / "check" / check.key)
    failed = ", ".join(
        f"{name} ({finding.count:,})" for name, finding in check.findings.items() if name in check.failed
    )
    return Result(
        check.summary() | paths,
        [*build_check_view(check), f"Report: {paths['report']}"],
        f"The check failed under fail_on: {failed}." if failed else None,
    )
