"""Inputs that could be misread silently are read correctly, or rejected with a setting that works."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import re
import tarfile
import zipfile
from compression import zstd

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from lmaudit.corpus import load_corpus, read_documents
from lmaudit.corpus.suite import load_suite
from lmaudit.errors import UserError
from lmaudit.specs import CorpusSpec

TEXTS = [f"Document {number}, café.\nSecond line." for number in range(30)]
CONVERSATIONS = [[f"Question {number}?", f"Answer {number}.", "Thanks."] for number in range(30)]


def encode_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def encode_wet(texts, record_type="conversion"):
    records = [("warcinfo", b"software: test"), *((record_type, text.encode()) for text in texts)]
    header = (
        "WARC/1.0\r\nWARC-Type: {}\r\nWARC-Record-ID: <urn:1>\r\nWARC-Target-URI: a:b\r\nContent-Length: {}"
    )
    return b"".join(
        header.format(kind, len(data)).encode() + b"\r\n\r\n%b\r\n\r\n" % data for kind, data in records
    )


def encode_table(write, rows):
    write(pa.Table.from_pylist(rows), output := io.BytesIO())
    return output.getvalue()


def encode_csv(rows, serialize):
    csv.writer(output := io.StringIO()).writerows([rows[0], *(map(serialize, row.values()) for row in rows)])
    return output.getvalue().encode()


def encode_tar(tar_format):
    with tarfile.open(fileobj=(output := io.BytesIO()), mode="w", format=tar_format) as archive:
        archive.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())
    return output.getvalue()


def encode_zip():
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("a.txt"), "text")
    return output.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_texts(path, **settings):
    return [document.text for _, document in read_documents(path, **settings)]


def parametrize_files(names, cases):
    return pytest.mark.parametrize(names, cases, ids=[f"{i}-{case[0]}" for i, case in enumerate(cases)])


ROWS = [{"text": text} for text in TEXTS]
JSONL = encode_jsonl(ROWS)
ENCODERS = {
    "jsonl": encode_jsonl,
    "json": json.dumps,
    "parquet": lambda rows: encode_table(parquet.write_table, rows),
    "arrow": lambda rows: encode_table(feather.write_feather, rows),
    "csv": lambda rows: encode_csv(rows, json.dumps),
    "pandas.csv": lambda rows: encode_csv(rows, repr),
}


@parametrize_files(
    ("name", "content"),
    [
        *(("a.jsonl", module.compress(JSONL)) for module in (gzip, bz2, lzma, zstd)),
        ("a.warc.wet", encode_wet(TEXTS)),
        ("a.wet.gz", gzip.compress(encode_wet(TEXTS[:9])) + gzip.compress(encode_wet(TEXTS[9:]))),
        ("a.json", json.dumps({"id": dict(enumerate(range(30))), "text": dict(enumerate(TEXTS))})),
        ("a.json", json.dumps({"text": dict(enumerate(TEXTS))})),
        ("a.json", json.dumps({"id": list(range(30)), "Text": TEXTS})),
        ("a.parquet", ENCODERS["parquet"]([{"text": text.encode()} for text in TEXTS])),
        ("a.csv", b"Here it is:\n```csv\n" + encode_csv(ROWS, str) + b"```\nAnything else, at all?\n"),
        ("a.csv", encode_csv([row | {"id": 1} for row in ROWS], str) + b"```\n"),
    ],
)
def test_format_is_read_without_settings(tmp_path, name, content):
    assert read_texts(write_file(tmp_path / name, content)) == TEXTS


@parametrize_files(
    ("name", "content", "expected"),
    [
        ("part-00000", JSONL, TEXTS),
        ("a.txt.gz", gzip.compress(JSONL), TEXTS),
        ("array", json.dumps(ROWS, indent=1), TEXTS),
        ("long", encode_jsonl([{"text": "a" * 600_000}]), ["a" * 600_000]),
        ("crawl", encode_wet(TEXTS), TEXTS),
        ("table", ENCODERS["parquet"](ROWS), TEXTS),
        ("table", ENCODERS["arrow"](ROWS), TEXTS),
        *(
            ("a.txt", separator.join([*TEXTS, ""]), TEXTS)
            for separator in ("\n<|endoftext|>\n", "\r\n<|endoftext|>\r\n", "<|end_of_text|>", "\n</s>\n")
        ),
        *(
            ("a.txt", text.encode(encoding), [text])
            for text in (TEXTS[0], "Привет, мир", "नमसत नमसत")
            for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
        ),
        ("a.tsv", 'id\ttext\n1\t"Go."\n2\tHe said "no".\n', ['"Go."', 'He said "no".']),
        ("a.tsv", 'id\ttext\n1\t"Go.\n2\tNow"\n3\tA 5" disk\n', ['"Go.', 'Now"', 'A 5" disk']),
        *(
            ("a.jsonl", row + b"\n" + JSONL, TEXTS)
            for row in (b'{"text": "cut', rb'{"text": "\ud83d"}', b'{"text": [1]}', b"true")
        ),
        ("a.csv", "id,text\n1,a\n2,b,c\n3,d\n", ["a", "d"]),
        ("a.parquet", ENCODERS["parquet"]([{"text": b"\xff\xd8"}, {"text": b"a"}]), ["a"]),
        ("a.wet", encode_wet(TEXTS)[:-9], TEXTS[:-1]),
    ],
)
def test_error_gives_setting_that_reads_the_file(tmp_path, name, content, expected):
    path = write_file(tmp_path / name, content)
    with pytest.raises(UserError) as error:
        read_texts(path)
    setting, value = re.search(r"[Ss]et corpus\.(\w+)=([\w/-]+)", str(error.value)).groups()
    assert read_texts(path, **{setting: value}) == expected


LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 920\n"


@parametrize_files(
    ("name", "content", "message"),
    [
        *((f"a.{suffix}", LFS_POINTER, "Git LFS") for suffix in ("txt", "jsonl.gz", "parquet", "csv", "zip")),
        ("shard", encode_tar(tarfile.GNU_FORMAT), "tar archive"),
        ("a.jsonl.gz", gzip.compress(encode_tar(tarfile.PAX_FORMAT)), "tar archive"),
        ("a.tbz2", bz2.compress(encode_tar(tarfile.USTAR_FORMAT)), "tar archive"),
        ("a.txt", encode_zip(), "ZIP"),
        ("a.warc", encode_wet(["<p>"], "response"), "WET files"),
        ("a.wet", "plain text", "cannot be read as WARC"),
        ("a.json", json.dumps({"0": ROWS[0], "1": ROWS[1]}), 'orient="records"'),
        ("a.jsonl", b"```json\n" + JSONL + b"```\n", "Markdown fence"),
        ("a.csv", "```\ntext\na\n```\n\n```\ntext\nb\n```\n", "Markdown fence"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "corpus.text_field=messages"),
    ],
)
def test_error_names_actual_format(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_texts(write_file(tmp_path / name, content))


@pytest.mark.parametrize(
    "text",
    [
        '{"text": "a"}\nis one record of JSON Lines.\n',
        '{"debug": true}\n',
        "[1] A footnote.\n[2] Another.\n",
        'Models stop at <|endoftext|> and code has EOS = "<|endoftext|>" or `<|endoftext|>`.',
        "<s>a</s> <s>b</s>",
        LFS_POINTER + "is what a pointer looks like.",
        "WARC/1.0\nis a file format.\n\n",
        "BZh9 and PAR1 and PK are signatures.",
        "x" * 257 + "ustar\0" + "y" * 300,
        "a\nb\nc\nd\ne\n",
        "red\0fox\0ran\0far\0",
    ],
    ids=lambda text: text[:12].replace("\0", ""),
)
def test_text_that_resembles_a_format_is_text(tmp_path, text):
    assert read_texts(write_file(tmp_path / "a.txt", text)) == [text]


def test_explicit_text_format_disables_record_detection(tmp_path):
    assert read_texts(write_file(tmp_path / "part-0", JSONL), format="text") == [JSONL.decode()]


def test_quoted_tsv_and_fence_in_cell_are_unchanged(tmp_path):
    assert read_texts(write_file(tmp_path / "a.tsv", 'id\ttext\n1\t"a"\n2\t"b ""c"""\n')) == ["a", 'b "c"']
    assert read_texts(write_file(tmp_path / "a.csv", '```\ntext\n"a\n```\n"\nb\n```')) == ["a\n```\n", "b"]


