import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from lmaudit.runs import read_record, read_records, score_run
from lmaudit.tokenization import open_corpus


@pytest.fixture
def train(cli, toy_run):
    return lambda *overrides: cli.json("train", *toy_run, *overrides)


def test_score_is_total_bits_over_total_bytes(train, paragraphs, store):
    result = train("protocol.steps=24")
    record = read_record(result["run_dir"])
    assert result["val_bytes"] == sum(len(text.encode()) for text in paragraphs[560:580])
    assert (
        result["lm_bpb"] == min(point["lm_bpb"] for point in result["curve"]) < result["curve"][0]["lm_bpb"]
    )
    assert result["lm_bpb"] == record.document_bits().sum() / result["val_bytes"]
    assert result["lm_bpb_complete"] == pytest.approx(
        record.document_bits(complete=True).sum() / result["val_bytes"]
    )
    assert result["lm_bpb"] < result["lm_bpb_complete"]
    assert [point["step"] for point in result["curve"]] == [4, 8, 12, 16, 20, 24]

    repeated = score_run(record, open_corpus(record.spec.capped_corpus, store).partition("lm_val"), store)
    assert (repeated.lm_bpb, repeated.lm_bpb_complete) == (result["lm_bpb"], result["lm_bpb_complete"])


def test_tokenizers_are_scored_on_the_same_bytes(train):
    first, second = (read_record(train(f"tokenizer={name}")["run_dir"]) for name in ("raw", "gpt2"))
    assert first.val_tokens != second.val_tokens
    assert np.array_equal(first.document_bytes(), second.document_bytes())
    assert (first.setting, first.body_parameters) == (second.setting, second.body_parameters)


def test_context_bytes_equalizes_window_size_across_tokenizers(train):
    short, long = (train("protocol.context_bytes=60", f"tokenizer.vocab_size={size}") for size in (256, 900))
    assert short["setting"] == long["setting"]
    assert short["spec"]["protocol"]["context"] == 60
    assert long["spec"]["protocol"]["context"] == round(60 * long["train_tokens"] / long["train_bytes"]) < 30


def test_seed_determines_result_including_seed_zero(train, tmp_path):
    first, repeated, other = (
        train("seed=0"),
        train("seed=0", f"output_dir={tmp_path / 'again'}"),
        train("seed=1"),
    )
    assert first["run_dir"] != repeated["run_dir"]
    assert (first["lm_bpb"], first["checkpoint_sha256"]) == (
        repeated["lm_bpb"],
        repeated["checkpoint_sha256"],
    )
    assert first["lm_bpb"] != other["lm_bpb"]


def test_key_ignores_names_number_format_and_devices(train):
    first = train("tokenizer.fit_bytes=2e4")
    same = ["tokenizer.fit_bytes=20_000", "tokenizer.name=mine", "protocol=quick", "trainer.devices=2"]
    assert train(*same)["run_dir"] == first["run_dir"]


@pytest.mark.parametrize(
    "change", ["protocol.batch_size=5", "optimizer=adamw", "trainer.precision=64", "protocol.stride=3"]
)
def test_key_includes_settings_that_change_the_result(train, change):
    first, second = train(), train(change)
    assert first["setting"] != second["setting"]
    assert first["lm_bpb"] != second["lm_bpb"]


