"""A long run in which 40% of the clients leave, and unique prompts overflow the cache.

python -m benchmarks.soak tiny|hybrid|real [--requests N] [--minutes N] [--plot FILE]
"""

import argparse
import itertools
import json
import math
import os
import random
import re
import socket
import struct
import time
from collections import Counter

import attrs
import psutil
import tokenizers
import trio

from benchmarks._harness import (
    Verdicts,
    checkpoint,
    fetch,
    in_parallel,
    long_reply,
    post,
    watched_server,
)
from tests.checkpoints import REAL_MODEL
from triolet._cli._bench._workloads import WORDS, words
from triolet._protocol import BLOCK_TOKENS
from triolet._units import MIB
from triolet.model._sources._checkpoint import open_checkpoint

# A stall is rare because it takes hundreds of tokens to fill the socket's buffers.
WAYS = {"stay": 60, "close": 10, "reset": 10, "half-close": 10, "deadline": 9, "stall": 1}
# What a request is. Those that stay are the ones whose replies are checked.
KINDS = {
    "plain": 740,
    "tools": 50,
    "constraint": 50,
    "logprobs": 50,
    "n": 50,
    "tokenize": 59,
    "long": 1,
}
NUM_CONSTRAINTS = 64  # Each new one costs a trial in a process of its own.
TTL_SECONDS = 60  # Also longer than Trio keeps an idle thread.
NUM_REPLAYS = 40
SYSTEM_PROMPTS = [words(100) for _ in range(8)]
# A tiny Qwen3.5. As in the real one, a state takes about a hundred blocks.
HYBRID = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


@attrs.frozen
class Size:
    num_requests: int
    num_users: int
    budget: str
    longest_timeout: float
    long_prompt: int  # In tokens.
    flags: str = ""
    minutes: float = math.inf  # No request is sent after that long.
    kinds: dict = KINDS
    checkpoint: str = "tiny"
    config: dict = attrs.field(factory=dict)  # What differs from the tiny checkpoint's.


SIZES = {
    "tiny": Size(1_000_000, 32, "448MiB", 0.05, long_prompt=100_000, flags="--threads 1"),
    "hybrid": Size(
        8000,
        32,
        "512MiB",
        0.05,
        long_prompt=100_000,
        flags="--threads 1",
        kinds=KINDS | {"plain": 440, "system": 300},
        config=HYBRID,
    ),
    "real": Size(2000, 16, "640MiB", 0.5, long_prompt=1000, checkpoint="real"),
}


def post_body(body, headers=""):
    return post("/v1/chat/completions" if "messages" in body else "/v1/completions", body, headers)


def text_in(choice):
    message = choice.get("delta") or choice.get("message")
    return message["content"] if message else choice["text"]


