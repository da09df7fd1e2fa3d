"""Parity-aware BPE against its naive implementation."""

import json
import random
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from tokenization import naive_bpe as naive
from tokenization.texts import generate_repetitive_documents, generate_text

from lmaudit.corpus import Partition
from lmaudit.tokenization import round_trip
from lmaudit.tokenization.bpe.merges import fit_plain
from lmaudit.tokenization.bpe.pretokenize import count_pretokens
from lmaudit.tokenization.parity_trainer import learn_parity_merges
from lmaudit.tokenization.patterns import PATTERNS


def fit_naive_parity(domains, sizes, initial, limit):
    """Return the merges, the index of the domain that chose each new one, and the merged domains."""
    pairs, choices = list(initial), []
    domains = [naive.replay_merges(domain, initial)[0] for domain in domains]
    while len(pairs) < limit and (
        remaining := [i for i, domain in enumerate(domains) if naive.count_pairs(domain)]
    ):
        choices.append(
            max(remaining, key=lambda index: Fraction(sum(map(len, domains[index])), sizes[index]))
        )
        (pair,) = naive.fit_merges(domains[choices[-1]], 1)
        domains = [
            [naive.replace_pair(part, pair, 256 + len(pairs)) for part in domain] for domain in domains
        ]
        pairs.append(pair)
    return pairs, choices, domains


@pytest.mark.parametrize("regex", [None, PATTERNS["gpt2"]])
def test_parity_equals_the_naive_fit(regex):
    for seed in range(30):
        rng = random.Random(seed)
        texts = [generate_repetitive_documents(rng) for _ in range(rng.randint(1, 4))]
        documents, sizes = [text for domain in texts for text in domain], [rng.randint(1, 4) for _ in texts]
        initial = fit_plain(Partition.from_texts(documents), regex, rng.choice([0, 5]))
        pretokens = [count_pretokens(Partition.from_texts(domain), regex) for domain in texts]
        merges, merge_counts, token_counts = learn_parity_merges(pretokens, sizes, initial, 50)
        pairs, choices, merged = fit_naive_parity(
            [naive.pretokenize_documents(domain, regex) for domain in texts],
            sizes,
            initial.pairs.tolist(),
            50,
        )
        assert merges.pairs.tolist() == pairs, seed
        assert merge_counts.tolist() == [choices.count(index) for index in range(len(texts))]
        assert token_counts.tolist() == [sum(map(len, domain)) for domain in merged]
        assert merges.byte_counts.sum() - merges.applied_counts.sum() == token_counts.sum()
        tokenizer = merges.to_tokenizer()
        ids = np.concatenate(tokenizer.encode(documents))
        assert ids.tolist() == [token for domain in merged for part in domain for token in part]
        assert not round_trip(tokenizer, Partition.from_texts([generate_text(rng)])).mismatches


def test_a_small_domain_gets_as_many_merges_as_it_needs(cli, tmp_path):
    rng = random.Random(0)
    (tmp_path / "text").mkdir()
    for name, letters, count in (("large", "abcdef", 1000), ("small", "uvwxyz", 100)):
        rows = (json.dumps({"text": "".join(rng.choices(letters + " ", k=100))}) for _ in range(count))
        (tmp_path / "text" / f"{name}.jsonl").write_text("\n".join(rows))
    corpus = ["corpus=files", f"corpus.path='{tmp_path / 'text'}'"]
    arguments = ["fit", "tokenizer=parity_bpe", "tokenizer.vocab_size=296", *corpus]

    def count_small_merges(*overrides):
        merges = json.loads(Path(cli.json(*arguments, *overrides)["path"]).read_bytes())["model"]["merges"]
        return sum(not set(left + right).isdisjoint("uvwxyz") for left, right in merges)

    assert count_small_merges() == 0
    assert 15 <= count_small_merges("corpus.domain_by=file") <= 25
    assert count_small_merges("corpus.domain_by=file", "tokenizer.global_merges=30") == 10
    assert "global_merges=41 is above" in cli.error(*arguments, "tokenizer.global_merges=41")
