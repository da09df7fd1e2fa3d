"""Infer the design of runs that no study describes, such as those of a `-m` sweep, and analyse them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from lmaudit.analysis.effects import compare, have_identical_ids, measure_comparison
from lmaudit.analysis.excess import excess_risk
from lmaudit.analysis.findings import Finding, Findings
from lmaudit.analysis.study import format_value
from lmaudit.analysis.sweep import vocab_sweep
from lmaudit.analysis.variance import SampleVariance, list_sample_variances
from lmaudit.comparison.arms import (
    build_arm_key,
    build_identical_ids_error,
    format_arm_name,
    group_by,
    group_into_arms,
)
from lmaudit.comparison.design import Measured, restrict_to_shared_seeds
from lmaudit.runs import RunRecord
from lmaudit.specs import ModelSpec, TokenizerSpec
from lmaudit.specs.study import Excess, Sweep, flatten_settings

MAX_ALL_PAIRS = 4
"""Up to this many tokenizers, every pair is compared. With more, each is compared with the best."""
_VOCAB_SIZE = "tokenizer.vocab_size"
_get_model_label = cache(ModelSpec.label.fget)  # type: ignore[attr-defined]
_get_labelled_tokenizer = cache(TokenizerSpec.labelled)


def analyse_records(records: Sequence[RunRecord]) -> Findings:
    """Pair runs with equal text and protocol on the seeds that they share.

    The two sides of a pair differ in exactly one of tokenizer, model, optimizer and precision.
    """
    conditions, variances = _infer_conditions(records), list_sample_variances(records)
    findings: list[tuple[str, Finding]] = []
    failures = []
    for arms in group_by(conditions, lambda condition: condition.records[0].setting).values():
        for name, first, second in _list_pairs(arms):
            if have_identical_ids(first, second) and not _share_a_run(first, second):
                failures.append(f"Analysis '{name}': {build_identical_ids_error(first.label, second.label)}")
            elif not _share_a_run(first, second):
                findings.append((name, compare(first, second, variances)))
        findings += _analyse_families(arms, variances)
    for field in ("model", "optimizer", "precision"):
        for group in group_by(conditions, partial(_build_group_key, excluded_field=field)).values():
            arms = [
                Measured(arm=c.format_point(), point={"tokenizer": c.arm}, records=c.records) for c in group
            ]
            findings += [(name, measure_comparison(*pair)) for name, *pair in _list_pairs(arms)]
    by_name = group_by(findings, lambda finding: finding[0])
    description = (
        "The finished runs in this directory. Two conditions are compared on the seeds that both have. Among "
        f"more than {MAX_ALL_PAIRS}, each is compared with the best, which biases the gaps in its favour."
    )
    analyses = {name: [finding for _, finding in items] for name, items in by_name.items()}
    return Findings("runs", description, conditions, analyses, failures)


def _share_a_run(first: Measured, second: Measured) -> bool:
    """One tokenizer's arm and its resampled arm have their first replicate in common."""
    return bool({run.key for run in first.records} & {run.key for run in second.records})


def _infer_conditions(records: Sequence[RunRecord]) -> list[Measured]:
    """Return a condition for each arm in each setting, named by the settings that distinguish it."""
    by_setting = group_by(sorted(records, key=_build_sort_key), lambda record: record.setting)
    settings = {key: group_into_arms(runs) for key, runs in _drop_checkpoints(by_setting).items()}
    setting_labels = [_label_settings(arms[0]) for arms in settings.values()]
    arm_labels = {key: list(map(_label_settings, arms)) for key, arms in settings.items()}
    arm_keys = _select_keys([labels for arms in arm_labels.values() for labels in arms], of_tokenizer=True)
    points = _build_names(setting_labels, _select_keys(setting_labels, of_tokenizer=False), list(settings))
    conditions = []
    for (key, arms), point in zip(settings.items(), points, strict=True):
        names = _build_names(arm_labels[key], arm_keys, [arm[-1].segmentation for arm in arms])
        conditions += [
            Measured(arm=name, point={"setting": point} if point else {}, records=tuple(arm))
            for name, arm in zip(names, arms, strict=True)
        ]
    return conditions


def _drop_checkpoints(by_setting: Mapping[str, list[RunRecord]]) -> dict[str, list[RunRecord]]:
    """Drop each setting whose results are all `also_steps` checkpoints of longer runs.

    `compare` stores up to nine of those for each run, at parts of each budget.
    """
    by_training = group_by((run for runs in by_setting.values() for run in runs), lambda run: run.key)
    checkpoints = set()
    for key, results in by_training.items():
        protocols = [result.spec.protocol for result in results]
        last_step = max(protocol.steps for protocol in protocols)
        checkpoints |= {(key, step) for item in protocols for step in item.also_steps if step < last_step}
    return {
        setting: runs
        for setting, runs in by_setting.items()
        if any((run.key, run.spec.protocol.steps) not in checkpoints for run in runs)
    }


def _build_sort_key(record: RunRecord) -> tuple[Any, ...]:
    spec, tokenizer = record.spec, record.spec.tokenizer
    setting = (spec.corpus.name, record.body_parameters, spec.protocol.steps, record.setting)
    sizes = (tokenizer.numeric_fit_bytes or record.fit_bytes, record.vocab_size)
    return -record.algorithm_version, *setting, tokenizer.name, *sizes, tokenizer.sample


