"""A mock of the Hub's HTTP API for data sets, on a loopback port."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class MockHub(BaseHTTPRequestHandler):
    """Serves `server.commits`, one directory per commit, oldest first, as the data set `me/set`."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path} {self.headers.get('Range')}")
        if fault := self.server.select_fault(self.server.requests):
            status, headers = fault
            # Status 0 closes the connection without an answer.
            return status and self.send_reply(status, b"", headers)
        parts = urlsplit(self.path).path.removeprefix("/api").replace("%2F", "/").split("/")[4:]
        action, commit, *rest = parts if len(parts) > 1 else ["revision", "main"]
        commit = list(self.server.commits)[-1] if commit == "main" else commit
        root = self.server.commits[commit]
        path = root.joinpath(*rest)
        if not path.exists():
            return self.send_reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if action == "resolve":
            data = path.read_bytes()
            start, _, end = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
            status = 206 if "Range" in self.headers else 200
            return self.send_reply(status, data[int(start) : int(end or len(data)) + 1], headers)
        recursive = action == "paths-info" or "recursive=true" in self.path.lower()
        listing = [
            {"type": "file" if p.is_file() else "directory", "path": str(p.relative_to(root))}
            | {"size": p.stat().st_size, "oid": "0"}
            for p in sorted(path.rglob("*") if recursive else path.iterdir())
        ]
        body = {"id": "me/set", "sha": commit} if action == "revision" else listing
        return self.send_reply(200, json.dumps(body).encode(), {})

    do_HEAD = do_POST = do_GET

    def send_reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub(directory):
    """Yield a server with `directory` as its one commit.

    `server.select_fault` gets all requests so far, and returns the status and headers of an error, or None.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.commits, server.requests, server.select_fault = {"a" * 40: directory}, [], lambda _: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def build_hub_environment(port, home):
    """Return the environment of a process that uses the Hub on `port`. The address is read on import."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("HF_") and "proxy" not in name.lower()
    }
    return inherited | {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(home),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
