"""How soon the only seat and its blocks are free after a request is left, on the real model.

python -m benchmarks.cancel
"""

import random
import re
import time
from datetime import datetime
from statistics import median

import trio

import triolet
from benchmarks._harness import Verdicts, connect, long_reply, post, spread, watched_server
from tests.checkpoints import REAL_MODEL
from triolet._cli._bench._workloads import words

NUM_TRIALS = 100
TARGET_SECONDS = {"decode": 0.002, "prefill": 0.005}
PROMPT_TOKENS = {"decode": 8, "prefill": 3000}
LONGEST_WAIT = {"decode": 0.04, "prefill": 0.4}  # More than a step, to leave at any point of one.


async def wait_for_moment(phase):
    await trio.sleep(0.03 + random.uniform(0, LONGEST_WAIT[phase]))


async def cancel_scope(runtime, phase):
    """From ``scope.cancel()`` until the ``async with`` is over."""
    prompt = words(PROMPT_TOKENS[phase])
    with trio.CancelScope() as scope:
        async with runtime.stream(prompt, ignore_eos=True) as stream:
            if phase == "decode":
                await anext(stream)
            await wait_for_moment(phase)
            assert runtime.statistics().requests.running == 1
            started = time.perf_counter()
            scope.cancel()
            await trio.sleep_forever()
    seconds, now = time.perf_counter() - started, runtime.statistics()
    assert (now.requests.running, now.blocks.leased) == (0, 0)
    return seconds


async def close_socket(server, phase):
    """From ``close()`` until the server logs the outcome, which it does after the release."""
    async with await connect(server) as stream:
        await stream.send_all(post("/v1/completions", long_reply(words(PROMPT_TOKENS[phase]))))
        received = await stream.receive_some()
        while phase == "decode" and b"data:" not in received:
            received = await stream.receive_some()
        await wait_for_moment(phase)
        start, closed_at = len(server.log), time.time()
    pattern = r"(\S+ \S+) INFO .* reason=client_left"
    while not (line := re.search(pattern, server.log[start:])):  # noqa: ASYNC110
        await trio.sleep(0.03)
    return datetime.fromisoformat(line[1]).timestamp() - closed_at


async def trials(leave, subject, phase):
    return [await leave(subject, phase) for _ in range(NUM_TRIALS)]


async def embedded(check):
    async with triolet.open_runtime(REAL_MODEL, max_running=1) as runtime:
        for phase, target in TARGET_SECONDS.items():
            seconds = await trials(cancel_scope, runtime, phase)
            figures = f"{phase}, from the scope's cancellation: {spread(seconds)}"
            check(median(seconds) <= target, f"{figures} (median at most {1000 * target:g})")


def served(check):
    with watched_server(REAL_MODEL, "--max-running 1") as server:
        for phase in TARGET_SECONDS:
            seconds = trio.run(trials, close_socket, server, phase)
            is_free = not server.stats()["blocks"]["leased"]
            check(is_free, f"{phase}, from the client's close: {spread(seconds)}")


if __name__ == "__main__":
    with Verdicts() as check:
        trio.run(embedded, check)
        served(check)