class Users:
    def __init__(self, server, size):
        self.ways, self.faults, self.replies = Counter(), [], []
        self.num_unique_blocks = 0
        self._server, self._size = server, size
        # Each token is then one word, so that a lost one shows in the text.
        file = open_checkpoint(REAL_MODEL).folder / "tokenizer.json"
        ids = tokenizers.Tokenizer.from_file(str(file)).encode(" " + " ".join(WORDS[:8])).ids
        self._bias = dict.fromkeys(ids, 100)

    async def run(self, num_requests):
        end = trio.current_time() + 60 * self._size.minutes
        ways = random.choices(list(WAYS), list(WAYS.values()), k=num_requests)
        ways = itertools.takewhile(lambda way: trio.current_time() < end, ways)
        await in_parallel(self._size.num_users, ways, self.visit)

    def check_growth(self, samples, num_pool_blocks, check):
        # On a hybrid, each of those prompts also leaves a snapshot.
        state = re.search(r"less ([\d,]+) for each reply's state", self._server.log)
        state_blocks = int(state[1].replace(",", "")) // BLOCK_TOKENS if state else 0
        num_blocks = self.num_unique_blocks + self.ways["stay"] * state_blocks
        turnover = num_blocks / num_pool_blocks
        check(
            turnover >= 10,
            f"the finished requests' prompts fill the pool {turnover:.1f} times",
        )
        half, end = (
            max(each.own for each in samples if each.num_done <= share * samples[-1].num_done)
            for share in (0.5, 1)
        )
        check(end < 1.01 * half, f"most own memory by half-way {half:.1f} MiB, in all {end:.1f}")

    async def visit(self, way):
        [kind] = random.choices(list(self._size.kinds), list(self._size.kinds.values()))
        if kind in ("tokenize", "long") and way == "stay":
            # A body and a response of many more ids than this would not fit the budget.
            await self._tokenize(self._size.long_prompt * 4 // 5 if kind == "long" else 300)
            way = "tokenize"
        else:
            with trio.fail_after(300):
                body = self._make_body(kind if way != "stall" else "plain")
                await self._send(body, way)
        self.ways[way] += 1

    async def _send(self, body, way):
        if way == "stay":
            await self._stay(body)
        elif way == "deadline":
            await self._run_out_of_time(body)
        else:
            await self._leave(body, way)

    def _make_body(self, kind):
        """With every kind, each token of the reply is one word."""
        length = self._size.long_prompt if kind == "long" else random.randint(33, 48)
        body = long_reply(words(length), logit_bias=self._bias, max_tokens=2048)
        if kind == "tools":
            body["messages"] = [{"role": "user", "content": body["prompt"]}]
            body["tools"] = [{"function": {"name": word}} for word in random.sample(WORDS, 2)]
        elif kind == "system":
            body["messages"] = [
                {"role": "system", "content": random.choice(SYSTEM_PROMPTS)},
                {"role": "user", "content": body["prompt"]},
            ]
        elif kind == "constraint":
            body["guided_regex"] = (
                f"( ({'|'.join(WORDS[:8])}))+x{{{random.randrange(NUM_CONSTRAINTS) + 1}}}"
            )
        elif kind == "logprobs":
            body["logprobs"] = random.randint(1, 20)
        elif kind == "n":
            body["n"] = random.randint(2, 4)
        return body

    async def _tokenize(self, most):
        text = words(length := random.randint(1, most))
        status, data = await fetch(self._server, post("/tokenize", {"prompt": text}))
        if status != 200 or len(tokens := json.loads(data)["tokens"]) < length:
            self.faults.append(data[:999])
            return
        status, data = await fetch(self._server, post("/detokenize", {"tokens": tokens}))
        if status != 200 or json.loads(data)["prompt"] != text:
            self.faults.append(data[:999])

    async def text_of(self, body):
        status, data = await fetch(self._server, post_body(body))
        events = [json.loads(each) for each in re.findall(rb"^(?:data: )?(\{.*)", data, re.M)]
        choices = [choice for each in events for choice in each.get("choices", ())]
        text = "".join(map(text_in, sorted(choices, key=lambda choice: choice["index"])))
        is_whole = status == 200 and (b"data: [DONE]" in data) == body["stream"]
        if not is_whole or len(text.split()) != body["max_tokens"] * body.get("n", 1):
            self.faults.append(data)
        return text

    async def _stay(self, body):
        body |= {"max_tokens": random.randint(1, 8), "seed": random.getrandbits(32)}
        text = await self.text_of(body | {"stream": random.random() < 0.8})
        self.num_unique_blocks += len(body["prompt"].split()) // BLOCK_TOKENS
        if random.random() < NUM_REPLAYS / (0.6 * self._size.num_requests):
            self.replies.append((body, text))

    async def _run_out_of_time(self, body):
        timeout = random.uniform(0.001, self._size.longest_timeout)
        _, data = await fetch(self._server, post_body(body | {"timeout": timeout}))
        if b'"code":"deadline"' not in data:
            self.faults.append(data)

    async def _leave(self, body, way):
        with trio.socket.socket() as sock:
            if way == "stall":
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            await sock.connect(("127.0.0.1", self._server.port))
            stream = trio.SocketStream(sock)
            long_id = f"x-request-id: {random.getrandbits(512):x}\r\n"  # Every event repeats it.
            await stream.send_all(post_body(body, long_id))
            patience = random.uniform(0.05, 0.5) if len(body["prompt"]) > 999 else math.inf
            with trio.move_on_after(patience):
                for _ in range(random.randint(1, 4)):  # The first is the headers.
                    await stream.receive_some()
            if way == "reset":
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            elif way == "half-close":
                await stream.send_eof()
                while await stream.receive_some():
                    pass
            elif way == "stall":
                while not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):  # noqa: ASYNC110
                    await trio.sleep(0.2)


@attrs.frozen
class Sample:
    seconds: float
    num_done: int
    rss: float
    own: float
    cached: float


