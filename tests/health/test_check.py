import csv
import json
from pathlib import Path

import pytest
from browser import open_page, verify_copied_report
from latex import typeset_files
from small_tokenizers import write_bpe, write_corpus, write_json, write_sentencepiece

import lmaudit
from lmaudit.health.suspects import classify_private_data
from lmaudit.tokenization.formats.bpe import build_added_token

PAN = [(b"a", b"n"), (b"p", b"a"), (b"pa", b"n")]


@pytest.fixture
def check(cli, tmp_path):
    def run_check(source, *overrides, **roles):
        return cli.json(
            "check", f"source='{source}'", *write_corpus(tmp_path / "corpus", **roles), *overrides
        )

    return run_check


def build_merges(token):
    """Return the merges that build `token` from the left."""
    return [(token[:index], token[index : index + 1]) for index in range(1, len(token))]


def test_type_that_the_merges_never_build_is_unreachable(check, tmp_path):
    findings = check(write_bpe(tmp_path, PAN))["findings"]
    assert (findings["unreachable"]["count"], findings["unreachable"]["ids"]) == (1, [258])
    assert {256, 257} <= set(findings["unseen"]["ids"])
    assert 258 not in findings["unseen"]["ids"]


def test_type_that_the_pattern_always_splits_is_unreachable(check, tmp_path):
    merges = [(b"a", b" "), (b"\n", b"\n"), (b"\x82", b"\xac"), (b"\xac", b"\xe2"), (b"\xe2", b"x")]
    assert check(write_bpe(tmp_path, merges, "gpt2"))["findings"]["unreachable"]["ids"] == [256, 260]


def test_piece_that_occurs_only_inside_words_is_reachable(check, paragraphs, tmp_path):
    source = write_sentencepiece(tmp_path / "source.model", paragraphs[:40], "bpe")
    tokenizer = lmaudit.load_tokenizer(source)
    produced = {index for ids in tokenizer.encode(paragraphs) for index in ids.tolist()}
    assert any(index not in tokenizer.encode([tokenizer.decode([index]).decode()])[0] for index in produced)
    for path in (source, write_json(tmp_path, json.loads(tokenizer.as_tokenizer_json()))):
        unreachable = check(path)["findings"]["unreachable"]["ids"]
        assert not produced.intersection(unreachable)
        assert tokenizer.processor.piece_to_id("<0x61>") in unreachable
        assert tokenizer.processor.piece_to_id("<0xE2>") not in unreachable


def test_part_of_a_character_is_sound_and_shown_as_bytes(check, tmp_path):
    findings = check(write_bpe(tmp_path, [(b"\xe2", b"\x82")]), lm_train=["€" * 50])["findings"]
    assert [name for name in findings if 256 in findings[name]["ids"]] == ["partial_characters"]
    assert (
        findings["partial_characters"]["examples"][0].items() >= {"text": r"'\xE2\x82'", "count": 50}.items()
    )
    assert findings["invalid_utf8_bytes"]["ids"] == [0xC0, 0xC1, *range(0xF5, 0x100)]
    assert findings["unreachable"]["count"] == 0
    assert 0xFF not in findings["unseen"]["ids"]


def test_unseen_types_are_projected_to_the_target_and_ignore_the_fitting_text(check, tmp_path):
    source = write_bpe(tmp_path, [(b"a", b"n"), (b"o", b"x"), (b"u", b"p")])
    result = check(source, "target.tokens=1e6", lm_train=["an" * 93 + "ox" * 3], tok_fit=["up" * 50])
    assert result["tokens"] == 100
    assert {256, 257, 258}.intersection(result["findings"]["unseen"]["ids"]) == {257, 258}
    with Path(result["csv"]).open(encoding="utf-8-sig") as file:
        expected = {
            row["id"]: row["expected_in_target"] for row in csv.DictReader(file) if row["finding"] == "unseen"
        }
    assert (float(expected["257"]), float(expected["258"]), result["zero_count_bound"]) == (30_000, 0, 30_000)


def test_lost_bytes_and_triggered_special_tokens_are_found(check, tmp_path):
    added = [build_added_token("<|end|>", 256, special=True), build_added_token("<think>", 257)]
    description = json.loads(write_bpe(tmp_path, added_tokens=added).read_bytes())
    description["model"]["vocab"] |= {"<|end|>": 256, "<think>": 257}
    del description["model"]["vocab"]["Ą"]
    findings = check(write_json(tmp_path, description), lm_train=["fine", "ab\x04"])["findings"]
    assert findings["missing_bytes"]["examples"] == [{"text": "0x04"}]
    assert findings["round_trip"]["examples"][0]["text"].endswith("lm_train.jsonl line 2: at byte 2, U+0004")
    assert findings["special_in_text"]["ids"] == [256, 257]


def test_memorized_types_are_found_and_the_page_masks_private_ones(check, tmp_path):
    address, markup = b"jo@mail.example.org", b"<script>ALERT(1)</SCRIPT!"
    source = write_bpe(tmp_path, [*build_merges(address), *build_merges(markup), *build_merges(b"WXYZ")])
    address_id, markup_id = map(lmaudit.load_tokenizer(source).token_bytes.index, (address, markup))
    result = check(source, tok_fit=[f"{address.decode()} WXYZ " * 5], lm_train=["WXYZ"])
    assert address_id in result["findings"]["private_data"]["ids"]
    assert result["findings"]["single_document"]["ids"] == [address_id]
    assert result["findings"]["long"]["ids"] == [markup_id]
    page = Path(result["report"]).read_text("utf-8")
    assert "&lt;script&gt;ALERT" in page
    assert "mail.ex" not in page + Path(result["csv"]).read_text("utf-8")
    with open_page(Path(result["report"])) as browser_page:
        linked = verify_copied_report(
            browser_page, Path(result["report"]), tmp_path / "copy", "Corpus: presplit"
        )
    assert not [path for path in linked if "mail.ex" in path.read_text("utf-8")]
    typeset_files(linked, tmp_path)


