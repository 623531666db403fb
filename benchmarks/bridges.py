"""Tokens a second through each bridge, against the Trio API: ``python -m benchmarks.bridges``.

All three read from one runtime, by turns, so that they share the model and the machine's moods.
Each turn has one reader of each kind, and the verdict is on the median of the turns' ratios.
"""

import argparse
import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import trio

import triolet
from benchmarks._harness import Verdicts
from tests.checkpoints import REAL_MODEL

TARGET = 0.95


def through_trio(runtime, prompts, options):
    """The readers are tasks of the runtime's own event loop, as in a Trio program."""

    async def read_all(task_status):
        async with trio.open_nursery() as nursery:
            for prompt in prompts:
                nursery.start_soon(read, runtime._target, prompt, options)
        task_status.started()

    runtime.start_task(read_all)


def through_asyncio(runtime, prompts, options):
    bridged = triolet.asyncio.Runtime(runtime._portal, runtime._target)

    async def read_all():
        await asyncio.gather(*(read(bridged, prompt, options) for prompt in prompts))

    asyncio.run(read_all())


def through_sync(runtime, prompts, options):
    def read_blocking(prompt):
        with runtime.stream(prompt, **options) as stream:
            assert sum(len(chunk.token_ids) for chunk in stream) == options["max_tokens"]

    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(read_blocking, prompts))


async def read(runtime, prompt, options):
    async with runtime.stream(prompt, **options) as stream:
        assert sum([len(chunk.token_ids) async for chunk in stream]) == options["max_tokens"]


def measure(runtime, num_streams, num_tokens, seconds):
    """For each way to read, its tokens a second in each turn."""
    prompts = [[1000 + number] for number in range(num_streams)]
    options = {"max_tokens": num_tokens, "ignore_eos": True, "temperature": 0}
    rates = {through_trio: [], through_asyncio: [], through_sync: []}
    through_trio(runtime, prompts, options)
    deadline = time.monotonic() + seconds
    for order in itertools.cycle(itertools.permutations(rates)):
        for way in order:
            started = time.perf_counter()
            way(runtime, prompts, options)
            rates[way].append(num_streams * num_tokens / (time.perf_counter() - started))
        if time.monotonic() > deadline:
            return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=REAL_MODEL)
    parser.add_argument("--tokens", type=int, default=32, help="in each reply")
    parser.add_argument("--seconds", type=float, default=120, help="for each number of streams")
    arguments = parser.parse_args()
    opening = triolet.sync.open_runtime(arguments.model, no_speculate=True, cache_size=0)
    with Verdicts() as check, opening as runtime:
        for num_streams in 1, 16:
            rates = measure(runtime, num_streams, arguments.tokens, arguments.seconds)
            baseline = rates.pop(through_trio)
            for way, theirs in rates.items():
                ratios = sorted(ours / base for ours, base in zip(theirs, baseline, strict=True))
                check(
                    median(ratios) >= TARGET,
                    f"{num_streams:2} stream(s) {way.__name__}: {median(theirs):.1f} tokens/s "
                    f"against {median(baseline):.1f}; median ratio {median(ratios):.3f} of "
                    f"{len(ratios)} turns, from {ratios[0]:.2f} to {ratios[-1]:.2f}",
                )


if __name__ == "__main__":
    main()
