import random
import subprocess
import sys
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from tokenization import naive_bpe as naive
from tokenization.texts import (
    build_overrides,
    fit_preset,
    generate_repetitive_documents,
    generate_text,
    write_corpus,
)

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.specs import CorpusSpec, TokenizerSpec
from lmaudit.store import Store
from lmaudit.tokenization import (
    compute_unigram_bits,
    draw_fitting_sample,
    fit_merges,
    open_corpus,
    round_trip,
)
from lmaudit.tokenization.bpe.counting import Pretokens
from lmaudit.tokenization.bpe.merge_path import count_mdl_merges
from lmaudit.tokenization.bpe.merges import fit_plain
from lmaudit.tokenization.bpe.pretokenize import count_pretokens
from lmaudit.tokenization.bpe.trainer import BYTE_TYPES, learn_merges
from lmaudit.tokenization.kinds.shrinkage import fit_shrinkage, split_streams
from lmaudit.tokenization.kinds.superbpe import continue_unsplit
from lmaudit.tokenization.patterns import PATTERNS

REGEXES = [*(PATTERNS[name] for name in ("raw", "gpt2", "gpt4", "attach")), r"[a-b]+|\d"]


@pytest.fixture
def toy(toy_corpus):
    return CorpusSpec.preset("presplit", path=toy_corpus)


def assert_replays(merges, documents):
    """The applied counts and the library's ids are those of replaying the list."""
    pretokens, applied = naive.replay_merges(
        naive.pretokenize_documents(documents, merges.pattern), merges.pairs.tolist()
    )
    assert merges.applied_counts.tolist() == applied
    assert (
        merges.byte_counts.tolist() == np.bincount(list("".join(documents).encode()), minlength=256).tolist()
    )
    ids = np.concatenate(merges.to_tokenizer().encode(documents))
    assert ids.tolist() == [token for pretoken in pretokens for token in pretoken]


@pytest.mark.both_tokenizers
@pytest.mark.parametrize("regex", REGEXES)
def test_the_trainer_equals_the_reference_implementation(regex):
    for seed in range(40):
        rng = random.Random(seed)
        documents, limit = generate_repetitive_documents(rng), rng.choice([3, 20, 10_000])
        merges = fit_plain(Partition.from_texts(documents), regex, limit)
        assert merges.pairs.tolist() == naive.fit_merges(
            naive.pretokenize_documents(documents, regex), limit
        ), seed
        assert_replays(merges, documents)


@pytest.mark.parametrize("pattern", ["raw", "gpt2"])
def test_the_trainer_equals_the_reference_implementation_on_english(paragraphs, store, pattern):
    merges = fit_merges(Partition.from_texts(paragraphs[:8]), pattern, 450, store)
    assert merges.pairs.tolist() == naive.fit_merges(
        naive.pretokenize_documents(paragraphs[:8], PATTERNS[pattern]), 450 - 256
    )


@pytest.mark.both_tokenizers
@pytest.mark.parametrize("name", ["gpt2", "gpt2_marks", "gpt4", "qwen", "o200k", "tekken", "attach"])
def test_counting_chunks_first_changes_no_pretoken(name, paragraphs):
    rng = random.Random(0)
    spaces = "\t\n\x0b\x0c\r\x1c\x85\xa0\u1680\u180e\u2000\u200a\u200b\u2028\u2029\u202f\u205f\u3000"
    documents = [generate_text(rng, 60) for _ in range(600)] + paragraphs[:250]
    documents += [f"a{space}{' ' * n}{tail}" for space in spaces for n in (1, 2) for tail in ("b", "", "\n")]

    def count_by_bytes(regex):
        pretokens = count_pretokens(Partition.from_texts(documents), regex)
        parts = np.split(pretokens.text, pretokens.offsets[1:-1])
        return {
            part.tobytes(): repeats for part, repeats in zip(parts, pretokens.counts.tolist(), strict=True)
        }

    # In a group, the pattern is not recognized, and runs over whole documents.
    assert count_by_bytes(PATTERNS[name]) == count_by_bytes(f"(?:{PATTERNS[name]})")


def test_pretoken_counts_equal_those_of_a_counter(paragraphs):
    pretokens = count_pretokens(Partition.from_texts(paragraphs), PATTERNS["gpt2"])
    parts = (part.tobytes() for part in np.split(pretokens.text, pretokens.offsets[1:-1]))
    expected = Counter(map(bytes, naive.pretokenize_documents(paragraphs, PATTERNS["gpt2"])))
    assert sorted(zip(parts, pretokens.counts.tolist(), strict=True)) == sorted(expected.items())


