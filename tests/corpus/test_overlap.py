import random

import pytest

from lmaudit.corpus import Partition, overlap


def count_shared_bytes_naively(validation, training):
    training = [text.encode() for text in training]
    total = 0
    for text in map(str.encode, validation):
        starts = [i for i in range(len(text) - 127) if any(text[i : i + 128] in other for other in training)]
        total += len({position for start in starts for position in range(start, start + 128)})
    return total


def measure_texts(validation, training):
    return overlap.measure_overlap(Partition.from_texts(validation), Partition.from_texts(training))


@pytest.mark.parametrize("seed", range(8))
def test_overlap_equals_naive_search(seed, monkeypatch):
    monkeypatch.setattr(overlap, "_CHUNK_BYTES", 300)
    rng = random.Random(seed)
    phrases = ["".join(rng.choices("abé ", k=rng.randrange(20, 160))) for _ in range(25)] + [" " * 200]
    validation, training = (["".join(rng.choices(phrases, k=4)) for _ in range(n)] for n in (12, 6))
    result = measure_texts(validation, training)
    assert 0 < result.shared_bytes == count_shared_bytes_naively(validation, training) < result.checked_bytes
    assert result.checked_bytes == len("".join(validation).encode())


def test_a_passage_has_128_bytes_and_lies_in_one_document(paragraphs):
    text = paragraphs[0].encode("ascii", "ignore").decode()
    assert measure_texts([text], [text[50:178]]).shared_bytes == 128
    assert measure_texts([text], [text[50:177]]).shared_bytes == 0
    halves = [text[:100], text[100:200]]
    assert measure_texts(halves, halves).shared_bytes == 0
    assert measure_texts(["short"], ["short"]).share == 0


def test_checked_bytes_are_capped(paragraphs, monkeypatch):
    monkeypatch.setattr(overlap, "MAX_CHECKED_BYTES", 5_000)
    result = measure_texts(paragraphs, paragraphs)
    assert result.checked_bytes == 5_000
    assert 5_000 - 128 < result.shared_bytes <= 5_000
