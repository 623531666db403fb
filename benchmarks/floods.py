"""The largest and most awkward requests that the limits allow, against a tight budget.

    python -m benchmarks.floods [held] [flood] [leave] [burst] [garbage] [--context 8192]

held: what the budget counts for a kind of request covers what that kind really takes.
flood: the peak stays under the budget, and another client's tokens keep coming.
leave: hardly any CPU time is spent for a client that has left.
burst: of a thousand requests in one instant as many are served as fit, and /health stays quick.
garbage: nothing large is left for the garbage collector.
"""

import argparse
import bisect
import json
import re
import socket
from collections import Counter
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import attrs
import psutil
import trio

from benchmarks._harness import (
    Verdicts,
    bystander,
    checkpoint,
    connect,
    fetch,
    health_checks,
    in_parallel,
    long_reply,
    post,
    spread,
    token_gaps,
    watched_server,
)
from triolet._cli._bench._workloads import words
from triolet._system._process import raise_descriptor_limit
from triolet._units import MIB

BUDGETS_MIB = {8192: 448, 131_072: 512}  # By the length of the context.
LEAVER_CPU_SECONDS = 0.05
FLOOD_SECONDS = 2
LONGEST_GAP_SECONDS = 0.25
GARBAGE_BYTES = 32 * 1024  # For three requests of any size: one is read, and two leave.
HI = [{"role": "user", "content": "Hi"}]
LONGEST_TOKEN = 46778  # A newline and 80 spaces.
# Tools go through tojson with an indent, as in Llama 3's template.
TEMPLATE = (
    "{{ tools | tojson(indent=4) }}{% for m in messages %}<|im_start|>{{ m.role + m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}"
)
ASTRAL = "\N{GRINNING FACE}"  # One in a string makes Python keep four bytes for every character.


@attrs.frozen
class Setting:
    model: Path
    context: int

    def server(self, flags=""):
        budget = f"--memory-budget {BUDGETS_MIB[self.context]}MiB"
        return watched_server(self.model, f"{budget} --cache-size 0 {flags}")