def test_overlaps_rank_a_pair_but_are_not_applied(store):
    merges = fit_merges(Partition.from_texts(["zzz", "ab"]), None, 257, store)
    assert (merges.pairs.tolist(), merges.applied_counts.tolist()) == ([[122, 122]], [1])


def test_a_pair_that_occurs_more_than_2_to_the_31_times_merges_first():
    pretokens = Pretokens(np.frombuffer(b"abyz", np.uint8), np.array([0, 2, 4]), np.array([5, 2**31 + 1]))
    pairs, applied_counts = learn_merges(*pretokens.to_symbols(), BYTE_TYPES, 2)
    assert (pairs.tolist(), applied_counts.tolist()) == ([[121, 122], [97, 98]], [2**31 + 1, 5])


def test_merges_span_lines(store):
    merges = fit_merges(Partition.from_texts(["a\n\n" * 50]), None, 257, store)
    assert merges.to_tokenizer().token_bytes[256] == b"\n\n"


def test_a_long_random_string_is_fitted_in_linear_memory():
    script = """
import numpy as np
from lmaudit.corpus import Partition
from lmaudit.tokenization.bpe.merges import fit_plain
def read_peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
text = np.frombuffer(b"acgt", np.uint8)[np.random.default_rng(0).integers(4, size=3_000_000, dtype=np.uint8)]
sample = Partition.from_texts([text.tobytes().decode()])
fit_plain(Partition.from_texts(["warm up"]), None, 9)
before = read_peak()
merges = fit_plain(sample, None, 65_280)
print(len(merges), (read_peak() - before) / sample.text_bytes)
"""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    merges, memory_per_byte = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert int(merges) == 65_280
    assert float(memory_per_byte) < 40


def test_running_out_of_pairs_is_reported(cli, tmp_path):
    corpus = build_overrides(write_corpus(tmp_path / "c", tok_fit=["abab"]))
    result = cli.json("fit", *corpus, "tokenizer=raw", "tokenizer.vocab_size=1000")
    assert (result["vocab_size"], result["requested_vocab_size"], result["fit_bytes"]) == (258, 1000, 4)
    assert "258 types, not 1,000" in cli("fit", *corpus, "tokenizer=raw", "tokenizer.vocab_size=1000").out


def test_a_cached_fit_serves_smaller_vocabularies_with_the_same_hash(toy, store, monkeypatch):
    sample = draw_fitting_sample(TokenizerSpec(), open_corpus(toy, store))
    direct = fit_plain(sample, None, 500 - 256).to_tokenizer()
    fit_preset(toy, store, "raw", vocab_size=20_000)
    monkeypatch.delattr("lmaudit.tokenization.bpe.merges.fit_plain")
    assert fit_preset(toy, store, "raw", vocab_size=500).tokenizer.sha256 == direct.sha256


def test_a_cached_fit_that_is_too_short_is_not_used(paragraphs, store, monkeypatch):
    monkeypatch.setattr("lmaudit.tokenization.bpe.merges._MIN_MERGE_LIMIT", 0)
    sample = Partition.from_texts(paragraphs[:20])
    assert [fit_merges(sample, None, size, store).vocab_size for size in (300, 400, 350)] == [300, 400, 350]


def test_stopping_rules_truncate_the_merge_list(toy, store):
    all_merges = fit_merges(draw_fitting_sample(TokenizerSpec(), open_corpus(toy, store)), None, None, store)
    count_one = fit_preset(toy, store, "raw", stop="count_one")
    assert count_one.tokenizer.vocab_size == 256 + all_merges.applied_counts.tolist().index(1)
    assert "stop=count_one" in count_one.shortfall
    assert fit_preset(toy, store, "raw", stop="count_one", vocab_size=300).shortfall is None
    for requested in (256, 16_384):
        assert fit_preset(
            toy, store, "raw", stop="mdl", vocab_size=requested
        ).tokenizer.vocab_size == 256 + count_mdl_merges(all_merges)


@pytest.mark.both_tokenizers
def test_superbpe_equals_the_naive_two_stages():
    for seed in range(40):
        documents = generate_repetitive_documents(random.Random(seed))
        sample = Partition.from_texts(documents)
        first = naive.fit_merges(naive.pretokenize_documents(documents, PATTERNS["gpt2"]), 8)
        unsplit, _ = naive.replay_merges(naive.pretokenize_documents(documents, None), first)
        merges = continue_unsplit(fit_plain(sample, PATTERNS["gpt2"], 8), sample, 256 + 30)
        assert merges.pairs.tolist() == first + naive.fit_merges(
            unsplit, 30 - len(first), 256 + len(first)
        ), seed
        assert_replays(merges, documents)


