"""The workloads. Each returns its figures by name."""

from __future__ import annotations

import itertools
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from statistics import median
from typing import Any

import attrs
import psutil
import trio

from triolet._cli._bench._client import BenchError, Client, Reply

Figures = dict[str, float]
Job = Callable[[], Awaitable[Reply]]

# Each is one token after a space, in SmolLM2's vocabulary and in most others.
WORDS = """
time year people way day man thing woman life child world school state family student group
country problem hand part place case week company system program question work government
number night point home water room mother area money story fact month lot right study book
eye job word business issue side kind head house service friend father power hour game line
""".split()  # noqa: SIM905

SAMPLED: dict[str, Any] = {
    "temperature": 0.7,
    "top_p": 0.9,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
}

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "job": {"type": "string"},
    },
    "required": ["name", "age", "job"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 50}  # So that no reply ends early.
CONSTRAINED: dict[str, Any] = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}}
}
EDIT = """Repeat this code exactly, but rename the function to `summarize`.

```python
def report(orders, tax_rate):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price
        if order.coupon is not None:
            price -= order.coupon.discount(price)
        totals[order.customer] = totals.get(order.customer, 0) + price
    lines = []
    for customer, total in sorted(totals.items()):
        tax = round(total * tax_rate, 2)
        lines.append(f"{customer.name}: {total:.2f} plus {tax:.2f} tax")
    return lines
```"""


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))  # Unseeded, or a rerun would hit the cache.


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(share * len(ordered)) - 1]


@attrs.frozen
class Target:
    """The server, and if it is on this machine, its process."""

    client: Client
    process: psutil.Process | None = None

    def job(self, prompt: str, max_tokens: int, leave_after: float = math.inf) -> Job:
        def should_leave(reply: Reply) -> bool:
            return len(reply.arrivals) >= leave_after

        return partial(self.client.ask, prompt, max_tokens, should_leave=should_leave)

    def cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:2]) for each in self._family())

    def resident_bytes(self) -> int:
        return sum(each.memory_info().rss for each in self._family())

    def _family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)] if self.process else []


async def throughput(num_users: int, jobs: list[Job]) -> Figures:
    pending, replies = iter(jobs), []

    async def user() -> None:
        for job in pending:
            replies.append(await job())

    started = time.perf_counter()
    async with trio.open_nursery() as nursery:
        for _ in range(num_users):
            nursery.start_soon(user)
    seconds = time.perf_counter() - started
    return {
        "tokens_per_s": sum(reply.num_tokens for reply in replies) / seconds,
        "first_token_ms": 1000 * median(reply.first_token_seconds for reply in replies),
    }


async def single(target: Target) -> Figures:
    """One user, a short prompt."""
    return await throughput(1, [target.job(words(32), 128) for _ in range(3)])


async def batch(target: Target) -> Figures:
    """16 users, unrelated prompts."""
    return await throughput(16, [target.job(words(128), 96) for _ in range(32)])


async def prefix(target: Target) -> Figures:
    """8 users behind one 1,024-token system prompt that the server has seen once."""
    shared = words(1024)
    await target.client.ask(shared, 1)
    return await throughput(8, [target.job(f"{shared} {words(16)}", 32) for _ in range(24)])


async def churn(target: Target) -> Figures:
    """16 users; 40% ask for 1,024 tokens and leave after 4. Only finished replies count."""
    jobs = [
        target.job(words(64), 1024, leave_after=4) if n % 5 in (1, 3) else target.job(words(64), 64)
        for n in range(40)
    ]
    return await throughput(16, jobs)


async def abort(target: Target) -> Figures:
    """Leave 0.3 s into a 3,000-token prompt; time the next user, and the CPU still burnt."""

    async def leave_in_prefill() -> None:
        with trio.move_on_after(0.3):
            await target.client.ask(words(3000), 512)

    async def first_token() -> float:
        return (await target.client.ask(words(8), 2)).first_token_seconds

    idle, after, burnt = [await first_token() for _ in range(3)], [], []
    for _ in range(3):
        await leave_in_prefill()
        after.append(await first_token())
        await trio.sleep(1)
        if target.process:
            await leave_in_prefill()
            before = target.cpu_seconds()
            await trio.sleep(4)
            burnt.append(target.cpu_seconds() - before)
    return {
        "idle_first_token_ms": 1000 * median(idle),
        "next_first_token_ms": 1000 * median(after),
        **({"cpu_ms_after_leaving": 1000 * median(burnt)} if burnt else {}),
    }


async def long(target: Target) -> Figures:
    """One 4,096-token prompt."""
    reply = await target.client.ask(words(4096), 2)
    return {"first_token_ms": 1000 * reply.first_token_seconds}


async def gap(target: Target) -> Figures:
    """The gaps in one user's reply while another's 4,096-token prompt is read."""
    newcomer: list[Reply] = []

    async def intrude() -> None:
        newcomer.append(await target.client.ask(words(4096), 1))

    def should_leave(reply: Reply) -> bool:
        if len(reply.arrivals) == 4:
            nursery.start_soon(intrude)
        return bool(newcomer)

    async with trio.open_nursery() as nursery:
        reply = await target.client.ask(words(32), 3072, should_leave=should_leave)
    gaps = [later - earlier for earlier, later in itertools.pairwise(reply.arrivals[3:])]
    if not gaps:
        raise BenchError("the reply ended before the long prompt was sent")
    return {
        "p99_gap_ms": 1000 * percentile(gaps, 0.99),
        "longest_gap_ms": 1000 * max(gaps),
        "first_token_ms": 1000 * newcomer[0].first_token_seconds,
    }


async def percent_of_plain(
    target: Target, num_users: int, max_tokens: int, options: dict[str, Any]
) -> float:
    """The speed with these options against that without, by turns."""

    async def speed(options: dict[str, Any]) -> float:
        jobs = [partial(target.job(words(8), max_tokens), **options) for _ in range(num_users)]
        return (await throughput(num_users, list(jobs)))["tokens_per_s"]

    return 100 * median([await speed(options) / await speed({}) for _ in range(3)])


async def constrained(target: Target) -> Figures:
    """Replies that must fit a JSON schema against free ones, by turns."""
    return {
        "percent_of_plain": await percent_of_plain(target, 1, 96, CONSTRAINED),
        "percent_of_plain_16_users": await percent_of_plain(target, 16, 32, CONSTRAINED),
    }


async def sampling(target: Target) -> Figures:
    """Temperature, top-p and penalties against greedy decoding, by turns."""

    return {
        "percent_of_greedy": await percent_of_plain(target, 1, 96, SAMPLED),
        "percent_of_greedy_16_users": await percent_of_plain(target, 16, 32, SAMPLED),
    }


async def edit(target: Target) -> Figures:
    """One user has a function copied with one change. Timed from the first token."""
    speeds = []
    for _ in range(3):
        reply = await target.client.ask("You edit code.", 160, question=EDIT, may_end=True)
        if len(reply.arrivals) < 2:
            raise BenchError("the reply was too short to time")
        speeds.append((reply.num_tokens - 1) / (reply.arrivals[-1] - reply.arrivals[0]))
    return {"tokens_per_s": median(speeds)}


# The last is abort, since a server may still be computing what it was left with.
WORKLOADS = {
    workload.__name__: workload
    for workload in (single, batch, prefix, churn, long, gap, sampling, constrained, edit, abort)
}
