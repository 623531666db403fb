"""``triolet chat``, over a real terminal and over pipes."""

import os
import re
import select
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tests.checkpoints import REAL_MODEL, make_tiny_checkpoint
from tests.servers import START_SECONDS, eventually

CHAT = [sys.executable, "-m", "triolet", "chat"]
CTRL_A, CTRL_C, CTRL_D, UP = "\x01", "\x03", "\x04", "\x1b[A"
PROMPT = ">>> "


class Terminal:
    def __init__(self, descriptor, process):
        self._descriptor, self._unread = descriptor, b""
        self.process = process

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def read_until(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], START_SECONDS)[0], self._unread
            self._unread += os.read(self._descriptor, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def enter(self, keys):
        """Return what is printed after the line and before the next prompt."""
        self.type(keys + "\r")
        self.read_until("\n")
        return self.read_until(PROMPT)

    def interrupt_at_prompt(self):
        """Python's readline sees a signal only while it waits for a key."""
        eventually(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_SLEEPING)
        self.type(CTRL_C)


@contextmanager
def open_terminal(*arguments):
    ours, theirs = os.openpty()
    # Only a controlling terminal turns Ctrl-C into a signal.
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", login, *CHAT, *arguments]
    with subprocess.Popen(command, stdin=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            os.close(ours)


def pipe(text, *arguments):
    return subprocess.run(
        [*CHAT, *arguments], input=text, capture_output=True, text=True, timeout=START_SECONDS
    )


@pytest.fixture(scope="module")
def escaping_model(tmp_path_factory):
    """A model with a context of 128 tokens that says nothing but the escape character."""
    folder = make_tiny_checkpoint(tmp_path_factory.mktemp("escape"), max_position_embeddings=128)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        tensor[:] = "norm" in name or "embed" in name
    [escape] = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("\x1b").ids
    tensors["model.embed_tokens.weight"][escape] = 4
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_session_edits_lines_remembers_turns_and_outlives_ctrl_c():
    with open_terminal(REAL_MODEL, "--temperature", "0") as terminal:
        assert f"Loading {REAL_MODEL}" in terminal.read_until(PROMPT)

        terminal.type("never sent")
        terminal.read_until("never sent")
        terminal.interrupt_at_prompt()
        terminal.read_until(PROMPT)

        terminal.type("Tell a long story about a lighthouse.\r")
        terminal.read_until("\n")
        terminal.read_until(" the ")
        terminal.type(CTRL_C)
        assert "Stopped" in terminal.read_until(PROMPT)

        reply = terminal.enter(f"France?{CTRL_A}What is the capital of ")
        assert "Paris" in reply
        assert "outcome=" not in reply
        assert "Rome" in terminal.enter("And of Italy?")

        assert "Started over" in terminal.enter("/new")
        assert terminal.enter(UP * 3) == reply  # So the stopped turn had left no trace either.

        terminal.type(CTRL_D)
        assert terminal.process.wait(60) == 0


def test_a_message_that_can_never_fit_is_refused_and_the_session_goes_on(escaping_model):
    with open_terminal(escaping_model) as terminal:
        terminal.read_until(PROMPT)
        assert "maximum context length is 128" in terminal.enter("a " * 200)
        assert "Cut off at the end of the context" in terminal.enter("Hi")
        assert "dropped the oldest 2 messages" in terminal.enter("Hi")


def test_piped_lines_get_replies_with_escapes_spelled_out_beyond_a_full_context(escaping_model):
    result = pipe("Hello\n\n" * 12, escaping_model, "--max-tokens", "3", "--system", "Be brief.")
    assert (result.returncode, result.stdout) == (0, "\\x1b\\x1b\\x1b\n" * 12)
    assert re.search(r"dropped the oldest \d+ messages", result.stderr)
    assert "Cut off at --max-tokens" in result.stderr


def test_a_bad_sampling_flag_is_an_error_before_any_message(escaping_model):
    result = pipe("", escaping_model, "--top-p", "2")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Error: top_p must be")
