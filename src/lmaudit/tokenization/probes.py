"""Built-in texts that exercise a tokenizer: edge cases, and the short documents of the default suite."""

import json
from collections.abc import Sequence
from importlib.resources import files

from lmaudit.errors import UserError
from lmaudit.tokenization.hf_backend import Ids
from lmaudit.tokenization.isolation import LimitError
from lmaudit.tokenization.tokenizer import Tokenizer

EDGE_CASES = {
    "a leading space": " red fox",
    "runs of spaces": "".join(f"a{' ' * width}" for width in range(1, 41)),
    "tabs": "red\tfox\n\t\tran",
    "line breaks": "red\r\nfox\rran\n\n\nhome\n",
    "control characters": "".join(f"a{chr(code)}" for code in (*range(32), 127)),
    "capitals and punctuation": "Tea, 2 cups! IT'S (not) $3.50... a_b-c @-@ <tag/>",
    "long numbers": "7 42 1845 31415926535897932384 000000000 1,234.5",
    "compatibility characters": "\ufb01x x\u00b2 \uff21\u00a0b",
    "combining marks": "cafe\u0301 caf\u00e9",
    "the character U+2581": "red\u2581fox",
    "rare characters": "\U0001f9ff \U00020000 \u200d\ufeff \U0010fffd",
    "the names of special tokens": "a<|endoftext|>b <s> </s> <unk> <0x41>",
}


def read_builtin_domains() -> dict[str, list[str]]:
    """Return the documents of each domain of the leaderboard's default suite."""
    paths = sorted((files("lmaudit") / "leaderboard" / "suite").iterdir(), key=lambda path: path.name)
    return {
        path.name.removesuffix(".jsonl"): [json.loads(row)["text"] for row in path.read_bytes().splitlines()]
        for path in paths
        if path.name.endswith(".jsonl")
    }


def encode_probes(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Ids | None]:
    """Return the ids of each text; None if the tokenizer rejects it, as one with no unknown token can."""
    try:
        return list(tokenizer.encode_documents(texts))
    except LimitError:
        raise
    except UserError:
        if len(texts) == 1:
            return [None]
    middle = len(texts) // 2
    return encode_probes(tokenizer, texts[:middle]) + encode_probes(tokenizer, texts[middle:])
