import json
import math
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from small_tokenizers import write_json, write_sentencepiece

import lmaudit
from lmaudit.runs import read_record
from lmaudit.runs.score import load_run_tokenizer
from lmaudit.store import write_checksums


@pytest.mark.transformers
@pytest.mark.parametrize("tokenizer", ["gpt2", "raw", "unigram"])
def test_transformers_reproduces_lm_bpb(cli, toy_run, paragraphs, tmp_path, tokenizer):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    sizes = ["tokenizer.vocab_size=500", "model.layers=2", "protocol.steps=60", "protocol.eval_every=30"]
    result = cli.json("train", *toy_run, f"tokenizer={tokenizer}", *sizes)
    directory = cli.json("export", f"run={result['run_dir']}", f"to={tmp_path / 'exported'}")["path"]
    model, loading = AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    exported_tokenizer = AutoTokenizer.from_pretrained(directory)
    assert not any(loading.values())

    nats = 0.0
    for text in paragraphs[560:580]:
        for window in torch.tensor(exported_tokenizer(text)["input_ids"]).split(33):
            log_p = model(window[None]).logits[0, :-1].detach().log_softmax(-1)
            nats -= float(log_p.gather(1, window[1:, None]).sum())
    assert nats / math.log(2) / result["val_bytes"] == pytest.approx(result["lm_bpb"], abs=1e-5)

    edge_case_text = " two  spaces\r\n\tﬁx é 字 <|endoftext|> <|eos|> <0xFF> ÿ"
    ids = exported_tokenizer(edge_case_text)["input_ids"]
    assert ids == load_run_tokenizer(read_record(result["run_dir"])).encode([edge_case_text])[0].tolist()
    assert exported_tokenizer.decode(ids, skip_special_tokens=True) == edge_case_text

    role_ids = [getattr(exported_tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")]
    assert len(set(role_ids)) == 3
    assert max(role_ids) < model.config.vocab_size == len(exported_tokenizer)
    assert model.generation_config.eos_token_id == exported_tokenizer.eos_token_id
    batch = exported_tokenizer(["a", "the nation"], padding=True, padding_side="left", return_tensors="pt")
    assert list(batch) == ["input_ids", "attention_mask"]
    assert len(model.generate(**batch, max_new_tokens=2)) == 2
    assert ("multiple-choice" in Path(directory, "README.md").read_text()) == (tokenizer == "raw")


@pytest.mark.transformers
def test_model_gets_no_start_token_that_training_lacked(cli, toy_run, paragraphs, tmp_path):
    from tokenizers import Tokenizer, processors
    from transformers import AutoTokenizer

    model_path = write_sentencepiece(tmp_path / "source.model", paragraphs[:40], "bpe")
    source = lmaudit.load_tokenizer(model_path)
    with_start = Tokenizer.from_str(source.as_tokenizer_json())
    with_start.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    for path in (model_path, write_json(tmp_path, json.loads(with_start.to_str()))):
        run_dir = cli.json("train", *toy_run, "tokenizer=pretrained", f"tokenizer.source={path}")["run_dir"]
        tokenizer = AutoTokenizer.from_pretrained(cli.json("export", f"run={run_dir}")["path"])
        assert tokenizer(paragraphs[50])["input_ids"] == source.encode([paragraphs[50]])[0].tolist()
        assert (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token) == ("<s>", "</s>", "<0xFD>")


def test_tokenizer_with_no_unused_id_gets_new_rows(cli, toy_run, paragraphs, tmp_path):
    vocab = {character: index for index, character in enumerate(sorted(set("".join(paragraphs))))}
    source = write_json(tmp_path, {"version": "1.0", "model": {"type": "BPE", "vocab": vocab, "merges": []}})
    run_dir = cli.json("train", *toy_run, "tokenizer=pretrained", f"tokenizer.source={source}")["run_dir"]
    result = cli.json("export", f"run={run_dir}")
    embedding = load_file(Path(result["path"], "model.safetensors"))["model.embed_tokens.weight"]
    assert len(embedding) == len(vocab) + 3
    assert embedding[-1] == pytest.approx(embedding[:-3].mean(0), abs=1e-6)
    assert "3 were added" in result["notes"][0]


def test_export_overwrites_nothing(cli, toy_run, tmp_path):
    run = f"run={cli.json('train', *toy_run)['run_dir']}"
    first = cli.json("export", run)
    assert (Path(first["path"]) / "model.safetensors").exists()
    assert cli.json("export", run) == first

    other = f"run={cli.json('train', *toy_run, 'seed=1')['run_dir']}"
    assert "not an export of this run" in cli.error("export", other, f"to={first['path']}")
    (tmp_path / "notes.txt").write_text("mine")
    assert "not an export of this run" in cli.error("export", run, f"to={tmp_path}")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_export_names_what_is_missing_or_damaged(cli, toy_run, tmp_path):
    assert "run=DIR" in cli.error("export")
    assert "record.json" in cli.error("export", f"run={tmp_path}")
    record = read_record(cli.json("train", *toy_run)["run_dir"])
    record.checkpoint.write_bytes(record.checkpoint.read_bytes()[:-4] + b"oops")
    assert "damaged" in cli.error("export", f"run={record.run_dir}")
    cli.json("train", *toy_run, "protocol.also_steps=[8]")
    assert cli.json("export", f"run={record.run_dir}")["path"]


def test_export_omits_absolute_paths_and_updates_an_old_export(cli, toy_run):
    record = read_record(cli.json("train", *toy_run)["run_dir"])
    directory = Path(cli.json("export", f"run={record.run_dir}")["path"])
    expected = {path.name: path.read_bytes() for path in directory.iterdir()}
    corpus_directory = str(Path(record.spec.corpus.path).parent).encode()
    assert not any(corpus_directory in content for content in expected.values())

    (directory / "checksums.json").unlink()
    (directory / "generation_config.json").unlink()
    (directory / "tokenizer_config.json").write_text("{}")
    (directory / "lmaudit_record.json").write_bytes((record.run_dir / "record.json").read_bytes())
    write_checksums(directory)
    cli.json("export", f"run={record.run_dir}")
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == expected
