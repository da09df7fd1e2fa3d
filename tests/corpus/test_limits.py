"""Past a limit, a file is refused before it fills memory or the disk."""

import gzip
import json
import tracemalloc
from compression import zstd

import pyarrow as pa
import pytest
from pyarrow import ipc, parquet

from lmaudit.corpus import load_corpus, read_documents
from lmaudit.corpus.readers import limits
from lmaudit.errors import UserError
from lmaudit.specs import CorpusSpec


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "document"),
    [
        ("a.txt", "a" * 1001, "file"),
        ("a.txt", "é" * 501, "file"),
        ("a.txt", "a" * 1001, "line"),
        ("a.txt", "a\n" * 600, "paragraph"),
        ("a.txt", "a\n" * 600, "wikitext"),
        ("a.jsonl", json.dumps({"text": "a" * 1001}), "file"),
        ("a.json", json.dumps([{"text": "a" * 2000}]), "file"),
        ("a.csv", "text\n" + "a" * 1001, "file"),
    ],
    ids=lambda value: value[:9],
)
def test_oversized_document_is_rejected(tmp_path, monkeypatch, name, content, document):
    monkeypatch.setattr(limits, "MAX_DOCUMENT_BYTES", 1000)
    (tmp_path / name).write_text(content, "utf-8")
    with pytest.raises(UserError, match=f"{name}.* is over 1 KB"):
        list(read_documents(tmp_path / name, document=document))


def test_long_compressible_document_is_accepted(tmp_path):
    text = " " * 1_100_000 + "x"
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(f"text\n{text}".encode()))
    assert [document.text for _, document in read_documents(tmp_path / "a.csv.gz")] == [text]


@pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".zst", zstd.compress)])
@pytest.mark.parametrize("unit", [b"a" * 1000, b'"a"\n' * 250], ids=["one line", "many lines"])
def test_decompression_bomb_is_rejected_with_bounded_memory(tmp_path, store, suffix, compress, unit):
    path = tmp_path / f"bomb.jsonl{suffix}"
    path.write_bytes(compress(unit * 10_000) * 200)

    def load():
        with pytest.raises(UserError, match="expands to more than 200 times"):
            load_corpus(CorpusSpec(path=path), store)

    assert measure_peak_bytes(load) < 150e6
    assert not list((store.root / "cache" / "corpus").iterdir())


@pytest.mark.parametrize(("rows", "size"), [(1, 40_000_000), (2_000, 1_000_000)])
def test_parquet_bomb_is_rejected(tmp_path, rows, size):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int32()), ["a" * size])
    parquet.write_table(
        pa.table({"text": column}), tmp_path / "a.parquet", compression="zstd", store_schema=False
    )
    with pytest.raises(UserError, match="expands to more than"):
        sum(1 for _ in read_documents(tmp_path / "a.parquet"))


@pytest.mark.parametrize("open_writer", [ipc.new_file, ipc.new_stream])
def test_arrow_bomb_is_rejected_before_decompression(tmp_path, open_writer):
    table, options = pa.table({"text": ["a" * 40_000_000]}), ipc.IpcWriteOptions(compression="zstd")
    with open_writer(tmp_path / "a.arrow", table.schema, options=options) as writer:
        writer.write_table(table)
    allocated_bytes = pa.default_memory_pool().total_bytes_allocated()
    with pytest.raises(UserError, match="expands to more than"):
        list(read_documents(tmp_path / "a.arrow"))
    assert pa.default_memory_pool().total_bytes_allocated() - allocated_bytes < 1e6


def test_expansion_limit_applies_to_all_files_together(tmp_path, store):
    (tmp_path / "in").mkdir()
    for number in range(5):
        (tmp_path / f"in/{number}.txt.zst").write_bytes(zstd.compress(b"%d" % number * 8_000_000))
    assert len(list(read_documents(tmp_path / "in/0.txt.zst"))) == 1
    with pytest.raises(UserError, match=r"2.txt.zst expands .* 2 file\(s\) before it"):
        load_corpus(CorpusSpec(path=tmp_path / "in"), store)


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".txt"])
def test_peak_memory_is_independent_of_corpus_size(tmp_path, store, suffix):
    texts = [f"{number} " + "word " * 4_000 for number in range(1_000)]
    content = {
        ".jsonl": "\n".join(map(json.dumps, texts)),
        ".json": json.dumps(texts),
        ".csv": "\n".join(["text", *texts]),
        ".txt": "\n".join(texts),
    }
    (tmp_path / f"a{suffix}").write_text(content[suffix])
    spec = CorpusSpec(path=tmp_path / f"a{suffix}", document="line")
    assert measure_peak_bytes(lambda: sum(map(len, load_corpus(spec, store).partition("lm_train")))) < 4e6
