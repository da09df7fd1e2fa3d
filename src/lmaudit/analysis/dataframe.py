"""Results as rows, with a column for each setting."""

import json
from collections.abc import Sequence
from typing import Any

lazy import pandas as pd

from lmaudit.runs import RunRecord
from lmaudit.specs import RunSpec
from lmaudit.specs.study import flatten_settings

_NESTED_FIELDS = {"spec", "curve", "partitions", "versions", "format_version"}


def list_settings(spec: RunSpec) -> dict[str, Any]:
    """Return every setting under its name on the command line. Lists are JSON, so all values are hashable."""
    values = spec.model_dump(mode="json")
    for group, part in spec:
        if group != "seed":
            unset = {
                name: getattr(part, name) for name in type(part).model_fields.keys() - values[group].keys()
            }
            values[group] |= dict(sorted(unset.items()))
    return {
        name: json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
        for name, value in flatten_settings(values).items()
    }


def build_dataframe(records: Sequence[RunRecord], labels: Sequence[dict[str, str]] | None = None) -> Any:
    """Return a `pandas.DataFrame` with a row for each of `records`. `labels` are its first columns."""
    rows = [
        label
        | record.model_dump(mode="json", exclude=_NESTED_FIELDS)
        | {"parameters": record.parameters, "epochs": record.epochs, "run_dir": str(record.run_dir)}
        | {"train_seconds": record.curve[-1].train_seconds}
        | list_settings(record.spec)
        | {f"{role}_sha256": sha256 for role, sha256 in record.partitions.items()}
        | {
            f"domains.{name}.{metric}": getattr(score, metric)
            for name, score in record.compute_domain_scores().items()
            for metric in ("lm_bpb", "lm_bpb_complete")
        }
        for record, label in zip(records, labels or [{}] * len(records), strict=True)
    ]
    return pd.DataFrame(rows)
