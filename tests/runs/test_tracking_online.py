"""The real wandb client, logged in to a mock server on loopback."""

import gzip
import json
import os
import re
import subprocess
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

PRELUDE = """
import wandb
from lmaudit.runs.tracking import Tracker, log_tables
from lmaudit.specs import LoggerSpec
from lmaudit.store import Store

store = Store("outputs")
"""


class MockHandler(BaseHTTPRequestHandler):
    """Creates and resumes runs, and stores their history. Paths that end in `failing_suffix` get a 503."""

    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content)
        if self.path.endswith(self.server.failing_suffix):
            return self.send_error(503)
        reply = {}
        if self.path.endswith("/file_stream"):
            rows = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.history[self.path.split("/")[-2]] += rows
        else:
            reply = {"data": self.answer_query(body["query"], body.get("variables") or {})}
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def answer_query(self, query, variables):
        run_id = variables.get("name")
        if "upsertBucket" in query:
            name = self.server.projects.setdefault(run_id or variables["id"], variables.get("project"))
            project = {"id": "1", "name": name, "entity": {"id": "1", "name": "team"}}
            return {"upsertBucket": {"bucket": {"id": run_id, "name": run_id, "project": project}}}
        if "createRunFiles" in query:
            url = f"http://127.0.0.1:{self.server.server_port}/upload"
            files = [{"name": name, "uploadUrl": url} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "historyTail" in query and (rows := self.server.history.get(run_id)):
            bucket = {"id": run_id, "name": run_id, "config": "{}", "summaryMetrics": rows[-1]}
            bucket |= {"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0}
            bucket |= {"historyTail": json.dumps(rows[-1:]), "eventsTail": "[]", "wandbConfig": '{"t": 1}'}
            return {"model": {"bucket": bucket}}
        return {}

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.projects, server.history, server.failing_suffix = {}, defaultdict(list), ()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_script(server, tmp_path):
    """Run Python code with the mock as wandb's server and as the HTTP proxy, and return the process."""
    address = f"http://127.0.0.1:{server.server_port}"
    removed = {"WANDB_MODE", "WANDB_SERVICE", "WANDB_IDENTITY_TOKEN_FILE", "NO_PROXY", "no_proxy"}
    env = {name: value for name, value in os.environ.items() if name not in removed}
    env |= dict.fromkeys(
        ["WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], address
    )
    env |= {"WANDB_API_KEY": "0" * 40, "NETRC": str(tmp_path / "netrc")}
    env |= dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(tmp_path))

    def run_code(code, **variables):
        command = [sys.executable, "-c", PRELUDE + code]
        process = subprocess.run(
            command, env=env | variables, cwd=tmp_path, capture_output=True, text=True, timeout=90
        )
        assert process.returncode == 0, process.stderr
        return process

    return run_code


def test_runs_get_distinct_ids_and_stay_online_beside_a_callers_run(server, run_script, tmp_path):
    code = """
with wandb.init(mode="offline"):
    log_tables("first", {}, LoggerSpec(), store)
    log_tables("second", {}, LoggerSpec(project="explicit"), store)
    log_tables("third", {}, LoggerSpec(mode="offline"), store)
"""
    process = run_script(code, WANDB_RUN_ID="shared", WANDB_PROJECT="variable")
    assert list(server.projects.values()) == ["variable", "explicit"], process.stderr
    assert "shared" not in server.projects
    assert len(list(tmp_path.glob("outputs/wandb/offline-run-*"))) == 1


def test_resumed_run_sends_only_the_steps_that_the_server_lacks(server, run_script):
    code = """
for last_step in (2, 4):
    tracker = Tracker(LoggerSpec(), store)
    tracker.start("resumed", "name", "train", "group", {}, next_step=4)
    for step in range(1, last_step + 1):
        tracker.log_row(step, {"updates": step}, commit=True)
    assert tracker.finish({})
"""
    run_script(code)
    assert [json.loads(row)["updates"] for row in server.history["resumed"]] == [1, 2, 3, 4]


def test_unreachable_server_is_tried_once_and_runs_go_offline(server, run_script, tmp_path):
    server.failing_suffix = ""
    code = "for name in 'ab': log_tables(name, {}, LoggerSpec(), store)"
    errors = run_script(code, WANDB_INIT_TIMEOUT="1").stderr
    assert (errors.count("Logging offline"), errors.count("wandb failed")) == (1, 0), errors
    assert len(list(tmp_path.glob("outputs/wandb/offline-run-*/*.wandb"))) == 2


def test_stalled_upload_times_out_and_is_not_counted_as_logged(server, run_script):
    server.failing_suffix = "/file_stream"
    code = """
tracker = Tracker(LoggerSpec(), store)
tracker.start("stalled", "name", "train", "group", {})
tracker.log_row(1, {"updates": 1}, commit=True)
assert not tracker.run.offline
assert not tracker.finish({})
"""
    assert re.search(r"wandb failed \(.*[Tt]imed? ?out", run_script(code, WANDB_FINISH_TIMEOUT="1").stderr)
