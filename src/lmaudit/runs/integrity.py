"""Verify a result's files whenever the result is read.

A result has `checksums.json`, which covers every byte. Results of 0.1.0 and 0.2.0 have none, so each field
of their record that can be recomputed is: from `document_bits.npz`, from the tokenizer's file, and from the
hashes in `key` and `setting`. The checkpoint can be gigabytes and no stored score is computed from it, so
it is verified when it is used (`score.verify_checkpoint`).
"""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from lmaudit.corpus.domains import normalize_weights
from lmaudit.errors import UserError
from lmaudit.store import CHECKSUMS, compute_cache_key, hash_file, is_intact

RECORD = "record.json"
CHECKPOINT = "best.safetensors"
DOCUMENT_BITS = "document_bits.npz"
TOKENIZER = "tokenizer"

_ARRAY_NAMES = ("steps", "curve", "best", "first_token", "document_bytes", "train_counts")
_CHECKSUM_TABLE = TypeAdapter(dict[str, str])
# What zipfile and NumPy raise for a corrupt archive directory, member header or member.
_ARCHIVE_ERRORS = (
    *(BadZipFile, EOFError, KeyError, ValueError, TypeError),
    *(OSError, RuntimeError, SyntaxError, TokenError, zlib.error),
)


def build_damage_error(run_dir: Path, file_name: str, reason: str) -> UserError:
    return UserError(
        f"{run_dir / file_name} is damaged: {reason}. Restore the file, or delete {run_dir} and repeat the "
        "command that trained it."
    )


@contextmanager
def open_arrays(run_dir: Path) -> Iterator[Mapping[str, NDArray[Any]]]:
    """Open `document_bits.npz`. zipfile verifies the CRC of each array that is read."""
    try:
        with (run_dir / DOCUMENT_BITS).open("rb") as file, np.load(file) as archive:
            yield archive
    except PermissionError:
        raise
    except _ARCHIVE_ERRORS as error:
        raise build_damage_error(run_dir, DOCUMENT_BITS, f"reading it raised {error!r}") from None


def read_arrays(run_dir: Path, *names: str) -> list[NDArray[Any]]:
    with open_arrays(run_dir) as archive:
        return [archive[name] for name in names]


def read_document_weights(run_dir: Path, *, for_curve: bool = False) -> NDArray[np.float64]:
    """Read the weights of all documents, or of those on the curve. Results of 0.1.0 and 0.2.0 give ones."""
    name = "curve_weights" if for_curve else "document_weights"
    with open_arrays(run_dir) as archive:
        if name in archive:
            return archive[name]
        return np.ones(archive["curve" if for_curve else "best"].shape[-1])


def read_document_domains(run_dir: Path) -> list[str] | None:
    with open_arrays(run_dir) as archive:
        if "domain_names" not in archive:
            return None
        return list(archive["domain_names"][archive["document_domains"]].tolist())


def hash_weighting(weights: Mapping[str, float], document_domains: Sequence[str]) -> str:
    """Hash the normalized `weights` and the domain of each document of `lm_val`, for the run key."""
    # Proportional weights, such as 3:1 and 0.3:0.1, can normalize to different last digits.
    rounded = {name: f"{weight:.12g}" for name, weight in weights.items()}
    return compute_cache_key({"weights": rounded, "domains": list(document_domains)})


def identify_segmentation(tokenizer_sha256: str, sampling: Mapping[str, float]) -> str:
    """Return the tokenizer's hash, combined with `TokenizerSpec.sampling` if that is on."""
    return compute_cache_key({"tokenizer": tokenizer_sha256, **sampling}) if sampling else tokenizer_sha256


