"""Bytes reach the metric as they were written, whatever the format and however the file was saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
from compression import zstd

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import ipc, parquet

from lmaudit.corpus import read_documents
from lmaudit.corpus.readers import json_values
from lmaudit.errors import UserError

EDGE_CASE_TEXTS = [
    *("NA", "null", "None", "007", "1.50", "2020-01-01", "true"),
    *("red\r\nfox\r\n", "lone\rreturn", "one\u2028document\x85\x0c", "red\0fox", "a @-@ b"),
    *('she said "no", then; left', "  padded\t", "\ufeffmarked", "é́ 漢字 🦊"),
]
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress}
COMPRESSORS[".zst"] = zstd.compress


def encode_csv(texts, delimiter):
    out = io.StringIO(newline="")
    csv.writer(out, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    return out.getvalue().encode()


def encode_columnar(texts, writer):
    table, out = pa.table({"id": range(len(texts)), "text": texts}), io.BytesIO()
    with writer(out, table.schema) as file:
        file.write_table(table)
    return out.getvalue()


WRITERS = {
    ".jsonl": lambda texts: "".join(
        json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts
    ).encode(),
    ".json": lambda texts: json.dumps([{"text": t} for t in texts], indent=2).encode(),
    ".csv": lambda texts: encode_csv(texts, ","),
    ".tsv": lambda texts: encode_csv(texts, "\t"),
    ".parquet": lambda texts: encode_columnar(texts, parquet.ParquetWriter),
    ".arrow": lambda texts: encode_columnar(texts, ipc.new_stream),
    ".feather": lambda texts: encode_columnar(texts, ipc.new_file),
}


@pytest.fixture
def read_texts(tmp_path):
    def read_texts(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [document.text for _, document in read_documents(tmp_path / name, **options)]

    return read_texts


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_preserves_text(read_texts, suffix, compression):
    assert (
        read_texts(f"a{suffix}{compression}", COMPRESSORS[compression](WRITERS[suffix](EDGE_CASE_TEXTS)))
        == EDGE_CASE_TEXTS
    )


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.lists(st.text(), min_size=1, max_size=8), st.sampled_from(sorted(WRITERS)))
def test_arbitrary_unicode_round_trips(tmp_path_factory, texts, suffix):
    path = tmp_path_factory.mktemp("any") / f"a{suffix}"
    path.write_bytes(WRITERS[suffix](texts))
    assert [document.text for _, document in read_documents(path)] == texts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "gb18030"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_text_file_keeps_its_line_ends_and_loses_its_byte_order_mark(read_texts, encoding, mark):
    text = "red\r\nfox\rran\n"
    assert read_texts("a.txt", (mark + text).encode(encoding), encoding=encoding) == [text]


def test_json_numbers_keep_their_source_text(read_texts):
    assert read_texts("a.jsonl", '{"text": 1.50}\n{"text": "007"}\n{"text": 1e3}') == ["1.50", "007", "1e3"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\ufeff{"text": "a, b"}\r\n\r\n  \r\n{"text": "c"}'),
        ("a.jsonl", '{"Text": "a, b"}\r\ufeff{"TEXT": "c"}\r'),
        ("a.jsonl", '[\n{"text": "a, b"},\n{"text": "c"}\n]\n'),
        ("A.NDJSON", '"a, b"\n"c"\n'),
        ("a.json", '{"text": "a, b"}\n{"text": "c"}\n'),
        ("a.json", '{"version": 1, "data": [{"text": "a, b"}, {"text": "c"}]}'),
        ("a.json", '\ufeff["a, b",\r\n "c"]'),
        ("a.csv", '\ufeffid,text\r\n1,"a, b"\r\n\r\n,\r\n2,c'),
        ("a.csv", "ID; Text \n1;a, b\n2;c\n"),
        ("a.csv", "sep=;\nid;text\n1;a, b\n2;c\n"),
        ("a.csv", 'My corpus, 2024,\nExported by:,me,\n,,\nid,text,x\n1,"a, b",\n2,c,\n'),
        ("a.csv", 'id, text\n1, "a, b"\n2, c\n'),
        ("a.csv", ',text,,\n0,"a, b",,\n1,c\n'),
        ("a.csv", 'id,text\n1,"a, b"\nid,text\n2,c\n'),
        ("a.csv", '\ufeffid,text\n1,"a, b"\n\ufeffid,text\n2,c\n'),
        ("a.csv", '\ufeff"id","text"\n1,"a, b"\n\ufeff"id","text"\n2,c\n'),
        ("a.csv", "Posts, March\nid;text\n1;a, b\n2;c\n"),
        ("a.csv", "Text\n\nid;text\n1;a, b\n2;c\n"),
        ("a.csv", "text\n\na, b\nc\n"),
        ("a.csv", "text\na, b\nc\n"),
        ("a.csv", 'Notes\ntext\n"a, b"\nc\n'),
        ("a.csv", "id\ttext\n1\ta, b\n2\tc\n"),
    ],
)
def test_file_dialects_give_same_documents(read_texts, name, content):
    assert read_texts(name, content) == ["a, b", "c"]


def test_cell_equal_to_column_name_is_a_value(read_texts):
    assert read_texts("a.csv", "text\ntext\nb\n") == ["text", "b"]
    assert read_texts("a.csv", "text\nimages, text, sound\nb\n") == ["images, text, sound", "b"]
    with pytest.raises(UserError, match=r"'kind', 'body'.*corpus.text_field"):
        read_texts("a.csv", "kind,body\ntext,a\nimage,b\n")


def test_settings_choose_field_format_encoding_and_quoting(read_texts):
    assert read_texts("a.jsonl", '{"page": {"body": "a"}}', text_field="page.body") == ["a"]
    assert read_texts(
        "a.parquet", encode_columnar([{"body": "a"}], parquet.ParquetWriter), text_field="text.body"
    ) == ["a"]
    with pytest.raises(UserError, match=r"no field 'text.body'"):
        read_texts("a.jsonl", '{"text": "a"}', text_field="text.body")
    assert read_texts("a.txt", '{"text": "a"}', format="jsonl") == ["a"]
    assert read_texts("a.json", '{"text": "a"}', format="text") == ['{"text": "a"}']
    assert read_texts("a.csv", "text\ncafé\n".encode("utf-16"), encoding="UTF16") == ["café"]
    assert read_texts("a.txt", "café".encode("cp1252"), encoding="cp1252") == ["café"]
    assert read_texts("a.tsv", 'id\ttext\n1\t"No," he said\n', quoting=False) == ['"No," he said']


@pytest.mark.parametrize("chunk", [1, 2, 3, 7])
def test_json_is_parsed_across_chunk_boundaries(read_texts, monkeypatch, chunk):
    monkeypatch.setattr(json_values, "_CHUNK_CHARACTERS", chunk)
    content = json.dumps(
        [{"text": text, "n": -1.5e30, "ok": False} for text in EDGE_CASE_TEXTS] + [12345.5], indent=1
    )
    assert read_texts("a.json", content) == [*EDGE_CASE_TEXTS, "12345.5"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b}\n', "a.jsonl line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"id": 1, "body": "b"}', r"line 2 .* 'id', 'body'.*corpus.text_field"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: 'text' holds a value of type list"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "'Text', 'TEXT'"),
        ("a.jsonl", '{"text": "a\\ud800"}', "line 1 holds .* surrogate"),
        ("a.jsonl", "true", "line 1 is not a record"),
        ("a.jsonl", '["Hi", "Hello"]\n["Bye"]', "line 2 continues after the end of an array"),
        ("a.jsonl", "[" * 100_000, "line 1 .*Nested too deeply"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', "line 3 is not valid JSON"),
        ("a.json", '[\n{"text": "a"}', "line 2 is not valid JSON"),
        ("a.json", '[\n{"text": "a"},', "line 2 is not valid JSON"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4 has 3 cell"),
        ("a.csv", "text,id\na\nb,1\n", "line 2 has 1 cell"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3 is not valid CSV.*corpus.quoting"),
        ("a.csv", "Title\nid;body\n1;a\n", "Line 2 has: 'id', 'body'"),
        ("a.csv", "text,Text\na,b\n", "two columns named 'text'"),
        ("a.txt", b"caf\xe9 noir", r"a.txt is not utf-8 text.*corpus.encoding"),
        ("a.csv", "text\na".encode("utf-16"), "corpus.encoding=utf-16"),
        ("a.parquet", "text", "a.parquet cannot be read as parquet"),
        ("a.arrow", "text", "a.arrow cannot be read as arrow"),
        ("a.tar.gz", gzip.compress(b"a", mtime=0), "Unpack it"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_error_names_source_location_and_fix(read_texts, name, content, message):
    with pytest.raises(UserError, match=message):
        read_texts(name, content)


def test_a_missing_column_lists_the_others(read_texts):
    with pytest.raises(UserError, match=r"has no field 'body'. It has: 'id', 'text'"):
        read_texts("a.parquet", WRITERS[".parquet"](["a"]), text_field="body")


@pytest.mark.parametrize("compression", [".gz", ".xz", ".bz2", ".zst"])
def test_concatenated_streams_are_read_and_truncated_ones_rejected(read_texts, paragraphs, compression):
    first, second = (COMPRESSORS[compression](text.encode()) for text in paragraphs[:2])
    assert read_texts(f"a.txt{compression}", first + second) == [paragraphs[0] + paragraphs[1]]
    for damaged in (first + second[:-20], b"not compressed at all"):
        with pytest.raises(UserError, match=f"{compression} is not a complete .* file"):
            read_texts(f"a.txt{compression}", damaged)


def test_zstandard_with_a_long_window_is_read(read_texts):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    content = compressor.compress(b"red fox") + compressor.flush()
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.ZstdDecompressor().decompress(content)
    assert read_texts("a.txt.zst", content) == ["red fox"]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_lines_and_paragraphs(read_texts, end):
    text = end.join(["", "a\u2028b", " c ", " ", "", "d"])
    for name, content in (("a.txt", text), ("a.jsonl", json.dumps({"text": text}))):
        assert [line for line in read_texts(name, content, document="line") if line.strip()] == [
            "a\u2028b",
            " c ",
            "d",
        ]
        assert read_texts(name, content, document="paragraph") == [f"a\u2028b{end} c ", "d"]


def test_no_paragraph_spans_two_records(read_texts):
    assert read_texts("a.jsonl", '"a"\n"b"', document="paragraph") == ["a", "b"]


def test_wikitext_articles_rejoin_and_no_formula_or_section_starts_one(read_texts):
    body = (
        " \n Text @-@ here . \n = x = \n where x is 1 . \n \n = y = \n so . \n \n = = Part = = \n \n End . \n"
    )
    articles = [f" \n = Title {number} = \n{body}" for number in range(3)]
    articles[-1] += " \n"
    assert read_texts("wiki.raw", "".join(articles), document="wikitext") == articles
    rows = [[line if line.strip() else "" for line in article.splitlines(True)] for article in articles]
    content = WRITERS[".parquet"]([row for article in rows for row in article])
    assert read_texts("wiki.parquet", content, document="wikitext") == ["".join(article) for article in rows]


def test_directories_and_globs_skip_hidden_files(tmp_path):
    directory = tmp_path / "my тексты [1]"
    hidden = [".DS_Store", "._a.txt", ".git/config", "__MACOSX/a.txt", "Thumbs.db", "~$a.txt"]
    for name in ["a.txt", "deep/b.md", "README", *hidden]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)
    (directory / "deep" / "loop").symlink_to(directory)
    assert [document.text for _, document in read_documents(directory)] == ["README", "a.txt", "deep/b.md"]
    assert [document.text for _, document in read_documents(tmp_path / "my*" / "*.txt")] == ["a.txt"]
    with pytest.raises(UserError, match=r"no file or directory at .*nothing"):
        list(read_documents(tmp_path / "nothing*"))


def test_metadata_beside_record_files_is_skipped(tmp_path):
    for name, content in {"a.jsonl": '"a"', "README.md": "About", "dataset_info.json": "{}"}.items():
        (tmp_path / name).write_text(content)
    assert [document.text for _, document in read_documents(tmp_path)] == ["a"]
