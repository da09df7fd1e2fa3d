import gzip

import pytest

from lmaudit.corpus import suite
from lmaudit.errors import UserError
from lmaudit.leaderboard.evidence import read_evidence
from lmaudit.leaderboard.submissions import Submission, normalize_author, read_submissions
from lmaudit.specs.corpus import ReadingSpec

CRITERIA = "Author,Usability,Documentation,Evaluation protocol,Reproducibility,Claims discipline"


@pytest.fixture
def write(tmp_path):
    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


def test_spreadsheet_csv_dialect_is_parsed(write, tmp_path):
    text = (
        "\ufeffEntries, spring term;;;;;\r\n;;;;;\r\nAuthor; Name ;PATH;Baseline;Source path;Pattern\r\n"
        "Zoë;007;zoe\\one.json ;TRUE;n/a; GPT2 \r\n;;;;;\r\nNA;NA;two.json;;src/two; ?\\w+\r\n"
    )
    assert read_submissions(write("entries.csv", text)) == [
        Submission("007", "Zoë", tmp_path / "zoe/one.json", True, "gpt2"),
        Submission("NA", "NA", tmp_path / "two.json", False, r" ?\w+", source_path="src/two"),
    ]


def test_author_spellings_normalize_to_one_key():
    assert {normalize_author(name) for name in ("Zoë Li", "zoe\u0308  li ", "ZOË\u00a0LI\u200b")} == {
        "zoë li"
    }
    assert normalize_author("Zoe Li") != normalize_author("Zoë Li")


def test_paths_are_relative_to_csv_and_others_are_hub_ids(write, tmp_path, monkeypatch):
    write("class/ada/notes.txt")
    monkeypatch.chdir(write("elsewhere/mine/tokenizer.json").parents[1])
    rows = [
        "ada/typo,,",
        "mine,,",
        "bo/x.model,,",
        "org/model,,",
        "org/model,,abc1234",
        "org/model,git/code,abc1234",
    ]
    sheet = write(
        "class/s.csv", "name,author,path,repository,commit\n" + "".join(f"t,a,{row}\n" for row in rows)
    )
    local = [tmp_path / "class" / name for name in ("ada/typo", "mine", "bo/x.model")]
    assert [submission.path for submission in read_submissions(sheet)] == [
        *local,
        "org/model",
        "org/model@abc1234",
        "org/model",
    ]


def test_author_directories_are_scanned(write, tmp_path):
    saved = ["tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "special_tokens_map.json"]
    files = [f"ada/{name}" for name in saved] + [
        "bo/4k.json",
        "bo/v2/spiece.model",
        "bo/.hidden.json",
        "cy/notes.md",
    ]
    for name in [*files, "README.md", "__MACOSX/ada/tokenizer.json"]:
        write(name)
    assert [
        (submission.name, submission.author, submission.path) for submission in read_submissions(tmp_path)
    ] == [
        ("ada", "ada", tmp_path / "ada/tokenizer.json"),
        ("bo/4k.json", "bo", tmp_path / "bo/4k.json"),
        ("bo/v2", "bo", tmp_path / "bo/v2/spiece.model"),
        ("cy", "cy", tmp_path / "cy"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,path\nt,t.json\n", "no column 'author'"),
        ("name,author,path\n", "holds no submissions"),
        ("name,author,path\nt,Ada,t.json\nu,,u.json\n", "line 3 has no author"),
        ("name,author,path,baseline\nt,Ada,t.json,maybe\n", "line 2 has 'maybe' under baseline"),
    ],
)
def test_ambiguous_csv_is_refused(write, text, message):
    with pytest.raises(UserError, match=message):
        read_submissions(write("s.csv", text))


def test_evidence_is_summed_and_a_blank_row_is_unreviewed(write):
    rows = "Ada ;4;3,5;4;2;0;13,5\nBo;;;;;;\nCy;0;0;0;0;0;\nDi;;;;;;1,2E+01\n"
    text = f"{CRITERIA.replace(',', ';')};Total\n{rows}"
    assert read_evidence(write("e.csv", text)) == {"ada": 13.5, "cy": 0, "di": 12}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{CRITERIA}\nAda,5,5,5,5,5\n", "add up to 25"),
        (f"{CRITERIA}\nAda,4,4,,4,4\n", "no score for evaluation_protocol"),
        (f"{CRITERIA}\nAda,4,4,-1,4,4\n", "line 2 has '-1'"),
        (f"{CRITERIA},total\nAda,1,1,1,1,1,6\n", "its total says 6"),
        ("author,total\nAda,85\n", "line 2 has '85'"),
        ("author,total\nAda,8\nada,9\n", "second, different review"),
        ("author,usability\nAda,4\n", "no column documentation"),
    ],
)
def test_bad_evidence_is_refused(write, text, message):
    with pytest.raises(UserError, match=message):
        read_evidence(write("e.csv", text))


def test_suite_preserves_order_duplicates_and_line_endings(write, tmp_path):
    write("b.jsonl.gz", gzip.compress(b'{"text": "z"}\n{"text": ""}\n{"text": " "}\n{"text": "z"}\n'))
    write("a.txt", "x\r\n\r\ny")
    write("c/1.py", "one")
    write("c/2.py", "two")
    write("README.md", "About the suite.")
    domains = suite.load_suite(tmp_path)
    assert [(name, list(texts)) for name, texts in domains.items()] == [
        ("a", ["x\r\n\r\ny"]),
        ("b", ["z", " ", "z"]),
        ("c", ["one", "two"]),
    ]
    assert domains["b"].get_origin(2) == "b.jsonl.gz line 4"
    assert list(suite.load_suite(tmp_path / "a.txt", ReadingSpec(document="paragraph"))["a"]) == ["x", "y"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "x", "a.md": "y"}, "both be the domain 'a'"),
        ({"a.txt": "x", "b.txt": ""}, "domain 'b' is empty"),
        ({"README.md": "x"}, "holds no domains"),
        ({"a.jsonl": '{"body": "x"}'}, "reading.text_field"),
        ({"a.txt": "x" * 60, "b.txt": "x" * 60}, "over 100 B"),
    ],
)
def test_invalid_suite_is_refused(write, tmp_path, monkeypatch, files, message):
    monkeypatch.setattr(suite, "MAX_SUITE_BYTES", 100)
    for name, text in files.items():
        write(name, text)
    with pytest.raises(UserError, match=message):
        suite.load_suite(tmp_path, settings="reading")
