"""Make a study's directory self-contained, and rerun one: its tokenizers, hashes, precision and scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from lmaudit.comparison.design import Measured, Study
from lmaudit.errors import UserError
from lmaudit.runs import Planner, RunRecord
from lmaudit.runs.integrity import TOKENIZER
from lmaudit.specs import RunSpec, TokenizerSpec, TrainerSpec
from lmaudit.specs.study import RerunSpec, flatten_settings
from lmaudit.store import Store, hash_file, write_atomically, write_text
from lmaudit.tokenization import import_tokenizer
from lmaudit.tokenization.kinds.custom import require_named_classes

RESULTS_FILE = "results.json"
_ROLES = ("tok_fit", "tok_val", "lm_train", "lm_val")


class SavedResult(BaseModel):
    lm_bpb: float
    lm_bpb_complete: float
    precision: str
    algorithm_version: int
    hardware: str
    versions: dict[str, str]
    partitions: dict[str, str]
    tokenizer_sha256: str
    tokenizer_file: str
    """Relative to the study's directory."""
    source_file: str | None = None
    """The existing tokenizer that it was read or extended from."""


class SavedResults(BaseModel):
    format_version: Literal[1] = 1
    conditions: list[dict[int, SavedResult]]
    """In the order of `study.json`: the finished runs, by seed."""


def save_results(study: Study, conditions: Sequence[Measured], directory: Path, store: Store) -> None:
    """Write `results.json` and `tokenizers/` in the directory of `study`."""

    def copy_tokenizer(path: Path, sha256: str) -> str:
        name = f"tokenizers/{sha256[:12]}/{path.name}"
        if not (directory / name).exists() or hash_file(directory / name) != sha256:
            with write_atomically(directory / name) as temporary_path:
                path.copy(temporary_path)
        return name

    def describe_result(record: RunRecord) -> SavedResult:
        path = next((record.run_dir / TOKENIZER).iterdir())
        result = SavedResult(
            **record.model_dump(include=set(SavedResult.model_fields)),
            tokenizer_file=copy_tokenizer(path, record.tokenizer_sha256),
        )
        if (spec := record.spec.tokenizer).source:
            base = TokenizerSpec.preset("pretrained", source=spec.source, pattern=spec.pattern)
            source = import_tokenizer(base, store)
            result.source_file = copy_tokenizer(source.path, source.sha256)
        return result

    records = {condition.label: condition.records for condition in conditions}
    results = [
        {record.spec.seed: describe_result(record) for record in records.get(condition.label, ())}
        for condition in study.conditions
    ]
    write_text(directory / RESULTS_FILE, SavedResults(conditions=results).model_dump_json(indent=1))


def load_rerun(
    spec: RerunSpec, overrides: Mapping[str, Any], store: Store
) -> tuple[Study, list[dict[int, SavedResult]]]:
    """Return the study in `spec.rerun` as it can run here, and its saved results. Verify the text."""
    directory = Path(str(spec.rerun)).expanduser().resolve()
    if not (directory / RESULTS_FILE).exists() and (directory.parent / RESULTS_FILE).exists():
        directory = directory.parent  # The report of a comparison is inside its study's directory.
    study = Study.load(directory)
    try:
        saved = SavedResults.model_validate_json((directory / RESULTS_FILE).read_bytes()).conditions
    except FileNotFoundError, ValidationError:
        saved = []
    if len(saved) != len(study.conditions):
        raise UserError(
            f"{directory / RESULTS_FILE} is missing or damaged. Repeating the study's command where it was "
            "run writes that file, and trains nothing."
        )
    overrides = flatten_settings(overrides)
    if unused := [name for name in overrides if not name.startswith(("corpus.", "trainer."))]:
        raise UserError(
            f"{unused[0]} cannot be changed in a rerun. Only the corpus.* settings that locate the text, and "
            "trainer.* settings, can."
        )
    require_named_classes(
        (run.tokenizer for item in study.conditions for run in item.runs), spec.allow_classes
    )
    planner, conditions = Planner(store), []
    for condition, results in zip(study.conditions, saved, strict=True):
        runs = [_localize_run(run, results.get(run.seed), directory, overrides) for run in condition.runs]
        for run in runs:
            if run.seed in results:
                _verify_text(run, results[run.seed], planner)
        conditions.append(condition.model_copy(update={"runs": tuple(runs)}))
    return study.model_copy(update={"conditions": tuple(conditions)}), saved


