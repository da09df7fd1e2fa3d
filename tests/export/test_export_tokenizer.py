import base64
import json
import re
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
from small_tokenizers import write_bpe, write_corpus, write_json, write_sentencepiece

import lmaudit
from lmaudit.tokenization.export import rank_file, special_tokens
from lmaudit.tokenization.formats.bpe import build_added_token

PAN = [(b"a", b"n"), (b"p", b"a"), (b"pa", b"n")]
MARKERS = "special_tokens=['<|bos|>','<|end|>']"
ONE_TURN = "{{ bos_token }}{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
ADDS_START = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}},
}


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus", lm_val=["a span of tea, 2 cups<|end|>"])


@pytest.fixture
def export(cli, corpus):
    return lambda source, *overrides: cli.json("export", f"source='{source}'", *corpus, *overrides)


def write_template(directory, template):
    (directory / "chat.jinja").write_text(template)
    return f"chat_template='{directory / 'chat.jinja'}'"


def read_json(result, name):
    return json.loads(Path(result["path"], name).read_bytes())


def load_tiktoken(result):
    rows = map(bytes.split, Path(result["tiktoken_path"]).read_bytes().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in rows}
    special_ids = result["special_tokens"]
    return tiktoken.Encoding("", pat_str=result["pattern"], mergeable_ranks=ranks, special_tokens=special_ids)


def load_transformers(result):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(result["path"])


@pytest.mark.transformers
def test_chat_has_one_start_token_and_its_end_token_keeps_its_label(export, tmp_path):
    from transformers import DataCollatorForLanguageModeling

    result = export(write_bpe(tmp_path / "source"), MARKERS, write_template(tmp_path, ONE_TURN))
    tokenizer, chat = load_transformers(result), [{"role": "user", "content": "hi"}]
    rendered_ids = tokenizer(tokenizer.apply_chat_template(chat, tokenize=False))["input_ids"]
    assert tokenizer.apply_chat_template(chat)["input_ids"] == rendered_ids == [256, 104, 105, 257]
    rows = [{"input_ids": rendered_ids}, {"input_ids": [97] * 5}]
    labels = DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)["labels"]
    assert labels[0].tolist() == [256, 104, 105, 257, -100]
    assert "transformers" in result["verified"]

    assert tokenizer("a<|end|>b")["input_ids"] == [97, 257, 98]
    assert tokenizer("a<|end|>b", split_special_tokens=True)["input_ids"] == list(b"a<|end|>b")
    card = Path(result["card"]).read_text("utf-8")
    assert "message text can spell a chat marker" in card
    assert "split_special_tokens=True" in card


@pytest.mark.transformers
def test_chatml_markers_are_single_ids_and_reserved_ids_fill_the_vocabulary(export, tmp_path):
    result = export(write_bpe(tmp_path / "source"), "chat_template=chatml", "pad_to_multiple_of=128")
    tokenizer = load_transformers(result)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)
    assert ids["input_ids"] == [256, *b"user\nhi", 257, 10, 256, *b"assistant\n"]
    assert (tokenizer.eos_token_id, len(tokenizer), tokenizer.model_max_length) == (257, 384, 8192)


@pytest.mark.transformers
def test_source_that_adds_a_start_token_gives_only_the_audited_ids(export, tmp_path):
    added = [build_added_token("<s>", 256, special=True)]
    result = export(write_bpe(tmp_path / "source", added_tokens=added, post_processor=ADDS_START))
    tokenizer = load_transformers(result)
    assert (tokenizer("hi")["input_ids"], tokenizer.bos_token_id) == ([104, 105], 256)
    assert "The export does not" in result["notes"][0]


@pytest.mark.parametrize("closer", ["<|turn|>", "{{ '<|' + 'turn|>' }}"])
def test_token_that_closes_a_reply_is_the_end_token(export, tmp_path, closer):
    template = "{% for m in messages %}{% generation %}{{ bos_token + m.content }}{% endgeneration %}"
    setting = write_template(tmp_path, template + closer + "{% endfor %}")
    result = export(write_bpe(tmp_path / "source"), MARKERS, setting)
    assert result["special_tokens"] == {"<|bos|>": 256, "<|end|>": 257, "<|turn|>": 258, "<|pad|>": 259}
    assert read_json(result, "tokenizer_config.json")["eos_token"] == "<|turn|>"
    assert read_json(result, "generation_config.json")["eos_token_id"] == [258, 257]