@pytest.mark.parametrize(
    ("token", "kind"),
    [
        (b" 192.168.0.12", "IP address"),
        (b"555-867-5309", "phone or account number"),
        (b"4916273845", "phone or account number"),
        (b"12 Mill Road", "street address"),
        (b"https://example.org/a", "web address"),
        (b"/home/someone", "home directory"),
        (b"AKIAEXAMPLEKEY", "key"),
        (b"9f86d081884c7d65", "key"),
        *(
            (token, None)
            for token in (b"0000000000", b"0123456789", b"utf8mb4", b"sk_buffer_size", b" Interstate")
        ),
    ],
)
def test_private_data_is_classified(token, kind):
    assert classify_private_data(token) == kind


def test_type_that_looks_like_a_path_is_shown_unchanged(check, tmp_path):
    result = check(write_bpe(tmp_path, build_merges(b"/usr/x")))
    assert "&#39;/usr/x&#39;" in Path(result["report"]).read_text("utf-8")
    assert "'/usr/x'" in Path(result["csv"]).read_text("utf-8")


def test_digits_and_indentation_are_described(check, tmp_path):
    plain = check(write_bpe(tmp_path))
    assert (plain["digits"], plain["indentation_tokens"]["8 spaces"]) == ("single digits", 8)
    merged = check(write_bpe(tmp_path, [(b"1", b"2"), (b" ", b" "), (b"  ", b"  ")]))
    assert (merged["digits"], merged["indentation_tokens"]["8 spaces"]) == ("irregular", 2)
    assert (plain["findings"]["irregular_digits"]["ids"], merged["findings"]["irregular_digits"]["ids"]) == (
        [],
        [256],
    )


def test_domains_are_compared_per_byte_and_translations_per_content(cli, check, tmp_path):
    source = write_bpe(tmp_path, [(b"a", b"a"), (b"aa", b"aa")])
    (tmp_path / "suite").mkdir()
    for name, character in (("eng", "aaaa"), ("rus", "ж")):
        rows = (json.dumps({"text": character * length}) + "\n" for length in range(1, 150))
        (tmp_path / "suite" / f"{name}.jsonl").write_text("".join(rows))
    parallel = check(source, f"suite={tmp_path / 'suite'}")
    assert (parallel["parallel"], parallel["domains"]["rus"]["ratio"]) == (True, 2)
    corpus = ["corpus=files", f"corpus.path={tmp_path / 'suite'}", "corpus.domain_by=file"]
    per_byte = cli.json("check", f"source='{source}'", *corpus)
    assert (per_byte["parallel"], per_byte["domains"]["rus"]["ratio"]) == (False, 4)
    assert [result["findings"]["expensive_domains"]["count"] for result in (parallel, per_byte)] == [0, 1]


def test_fail_on_sets_the_exit_status_and_keeps_the_result(cli, tmp_path):
    source = f"tokenizer.source='{write_bpe(tmp_path, PAN)}'"
    command = ["check", "tokenizer=pretrained", source, *write_corpus(tmp_path / "corpus")]
    assert cli.json(*command, "fail_on=[round_trip,long]")["failed"] == []
    outcome = cli(*command, "fail_on=[round_trip,unreachable]", "json=true")
    assert (outcome.status, json.loads(outcome.out)["failed"]) == (1, ["unreachable"])
    assert "unreachable (1)" in outcome.err
    assert "invalid_utf8_bytes" not in cli.error(*command, "fail_on=all")
    assert "'unreachable'" in cli.error(*command, "fail_on=unreachble")


def test_python_finds_what_the_command_does(cli, toy_text, toy_corpus, store, tmp_path):
    printed = cli.json("check", *toy_text, "tokenizer=raw", "tokenizer.vocab_size=400", "rare_below=50")
    spec, corpus = (
        lmaudit.TokenizerSpec.preset("raw", vocab_size=400),
        lmaudit.CorpusSpec.preset("presplit", path=toy_corpus),
    )
    result = lmaudit.check_tokenizer(spec, corpus, rare_below=50, output_dir=store.root)
    assert result.summary().items() <= printed.items()
    assert (
        lmaudit.write_report(result, tmp_path / "page").read_bytes() == Path(printed["report"]).read_bytes()
    )


def test_documents_that_the_fit_read_are_not_counted_in_any_role(cli, check, tmp_path):
    fit_corpus = write_corpus(tmp_path / "fit", tok_fit=["up" * 50])
    source = cli.json("fit", *fit_corpus, "tokenizer=raw", "tokenizer.vocab_size=257")["path"]
    result = check(source, lm_train=["up" * 50, "abc"])
    assert (result["tokens"], result["excluded_bytes"], result["unseen_conclusive"]) == (7, 100, False)
    assert 256 in result["findings"]["unseen"]["ids"]
    assert "too little text" in Path(result["report"]).read_text("utf-8")
    assert check(source, "rare_below=1", lm_train=["a" * 2570])["unseen_conclusive"]


def test_round_trip_applies_the_nfc_normalizer_of_the_file(check, tmp_path):
    result = check(write_bpe(tmp_path, normalizer={"type": "NFC"}), lm_train=["caf\u00e9", "cafe\u0301"])
    document, built_in = (row["text"] for row in result["findings"]["round_trip"]["examples"])
    assert document.endswith("lm_train.jsonl line 2: at byte 3, U+0065")
    assert "combining marks" in built_in
