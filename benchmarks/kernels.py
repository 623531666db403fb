"""Time a dense model's steps on the cpu back end, beside this machine's limits in the same run.

python -m benchmarks.kernels [MODEL] [--quantize int8] [--threads N] [--steps REGEX]
"""

import argparse
import random
import re
import statistics
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from triolet._protocol import BLOCK_TOKENS, Sampling, Span, Step
from triolet._system._cgroups import usable_cores
from triolet.model._backends._pool import map_memory
from triolet.model._load import Compute, load_model
from triolet.model._native import _vector as v
from triolet.model._native._jit import compiled
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._weights import Linear

GREEDY = Sampling(temperature=0)
SAMPLED = Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1)
NUM_BLOCKS = 640


def read_rate(size: int, threads: int) -> float:
    """Bytes a second at which the threads read *size* bytes in huge pages, and do nothing else."""
    floats = np.frombuffer(map_memory(size // 4 * 4, huge_pages=True), np.float32)
    floats[:] = 1
    shares = np.array_split(floats, threads)
    return size / _in_threads(compiled(_read, floats), shares)


def fma_rate(threads: int) -> float:
    """Multiply-adds of float32 a second, with every operand in a register."""
    rounds = 2_000_000
    return threads * rounds * 6 * v.LANES / _in_threads(compiled(_fma, 0), [rounds] * threads)


def _read(floats):
    # Four streams, which hardware prefetchers follow faster than one.
    quarter, total = len(floats) // (4 * v.LANES) * v.LANES, v.splat(0)
    for i in range(0, quarter, v.LANES):
        first = v.load(floats, i) + v.load(floats, i + quarter)
        total += first + (v.load(floats, i + 2 * quarter) + v.load(floats, i + 3 * quarter))
    return v.lane_sum(total)


def _fma(rounds):
    x = v.splat(1 / rounds)
    a, b, c, d, e, f = v.splat(1), v.splat(2), v.splat(3), v.splat(4), v.splat(5), v.splat(6)
    for _ in range(rounds):
        a, b, c = v.fma(a, x, x), v.fma(b, x, x), v.fma(c, x, x)
        d, e, f = v.fma(d, x, x), v.fma(e, x, x), v.fma(f, x, x)
    return v.lane_sum(a + b + c + d + e + f)


def _in_threads(work: Callable, arguments: list) -> float:
    with ThreadPoolExecutor(len(arguments)) as pool:
        return statistics.median(_seconds(lambda: list(pool.map(work, arguments)), 0.15))


def _seconds(work: Callable[[], object], at_least: float) -> list[float]:
    times: list[float] = []
    while sum(times) < at_least:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return times


def _cases(vocab_size: int) -> Iterator[tuple[str, Step]]:
    def step(users: int, context: int, new: int = 1, shared: int = 0, how=GREEDY) -> Step:
        own, spans = -(-context // BLOCK_TOKENS) - shared, []
        for user in range(users):
            tokens = array("i", random.choices(range(vocab_size), k=context))
            blocks = array("i", [*range(shared), *range(shared + user * own, NUM_BLOCKS)[:own]])
            spans.append(Span(tokens, context - new, blocks, context // 2, 1, how))
        return Step(tuple(spans), bytearray(users))

    for users in 1, 2, 4, 8, 16, 32, 64:
        yield f"decode {users} at 64", step(users, 64)
        if users in (1, 16):
            yield f"decode {users} at 64, sampled", step(users, 64, how=SAMPLED)
    yield "decode 16 at 200", step(16, 200)
    yield "decode 8 at 1,100", step(8, 1100)
    yield "decode 8 at 1,100, 1,024 shared", step(8, 1100, shared=64)
    yield "decode 1 at 4,096", step(1, 4096)
    yield "prefill 48", step(1, 48, 48)
    yield "prefill 512", step(1, 512, 512)
    yield "prefill 128 up to 4,096", step(1, 4096, 128)


def _multiply_adds(model: Architecture, step: Step) -> int:
    """Those that are needed: in the last layer, rows that don't draw stop at keys and values."""

    def count(weights) -> int:
        return sum(it.inputs * it.outputs for it in weights if isinstance(it, Linear))

    last, total = model.layers[-1], 0
    products = sum(count(layer.weights) for layer in model.layers)
    after_keys = count((last.mixer.output, *last.feed_forward.weights))
    widths = [2 * each.num_heads * each.head_dim for each in model.attentions]
    for span in step.spans:
        for position in range(span.start, len(span.tokens)):
            total += products + (position + 1) * sum(widths)
            if position >= len(span.tokens) - span.num_draws:
                total += model.vocab_size * model.hidden_size
            else:
                total -= after_keys + (position + 1) * widths[-1]
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", default="", help="time only the steps whose names match")
    args = parser.parse_args()
    checkpoint = open_checkpoint(args.model)
    compute = Compute(backend="cpu", quantize=args.quantize, threads=args.threads)
    model = load_model(checkpoint, compute, lambda: None)
    model.allocate(NUM_BLOCKS)
    cases, block = dict(_cases(checkpoint.architecture.vocab_size)), bytearray(model.block_bytes)
    model.run(cases["prefill 48"])
    cases = {name: step for name, step in cases.items() if re.search(args.steps, name)}
    model.read_block(1, memoryview(block))
    for i in range(NUM_BLOCKS):
        model.write_block(i, memoryview(block))

    # Rounds of everything, so that a machine whose speed drifts treats all alike.
    reads, fmas, times = [], [], {name: [] for name in cases}
    for _ in range(args.rounds):
        reads.append(read_rate(model.weight_bytes, args.threads))
        fmas.append(fma_rate(args.threads))
        for name, step in cases.items():
            times[name] += _seconds(lambda step=step: model.run(step), 0.1)
    model.close()

    read, fma = statistics.median(reads), statistics.median(fmas)
    print(f"{args.model}: {model.description}")
    print(
        f"plain read: {read / 1e9:.1f} GB/s, {1e3 * model.weight_bytes / read:.2f} ms for weights"
    )
    print(f"float32 peak: {fma / 1e9:.0f} G multiply-adds/s\n")
    print(f"{'step':32}{'ms':>8}{'tokens/s':>10}{'of read':>9}{'of peak':>9}")
    for name, step in cases.items():
        seconds = statistics.median(times[name])
        tokens = sum(len(span.tokens) - span.start for span in step.spans)
        blocks = {block for span in step.spans for block in span.blocks}
        of_read = (model.weight_bytes + len(blocks) * model.block_bytes) / seconds / read
        of_peak = _multiply_adds(checkpoint.architecture, step) / seconds / fma
        print(f"{name:32}{1e3 * seconds:8.2f}{tokens / seconds:10.0f}{of_read:9.0%}{of_peak:9.0%}")


if __name__ == "__main__":
    main()
