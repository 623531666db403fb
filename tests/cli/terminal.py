"""Runs ``triolet chat`` on a real terminal, or on pipes."""

import os
import re
import select
import subprocess
import sys
import tempfile
from contextlib import contextmanager

from tests.servers import START_SECONDS

CHAT = [sys.executable, "-m", "triolet", "chat"]
CTRL_A, CTRL_C, CTRL_D, UP, ALT_ENTER = "\x01", "\x03", "\x04", "\x1b[A", "\x1b\r"
# The editor asks the terminal to mark pastes for as long as it is reading.
EDITING, NOT_EDITING = "\x1b[?2004h", "\x1b[?2004l"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Terminal:
    def __init__(self, descriptor, process):
        self._descriptor, self._unread = descriptor, b""
        self.process = process

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def read_until(self, text):
        """Return what comes before *text*, without its colors."""
        while text.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], START_SECONDS)[0], self._unread
            self._unread += os.read(self._descriptor, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return re.sub(r"\x1b\[[?\d;]*[a-zA-Z]|\r", "", before.decode())

    def read_to_prompt(self):
        return self.read_until(EDITING).strip()

    def send(self, keys):
        self.type(keys + "\r")
        self.read_until(NOT_EDITING)

    def enter(self, keys):
        """Return what is printed after the line and before the next prompt."""
        self.send(keys)
        return self.read_to_prompt()


@contextmanager
def open_terminal(*arguments, **variables):
    ours, theirs = os.openpty()
    # Only a controlling terminal turns Ctrl-C into a signal.
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", login, *CHAT, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as state:
        # This terminal doesn't say where its cursor is.
        env = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "XDG_STATE_HOME": state} | variables
        with subprocess.Popen(command, stdin=theirs, env=os.environ | env) as process:
            os.close(theirs)
            try:
                yield Terminal(ours, process)
            finally:
                process.kill()
                os.close(ours)


def pipe(data, *arguments, **variables):
    """Return the exit status, standard output and standard error."""
    result = subprocess.run(
        [*CHAT, *map(str, arguments)],
        input=data.encode() if isinstance(data, str) else data,
        capture_output=True,
        timeout=START_SECONDS,
        env=os.environ | variables,
    )
    return result.returncode, result.stdout.decode(), result.stderr.decode()
