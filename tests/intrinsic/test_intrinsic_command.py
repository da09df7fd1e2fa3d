import csv
import json
import math
import re
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import yaml
from browser import open_page, read_column, verify_copied_report
from latex import typeset_files

from lmaudit.intrinsic import IntrinsicSpec, measure_code_lengths
from lmaudit.intrinsic.bigram import BigramModel
from lmaudit.specs import CorpusSpec, TokenizerSpec
from lmaudit.specs.corpus import ReadingSpec
from lmaudit.tokenization import Merges, load_tokenizer, open_corpus

SMALL = "tokenizer.vocab_size=500"


def read_texts(path):
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


def write_jsonl_files(directory, **files):
    directory.mkdir()
    for name, texts in files.items():
        (directory / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return directory


def write_presplit(directory, **roles):
    return ["corpus=presplit", f"corpus.path='{write_jsonl_files(directory, **roles)}'"]


@pytest.fixture
def lowercasing(tmp_path):
    """Plain bytes, after a normalizer that loses capitals."""
    description = json.loads(Merges.create_empty().to_tokenizer().content) | {
        "normalizer": {"type": "Lowercase"}
    }
    (tmp_path / "lower.json").write_text(json.dumps(description))
    return tmp_path / "lower.json"


@pytest.fixture
def translations(tmp_path, paragraphs):
    english = [text[: 20 * (1 + index % 17)].lower() for index, text in enumerate(paragraphs[:30])]
    english = [text.encode("ascii", "ignore").decode() for text in english]
    doubled, chinese = [text.upper() * 2 for text in english], ["文" * len(text) for text in english]
    return write_jsonl_files(tmp_path / "suite", deu=doubled, eng=english, zho=chinese)


def test_metrics_match_direct_computation(cli, toy_text, toy_corpus):
    result = cli.json("intrinsic", *toy_text, SMALL, "rare_below=25")
    tokenizer = load_tokenizer(result["path"])
    texts = {role: read_texts(toy_corpus / f"{role}.jsonl") for role in ("tok_fit", "tok_val", "lm_train")}
    ids = {role: tokenizer.encode(values) for role, values in texts.items()}
    fitting, heldout, train = (Counter(np.concatenate(values).tolist()) for values in ids.values())
    size = len("".join(texts["tok_val"]).encode())

    def concatenate_ids(role):
        return np.concatenate(ids[role]), np.cumsum([0, *map(len, ids[role])])

    unigram_bits = -sum(
        n * math.log2((fitting[d] + 0.5) / (fitting.total() + 250)) for d, n in heldout.items()
    )
    expected = {
        "tokens": heldout.total(),
        "bytes": size,
        "tpb": heldout.total() / size,
        "bytes_per_token": size / heldout.total(),
        "unigram_bpb": unigram_bits / size,
        "bigram_bpb": BigramModel.fit(*concatenate_ids("lm_train"), 500).compute_bits(
            *concatenate_ids("tok_val")
        )
        / size,
        "fertility": heldout.total() / len(" ".join(texts["tok_val"]).split()),
        "vocab_use": len(heldout) / 500,
        "rare_types": sum(train[d] < 25 for d in range(500)),
        "rare_token_rate": sum(n for d, n in heldout.items() if train[d] < 25) / heldout.total(),
        "round_trip_rate": 1,
        "unknown_rate": 0,
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-12)
    assert result["bigram_bpb"] < result["unigram_bpb"]

    corpus = open_corpus(CorpusSpec.preset("presplit", path=toy_corpus), cli.store)
    lengths = measure_code_lengths(TokenizerSpec.preset("gpt2", vocab_size=500), corpus, cli.store)
    for name in ("tpb", "unigram_bpb", "bigram_bpb"):
        assert getattr(lengths, name) == result[name]


@pytest.mark.parametrize("order", [1, 2.5, 3])
def test_renyi_efficiency_matches_tokenization_scorer(cli, toy_text, toy_corpus, order):
    scorer = pytest.importorskip("tokenization_scorer")
    result = cli.json("intrinsic", *toy_text, SMALL, f"renyi_order={order}")
    encoded = load_tokenizer(result["path"]).encode(read_texts(toy_corpus / "tok_val.jsonl"))
    text = "\n".join(" ".join(map(str, ids)) for ids in encoded)
    # Its own route from power=1 to Shannon's entropy reads an exhausted iterator.
    score = partial(scorer.score, text, "shannon" if order == 1 else "renyi", power=order)
    assert result["renyi_order"] == order
    assert result["renyi_efficiency"] == pytest.approx(score(), abs=1e-12)
    assert result["renyi_efficiency_vocab"] == pytest.approx(score(vocab=500), abs=1e-12)


def test_missing_roles_give_blank_metrics(cli, tmp_path):
    corpus = write_presplit(tmp_path / "text", tok_val=["é a\r\n"])
    result = cli.json("intrinsic", *corpus, "tokenizer=bytes")
    assert (result["bytes"], result["tokens"], result["split_character_rate"]) == (6, 6, 2 / 6)
    for name, reason in {
        "unigram_bpb": "tok_fit",
        "bigram_bpb": "lm_train",
        "digits_per_token": "digits",
    }.items():
        assert result[name] is None
        assert reason in result["blank"][name]


def test_listed_and_saved_tokenizers_use_the_same_settings(cli, toy_text):
    sample = "tokenizer.fit_bytes=30000"
    single_result = cli.json("intrinsic", *toy_text, SMALL, sample)
    rows = cli.json(
        "intrinsic", *toy_text, SMALL, sample, f"tokenizers=[raw,bytes,'{single_result['path']}',gpt2]"
    )["rows"]
    assert [row["name"] for row in rows] == ["raw", "bytes", single_result["path"], "gpt2"]
    assert [row["vocab_size"] for row in rows] == [500, 256, 500, 500]
    for name in ("tokens", "unigram_bpb", "bigram_bpb"):
        assert rows[0][name] != single_result[name] == rows[2][name] == rows[3][name]


def test_tokenizers_accepts_user_preset(cli, toy_text, tmp_path):
    (tmp_path / "mine" / "tokenizer").mkdir(parents=True)
    (tmp_path / "mine" / "tokenizer" / "little.yaml").write_text("vocab_size: 270\n")
    rows = cli.json("intrinsic", *toy_text, "tokenizers=[little,bytes]", "-cd", tmp_path / "mine")["rows"]
    assert [(row["name"], row["vocab_size"]) for row in rows] == [("little", 270), ("bytes", 256)]


@pytest.mark.parametrize("role", ["tok_val", "tok_fit", "lm_train"])
def test_lossy_tokenizer_has_row_without_code_lengths(cli, tmp_path, lowercasing, role):
    roles = {name: [f"{name} one", f"{name} two"] for name in ("tok_val", "tok_fit", "lm_train")}
    roles[role][1] = "red Fox"
    arguments = [
        *write_presplit(tmp_path / "text", **roles),
        f"tokenizers=['{lowercasing}',bytes]",
        "rare_below=1",
    ]
    lossy, exact = cli.json("intrinsic", *arguments)["rows"]
    assert (lossy["lossy"], lossy["unigram_bpb"], lossy["bigram_bpb"]) == (True, None, None)
    assert f"{role}.jsonl line 2: from byte 4" in lossy["loss"]
    assert lossy["round_trip_rate"] == (0.5 if role == "tok_val" else 1)
    assert lossy["tokens"] == exact["tokens"]
    assert lossy["rare_types"] == 256 - len(set("".join(roles["lm_train"]).lower()))
    assert not exact["lossy"]
    assert exact["bigram_bpb"] > 0
    assert "lower.json (lossy)" in cli("intrinsic", *arguments).out


@pytest.mark.parametrize(("unknown", "tokens", "rate"), [("?", 4, 1.0), (None, 0, None)])
def test_out_of_vocabulary_text_is_unknown_or_dropped(cli, tmp_path, unknown, tokens, rate):
    model = {"type": "BPE", "vocab": {"a": 0, "?": 1}, "merges": [], "unk_token": unknown}
    (tmp_path / "few.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    corpus = write_presplit(tmp_path / "text", tok_val=["wxyz"], lm_train=["xy"])
    result = cli.json("intrinsic", *corpus, f"tokenizers=['{tmp_path / 'few.json'}']")
    assert (result["lossy"], result["tokens"], result["unknown_rate"]) == (True, tokens, rate)
    assert result["renyi_efficiency"] is None


def test_parallel_suite_has_parity_and_gini(cli, toy_text, translations, lowercasing):
    arguments = [*toy_text, f"suite='{translations}'", f"tokenizers=[bytes,'{lowercasing}']"]
    result = cli.json("intrinsic", *arguments)
    exact, lossy = result["rows"]
    assert result["reference"] == "eng"
    assert {name: values["parity"] for name, values in exact["domains"].items()} == {
        "deu": 2,
        "eng": 1,
        "zho": 3,
    }
    assert exact["gini"] == pytest.approx(2 / 9)
    assert exact["domains"]["zho"]["fertility"] is None
    assert "no spaces" in exact["domains"]["zho"]["blank"]["fertility"]
    assert [values["parity"] for values in lossy["domains"].values()] == [None, 1, 3]
    assert lossy["gini"] is None
    with Path(result["csv"]).open(encoding="utf-8") as file:
        lines = [(line["text"], line["parity"]) for line in csv.DictReader(file) if line["name"] == "bytes"]
    assert lines == [("tok_val", ""), ("deu", "2.0"), ("eng", "1.0"), ("zho", "3.0")]
    assert cli.json("intrinsic", *arguments, "reference=deu")["rows"][0]["domains"]["eng"]["parity"] == 0.5
    assert cli.json("intrinsic", *arguments, "parallel=false")["rows"][0]["gini"] is None


def test_nonparallel_suite_has_no_parity_and_training_text_no_code_length(
    cli, toy_text, toy_corpus, tmp_path
):
    heldout, train = (read_texts(toy_corpus / f"{role}.jsonl") for role in ("tok_val", "lm_train"))
    suite = write_jsonl_files(
        tmp_path / "suite", tok_val=heldout, lm_train=[text[50:] for text in train[:30]]
    )
    arguments = [*toy_text, SMALL, f"suite='{suite}'"]
    result = cli.json("intrinsic", *arguments)
    assert (result["parallel"], result["gini"]) == (False, None)
    for name in ("tokens", "unigram_bpb", "bigram_bpb", "fertility"):
        assert result["domains"]["tok_val"][name] == pytest.approx(result[name])
    assert result["domains"]["lm_train"]["bigram_bpb"] is None
    shown = cli("intrinsic", *arguments).out
    assert "not held out" in shown
    assert "parallel=true" in shown
    assert "parallel=true" in cli.error("intrinsic", *arguments, "reference=tok_val")
    assert cli.json("intrinsic", *arguments, "parallel=true")["gini"] > 0


def test_short_training_documents_are_not_held_out(cli, tmp_path):
    corpus = write_presplit(tmp_path / "text", tok_val=["one"], tok_fit=["two"], lm_train=["three"])
    suite = write_jsonl_files(tmp_path / "suite", short=["three", "four"])
    metrics = cli.json("intrinsic", *corpus, "tokenizer=bytes", f"suite='{suite}'")["domains"]["short"]
    assert "also in lm_train" in metrics["blank"]["bigram_bpb"]
    assert metrics["unigram_bpb"] > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tokenizers=[raw,raw]"], "raw twice"),
        (["tokenizers=[raw]", "tokenizer=attach"], "cannot be used together"),
        (["tokenizers=[raw,./missing.json]"], "missing.json"),
        (["suite=./missing"], "missing"),
        (["parallel=true"], "suite=DIR"),
        (["renyi_order=-1"], "renyi_order=-1"),
    ],
)
def test_bad_input_is_refused_before_any_fit(cli, toy_text, overrides, message):
    assert message in cli.error("intrinsic", *toy_text, *overrides)
    assert not (cli.store.root / "cache" / "merges").exists()