def test_source_keeps_its_template_and_gets_a_padding_token_of_its_own(export, tmp_path):
    source = write_bpe(tmp_path / "source", added_tokens=[build_added_token("<stop>", 256, special=True)])
    config = {"eos_token": "<stop>", "pad_token": "<stop>", "chat_template": ONE_TURN, "model_max_length": 99}
    source.with_name("tokenizer_config.json").write_text(json.dumps(config))
    exported_config = read_json(export(source.parent), "tokenizer_config.json")
    assert exported_config.items() >= (config | {"pad_token": "<|pad|>"}).items()


def test_rank_file_omits_a_type_that_the_merges_never_build(export, tmp_path):
    result = export(write_bpe(tmp_path / "source", PAN))
    assert load_tiktoken(result).encode_batch(["pan", "span"]) == [[112, 256], [115, 112, 256]]
    assert "258" in result["notes"][0]


@pytest.mark.parametrize(
    ("pattern", "ids"), [(r"\p{L}+", [116, 256, 257, 50, 32]), ("gpt2", [116, 256, 44, 32, 50])]
)
def test_exported_pattern_covers_all_text(export, tmp_path, pattern, ids):
    encoding = load_tiktoken(export(write_bpe(tmp_path / "source", [(b"e", b"a"), (b",", b" ")], pattern)))
    assert encoding.encode("tea, 2 cups")[:5] == ids
    assert encoding.decode(encoding.encode("tea, 2 cups")) == "tea, 2 cups"


def test_tokenizer_with_no_equivalent_rank_file_gets_the_reason(export, tmp_path):
    characters = {"version": "1.0", "model": {"type": "BPE", "vocab": {"€": 0, "5": 1}, "merges": []}}
    reordered = json.loads(write_bpe(tmp_path / "source", PAN[:2]).read_bytes())
    missing = json.loads(json.dumps(reordered))
    reordered["model"]["merges"].reverse()
    del missing["model"]["vocab"]["z"]
    reasons = {"not byte-level": characters, "type 256 is merged after": reordered, "such as 7A": missing}
    reasons["empty string"] = json.loads(write_bpe(tmp_path / "source", pattern="a*").read_bytes())
    for reason, description in reasons.items():
        result = export(write_json(tmp_path / "source", description))
        assert (result["tiktoken_path"], result["pattern"]) == (None, None)
        assert reason in result["tiktoken_reason"]
        assert not list(Path(result["path"]).glob("*.tiktoken"))


def test_verification_rejects_other_ids(cli, corpus, export, tmp_path, monkeypatch):
    source = write_bpe(tmp_path / "source", PAN)
    monkeypatch.setattr(rank_file, "find_unmergeable_types", lambda model: {})
    assert "tiktoken gave other ids" in export(source)["tiktoken_reason"]

    def remove_merges(exported, reason):
        exported.description["model"]["merges"] = []

    monkeypatch.setattr(special_tokens.ExportedTokenizer, "remove_post_processor", remove_merges)
    assert "lm_val.jsonl line 1" in cli.error(
        "export", f"source='{source}'", *corpus, f"to={tmp_path / 'new'}"
    )
    assert not (tmp_path / "new").exists()


@pytest.mark.both_tokenizers
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("bpe", {}),
        ("bpe", {"user_defined_symbols": ["the", "(a)"]}),
        ("unigram", {"add_dummy_prefix": False}),
    ],
)
def test_sentencepiece_model_keeps_its_ids(export, paragraphs, tmp_path, model_type, options):
    source = write_sentencepiece(tmp_path / "source.model", paragraphs[:40], model_type, **options)
    result, texts = export(source), [*paragraphs[40:60], " two  spaces\n<s> <0x41> 字 (a) other"]
    tokenizer = lmaudit.load_tokenizer(Path(result["path"], "tokenizer.json"))
    expected = sentencepiece.SentencePieceProcessor(model_file=str(source)).encode(texts)
    assert [ids.tolist() for ids in tokenizer.encode(texts)] == expected
    assert tokenizer.decode(expected[-1]).decode() == texts[-1]
    assert result["special_tokens"] == {"<unk>": 0, "<s>": 1, "</s>": 2, "<|pad|>": 500}


