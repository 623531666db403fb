"""Real servers in processes of their own, for tests and benchmarks."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import attrs

START_SECONDS = 300  # A first start downloads and compiles.


def eventually(condition, seconds=30):
    """Return the first true value of *condition*."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.02)
    return value


@attrs.define
class Server:
    process: subprocess.Popen
    log_file: Path
    port: int = 0
    api_key: str | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_file.read_text()

    def stats(self):
        request = urllib.request.Request(f"{self.url}/stats")
        if self.api_key:
            request.add_header("x-api-key", self.api_key)
        with urllib.request.urlopen(request, timeout=30) as response:
            return json.load(response)

    def wait_until_idle(self):
        """Return the statistics once no request is open and no block is leased."""

        def idle():
            stats = self.stats()
            num_open = sum(stats["requests"][state] for state in ("running", "waiting", "paused"))
            return not num_open and not stats["blocks"]["leased"] and stats

        return eventually(idle)


@contextmanager
def running_process(command, *, env=None, ready=r"(?:serving|Running) on http://[^ ]+:(\d+)"):
    """Run *command* until its log has matched *ready*, whose group is the port."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=os.environ | (env or {})
        )
        server = Server(process, Path(log.name))

        def has_started():
            assert process.poll() is None, server.log
            return re.search(ready, server.log)

        try:
            server.port = int(eventually(has_started, START_SECONDS)[1])
            yield server
        finally:
            process.terminate()
            try:
                process.wait(40)
            finally:
                process.kill()


@contextmanager
def running_server(model, *flags, env=None, api_key=None):
    """``triolet serve`` on a free port."""
    key = ["--api-key", api_key] if api_key else []
    command = [sys.executable, "-m", "triolet", "serve", model, "--port", "0", *flags, *key]
    with running_process(command, env=env) as server:
        server.api_key = api_key
        yield server
