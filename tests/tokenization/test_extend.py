"""`tokenizer.kind=extend`: old ids keep their meaning, and new types are reachable."""

import json
import random
from collections import Counter
from itertools import pairwise

import pytest
import regex
from tokenization.texts import EDGE_CASES, write_corpus

from lmaudit.corpus import load_corpus
from lmaudit.errors import UserError
from lmaudit.specs import TokenizerSpec
from lmaudit.tokenization import build_tokenizer, load_tokenizer
from lmaudit.tokenization.build import count_shard
from lmaudit.tokenization.byte_level import BYTE_ALPHABET, serialize_bpe
from lmaudit.tokenization.formats.bpe import build_added_token
from lmaudit.tokenization.patterns import PATTERNS
from lmaudit.tokenization.provenance import compute_fitted_fraction

NEW_TEXT = [
    " ".join(random.Random(seed).choices(["smør", "blåbær", "中文", "中国人，", "2024", "the", "\n"], k=40))
    for seed in range(8)
]


def describe_bpe(merges, added=(), **options):
    tokens = dict.fromkeys([*BYTE_ALPHABET, *map("".join, merges)])
    vocab = {token: index for index, token in enumerate(tokens)}
    description = json.loads(serialize_bpe(vocab, merges, PATTERNS["gpt2"], **options))
    description["added_tokens"] = [
        build_added_token(content, index, special=special)
        for index, (content, special) in enumerate(added, len(vocab))
    ]
    return description


@pytest.fixture
def extend(tmp_path, store):
    def build_extension(source, texts, vocab_size, **settings):
        corpus = load_corpus(write_corpus(tmp_path / "corpus", tok_fit=texts), store)
        spec = TokenizerSpec(kind="extend", source=source, vocab_size=vocab_size, **settings)
        return build_tokenizer(spec, corpus, store)

    return build_extension


def encode_text(tokenizer, text):
    return load_tokenizer(tokenizer.path).encode([text])[0].tolist()


def test_merging_continues_from_the_old_segmentation(extend, save):
    built = extend(save(describe_bpe([("a", "n")])), ["pan\n" * 50], 258)
    assert json.loads(built.tokenizer.content)["model"]["merges"] == [["a", "n"], ["p", "an"]]
    assert (encode_text(built.tokenizer, "pan"), encode_text(built.tokenizer, "an")) == ([257], [256])
    assert built.details["base_vocab_size"] == 257


@pytest.mark.both_tokenizers
@pytest.mark.parametrize("special", [False, True])
def test_an_added_token_keeps_its_id(extend, save, special):
    tokenizer = extend(save(describe_bpe([("a", "n")], [("<|end|>", special)])), ["ox\n" * 50], 259).tokenizer
    assert load_tokenizer(tokenizer.path).token_bytes[256:] == [b"an", b"<|end|>", b"ox"]
    assert encode_text(tokenizer, "ox<|end|>") == ([258, *b"<|end|>"] if special else [258, 257])


def test_no_type_is_learned_within_an_added_token(extend, save):
    source = save(describe_bpe([("a", "n")], [("zzz", False)]))
    tokenizer = extend(source, ["ozzzx ox" + "zzz" * 50], 300).tokenizer
    assert tokenizer.token_bytes[258:] == [b" o", b" ox"]


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_a_pair_that_would_repeat_an_old_type_is_skipped(extend, save, ignore_merges):
    """`pan` is 258 by `pa+n`, but `a+n` applies first, so `p+an` is the most frequent pair."""
    source = save(describe_bpe([("a", "n"), ("p", "a"), ("pa", "n")], ignore_merges=ignore_merges))
    tokenizer = extend(source, ["span\n" * 50 + "pant\n" * 40], 261).tokenizer
    assert tokenizer.token_bytes[256:] == [b"an", b"pa", b"pan", b"sp", b"span"]


@pytest.mark.both_tokenizers
def test_new_merges_equal_a_naive_continuation(extend, save, description):
    base = load_tokenizer(save(description))
    words = [word for text in NEW_TEXT for word in regex.findall(PATTERNS["gpt2"], text)]
    sequences, tokens = [ids.tolist() for ids in base.encode(words)], list(base.token_bytes)
    for _ in range(20):
        counts = Counter(pair for ids in sequences for pair in pairwise(ids))
        left, right = min(counts, key=lambda pair: (-counts[pair], pair))
        for ids in sequences:
            for index in range(len(ids)):
                if ids[index : index + 2] == [left, right]:
                    ids[index : index + 2] = [len(tokens)]
        tokens.append(tokens[left] + tokens[right])
    tokenizer = extend(base.path, NEW_TEXT, base.vocab_size + 20).tokenizer
    assert tokenizer.token_bytes == tokens
    assert [ids.tolist() for ids in tokenizer.encode(words)] == sequences
    for text in (*NEW_TEXT, *EDGE_CASES):
        assert tokenizer.decode(tokenizer.encode([text])[0]) == text.encode()


