"""`lmaudit mdl`: the description length along a whole merge path, or along those of a study."""

from lmaudit.cli.job import Job, Result
from lmaudit.errors import UserError
from lmaudit.intrinsic.mdl import analyse_mdl, require_merge_path
from lmaudit.report.mdl import WHICH_SIZE, build_mdl_table, write_mdl
from lmaudit.specs import CorpusSpec, TokenizerSpec
from lmaudit.store import compute_cache_key
from lmaudit.tokenization import draw_fitting_sample, open_corpus
lazy from lmaudit.cli.study_config import compose_study


def run(job: Job) -> Result:
    store, paths = job.store, _list_merge_paths(job)
    for tokenizer, _ in paths:
        require_merge_path(tokenizer)
    corpora = {spec: open_corpus(spec, store) for spec in dict.fromkeys(spec for _, spec in paths)}
    # A `fit_bytes` that exceeds `tok_fit` is refused before any fit.
    for tokenizer, spec in paths:
        draw_fitting_sample(tokenizer, corpora[spec])
    analyses = [analyse_mdl(tokenizer, corpora[spec], store) for tokenizer, spec in paths]

    directory = (
        store.root
        / "mdl"
        / compute_cache_key({"paths": [[analysis.name, analysis.key] for analysis in analyses]})
    )
    files = write_mdl(analyses, directory)
    rows = [
        analysis.summary() | {"curve": curve}
        for analysis, curve in zip(analyses, files.pop("curves"), strict=True)
    ]
    lines = [
        *build_mdl_table(analyses).build_view(),
        WHICH_SIZE,
        "The replayed counts equal those from encoding again, at "
        + "; ".join(", ".join(f"{size:,}" for size in analysis.checked_vocabs) for analysis in analyses)
        + " types.",
        *(f"Curve: {row['curve']}" for row in rows),
        f"Figure: {files['figure']}",
        f"Report: {files['report']}",
    ]
    return Result((rows[0] if len(rows) == 1 else {}) | {"rows": rows} | files, lines)


def _list_merge_paths(job: Job) -> list[tuple[TokenizerSpec, CorpusSpec]]:
    """Return the (tokenizer, corpus) specs of `job`, or of each condition of its study."""
    if not job.config["study"]["arms"]:
        if any(override.startswith("study.") for override in job.overrides):
            raise UserError("The study settings need a study. Add study=mdl.")
        return [(job.parse_spec(TokenizerSpec).labelled(), job.corpus_spec)]
    runs = ((condition.arm, condition.runs[0]) for condition in compose_study(job).conditions)
    return [(run.tokenizer.replace(name=arm), run.capped_corpus) for arm, run in runs]
