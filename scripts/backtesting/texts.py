"""Build the stand-in corpora of the backtest, as `corpus=presplit` directories.

The data directory holds JSON Lines files compressed with xz, each record with a `text`: `wikipedia-en/*`, and
`mixture/{multilingual,code,math,flores}`, of which all but `math` also have a `language`.
"""

import hashlib
import json
import lzma
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from pathlib import Path

MIXTURE_BYTES = 36_000_000
"""Of `tok_fit`, and again of `lm_train`."""
ENGLISH_FIT_BYTES, ENGLISH_TRAIN_BYTES = 75_000_000, 40_000_000
MAX_SCORED_CHARACTERS = 8_000
"""TokEval cuts code at 2,048 tokens. Short documents also give `lm_val` more independent ones."""
FLORES_SENTENCES = 60

# Fractions of the bytes of TokEval's training text. Three Cyrillic languages stand in for its Russian.
MIXTURE_WEIGHTS = {
    "english": 0.369,
    "cyrillic": 0.192,
    "multilingual": 0.142,
    "math": 0.161,
    "python": 0.100,
    "javascript": 0.036,
}
CODE_FIT_WEIGHTS = {"english": 0.5, "python": 0.2, "javascript": 0.1, "java": 0.1, "cpp": 0.1}
CODE_LANGUAGES = ("python", "javascript", "java", "go", "rust", "typescript", "cpp")
# TokEval's largest other languages, which hold four fifths of its bytes in those.
MAJOR_LANGUAGES = {
    *("spa_Latn", "deu_Latn", "fra_Latn", "cmn_Hani", "jpn_Jpan", "ita_Latn"),
    *("por_Latn", "tur_Latn", "ind_Latn", "arb_Arab", "pol_Latn", "vie_Latn"),
}
MINOR_LANGUAGE_FRACTION = 0.15
"""Of the documents of any other language, which brings those to about the remaining fifth."""

type Document = tuple[str, str]
"""A domain and a text."""


def write_corpora(data_directory: Path, output_directory: Path) -> None:
    """Write `english`, `mixture`, and the two other fitting texts `fit-english` and `fit-code`."""
    articles = [
        record["text"] for path in sorted(data_directory.glob("wikipedia-en/*.xz")) for record in _read(path)
    ]
    english = {"english": _shuffle(articles)}
    validation = _truncate(_take(english, {"english": 3_000_000}))
    tokenizer_validation = _take(english, {"english": 300_000})
    english_fit = _take(english, {"english": ENGLISH_FIT_BYTES})
    roles = {"lm_val": validation, "tok_val": tokenizer_validation, "tok_fit": english_fit}
    roles["lm_train"] = _take(english, {"english": ENGLISH_TRAIN_BYTES})
    _write(output_directory / "english", roles)
    if (data_directory / "mixture").exists():
        _write_mixture(_read_mixture(data_directory) | {"english": _shuffle(articles)}, output_directory)


def _write_mixture(sources: dict[str, deque[str]], output_directory: Path) -> None:
    sizes = dict.fromkeys(CODE_LANGUAGES, 120_000) | dict.fromkeys(MIXTURE_WEIGHTS, 250_000)
    validation = _truncate(_take(sources, sizes | {"english": 1_000_000}))
    validation += [(name, text) for name in sources if name.startswith("flores-") for text in sources[name]]
    roles = {"lm_val": validation, "tok_val": _take(sources, dict.fromkeys(MIXTURE_WEIGHTS, 50_000))}
    # A domain that is too small gives half of its text to each role.
    halves = {name: sum(len(text.encode()) for text in sources[name]) // 2 for name in MIXTURE_WEIGHTS}
    sizes = {
        name: min(round(weight * MIXTURE_BYTES), halves[name]) for name, weight in MIXTURE_WEIGHTS.items()
    }
    roles["lm_train"] = _take(sources, sizes)
    _write(output_directory / "mixture", roles | {"tok_fit": _take(_copy(sources), sizes)})
    for name, weights in {"fit-english": {"english": 1.0}, "fit-code": CODE_FIT_WEIGHTS}.items():
        sizes = {domain: round(weight * MIXTURE_BYTES) for domain, weight in weights.items()}
        _write(output_directory / name, {"tok_fit": _take(_copy(sources), sizes)})


def _read_mixture(data_directory: Path) -> dict[str, deque[str]]:
    texts = defaultdict(list)
    for record in _read(data_directory / "mixture/multilingual.jsonl.xz"):
        if record["language"].endswith("_Cyrl"):
            texts["cyrillic"].append(record["text"])
        elif (
            record["language"] in MAJOR_LANGUAGES or _hash(record["text"])[-1] < 256 * MINOR_LANGUAGE_FRACTION
        ):
            texts["multilingual"].append(record["text"])
    for record in _read(data_directory / "mixture/code.jsonl.xz"):
        texts[record["language"]].append(record["text"])
    texts["math"] = [record["text"] for record in _read(data_directory / "mixture/math.jsonl.xz")]
    sources = {domain: _shuffle(documents) for domain, documents in texts.items()}
    for record in _read(data_directory / "mixture/flores.jsonl.xz"):
        sentences = sources.setdefault(f"flores-{record['language']}", deque())
        if len(sentences) < FLORES_SENTENCES:
            sentences.append(record["text"])
    return sources


def _read(path: Path) -> list[dict[str, str]]:
    with lzma.open(path) as file:
        return [json.loads(line) for line in file]


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _shuffle(texts: Iterable[str]) -> deque[str]:
    return deque(sorted(set(texts), key=_hash))


def _copy(sources: Mapping[str, deque[str]]) -> dict[str, deque[str]]:
    return {domain: texts.copy() for domain, texts in sources.items()}


def _take(sources: Mapping[str, deque[str]], sizes: Mapping[str, int]) -> list[Document]:
    """Remove documents from each domain of `sources` until they hold its number of bytes in `sizes`."""
    documents = []
    for domain, remaining_bytes in sizes.items():
        while remaining_bytes > 0 and sources[domain]:
            documents.append((domain, sources[domain].popleft()))
            remaining_bytes -= len(documents[-1][1].encode())
    return documents


def _truncate(documents: Iterable[Document]) -> list[Document]:
    return [(domain, text[:MAX_SCORED_CHARACTERS]) for domain, text in documents]


def _write(directory: Path, roles: Mapping[str, Iterable[Document]]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for role, documents in roles.items():
        lines = (
            json.dumps({"domain": domain, "text": text}, ensure_ascii=False) for domain, text in documents
        )
        (directory / f"{role}.jsonl").write_text("".join(f"{line}\n" for line in lines), "utf-8")
