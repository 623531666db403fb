import json
import os
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from tests.servers import running_server
from triolet import TrioletError
from triolet._cli import main
from triolet._cli._address import Address
from triolet._cli._bench._workloads import WORKLOADS

TEXT = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)], catch_exceptions=False)


def error_of(*arguments):
    result = bench(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert line.isprintable()
    return line


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with running_server(tiny_checkpoint, api_key="secret") as server:
        yield server


@contextmanager
def other_server(reply, tls=None):
    """Answers each POST with ``reply(body)``, unframed, as an HTTP/1.0 server does."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(b'{"data": [{"id": "other"}]}')

        def do_POST(self):
            self.answer(reply(json.loads(self.rfile.read(int(self.headers["content-length"])))))

        def answer(self, data):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *arguments: None  # Clients leave once one has failed.
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def three_tokens(body):
    return 3 * TEXT + b'data:{"usage": {"completion_tokens": 3}}\r\n\r\ndata: [DONE]\n\n'


def test_every_workload_gives_figures_and_leaves_the_server_idle(server):
    result = bench(server.url, "--api-key", "secret", "--json")
    figures = json.loads(result.stdout)
    assert list(figures) == list(WORKLOADS)
    assert all(value > 0 for each in figures.values() for value in each.values())
    stats = server.wait_until_idle()
    assert stats["requests"]["cancelled"] >= 16  # Those that leave in churn.
    assert stats["tokens"]["cached"] >= 24 * 1024  # The shared prefix.


def test_the_table_has_the_memory_of_the_process_that_is_named(server):
    result = bench(f"{server.url}/v1/", "single", "--api-key=secret", "--pid", server.process.pid)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert [row[-2] for row in rows] == ["figure", "tokens_per_s", "first_token_ms", "rss_mib"]
    rss_mib = server.stats()["memory"]["rss_bytes"] / 2**20
    assert float(rows[-1][-1].replace(",", "")) == pytest.approx(rss_mib, rel=0.2)


def test_it_speaks_tls_checks_the_certificate_and_finds_the_model(tmp_path, monkeypatch):
    pem, bodies = tmp_path / "server.pem", []
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext"
    arguments = ["subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with other_server(lambda body: bodies.append(body) or three_tokens(body), tls) as url:
        assert "certificate verify failed" in error_of(url)
        monkeypatch.setitem(os.environ, "SSL_CERT_FILE", str(pem))
        assert bench(url, "single", "--no-ignore-eos").exit_code == 0
    assert {(body["model"], "ignore_eos" in body) for body in bodies} == {("other", False)}


@pytest.mark.parametrize(
    ("url", "port", "root"),
    [
        (" localhost:8000/ ", 8000, "/v1"),
        ("http://[::1]/v1/", 80, "/v1"),
        ("https://example.com/a b/v1/chat/completions", 443, "/a%20b/v1"),
        ("https://example.com/v1beta/openai", 443, "/v1beta/openai"),
    ],
)
def test_a_url_is_taken_as_people_write_it(url, port, root):
    address = Address.parse(url)
    assert (address.port, address.root) == (port, root)


def test_a_port_alone_is_not_taken_for_a_host():
    with pytest.raises(TrioletError, match="'8000' is not a URL"):
        Address.parse("8000")


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (three_tokens, "asked for 8 tokens and got 3"),
        (lambda body: TEXT, "ends with its usage"),
        (lambda body: TEXT + b'data: {"error": "no\\nroom\\u001b[2J"}\n\n', "reply: no room[2J"),
        (lambda body: b"data: [1]\n\n", "not a chat completion's event"),
    ],
)
def test_a_reply_that_would_bend_the_figures_is_an_error(reply, complaint):
    with other_server(reply) as url:
        assert complaint in error_of(url)


def test_other_mistakes_are_one_line_each(server):
    assert "answered 401" in error_of(server.url)
    assert "choose from single, batch" in error_of(server.url, "fast")
    assert "can't watch --pid" in error_of(server.url, "--pid", 2**30)
    assert "printable ASCII" in error_of(server.url, "--api-key", "a\nb")
    for url in "ftp://127.0.0.1", "http://", "127.0.0.1:port":
        assert "is not a URL" in error_of(url)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Connection refused" in error_of(f"127.0.0.1:{closed.getsockname()[1]}")
