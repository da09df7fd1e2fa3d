"""Each file format gives the ids of its own library."""

import base64
import json
import random

import numpy as np
import pytest
import sentencepiece.sentencepiece_model_pb2
from tokenization.texts import encode_to_lists, serialize_ranks

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.specs import TokenizerSpec
from lmaudit.tokenization import import_tokenizer, load_tokenizer
from lmaudit.tokenization.bpe.merges import fit_plain
from lmaudit.tokenization.byte_level import serialize_bpe
from lmaudit.tokenization.patterns import PATTERNS
from lmaudit.tokenization.tokenizer import JsonTokenizer

pytestmark = pytest.mark.both_tokenizers

CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
ADDED_TEXTS = ["<note>the house</note>", "a <note> b", "a<|end|>b", " x"]


@pytest.fixture(scope="module")
def dense_texts():
    generator = random.Random(0)
    parts = [*"112 \n\n.aAb/}{+", "  ", "'s", "'T", "\u0915\u093f"]
    return ["".join(generator.choices(parts, k=generator.randint(1, 60))) for _ in range(300)]


@pytest.fixture(scope="module")
def ranks(dense_texts):
    """Fitted with no pattern, so that a different split gives different ids."""
    tokens = fit_plain(Partition.from_texts(dense_texts), None, 600).to_tokenizer().token_bytes
    return {token: rank for rank, token in enumerate(tokens)}


@pytest.fixture
def pair_directory(description, save):
    lines = "".join(f"{left} {right}\n" for left, right in description["model"]["merges"])
    save(f"#version: 0.2\n{lines}".encode(), "pair/merges.txt")
    return save(description["model"]["vocab"], "pair/vocab.json").parent


def encode_with_tiktoken(ranks, regex, texts):
    tiktoken = pytest.importorskip("tiktoken")
    encoding = tiktoken.Encoding("test", pat_str=regex, mergeable_ranks=ranks, special_tokens={})
    return [encoding.encode(text) for text in texts]


def write_gguf(path, model, tokens, types, **metadata):
    writer = pytest.importorskip("gguf").GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    for name, value in metadata.items():
        getattr(writer, f"add_{name}")(value)
    writer.add_tensor("token_embd.weight", np.zeros((4, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    "pattern",
    [CL100K, r"^.|(?:1|a[b)]){2}+|[{1}+]{1,2}+|\x41{2,}+|\S\S$|[\s\S]", "o200k", "llama3", "qwen", "tekken"],
)
def test_a_pattern_gives_the_ids_of_tiktoken(pattern, ranks, dense_texts, save):
    loaded = load_tokenizer(save(serialize_ranks(ranks), "x.tiktoken"), pattern)
    expected = encode_with_tiktoken(ranks, PATTERNS.get(pattern, pattern), dense_texts)
    assert encode_to_lists(loaded, dense_texts) == expected


def test_a_copy_that_an_earlier_reader_misread_is_not_served(ranks, dense_texts, save, store, monkeypatch):
    spec = TokenizerSpec.from_entry(f"{save(serialize_ranks(ranks), 'x.tiktoken')}::{CL100K}")
    with monkeypatch.context() as patch:
        patch.setattr("lmaudit.tokenization.patterns._translate_to_oniguruma", lambda regex: regex)
        patch.setattr("lmaudit.tokenization.kinds.pretrained.READER_VERSION", None)
        patch.setattr("lmaudit.tokenization.build.READER_VERSION", None)
        misread = import_tokenizer(spec, store)
    expected = encode_with_tiktoken(ranks, CL100K, dense_texts)
    assert encode_to_lists(import_tokenizer(spec, store), dense_texts) == expected
    assert encode_to_lists(misread, dense_texts) != expected
    assert misread.path.exists()


def test_the_error_for_a_missing_pattern_recommends_none(ranks, save, store):
    with pytest.raises(UserError, match="o200k") as error:
        import_tokenizer(TokenizerSpec.from_entry(str(save(serialize_ranks(ranks), "x.tiktoken"))), store)
    assert "=gpt2" not in str(error.value)


def test_tekken_offsets_ids_and_ignores_ranks_past_the_vocabulary(ranks, dense_texts, save):
    config = {"pattern": PATTERNS["tekken"], "default_vocab_size": 500, "default_num_special_tokens": 20}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in ranks.items()]
    save({"architectures": []}, "model/config.json")
    loaded = load_tokenizer(save({"config": config, "vocab": vocab}, "model/tekken.json").parent)
    texts = [*dense_texts, "<SPECIAL_3>"]
    expected = encode_with_tiktoken(dict(list(ranks.items())[:480]), config["pattern"], texts)
    assert encode_to_lists(loaded, texts) == [[index + 20 for index in ids] for ids in expected]
    assert (loaded.vocab_size, loaded.fidelity) == (500, "exact")


@pytest.mark.parametrize(("pre", "pattern"), [("gpt-2", "gpt2"), ("qwen2", "qwen"), ("llama-bpe", "llama3")])
def test_gguf_gives_the_ids_of_its_source_at_any_file_size(pre, pattern, description, texts, tmp_path, store):
    vocab, merges = description["model"]["vocab"], description["model"]["merges"]
    tokens, types = [*vocab, "<|endoftext|>", "<think>"], [1] * len(vocab) + [3, 4]
    metadata = {"tokenizer_pre": pre, "token_merges": [" ".join(pair) for pair in merges]}
    with write_gguf(tmp_path / "model.gguf", "gpt2", tokens, types, **metadata).open("ab") as file:
        file.truncate(20_000_000_000 if pre == "gpt-2" else None)
    loaded = import_tokenizer(TokenizerSpec.from_entry(str(tmp_path)), store)
    source = serialize_bpe(vocab, merges, PATTERNS[pattern], ignore_merges=pre == "llama-bpe")
    assert encode_to_lists(loaded, texts) == encode_to_lists(JsonTokenizer(source.encode()), texts)
    assert (loaded.vocab_size, encode_to_lists(loaded, ["a<think>"])) == (958, [[97, 957]])


def test_gguf_with_sentencepiece_pieces_gives_the_ids_of_the_model(sentencepiece_model, texts, tmp_path):
    pieces = sentencepiece.sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_model).pieces
    tokens, types, scores = zip(*((piece.piece, piece.type, piece.score) for piece in pieces), strict=True)
    path = write_gguf(tmp_path / "model.gguf", "llama", tokens, types, token_scores=scores)
    expected = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model).encode(texts)
    assert encode_to_lists(load_tokenizer(path), texts) == expected
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(UserError, match="truncated"):
        load_tokenizer(path)


