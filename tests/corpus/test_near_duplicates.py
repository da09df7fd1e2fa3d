import json
import random
import textwrap

import pytest

from lmaudit.corpus import load_corpus, near_duplicates, selection
from lmaudit.corpus.test_split import open_test
from lmaudit.specs import CorpusSpec

NAVIGATION = "Home | News | Contact us\n"


def write_records(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def make_near_duplicate(text, seed=0):
    words, rng = text.split(" "), random.Random(seed)
    for index in rng.sample(range(len(words)), 2):
        words[index] = rng.choice(["zebra", "quartz", "violin"])
    return NAVIGATION + " ".join(words)


@pytest.fixture
def load_split(tmp_path, store):
    def load_split(settings=None, **roles):
        for role, texts in roles.items():
            write_records(tmp_path / "split" / f"{role}.jsonl", texts)
        return load_corpus(CorpusSpec(kind="presplit", path=tmp_path / "split", **(settings or {})), store)

    return load_split


@pytest.mark.parametrize("word_count", [18, 30, 1_000])
def test_near_duplicates_are_removed_and_counted(cli, load_split, paragraphs, word_count):
    texts = [" ".join(text.split()[:word_count]) for text in paragraphs]
    roles = {"lm_val": texts[:20], "test": texts[20:40], "tok_val": texts[40:60]}
    roles |= {"tok_fit": texts[60:300], "lm_train": texts[300:]}
    clean = load_split(**roles)
    copies = [make_near_duplicate(text, seed) for seed, text in enumerate(texts[:60])]
    leaky = load_split(
        **roles | {"tok_fit": roles["tok_fit"] + copies[:20], "lm_train": texts[300:] + copies[20:]}
    )
    assert leaky.hashes == clean.hashes
    assert len(clean.partition("tok_fit")) + len(clean.partition("lm_train")) >= 0.99 * 540
    removed = cli.json("corpus", "corpus=presplit", f"corpus.path='{leaky.spec.path}'")["near_duplicates"]
    expected_bytes = (
        len("".join(roles["tok_fit"] + copies[:20]).encode()) - clean.partition("tok_fit").text_bytes
    )
    assert removed["tok_fit"]["bytes"] == expected_bytes
    assert removed["lm_train"]["documents"] == 340 - len(clean.partition("lm_train"))


def test_embedded_excerpted_and_reformatted_text_is_removed(load_split, paragraphs):
    article = "\n".join(paragraphs[20:40])
    copies = [
        "\n".join([*paragraphs[100:140], paragraphs[0], *paragraphs[140:180]]),
        paragraphs[25],
        "\n".join([*paragraphs[200:240], *paragraphs[30:37]]),
        paragraphs[1].upper().replace(" ", "\r\n"),
    ]
    corpus = load_split(lm_val=[*paragraphs[:10], article], lm_train=copies + paragraphs[300:400])
    assert set(corpus.partition("lm_train")) == set(paragraphs[300:400])


@pytest.mark.parametrize("first_code_point", [0x4E00, 0x0E01, 0x0430], ids=["han", "thai", "cyrillic"])
def test_scripts_without_spaces(load_split, first_code_point):
    rng = random.Random(0)
    texts = ["".join(chr(first_code_point + rng.randrange(32)) for _ in range(60)) for _ in range(200)]
    copies = [f"{NAVIGATION}{text[:20]}x{text[21:40]}y{text[41:]}" for text in texts[:20]]
    assert set(load_split(test=texts[:20], tok_fit=texts[20:] + copies).partition("tok_fit")) == set(
        texts[20:]
    )


@pytest.mark.parametrize("header_count", [1, 10])
def test_shared_headers_are_not_duplicates(load_split, paragraphs, header_count):
    headers = ["\n".join(paragraphs[index : index + 3]) for index in range(0, 3 * header_count, 3)]
    texts = [
        f"{headers[index % header_count]}\n{text[:200]}" for index, text in enumerate(paragraphs[100:400])
    ]
    corpus = load_split(lm_val=texts[:30], lm_train=[*texts[30:], NAVIGATION + texts[0]])
    assert set(corpus.partition("lm_train")) == set(texts[30:])


@pytest.mark.parametrize("word_count", [5, 8, 11])
def test_short_line_with_navigation_and_one_edit_is_removed(load_split, word_count):
    rng = random.Random(0)
    lines = [[rng.randbytes(2).hex() for _ in range(word_count)] for _ in range(200)]
    texts = [" ".join(words) for words in lines]
    copies = [5 * NAVIGATION + " ".join([*words[:2], "zebra", *words[3:]]) for words in lines[:20]]
    assert set(load_split(test=texts[:20], lm_train=texts[20:] + copies).partition("lm_train")) == set(
        texts[20:]
    )


def test_a_shared_stock_phrase_is_not_a_copy(load_split, paragraphs):
    held_out = "'Under the north wall,' replied the elderly gentleman, after a pause"
    other = "'Never again,' replied the elderly gentleman, as he buttoned his coat"
    corpus = load_split(lm_val=[held_out], lm_train=[other, make_near_duplicate(held_out), *paragraphs[:20]])
    assert set(corpus.partition("lm_train")) == {other, *paragraphs[:20]}


def test_clean_text_in_short_lines_loses_under_one_percent(load_split, paragraphs):
    lines = list(dict.fromkeys(textwrap.wrap(" ".join(paragraphs), 70)))
    assert len(load_split(lm_val=lines[:500], lm_train=lines[500:]).partition("lm_train")) > 0.99 * (
        len(lines) - 500
    )


def test_short_template_instances_are_kept(load_split):
    texts = [f"Your order {number} has been shipped" for number in range(1000, 1200)]
    assert len(load_split(lm_val=texts[:10], lm_train=texts[10:]).partition("lm_train")) == 190


def test_sharded_index_finds_the_same_copies(load_split, paragraphs, monkeypatch):
    monkeypatch.setattr(near_duplicates, "MAX_FINGERPRINTS", 1_500)
    copies = [make_near_duplicate(text) for text in paragraphs[:40]]
    corpus = load_split(lm_val=paragraphs[:40], lm_train=paragraphs[300:400] + copies)
    assert len(near_duplicates.split_held_out([corpus.partition("lm_val")])) > 2
    assert set(corpus.partition("lm_train")) == set(paragraphs[300:400])


def test_document_with_many_copies_loses_all_of_them(load_split, paragraphs):
    copies = [make_near_duplicate(paragraphs[0], seed) for seed in range(200)]
    corpus = load_split(lm_val=paragraphs[:10], lm_train=paragraphs[100:200] + copies)
    assert set(corpus.partition("lm_train")) == set(paragraphs[100:200])


@pytest.mark.parametrize("kind", ["files", "hub"])
def test_cap_is_refilled_after_removal(tmp_path, store, paragraphs, kind):
    texts = [f"{number}. {text}" for text in paragraphs for number in range(3)]
    write_records(tmp_path / "set" / "train.jsonl", texts)
    caps = {"tok_val": 20_000, "lm_val": 20_000, "test": 20_000, "tok_fit": 100_000, "lm_train": 100_000}
    corpus = load_corpus(CorpusSpec(kind=kind, path=tmp_path / "set", bytes=caps), store)
    held_out = {
        text[3:] for text in (*open_test(corpus), *corpus.partition("lm_val"), *corpus.partition("tok_val"))
    }
    for role in ("tok_fit", "lm_train"):
        assert not held_out & {text[3:] for text in corpus.partition(role)}
        assert corpus.partition(role).text_bytes >= 100_000
        assert corpus.manifest.near_duplicates[role].documents > 0


def test_selection_is_cached_and_can_be_turned_off(load_split, paragraphs, monkeypatch):
    roles = {"lm_val": paragraphs[:5], "lm_train": [make_near_duplicate(paragraphs[0]), paragraphs[9]]}
    first = load_split(**roles)
    monkeypatch.setattr(selection, "HeldOutIndex", None)
    assert load_split(**roles).hashes == first.hashes
    assert len(load_split({"keep_near_duplicates": True}, **roles).partition("lm_train")) == 2
