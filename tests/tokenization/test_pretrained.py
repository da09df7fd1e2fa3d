import json
import random
import shlex
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import sentencepiece
import tiktoken
from tokenization.texts import (
    build_overrides,
    encode_to_lists,
    serialize_ranks,
    write_corpus,
)

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.specs import TokenizerSpec
from lmaudit.tokenization import LossyError, encode, import_tokenizer, load_tokenizer, open_corpus, round_trip
from lmaudit.tokenization.byte_level import bytes_to_unicode
from lmaudit.tokenization.formats.sidecars import SIDECAR_NAMES
from lmaudit.tokenization.patterns import PATTERNS

pytestmark = pytest.mark.both_tokenizers


@pytest.mark.parametrize(
    "resave", [lambda data: data, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")]
)
def test_every_form_of_one_bpe_gives_its_ids(merges, description, texts, save, resave):
    model, tokenizer = description["model"], merges.to_tokenizer()
    lines = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"])

    def serialize_json(value):
        return resave(json.dumps(value, indent=1).encode())

    save(resave(lines.encode()), "pair/merges.txt")
    vocab = save(serialize_json(model["vocab"]), "pair/vocab.json")
    ranks = serialize_ranks({token: rank for rank, token in enumerate(tokenizer.token_bytes)})
    forms = [
        ("tokenizer.json", save(serialize_json(description), "whole/tokenizer.json").parent, None),
        ("vocab_merges", vocab, "gpt2"),
        ("vocab_merges", vocab.parent, "gpt2"),
        ("tiktoken", save(resave(ranks), "ranks/tokenizer.model").parent, "gpt2"),
        ("merge_list", save(serialize_json(merges.pairs.tolist()), "ids.json"), "gpt2"),
        (
            "merge_list",
            save(serialize_json({"merges": model["merges"], "pattern": merges.pattern}), "m.json"),
            None,
        ),
    ]
    for format, source, pattern in forms:
        loaded = load_tokenizer(source, pattern)
        assert (loaded.format, loaded.fidelity, loaded.vocab_size) == (format, "exact", 956)
        assert encode_to_lists(loaded, texts) == encode_to_lists(tokenizer, texts)


def test_any_rank_file_gives_tiktokens_ids(save):
    """Ranks in random order, with tokens that no merge reaches."""
    for seed in range(25):
        rng = random.Random(seed)
        words = dict.fromkeys("".join(rng.choices("ab ", k=rng.randint(2, 5))).encode() for _ in range(60))
        ranks = {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *words])}
        native = tiktoken.Encoding("x", pat_str=PATTERNS["attach"], mergeable_ranks=ranks, special_tokens={})
        texts = ["".join(rng.choices("aabb ", k=40)) for _ in range(40)]
        loaded = load_tokenizer(save(serialize_ranks(ranks), "x.tiktoken"), "attach")
        assert encode_to_lists(loaded, texts) == [native.encode(text) for text in texts], seed


def test_a_sentencepiece_model_gives_the_librarys_ids(sentencepiece_model, texts, save):
    loaded = load_tokenizer(save(sentencepiece_model, "any.model"))
    assert encode_to_lists(loaded, texts) == sentencepiece.SentencePieceProcessor(
        model_proto=sentencepiece_model
    ).encode(texts)
    lossy_indices = {
        mismatch.document for mismatch in round_trip(loaded, Partition.from_texts(texts)).mismatches
    }
    assert lossy_indices == {index for index, text in enumerate(texts) if "\u2581" in text}


def test_positions_skip_the_space_put_before_each_document(sentencepiece_model, paragraphs, save, store):
    loaded = load_tokenizer(save(sentencepiece_model, "any.model"))
    encoded = encode(loaded, Partition.from_texts(["the end", "é", *paragraphs[:5]]), store)
    token_indices = []
    for start, end in zip(encoded.offsets, encoded.offsets[1:], strict=False):
        token_indices += [
            index for index in range(start, end) for _ in loaded.token_bytes[encoded.ids[index]]
        ][1:]
    assert encoded.find_token_indices(np.arange(encoded.text_bytes)).tolist() == token_indices


