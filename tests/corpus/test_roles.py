"""Role assignment, caching and the manifest."""

import hashlib
import json
import os
import pickle
import random
import shutil
from itertools import pairwise

import pytest

from lmaudit.corpus import Manifest, Partition, load_corpus, local
from lmaudit.corpus.test_split import open_test
from lmaudit.errors import UserError
from lmaudit.specs import ROLES, CorpusSpec

TEXTS = [f"Document {number} " + "é word" * (number % 40) for number in range(2_000)]


def write_records(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "".join(json.dumps({"text": t} if isinstance(t, str | None) else t) + "\n" for t in texts)
    )
    return path


def get_role_texts(corpus):
    return {role: list(open_test(corpus) if role == "test" else corpus.partition(role)) for role in ROLES}


def get_text_roles(corpus):
    return {text: role for role, texts in get_role_texts(corpus).items() for text in texts}


@pytest.fixture
def load_texts(tmp_path, store):
    def load_texts(texts, name="a.jsonl", **settings):
        return load_corpus(
            CorpusSpec.preset("files", path=write_records(tmp_path / name, texts), **settings), store
        )

    return load_texts


def test_split_follows_documented_rule(load_texts):
    expected = {role: [] for role in ROLES}
    for text in sorted(TEXTS, key=lambda text: hashlib.sha256(text.encode()).digest()):
        split_hash = int(hashlib.sha256(text.encode()).hexdigest()[-16:], 16) / 2**64
        ends = {"test": 0.04, "lm_val": 0.08, "tok_val": 0.11, "tok_fit": 0.46, "lm_train": 1}
        expected[next(role for role, end in ends.items() if split_hash < end)].append(text)
    corpus = load_texts(TEXTS)
    assert get_role_texts(corpus) == expected
    for role, texts in expected.items():
        digests = [hashlib.sha256(text.encode()) for text in texts]
        summary = corpus.manifest.partitions[role]
        assert (summary.documents, summary.bytes) == (len(texts), len("".join(texts).encode()))
        assert summary.sha256 == hashlib.sha256(b"".join(d.digest() for d in digests)).hexdigest()
        assert corpus.path.with_name(f"{role}.sha256").read_text().split() == [d.hexdigest() for d in digests]


def test_order_copies_and_other_documents_change_no_role(load_texts):
    whole = load_texts(TEXTS)
    shuffled = load_texts(
        random.Random(0).sample([*TEXTS, *TEXTS[:7], "", None, " \n"], len(TEXTS) + 10), "b.jsonl"
    )
    assert shuffled.hashes == whole.hashes
    assert (shuffled.manifest.documents_read, shuffled.manifest.duplicates, shuffled.manifest.empty) == (
        2_010,
        7,
        3,
    )
    assert get_text_roles(load_texts(TEXTS[::3], "c.jsonl")).items() <= get_text_roles(whole).items()


def test_other_shares_do_not_change_test(load_texts):
    changed = load_texts(TEXTS, shares={"lm_val": 0.2, "tok_fit": 0.19})
    assert changed.hashes["test"] == load_texts(TEXTS).hashes["test"]
    assert len(changed.partition("lm_val")) == pytest.approx(400, abs=60)


def test_a_cap_takes_a_prefix_through_the_document_that_reaches_it(load_texts):
    whole = list(load_texts(TEXTS).partition("lm_train"))
    exact = len("".join(whole[:10]).encode())
    for cap, count in ((1, 1), (exact, 10), (exact + 1, 11), (10**9, len(whole))):
        assert list(load_texts(TEXTS, bytes={"lm_train": cap}).partition("lm_train")) == whole[:count]


def test_changed_cap_shares_or_path_reuses_document_store(load_texts, monkeypatch):
    first = load_texts(TEXTS, bytes={"lm_train": 6e3})
    monkeypatch.setattr(local, "read_file_documents", None)
    assert load_texts(TEXTS, bytes={"lm_train": 6_000}, encoding="UTF8", name="a.jsonl").path == first.path
    moved = load_texts(TEXTS, "elsewhere/b.jsonl", bytes={"lm_train": 6_000})
    assert moved.hashes == first.hashes
    line = TEXTS.index(moved.partition("lm_val")[0]) + 1
    assert moved.partition("lm_val").get_origin(0).endswith(f"elsewhere/b.jsonl line {line}")
    assert load_texts(TEXTS, shares={"lm_val": 0.08, "lm_train": 0.5}).hashes != first.hashes


def test_edit_with_same_mtime_is_detected(tmp_path, store, caplog):
    path = write_records(tmp_path / "a.jsonl", TEXTS)
    before, stat = load_corpus(CorpusSpec(path=path), store), path.stat()
    path.write_text(path.read_text().replace("Document 7 ", "Dokument 7 "))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load_corpus(CorpusSpec(path=path), store)
    assert get_text_roles(after).keys() - get_text_roles(before).keys() == {TEXTS[7].replace("Doc", "Dok")}
    assert after.manifest.changed_files == [str(path)]
    assert f"1 file(s) changed since {before.path}" in caplog.text


