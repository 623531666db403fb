"""Checks the triton back end on a GPU that it has to itself, with no network.

    python -m benchmarks.gpu_check [logits] [leaving] [soak] [speed] [tests] [--model NAME]

With ``--small`` it takes toy models, which without a GPU run under Triton's interpreter. That
tries this script, and its figures mean nothing.
"""

# ruff: noqa: E402
import argparse
import gc
import itertools
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np
import torch
import trio

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.

import transformers

import triolet
from benchmarks._harness import Verdicts
from tests.model.backends.triton.models import DEVICE, open_pair, save_checkpoint
from tests.model.backends.triton.published import PUBLISHED
from triolet._protocol import BLOCK_TOKENS, Sampling, Span, Step, Tile
from triolet._units import MIB
from triolet.model._backends._backend import MAX_STEP_DRAWS
from triolet.model._backends.torch._provider import TorchProvider
from triolet.model._backends.torch._sizes import count_state_values
from triolet.model._backends.triton._trial import make_images, relative_error
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._spec._layers import Attention, DeltaNet, Experts

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
# Llama is whole. The others have a published model's shapes, and only a few of its layers.
MODELS = {"llama3.2-1b": ("llama3", LLAMA_1B)} | {
    name: PUBLISHED[name]
    for name in ("qwen3.5-35b-a3b", "gpt-oss-20b", "gemma4-26b-a4b", "gemma4-e2b")
}
DTYPE = TorchProvider().default_dtype(DEVICE)
TOLERANCE = 0.08 if ON_GPU else 1e-4
SWAP_TOLERANCE = 0.7  # For a row in which rounding has swapped two nearly tied experts.
HOST_BUDGET, DEVICE_BUDGET = 8 << 30, 8 << 30
AIM = 0.7  # Of the bandwidth limit, for one stream.


@attrs.frozen(kw_only=True)
class Scale:
    shape: Callable[[dict], dict]  # Gives a config's changes, from those of the published model.
    long_prompt: int
    short_prompt: int
    batches: tuple[int, ...]  # Of decode rows, to compare.
    streams: tuple[int, ...]  # To time.
    reply_tokens: dict[str, int]  # The slower a contender, the fewer.
    soak_streams: int
    soak_seconds: float


FULL = Scale(
    shape=lambda published: published | {"max_position_embeddings": 131072},
    long_prompt=6000,
    short_prompt=32,
    batches=(1, 2, 3, 7, 16, 20, 31, 40, 64, 90, 128),
    streams=(1, 16, 128),
    reply_tokens={"triton": 256, "torch": 8, "transformers": 64},
    soak_streams=96,
    soak_seconds=20,
)
SMALL = Scale(
    shape=lambda published: {"num_key_value_heads": 1, "max_position_embeddings": 8192},
    long_prompt=44,
    short_prompt=2,
    batches=(1, 3),
    streams=(1, 2),
    reply_tokens={"triton": 4, "torch": 16, "transformers": 16},
    soak_streams=2,
    soak_seconds=2,
)


def prompt(length):
    return random.choices(range(3, 256), k=length)


def open_runtime(folder, backend):
    return triolet.open_runtime(
        folder,
        backend=backend,
        device=DEVICE,
        dtype=DTYPE,
        no_speculate=True,  # A random model repeats itself, which would flatter it.
        max_running=128,
        memory_budget=HOST_BUDGET,
        gpu_memory_budget=DEVICE_BUDGET,
    )


