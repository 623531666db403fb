"""``triolet chat --url``, against a server on the fake model, which shows what it was sent."""

import codecs
import socket
import subprocess
from contextlib import contextmanager
from functools import partial

import pytest
import trio
from PIL import Image

from tests.cli.terminal import ALT_ENTER, CHAT, CTRL_C, UP, open_terminal, pasted, pipe
from tests.fake_vision import open_seeing_runtime
from tests.http.clients import open_fake_site
from tests.servers import eventually
from triolet._bridge._stays import RuntimeStay
from triolet.sync import _enter, _leave

KEY = {"TRIOLET_API_KEY": "sesame"}


class Server:
    """Answers "Yes." unless a test changes the model's script, and keeps the chats it was sent."""

    def __init__(self, site, portal):
        self.model, self.url, self.chats = site.worker.model, f"127.0.0.1:{site.port}", []
        self.statistics = partial(portal.call, site.runtime.statistics)
        self.drain = partial(trio.from_thread.run, site.runtime.drain, 0, trio_token=portal._token)
        self.model.script, stream = "Yes.", site.runtime.stream

        def record(messages, **options):
            self.chats.append([message["content"] for message in messages])
            return stream(messages, **options)

        site.runtime.stream = record


@contextmanager
def running_fake_server(**settings):
    stay = RuntimeStay(open_fake_site(access={"api_key": "sesame"}, **settings))
    try:
        yield Server(_enter(stay), stay.portal)
    finally:
        _leave(stay, None)
        stay.close_portal()


@pytest.fixture
def server():
    with running_fake_server(max_context=4096) as server:
        yield server


def test_a_paste_is_one_message_and_history_outlives_the_session(server, tmp_path):
    variables = KEY | {"XDG_STATE_HOME": str(tmp_path)}
    with open_terminal("--url", server.url, **variables) as terminal:
        assert f"Talking to fake at {server.url}" in terminal.read_to_prompt()
        for keys, message in [
            (pasted("/bye\r\n\r\n\tdef é():\r"), "/bye\n\n\tdef é():"),
            ("not marked\r\n\r\n\tas a paste", "not marked\n\n\tas a paste"),
            ("// not marked\r\tint x;", "// not marked\n\tint x;"),
            (f"one{ALT_ENTER}two", "one\ntwo"),
        ]:
            assert terminal.enter(keys) == "Yes."
            assert server.chats[-1][-1] == message
        assert len(server.chats[-1]) == 7
        terminal.send("/bye")
        assert terminal.process.wait(60) == 0

    history = tmp_path / "triolet/history"
    assert history.stat().st_mode & 0o777 == 0o600
    with open_terminal("--url", server.url, **variables) as terminal:
        terminal.read_to_prompt()
        terminal.type(UP)
        terminal.read_until("/bye")
        terminal.enter(UP)
        assert server.chats[-1] == ["one\ntwo"]


def test_commands_and_what_only_looks_like_one(server, tmp_path):
    flags = "--url", f"http://{server.url}/v1/", "--api-key=sesame", "--system=Be.", "--no-history"
    with open_terminal(*flags, XDG_STATE_HOME=str(tmp_path)) as terminal:
        terminal.read_to_prompt()
        assert "/image PATH" in terminal.enter("/help")
        assert "There is no /claer" in terminal.enter("/claer")
        assert "There is no /imgae" in terminal.enter("/imgae a.png")
        assert "fake can't see images" in terminal.enter("/image a.png")
        assert (terminal.enter(" "), server.chats) == ("", [])
        for message in "/etc/hosts is what?", "/clear the table", " /claer":
            assert terminal.enter(message) == "Yes."
            assert server.chats[-1][-1] == message
        assert terminal.enter("/clear") == "Started over."
        terminal.enter("Hi")
        assert server.chats[-1] == [["Be."], "Hi"]
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c_frees_the_request_and_no_failure_ends_the_session(server):
    with open_terminal("--url", server.url, **KEY) as terminal:
        terminal.read_to_prompt()
        terminal.enter("a" * 3000)
        assert "dropped the oldest 2 messages" in terminal.enter("b" * 3000)
        terminal.enter("/clear")

        server.model.script = "more " * 800
        terminal.send("Stopped")
        terminal.read_until("more more")
        terminal.type(CTRL_C)
        assert "Stopped" in terminal.read_to_prompt()
        eventually(lambda: server.statistics().requests.cancelled == 1)
        assert server.statistics().blocks.leased == 0

        terminal.send("Interrupted")
        terminal.read_until("more more")
        server.drain()
        assert "broke off its reply: the server shut down" in terminal.read_to_prompt()
        assert "answered 503: the runtime is shutting down" in terminal.enter("Refused")
        assert server.chats[-1] == ["Refused"]


