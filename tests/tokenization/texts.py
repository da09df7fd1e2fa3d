"""Seeded texts, and corpora made of given documents."""

import base64
import json
import random

from lmaudit.specs import CorpusSpec, TokenizerSpec
from lmaudit.tokenization import build_tokenizer, open_corpus

EDGE_CASES = [
    *("a<|endoftext|>b", "<s>", "<unk>", "<0x41>", "</w>", "red\u2581fox", "\u2581", "\u2585", "\ufffd"),
    *("red\r\nfox", "red\0fox", "a     b", "\t\t", "\n\n", " ", "\ufeffx", "\ufb01x  x²", "\x04", "e\u0301"),
    *("\x1c", "\x85", "\xa0", "\u1680", "\u2003", "\u2028", "\u3000", "。", "'s", "'LL", "1234", "Ġ", ".\n"),
]


def generate_text(rng: random.Random, parts=30):
    """Return a mix of edge cases, words, and code points from every plane."""

    def generate_part():
        point = rng.randrange(rng.choice([0x80, 0x800, 0x10000, 0x110000]))
        character = "?" if 0xD800 <= point < 0xE000 else chr(point)
        return rng.choice([character, rng.choice(EDGE_CASES), rng.choice([" the", " of", "people", " "])])

    return "".join(generate_part() for _ in range(rng.randint(1, parts)))


def generate_repetitive_documents(rng: random.Random):
    """Return documents over few symbols, so that ties, overlaps and repeated pretokens are frequent."""
    symbols = rng.choice(
        [["a"], ["a", "b"], list("ab "), list("abc1 \n.'s"), ["é", "a", " ", *rng.sample(EDGE_CASES, 4)]]
    )
    return ["".join(rng.choices(symbols, k=rng.randint(1, 120))) for _ in range(rng.randint(2, 6))]


def write_corpus(directory, **roles):
    """Write a presplit corpus and return its spec. Roles that are not given get one filler document."""
    directory.mkdir(parents=True, exist_ok=True)
    for role in ("tok_fit", "tok_val", "lm_train", "lm_val", "test"):
        rows = (json.dumps({"text": text}) + "\n" for text in roles.get(role, [f"filler of {role}"]))
        (directory / f"{role}.jsonl").write_text("".join(rows))
    return CorpusSpec.preset("presplit", path=directory)


def build_overrides(corpus_spec):
    return ["corpus=presplit", f"corpus.path='{corpus_spec.path}'"]


def fit_preset(corpus_spec, store, preset, **settings):
    return build_tokenizer(TokenizerSpec.preset(preset, **settings), open_corpus(corpus_spec, store), store)


def encode_to_lists(tokenizer, texts):
    return [ids.tolist() for ids in tokenizer.encode(texts)]


def serialize_ranks(ranks):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