async def logits(folder, scale, check):
    """A long prompt and many short ones, in scattered blocks with NaN in the others.

    The long one has two images, and the second lies across the end of the first step.
    """
    others = [random.randint(1, 2 * scale.short_prompt) for _ in range(max(scale.batches) - 1)]
    ends = [scale.long_prompt, *others]
    texts = [array("i", prompt(end + len(scale.batches) + 4)) for end in ends]
    sizes = [-(-len(text) // BLOCK_TOKENS) for text in texts]
    free = random.sample(range(sum(sizes) + 8), sum(sizes))
    tables = [array("i", [free.pop() for _ in range(size)]) for size in sizes]
    # A text's state moves between two places, so that a step can be run more than once.
    slots = [(2 * i, 2 * i + 1) for i in range(len(texts))]

    def step(ranges, num_drafted=0):
        spans = []
        for i, start, end in ranges:
            span = Span(texts[i][:end], start, tables[i], 1, 1, Sampling(), num_drafted=num_drafted)
            span = attrs.evolve(span, media=None if i else media)
            spans.append(pair.with_state(span, *slots[i]))
        return Step(tuple(spans), bytearray(len(spans)))

    def compare(name, ranges, use_graphs, num_drafted=0):
        """Of a draft, one token is accepted. The reference never hears of the others."""
        parts = [ranges[i : i + MAX_STEP_DRAWS] for i in range(0, len(ranges), MAX_STEP_DRAWS)]
        expected = np.concatenate([pair.expected(step(part)).copy() for part in parts])
        for graphs in use_graphs:
            ours = pair.logits(step(ranges, num_drafted), use_graphs=graphs)
            how = "with graphs" if graphs else "without graphs"
            check_rows(check, f"{name}, {how}", ours, expected, pair.reference.architecture)
        if num_drafted:
            accepted = [texts[i][end - num_drafted :][:1] for i, _, end in ranges]
            pair.settle(step(ranges, num_drafted), *accepted)
            pair.expected(step([(i, start, end - num_drafted + 1) for i, start, end in ranges]))
        for i, _, _ in ranges:
            slots[i] = slots[i][::-1]

    with open_pair(folder, DTYPE, sum(sizes) + 8, num_states=2 * len(texts)) as pair:
        chunk = pair.backend.max_step_tokens
        media = make_images(pair.reference, [Tile(2, 3, 5), Tile(chunk - 4, 5, 2)])
        for start in range(0, ends[0], chunk):
            compare(f"prefill from {start}", [(0, start, min(start + chunk, ends[0]))], [False])
        for first in range(1, len(ends), 32):
            ranges = [(i, 0, ends[i]) for i in range(first, min(first + 32, len(ends)))]
            compare(f"{len(ranges)} ragged prompts", ranges, [False])
        ranges = [
            (i, ends[i], ends[i] + 3) for i in range(min(4, pair.backend.max_step_draws // 3))
        ]
        compare(f"{len(ranges)} drafts", ranges, [False, True], num_drafted=2)
        ends[: len(ranges)] = [end + 2 for end in ends[: len(ranges)]]
        for size in scale.batches:
            compare(
                f"{size} decoding", [(i, ends[i], ends[i] + 1) for i in range(size)], [True, False]
            )
            ends[:size] = [end + 1 for end in ends[:size]]


def check_rows(check, name, logits, expected, model):
    """Some rows of a mixture may have swapped experts, but of many rows, most have not."""
    rows = zip(logits, expected, strict=True)
    errors = [relative_error(ours[None], theirs[None]) for ours, theirs in rows]
    worst, median = np.max(errors), np.median(errors)
    held = worst < TOLERANCE
    if ON_GPU and model.sublayers_of(Experts):
        held = worst < SWAP_TOLERANCE and (len(errors) < 16 or median < TOLERANCE)
    check(held, f"{name}: the worst row is {worst:.2%} off torch, and the median {median:.2%}")


async def leaving(folder, scale, check):
    async with open_runtime(folder, "triton") as runtime:
        witness = prompt(min(scale.short_prompt, BLOCK_TOKENS - 1))  # Too short to be cached.

        async def greedy():
            reply = await runtime.generate(witness, max_tokens=8, temperature=0, ignore_eos=True)
            return reply.token_ids

        async def leave(name, length, after):
            with trio.move_on_after(after) as scope:
                await runtime.generate(prompt(length), ignore_eos=True)
            delay, statistics = trio.current_time() - scope.deadline, runtime.statistics()
            await trio.sleep(0.1)
            is_over = runtime.statistics().tokens == statistics.tokens
            is_over &= not ON_GPU or torch.cuda.default_stream().query()
            check(
                scope.cancelled_caught and is_over and not statistics.blocks.leased,
                f"leaving {name} after {after * 1000:.0f} ms took {delay * 1000:.1f} ms, and left "
                f"{statistics.blocks.leased} blocks leased",
            )

        before = await greedy()
        for after in 0.005, 0.02, 0.05:
            await leave("a long prompt", 4 * scale.long_prompt, after)
            await leave("a reply", scale.short_prompt, 10 * after)
        check(await greedy() == before, "a greedy reply in the blocks that they left is unchanged")


async def soak(folder, scale, check):
    options = [
        {"temperature": 0},
        {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
        {"min_p": 0.05, "logit_bias": {5: 2.0}, "logprobs": 5},
        {"regex": "[a-z ]{200}"},
    ]

    async def client():
        while True:
            length = random.randint(
                1, random.choice([scale.long_prompt] + [scale.short_prompt] * 9)
            )
            with trio.move_on_after(random.choice([random.random(), 60])):
                limit = random.randint(1, 4 * scale.short_prompt)
                await runtime.generate(prompt(length), max_tokens=limit, **random.choice(options))

    async def busy_round():
        with trio.move_on_after(scale.soak_seconds):
            async with trio.open_nursery() as nursery:
                for _ in range(scale.soak_streams):
                    nursery.start_soon(client)
        free, total = torch.cuda.mem_get_info() if ON_GPU else (0, 0)
        runtime.clear_cache()
        await trio.sleep(2)  # For the idle engine to trim the heap.
        return runtime.statistics().memory.rss_bytes, total - free, torch.cuda.memory_allocated()

    async with open_runtime(folder, "triton") as runtime:
        host, device, tensors = zip(*[await busy_round() for _ in range(3)], strict=True)
        statistics = runtime.statistics()

    def mebibytes(sizes):
        return ", ".join(str(size // MIB) for size in sizes) + " MiB"

    check(not statistics.requests.failed and not statistics.blocks.leased, statistics.requests)
    check(host[2] - host[1] < 32 * MIB, f"host memory after each round: {mebibytes(host)}")
    if ON_GPU:
        check(tensors[2] <= tensors[1], f"device tensors after each round: {mebibytes(tensors)}")
        figures = f"{mebibytes(device)} of a budget of {DEVICE_BUDGET // MIB}"
        check(max(device) <= DEVICE_BUDGET, f"device memory after each round: {figures}")


async def speed(folder, scale, check):
    """Each figure is from the difference between a long and a short reply, so prefill drops out."""

    async def measure(name, generate):
        async def seconds(streams, num_tokens):
            started = time.perf_counter()
            await generate([prompt(scale.short_prompt) for _ in range(streams)], num_tokens)
            return time.perf_counter() - started

        extra, rates[name] = scale.reply_tokens[name], []
        for streams in scale.streams:
            _, short, long = [await seconds(streams, count) for count in (2, 2, 2 + extra)]
            rates[name].append(streams * extra / (long - short))

    async def by_triolet(prompts, num_tokens):
        async def ask(each):
            await runtime.generate(each, max_tokens=num_tokens, temperature=0, ignore_eos=True)

        async with trio.open_nursery() as nursery:
            for each in prompts:
                nursery.start_soon(ask, each)

    async def by_transformers(prompts, num_tokens):
        ids = torch.tensor(prompts, device=DEVICE)
        lengths = {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens}
        peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).cpu()

    rates = {}
    for backend in "triton", "torch":
        async with open_runtime(folder, backend) as runtime:
            await measure(backend, by_triolet)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE).to(DEVICE)
    await measure("transformers", by_transformers)

    model, bandwidth = open_checkpoint(str(folder)).architecture, copy_bandwidth()
    context = scale.short_prompt + scale.reply_tokens["triton"] // 2
    rates["bandwidth limit"] = [
        n * bandwidth / step_bytes(model, n, context) for n in scale.streams
    ]

    print(f"{'tokens a second, streams:':26}", *(f"{n:10}" for n in scale.streams))
    for name, row in rates.items():
        print(f"{name:26}", *(f"{rate:10.0f}" for rate in row))
    share = rates["triton"][0] / rates["bandwidth limit"][0]
    print(f"One stream is at {share:.0%} of {bandwidth / 1e9:.0f} GB/s. The aim is {AIM:.0%}.")


def step_bytes(model, streams, context):
    """What a step of decoding must read and write, if all experts are equally likely."""
    shares = dict.fromkeys(model.linears, 1)
    if model.head != model.embedding:  # Only a few rows of a table are read.
        shares[model.embedding] = 0
    if model.layer_embeddings:
        shares[model.layer_embeddings.table] = 0
    for each in model.sublayers_of(Experts):
        unused = (1 - each.num_chosen / each.num_experts) ** streams
        shares[each.routed.gate_up] = shares[each.routed.down] = 1 - unused
    weights = sum(share * it.num_experts * it.inputs * it.outputs for it, share in shares.items())
    kv = sum(
        2 * each.num_kv_heads * each.head_dim * min(context, each.window or context)
        for each in model.sublayers_of(Attention)
    )
    state = 2 * sum(map(count_state_values, model.sublayers_of(DeltaNet)))  # It is written too.
    return getattr(torch, DTYPE).itemsize * (weights + streams * kv) + 4 * streams * state


def copy_bandwidth():
    """Bytes read and written a second, by the best of some large copies."""
    source = torch.ones((1024 if ON_GPU else 16) * MIB, dtype=torch.uint8, device=DEVICE)
    target, times = torch.empty_like(source), []
    for _ in range(4):
        times.append(time.perf_counter())
        for _ in range(20):
            target.copy_(source)
        target[0].item()  # Waits for the device.
    return 40 * source.nbytes / min(b - a for a, b in itertools.pairwise(times))


async def tests(scale, check):
    marks = ["-m", "gpu"] if scale is SMALL else []
    command = [sys.executable, "-m", "pytest", "-q", "tests/model/backends/triton", *marks]
    result = await trio.run_process(command, check=False, stdin=subprocess.DEVNULL)
    check(result.returncode == 0, "the tests in tests/model/backends/triton")


PARTS = {part.__name__: part for part in (logits, leaving, soak, speed, tests)}


def run_part(name, check, part, *arguments):
    print(f"\n{name}", flush=True)
    random.seed(0)
    try:
        trio.run(part, *arguments, check)
    except Exception:  # The other parts may still have something to say.
        logging.exception("%s raised", name)
        check(False, f"{name} did not finish")
    gc.collect()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--model", action="append", choices=MODELS, help="default: all")
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part called {unknown.pop()}")
    if not ON_GPU and not arguments.small:
        sys.exit("PyTorch finds no GPU; add --small to try this script without one")
    scale = SMALL if arguments.small else FULL
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU", "with torch", torch.__version__)
    parts = [PARTS[name] for name in arguments.parts or PARTS]
    of_models = [part for part in parts if part is not tests]
    with Verdicts() as check:
        for model in (arguments.model or MODELS) if of_models else ():
            family, published = MODELS[model]
            with tempfile.TemporaryDirectory() as folder:
                save_checkpoint(Path(folder), family, torch.bfloat16, **scale.shape(published))
                for part in of_models:
                    run_part(f"{part.__name__} of {model}", check, part, folder, scale)
        if tests in parts:
            run_part("tests", check, tests, scale)


if __name__ == "__main__":
    main()