def test_config_defaults_match_specs(cli):
    config = yaml.safe_load(cli("intrinsic", "--cfg", "job").out)
    assert {name: config[name] for name in IntrinsicSpec.model_fields} == IntrinsicSpec.defaults()
    assert config["reading"].keys() == ReadingSpec.model_fields.keys()


@pytest.mark.parametrize("separator", ["\n", None], ids=["lines", "documents"])
def test_parallel_refuses_unequal_lengths(cli, toy_text, tmp_path, paragraphs, separator):
    files = {"deu": paragraphs[:20], "eng": paragraphs[20:40], "hin": paragraphs[40:50]}
    files = {name: [separator.join(texts)] if separator else texts for name, texts in files.items()}
    suite = write_jsonl_files(tmp_path / "suite", **files)
    message = cli.error("intrinsic", *toy_text, f"suite='{suite}'", "parallel=true")
    assert "deu has 20, but hin has 10" in message


def test_only_passages_file_quotes_the_text(cli, tmp_path, lowercasing):
    corpus = write_presplit(tmp_path / "text", tok_val=["a Confidential"], lm_train=["other"])
    suite = write_jsonl_files(tmp_path / "suite", notes=["b Confidential"])
    result = cli.json("intrinsic", *corpus, f"tokenizers=['{lowercasing}']", f"suite='{suite}'")
    texts = {path.name: path.read_text() for path in Path(result["report"]).parent.rglob("*.*")}
    quoting = [name for name, text in texts.items() if "onfidential" in re.sub("</?span>", "", text)]
    assert quoting == ["passages.html"]
    assert "tok_val.jsonl line 1: from byte 2" in texts["metrics.csv"]