async def record(server, users, size):
    """Soak, wait out the TTL, and return the samples of both."""
    samples, started, num_before = [], time.monotonic(), users.ways.total()

    async def sample():
        while True:
            memory = (await trio.to_thread.run_sync(server.stats))["memory"]
            num_done = users.ways.total() - num_before
            sizes = memory["rss_bytes"] / MIB, server.own_memory(), memory["cached_bytes"] / MIB
            samples.append(Sample(time.monotonic() - started, num_done, *sizes))
            await trio.sleep(0.5)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(sample)
        await users.run(size.num_requests)
        await trio.sleep(TTL_SECONDS + 10)
        nursery.cancel_scope.cancel()
    return samples


def soak(model, size, check, make_users=Users):
    flags = f"--memory-budget {size.budget} --cache-ttl {TTL_SECONDS} --stall-timeout 2"
    with watched_server(model, f"{flags} {size.flags}") as server:
        if size.flags:  # Waking a thread on another core costs more than this model's steps.
            *_, core = sorted(os.sched_getaffinity(0))
            for thread in psutil.Process(server.process.pid).threads():
                os.sched_setaffinity(thread.id, {core})
        users = make_users(server, size)
        trio.run(users.run, size.num_requests // 200 + 2 * size.num_users)
        time.sleep(TTL_SECONDS + 10)
        idle_rss, idle_own, idle_counts = server.memory(), server.own_memory(), server.counts()
        samples = trio.run(record, server, users, size)
        rss, own, counts = server.memory(), server.own_memory(), server.counts()
        stats = server.stats()

        print(f"{users.ways.total():,} requests, warm-up included: {dict(users.ways)}")
        server.check_survived(check)
        users.check_growth(samples, stats["blocks"]["total"], check)
        check(rss <= 1.1 * idle_rss, f"after the TTL {rss:.1f} MiB, warm and idle {idle_rss:.1f}")
        check(own <= 1.1 * idle_own, f"of that, its own memory: {own:.1f} and {idle_own:.1f}")
        check(counts == idle_counts, f"afterwards {counts}, idle {idle_counts}")
        held = stats["blocks"]["total"] - stats["blocks"]["free"]
        check(not held, f"blocks not free: {held}")
        if "system" in size.kinds:
            share = stats["tokens"]["cached"] / stats["tokens"]["prompt"]
            check(share > 0, f"{share:.0%} of the prompts' tokens came from snapshots")
        check_outcomes(server, users.ways, check)
        num_changed = sum(trio.run(users.text_of, body) != text for body, text in users.replies)
        check(not num_changed, f"{num_changed} of {len(users.replies)} replies differ when alone")
        check(not users.faults, f"{len(users.faults)} replies not whole {users.faults[:5] or ''}")
        return samples, stats["memory"]["budget_bytes"] / MIB


def check_outcomes(server, ways, check):
    logged = Counter(re.findall(r"outcome=\w+ reason=(\w+)", server.log))
    expected = Counter(
        length=ways["stay"],
        client_left=ways["close"] + ways["reset"] + ways["half-close"],
        deadline=ways["deadline"],
        stalled=ways["stall"],
    )
    check(logged == expected, f"one outcome each, and the right one: {dict(logged)}")


def plot(samples, budget, title, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    seconds = [each.seconds for each in samples]
    axes.axhline(budget, color="tab:red", linestyle="--", label="budget")
    axes.plot(seconds, [each.rss for each in samples], label="resident")
    axes.plot(seconds, [each.own for each in samples], label="own memory")
    axes.plot(seconds, [each.cached for each in samples], label="cached prefixes")
    last = min(each.seconds for each in samples if each.num_done == samples[-1].num_done)
    axes.axvspan(last, seconds[-1], color="0.92", label="idle")
    axes.set(title=title, xlabel="seconds", ylabel="MiB", xlim=(0, seconds[-1]), ylim=0)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(file, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SIZES)
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--requests", type=int)
    parser.add_argument("--minutes", type=float, default=math.inf)
    arguments = parser.parse_args()
    size = SIZES[arguments.model]
    size = attrs.evolve(
        size, num_requests=arguments.requests or size.num_requests, minutes=arguments.minutes
    )
    config = {"max_position_embeddings": 131_072, **size.config}
    with Verdicts() as check, checkpoint(size.checkpoint, **config) as model:
        samples, budget = soak(model, size, check)
        if arguments.plot:
            name = REAL_MODEL if model == REAL_MODEL else "a tiny checkpoint"
            plot(samples, budget, f"{samples[-1].num_done:,} requests on {name}", arguments.plot)


if __name__ == "__main__":
    main()
