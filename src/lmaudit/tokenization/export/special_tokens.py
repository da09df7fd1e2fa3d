"""Choose an export's start, end and padding tokens, and give every special token its id."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

from lmaudit.errors import UserError
from lmaudit.specs.export import ExportSpec
from lmaudit.tokenization.byte_level import BYTE_ALPHABET, unicode_to_bytes
from lmaudit.tokenization.export.chat_template import (
    CONTENT,
    list_markers,
    read_template,
    render_conversation,
)
from lmaudit.tokenization.export.origin import Origin
from lmaudit.tokenization.formats.bpe import build_added_token
from lmaudit.tokenization.kinds.extend import BASE_SIZE_FIELD
from lmaudit.tokenization.tokenizer import Tokenizer
from lmaudit.tokenization.vocabulary import INVALID_UTF8_BYTES, is_byte_level, list_added_tokens

DEFAULT_TOKENS = {"bos_token": "<|bos|>", "eos_token": "<|eos|>", "pad_token": "<|pad|>"}
_CONVENTIONAL_NAMES = {
    "bos_token": r"s|bos|cls|begin|start|(begin|start)of(text|sentence|sequence)",
    "eos_token": r"/s|eos|sep|end|endof(text|sentence|sequence)",
    "pad_token": r"pad|padding",
}
_RESERVED = "<|reserved_{}|>"
_OTHER_ROLES = ("unk_token", "sep_token", "cls_token", "mask_token")
_MARKER = re.compile(r"<.+>|\[.+\]")


@dataclass
class ExportedTokenizer:
    description: dict[str, Any]
    """The parsed `tokenizer.json`."""
    vocab_size: int
    special_ids: dict[str, int]
    roles: dict[str, str] = field(default_factory=dict)
    """The token of `bos_token`, `eos_token` and `pad_token`."""
    other_roles: dict[str, str] = field(default_factory=dict)
    """The source's `unk_token` and the like."""
    stop_ids: list[int] = field(default_factory=list)
    """The id of `eos_token`, then any others that end a reply or a document."""
    reserved_tokens: list[str] = field(default_factory=list)
    chat_template: Any = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> ExportedTokenizer:
        added = list_added_tokens(tokenizer)
        special_ids = {token["content"]: index for index, token in added.items() if token["special"]}
        exported = cls(json.loads(tokenizer.as_tokenizer_json()), tokenizer.vocab_size, special_ids)
        exported.description["added_tokens"] = [
            build_added_token(token["content"], index, **token) for index, token in sorted(added.items())
        ]
        exported.description["model"].pop(BASE_SIZE_FIELD, None)
        exported.notes += filter(None, [tokenizer.scoring_note])
        return exported

    def declare_special(self, token: str, index: int) -> None:
        self.special_ids[token] = index
        self.description["added_tokens"].append(build_added_token(token, index, special=True))

    def append_special(self, tokens: Iterable[str]) -> None:
        """Give each of `tokens` the next id, unless it is an added token already."""
        vocab, added = self.description["model"]["vocab"], self.description["added_tokens"]
        types = set(vocab) if isinstance(vocab, dict) else {piece for piece, _ in vocab}
        known = {token["content"]: token for token in added}
        # The library numbers an added token after the count of types, unless the model lists it.
        has_gaps = len(types | known.keys()) < self.vocab_size
        for token in dict.fromkeys(tokens):
            if token in known:
                self.special_ids[token] = known[token]["id"]
                known[token]["special"] = True
                continue
            if token in types:
                raise UserError(
                    f"The special token {token} is an ordinary type of the source, so it cannot get an id "
                    "of its own. Choose another name."
                )
            if is_byte_level(self.description) and unicode_to_bytes(token) != token.encode():
                raise UserError(
                    f"The special token {token} would not decode: a byte-level decoder reads its non-ASCII "
                    "letters as single bytes. Choose an ASCII name."
                )
            self.declare_special(token, self.vocab_size)
            self.vocab_size += 1
        if has_gaps and isinstance(vocab, dict):
            vocab |= {token["content"]: token["id"] for token in added}

    def add_post_processor(self, start_token: str | None, end_token: str | None) -> None:
        """Put these tokens around every text, unless the file's post-processor already adds tokens."""
        current = self.description.get("post_processor")
        if _adds_tokens(current) or not (start_token or end_token):
            return

        def build_template(sequence: str, type_id: int) -> list[dict[str, Any]]:
            parts = [("SpecialToken", start_token), ("Sequence", sequence), ("SpecialToken", end_token)]
            return [{kind: {"id": name, "type_id": type_id}} for kind, name in parts if name]

        step = {
            "type": "TemplateProcessing",
            "single": build_template("A", 0),
            "pair": build_template("A", 0) + build_template("B", 1),
            "special_tokens": {
                token: {"id": token, "ids": [self.special_ids[token]], "tokens": [token]}
                for token in filter(None, (start_token, end_token))
            },
        }
        self.description["post_processor"] = (
            {"type": "Sequence", "processors": [current, step]} if current else step
        )

    def remove_post_processor(self, reason: str) -> None:
        if _adds_tokens(self.description.get("post_processor")):
            self.notes.append(f"The source adds special tokens to every text. The export does not: {reason}.")
            self.description["post_processor"] = None


