import base64
import json
import re
from pathlib import Path

import wandb

from lmaudit.report.figures import Chart


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_shared_files_and_wandb_hold_nothing_private(cli, toy_run, paragraphs, tmp_path, monkeypatch):

    wandb.teardown()
    for name in ("DATA", "CACHE", "ARTIFACT"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(cli.store.root / "wandb" / name))
    monkeypatch.setattr(Chart, "save", lambda *_: None)
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    for index in range(2):
        rows = ({"text": f"~canary {text}"} for text in paragraphs[index:300:2])
        (corpus / f"patient{index}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    line = [*toy_run[2:], "corpus=files", f"corpus.path='{corpus}'", "protocol.steps=2"]
    description = json.loads(Path(cli.json("fit", *toy_run[:2], "tokenizer=bytes")["path"]).read_text())
    (tmp_path / "mine.json").write_text(json.dumps(description))
    normalizer = {"type": "Replace", "pattern": {"String": "~"}, "content": "-"}
    (tmp_path / "lossy.json").write_text(json.dumps(description | {"normalizer": normalizer}))
    entries = json.dumps(["gpt2", str(tmp_path / "mine.json"), str(tmp_path / "lossy.json")])

    result = cli.json("compare", *line, f"tokenizers={entries}", "logger=wandb")
    wandb.teardown()
    assert "canary" in result["excluded"][0]["reason"]
    secrets = [b"canary", *(passage["text"][20:50].encode() for passage in result["passages"])]

    shared = read_files(Path(result["report"]).parent)
    images = re.findall(rb"base64,([^\"]+)", shared[Path("report.html")])
    assert len(images) == 5
    for content in [*shared.values(), *map(base64.b64decode, images)]:
        assert str(tmp_path)[:20].encode() not in content
    assert b'class="quoted"' in shared.pop(Path("passages.html"))
    # A vocabulary holds pieces of its fitting text.
    shared = {name: content for name, content in shared.items() if name.parts[0] != "tokenizers"}
    assert not [name for name, content in shared.items() if any(secret in content for secret in secrets)]

    logged = read_files(cli.store.root / "wandb")
    assert any(name.name.startswith("ranking") for name in logged)
    secrets.append(b"patient")
    assert not [name for name, content in logged.items() if any(secret in content for secret in secrets)]
