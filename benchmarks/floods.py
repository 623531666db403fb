"""The largest and most awkward requests that the limits allow, against a tight budget.

    python -m benchmarks.floods [held] [flood] [garbage]

held: what the budget counts for a kind of request covers what that kind really takes.
flood: the peak stays under the budget, and another client's tokens keep coming.
garbage: nothing large is left for the garbage collector.
"""

import bisect
import json
import re
import sys
from collections import Counter
from contextlib import AsyncExitStack, suppress

import trio

from benchmarks._harness import (
    Verdicts,
    bystander,
    checkpoint,
    connect,
    fetch,
    in_parallel,
    long_reply,
    post,
    spread,
    token_gaps,
    watched_server,
)
from triolet._cli._bench._workloads import words
from triolet._units import MIB

BUDGET_MIB = 448
FLAGS = f"--memory-budget {BUDGET_MIB}MiB --cache-size 0"
FLOOD_SECONDS = 2
LONGEST_GAP_SECONDS = 0.25
GARBAGE_BYTES = 32 * 1024  # For three requests of any size: one is read, and two leave.
ASTRAL = "\N{GRINNING FACE}"  # One in a string makes Python keep four bytes for every character.


def make_requests(most):
    """By name, for a server that takes bodies of *most* bytes."""
    text = "a" * int(0.98 * most)  # The limit differs a little from one start to the next.

    def completion(headers="", **fields):
        return post("/v1/completions", {"prompt": "Hi", "max_tokens": 1} | fields, headers)

    def chat(contents, path="/v1/chat/completions", **unused):  # A message is kept whole.
        messages = [{"role": "user", "content": content, **unused} for content in contents]
        return post(path, {"messages": messages, "max_tokens": 1})

    wide = {"prompt": "Hi", "max_tokens": 1, "user": ASTRAL + text[: len(text) // 2]}
    return {
        "small": completion(),
        "200 headers": completion("".join(f"x-{n}: {n}\r\n" for n in range(195))),
        "60 kB of headers": completion("".join(f"x-{n}: {'a' * 2000}\r\n" for n in range(30))),
        "60 kB of query": post("/v1/completions?" + "a=1&" * 15_000, {"prompt": "Hi"}),
        "unused text": completion(user=text),
        "unused astral text": chat(["Hi"], note=ASTRAL + text),
        "escaped astral text": completion(user=f"{text}\n{ASTRAL}"),
        "UTF-16": post("/v1/completions", json.dumps(wide).encode("utf-16")),
        "tiny values": chat(["Hi"], note=[{str(n): ASTRAL} for n in range(24_000)]),
        "stops and biases": completion(
            stop=[f"{n}{ASTRAL}{'a' * 1000}" for n in range(128)],
            logit_bias=dict.fromkeys(range(8192), 0.5),
        ),
        "a whole context": completion(prompt=words(8100)),
        "too long a prompt": completion(prompt=ASTRAL + text),
        "too many tokens": completion(prompt=ASTRAL * 150_000),
        "too many messages": chat([ASTRAL] * 10_000),
        "control tokens": chat(["<|im_end|>" * 60_000]),
        "too long for a browser": chat([ASTRAL + text], "/streams"),
        "too many values": completion(user=[[]] * (most // 5)),
        "a wrong field": completion(temperature=ASTRAL + text),
        "not JSON": post("/v1/completions", f'{{"prompt": "{ASTRAL}{text}'.encode()),
        "too large": completion(user="a" * int(1.02 * most)),
        "no such route": post("/nowhere", text.encode()),
    }


def find_body_limit(server):
    def is_refused(size):
        return trio.run(fetch, server, post("/v1/completions", b"x" * size))[0] == 413

    sizes = range(0, 16 * MIB, 4096)
    return sizes[bisect.bisect(sizes, False, key=is_refused) - 1]


async def hold(server, name, request, check):
    """Park copies of *request* behind replies that occupy the only seat."""

    def usage():
        return server.memory("RssAnon"), server.stats()["memory"]["reserved_bytes"] / MIB

    async with AsyncExitStack() as streams:

        async def park(data):
            stream = await streams.enter_async_context(await connect(server))
            with suppress(trio.BrokenResourceError):
                await stream.send_all(data)

        await fetch(server, post("/v1/completions", {"prompt": "Hi"}))
        for _ in range(20):
            await park(post("/v1/completions", long_reply("Hi", stream=False)))
        await trio.sleep(0.5)
        before = usage()
        for _ in range(min(150, 64 * MIB // len(request or b" "))):
            await park(request)
            await trio.sleep(len(request) / (64 * MIB))
        await trio.sleep(3)  # Those that were refused have gone by then.
        took, counted = (now - then for now, then in zip(usage(), before, strict=True))
    check(took <= counted, f"{name}: took {took:.1f} MiB, counted {counted:.1f}")


def held(model, requests, check):
    kinds = {
        "connections that send nothing": b"",
        "unfinished headers": requests["60 kB of headers"][:60_000],
        "unfinished bodies": requests["unused text"][:-1],
        "pipelined bytes": requests["small"] + b"a" * 60_000,
    }
    accepted = "small", "200 headers", "60 kB of headers", "60 kB of query", "unused astral text"
    for name in (*accepted, "tiny values", "stops and biases", "a whole context"):
        kinds[name] = requests[name]
    for name, request in kinds.items():
        with watched_server(model, f"{FLAGS} --max-running 1 --max-waiting 1000") as server:
            trio.run(hold, server, name, request, check)


async def send_for_a_while(server, requests):
    statuses, end = Counter(), trio.current_time() + FLOOD_SECONDS

    async def send(request):
        while trio.current_time() < end:
            statuses[(await fetch(server, request))[0]] += 1

    await in_parallel(len(requests), requests, send)
    return dict(statuses)


def flood(model, requests, check):
    floods = {name: [request] * 16 for name, request in requests.items()}
    with watched_server(model, FLAGS) as server:
        for name, users in (floods | {"all at once": [*requests.values()] * 4}).items():
            with bystander(token_gaps, server) as gaps:
                statuses = trio.run(send_for_a_while, server, users)
            is_fine = max(gaps) <= LONGEST_GAP_SECONDS and 500 not in statuses
            peak = server.memory("VmHWM")
            check(is_fine, f"{name}: {statuses}; gaps {spread(gaps)}; peak {peak:.0f} MiB")
        server.check_survived(check)
        pool = int(re.search(r"KV pool (\d+) MiB", server.log)[1])
        check(peak + pool <= BUDGET_MIB, f"and with all of the KV pool in use: {peak + pool:.1f}")


async def stay_and_leave(server, request):
    await fetch(server, request)
    for part in request, request[:-1]:
        async with await connect(server) as stream:
            with suppress(trio.BrokenResourceError):
                await stream.send_all(part)
            await trio.sleep(0.002)
    await trio.sleep(0.2)


def garbage(model, requests, check):
    with watched_server(model, FLAGS) as server:
        for name, request in requests.items():
            server.garbage_bytes()
            trio.run(stay_and_leave, server, request)
            size = server.garbage_bytes()
            check(size <= GARBAGE_BYTES, f"{name}: {size / 1024:.0f} KiB of garbage")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (held, flood, garbage)}
    with Verdicts() as check, checkpoint("tiny") as model:
        with watched_server(model, FLAGS) as server:
            requests = make_requests(find_body_limit(server))
        for name in sys.argv[1:] or parts:
            print(name)
            parts[name](model, requests, check)