def test_card_has_recipe_evidence_and_findings_but_no_text_or_path(
    cli, toy_run, toy_text, paragraphs, tmp_path
):
    answer = cli.json("compare", *toy_run, "tokenizers=[gpt2,raw]", "replicates=1", "budget=updates")
    copy = tmp_path / "copy.json"
    copy.write_bytes(Path(answer["paths"]["raw"]).read_bytes())
    result = cli.json("export", f"source='{copy}'", *toy_text)
    card = Path(result["card"]).read_text("utf-8")
    (record,) = (
        run
        for run in lmaudit.read_records(cli.store.root)
        if run.spec.tokenizer.name == "raw" and run.last_step == 8
    )
    for expected in ('"kind": "bpe"', record.partitions["tok_fit"], f"{record.lm_bpb_complete:.4f}"):
        assert expected in card
    assert "| raw | this file" in card
    assert f"| unseen | {result['finding_counts']['unseen']} |" in card
    assert "multiple-choice" in card
    assert "another corpus" not in card
    assert str(tmp_path.parent) not in card
    assert not any(paragraph[:30] in card for paragraph in paragraphs)


def test_tiktoken_example_of_the_card_runs(toy_corpus, paragraphs, store, tmp_path, monkeypatch):
    corpus, spec = (
        lmaudit.CorpusSpec.preset("presplit", path=toy_corpus),
        lmaudit.TokenizerSpec.preset("gpt4", vocab_size=400),
    )
    result = lmaudit.export_tokenizer(spec, tmp_path / "to", corpus, output_dir=store.root)
    monkeypatch.chdir(result.path)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    names = {"text": paragraphs[-1] + "<|eos|>"}
    exec(re.findall(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.S)[1], names)
    assert names["ids"] == result.check.tokenizer.encode([names["text"]])[0].tolist()
    assert names["encoding"].encode("<|eos|>", allowed_special="all") == [401]


def test_export_is_repeatable_and_overwrites_nothing(cli, corpus, export, tmp_path):
    source, to = write_bpe(tmp_path / "source"), f"to={tmp_path / 'to'}"
    first = export(source, to)
    (tmp_path / "to" / "notes.txt").write_text("mine")
    assert export(source, to) == first
    assert "It is unchanged" in cli.error("export", f"source='{source}'", *corpus, to, MARKERS)
    assert (tmp_path / "to" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["special_tokens=[an]"], "an is an ordinary type"),
        (["special_tokens=['<smør>']"], "would not decode"),
        (["special_tokens=[x1,x1]"], "twice"),
        (["pad_token=x1", "eos_token=x1"], "a name of its own"),
        (["chat_template=absent.jinja"], "cannot be read"),
        (["chat_template=broken.jinja"], "cannot render"),
        (["run=x"], "one of source and run"),
    ],
)
def test_invalid_setting_is_named(cli, corpus, tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    Path("broken.jinja").write_text("{% for %}")
    assert message in cli.error(
        "export", f"source='{write_bpe(tmp_path / 'source', PAN)}'", *corpus, *overrides
    )


def export_extension(source, text, vocab_size, store, tmp_path):
    write_corpus(tmp_path / "new_text", tok_fit=[text])
    corpus = lmaudit.CorpusSpec.preset("presplit", path=tmp_path / "new_text")
    spec = lmaudit.TokenizerSpec(kind="extend", source=source, vocab_size=vocab_size)
    path = lmaudit.fit_tokenizer(spec, corpus, output_dir=store.root).path
    return lmaudit.export_tokenizer(path, corpus=corpus, output_dir=store.root).summary()


def test_extension_keeps_its_ids_and_template_and_gives_the_old_pieces(store, tmp_path):
    source = write_bpe(
        tmp_path / "source", PAN[:1], "gpt2", added_tokens=[build_added_token("<|end|>", 257, special=True)]
    )
    source.with_name("tokenizer_config.json").write_text(json.dumps({"chat_template": ONE_TURN}))
    result = export_extension(source, "span\n" * 50 + "pan\n" * 50, 260, store, tmp_path)
    special_pieces = {"260": list(b"<|bos|>"), "261": list(b"<|pad|>")}
    assert (
        read_json(result, "base_pieces.json") == {"258": [112, 256], "259": [115, 112, 256]} | special_pieces
    )
    assert "pad_token is <|pad|> (261), which is not in the base" in result["notes"][-1]
    assert load_tiktoken(result).encode("pan<|end|>", allowed_special="all") == [258, 257]
    assert result["special_tokens"] == {"<|end|>": 257, "<|bos|>": 260, "<|pad|>": 261}
    assert read_json(result, "tokenizer_config.json")["chat_template"] == ONE_TURN


def test_new_character_has_its_bytes_as_old_pieces(paragraphs, store, tmp_path):
    source = write_sentencepiece(tmp_path / "source.model", paragraphs[:40], "bpe")
    result = export_extension(source, "字" * 50, 502, store, tmp_path)
    byte_ids = [3 + byte for byte in "字".encode()]
    assert read_json(result, "base_pieces.json").items() >= {"500": byte_ids, "501": byte_ids * 2}.items()
