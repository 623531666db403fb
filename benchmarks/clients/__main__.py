"""Whether real clients finish a task with a tool, hit the cache, and free all when interrupted.

python -m benchmarks.clients --install            # All seven, on a scripted model.
python -m benchmarks.clients --real vercel agents pydantic litellm
"""

import re
import signal
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import click

from benchmarks._harness import Verdicts
from benchmarks.clients import _scripted
from benchmarks.clients._recipes import CLIENTS, TEMPERATURE, Recipe, install
from tests.servers import eventually, running_process

LEAST_CACHED = 0.95
TASK_SECONDS = 900
RELEASE_SECONDS = 5  # A client may take a moment to act on Ctrl-C.
_COMPLETED = r"outcome=completed reason=(\w+) prompt_tokens=(\d+) cached_tokens=(\d+)"


@contextmanager
def serving(is_real, delay):
    with tempfile.TemporaryDirectory() as folder:
        if is_real:
            arguments = ["triolet", "serve", _scripted.MODEL, "--quantize=int8"]
        else:
            arguments = [_scripted.__name__, "serve", _scripted.make_checkpoint(folder)]
        command = [sys.executable, "-m", *arguments, "--port=0", "--served-model-name=local"]
        with running_process(command, env={_scripted.DELAY_VARIABLE: str(delay)}) as server:
            yield server


def check_task(server, recipe, check):
    urllib.request.urlopen(urllib.request.Request(f"{server.url}/cache", method="DELETE")).close()
    start, before = len(server.log), server.stats()["requests"]
    with recipe.running(server.port) as run:
        status = run.process.wait(TASK_SECONDS)
        is_done = status == 0 and TEMPERATURE in run.answer
        check(is_done, f"  answers {run.answer.strip()[-100:]!r}" + run.complaints * (not is_done))
    after = server.wait_until_idle()["requests"]
    num_lost = sum(after[each] - before[each] for each in ("rejected", "failed", "cancelled"))
    # An agent may send other requests meanwhile, as for a title, but their prompts are shorter.
    turns = sorted(re.findall(_COMPLETED, server.log[start:]), key=lambda turn: int(turn[1]))[-2:]
    is_two_turns = [reason for reason, _, _ in turns] == ["tool_calls", "stop"]
    check(
        is_two_turns and not num_lost,
        f"  calls a tool, with {num_lost} requests refused or given up",
    )
    if is_two_turns:
        num_first = int(turns[0][1])
        num_cached = min(int(turns[1][2]), num_first)
        figures = (
            f"{num_cached} of the first turn's {num_first} tokens ({num_cached / num_first:.1%})"
        )
        check(num_cached >= LEAST_CACHED * num_first, f"  finds in the cache {figures}")


def check_interrupt(server, recipe, check):
    before = server.wait_until_idle()

    def is_replying():
        assert run.process.poll() is None, run.complaints
        return server.stats()["tokens"]["generated"] > before["tokens"]["generated"] + 10

    def is_free():
        now = server.stats()
        is_returned = now["memory"]["reserved_bytes"] <= before["memory"]["reserved_bytes"]
        return is_returned and not now["blocks"]["leased"]

    with recipe.running(server.port, _scripted.ENDLESS_TASK) as run:
        eventually(is_replying, TASK_SECONDS)
        started = time.perf_counter()
        run.signal(signal.SIGINT)
        while not (freed := is_free()) and time.perf_counter() < started + RELEASE_SECONDS:
            time.sleep(0.005)
        seconds = time.perf_counter() - started
    is_cancelled = server.stats()["requests"]["cancelled"] > before["requests"]["cancelled"]
    check(freed and is_cancelled, f"  holds no block or buffer {seconds:.2f} s after Ctrl-C")


@click.command(help=__doc__.splitlines()[0])
@click.argument("names", nargs=-1, type=click.Choice(list(CLIENTS)))
@click.option("--folder", type=Path, default=Path.home() / ".cache/triolet-clients")
@click.option("--install", "installs", is_flag=True, help="First install the clients there.")
@click.option("--real", "is_real", is_flag=True, help=f"Serve {_scripted.MODEL} itself.")
@click.option("--delay", default=0.0, help="Seconds that the scripted model takes to begin a call.")
def main(names, folder, installs, is_real, delay):
    if installs:
        install(folder)
    elif not folder.exists():
        raise click.UsageError(f"there are no clients in {folder}; pass --install")
    with Verdicts() as check, serving(is_real, delay) as server:
        for name in names or CLIENTS:
            recipe = Recipe(name, folder.resolve())
            print(recipe.title, flush=True)
            check_task(server, recipe, check)
            check_interrupt(server, recipe, check)
        check(" ERROR " not in server.log, "the server logs no error")


if __name__ == "__main__":
    main()