def test_superbpe_crosses_spaces_only_after_its_transition(toy, store):
    tokens = fit_preset(toy, store, "superbpe", vocab_size=1000, transition_size=800).tokenizer.token_bytes
    assert tokens[:800] == fit_preset(toy, store, "gpt2", vocab_size=800).tokenizer.token_bytes
    assert b" of the" in tokens[800:]


@pytest.mark.parametrize("weight", ["0", "0.35", "0.75", "1"])
def test_shrinkage_equals_the_naive_ranking(weight):
    for seed in range(30):
        rng = random.Random(seed)
        documents, regex = generate_repetitive_documents(rng), rng.choice([None, PATTERNS["gpt2"]])
        fitting, scoring = split_streams(Partition.from_texts(documents))
        weights = ((1 - Fraction(weight)) / fitting.text_bytes, Fraction(weight) / scoring.text_bytes)
        expected = naive.fit_merges(
            naive.pretokenize_documents(fitting, regex),
            60,
            256,
            naive.pretokenize_documents(scoring, regex),
            weights,
        )
        merges = fit_shrinkage(fitting, scoring, float(weight), regex, 256 + 60)
        assert merges.pairs.tolist() == expected, seed
        assert_replays(merges, documents)


def test_shrinkage_chooses_its_weight_on_tok_val(toy, store):
    held_out = open_corpus(toy, store).partition("tok_val")
    chosen = fit_preset(toy, store, "shrinkage", vocab_size=1000)
    bits = {}
    for weight in (0, 0.25, 0.5, 0.75, 1):
        tokenizer = fit_preset(toy, store, "shrinkage", vocab_size=1000, weight=weight).tokenizer
        counts = np.bincount(round_trip(tokenizer, chosen.sample).ids, minlength=1000)
        bits[compute_unigram_bits(counts)[round_trip(tokenizer, held_out).ids].sum()] = (
            weight,
            tokenizer.sha256,
        )
    assert (chosen.details["weight"], chosen.tokenizer.sha256) == bits[min(bits)]
    assert chosen.details["fitting_bytes"] / chosen.fit_bytes == pytest.approx(0.395, abs=0.005)


def test_shrinkage_needs_two_documents(tmp_path, store):
    with pytest.raises(UserError, match="two documents"):
        fit_preset(write_corpus(tmp_path / "c", tok_fit=["only one"]), store, "shrinkage")


def test_the_sample_determines_the_tokenizer(toy, store, tmp_path):
    first, second = (fit_preset(toy, store, "gpt2", fit_bytes=20_000, sample=number) for number in (0, 1))
    assert 20_000 <= first.fit_bytes == sum(len(text.encode()) for text in first.sample) < 21_100
    assert first.tokenizer.sha256 != second.tokenizer.sha256
    refitted = fit_preset(toy, Store(tmp_path / "other"), "gpt2", fit_bytes=20_000, name="a label")
    assert refitted.tokenizer.sha256 == first.tokenizer.sha256


@pytest.mark.both_tokenizers
@pytest.mark.parametrize(("characters", "tokens"), [(21_845, 1), (21_846, 2)])
def test_no_token_is_longer_than_the_library_loads(store, characters, tokens):
    sample = Partition.from_texts(["\u4e00" * characters])
    for merges in (
        fit_merges(sample, None, None, store),
        continue_unsplit(fit_plain(sample, None, 5), sample, 999),
    ):
        assert len(round_trip(merges.to_tokenizer(), sample).ids) == tokens


def test_long_pretokens_with_equal_hashes_are_counted_separately(monkeypatch):
    monkeypatch.setattr("lmaudit.tokenization.bpe.counting._RESERVED_STRINGS", 4)
    monkeypatch.setattr("lmaudit.tokenization.bpe.counting._BATCH_BYTES", 100)
    # With one tag for all, only the comparison of their bytes distinguishes them.
    monkeypatch.setattr(
        "lmaudit.tokenization.bpe.counting._compute_tags",
        lambda _, index: np.zeros(len(index) + 64, np.int32),
    )
    words = ["a" * index + "b" + "a" * (size - index - 1) for size in range(1, 34) for index in range(size)]
    pretokens = count_pretokens(Partition.from_texts(words * 2), PATTERNS["gpt2"])
    assert [part.tobytes().decode() for part in np.split(pretokens.text, pretokens.offsets[1:-1])] == words
    assert set(pretokens.counts.tolist()) == {2}