def make_requests(most, context):
    """By name, for a server that takes bodies of *most* bytes."""
    text = "a" * int(0.98 * most)  # The limit differs a little from one start to the next.

    def completion(headers="", **fields):
        return post("/v1/completions", {"prompt": "Hi", "max_tokens": 1} | fields, headers)

    def chat(contents, path="/v1/chat/completions", **unused):  # A message is kept whole.
        messages = [{"role": "user", "content": content, **unused} for content in contents]
        return post(path, {"messages": messages, "max_tokens": 1})

    def with_tools(tools, path="/v1/chat/completions", **fields):
        return post(path, {"messages": HI, "max_tokens": 4, "tools": tools} | fields)

    def tool(number, **schema):
        parameters = {"properties": {f"p{n}": {"type": "string"} for n in range(8)}, **schema}
        return {
            "function": {"name": f"f{number}", "description": "a " * 20, "parameters": parameters}
        }

    nested = [0] * 380_000
    for _ in range(55):
        nested = [nested]
    whole = words(context - 200)
    blank = ("\n" + " " * 80) * min(36_000, most // 84)
    calls = [{"id": "a", "function": {"name": "f0", "arguments": json.dumps({"a": [[]] * 300})}}]
    history = [*HI, *[{"role": "assistant", "tool_calls": calls}] * 100]
    record = {"properties": {f"p{n}": {"type": "integer"} for n in range(600)}}
    brief = {"timeout": 1}  # For what would otherwise compute for minutes.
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
        "a whole context": completion(prompt=whole, **brief),
        "a whole context as a chat": post(
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": f"{ASTRAL}<|im_end|> {whole}"}], **brief},
        ),
        "too long a prompt": completion(prompt=ASTRAL + text),
        "too many tokens": completion(prompt=ASTRAL * 150_000),
        "too many messages": chat([ASTRAL] * 10_000),
        "control tokens": chat(["<|im_end|>" * 60_000]),
        "too long for a browser": chat([ASTRAL + text], "/streams"),
        "too many values": completion(user=[[]] * (most // 5)),
        "a wrong field": completion(temperature=ASTRAL + text),
        "not JSON": post("/v1/completions", f'{{"prompt": "{ASTRAL}{text}'.encode()),
        "too large": completion(user="a" * int(1.02 * most)),
        "white space": chat([blank]),
        "long tokens": completion(prompt=("x" + " " * 1000) * (most // 1100), **brief),
        "/tokenize": post("/tokenize", {"prompt": "a!" * (context // 2 + 16_000)}),
        "/tokenize, white space": post("/tokenize", {"prompt": blank}),
        "/tokenize, Chinese": post("/tokenize", {"prompt": "\u9f98" * (most // 4)}),
        "/detokenize": post("/detokenize", {"tokens": [LONGEST_TOKEN] * (context + 32_000)}),
        "count_tokens": post(
            "/v1/messages/count_tokens", {"messages": [{"role": "user", "content": whole}]}
        ),
        "512 tools": with_tools([tool(n) for n in range(512)], **brief),
        "a deeply nested tool": with_tools([tool(0, examples=nested)]),
        "a history of calls": with_tools([tool(0)], messages=history, **brief),
        "a required tool": with_tools([tool(n) for n in range(20)], tool_choice="required"),
        "a large schema": completion(guided_json=record, max_tokens=8),
        "a growing grammar": completion(guided_regex=".*[aeiou].{20}", n=24, max_tokens=20),
        "a hostile regex": completion(guided_regex="a?" * 20_000),
        "70 grammars": completion(guided_regex="a+", n=70, max_tokens=4),
        "128 replies": completion(n=128, max_tokens=16, ignore_eos=True),
        "log-probabilities": completion(prompt=words(2000), echo=True, logprobs=20, **brief),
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


def held(setting, requests, check):
    kinds = {
        "connections that send nothing": b"",
        "unfinished headers": requests["60 kB of headers"][:60_000],
        "unfinished bodies": requests["unused text"][:-1],
        "pipelined bytes": requests["small"] + b"a" * 60_000,
    }
    accepted = "small", "200 headers", "60 kB of headers", "60 kB of query", "unused astral text"
    for name in (
        *accepted,
        "tiny values",
        "stops and biases",
        "a required tool",
        "70 grammars",
        "128 replies",
    ):
        kinds[name] = requests[name]
    kinds["a whole context"] = post("/v1/completions", {"prompt": words(setting.context - 200)})
    kinds["log-probabilities"] = post(
        "/v1/completions", {"prompt": words(2000), "echo": True, "logprobs": 20}
    )
    for name, request in kinds.items():
        with setting.server("--max-running 1 --max-waiting 1000") as server:
            trio.run(hold, server, name, request, check)


async def send_for_a_while(server, requests):
    statuses, end = Counter(), trio.current_time() + FLOOD_SECONDS

    async def send(request):
        while trio.current_time() < end:
            statuses[(await fetch(server, request))[0]] += 1

    await in_parallel(len(requests), requests, send)
    return dict(statuses)


def flood(setting, requests, check):
    floods = {name: [request] * 16 for name, request in requests.items()}
    with setting.server() as server:
        for name, users in (floods | {"all at once": [*requests.values()] * 4}).items():
            with bystander(token_gaps, server) as gaps:
                statuses = trio.run(send_for_a_while, server, users)
            is_fine = max(gaps) <= LONGEST_GAP_SECONDS and 500 not in statuses
            peak = server.memory("VmHWM")
            check(is_fine, f"{name}: {statuses}; gaps {spread(gaps)}; peak {peak:.0f} MiB")
        server.check_survived(check)
        pool = int(re.search(r"KV pool (\d+) MiB", server.log)[1])
        check(
            peak + pool <= BUDGETS_MIB[setting.context],
            f"and with all of the KV pool in use: {peak + pool:.1f}",
        )


async def cpu_after_leaving(server, request, seconds):
    async with await connect(server) as stream:
        with suppress(trio.BrokenResourceError):
            await stream.send_all(request)
        await trio.sleep(seconds)
        before = server.cpu_seconds()
    await trio.sleep(0.3)
    assert not psutil.Process(server.process.pid).children()  # A constraint's trial.
    return server.cpu_seconds() - before


def leave(setting, requests, check):
    with setting.server() as server:
        for name, request in requests.items():
            most = max(trio.run(cpu_after_leaving, server, request, t) for t in (0.01, 0.05, 0.25))
            check(most < LEAVER_CPU_SECONDS, f"{name}: {1000 * most:.0f} ms of CPU after leaving")
        server.check_survived(check)


async def send_at_once(server, request, count):
    """All connect, and then all send before any reads."""
    statuses = Counter()
    socks = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(count)]
    for sock in socks:
        sock.sendall(request)

    async def read(sock):
        async with trio.SocketStream(trio.socket.from_stdlib_socket(sock)) as stream:
            statuses[int(b"".join([part async for part in stream])[9:12])] += 1

    await in_parallel(count, socks, read)
    return dict(statuses)


def burst(setting, requests, check):
    raise_descriptor_limit()
    request = post("/v1/completions", long_reply("Hi", max_tokens=32))
    with setting.server() as server:
        buffers = re.search(r"request buffers (\d+ MiB)", server.log)[1]
        with bystander(health_checks, server) as waits:
            statuses = trio.run(send_at_once, server, request, 1000)
        is_fine = statuses.get(200, 0) >= 250 and statuses.keys() <= {200, 429, 503}
        check(is_fine, f"with {buffers} of buffers: {statuses}")
        check(max(waits) <= LONGEST_GAP_SECONDS, f"/health: {spread(waits)}")
        server.check_survived(check)


async def stay_and_leave(server, request):
    await fetch(server, request)
    for part in request, request[:-1]:
        async with await connect(server) as stream:
            with suppress(trio.BrokenResourceError):
                await stream.send_all(part)
            await trio.sleep(0.002)
    await trio.sleep(0.2)


def garbage(setting, requests, check):
    with setting.server() as server:
        for name, request in requests.items():
            server.garbage_bytes()
            trio.run(stay_and_leave, server, request)
            size = server.garbage_bytes()
            check(size <= GARBAGE_BYTES, f"{name}: {size / 1024:.0f} KiB of garbage")


def main():
    parts = {part.__name__: part for part in (held, flood, leave, burst, garbage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--context", type=int, choices=BUDGETS_MIB, action="append")
    arguments = parser.parse_args()
    with Verdicts() as check:
        for context in arguments.context or BUDGETS_MIB:
            with checkpoint("tiny", max_position_embeddings=context) as model:
                (model / "chat_template.jinja").write_text(TEMPLATE)
                setting = Setting(model, context)
                with setting.server() as server:
                    requests = make_requests(find_body_limit(server), context)
                for name in arguments.parts:
                    print(f"{name}, with a context of {context:,}")
                    parts[name](setting, requests, check)


if __name__ == "__main__":
    main()
