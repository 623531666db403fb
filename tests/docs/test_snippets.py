"""Runs the manual's snippets on small models, a real server and the real SDKs.

- The ``python`` snippets of a page run in order and share their names. They may use ``triolet``,
  ``messages``, an open ``runtime``, and ``await`` outside a function, which is under Trio.
- One that begins with a file's path as a comment is an excerpt, and is compared with that file.
- An ``sh`` snippet that has ``curl`` is run whole. It must announce any status of 400 or more with
  a comment such as ``# Answers 400.``
- Snippets reach the server at ``http://127.0.0.1:8000``, and name no other address.
"""

import ast
import inspect
import os
import re
import subprocess
import textwrap
from contextlib import nullcontext

import pytest
import trio

import triolet
from tests import ROOT
from tests.docs.pages import PAGES

ADDRESS = "http://127.0.0.1:8000"
FAILED_STREAM = re.compile(r'^(event: error|event: failed|data: \{"error")', re.MULTILINE)
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]

# The only snippets that are not run, by page and heading. These SDKs are large and are not among
# the project's dependencies, so `python -m benchmarks.clients` installs them and runs the recipes.
LEFT_OUT = {("clients.md", name) for name in ("OpenAI Agents SDK", "pydantic-ai", "LiteLLM")}


def excerpted_file(snippet):
    match = re.match(r"# (\S+\.py)\n", snippet.code)
    return match and ROOT / match[1]


def programs(page):
    return [
        each
        for each in page.snippets("python")
        if not excerpted_file(each) and (each.path.name, each.heading) not in LEFT_OUT
    ]


def with_address(snippet, request):
    """Return its code with the address of the test's server, which starts when first needed."""
    assert set(re.findall(r"https?://[\w.:-]+", snippet.code)) <= {ADDRESS}, str(snippet)
    if ADDRESS not in snippet.code:
        return snippet.code
    return snippet.code.replace(ADDRESS, request.getfixturevalue("server").url)


async def run_python(sources, path):
    """Run the sources of one page, each of which is numbered by its first line in that page."""
    names = {"__name__": "__main__", "triolet": triolet}
    is_needed = any("runtime." in each and "open_runtime" not in each for each in sources.values())
    async with triolet.open_runtime() if is_needed else nullcontext() as runtime:
        for line, source in sources.items():
            code = compile("\n" * line + source, path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            names |= {"runtime": runtime, "messages": MESSAGES}
            if code.co_flags & inspect.CO_COROUTINE:
                await eval(code, names)
            else:  # It may block, or start an event loop of its own.
                await trio.to_thread.run_sync(exec, code, names)
        assert runtime is None or runtime.statistics().blocks.leased == 0


@pytest.mark.parametrize("page", [page for page in PAGES if programs(page)], ids=str)
@pytest.mark.usefixtures("small_models", "readers_folder")
def test_python_runs(page, request):
    sources = {each.line: with_address(each, request) for each in programs(page)}
    trio.run(run_python, sources, page.path)


def unannounced_errors(code, folder):
    """Run a shell script, and return the statuses on which it and its comments disagree."""
    (folder / ".curlrc").write_text(
        'silent\nshow-error\nnoproxy = "*"\nwrite-out = "%{stderr}status %{http_code}\\n"\n'
    )
    result = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", code],
        env=os.environ | {"CURL_HOME": str(folder), "TRIOLET_API_KEY": "none"},
        capture_output=True,
        text=True,
    )
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert not FAILED_STREAM.search(result.stdout)
    statuses = re.findall(r"^status (\d+)$", result.stderr, re.MULTILINE)
    assert statuses, "curl's statuses are not on standard error"
    announced = set(re.findall(r"# Answers ([45]\d\d)", code))
    return {each for each in statuses if int(each) >= 400} ^ announced


CURLS = [each for page in PAGES for each in page.snippets("sh") if "curl " in each.code]


@pytest.mark.parametrize("snippet", CURLS, ids=str)
def test_curl_gets_an_answer(snippet, request, readers_folder):
    assert unannounced_errors(with_address(snippet, request), readers_folder) == set()


def test_a_wrong_status_is_noticed(server, readers_folder):
    script = f"curl {server.url}/nowhere\ncurl {server.url}/health  # Answers 400."
    assert unannounced_errors(script, readers_folder) == {"404", "400"}


def test_excerpts_are_what_their_files_have():
    for snippet in (each for page in PAGES for each in page.snippets("python")):
        if file := excerpted_file(snippet):
            excerpt = snippet.code.partition("\n")[2].lstrip("\n")
            forms = excerpt, textwrap.indent(excerpt, "    ")
            assert any(form in file.read_text() for form in forms), str(snippet)


def test_no_snippet_escapes_under_another_language():
    known = {"python", "sh", "text", "json", "js", "nginx"}
    assert {str(page): page.languages - known for page in PAGES if page.languages - known} == {}
