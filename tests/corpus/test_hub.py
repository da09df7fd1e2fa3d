"""The real `datasets` code, on a directory in the Hub's layout and on a mock Hub on a loopback port."""

import json
import socket
import subprocess
import sys
from compression import zstd

import pyarrow as pa
import pytest
from mock_hub import build_hub_environment, serve_hub
from pyarrow import parquet

from lmaudit.corpus import load_corpus
from lmaudit.errors import UserError
from lmaudit.specs import ROLES, CorpusSpec, ProtocolSpec

TEXTS = [f"Document {number}\r\n" + "word " * (number % 40) for number in range(1_000)]
SMALL = dict.fromkeys(ROLES, 500)


def write_data_set(directory, rows, subset="cfg", suffix=".parquet"):
    """Write two shards and their card to `directory`, and return it."""
    (directory / subset).mkdir(parents=True)
    card = f"configs: [{{config_name: '{subset}', data_files: [{{split: train, path: '{subset}/train-*'}}]}}]"
    (directory / "README.md").write_text(f"---\n{card}\n---\n")
    for number, shard in enumerate((rows[: len(rows) // 2], rows[len(rows) // 2 :])):
        path = directory / subset / f"train-0000{number}-of-00002{suffix}"
        if suffix == ".parquet":
            parquet.write_table(pa.table({"id": range(len(shard)), "text": shard}), path)
        else:
            path.write_bytes(zstd.compress("\n".join(json.dumps({"text": row}) for row in shard).encode()))
    return directory


def test_stream_without_seed_has_same_roles_as_files_in_file_order(tmp_path, store):
    directory = write_data_set(tmp_path / "set", ["", *TEXTS[:3], *TEXTS])
    whole = load_corpus(CorpusSpec(kind="hub", path=directory, subset="cfg", stream_seed=None), store)
    files = load_corpus(CorpusSpec(path=directory), store)
    capped = load_corpus(whole.spec.replace(bytes=SMALL), store)
    for role in ROLES[:4]:
        assert list(whole.partition(role)) == sorted(files.partition(role), key=TEXTS.index)
        assert list(capped.partition(role)) == list(whole.partition(role).take_prefix(500))
    assert (whole.manifest.documents_read, whole.manifest.empty, whole.manifest.duplicates) == (1_004, 1, 3)
    assert capped.manifest.documents_read < 600


def test_json_in_a_data_set_is_not_retyped(tmp_path, store):
    dates = [f"{year}-01-01" for year in range(1900, 2000)]
    directory = write_data_set(tmp_path / "set", dates, suffix=".jsonl.zst")
    shares = dict.fromkeys(ROLES, 0) | {"lm_train": 1}
    corpus = load_corpus(CorpusSpec(kind="hub", path=directory, subset="cfg", shares=shares), store)
    assert sorted(corpus.partition("lm_train")) == dates


def test_wikitext103_rejoins_articles_across_shards(tmp_path, store):
    articles = [["", f" = Title {n} = \n", "", " Text . \n", " = x = \n", " More . \n"] for n in range(61)]
    spec = CorpusSpec.preset("wikitext103", shares=dict.fromkeys(ROLES, 0) | {"lm_train": 1})
    directory = write_data_set(
        tmp_path / "set", [row for article in articles for row in article], spec.subset
    )
    partition = load_corpus(spec.replace(path=directory), store).partition("lm_train")
    assert list(partition) == ["".join(article) for article in articles]
    assert partition.get_origin(1).endswith("set row 7")


@pytest.mark.parametrize("name", ["wikipedia_zh", "fineweb_edu"])
def test_presets_read_their_layout(tmp_path, store, name):
    spec = CorpusSpec.preset(name)
    corpus = load_corpus(spec.replace(path=write_data_set(tmp_path / "set", TEXTS, spec.subset)), store)
    assert sum(summary.documents for summary in corpus.manifest.partitions.values()) == len(TEXTS)


def test_fineweb_edu_is_sized_for_its_protocol():
    spec, protocol = CorpusSpec.preset("fineweb_edu"), ProtocolSpec.preset("scale_check")
    assert spec.bytes.lm_val > protocol.eval_bytes
    assert protocol.train_bytes / spec.shares.lm_train < 10e9 * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subset": "other"}, r"(?s)cfg.*corpus.subset"),
        ({"split": "dev"}, "corpus.split to one of: 'train'"),
        ({"text_field": "body"}, "'id', 'text'.*corpus.text_field"),
        ({"path": None}, "corpus.path=OWNER/NAME"),
    ],
)
def test_invalid_setting_lists_valid_values(tmp_path, store, change, message):
    spec = CorpusSpec(kind="hub", path=write_data_set(tmp_path / "set", TEXTS), subset="cfg")
    with pytest.raises(UserError, match=message):
        load_corpus(spec.replace(**change), store)


@pytest.fixture
def run_with_endpoint(tmp_path, store):
    """The Hub's address is read on import, so these need a subprocess."""

    def run(port, *overrides, **variables):
        command = [sys.executable, "-m", "lmaudit.cli", "corpus", f"output_dir='{store.root}'", "json=true"]
        environment = build_hub_environment(port, tmp_path / "hf") | variables
        return subprocess.run(
            [*command, *overrides], env=environment, capture_output=True, text=True, timeout=300
        )

    return run


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl.zst"])
def test_revision_is_pinned_and_cached_for_offline_use(
    tmp_path, store, run_with_endpoint, closed_port, suffix
):
    first = write_data_set(tmp_path / "first", TEXTS, suffix=suffix)
    corpus = ["corpus=hub", "corpus.path=me/set", "corpus.subset=cfg"]
    with serve_hub(first) as server:
        small = run_with_endpoint(server.server_port, *corpus, "corpus.bytes.lm_train=500")
        server.commits["b" * 40] = write_data_set(tmp_path / "second", TEXTS[::-1], suffix=suffix)
        large = run_with_endpoint(server.server_port, *corpus)
    assert (small.returncode, large.returncode) == (0, 0), small.stderr + large.stderr
    result = json.loads(large.stdout)
    assert json.loads(small.stdout)["revision"] == result["revision"] == "a" * 40
    expected = load_corpus(CorpusSpec(kind="hub", path=first, subset="cfg"), store).hashes
    assert {role: entry["sha256"] for role, entry in result["partitions"].items()} == expected
    assert run_with_endpoint(closed_port, *corpus).stdout == large.stdout


def test_streaming_imports_no_torch(tmp_path, run_with_endpoint, closed_port):
    corpus = ["corpus=hub", f"corpus.path='{write_data_set(tmp_path / 'set', TEXTS)}'"]
    outcome = run_with_endpoint(closed_port, *corpus, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in outcome.stderr.splitlines()}
    assert (outcome.returncode, {"datasets", "torch"} & imported) == (0, {"datasets"})


@pytest.mark.parametrize("offline", ["0", "1"])
def test_offline_error_is_one_line(run_with_endpoint, closed_port, store, offline):
    outcome = run_with_endpoint(closed_port, "corpus=wikitext103", HF_HUB_OFFLINE=offline)
    assert outcome.returncode == 1
    assert outcome.stderr.startswith("lmaudit: Cannot reach Salesforce/wikitext")
    assert outcome.stderr.count("\n") == 1
    assert not list((store.root / "cache" / "corpus").iterdir())


def test_all_fitting_text_of_a_stream_is_its_capped_role(tmp_path, store):
    spec = CorpusSpec(kind="hub", path=write_data_set(tmp_path / "set", TEXTS), subset="cfg", bytes=SMALL)
    corpus = load_corpus(spec, store)
    assert list(corpus.fitting_text.select_all()[0]) == list(corpus.partition("tok_fit"))
