"""The replayed curve, held-out code and Occam bound against slow computations from the tokens themselves."""

import math
from collections import Counter
from itertools import chain

import numpy as np
import pytest
import regex
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lmaudit.corpus import Partition
from lmaudit.intrinsic import occam
from lmaudit.intrinsic.heldout import compute_heldout_bits
from lmaudit.intrinsic.occam import OccamBound, build_occam_grid, compute_occam_bound, compute_occam_limit
from lmaudit.tokenization import Merges, round_trip
from lmaudit.tokenization.bpe.merge_path import (
    compute_mdl_curve,
    count_mdl_merges,
    count_merges_before,
    replay_counts,
)
from lmaudit.tokenization.bpe.merges import fit_plain
from lmaudit.tokenization.patterns import PATTERNS

texts = st.lists(st.text("aaab é", min_size=1, max_size=40), min_size=1, max_size=4)
patterns = st.sampled_from([None, PATTERNS["gpt2"]])


def fit_full_path(documents, pattern=None):
    return fit_plain(Partition.from_texts(documents), pattern, 10**6)


def iter_encodings(merges, documents):
    """The ids of each document after 0, 1, 2, ... merges, by search and replace."""
    split = (regex.findall(merges.pattern, text) if merges.pattern else [text] for text in documents)
    rows = [[part.encode().decode("latin-1") for part in parts] for parts in split]
    for k in range(len(merges) + 1):
        yield [list(map(ord, "".join(parts))) for parts in rows]
        if k < len(merges):
            pair = "".join(map(chr, merges.pairs[k]))
            rows = [[part.replace(pair, chr(256 + k)) for part in parts] for parts in rows]


def compute_online_kt_bits(tokens, vocab_size):
    seen, bits = Counter(), 0.0
    for n, token in enumerate(tokens):
        bits -= math.log2((seen[token] + 0.5) / (n + vocab_size / 2))
        seen[token] += 1
    return bits


def compute_unigram_code(documents, vocab_size):
    counts = Counter(token for ids in documents for token in ids)
    return [-math.log2((counts[d] + 0.5) / (counts.total() + vocab_size / 2)) for d in range(vocab_size)]


@settings(deadline=None, max_examples=60)
@given(texts, patterns)
@example(["aaaa"], None)
@example(["aaa", "aaaaaaa", "abababa"], None)
@example(["a"], None)
def test_curve_matches_online_kt_predictor(documents, pattern):
    merges = fit_full_path(documents, pattern)
    curve = compute_mdl_curve(merges)
    assert list(curve.vocab_sizes) == list(range(256, 257 + len(merges)))
    for k, encoded in enumerate(iter_encodings(merges, documents)):
        tokens = list(chain(*encoded))
        assert list(replay_counts(merges, k)) == list(np.bincount(tokens, minlength=256 + k))
        assert curve.tokens[k] == len(tokens)
        assert curve.corpus_bits[k] == pytest.approx(compute_online_kt_bits(tokens, 256 + k), abs=1e-7)
        assert curve.tokenizer_bits[k] == pytest.approx(sum(2 * math.log2(256 + i) for i in range(k)))


def test_rounding_error_does_not_accumulate(paragraphs):
    merges = fit_full_path(paragraphs[:200])
    assert len(merges) > 20_000
    # At the end of a raw path, each document is one token of a type of its own.
    expected = compute_online_kt_bits(range(200), merges.vocab_size)
    assert compute_mdl_curve(merges).corpus_bits[-1] == pytest.approx(expected, abs=1e-5)


def test_argmin_minimizes_description_length(paragraphs):
    documents = paragraphs[:3]
    merges = fit_full_path(documents).take_prefix(150)
    totals = [
        compute_online_kt_bits(chain(*encoded), 256 + k) + sum(2 * math.log2(256 + i) for i in range(k))
        for k, encoded in enumerate(iter_encodings(merges, documents))
    ]
    assert 0 < count_mdl_merges(merges) == np.argmin(totals) < 150


