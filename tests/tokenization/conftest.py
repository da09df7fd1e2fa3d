import io
import json
import random

import pytest
import sentencepiece
from tokenization.texts import EDGE_CASES, generate_text

from lmaudit.corpus import Partition
from lmaudit.tokenization.bpe.merges import fit_plain
from lmaudit.tokenization.patterns import PATTERNS


@pytest.fixture(scope="session")
def merges(paragraphs):
    return fit_plain(Partition.from_texts([*paragraphs[:60], *EDGE_CASES]), PATTERNS["gpt2"], 700)


@pytest.fixture(scope="session")
def texts(paragraphs):
    rng = random.Random(0)
    return [*paragraphs[100:130], *EDGE_CASES, *(generate_text(rng) for _ in range(100))]


@pytest.fixture
def description(merges):
    return json.loads(merges.to_tokenizer().content)


@pytest.fixture
def save(tmp_path):
    def save_file(content, name="tokenizer.json"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return save_file


@pytest.fixture(scope="session")
def sentencepiece_model(paragraphs):
    """Like Mistral's: BPE with byte fallback, and a space put before the text."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(paragraphs[:60]),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()