def test_separator_applies_before_document_setting(tmp_path):
    path = write_file(tmp_path / "a.txt", "a\n\nb\n===\nc===d")
    assert read_texts(path, separator="===", document="paragraph") == ["a", "b", "c", "d"]


def test_datasets_caches_and_spark_markers_are_skipped(tmp_path):
    for name in ("data-00000-of-00001.arrow", "data-00000-of-00002.arrow", "cache-5de171ddacac4278.arrow"):
        write_file(tmp_path / "saved" / name, ENCODERS["arrow"](ROWS))
    write_file(tmp_path / "saved/state.json", '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    for name in ("_SUCCESS", "_common_metadata", "lang=en/part-0.parquet"):
        write_file(tmp_path / "spark" / name, ENCODERS["parquet"](ROWS))
    for location in ("saved", "saved/*.arrow", "spark"):
        assert read_texts(tmp_path / location) == TEXTS


def test_skipped_rows_are_counted_in_cached_runs_too(cli, tmp_path, paragraphs):
    content = encode_jsonl(paragraphs[:200]) + b'{"text": "\xff"}\n{"body": "a"}\n{"text'
    arguments = ["corpus=files", f"corpus.path='{write_file(tmp_path / 'a.jsonl', content)}'"]
    assert "corpus.skip_bad_rows=true" in cli.error("corpus", *arguments)
    result = cli.json("corpus", *arguments, "corpus.skip_bad_rows=true")
    assert (result["documents_read"], result["bad_rows"]) == (200, 3)
    assert "Bad rows skipped: 3" in cli("corpus", *arguments, "corpus.skip_bad_rows=true").out
    assert not {"skip_bad_rows", "separator"} & CorpusSpec().model_dump().keys()


def test_skipping_rejects_file_without_valid_rows(tmp_path):
    with pytest.raises(UserError, match=r"All 30 rows.*no field 'body'"):
        read_texts(write_file(tmp_path / "a.jsonl", JSONL), text_field="body", skip_bad_rows=True)


def build_turns(texts, speaker_key="role", text_key="content"):
    return [{speaker_key: ("user", "assistant")[i % 2], text_key: text} for i, text in enumerate(texts)]


@pytest.mark.parametrize("keys", [("role", "content"), ("from", "value")])
@pytest.mark.parametrize("suffix", ENCODERS)
def test_conversation_is_one_document(tmp_path, suffix, keys):
    rows = [{"id": i, "messages": build_turns(texts, *keys)} for i, texts in enumerate(CONVERSATIONS)]
    path = write_file(tmp_path / f"a.{suffix}", ENCODERS[suffix](rows))
    assert read_texts(path, text_field="messages") == ["\n\n".join(texts) for texts in CONVERSATIONS]


@pytest.mark.parametrize(
    "layout",
    ["jsonl", "json", "parquet", "bare lists", "object per file", "array per file", "lines per file"],
)
def test_turns_of_a_conversation_have_one_group(tmp_path, layout):
    rows = [{"id": i, "messages": build_turns(texts)} for i, texts in enumerate(CONVERSATIONS)]
    if layout in ENCODERS:
        path = write_file(tmp_path / f"a.{layout}", ENCODERS[layout](rows))
        assert next(read_documents(path, text_field="content", group_field="id"))[1].group == "0"
    elif layout == "bare lists":
        write_file(tmp_path / "a.jsonl", encode_jsonl(row["messages"] for row in rows))
    else:
        for row in rows:
            value = row if layout == "object per file" else row["messages"]
            encode = encode_jsonl if layout == "lines per file" else json.dumps
            write_file(tmp_path / f"{row['id']:02}.json", encode(value))
    groups = {}
    for _, document in read_documents(tmp_path, text_field="content"):
        groups.setdefault(document.group, []).append(document.text)
    assert ["\n\n".join(texts) for texts in groups.values()] == ["\n\n".join(c) for c in CONVERSATIONS]


def test_content_parts_and_tool_calls(tmp_path):
    turns = build_turns([[{"type": "text", "text": "a"}, {"type": "image"}], None, "b"])
    path = write_file(tmp_path / "a.jsonl", encode_jsonl([{"messages": turns}]))
    assert read_texts(path, text_field="messages") == ["a\n\nb"]


def test_wrapped_records_with_speakers_are_not_one_conversation(tmp_path):
    path = write_file(
        tmp_path / "a.json", json.dumps({"speeches": [{"speaker": "Ann"} | row for row in ROWS]})
    )
    assert [document.group for _, document in read_documents(path)] == [None] * 30


def test_suite_escapes_non_utf8_file_name(tmp_path):
    write_file(tmp_path / os.fsdecode(b"caf\xe9.txt"), "text")
    assert list(load_suite(tmp_path)) == ["caf\\xe9"]


def test_directory_depth_is_limited(tmp_path, store):
    write_file(tmp_path.joinpath("in", *"d" * 101, "a.txt"), "text")
    with pytest.raises(UserError, match="in has directories nested more than 100 deep"):
        load_corpus(CorpusSpec(path=tmp_path / "in"), store)
    assert read_texts(tmp_path / "in/d") == ["text"]