def test_mixture_total_is_weighted_sum_of_domains(cli, tmp_path, paragraphs):
    lines = [text[start : start + 100] for text in paragraphs for start in range(0, 400, 100)]
    directory = write_jsonl_files(tmp_path / "text", lower=lines[:1200], upper=map(str.upper, lines[1200:]))
    settings = {"path": str(directory), "domain_by": "file", "weights": {"lower": 0.9, "upper": 0.1}}
    overrides = [
        f"corpus.path='{directory}'",
        "corpus.domain_by=file",
        "corpus.weights={lower:0.9,upper:0.1}",
    ]
    arguments = ["intrinsic", "corpus=files", *overrides, SMALL]
    result = cli.json(*arguments)
    domains = result["domains"]
    assert {name: metrics["weight"] for name, metrics in domains.items()} == pytest.approx(
        settings["weights"]
    )
    assert domains["upper"]["bytes"] / result["bytes"] > 0.15
    assert result["tokens"] == sum(metrics["tokens"] for metrics in domains.values())
    corpus = open_corpus(CorpusSpec.preset("files", **settings), cli.store)
    lengths = measure_code_lengths(TokenizerSpec.preset("gpt2", vocab_size=500), corpus, cli.store)
    for name in ("tpb", "unigram_bpb", "bigram_bpb"):
        expected = 0.9 * domains["lower"][name] + 0.1 * domains["upper"][name]
        assert (result[name], getattr(lengths, name)) == pytest.approx((expected, expected), rel=1e-12)
    suite = write_jsonl_files(tmp_path / "suite", lower=["some other text"])
    assert list(cli.json(*arguments, f"suite='{suite}'")["domains"]) == [
        "tok_val/lower",
        "tok_val/upper",
        "lower",
    ]


