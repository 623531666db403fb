"""Starting and stopping, as an operator sees them."""

import signal
import socket
import subprocess
import sys
from contextlib import nullcontext

import trio

from tests.checkpoints import REAL_MODEL, make_tiny_checkpoint
from tests.http.clients import Site, encode, eventually
from tests.servers import running_process, running_server

LONG = {"prompt": [97], "max_tokens": 8000, "ignore_eos": True, "stream": True}

# The engine's third step hits a bug.
DOOMED = """
import itertools
from triolet.runtime._engine._scheduler import Scheduler
steps, commit = itertools.count(), Scheduler.commit
Scheduler.commit = lambda *args: commit(*args) if next(steps) < 2 else 1 / 0
from triolet.asgi import app
"""


def hypercorn(app):
    return [sys.executable, "-m", "hypercorn", "-k", "trio", "-b", "127.0.0.1:0", app]


def fails_to_start(*arguments):
    command = [sys.executable, "-m", "triolet", "serve", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line


async def exit_status(server):
    await eventually(lambda: server.process.poll() is not None)
    return server.process.returncode


def test_a_port_in_use_is_found_before_the_model_is():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in fails_to_start("no/such-model", "--port", taken.getsockname()[1])


def test_what_cannot_start_says_why_in_one_line(tmp_path):
    assert "use --memory-budget" in fails_to_start(REAL_MODEL, "--port=0", "--memory-budget=300M")
    assert "not a size" in fails_to_start("--memory-budget", "lots")
    (make_tiny_checkpoint(tmp_path) / "tokenizer.json").unlink()
    assert "tokenizer.json" in fails_to_start(tmp_path, "--port=0")


def test_listening_beyond_loopback_without_a_key_warns(monkeypatch, caplog):
    from triolet._cli import _serve

    class Unbound(socket.socket):
        def getsockname(self):
            return "0.0.0.0", 8000

    monkeypatch.setattr(_serve, "listen", lambda host, port: Unbound())
    monkeypatch.setattr(_serve, "running_command", nullcontext)
    monkeypatch.setattr(trio, "run", lambda *args: None)
    for key in ("sesame", None):
        _serve.serve.callback(model="unused", api_key=key)
        assert ("without --api-key" in caplog.text) == (key is None)


async def test_sigterm_drains(tiny_checkpoint):
    """Both streams are held back by their clients. One then reads on, and the other doesn't."""
    with running_server(tiny_checkpoint, "--drain-timeout=5") as server:
        assert "KV pool" in server.log
        site = Site(server.port)
        short, long = (
            encode("POST", "/v1/completions", LONG | {"max_tokens": n}) for n in (900, 8000)
        )
        async with (
            site.connect(short, receive_buffer=4096) as finishing,
            site.connect(long, receive_buffer=4096) as overdue,
            site.connect(long, receive_buffer=4096),  # This one never reads at all.
            site.connect(),
        ):
            await eventually(lambda: server.stats()["requests"]["paused"] == 3)
            server.process.terminate()
            await eventually(lambda: "draining" in server.log)
            assert (await site.ask("GET", "/health")).status == 503
            assert (await site.ask("POST", "/v1/completions", LONG)).status == 503
            assert (await finishing.read()).data[-1] == "[DONE]"
            await eventually(lambda: "outcome=cancelled reason=shutdown" in server.log)
            assert (await overdue.read()).data[-1]["error"]["code"] == "shutdown"
            assert await exit_status(server) == 0
        assert "Traceback" not in server.log


async def test_ctrl_c_stops_at_once_and_quietly(tiny_checkpoint):
    with running_server(tiny_checkpoint, "--drain-timeout=1h") as server:
        async with Site(server.port).connect(encode("POST", "/v1/completions", LONG)) as client:
            await client.head()
            server.process.send_signal(signal.SIGINT)
            assert (await client.rest()).data[-1]["error"]["code"] == "shutdown"
        assert await exit_status(server) == 0
        assert "Traceback" not in server.log


async def test_a_dead_engine_ends_the_server_with_an_error(tiny_checkpoint):
    program = DOOMED + "from triolet._cli import main; main()"
    with running_process(
        [sys.executable, "-c", program, "serve", tiny_checkpoint, "--port=0"]
    ) as server:
        response = await Site(server.port).ask("POST", "/v1/completions", LONG)
        assert "the engine died" in response.data[-1]["error"]["message"]
        assert await exit_status(server) == 1
        assert "ZeroDivisionError" in server.log


async def test_under_plain_hypercorn_it_serves_and_a_dead_engine_fails_health(
    tiny_checkpoint, tmp_path
):
    (tmp_path / "doomed.py").write_text(DOOMED)
    env = {"TRIOLET_MODEL": str(tiny_checkpoint), "TRIOLET_MEMORY_BUDGET": "1GiB"}
    with running_process(hypercorn(f"{tmp_path}/doomed:app"), env=env) as server:
        site = Site(server.port)
        while (await site.ask("GET", "/health")).status != 200:  # noqa: ASYNC110
            await trio.sleep(0.1)
        assert server.stats()["memory"]["budget_bytes"] == 2**30
        one_step = LONG | {"max_tokens": 1}
        assert (await site.ask("POST", "/v1/completions", one_step)).data[-1] == "[DONE]"
        assert "error" in (await site.ask("POST", "/v1/completions", LONG)).data[-1]
        assert (await site.ask("GET", "/health")).status == 503


def test_under_plain_hypercorn_a_bad_setting_stops_the_start(monkeypatch):
    monkeypatch.setenv("TRIOLET_CACHE_TTL", "soon")
    result = subprocess.run(hypercorn("triolet.asgi:app"), capture_output=True, timeout=120)
    assert b"TRIOLET_CACHE_TTL is wrong: 'soon' is not a time" in result.stderr