def test_stored_truncation_padding_and_special_tokens_are_ignored(merges, description, texts, save):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description["added_tokens"] = [{"id": 956, "content": "<|endoftext|>", "special": True, **flags}]
    description["truncation"] = {
        "direction": "Right",
        "max_length": 4,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    padding = {"direction": "Right", "pad_id": 956, "pad_type_id": 0, "pad_token": "<|endoftext|>"}
    description["padding"] = padding | {"strategy": {"Fixed": 64}, "pad_to_multiple_of": None}
    description["post_processor"] = {"type": "BertProcessing", "sep": ["a", 97], "cls": ["b", 98]}
    description["model"]["dropout"] = 0.0
    loaded = load_tokenizer(save(description))
    assert loaded.vocab_size == 957
    assert encode_to_lists(loaded, texts) == encode_to_lists(merges.to_tokenizer(), texts)


def test_dropout_is_refused_even_if_an_earlier_release_stored_the_file(description, save, store, monkeypatch):
    stripped = load_tokenizer(save(description))
    description["model"]["dropout"] = 0.1
    spec = TokenizerSpec.from_entry(str(save(description)))
    with pytest.raises(UserError, match='"dropout": 0'):
        import_tokenizer(spec, store)
    with monkeypatch.context() as patch:
        patch.setattr("lmaudit.tokenization.pretrained._parse_files", lambda *_: stripped)
        patch.setattr("lmaudit.tokenization.kinds.pretrained.READER_VERSION", None)
        import_tokenizer(spec, store)
    with pytest.raises(UserError, match='"dropout": 0'):
        import_tokenizer(spec, store)


def test_a_merge_list_with_a_setting_that_would_be_ignored_is_refused(save, store):
    path = save({"merges": [[97, 98]], "pattern": "gpt2", "normalizer": {"type": "NFC"}})
    with pytest.raises(UserError, match="cannot apply its normalizer"):
        import_tokenizer(TokenizerSpec.from_entry(str(path)), store)


def test_a_non_special_added_token_is_matched_and_round_trips(description, save):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    description["added_tokens"] = [{"id": 956, "content": "naïve café", **flags}]
    result = round_trip(load_tokenizer(save(description)), Partition.from_texts(["a naïve café"]))
    assert (result.ids[-1], result.mismatches) == (956, [])


def test_a_normalizing_tokenizer_gets_no_ids(description, save, store):
    loaded = load_tokenizer(save(description | {"normalizer": {"type": "NFKC"}}))
    with pytest.raises(LossyError, match=r"document 2: from byte 3, '\\ufb01x  x\\xb2' decodes as 'fix  x2'"):
        encode(loaded, Partition.from_texts(["plain", "to \ufb01x  x²"]), store)
    assert not list(store.root.glob("cache/encoded/*"))


def test_a_byte_missing_from_the_vocabulary_is_a_mismatch(description, save):
    del description["model"]["vocab"][bytes_to_unicode(b"\x04")]
    mismatches = round_trip(
        load_tokenizer(save(description)), Partition.from_texts(["a\x04b", "ab", "ab\x04"])
    ).mismatches
    assert [(mismatch.document, mismatch.byte) for mismatch in mismatches] == [(0, 1), (2, 2)]


def test_wordpiece_has_an_unknown_token_and_loses_text(save):
    vocab = {"[UNK]": 0, "red": 1, "fox": 2, "##es": 3}
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    parts = {
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "vocab": vocab, **model},
    }
    loaded = load_tokenizer(save({"version": "1.0", "added_tokens": [], **parts}))
    result = round_trip(loaded, Partition.from_texts(["red foxes", "red  fox", "red hen"]))
    assert (loaded.unknown_id, loaded.token_bytes[1:]) == (0, [b" red", b" fox", b"es"])
    assert [(mismatch.document, mismatch.byte) for mismatch in result.mismatches] == [(1, 4), (2, 4)]


def test_the_suggested_override_removes_lossy_documents_for_all(description, save, tmp_path, cli, store):
    path = save(description | {"normalizer": {"type": "NFKC"}}, "żółć, v2/tokenizer.json")
    corpus = write_corpus(tmp_path / "c", tok_fit=["e\u0301 odd", "fit text"], lm_val=["kept", "o\u0308"])
    tokenizer = import_tokenizer(TokenizerSpec.from_entry(str(path)), store)
    with pytest.raises(LossyError, match=r"lm_val\.jsonl line 2: from byte 0") as error:
        encode(tokenizer, open_corpus(corpus, store).partition("lm_val"), store)
    (suggested,) = shlex.split(str(error.value).split(" add ")[1].split(" to every run")[0])
    outcome = cli("fit", *build_overrides(corpus), "tokenizer=raw", suggested, "json=true")
    assert json.loads(outcome.out)["fit_bytes"] == len("fit text")
    assert "1 of 2 documents of lm_val (3 B, 42.86%)" in outcome.err
    kept = open_corpus(corpus.replace(exclude_lossy=["gpt2", str(path)]), store).partition("lm_val")
    assert (list(kept), encode(tokenizer, kept, store).text_bytes) == (["kept"], 4)