def test_existing_tokenizer_imports_no_heavy_library(toy_text, tmp_path):
    arguments = ["intrinsic", *toy_text, "tokenizer=bytes", f"output_dir='{tmp_path}'"]
    script = (
        f"import sys; from lmaudit.cli.main import main; assert main({arguments!r}) == 0; "
        "assert not {'torch', 'numba', 'matplotlib', 'scipy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_page_shows_segmentations_and_escapes_markup(cli, toy_text, translations, tmp_path):
    passage = "the <script>alert(1)</script> é"
    (translations / "deu.jsonl").rename(translations / "<img src=x onerror=alert(2)>.jsonl")
    arguments = [SMALL, "tokenizers=[gpt2,bytes]", f"passage='{passage}'", f"suite='{translations}'"]
    result = cli.json("intrinsic", *toy_text, *arguments)
    with open_page(Path(result["report"])) as page:
        merged, plain = (
            row.locator("span").all_text_contents() for row in page.locator("#passage .tokens").all()
        )
        assert plain == [*passage[:-1].replace(" ", "·"), "", "é"]
        assert "".join(merged) == "".join(plain)
        assert len(merged) < len(plain)
        assert read_column(page, "code_length", "bigram BPB") == [
            f"{row['bigram_bpb']:.4f}" for row in result["rows"]
        ]
        assert read_column(page, "suite_parity", "text")[0] == "<img src=x onerror=alert(2)>"
        assert "TPB: Tokens per byte of text. Lower" in page.inner_text("#code_length dl")
        typeset_files(
            verify_copied_report(page, Path(result["report"]), tmp_path / "copy", "presplit"), tmp_path
        )
