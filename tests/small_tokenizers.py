"""Small tokenizers and corpora whose ids can be worked out by hand. Ids 0 to 255 are the bytes."""

import io
import json

import sentencepiece

from lmaudit.tokenization.byte_level import BYTE_ALPHABET, bytes_to_unicode, serialize_bpe
from lmaudit.tokenization.patterns import resolve_pattern


def write_bpe(directory, merges=(), pattern=None, **changes):
    """Write a `tokenizer.json` whose merge i, a pair of byte strings, makes id 256 + i."""
    pairs = [[bytes_to_unicode(part) for part in merge] for merge in merges]
    vocab = {token: index for index, token in enumerate([*BYTE_ALPHABET, *map("".join, pairs)])}
    return write_json(directory, json.loads(serialize_bpe(vocab, pairs, resolve_pattern(pattern))) | changes)


def write_json(directory, description):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "tokenizer.json").write_text(json.dumps(description))
    return directory / "tokenizer.json"


def write_sentencepiece(path, texts, model_type, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type=model_type,
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    path.write_bytes(model.getvalue())
    return path


def write_corpus(directory, **roles):
    """Return the overrides of a presplit corpus. A role that is not given holds one short document."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, role in enumerate(("tok_fit", "tok_val", "lm_train", "lm_val", "test")):
        rows = (json.dumps({"text": text}) + "\n" for text in roles.get(role, [f"#{index}"]))
        (directory / f"{role}.jsonl").write_text("".join(rows))
    return ["corpus=presplit", f"corpus.path='{directory}'"]
