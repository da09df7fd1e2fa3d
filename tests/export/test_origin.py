"""What an export inherits from the files beside its source, and what it must not disclose."""

import base64
import json
import shutil
from pathlib import Path

import pytest
from small_tokenizers import write_bpe, write_corpus, write_sentencepiece

from lmaudit.report.evidence import _label_arm
from lmaudit.specs import TokenizerSpec
from lmaudit.tokenization.formats.bpe import build_added_token


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus", tok_fit=["span 2018 ox.\n" * 50])


@pytest.fixture
def export(cli, corpus):
    return lambda source, *overrides: cli.json("export", f"source='{source}'", *corpus, *overrides)


@pytest.fixture
def extend(cli, corpus):
    return lambda source, vocab_size, *overrides: cli.json(
        "fit",
        *corpus,
        "tokenizer=extend",
        f"tokenizer.source='{source}'",
        f"tokenizer.vocab_size={vocab_size}",
        *overrides,
    )


def write_source(directory, tokens, **configs):
    added = [build_added_token(token, index, special=True) for index, token in enumerate(tokens, 256)]
    write_bpe(directory, pattern="gpt2", added_tokens=added)
    for name, config in configs.items():
        (directory / f"{name}.json").write_text(json.dumps(config))
    return directory


def read_json(result, name):
    return json.loads(Path(result["path"], name).read_bytes())


@pytest.mark.transformers
def test_sentencepiece_extension_keeps_its_start_token_and_settings(extend, export, paragraphs, tmp_path):
    from transformers import AutoTokenizer

    source = write_sentencepiece(tmp_path / "tokenizer.model", paragraphs[:40], "bpe", split_digits=True)
    config = {"add_bos_token": True, "unk_token": {"content": "<unk>"}, "padding_side": "left"}
    source.with_name("tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = AutoTokenizer.from_pretrained(export(extend(source, 502)["path"])["path"])
    assert tokenizer.encode("the") == [1, *tokenizer.encode("the", add_special_tokens=False)]
    assert (tokenizer.unk_token, tokenizer.padding_side) == ("<unk>", "left")


@pytest.mark.parametrize("split_digits", [True, False])
def test_character_extension_keeps_digits_and_punctuation_apart(extend, tmp_path, paragraphs, split_digits):
    texts = [*paragraphs[:40], "77 0 1 2 8 " * 200]
    source = write_sentencepiece(tmp_path / "base.model", texts, "bpe", split_digits=split_digits)
    vocab = json.loads(Path(extend(source, 600)["path"]).read_bytes())["model"]["vocab"]
    new_types = [token for token, index in vocab.items() if index >= 500]
    assert "▁ox" in new_types
    assert not any("x." in token for token in new_types)
    assert any(character.isdigit() for character in "".join(new_types)) != split_digits


def test_source_roles_and_stop_ids_rank_above_conventional_names(extend, export, tmp_path):
    generation = {"bos_token_id": 256, "eos_token_id": [256, 257], "temperature": 0.6}
    source = write_source(tmp_path / "source", ["<|endoftext|>", "<turn>"], generation_config=generation)
    result = export(extend(source, 259)["path"], "special_tokens=['<sep>','<start>']")
    assert result["bos_token"] == result["eos_token"] == "<|endoftext|>"
    assert read_json(result, "generation_config.json") == generation | {"pad_token_id": 261}
    bare = write_source(tmp_path / "bare", ["<|endoftext|>"])
    assert export(bare, "special_tokens=['<sep>']")["eos_token"] == "<|endoftext|>"


def test_explicit_end_token_is_kept_under_a_template(export, tmp_path):
    result = export(write_source(tmp_path / "source", []), "chat_template=chatml", "eos_token='<stop>'")
    assert result["eos_token"] == "<stop>"
    assert read_json(result, "generation_config.json")["eos_token_id"] == [259, 257]
    assert "closes a reply with <|im_end|>" in result["notes"][0]


def test_copy_and_export_of_an_extension_keep_the_base_pieces(cli, extend, export, tmp_path):
    path = extend(write_source(tmp_path / "source", ["<|end|>"]), 259)["path"]
    first, copy = export(path, f"to={tmp_path / 'first'}"), shutil.copy(path, tmp_path / "copy.json")
    assert "base_vocab_size" not in read_json(first, "tokenizer.json")["model"]
    shutil.rmtree(cli.store.root / "tokenizers")
    for source in (first["path"], copy):
        result = export(source)
        assert read_json(result, "base_pieces.json") == read_json(first, "base_pieces.json")
    assert "is a copy without" in result["notes"][0]


def test_export_does_not_replace_its_source(cli, corpus, export, tmp_path):
    to = export(write_source(tmp_path / "source", []), f"to={tmp_path / 'to'}")["path"]
    assert "It is unchanged" in cli.error("export", f"source='{to}'", f"to='{to}'", *corpus)


def test_invalid_config_is_named_and_named_templates_are_read(cli, corpus, export, tmp_path):
    for file_name, name, value in [
        ("tokenizer_config", "eos_token", ["a"]),
        ("tokenizer_config", "chat_template", [1]),
        ("generation_config", "eos_token_id", "1"),
    ]:
        source = write_source(tmp_path / name, [], **{file_name: {name: value}})
        assert f"{name} in {source / file_name}.json must be" in cli.error(
            "export", f"source='{source}'", *corpus
        )
    template = "{{ messages[0].content }}{{ eos_token }}"
    source = write_source(tmp_path / "valid", [], tokenizer_config={"chat_template": {"default": template}})
    config = read_json(export(source), "tokenizer_config.json")
    assert config["chat_template"] == [{"name": "default", "template": template}]


def test_extension_of_a_rank_file_warns_of_unlisted_special_ids(cli, corpus, extend, tmp_path):
    path = tmp_path / "base.tiktoken"
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(bytes([rank])), rank) for rank in range(256)))
    assert "from id 256 on" in extend(path, 258, "tokenizer.pattern=gpt2")["warning"]
    message = cli.error("fit", *corpus, "tokenizer=extend", f"tokenizer.source='{path}::gpt2'")
    assert "tokenizer.pattern=gpt2" in message


def test_card_names_no_domain_and_no_local_arm(cli, tmp_path):
    for name in ("merger", "complaints"):
        rows = (json.dumps({"text": f"{name} {index}", "author": name}) + "\n" for index in range(100))
        (tmp_path / f"{name}.jsonl").write_text("".join(rows))
    result = cli.json(
        "export",
        "corpus=files",
        f"corpus.path=['{tmp_path}/merger.jsonl','{tmp_path}/complaints.jsonl']",
        "corpus.domain_by=author",
        "corpus.fit_weights={merger:0.5,complaints:0.5}",
        "tokenizer=gpt2",
        "tokenizer.vocab_size=258",
        "tokenizer.fit_bytes=all",
    )
    card = Path(result["card"]).read_text("utf-8")
    assert '"factors"' in card
    assert "merger" not in card
    assert "| unseen | inconclusive |" in card
    entries = ["merger/tokenizer.json", "openai-community/gpt2"]
    labels = [_label_arm(entry, TokenizerSpec.from_entry(entry), 1) for entry in entries]
    assert labels == ["arm 1: a local file", entries[1]]