def test_an_image_goes_with_the_next_message_unless_it_is_refused(tmp_path):
    Image.new("RGB", (4, 4)).save(path := tmp_path / "my cat.png")
    (tmp_path / "damaged.png").write_bytes(path.read_bytes() + b"cut")
    with (
        running_fake_server(open_runtime=partial(open_seeing_runtime, None)) as server,
        open_terminal("--url", server.url, HOME=str(tmp_path), **KEY) as terminal,
    ):
        terminal.read_to_prompt()
        terminal.enter("/image ~/my\\ cat.png ~/damaged.png")
        refusal = f"Error: {tmp_path}/damaged.png is damaged. The images are no longer attached."
        assert terminal.enter("Look") == refusal
        assert "No such file" in terminal.enter("/image ~/my\\ cat.png ~/dog.png")
        terminal.type("/image ~/my\t")
        terminal.read_until("cat.png")
        assert terminal.enter("") == "Attached my cat.png to the next message."
        assert [terminal.enter("Look"), terminal.enter("Again")] == ["Yes.", "Yes."]
        (image, text), _, again = server.chats[-1]
        assert ("image" in image["type"], text, again) == (True, "Look", "Again")
        assert pipe("", "--url", server.url, "--image", path, "-p", "Look", **KEY)[0] == 0
        assert server.chats[-1] == [[image, text]]


def test_a_prompt_takes_all_that_is_piped_however_it_was_saved(server):
    ask = partial(pipe, **KEY)
    saved = codecs.BOM_UTF8 + "één\r\n\r\ntwee\r\n".encode()
    assert ask(saved, "--url", server.url, "-p", "Translate:")[:2] == (0, "Yes.\n")
    assert ask(saved, "--url", server.url, "-p", "-")[:2] == (0, "Yes.\n")
    assert ask(saved, "--url", server.url)[:2] == (0, "Yes.\nYes.\n")
    assert server.chats == [
        ["Translate:\n\néén\n\ntwee"],
        ["één\n\ntwee"],
        ["één"],
        ["één", "Yes.", "twee"],
    ]
    for data, cause in [("Hi".encode("utf-16"), "UTF-16"), ("x" * 5000, "context length is 4096")]:
        status, output, notes = ask(data, "--url", server.url, "-p", "-")
        assert (status, output, cause in notes) == (1, "", True)


def test_a_prompt_needs_no_standard_input(server):
    chat = [*CHAT, "--url", server.url, "--api-key=sesame", "-p", "Hi"]
    assert subprocess.check_output(["sh", "-c", '"$@" <&-', "sh", *chat]) == b"Yes.\n"


def test_a_reader_that_leaves_ends_the_chat_quietly_and_frees_the_request(server):
    server.model.script = "more " * 800
    command = [*CHAT, "--url", server.url, "--api-key=sesame", "-p", "Hi"]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **pipes) as process:
        assert process.stdout.read(4) == b"more"
        process.stdout.close()
        assert (process.stderr.read().count(b"\n"), process.wait()) == (1, 1)
    eventually(lambda: server.statistics().requests.cancelled == 1)


def test_a_server_that_is_down_or_refuses_is_one_line(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"127.0.0.1:{closed.getsockname()[1]}"
        for arguments, variables, cause in [
            ([down], {}, f"can't reach {down} ("),
            ([server.url], {}, "needs a key; set TRIOLET_API_KEY or --api-key"),
            ([server.url], {"TRIOLET_API_KEY": "x"}, "refused the key; check TRIOLET_API_KEY"),
            ([f"{server.url}/v9"], KEY, "answered 404: Not Found: GET /v9/models; check --url"),
            ([server.url, "other"], KEY, "has fake, and not other"),
        ]:
            status, output, notes = pipe("Hi", "--url", *arguments, **variables)
            assert (status, output, notes.count("\n")) == (1, "", 1)
            assert cause in notes
    status, _, notes = pipe("Hi", "--url", server.url, "--threads=1")
    assert (status, "--threads is for loading a model" in notes) == (2, True)
