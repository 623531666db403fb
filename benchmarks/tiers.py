"""A stored prefix beats computing it, and tiers that only miss cost next to nothing.

python -m benchmarks.tiers [hits] [misses]
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from random import choices
from statistics import median

import httpx

from benchmarks._harness import Verdicts, checkpoint, watched_server
from tests.runtime.cache.tiers.parts import running_valkey
from tests.servers import eventually

PROMPT_TOKENS = 4096
NUM_PROMPTS = 3
NUM_ROUNDS = 19
BUDGET = "--memory-budget 1536MiB"


def new_prompt(num_tokens):
    return choices(range(100, 40_000), k=num_tokens)


def complete(server, prompt, max_tokens):
    """Return the seconds until the whole reply, its text, and how many tokens were cached."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    with httpx.Client(timeout=300, verify=False) as client:  # Certificates take time to load.
        started = time.perf_counter()
        reply = client.post(f"{server.url}/v1/completions", json=body).raise_for_status().json()
        seconds = time.perf_counter() - started
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return seconds, reply["choices"][0]["text"], cached


def total(server, metric):
    lines = httpx.get(f"{server.url}/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(metric))


def wait_for_writes(server):
    eventually(lambda: total(server, "triolet_tier_backlog") == 0)


def first_tokens(server, prompts):
    complete(server, new_prompt(8), 1)
    return zip(*(complete(server, prompt, 1) for prompt in prompts), strict=True)


def hits(check, model, disk, valkey):
    prompts = [new_prompt(PROMPT_TOKENS) for _ in range(NUM_PROMPTS)]
    with watched_server(model, BUDGET) as server:
        cold, cold_texts, _ = first_tokens(server, prompts)
    with watched_server(model, f"{BUDGET} {disk} {valkey}") as server:
        list(first_tokens(server, prompts))
    print(f"       cold, with tiers off: {', '.join(f'{each:.2f}' for each in cold)} s")
    for name, flags, target in ("disk", disk, 10), ("Valkey", valkey, 5):
        with watched_server(model, f"{BUDGET} {flags}") as server:
            warm, texts, cached = first_tokens(server, prompts)
            ratio = median(cold) / median(warm)
            check(
                ratio >= target and texts == cold_texts and min(cached) == PROMPT_TOKENS - 16,
                f"from {name}, in a new process: {', '.join(f'{each:.3f}' for each in warm)} s, "
                f"{ratio:.1f} times sooner (target {target})",
            )
            server.check_survived(check)


def throughput(server):
    """Generated tokens a second, over eight requests at once with new prompts of 128 tokens."""
    started = time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: complete(server, new_prompt(128), 48), range(8)))
    return 8 * 48 / (time.perf_counter() - started)


def misses(check, model, disk, valkey):
    with (
        watched_server(model, BUDGET) as off,
        watched_server(model, f"{BUDGET} {disk} {valkey}") as on,
    ):
        rates, backlogs = {off.port: [], on.port: []}, []
        for number in range(NUM_ROUNDS + 1):
            for server in (off, on) if number % 2 else (on, off):
                rates[server.port].append(throughput(server))
                backlogs.append(total(server, "triolet_tier_backlog"))
                wait_for_writes(server)  # Or they would slow the other server's turn.
        ratios = [b / a for a, b in zip(rates[off.port], rates[on.port], strict=True)][1:]
        check(
            median(ratios) >= 0.95,
            f"only misses: {median(rates[on.port]):.0f} tokens/s against "
            f"{median(rates[off.port]):.0f}; ratio by turn: median {median(ratios):.3f}, "
            f"from {min(ratios):.3f} to {max(ratios):.3f} (target 0.95); at most "
            f"{max(backlogs):.0f} of a turn's 160 writes were left at its end",
        )
        on.check_survived(check)


if __name__ == "__main__":
    parts = {"hits": hits, "misses": misses}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    with Verdicts() as check, checkpoint("real") as model:
        for name in sys.argv[1:] or parts:
            with tempfile.TemporaryDirectory() as folder, running_valkey() as valkey:
                parts[name](check, model, f"--cache-dir {folder}", f"--cache-url {valkey.url}")