def test_curve_matches_published_values():
    """At V = 44,361 and N = 894,031: L(h) = 1.24e6 bits, and (V - 1)/2 x log2 N = 4.38e5 bits."""
    k, tokens = 44_361 - 256, 894_031
    byte_counts = np.zeros(256, np.int64)
    byte_counts[0] = tokens + 20 * k
    curve = compute_mdl_curve(Merges(np.zeros((k, 2), np.int32), np.full(k, 20), byte_counts, None))
    assert (curve.vocab_sizes[-1], curve.tokens[-1]) == (44_361, tokens)
    assert curve.tokenizer_bits[-1] == pytest.approx(1.24e6, abs=0.005e6)
    assert (curve.vocab_sizes[-1] - 1) / 2 * math.log2(curve.tokens[-1]) == pytest.approx(4.38e5, abs=0.01e5)


@pytest.mark.parametrize(("applied", "frontier"), [([9, 3, 2, 3, 1], 2), ([2, 5], 0), ([5, 4], 2), ([], 0)])
def test_frontier_precedes_first_small_count(applied, frontier):
    merges = Merges(np.zeros((len(applied), 2), np.int32), np.array(applied), np.zeros(256), None)
    assert count_merges_before(merges, 2) == frontier


@settings(deadline=None, max_examples=60)
@given(texts, texts, patterns)
@example(["aaaaaaaa"], ["aaaaaaa", "aaa", "baaaaab"], None)
@example(["abababab"], ["ababababab", "bab"], None)
def test_heldout_bits_match_reencoding(documents, heldout, pattern):
    merges = fit_full_path(documents, pattern)
    expected = []
    for k, (fitting, heldout_ids) in enumerate(
        zip(*(iter_encodings(merges, t) for t in (documents, heldout)), strict=True)
    ):
        code = compute_unigram_code(fitting, 256 + k)
        expected.append(sum(code[token] for ids in heldout_ids for token in ids))
    assert list(compute_heldout_bits(merges, Partition.from_texts(heldout))) == pytest.approx(
        expected, abs=1e-7
    )


def test_occam_bound_matches_formula(paragraphs):
    documents = [paragraphs[0], paragraphs[1][:90], "aaaaaaa"]
    sample, merges = Partition.from_texts(documents), fit_full_path(documents).take_prefix(270)
    encoded = round_trip(merges.to_tokenizer(), sample)
    for k, ids in enumerate(iter_encodings(merges, documents)):
        code = [math.ceil(bits) for bits in compute_unigram_code(ids, 256 + k)]
        rates = [
            sum(code[t] for t in document_ids) / len(text.encode())
            for document_ids, text in zip(ids, documents, strict=True)
        ]
        described = sum(2 * (255 + i).bit_length() for i in range(k)) + (256 + k) * max(code).bit_length()
        expected = sum(rates) / 3 + max(rates) * math.sqrt((described * math.log(2) + math.log(20)) / 6)
        assert compute_occam_bound(merges, k, encoded, sample.document_bytes).bpb == pytest.approx(expected)


def test_bound_is_vacuous_above_eight_bpb():
    assert OccamBound(256, 5.0, 6.0, hypothesis_bits=1280, documents=1_700).vacuous
    assert not OccamBound(256, 5.0, 6.0, hypothesis_bits=1280, documents=1_800).vacuous


def test_occam_grid_has_endpoints_and_four_sizes_per_octave():
    assert build_occam_grid(0) == [0]
    assert [256 + k for k in build_occam_grid(300)] == [256, 304, 362, 431, 512, 556]


def test_occam_limit_stops_at_count_one_or_vocabulary_bytes(monkeypatch):
    merges = fit_full_path(["a" * 64])
    assert list(merges.applied_counts) == [32, 16, 8, 4, 2, 1]
    assert compute_occam_limit(merges) == 5
    monkeypatch.setattr(occam, "MAX_VOCABULARY_BYTES", 2 + 4 + 8)
    assert compute_occam_limit(merges) == 3
