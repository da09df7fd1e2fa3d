"""`lmaudit export source=...`: verify, check and write a tokenizer, for the command line and Python."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmaudit.corpus import Corpus
from lmaudit.health.pipeline import TokenizerCheck, check_built_tokenizer, list_partitions
from lmaudit.report.card import BASE_PIECES, describe_verification, render_card
from lmaudit.report.evidence import build_evidence_tables
from lmaudit.specs.check import CheckSpec
from lmaudit.specs.export import DEFAULT_MAX_LENGTH, ExportSpec
from lmaudit.store import Store, compute_cache_key
from lmaudit.tokenization import BuiltTokenizer, Tokenizer
from lmaudit.tokenization.export.directory import (
    CARD,
    check_destination,
    describe_word_spanning,
    publish_files,
    render_files,
    render_json,
)
from lmaudit.tokenization.export.origin import (
    EXPORT_RECORD,
    Origin,
    find_origin,
    list_base_pieces,
    read_export_record,
)
from lmaudit.tokenization.export.rank_file import RANK_FILE, RankFile, RankFileError, build_rank_file
from lmaudit.tokenization.export.special_tokens import ExportedTokenizer, prepare_for_training
from lmaudit.tokenization.export.verification import Verification
from lmaudit.tokenization.provenance import compute_fitted_fraction, link_provenance
from lmaudit.tokenization.tokenizer import JsonTokenizer

_HELD_OUT_BYTES = 1_000_000
"""The most that is verified of each held-out role."""
_MAX_STATED_LENGTH = 10**9
"""transformers stores 1e30 as the `model_max_length` of a tokenizer that has none."""


@dataclass(frozen=True)
class TokenizerExport:
    path: Path
    vocab_size: int
    special_tokens: dict[str, int]
    roles: dict[str, str]
    """The token of `bos_token`, `eos_token` and `pad_token`."""
    tiktoken_path: Path | None
    pattern: str | None
    """For tiktoken. None without a rank file."""
    tiktoken_reason: str | None
    """Why there is no rank file."""
    base_pieces_path: Path | None
    """Only for an extended tokenizer."""
    verified: dict[str, str]
    """The version of each library whose ids were compared with the source's."""
    verification: str
    check: TokenizerCheck
    notes: list[str]

    def summary(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name not in ("roles", "check")}
        counts = {name: finding.count for name, finding in self.check.findings.items()}
        values["unseen_conclusive"] = self.check.is_unseen_conclusive
        return values | self.roles | {"card": self.path / CARD, "finding_counts": counts}