def test_cached_run_does_not_import_torch(train, toy_run, store):
    first = train("trainer.precision=auto")
    command = ["train", *toy_run, "trainer.precision=auto", f"output_dir={store.root}", "json=true"]
    code = (
        f"import sys; from lmaudit.cli.main import main; main({command}); assert 'torch' not in sys.modules"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == first


def test_unequal_micro_batches_match_full_batch(train, tmp_path):
    exact = ["trainer.precision=64", "protocol.batch_size=7"]
    split = train(*exact, "trainer.micro_batch_size=3", f"output_dir={tmp_path / 'split'}")
    full = train(*exact)
    assert split["lm_bpb"] == pytest.approx(full["lm_bpb"], abs=1e-9)
    assert split["curve"][0]["train_loss"] == pytest.approx(full["curve"][0]["train_loss"])


def test_bf16_scores_within_5e_4_of_float64(train, store):
    record = read_record(
        train("trainer.precision=bf16-mixed", "protocol.steps=60", "protocol.eval_every=60")["run_dir"]
    )
    text = open_corpus(record.spec.capped_corpus, store).partition("lm_val")
    exact = score_run(record.model_copy(update={"precision": "64-true"}), text, store)
    assert 0 < abs(record.lm_bpb - exact.lm_bpb) < 5e-4
    assert record.lm_bpb == pytest.approx(
        train("protocol.steps=60", "protocol.eval_every=60")["lm_bpb"], abs=0.02
    )


def test_eval_bytes_selects_checkpoint_and_full_lm_val_scores_it(train):
    subset, full = train("protocol.eval_bytes=3000"), train()
    assert subset["best_step"] == full["best_step"]
    assert (subset["lm_bpb"], subset["scored_tokens"]) == (full["lm_bpb"], full["scored_tokens"])
    record = read_record(subset["run_dir"])
    bits, sizes = record.document_bits(8), record.document_bytes()
    assert sizes[: len(bits) - 1].sum() < 3000 <= sizes[: len(bits)].sum()
    assert subset["curve"][-1]["lm_bpb"] == pytest.approx(
        record.document_bits()[: len(bits)].sum() / sizes[: len(bits)].sum()
    )


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("tokenizer=gpt3", "Choose from: attach"),
        ("tokenizer.vocab_size=255", "256"),
        ("tokenizer.vocabsize=300", "Did you mean tokenizer.vocab_size?"),
        ("corpus.path=/no/such/directory", "/no/such/directory"),
        ("tokenizer=./mine.json", "tokenizer.source="),
        ("corpus.bytes.lm_val=1MB", "6e6"),
        ("protocol.steps=0", "protocol.steps=0"),
        ("seed=-1", "seed=-1"),
        ("model.heads=3", "model.heads=3"),
        ("trainer.precision=16-mixed", "bf16-mixed"),
        ("trainer.accelerator=cuda", "trainer.accelerator=cpu"),
        ("trainer.num_nodes=2", "torchrun"),
        ("trainer.devices=5", "Lower trainer.devices"),
        ("protocol.context=1000000", "protocol.context"),
        ("optimizer.lr=1e30", "Lower optimizer.lr"),
        ("optimizer.embedding_lr=50", "diverged"),
    ],
)
def test_bad_input_is_named_and_leaves_no_result(cli, toy_run, store, override, expected):
    assert expected in cli.error("train", *toy_run, override)
    assert not read_records(store)
    assert not list(store.root.rglob("*.partial"))


def test_out_of_memory_names_the_setting(cli, toy_run):
    with register_module_forward_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8)):
        assert "Lower trainer.micro_batch_size (now 4)" in cli.error("train", *toy_run)


def test_dry_run_estimates_544m_without_torch_or_text(tmp_path):
    scale = ["model=544M", "protocol=scale_check", "corpus=fineweb_edu", "tokenizer.vocab_size=32768"]
    command = ["train", *scale, "trainer=ddp", "trainer.devices=8", "dry_run=true", "json=true"]
    code = (
        f"import sys; from lmaudit.cli.main import main; main({command}); assert 'torch' not in sys.modules"
    )
    estimate = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert (round(estimate["parameters"] / 1e5), estimate["tokens"]) == (5447, 6000 * 524_288)
    assert 1 < estimate["flops"] / (6 * estimate["parameters"] * estimate["tokens"]) < 1.3
    assert 16 * estimate["parameters"] < estimate["memory_bytes"] < 80e9
    assert not list(Path(tmp_path).iterdir())
