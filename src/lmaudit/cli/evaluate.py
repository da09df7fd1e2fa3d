"""`lmaudit evaluate`: score a finished run or a pretrained model on other text."""

from lmaudit.cli.job import Job, Result
from lmaudit.errors import UserError
from lmaudit.progress import format_bytes
from lmaudit.report.terminal import build_terminal_table
from lmaudit.runs.evaluation import evaluate_models
from lmaudit.specs.evaluate import EvaluateSpec
from lmaudit.tokenization import open_corpus

MAX_DOMAIN_ROWS = 12


def run(job: Job) -> Result:
    spec, tokenizer = job.parse_spec(EvaluateSpec), job.config["tokenizer"]
    if class_path := tokenizer.get("class_path"):
        spec = spec.replace(allow_classes=[*spec.allow_classes, class_path])
    elif unused := [item for item in job.overrides if item.startswith(("tokenizer=", "tokenizer."))]:
        raise UserError(f"{unused[0]} would have no effect: each model has its own tokenizer. Leave it out.")
    evaluation = evaluate_models(spec, open_corpus(job.corpus_spec, job.store), job.store)
    domains = sorted(evaluation.domains, key=lambda name: -evaluation.domains[name].weight)
    rows = []
    for model in evaluation.models:
        setup, score = model.setup, model.score
        windows = f"{setup.context:,}" + (f", stride {setup.eval_stride:,}" if setup.eval_stride else "")
        totals = f"{score.lm_bpb:.4f}", f"{score.lm_bpb_complete:.4f}", format_bytes(score.text_bytes)
        rows.append((model.name, *totals, windows + ", BOS" * setup.add_bos))
        rows += [
            (f"  {name}", f"{row.lm_bpb:.4f}", f"{row.lm_bpb_complete:.4f}", format_bytes(row.val_bytes), "")
            for name, row in model.domains.items()
            if name in domains[:MAX_DOMAIN_ROWS]
        ]
    notes = [*evaluation.warnings]
    if len(domains) > MAX_DOMAIN_ROWS:
        notes.append(f"These are {MAX_DOMAIN_ROWS} of {len(domains):,} domains; json=true lists all.")
    notes += [
        f"Tokens of {model.name}: {model.token_table}" for model in evaluation.models if spec.token_bits
    ]
    table = build_terminal_table(["model", "lm_bpb", "lm_bpb_complete", "scored on", "context"], rows)
    return Result(evaluation.summary(), [table, *notes])
