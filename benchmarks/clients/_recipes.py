"""Installs the clients, and runs the recipes of docs/guides/clients.md as they are written."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import attrs

PAGE = Path(__file__).parents[2] / "docs/guides/clients.md"
TEMPERATURE = "23.4"  # What each recipe's tool reports, and so what the answer must have.

# For each client, its heading in the page and its package.
NODE_CLIENTS = {
    "codex": ("Codex", "@openai/codex"),
    "claude": ("Claude Code", "@anthropic-ai/claude-code"),
    "opencode": ("opencode", "opencode-ai"),
    "vercel": ("Vercel AI SDK", "ai"),
}
PYTHON_CLIENTS = {
    "agents": ("OpenAI Agents SDK", "openai-agents"),
    "pydantic": ("pydantic-ai", "pydantic-ai-slim[openai]"),
    "litellm": ("LiteLLM", "litellm"),
}
CLIENTS = NODE_CLIENTS | PYTHON_CLIENTS

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_AUTOUPDATER": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "npm_config_offline": "true",
}


def install(folder):
    """Put the newest release of each client in *folder*."""
    folder.mkdir(parents=True, exist_ok=True)
    packages = [package for _, package in NODE_CLIENTS.values()]
    npm = ["npm", "install", "--no-audit", "--no-fund", "--prefix", folder]
    subprocess.run([*npm, *packages, "@ai-sdk/openai", "zod"], check=True)
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    packages = [package for _, package in PYTHON_CLIENTS.values()]
    subprocess.run([_python(folder), "-m", "pip", "install", "-qU", *packages], check=True)


def _python(folder):
    return folder / "venv/bin/python"


@attrs.frozen
class Recipe:
    name: str
    folder: Path  # Where the clients are installed.

    @property
    def title(self):
        heading, package = CLIENTS[self.name]
        if self.name in NODE_CLIENTS:
            manifest = self.folder / "node_modules" / package / "package.json"
            return f"{heading} {json.loads(manifest.read_text())['version']}"
        program = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]), end='')"
        command = [_python(self.folder), "-c", program, package.partition("[")[0]]
        return f"{heading} {subprocess.check_output(command, text=True)}"

    def read(self):
        """Return the language and the code of the first block under its heading."""
        section = PAGE.read_text().partition(f"\n## {CLIENTS[self.name][0]}\n")[2]
        return re.search(r"```(\w+)\n(.*?)```", section, re.DOTALL).groups()

    @contextlib.contextmanager
    def running(self, port, task=None):
        """Run it in a new home folder, with another *task* if one is given."""
        language, code = self.read()
        code = code.replace("127.0.0.1:8000", f"127.0.0.1:{port}")
        if task is not None:
            code = re.sub(r'"What is the weather in Paris[^"]*"', json.dumps(task), code)
        program, suffix = {
            "sh": ("bash", "sh"),
            "js": ("node", "mjs"),
            "python": (_python(self.folder), "py"),
        }[language]
        with tempfile.TemporaryDirectory() as name, socket.socket() as dead_end:
            home = Path(name)
            (home / "work").mkdir()
            (home / "work/weather.txt").write_text(f"It is {TEMPERATURE} degrees in Paris.\n")
            (home / "node_modules").symlink_to(self.folder / "node_modules")
            (home / f"recipe.{suffix}").write_text(code)
            dead_end.bind(("127.0.0.1", 0))
            with open(home / "out", "w") as out, open(home / "err", "w") as err:
                process = subprocess.Popen(
                    [program, home / f"recipe.{suffix}"],
                    cwd=home / "work",
                    env=self._environment(home, dead_end.getsockname()[1]),
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                )
            run = Run(process, home)
            try:
                yield run
            finally:
                run.signal(signal.SIGKILL)
                process.wait()

    def _environment(self, home, dead_port):
        """It has none of the user's keys. The proxy refuses all, so only the server is reached."""
        proxy = f"http://127.0.0.1:{dead_port}"
        proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
        return {
            "HOME": str(home),
            "PATH": f"{self.folder / 'node_modules/.bin'}:{os.environ['PATH']}",
            **_NO_TELEMETRY,
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
        }


@attrs.frozen
class Run:
    """A recipe's process, which leads a process group of its own."""

    process: subprocess.Popen
    _home: Path

    @property
    def answer(self):
        return (self._home / "out").read_text()

    @property
    def complaints(self):
        return (self._home / "err").read_text()[-2000:]

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)
