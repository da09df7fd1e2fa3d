"""An arm's identity, name and replicates, and the rule for which runs may be paired."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from lmaudit.errors import UserError
from lmaudit.runs import RunRecord
from lmaudit.specs import RunSpec


def group_by[T, K](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return `items` by `key`, in the order in which the keys first appear."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def format_arm_name(name: str, vocab_size: int | str) -> str:
    """Return the name of the tokenizer `name` at one of several vocabulary sizes."""
    return f"{name}@{vocab_size}"


def build_replicate(run: RunSpec, seed: int, *, resample: bool) -> RunSpec:
    """Return `run` with `seed`. With `resample`, the fitting sample is offset by `seed` too."""
    tokenizer = run.tokenizer.replace(sample=run.tokenizer.sample + seed) if resample else run.tokenizer
    return run.model_copy(update={"seed": seed, "tokenizer": tokenizer})


def build_arm_key(record: RunRecord, excluded_field: str = "sample") -> tuple[str, str]:
    """Return an arm's identity: its fitting text, and its tokenizer spec without `excluded_field`."""
    spec = record.spec.tokenizer.model_dump_json(exclude={"name", excluded_field})
    return record.partitions["tok_fit"], spec


def list_replicate_series(records: Iterable[RunRecord]) -> list[list[RunRecord]]:
    """Return every way to read some of `records`, which share a setting, as the replicates of one arm.

    A series has one tokenizer under several seeds, or else one arm whose sample follows its seed, as in
    `build_replicate`. Each is in order of seed, and those with one tokenizer come first.
    """
    records = list(records)
    fitted = (record for record in records if record.fit_bytes)
    fixed = group_by(records, lambda record: record.segmentation)
    resampled = group_by(fitted, lambda run: (build_arm_key(run), run.spec.tokenizer.sample - run.spec.seed))
    series = ({run.spec.seed: run for run in runs} for runs in (*fixed.values(), *resampled.values()))
    return [[by_seed[seed] for seed in sorted(by_seed)] for by_seed in series]


def group_into_arms(records: Sequence[RunRecord]) -> list[list[RunRecord]]:
    """Cover `records`, which share a setting, with the longest series. Arms keep the order of `records`."""

    def get_key(record: RunRecord) -> Hashable:
        return record.segmentation, record.spec.seed

    indices = {get_key(record): index for index, record in enumerate(records)}
    remaining, arms = set(indices), []
    for series in sorted(list_replicate_series(records), key=len, reverse=True):
        if remaining & (keys := set(map(get_key, series))):
            arms.append(series)
            remaining -= keys
    return sorted(arms, key=lambda series: indices[get_key(series[0])])


def build_incomparable_error(first: str, second: str) -> UserError:
    return UserError(
        f"'{first}' and '{second}' differ in their text, model, optimizer, precision, protocol or "
        "algorithm version, so they are not compared. Let them differ in the tokenizer alone."
    )


def build_identical_ids_error(first: str, second: str) -> UserError:
    return UserError(
        f"'{first}' and '{second}' are identical: they give identical ids on lm_train and lm_val, so they "
        "have one and the same tokenizer for this text, and their gap is 0. Remove one of them, or give "
        "them more text or a larger vocabulary."
    )
