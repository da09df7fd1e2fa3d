"""The metrics that look at words, characters, numbers and languages."""

import itertools
import sys

import numpy as np
import pytest

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.intrinsic.distribution import compute_gini, compute_renyi_entropy
from lmaudit.intrinsic.parallel import choose_reference_language, is_parallel
from lmaudit.intrinsic.segmentation import (
    NotApplicable,
    compute_digits_per_token,
    count_words,
    describe_digit_grouping,
    is_partial_character,
    segment_numbers,
)
from lmaudit.tokenization import RoundTrip


def count_digit_groups(*documents):
    """Documents are written with a bar between tokens."""
    tokens = [token.encode() for document in documents for token in document.split("|")]
    offsets = np.cumsum([0, *(document.count("|") + 1 for document in documents)])
    return segment_numbers(RoundTrip(np.arange(len(tokens)), offsets, np.ones(len(tokens)), []), tokens)


def test_digit_run_ends_at_non_digit_and_document_boundary():
    assert count_digit_groups("in| 19|845|,| 3.1|4|x|7", "8") == {(2, 3): 1, (1,): 3, (1, 1): 1}
    assert compute_digits_per_token(count_digit_groups("in| 19|845|,| 3")) == 2


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("1|9|8|4| |7", "single digits"),
        ("1984| 12345| 12", "whole"),
        ("201|5| 200|9| 4|5", "irregular"),
        ("201|5| 200|9| 45| 7", "threes from the left"),
        ("198|4| 123|456", "threes from the left"),
        ("1|984| 123|456", "threes from the right"),
        ("123|456", "threes"),
        ("198|4| 1|984", "irregular"),
        ("19|84", "irregular"),
    ],
)
def test_digit_grouping_rule_is_detected(text, rule):
    assert describe_digit_grouping(count_digit_groups(text)) == rule


def test_digit_metrics_are_undefined_without_numbers():
    assert isinstance(compute_digits_per_token(count_digit_groups("no| digits")), NotApplicable)
    assert isinstance(describe_digit_grouping(count_digit_groups("1|2| 345")), NotApplicable)


def test_partial_utf8_character_is_detected():
    whole = ["é", "a", "", "\ufffd", "中文"]
    assert not any(is_partial_character(text.encode()) for text in whole)
    assert all(map(is_partial_character, [b"\xc3", b"\xa9", b"a\xe4\xb8", b"\xa9a", b"\xa9\xc3"]))


def test_words_do_not_span_documents():
    texts = ["red  fox\r\nran", "off", "안녕 세상", "Tokyo (東京) is a large city"]
    assert count_words(Partition.from_texts(texts)) == 12


def test_word_count_matches_str_split():
    characters = [chr(point) for point in range(sys.maxunicode) if point < 0x3100 or chr(point).isspace()]
    texts = [f"abcde{character}f{character}{character}g" for character in characters]
    assert count_words(Partition.from_texts(texts)) == sum(len(text.split()) for text in texts)


@pytest.mark.parametrize("text", ["你好 世界\n再见", "これは ペン です", "สวัสดี ครับ", "acgt" * 100, " \n"])
def test_unspaced_text_has_no_word_count(text):
    assert isinstance(count_words(Partition.from_texts([text])), NotApplicable)


@pytest.mark.parametrize("order", [0, 0.5, 1, 2.5, 5000])
def test_uniform_entropy_is_log_count_at_any_order(order):
    assert compute_renyi_entropy([3, 0, 3, 3, 3], order) == pytest.approx(2)


def test_gini_is_half_the_relative_mean_difference():
    costs = [7, 1, 3, 3, 12]
    differences = [abs(a - b) for a, b in itertools.product(costs, repeat=2)]
    assert compute_gini(costs) == pytest.approx(np.mean(differences) / (2 * np.mean(costs)))
    assert compute_gini([4, 4, 4]) == 0


def test_parallel_detection_requires_correlated_sizes(paragraphs):
    english = [text[: 20 * (1 + index % 17)] for index, text in enumerate(paragraphs[:40])]
    longer = [text.upper() + "é" * (len(text) // 2) for text in english]

    def are_parallel(*files):
        return is_parallel({str(index): Partition.from_texts(texts) for index, texts in enumerate(files)})

    assert are_parallel(english, longer)
    assert are_parallel(["\n".join(english)], ["\r\n".join(longer) + "\r\n\r\n"])
    assert not are_parallel(english, longer, paragraphs[100:140])
    assert not are_parallel(english, longer[:-1])
    assert not are_parallel(["same"] * 20, ["size"] * 20)
    assert not are_parallel(english)


def test_reference_defaults_to_english():
    assert choose_reference_language(["deu", "enga", "eng_Latn"], None) == "eng_Latn"
    assert choose_reference_language(["deu", "pol"], None) == "deu"
    assert choose_reference_language(["en", "pol"], "pol") == "pol"
    with pytest.raises(UserError, match="Choose from: en, pol"):
        choose_reference_language(["en", "pol"], "fr")