def _label_settings(arm: Sequence[RunRecord]) -> dict[str, str]:
    """Return a label for each setting of `arm`, the most informative first. Domain names are left out."""
    record, tokenizer = arm[0], arm[0].spec.tokenizer
    excluded: Any = {"seed": True, "trainer": True, "protocol": {"also_steps"}}
    excluded["corpus"] = {"sources", "weights", "fit_weights"}
    fields = flatten_settings(record.spec.model_dump(exclude=excluded)) | {
        "tokenizer.name": _get_labelled_tokenizer(tokenizer).name,
        "tokenizer.fit_bytes": tokenizer.numeric_fit_bytes or record.fit_bytes,
        "model.name": _get_model_label(record.spec.model),
        "precision": record.precision,
        "algorithm": record.algorithm_version,
    }
    first = ["algorithm", "precision", "corpus.name", "model.name", "protocol.steps", "optimizer.name"]
    labels = {key: format_value(key.removesuffix(".name"), fields[key]) for key in [*first, *fields]}
    labels[_VOCAB_SIZE] = str(tokenizer.vocab_size if tokenizer.has_configured_size else record.vocab_size)
    if len({run.segmentation for run in arm}) > 1:
        labels["tokenizer.sample"] = "resampled"
    return labels if record.fit_bytes else labels | {"tokenizer.fit_bytes": "", "tokenizer.sample": ""}


def _select_keys(labels: Sequence[Mapping[str, str]], *, of_tokenizer: bool) -> list[str]:
    """Return few settings, of the tokenizer or of the rest, that distinguish as many `labels` as all do."""

    def count_distinct(keys: Sequence[str]) -> int:
        return len({tuple(map(item.get, keys)) for item in labels})

    keys = ["tokenizer.name"] if of_tokenizer else []
    for key in dict.fromkeys(key for item in labels for key in item):
        if key.startswith("tokenizer.") == of_tokenizer and count_distinct([*keys, key]) > count_distinct(
            keys
        ):
            keys.append(key)
    return keys


def _build_names(
    labels: Sequence[Mapping[str, str]], keys: Sequence[str], hashes: Sequence[str]
) -> list[str]:
    """Join the labels of `keys`. `hashes` distinguish equal names, such as those of an edited file."""
    names = []
    for item in labels:
        parts = [item.get(key) for key in keys if key != _VOCAB_SIZE]
        if _VOCAB_SIZE in keys:
            name = item["tokenizer.name"].replace(f"@{item[_VOCAB_SIZE]}", "")
            parts[0] = format_arm_name(name, item[_VOCAB_SIZE])
        names.append(" ".join(filter(None, parts)))
    return [
        name if names.count(name) == 1 else f"{name} #{digest[:6]}".strip()
        for name, digest in zip(names, hashes, strict=True)
    ]


def _list_pairs(arms: Sequence[Measured]) -> Iterator[tuple[str, Measured, Measured]]:
    best = min(arms, key=Measured.mean)
    with_best = ((arm, best) for arm in arms if arm is not best)
    for pair in itertools.combinations(arms, 2) if len(arms) <= MAX_ALL_PAIRS else with_best:
        if paired := restrict_to_shared_seeds(pair):
            yield f"{pair[0].arm} vs {pair[1].arm}", paired[0], paired[1]


def _build_group_key(condition: Measured, excluded_field: str) -> tuple[Any, ...]:
    """Return a key that is equal for conditions that differ only in `excluded_field`."""
    run = condition.records[0]
    spec, window = run.spec, {"name", "context", "batch_size"}
    fields = {
        "model": spec.model.model_dump_json(exclude=window),
        "optimizer": spec.optimizer.model_dump_json(exclude={"name"}),
        "precision": run.precision,
        "protocol": spec.protocol.model_dump_json(exclude={*window, "also_steps", "train_bytes"}),
        "text": (run.partitions["lm_train"], run.partitions["lm_val"], str(spec.corpus.weights)),
    }
    del fields[excluded_field]
    return (
        run.algorithm_version,
        condition.arm,
        run.segmentation,
        spec.context,
        spec.batch_size,
        *fields.values(),
    )


def _analyse_families(
    arms: Sequence[Measured], variances: Sequence[SampleVariance]
) -> Iterator[tuple[str, Finding]]:
    """Yield the sweeps, excess curves and variance components within one setting."""
    for label, family in _find_families(arms, "vocab_size").items():
        yield "sweep", vocab_sweep(family, Sweep().tolerance, label)
    for label, family in _find_families(arms, "fit_bytes").items():
        yield "excess", excess_risk({family[0].tokenizer.name: family}, Excess().tolerance, label, variances)
    by_tokenizer = {(arm.records[0].setting, arm.records[0].segmentation): arm for arm in arms}
    for variance in variances:
        first = variance.samples[0].records[0]
        if arm := by_tokenizer.get((first.setting, first.segmentation)):
            yield "variance", replace(variance, grid_label=f"samples like {arm.label}")


def _find_families(arms: Sequence[Measured], field: str) -> dict[str, list[Measured]]:
    """Return the sets of three or more arms that differ only in `field`, on their shared seeds."""
    families: dict[str, list[Measured]] = {}
    fitted = (arm for arm in arms if arm.fit_bytes)
    for family in group_by(
        fitted, lambda arm: (build_arm_key(arm.records[0], field), arm.records[-1].spec.tokenizer.sample)
    ).values():
        if len({getattr(arm, field) for arm in family}) > 2 and (paired := restrict_to_shared_seeds(family)):
            label = ", ".join(
                filter(None, [family[0].tokenizer.name.partition("@")[0], family[0].format_point()])
            )
            families[f"like {family[0].label}" if label in families else label] = paired
    return families