def test_without_its_pipeline_a_tokenizer_is_core_only(merges, description, save, store):
    unknown_step = save(description | {"pre_tokenizer": {"type": "WrittenInPython"}})
    for path, fix in (
        (unknown_step, "cannot run its pipeline"),
        (save(merges.pairs.tolist(), "m.json"), "::NAME"),
    ):
        assert load_tokenizer(path).fidelity == "core_only"
        with pytest.raises(UserError, match=fix):
            import_tokenizer(TokenizerSpec.from_entry(str(path)), store)
    assert import_tokenizer(TokenizerSpec.from_entry(f"{path}::raw"), store).vocab_size == 956


def test_a_modified_file_is_read_again(save, store):
    for pair, token in (([97, 98], b"ab"), ([98, 97], b"ba")):
        spec = TokenizerSpec.from_entry(f"{save([pair], 'm.json')}::raw")
        assert import_tokenizer(spec, store).token_bytes[256] == token


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "m.json",
            [["b", "c"], ["a", "b"], ["ab", "c"], ["abc", "d"], ["a", "bc"]],
            "merge 5 makes the same bytes",
        ),
        ("m.json", [[97, 256]], "merge 1 uses a token that no earlier"),
        ("m.json", [[97, 98, 99]], "merge 1 is not a pair"),
        ("m.json", [[97, 97], *([index, index] for index in range(256, 320))], "more than the limit"),
        ("vocab.json", {"a": 0}, "needs its merges.txt"),
        (
            "t.json",
            {"model": {"type": "BPE", "vocab": {"a": 4_000_000_000}, "merges": []}},
            "limit is 2,000,000",
        ),
        (
            "t.json",
            {"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": [["a", "b"]]}},
            "cannot be read",
        ),
        ("t.json", {"model": {"type": "BPE", "vocab": {"a": 0, "b": 0}, "merges": []}}, "one id"),
        ("t.json", b'{"model": {', "line 1 column"),
        ("t.json", b"[" * 100_000, "cannot be read"),
        ("t.json", b"", "cannot be read"),
        ("t.model", b"", "empty"),
        ("t.model", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("t.pkl", b"\x80\x04cos\nsystem\n\0.", "cannot be read"),
        ("t.tiktoken", b"YQ== 0\nYg==\n", "line 2"),
        ("merges.txt", b"#version: 0.2\na b\n", "vocab.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_malformed_file(save, name, content, message):
    with pytest.raises(UserError, match=message) as error:
        load_tokenizer(save(content, name))
    assert name in str(error.value)


def test_invalid_sources_are_rejected(description, save, tmp_path):
    with pytest.raises(UserError, match="holds no tokenizer"):
        load_tokenizer(tmp_path)
    for missing in ("missing.json", "a/b/c", str(tmp_path / "gone")):
        with pytest.raises(UserError, match="does not exist"):
            load_tokenizer(missing)
    with pytest.raises(UserError, match="Leave the pattern out"):
        load_tokenizer(save(description), "gpt2")
    with save(b"", "huge.json").open("wb") as file:
        file.truncate(300_000_000)
    with pytest.raises(UserError, match="limit for a tokenizer is 250 MB"):
        load_tokenizer(tmp_path / "huge.json")


def test_a_hub_id_in_the_hubs_cache_needs_no_network(description, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--org--name", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "tokenizer.json").write_text(json.dumps(description))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert load_tokenizer("org/name").vocab_size == load_tokenizer(f"org/name@{commit}").vocab_size == 956
    with pytest.raises(UserError, match="could not be fetched"):
        load_tokenizer("org/name@v2")
    with pytest.raises(UserError, match=r"no tokenizer 'unigrm'. Did you mean unigram\? .*superbpe"):
        load_tokenizer("unigrm")


def test_only_the_tokenizer_is_fetched_from_the_hub(sentencepiece_model, save, monkeypatch):
    path, fetched = save(sentencepiece_model, "spiece.model"), []

    def download_file(repository, name, revision):
        fetched.append(name)
        if name != path.name:
            raise huggingface_hub.errors.RemoteEntryNotFoundError(name, response=Mock())
        return path

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda _: SimpleNamespace(size=1000))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    assert load_tokenizer("org/name").format == "sentencepiece"
    assert fetched == ["tokenizer.json", "tokenizer.model", "spiece.model", *SIDECAR_NAMES]