def _localize_run(
    run: RunSpec, result: SavedResult | None, directory: Path, overrides: Mapping[str, Any]
) -> RunSpec:
    """Keep the precision, leave the devices to this machine, and read tokenizers from `directory`."""
    trainer = TrainerSpec.parse({"name": "auto", "precision": result.precision if result else "auto"})
    changes: dict[str, Any] = {"corpus": {}, "trainer": {}, "tokenizer": {}}
    for name, value in overrides.items():
        *parents, field = name.split(".")
        node = changes
        for parent in parents:
            node = node.setdefault(parent, {})
        node[field] = value
    if result and result.source_file:
        changes["tokenizer"] = {"source": _find_file(directory, result.source_file), "pattern": None}
    elif result and run.tokenizer.kind == "custom":
        changes["tokenizer"] = {"stored_file": _find_file(directory, result.tokenizer_file)}
    return run.model_copy(update={"trainer": trainer}).replace(**changes)


def _find_file(directory: Path, name: str) -> str:
    path = directory / name
    if not path.is_file() or not hash_file(path).startswith(path.parent.name):
        raise UserError(f"{path} is missing or damaged. Copy the study's whole directory again.")
    return str(path)


def _verify_text(run: RunSpec, result: SavedResult, planner: Planner) -> None:
    advice = "Set corpus.path (for a mixture, corpus.sources.NAME.path) to your copy of the study's text."
    try:
        hashes = planner.corpus(run.capped_corpus).hashes
    except UserError as error:
        raise UserError(f"{error}\n{advice}") from None
    if roles := [role for role in _ROLES if hashes[role] != result.partitions[role]]:
        raise UserError(
            f"This is not the study's text: the hashes of {', '.join(roles)} differ, so nothing was trained. "
            + advice
        )


@dataclass(frozen=True)
class Agreement:
    """One run's saved score and its score here."""

    condition: str
    seed: int
    saved_lm_bpb: float
    lm_bpb: float | None
    status: Literal["identical", "agrees", "differs", "failed"]
    changes: str
    """What differs between the two runs' environments."""


def compare_results(
    study: Study, saved: Sequence[Mapping[int, SavedResult]], conditions: Sequence[Measured], tolerance: float
) -> list[Agreement]:
    records = {(item.label, record.spec.seed): record for item in conditions for record in item.records}
    agreements = []
    for condition, results in zip(study.conditions, saved, strict=True):
        for seed, result in results.items():
            if (record := records.get((condition.label, seed))) is None:
                agreements.append(Agreement(condition.label, seed, result.lm_bpb, None, "failed", ""))
                continue
            error = max(
                abs(record.lm_bpb - result.lm_bpb), abs(record.lm_bpb_complete - result.lm_bpb_complete)
            )
            status: Any = "identical" if error == 0 else "agrees" if error <= tolerance else "differs"
            changes = _describe_changes(result, record)
            agreements.append(Agreement(condition.label, seed, result.lm_bpb, record.lm_bpb, status, changes))
    return agreements


def _describe_changes(result: SavedResult, record: RunRecord) -> str:
    before, after = (
        {"precision": run.precision, "algorithm": run.algorithm_version, "hardware": run.hardware}
        | {"tokenizer": run.tokenizer_sha256[:12], **run.versions}
        for run in (result, record)
    )
    return "; ".join(
        f"{name} {value} -> {after.get(name)}" for name, value in before.items() if after.get(name) != value
    )
