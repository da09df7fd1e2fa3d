"""The table of tokenizer kinds, and the keys under which fits are stored."""

import subprocess
import sys

import pytest
from tokenization.texts import build_overrides, fit_preset, write_corpus

from lmaudit.specs import TokenizerSpec
from lmaudit.specs.tokenizer import load_kind
from lmaudit.tokenization import kinds

# The store key and the start of the SHA-256 that release 0.2.0 gave each preset.
RELEASED = {
    "attach": ("414336fe736a61b7e809", "5554a6bbc21c"),
    "bytes": ("de341fac80235bd2f0d9", "24440f130dbb"),
    "gpt2": ("f877211cfd9d056c75e8", "fa5893baadbe"),
    "gpt2_pretrained": ("9452b582e6ea98257cc9", "746487a437e0"),
    "gpt4": ("237275fa9d58fdd3218c", "f21bf0afeda1"),
    "pretrained": ("9452b582e6ea98257cc9", "746487a437e0"),
    "raw": ("32fb862fb27537a830b2", "9b6e4fbef83d"),
    "shrinkage": ("148fd0e3f7ab04e06f75", "ebb72a0dd88b"),
    "superbpe": ("cdaf2017eb381fdabda9", "9b6e4fbef83d"),
    "unigram": ("13d7706712a9a4cf9a75", "b40757399bb3"),
}
TRUNCATED_KIND = """
from lmaudit.specs.tokenizer import KindSettings
from lmaudit.tokenization import fit_merges
from lmaudit.tokenization.kinds import Kind

class Settings(KindSettings):
    merge_count: int = 3

def fit(inputs):
    merges = fit_merges(inputs.sample, None, None, inputs.store)
    return merges.take_prefix(inputs.spec.parse_kind_settings().merge_count).to_tokenizer(), {}

KIND = Kind(fit=fit, settings=Settings, shared_settings={"source"})
"""


@pytest.fixture
def corpus_spec(tmp_path):
    return write_corpus(tmp_path / "corpus", tok_fit=["the cat sat on the mat", "a dog ate the hat"])


@pytest.fixture
def source(tmp_path):
    (tmp_path / "merges.json").write_text("[[97, 98]]")
    return tmp_path / "merges.json"


@pytest.fixture
def add_kind(tmp_path, monkeypatch):
    """Add one module to the package of kinds, and one preset to `tmp_path/conf`."""

    def write_kind(code):
        (tmp_path / "conf" / "tokenizer").mkdir(parents=True)
        (tmp_path / "conf" / "tokenizer" / "added.yaml").write_text(
            "name: added\nkind: added\nmerge_count: 3"
        )
        (tmp_path / "kinds").mkdir()
        (tmp_path / "kinds" / "added.py").write_text(code)
        monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(tmp_path / "kinds")])
        return ["--config-dir", tmp_path / "conf", "tokenizer=added"]

    yield write_kind
    sys.modules.pop(f"{kinds.__name__}.added", None)
    load_kind.cache_clear()


@pytest.mark.parametrize("preset", RELEASED)
def test_released_presets_keep_their_keys(preset, corpus_spec, source, store):
    settings = {"source": source, "pattern": "gpt2"} if "pretrained" in preset else {}
    tokenizer = fit_preset(corpus_spec, store, preset, vocab_size=280, **settings).tokenizer
    assert (tokenizer.path.parent.name, tokenizer.sha256[:12]) == RELEASED[preset]


def test_a_new_kind_is_one_module_and_one_preset(cli, add_kind, corpus_spec, source):
    released_fields = TokenizerSpec.preset("gpt2").model_dump()
    arguments = [
        "fit",
        *add_kind(TRUNCATED_KIND),
        *build_overrides(corpus_spec),
        f"tokenizer.source='{source}'",
    ]
    default = cli.json(*arguments)
    assert default["vocab_size"] == 259
    assert cli.json(*arguments, "tokenizer.merge_count=5")["vocab_size"] == 261
    assert "tokenizer.merge_count=many is not valid" in cli.error(*arguments, "tokenizer.merge_count=many")
    assert cli.json(*arguments)["path"] == default["path"]
    source.write_text("[[98, 99]]")
    assert cli.json(*arguments)["path"] != default["path"]

    assert TokenizerSpec.preset("gpt2").model_dump() == released_fields
    assert (
        fit_preset(corpus_spec, cli.store, "gpt2", vocab_size=280).tokenizer.path.parent.name
        == RELEASED["gpt2"][0]
    )
    assert "tokenizer.merge_count is not a setting" in cli.error("fit", "+tokenizer.merge_count=5")


def test_a_kind_with_no_fit_is_an_error(cli, add_kind, corpus_spec):
    assert "must define KIND = Kind(fit=...)" in cli.error(
        "fit", *add_kind(""), *build_overrides(corpus_spec)
    )


def test_an_unknown_kind_lists_the_known_ones(cli):
    assert "one of boundary_markers, bpe, bytes" in cli.error("fit", "tokenizer.kind=wordpiece")


def test_validating_settings_imports_no_fitting_library():
    script = (
        "import sys; from lmaudit.specs.tokenizer import list_kinds, load_kind; "
        "assert 'numpy' not in sys.modules; list(map(load_kind, list_kinds())); "
        "assert not {'numba', 'sentencepiece', 'tokenizers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
