"""Export a run's best checkpoint as a directory that transformers loads with no custom code."""

import json
from functools import partial
from pathlib import Path

from lmaudit.progress import log
from lmaudit.runs.record import RECORD, RunRecord
from lmaudit.runs.score import load_run_tokenizer, verify_checkpoint
from lmaudit.specs.redaction import redact_paths
from lmaudit.tokenization import Tokenizer
from lmaudit.tokenization.probes import encode_probes
lazy from lmaudit.lm import qwen3
lazy from lmaudit.tokenization.export.directory import (
    CARD,
    check_destination,
    describe_word_spanning,
    get_role_ids,
    publish_files,
    render_files,
    render_json,
)
lazy from lmaudit.tokenization.export.special_tokens import ExportedTokenizer, prepare_for_model
lazy from lmaudit.tokenization.export.verification import Verification

PROVENANCE = "lmaudit_record.json"


def export_run(record: RunRecord, to: str | Path) -> Path:
    """Write weights, config and tokenizer to the directory `to`: a new or empty one, or this export."""
    path, notes = export_model(record, to)
    for note in notes:
        log.warning("%s", note)
    return path


def export_model(record: RunRecord, to: str | Path) -> tuple[Path, list[str]]:
    """Return the directory, and the notes that its card has for the model's users."""
    to = Path(to).expanduser().resolve()
    verify_checkpoint(record)
    source = load_run_tokenizer(record)
    exported = prepare_for_model(source)
    check_destination(to, "this run", partial(_is_export_of, record, exported.vocab_size))
    # The literal text of a special token is encoded as ordinary text, as in training.
    files = render_files(source, exported, record.spec.context, split_special_tokens=True)
    verification = Verification.from_texts(source, [], exported.roles.values())
    verification.verify_tokenizers(files, exported)
    notes = [*exported.notes, *verification.notes, *describe_word_spanning(source, exported)]
    if added_count := exported.vocab_size - source.vocab_size:
        notes.append(
            f"The tokenizer has no unused ids, so {added_count} were added, with the mean embedding. "
            "They take a little probability, and scores are slightly above the run's."
        )
    files |= {
        "config.json": render_json(
            qwen3.build_config(record.spec, exported.vocab_size) | get_role_ids(exported)
        ),
        PROVENANCE: render_json(redact_paths(json.loads((record.run_dir / RECORD).read_bytes()))),
        CARD: _render_card(record, source, exported, notes).encode(),
    }
    write_weights = partial(qwen3.write_weights, record.checkpoint, exported.vocab_size)
    publish_files(to, files, [record.checkpoint], write_weights)
    return to, notes


def _is_export_of(record: RunRecord, vocab_size: int, directory: Path) -> bool:
    if not (directory / PROVENANCE).is_file():
        return False
    exported, config = (json.loads((directory / name).read_bytes()) for name in (PROVENANCE, "config.json"))
    return config["vocab_size"] == vocab_size and all(
        exported.get(name) == getattr(record, name) for name in ("key", "setting", "checkpoint_sha256")
    )


def _render_card(record: RunRecord, source: Tokenizer, exported: ExportedTokenizer, notes: list[str]) -> str:
    (ids,) = encode_probes(source, ["\n"])
    newline_id = ids[-1] if ids is not None and len(ids) and source.token_bytes[ids[-1]] == b"\n" else None
    start_id, end_id, pad_id = (exported.special_ids[token] for token in exported.roles.values())
    paragraphs = [
        "# A language model from lmaudit",
        f"{record.parameters:,} parameters in Qwen3's architecture, at step {record.best_step:,}, with a "
        f"context of {record.spec.context:,} tokens and an LM-BPB of {record.lm_bpb:.4f}. "
        f"`{PROVENANCE}` has the run's settings and the hashes of its text.",
        f"The start, end and padding ids are {start_id}, {end_id} and {pad_id}. They never occurred in "
        "training: the tokenizer adds none of them, their names in a text stay text, and generation needs "
        "a length limit or a stop string.",
        "lm-evaluation-harness starts a perplexity task's documents, and an empty context, from the start "
        "id, after which this model predicts badly. That raises the bits of short texts."
        + f" Add `prefix_token_id={newline_id}` to `--model_args` to start from a newline."
        * (newline_id is not None),
        *notes,
    ]
    return "\n\n".join(paragraphs) + "\n"