def verify_result(run_dir: Path, fields: dict[str, Any]) -> None:
    """Raise a UserError that names the damaged file. `fields` is `record.json` as it was stored."""
    # A record without algorithm_version is from 0.1.0, which wrote no checksums.
    if "algorithm_version" in fields and (run_dir / CHECKSUMS).exists():
        _verify_checksums(run_dir)
        return
    try:
        for name, stored, expected in _recompute_fields(run_dir, fields):
            if not _are_equal(stored, expected):
                reason = f"{name} is {stored}, but the result's other data give {expected}"
                raise build_damage_error(run_dir, RECORD, reason)
    except (KeyError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        reason = f"it is inconsistent with {DOCUMENT_BITS} or incomplete ({error!r})"
        raise build_damage_error(run_dir, RECORD, reason) from None
    if fields["tokenizer_sha256"] not in map(hash_file, (run_dir / TOKENIZER).glob("*")):
        raise build_damage_error(run_dir, TOKENIZER, "no file in it matches tokenizer_sha256")


def _verify_checksums(run_dir: Path) -> None:
    try:
        names = _CHECKSUM_TABLE.validate_json((run_dir / CHECKSUMS).read_bytes())
    except ValidationError:
        raise build_damage_error(run_dir, CHECKSUMS, "it is not a JSON object of checksums") from None
    for name in sorted({RECORD, DOCUMENT_BITS, *names} - {CHECKPOINT}):
        if not is_intact(run_dir, [name]):
            raise build_damage_error(run_dir, name, f"it is missing or does not match {CHECKSUMS}")


def _are_equal(stored: Any, expected: Any) -> bool:
    if isinstance(expected, float):
        # The order of a summation can differ between NumPy versions.
        return math.isclose(stored, expected, rel_tol=1e-12)
    return bool(stored == expected)


def _recompute_fields(run_dir: Path, fields: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield (field name, stored value, recomputed value) for a result without checksums."""
    with open_arrays(run_dir) as archive:
        arrays = dict(archive)
        steps, curve, best, first_token, document_bytes, train_counts = (
            arrays[name] for name in _ARRAY_NAMES
        )
    for name in ("document_groups", "document_domains"):
        if name in arrays:
            yield f"val_documents (the length of {name})", fields["val_documents"], len(arrays[name])
    weights, curve_weights = read_document_weights(run_dir), read_document_weights(run_dir, for_curve=True)
    curve = curve * curve_weights
    spec, curve_bits = fields["spec"], [float(row.sum()) for row in curve]
    val_bytes, best_index = int(document_bytes.sum()), int(np.argmin(curve_bits))
    width, layers, mlp_width, heads = map(spec["model"].get, ("width", "layers", "mlp_width", "heads"))
    layer_parameters = 4 * width**2 + 3 * width * mlp_width + 2 * width + 2 * width // heads
    expected = {
        "lm_bpb": float(weights @ best) / val_bytes,
        "lm_bpb_complete": float(weights @ (best + first_token)) / val_bytes,
        "best_step": int(steps[best_index]),
        "last_step": int(steps[-1]),
        "stopped_early": int(steps[-1]) < spec["protocol"]["steps"],
        "still_improving": best_index == len(steps) - 1,
        "val_documents": len(document_bytes),
        "val_bytes": val_bytes,
        "train_tokens": int(train_counts.sum()),
        "vocab_size": len(train_counts),
        **_recompute_hashes(run_dir, fields),
        "body_parameters": layers * layer_parameters + width,
        "embedding_parameters": len(train_counts) * width * (2 - spec["model"].get("tie_embeddings", True)),
    }
    for name, value in expected.items():
        yield name, fields[name], value

    yield "the list of steps in curve", [point["step"] for point in fields["curve"]], steps.tolist()
    document_count = curve.shape[1]
    curve_bytes = int(document_bytes[:document_count].sum())
    first_token_bits = float(curve_weights @ first_token[:document_count])
    for index, (point, bits) in enumerate(zip(fields["curve"], curve_bits, strict=True)):
        yield f"curve[{index}].lm_bpb", point["lm_bpb"], bits / curve_bytes
        complete_bpb = (bits + first_token_bits) / curve_bytes
        yield f"curve[{index}].lm_bpb_complete", point["lm_bpb_complete"], complete_bpb


def _recompute_hashes(run_dir: Path, fields: dict[str, Any]) -> dict[str, str]:
    """Compute `key` and `setting` from the stored fields. This must not follow later changes to `plan.py`."""
    spec = fields["spec"]
    model, protocol = spec["model"], spec["protocol"]
    context, context_bytes = protocol["context"] or model["context"], protocol["context_bytes"]
    shared_fields = {
        "version": fields.get("algorithm_version", 1),
        "text": [fields["partitions"][role] for role in ("lm_train", "lm_val")],
        "model": {
            name: value
            for name, value in model.items()
            if name not in ("name", "context", "batch_size") and value is not None
        },
        "optimizer": {name: value for name, value in spec["optimizer"].items() if name != "name"},
        "protocol": {name: protocol[name] for name in ("eval_every", "eval_bytes", "stride")},
        "batch": [
            protocol["batch_size"] or model["batch_size"],
            {"bytes": context_bytes} if context_bytes else context,
        ],
        "precision": fields["precision"],
    }
    if "total_parameters" in model:
        del shared_fields["model"]["mlp_width"]
    if "schedule" in spec["optimizer"]:
        shared_fields["decay_steps"] = protocol["steps"]
    if weights := normalize_weights(spec["corpus"].get("weights")):
        shared_fields["weights"] = hash_weighting(weights, read_document_domains(run_dir) or [])
    sampling = {
        name: spec["tokenizer"][name] for name in spec["tokenizer"].keys() & {"dropout", "sampling_alpha"}
    }
    segmentation = identify_segmentation(fields["tokenizer_sha256"], sampling)
    return {
        "key": compute_cache_key(shared_fields | {"tokenizer": segmentation, "seed": spec["seed"]}),
        "setting": compute_cache_key(shared_fields | {"budget": [protocol["steps"], protocol["patience"]]}),
    }