def test_the_cache_is_disposable_and_damage_is_repaired(load_texts, store):
    first = load_texts(TEXTS)
    expected = get_role_texts(first)
    (text,) = store.root.glob("cache/corpus/*/text.bin")
    text.write_bytes(text.read_bytes().replace(b"word", b"ward"))
    assert get_role_texts(load_texts(TEXTS)) == expected
    shutil.rmtree(store.root / "cache")
    stored = Manifest.model_validate_json(first.path.read_bytes())
    assert (stored.format_version, stored.partitions) == (1, load_texts(TEXTS).manifest.partitions)


def test_output_directory_is_excluded(tmp_path, store):
    write_records(tmp_path / "a.jsonl", TEXTS)
    write_records(store.root / "mine" / "b.jsonl", TEXTS)
    for path in (tmp_path, tmp_path, tmp_path / "**" / "*", store.root / "mine" / "*"):
        assert load_corpus(CorpusSpec(path=path), store).manifest.documents_read == len(TEXTS)
    with pytest.raises(UserError, match="Choose another output_dir"):
        load_corpus(CorpusSpec(path=store.root), store)


def test_non_utf8_names_and_empty_files_are_reported(tmp_path, store, caplog):
    write_records(tmp_path / "in" / os.fsdecode(b"caf\xe9.jsonl"), TEXTS)
    write_records(tmp_path / "in" / "failed export.jsonl", [])
    corpus = load_corpus(CorpusSpec(path=tmp_path / "in"), store)
    assert "caf\\xe9.jsonl line" in corpus.partition("lm_val").get_origin(0)
    assert "failed export.jsonl holds no documents" in caplog.text


def test_a_group_has_one_role_and_a_copy_in_two_groups_is_kept_once(load_texts):
    rows = [{"text": text, "site": number % 200} for number, text in enumerate(TEXTS)]
    rows += [{"text": "Accept all cookies", "site": site} for site in range(200)]
    corpus = load_texts(rows, group_field="site")
    assigned = get_text_roles(corpus)
    assert all(len({assigned[text] for text in TEXTS[site::200]}) == 1 for site in range(200))
    assert (corpus.manifest.duplicates, assigned["Accept all cookies"]) == (199, "lm_train")
    assert load_texts(rows[::-1], "b.jsonl", group_field="site").hashes == corpus.hashes


def test_lines_stay_in_blocks_and_an_edit_moves_only_its_neighbours(tmp_path, store):
    lines = [f"Line {number} " + "word " * (number % 90) for number in range(10_000)]

    def assign_roles(lines, end):
        (tmp_path / "a.txt").write_bytes(end.join(lines).encode())
        split = {"shares": dict.fromkeys(ROLES, 0.2), "bytes": dict.fromkeys(ROLES)}
        return get_text_roles(
            load_corpus(CorpusSpec(path=tmp_path / "a.txt", document="line", **split), store)
        )

    before = assign_roles(lines, "\n")
    changes = sum(before[a] != before[b] for a, b in pairwise(lines))
    # Four in five ends of a block change the role.
    assert len("".join(lines)) / (changes / 0.8) == pytest.approx(10_000, rel=0.2)
    assert assign_roles(lines, "\r\n\r\n") == before
    after = assign_roles(["A new title " * 300, *lines], "\n")
    assert all(after[line] == before[line] for line in lines[500:])


def test_presplit_uses_each_role_whole(tmp_path, store):
    long = [f"{number} " + "x" * 400_000 for number in range(4)]
    write_records(tmp_path / "in/lm_val.jsonl", [*long, long[0]])
    write_records(tmp_path / "in/lm_train/part/a.jsonl", ["b", "c"])
    (tmp_path / "in/Tok_Fit.txt").write_text("a")
    for spec in (CorpusSpec.preset("presplit"), CorpusSpec(kind="presplit")):
        corpus = load_corpus(spec.replace(path=tmp_path / "in").with_train_bytes(1), store)
        actual = [sorted(corpus.partition(role)) for role in ("tok_fit", "lm_train", "lm_val")]
        assert (actual, corpus.manifest.duplicates) == ([["a"], ["b", "c"], long], 1)
    with pytest.raises(UserError, match=r"no documents for tok_val. Put text in tok_val.jsonl"):
        corpus.partition("tok_val")


def test_presplit_refuses_a_document_in_two_roles(tmp_path, store):
    write_records(tmp_path / "in/lm_train.jsonl", ["a", "b"])
    write_records(tmp_path / "in/test.jsonl", ["c", "d", "b"])
    with pytest.raises(UserError, match=r"two roles: .*lm_train.jsonl line 2 and .*test.jsonl line 3"):
        load_corpus(CorpusSpec(kind="presplit", path=tmp_path / "in"), store)