@pytest.mark.both_tokenizers
def test_new_types_respect_the_normalizer_and_every_pretokenizer(extend, save, description):
    digits = {"type": "Digits", "individual_digits": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [digits, byte_level]}
    description["normalizer"] = {"type": "NFC"}
    built = extend(save(description), [*NEW_TEXT, "ze\u0301 " * 9], 2000)
    new_tokens = built.tokenizer.token_bytes[built.details["base_vocab_size"] :]
    assert {" smør".encode(), " zé".encode()} <= set(new_tokens)
    assert not any(b"2" in token for token in new_tokens)
    assert json.loads(built.tokenizer.content)["normalizer"] == {"type": "NFC"}
    assert "not 2,000" in built.shortfall


@pytest.mark.both_tokenizers
def test_a_vocabulary_of_characters_gains_characters_and_merges(extend, save):
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    restore = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    model = {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>", "merges": ["▁ a"]}
    description = {
        "version": "1.0",
        "added_tokens": [build_added_token("<unk>", 0, special=True)],
        "normalizer": replace,
        "decoder": {"type": "Sequence", "decoders": [restore, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": model | {"vocab": {token: index for index, token in enumerate(tokens)}},
    }
    text = " a中文\n\n" * 9 + " ø"
    tokenizer = extend(save(description), [text], 264).tokenizer
    assert [token.decode() for token in tokenizer.token_bytes[260:]] == ["中", "文", " a中", " a中文"]
    assert encode_text(tokenizer, " a中文\n文 a中") == [263, 11, 261, 262]
    assert tokenizer.decode(encode_text(tokenizer, text)) == text.encode()


@pytest.fixture
def chat_source(save):
    template = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    extra = {"258": {"content": "<|extra|>", "special": True}}
    config = {"eos_token": "<|end|>", "added_tokens_decoder": extra}
    save(config | {"tokenizer_class": "PreTrainedTokenizerFast"}, "source/tokenizer_config.json")
    save(template.encode(), "source/chat_template.jinja")
    return save(describe_bpe([("a", "n")], [("<|end|>", True)]), "source/tokenizer.json").parent


def test_the_configuration_and_template_are_stored_and_are_part_of_the_key(extend, chat_source):
    for template in ("first", "second"):
        (chat_source / "chat_template.jinja").write_text(template)
        built = extend(chat_source, ["ox\n" * 50], 260)
        for name in ("tokenizer_config.json", "chat_template.jinja"):
            assert built.tokenizer.path.with_name(name).read_bytes() == (chat_source / name).read_bytes()
    assert built.tokenizer.token_bytes[257:] == [b"<|end|>", b"<|extra|>", b"ox"]
    assert built.details["base_vocab_size"] == 259


@pytest.mark.transformers
def test_transformers_keeps_special_tokens_and_decodes_new_types(extend, chat_source):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(extend(chat_source, ["smør\n" * 50], 263).tokenizer.path.parent)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "smør"}], return_dict=False)
    assert (chat, tokenizer.eos_token_id, tokenizer.encode("<|extra|>")) == ([262, 257], 257, [258])
    assert (tokenizer.decode([262]), len(tokenizer)) == ("smør", 263)


def test_an_extension_inherits_the_provenance_of_its_source(extend, tmp_path, store, paragraphs):
    corpus = load_corpus(write_corpus(tmp_path / "old", tok_fit=paragraphs[:5]), store)
    base = build_tokenizer(TokenizerSpec.preset("gpt2", vocab_size=300), corpus, store).tokenizer
    tokenizer = extend(base.path, NEW_TEXT, 310).tokenizer
    assert compute_fitted_fraction(tokenizer, corpus.partition("tok_fit"), store) == 1


def test_the_counts_of_a_shard_are_used(extend, save, description, tmp_path, store, monkeypatch):
    spec = TokenizerSpec(kind="extend", source=save(description), vocab_size=970, fit_bytes="all")
    corpus = load_corpus(write_corpus(tmp_path / "corpus", tok_fit=NEW_TEXT), store)
    count_shard(spec, corpus, store, 0, 1)
    monkeypatch.setattr("lmaudit.tokenization.kinds.extend.count_pipeline_pretokens", None)
    assert build_tokenizer(spec, corpus, store).tokenizer.vocab_size == 970


def test_unsupported_sources_and_sizes_are_rejected(extend, save, description, tmp_path, store, paragraphs):
    with pytest.raises(UserError, match="already has 956 types"):
        extend(save(description), NEW_TEXT, 956)
    with pytest.raises(UserError, match="end_of_word_suffix"):
        extend(save(describe_bpe([], end_of_word_suffix="</w>")), NEW_TEXT, 999)
    corpus = load_corpus(write_corpus(tmp_path / "old", tok_fit=paragraphs[:5]), store)
    unigram = build_tokenizer(TokenizerSpec.preset("unigram", vocab_size=350), corpus, store).tokenizer
    with pytest.raises(UserError, match="is a Unigram model"):
        extend(unigram.path, NEW_TEXT, 999)
    save(b"{", "tokenizer_config.json")
    with pytest.raises(UserError, match=r"tokenizer_config\.json is not valid JSON"):
        extend(save(description), NEW_TEXT, 999)