def _adds_tokens(post_processor: Any) -> bool:
    return bool(re.search(r'"(SpecialToken|BertProcessing|RobertaProcessing)"', json.dumps(post_processor)))


def _find_conventional(role: str, tokens: Iterable[str]) -> str | None:
    names = ((token, re.sub(r"[^a-z0-9/]", "", token.lower())) for token in tokens)
    return next((token for token, name in names if re.fullmatch(_CONVENTIONAL_NAMES[role], name)), None)


def _inherit_roles(exported: ExportedTokenizer, origin: Origin) -> dict[str, str]:
    """Return the source's token for each role that it fills, and keep the stop ids of its generation config.

    A marker that the source's configs name and its file lists as an ordinary type is declared special.
    """
    vocab = exported.description["model"]["vocab"]
    types = vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}
    added = {token["content"]: token["id"] for token in exported.description["added_tokens"]}
    tokens = {index: token for token, index in (types | added).items()}
    roles = {}
    for role in (*DEFAULT_TOKENS, *_OTHER_ROLES):
        for token in filter(None, [origin.config.get(role), *map(tokens.get, origin.list_ids(role))]):
            if token in types and token not in added and _MARKER.fullmatch(token):
                added[token] = types[token]
                exported.declare_special(token, types[token])
            if token in exported.special_ids:
                roles[role] = token
                break
    for role in DEFAULT_TOKENS.keys() - roles.keys():
        if token := _find_conventional(role, exported.special_ids):
            roles[role] = token
    end_id = added.get(origin.config.get("eos_token") or roles.get("eos_token"))
    exported.stop_ids = [index for index in (end_id, *origin.list_ids("eos_token")) if index in tokens]
    return roles


def prepare_for_training(tokenizer: Tokenizer, origin: Origin, spec: ExportSpec) -> ExportedTokenizer:
    """Append the user's tokens, the template's markers, the missing roles and the reserved ids, in order."""
    exported = ExportedTokenizer.from_tokenizer(tokenizer)
    inherited = _inherit_roles(exported, origin)
    exported.other_roles = {role: inherited[role] for role in _OTHER_ROLES if role in inherited}
    exported.append_special(spec.special_tokens)
    exported.chat_template = origin.config.get("chat_template")
    if spec.chat_template:
        exported.chat_template = read_template(spec.chat_template)
        exported.append_special(list_markers(exported.chat_template))
    roles, special_ids = exported.roles, exported.special_ids
    for role, default in DEFAULT_TOKENS.items():
        candidates = [
            token
            for token, index in special_ids.items()
            if role != "pad_token" or (token not in roles.values() and index not in exported.stop_ids)
        ]
        roles[role] = (
            getattr(spec, role)
            or (inherited[role] if inherited.get(role) in candidates else None)
            or _find_conventional(role, candidates)
            or default
        )
    exported.append_special(roles.values())
    exported.stop_ids.insert(0, special_ids[roles["eos_token"]])
    conversation = _apply_template(exported, keeps_end_token=bool(spec.eos_token))
    exported.stop_ids = list(dict.fromkeys([special_ids[roles["eos_token"]], *exported.stop_ids]))
    if special_ids[roles["pad_token"]] in (special_ids[roles["bos_token"]], *exported.stop_ids):
        raise UserError(
            f"pad_token={roles['pad_token']} is also a start or end token, which a collator would then mask "
            "from the labels. Give pad_token a name of its own."
        )
    # A SentencePiece model has no post-processor: transformers builds one from these two settings.
    exported.add_post_processor(
        inherited.get("bos_token") if origin.config.get("add_bos_token") else None,
        inherited.get("eos_token") if origin.config.get("add_eos_token") else None,
    )
    if conversation.lstrip().startswith(roles["bos_token"]):
        exported.remove_post_processor("its chat template writes the start token, which would occur twice")
    elif origin.base_vocab_size is None:
        exported.remove_post_processor("text gets only the audited ids")
    names = (name for name in map(_RESERVED.format, count()) if name not in exported.special_ids)
    exported.reserved_tokens = list(islice(names, -exported.vocab_size % (spec.pad_to_multiple_of or 1)))
    exported.append_special(exported.reserved_tokens)
    return exported