def test_filters_apply_to_test_only_when_opened(load_texts):
    corpus, filtered_roles = load_texts(TEXTS), []

    def find_sevens(partition):
        filtered_roles.append(partition.role)
        return [position for position, text in enumerate(partition) if "7" in text]

    smaller = corpus.without(find_sevens)
    with pytest.raises(UserError, match="sealed"):
        smaller.partition("test")
    assert filtered_roles == list(ROLES[:4])
    assert get_text_roles(smaller) == {
        text: role for text, role in get_text_roles(corpus).items() if "7" not in text
    }
    removed = [text.encode() for text in corpus.partition("lm_val") if "7" in text]
    assert smaller.excluded["lm_val"] == (len(removed), len(b"".join(removed)))
    assert smaller.hashes["lm_val"] == smaller.partition("lm_val").sha256 != corpus.hashes["lm_val"]


def test_samples_nest_and_depend_on_their_number_alone(load_texts):
    fit_partition = pickle.loads(pickle.dumps(load_texts(TEXTS).partition("tok_fit")))
    small, large = list(fit_partition.sample(2_000, 0)), list(fit_partition.sample(20_000, 0))
    assert large[: len(small)] == small
    assert len("".join(small[:-1]).encode()) < 2_000 <= len("".join(small).encode())
    assert list(Partition.from_texts(sorted(fit_partition)).sample(2_000, 0)) == small
    assert sorted(fit_partition.sample(10**9, 0)) == sorted(fit_partition)
    shared = len(set(large) & set(fit_partition.sample(20_000, 1))) / len(large)
    assert shared == pytest.approx(20_000 / fit_partition.text_bytes, abs=0.12)


def test_sizes_are_counted_from_the_text():
    partition = Partition.from_texts(["red fox ran", "é", "", "a @-@ b", "é"])
    assert (partition.document_bytes.tolist(), partition.text_bytes) == ([11, 2, 0, 7, 2], 22)
    assert (list(partition.select([3, 0])), partition.select([3]).get_origin(0)) == (
        ["a @-@ b", "red fox ran"],
        "document 4",
    )
    assert list(partition.select([])) == []


def test_sotu_fills_the_paper_protocol_and_keeps_its_split(store):
    corpus = load_corpus(CorpusSpec.preset("sotu").with_train_bytes(6_000_000), store)
    sizes = {role: summary.bytes for role, summary in corpus.manifest.partitions.items()}
    assert sizes["lm_train"] >= 6e6
    assert sizes["lm_val"] >= 5e5
    # Stored runs are keyed by these hashes, so a change to the rule would orphan them.
    assert corpus.hashes["lm_val"].startswith("f91c2766236f")
    assert corpus.partition("tok_fit").sample(100_000, 0).sha256.startswith("57cb9ac4cca7")


def test_partition_exposes_split_hashes_and_source(tmp_path, store):
    records = [{"text": text, "site": number % 50} for number, text in enumerate(TEXTS)]
    path = write_records(tmp_path / "in/last row 1.jsonl", records)
    train = load_corpus(CorpusSpec(path=path, group_field="site"), store).partition("lm_train")
    sites = [int(text.split()[1]) % 50 for text in train]
    assert (
        len(set(zip(sites, train.split_hashes, strict=True)))
        == len(set(sites))
        == len(set(train.split_hashes))
        > 1
    )
    assert train.get_source(3) == str(path)
    assert len(set(Partition.from_texts("abc").split_hashes)) == 3


def test_presplit_reports_unread_files(tmp_path, store, caplog):
    for name in ("lm_train.jsonl", "README.md", "dev.jsonl"):
        write_records(tmp_path / "in" / name, [name])
    spec = CorpusSpec(kind="presplit", path=tmp_path / "in")
    assert list(load_corpus(spec, store).partition("lm_train")) == ["lm_train.jsonl"]
    assert "'dev.jsonl'" in caplog.text
    assert "README" not in caplog.text
    write_records(tmp_path / "in/lm_train-00001.jsonl", ["more"])
    with pytest.raises(UserError, match=r"lm_train-00001.jsonl.* into lm_train/"):
        load_corpus(spec, store)


def test_plain_text_among_record_files_is_named(tmp_path, store, caplog):
    write_records(tmp_path / "in/a.jsonl", TEXTS[:3])
    load_corpus(CorpusSpec(path=tmp_path / "in"), store)
    assert not caplog.text
    (tmp_path / "in/download.sh").write_text("fetch a.jsonl")
    assert load_corpus(CorpusSpec(path=tmp_path / "in"), store).manifest.documents_read == 4
    assert "as plain text: 'download.sh'" in caplog.text


def test_exclude_lossy_accepts_a_single_value():
    assert CorpusSpec(exclude_lossy="a.model") == CorpusSpec(exclude_lossy=["a.model"])