def export_built_tokenizer(
    built: BuiltTokenizer, corpus: Corpus, spec: ExportSpec, to: str | Path | None, store: Store
) -> TokenizerExport:
    """Write the directory `to`: a new or empty one, or this export. None is one under the store."""
    source = built.tokenizer
    origin = find_origin(built, store)
    exported = prepare_for_training(source, origin, spec)
    max_length = _choose_max_length(spec, origin)
    files = render_files(source, exported, max_length, split_special_tokens=False, origin=origin)
    # The card describes the source and its fit, so the same files from another source are another export.
    key = compute_cache_key(
        {name: content.hex() for name, content in files.items()}
        | {"source": source.sha256, "recipe": origin.recipe, "base_vocab_size": origin.base_vocab_size}
    )
    to = Path(to or store.root / "exports" / f"tokenizer-{key}").expanduser().resolve()
    check_destination(
        to, "this source with these settings", lambda path: read_export_record(path).get("key") == key
    )

    held_out = [text.take_prefix(_HELD_OUT_BYTES) for text in list_partitions(corpus, "tok_val", "lm_val")]
    if not held_out:
        corpus.require("tok_val")
    verification = Verification.from_texts(source, held_out, exported.special_ids)
    verification.verify_tokenizers(files, exported)
    verification.verify_transformers(files, exported)
    rank_file, reason = _build_verified_rank_file(exported, verification)
    notes = [*origin.notes, *exported.notes, *verification.notes, *describe_word_spanning(source, exported)]
    notes += _describe_rank_file(rank_file, reason) + _describe_other_corpus(source, origin, corpus, store)
    notes += _describe_untrained_roles(exported, origin)

    check = check_built_tokenizer(built, corpus, CheckSpec(), store, is_exported=True)
    evidence = build_evidence_tables(source.sha256, origin.recipe, corpus.spec, store)
    pattern = rank_file.pattern if rank_file else None
    shipped = JsonTokenizer(files["tokenizer.json"])
    record = {
        "key": key,
        "sha256": shipped.sha256,
        "source_sha256": source.sha256,
        "base_vocab_size": origin.base_vocab_size,
        "pattern": pattern,
        "special_tokens": exported.special_ids,
    }
    files[EXPORT_RECORD] = render_json(record)
    files[CARD] = render_card(
        exported, origin, rank_file, verification, check, corpus, evidence, notes
    ).encode()
    if rank_file:
        files[RANK_FILE] = rank_file.render_content()
    if origin.base_vocab_size is not None:
        pieces = list_base_pieces(exported.description, origin.base_vocab_size)
        files[BASE_PIECES] = json.dumps(pieces).encode()
    publish_files(to, files, [source.path])
    link_provenance(shipped, source, store)
    return TokenizerExport(
        path=to,
        vocab_size=exported.vocab_size,
        special_tokens=exported.special_ids,
        roles=exported.roles,
        tiktoken_path=to / RANK_FILE if rank_file else None,
        pattern=pattern,
        tiktoken_reason=reason,
        base_pieces_path=to / BASE_PIECES if BASE_PIECES in files else None,
        verified=verification.libraries,
        verification=describe_verification(verification),
        check=check,
        notes=notes,
    )


def _choose_max_length(spec: ExportSpec, origin: Origin) -> int:
    inherited = origin.config.get("model_max_length")
    is_stated = isinstance(inherited, int) and 0 < inherited < _MAX_STATED_LENGTH
    return int(spec.model_max_length or (is_stated and inherited) or DEFAULT_MAX_LENGTH)


def _describe_untrained_roles(exported: ExportedTokenizer, origin: Origin) -> list[str]:
    return [
        f"{role} is {token} ({index}), which is not in the base, so its embedding is untrained."
        for role, token in exported.roles.items()
        if origin.base_vocab_size and (index := exported.special_ids[token]) >= origin.base_vocab_size
    ]


def _build_verified_rank_file(
    exported: ExportedTokenizer, verification: Verification
) -> tuple[RankFile, None] | tuple[None, str]:
    try:
        rank_file = build_rank_file(exported.description)
        verification.verify_tiktoken(rank_file)
    except RankFileError as error:
        return None, str(error)
    return rank_file, None


def _describe_rank_file(rank_file: RankFile | None, reason: str | None) -> list[str]:
    if rank_file is None:
        return [f"There is no tiktoken rank file: {reason}."]
    if not (omitted := rank_file.omitted_ids):
        return []
    return [
        f"The rank file omits {len(omitted):,} unreachable type(s), such as {omitted[0]}, which tiktoken "
        "would otherwise produce. Every other type keeps its id."
    ]


def _describe_other_corpus(source: Tokenizer, origin: Origin, corpus: Corpus, store: Store) -> list[str]:
    """Warn if the tokenizer was fitted by lmaudit, but on none of this corpus's fitting or training text."""
    fit_texts = list_partitions(corpus, "tok_fit", "lm_train")
    if (
        not origin.recipe
        or source.vocab_size == 256
        or any(compute_fitted_fraction(source, text, store) for text in fit_texts)
    ):
        return []
    return [
        "The verification and the check used another corpus than the fit. Give the fit's corpus settings for "
        "findings about that text."
    ]
