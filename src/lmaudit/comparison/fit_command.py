"""The command that fits a comparison's leading tokenizer on all of the user's fitting text."""

import re
import shlex

from lmaudit.comparison.pipeline import Answer
from lmaudit.specs import CorpusSpec, RunSpec, TokenizerSpec
from lmaudit.specs.overrides import format_value


def format_fit_command(answer: Answer) -> str | None:
    """Return the `lmaudit fit` command of the forecast's leader, or None if lmaudit does not fit it."""
    run = answer.plan.config.arms[answer.forecast.leader]
    if run.tokenizer.kind == "custom" or not run.tokenizer.is_fitted:
        return None
    return format_production_command("fit", run)


def format_production_command(command: str, run: RunSpec) -> str:
    """Return `lmaudit COMMAND` for the tokenizer of `run`, fitted on all the text that is not held out."""
    corpus = run.corpus
    if corpus.kind != "presplit":
        # The two roles are adjacent ranges of split hashes, so the held-out text stays the same.
        shares = {"tok_fit": round(corpus.shares.tok_fit + corpus.shares.lm_train, 12), "lm_train": 0}
        corpus = corpus.replace(shares=shares)
    overrides = [
        *_list_overrides(corpus, "files"),
        *_list_overrides(run.tokenizer.replace(fit_bytes="all"), "raw"),
    ]
    return shlex.join(["lmaudit", command, *overrides])


def _list_overrides(spec: CorpusSpec | TokenizerSpec, default_preset: str) -> list[str]:
    """Return the overrides that select `spec`, from the shipped preset of its name or kind if possible."""
    name = re.split("[@#]", spec.name)[0]
    # The preset `extend` is not valid without a source.
    preset = next(
        (item for item in (name, spec.kind) if item in {*spec.presets()} - {"extend"}), default_preset
    )
    base = spec.preset(preset).model_dump(mode="json")
    overrides = [f"{spec.group}={preset}"]
    for field, value in spec.model_dump(mode="json", exclude={"name"}).items():
        if isinstance(base.get(field), dict):
            changed = {f"{field}.{key}": item for key, item in value.items() if item != base[field].get(key)}
        else:
            changed = {} if value == base.get(field) else {field: value}
        prefix = "" if field in base else "++"
        overrides += [f"{prefix}{spec.group}.{key}={format_value(item)}" for key, item in changed.items()]
    return overrides