def _apply_template(exported: ExportedTokenizer, *, keeps_end_token: bool) -> str:
    """Make the token that closes a reply a stop id, and the `eos_token` unless `keeps_end_token`.

    Return a rendered conversation, if any.
    """
    template = exported.chat_template
    if isinstance(template, list):  # transformers allows several, by name.
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    if template is None:
        return ""
    conversation = render_conversation(template, exported.roles)
    if CONTENT not in conversation:
        raise UserError("The chat template omits the content of messages. Give chatml or a Jinja template.")
    ending = conversation.rpartition(CONTENT)[2]
    closers = [token for token in exported.special_ids if token in ending]
    if closers:
        closer = min(closers, key=lambda token: (ending.index(token), -len(token)))
        exported.stop_ids.append(exported.special_ids[closer])
        if not keeps_end_token:
            exported.roles["eos_token"] = closer
        elif closer != exported.roles["eos_token"]:
            exported.notes.append(
                f"The chat template closes a reply with {closer}, not with eos_token. Both are stop ids in "
                "generation_config.json, but a tool that stops only at eos_token will continue past a reply."
            )
    else:
        exported.notes.append(
            "The chat template closes a reply with no special token, so generation will not stop there. "
            "List the template's markers in special_tokens, or end each reply with eos_token."
        )
    return conversation


def prepare_for_model(tokenizer: Tokenizer) -> ExportedTokenizer:
    """Fill the roles with ids that the model already has, so that its distribution does not change.

    These are the source's special tokens, or else bytes that UTF-8 never uses. Ids are appended only if
    the source has too few of both.
    """
    exported = ExportedTokenizer.from_tokenizer(tokenizer)
    exported.remove_post_processor("the model was trained without them")
    conventional = {role: _find_conventional(role, exported.special_ids) for role in DEFAULT_TOKENS}
    spare_tokens = [token for token in exported.special_ids if token not in conventional.values()]
    model = exported.description["model"]
    spare_bytes = _find_spare_bytes(tokenizer, exported.special_ids)
    for role, default in DEFAULT_TOKENS.items():
        token = conventional[role]
        if token is None and spare_bytes:
            index, vocab = spare_bytes.pop(0), model["vocab"]
            (byte,) = tokenizer.token_bytes[index]
            if "merges" in model and is_byte_level(exported.description):
                # Under its old name, the byte FF would be matched by the letter U+00FF.
                token, vocab[default] = default, vocab.pop(BYTE_ALPHABET[byte])
            else:
                token = f"<0x{byte:02X}>" if model.get("byte_fallback") else None
            if token:
                exported.declare_special(token, index)
        exported.roles[role] = token or (spare_tokens.pop() if spare_tokens else default)
    exported.append_special(exported.roles.values())
    exported.description["added_tokens"].sort(key=lambda token: token["id"])
    exported.stop_ids = [exported.special_ids[exported.roles["eos_token"]]]
    return exported


def _find_spare_bytes(tokenizer: Tokenizer, special_ids: Mapping[str, int]) -> list[int]:
    """Return the ids of the bytes that occur neither in UTF-8 nor in a longer type."""
    merged = set(b"".join(token for token in tokenizer.token_bytes if len(token) > 1))
    spare = {bytes([byte]) for byte in INVALID_UTF8_BYTES if byte not in merged}
    indices = (index for index, token in enumerate(tokenizer.token_bytes) if token in spare)
    return [index for index in indices if index not in special_ids.values()][-len(DEFAULT_TOKENS) :]
