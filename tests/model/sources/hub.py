"""A stand-in for the hub, on loopback."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from huggingface_hub import constants
from huggingface_hub.utils import _http

MAIN, OLDER = "a" * 40, "b" * 40
LISTING = "the list of files"  # It stands for a file's name in `requests` and `failures`.


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server.hub
        path = self.path.partition("?")[0]
        if path.startswith("/api/models/"):
            path = f"{path.removeprefix('/api/models')}/{LISTING}"
        _, _, model, _, revision, name = path.split("/", 5)
        hub.requests.append((self.command, name))
        commit = hub.branches.get(revision, revision)
        status, error, body = hub.failures.get(name) or hub.failures.get("*") or 200, "", b""
        if status == "silence":
            hub.closing.wait()
        if status in ("silence", "hang up"):
            return
        if model in ("gated", "unknown") or status == 401:
            status, error = 401, "RepoNotFound" if model == "unknown" else "GatedRepo"
        elif commit not in hub.commits:
            status, error = 404, "RevisionNotFound"
        elif status == 200 and name == LISTING:
            folder = hub.commits[commit]
            names = [str(it.relative_to(folder)) for it in folder.rglob("*") if it.is_file()]
            files = [{"rfilename": each} for each in names]
            body = json.dumps({"id": f"test/{model}", "sha": commit, "siblings": files}).encode()
        elif status == 200 and (hub.commits[commit] / name).exists():
            body = (hub.commits[commit] / name).read_bytes()
        elif status == 200:
            status, error = 404, "EntryNotFound"
        self.send_response(status)
        if status == 200 or not hub.is_mirror:
            self.send_header("X-Error-Code", error)
            self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


@contextmanager
def running_hub(folder, tmp_path, monkeypatch):
    """It serves *folder* as test/model. `failures` has a status for a file's name, or for "*"."""
    hub = SimpleNamespace(
        commits={MAIN: folder},
        branches={"main": MAIN},
        failures={},
        is_mirror=False,  # A mirror sends errors without the hub's own headers.
        requests=[],
        retry_waits=[],
        closing=threading.Event(),
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub, url = hub, f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        clock = SimpleNamespace(**vars(time) | {"sleep": hub.retry_waits.append})
        monkeypatch.setattr(_http, "time", clock)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield hub
        hub.closing.set()
        server.shutdown()
