"""SuperBPE with a second-stage pattern."""

import random
from pathlib import Path

import numpy as np
import pytest
from tokenization import naive_bpe as naive
from tokenization.texts import build_overrides, generate_repetitive_documents, write_corpus

from lmaudit.corpus import Partition
from lmaudit.tokenization.bpe.merges import fit_plain
from lmaudit.tokenization.kinds.superbpe import continue_unsplit
from lmaudit.tokenization.patterns import PATTERNS, SECOND_STAGE_PATTERNS


@pytest.mark.both_tokenizers
def test_second_pattern_equals_the_naive_two_stages():
    first_regex, second_regex = PATTERNS["superbpe"], SECOND_STAGE_PATTERNS["superbpe"]
    for seed in range(25):
        documents = generate_repetitive_documents(random.Random(seed))
        sample = Partition.from_texts(documents)
        first = naive.fit_merges(naive.pretokenize_documents(documents, first_regex), 8)
        pretokens = naive.pretokenize_documents(documents, second_regex)
        second = naive.fit_merges(naive.replay_merges(pretokens, first)[0], 30 - len(first), 256 + len(first))
        merges = continue_unsplit(fit_plain(sample, first_regex, 8), sample, 256 + 30, second_regex)
        assert merges.pairs.tolist() == first + second, seed
        expected, applied_counts = naive.replay_merges(pretokens, first + second)
        assert merges.applied_counts.tolist() == applied_counts
        ids = np.concatenate(merges.to_tokenizer().encode(documents))
        assert ids.tolist() == [token for pretoken in expected for token in pretoken]


def test_second_pattern_is_part_of_the_key(cli, tmp_path):
    corpus_spec = write_corpus(tmp_path / "corpus", tok_fit=["in the year 123456, in the year 123456"])
    arguments = [
        "fit",
        "tokenizer=superbpe",
        "tokenizer.pattern=superbpe",
        "tokenizer.vocab_size=300",
        *build_overrides(corpus_spec),
    ]
    unset, published = cli.json(*arguments), cli.json(*arguments, "+tokenizer.second_pattern=superbpe")
    assert published["path"] != unset["path"]
    assert ["123456" in Path(fit["path"]).read_text() for fit in (unset, published)] == [True, False]
    assert "There is no pattern 'supr'" in cli.error(*arguments, "+tokenizer.second_pattern=supr")