def test_added_tokens_beside_a_merge_list_are_applied(pair_directory, merges, save):
    save({"<note>": 956, "</note>": 957, "<|end|>": 960}, "pair/added_tokens.json")
    save({"eos_token": "<|end|>"}, "pair/special_tokens_map.json")
    loaded = load_tokenizer(pair_directory, "gpt2")
    inner, special = encode_to_lists(merges.to_tokenizer(), ["the house", "a<|end|>b"])
    assert encode_to_lists(loaded, ["<note>the house</note>", "a<|end|>b"]) == [[956, *inner, 957], special]
    assert loaded.vocab_size == 961
    save({"<note>": 97}, "pair/added_tokens.json")
    with pytest.raises(UserError, match="'<note>' with id 97 conflicts"):
        load_tokenizer(pair_directory, "gpt2")


@pytest.mark.transformers
@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_tokenizer_config_gives_the_ids_of_transformers(pair_directory, save, add_prefix_space):
    from transformers import GPT2Tokenizer

    tokens = {
        "956": {"content": "<note>", "lstrip": True, "special": False},
        "957": {"content": "</note>", "special": False},
        "958": {"content": "<|endoftext|>", "special": True},
    }
    save({"added_tokens_decoder": tokens, "add_prefix_space": add_prefix_space}, "pair/tokenizer_config.json")
    expected = GPT2Tokenizer.from_pretrained(pair_directory)(ADDED_TEXTS)["input_ids"]
    assert encode_to_lists(load_tokenizer(pair_directory, "gpt2"), ADDED_TEXTS) == expected


def test_added_tokens_beside_a_sentencepiece_model_are_applied_or_rejected(sentencepiece_model, texts, save):
    path = save(sentencepiece_model, "tokenizer.model")
    original = load_tokenizer(path)
    save({"added_tokens_decoder": {"1": {"content": "<s>", "special": True}}}, "tokenizer_config.json")
    assert load_tokenizer(path).sha256 == original.sha256
    save({"<pad>": 600}, "added_tokens.json")
    with pytest.raises(UserError, match=r"added_tokens\.json .* adds the token '<pad>'"):
        load_tokenizer(path)
    save({"pad_token": "<pad>"}, "tokenizer_config.json")
    assert load_tokenizer(path).vocab_size == 601
    assert encode_to_lists(load_tokenizer(path), texts) == encode_to_lists(original, texts)


@pytest.mark.parametrize("pair", [("\u2581", "a"), ("a", "b</w>"), ("a", "b")])
def test_merges_that_are_not_byte_level_are_rejected(pair, save):
    save(" ".join(pair).encode(), "merges.txt")
    path = save({token: index for index, token in enumerate([*pair, "".join(pair)])}, "vocab.json")
    with pytest.raises(UserError, match="not byte-level"):
        load_tokenizer(path, "gpt2")


def test_a_file_with_only_a_model_needs_a_pattern(description, merges, texts, save):
    path = save({"model": description["model"], "added_tokens": []})
    assert load_tokenizer(path).fidelity == "core_only"
    assert encode_to_lists(load_tokenizer(path, "gpt2"), texts) == encode_to_lists(
        merges.to_tokenizer(), texts
    )


def test_merge_triples_keep_their_ids(merges, texts, save):
    def shift_ids(ids):
        return [index + 3 * (index >= 256) for index in ids]

    rows = [shift_ids([*pair, index]) for index, pair in enumerate(merges.pairs.tolist(), 256)]
    document = {"special_tokens": {"<pad>": 256, "<s>": 257, "</s>": 258}, "merges": rows}
    loaded = load_tokenizer(save(json.dumps(document).encode(), "merges.json"), "gpt2")
    assert encode_to_lists(loaded, texts) == list(
        map(shift_ids, encode_to_lists(merges.to_tokenizer(), texts))
    )
    assert loaded.vocab_size == 959
