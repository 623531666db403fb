"""What speculation costs one user, on the same prompts and by turns, so that drift cancels out.

python -m benchmarks.speculation
"""

import time
from statistics import median

import trio

import triolet
from benchmarks._harness import Verdicts
from tests.checkpoints import REAL_MODEL
from triolet._cli._bench._workloads import words

ROUNDS = 16
KINDS = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.8}}


async def timed(runtime, messages, options):
    started = time.perf_counter()
    reply = await runtime.generate(messages, max_tokens=96, ignore_eos=True, **options)
    return time.perf_counter() - started, reply.token_ids


async def main(check):
    async with (
        triolet.open_runtime(REAL_MODEL, no_speculate=True) as plain,
        triolet.open_runtime(REAL_MODEL) as speculating,
    ):
        for kind, options in KINDS.items():
            gains, num_same = [], 0
            for seed in range(ROUNDS):
                messages = [{"role": "user", "content": f"Write a long story about: {words(8)}"}]
                order = (plain, speculating) if seed % 2 else (speculating, plain)
                runs = {
                    each: await timed(each, messages, options | {"seed": seed}) for each in order
                }
                gains.append(runs[plain][0] / runs[speculating][0])
                num_same += runs[plain][1] == runs[speculating][1]
            spread = f"{min(gains):.2f} to {max(gains):.2f}"
            check(median(gains) >= 0.97, f"{kind}: {median(gains):.2f} of plain speed ({spread})")
            check(num_same == ROUNDS, f"{kind}: {num_same} of {ROUNDS} replies are the same")


if __name__ == "__main__":
    with Verdicts() as check:
        trio.run(main, check)
