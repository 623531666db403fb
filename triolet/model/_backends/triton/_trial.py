"""Lets the back end serve only once it has agreed with the reference, and sizes its pool."""

from __future__ import annotations

import traceback
from array import array
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from triolet._errors import StartupError
from triolet._protocol import (
    BLOCK_TOKENS,
    Embedded,
    Ids,
    Media,
    Sampling,
    ScoreRequest,
    Span,
    SpanResult,
    StateBlocks,
    Step,
    Tile,
)
from triolet.model._backends._backend import LOGITS_MULTIPLE, cut_to_draft, first_span
from triolet.model._backends._pool import round_up
from triolet.model._backends.torch._backend import TorchBackend
from triolet.model._backends.torch._device_memory import too_little_memory
from triolet.model._backends.triton._backend import TritonBackend
from triolet.model._spec._layers import Experts

# Two right answers differ by their rounding: in bfloat16, a real model's logits are some 3% off.
TOLERANCES = {torch.bfloat16: 0.15, torch.float16: 0.03, torch.float32: 0.003}

_TRIAL_BLOCKS, _TRIAL_STATES = 16, 3
_INTERPRETED_BLOCKS = 256
_PENALIZED = Sampling(
    temperature=0, presence_penalty=1.5, frequency_penalty=0.7, repetition_penalty=1.3
)


def open_triton(reference: TorchBackend, check_cancelled: Callable[[], None]) -> TritonBackend:
    """Compile every kernel, and try each path. If that raises, only *reference* holds memory."""
    if reference.budget is not None:
        torch.cuda.set_device(reference.device)  # Triton launches on the thread's current one.
    backend = TritonBackend(reference)
    try:
        _compare_steps(backend, reference, check_cancelled)
        reference.allocate(1)
        _compare_draws(backend, reference)
        check_cancelled()
        backend.max_blocks = _count_blocks(backend, reference)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        backend.release()
        if isinstance(error, torch.OutOfMemoryError):
            raise too_little_memory("its largest step") from None
        raise
    return backend


def relative_error(logits: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    """Measure against the logits' spread. Shifting a whole row changes no draw, and is no error."""
    return float(np.sqrt((logits - expected).var(axis=1).mean() / expected.var(axis=1).mean()))


def make_images(reference: TorchBackend, tiles: Sequence[Tile]) -> Media:
    """Fill the tiles with random tokens' embeddings, which have the size that the model expects."""
    model, random, embedded = reference.architecture, np.random.default_rng(1), []
    for tile in tiles:
        tokens = random.integers(model.vocab_size, size=tile.end - tile.start).tolist()
        values = reference.weights[model.embedding][tokens] * model.embedding_scale
        embedded.append(Embedded(tile.start, tile.end, array("f", values.flatten().tolist())))
    return Media(tiles, embedded)


def _count_trial_blocks(reference: TorchBackend) -> int:
    return _TRIAL_BLOCKS + _TRIAL_STATES * reference.blocks_per_state


def _compare_steps(
    backend: TritonBackend, reference: TorchBackend, check_cancelled: Callable[[], None]
) -> None:
    num_blocks = _count_trial_blocks(reference)
    for pool in backend.allocate(num_blocks), reference.allocate(num_blocks):
        for block in range(num_blocks):
            pool.write_block(block, memoryview(b"\xff" * backend.block_bytes))  # NaN.
    for name, step in _trial_steps(reference, backend.max_step_draws):
        check_cancelled()
        _compare_logits(name, step, backend, reference)
        if backend.blocks_per_state:
            accepted = Step(tuple(map(_accept_draft, step.spans)), step.left)
            backend.settle(accepted)
            reference.settle(accepted)


def _trial_steps(reference: TorchBackend, largest_graph: int) -> Iterator[tuple[str, Step]]:
    """Yield two prompts in scattered blocks, then a decode row and a draft that need padding.

    With states, the decode row writes its own to other blocks, and a third step reads both. If the
    model's RoPE has axes, the longer prompt has an image.
    """
    model, length, short = reference.architecture, largest_graph + BLOCK_TOKENS, 3
    tokens = array("i", np.random.default_rng(0).integers(model.vocab_size, size=length + 2))
    blocks = array("i", range(_TRIAL_BLOCKS))[::-1]
    state_blocks = array("i", range(_TRIAL_BLOCKS, _count_trial_blocks(reference)))[::-1]
    first, moved, second = (state_blocks[i::_TRIAL_STATES] for i in range(_TRIAL_STATES))
    media = make_images(reference, [Tile(2, 3, 5)]) if model.has_axes else None

    def span(start: int, end: int, first_block: int, num_draws: int, *states: Ids) -> Span:
        state = StateBlocks(states[0], states[-1]) if reference.blocks_per_state else None
        plain = Span(tokens[:end], start, blocks[first_block:], 1, num_draws, Sampling())
        return attrs.evolve(plain, state=state, media=media if end >= length else None)

    spans = span(0, length, 1, 2, first), span(0, short, 0, 1, second)
    yield "a prefill", Step(spans, bytearray(2))
    draft = attrs.evolve(span(short, short + 2, 0, 2, second), num_drafted=1)
    yield "a graph", Step((span(length, length + 1, 1, 1, first, moved), draft), bytearray(2))
    if reference.blocks_per_state:
        spans = span(length + 1, length + 2, 1, 1, moved), span(short + 2, short + 4, 0, 2, second)
        yield "a step after a draft", Step(spans, bytearray(2))


def _accept_draft(span: Span) -> Span:
    return cut_to_draft(span, SpanResult(span.tokens[len(span.tokens) - span.num_drafted :]))


def _compare_logits(name: str, step: Step, backend: TritonBackend, reference: TorchBackend) -> None:
    logits = backend.sampler.read(backend.forward(step))
    expected = reference.forward(step)[:, : logits.shape[1]]
    tolerance = TOLERANCES[reference.dtype]
    if reference.architecture.sublayers_of(Experts) and np.isfinite(logits).all():
        # Rounding may swap two experts that are nearly tied, and that changes a row just as much
        # in any type. So a mixture gets the widest tolerance, and its worst row is excused.
        kept = (logits - expected).var(axis=1).argsort()[:-1]
        logits, expected, tolerance = logits[kept], expected[kept], max(TOLERANCES.values())
    error = relative_error(logits, expected)
    if not error <= tolerance:  # NaN fails too.
        raise StartupError(f"the logits of {name} are {error:.1%} off those of the torch back end")


def _compare_draws(backend: TritonBackend, reference: TorchBackend) -> None:
    """Both samplers have the same random numbers, so they must draw the same tokens."""
    vocab_size = reference.architecture.vocab_size
    values = np.random.default_rng(0).normal(0, 4, (4, round_up(vocab_size, LOGITS_MULTIPLE)))
    padded = torch.from_numpy(values).to(reference.dtype)
    logits = padded[:, :vocab_size].contiguous()
    likeliest = logits.float().topk(min(8, vocab_size)).indices.tolist()

    samplings = (
        Sampling(temperature=0, logit_bias=((likeliest[0][-1], 50.0),)),
        _PENALIZED,
        Sampling(temperature=3, top_k=min(6, vocab_size), seed=2**64 - 1),
        Sampling(temperature=0.7, top_p=0.9, min_p=0.01, seed=1),
    )
    spans = [
        Span(array("i", tokens[:4] * 2), 0, array("i"), 2, 1, how, scoring=ScoreRequest(2, ()))
        for tokens, how in zip(likeliest, samplings, strict=True)
    ]
    spans[3] = attrs.evolve(spans[3], mask=b"\x55" * (vocab_size // 8 + 1))
    step = Step(tuple(spans), bytearray(len(spans)))

    ours = backend.sampler.draw(step, logits.to(reference.device))
    theirs = reference.sampler.draw(step, padded.float().numpy())
    drawn, expected = ([result.tokens for result in each] for each in (ours, theirs))
    if drawn != expected:
        raise StartupError(f"its sampler drew {drawn} where the host's drew {expected}")
    logprobs = [
        [value for result in each for _, value in result.scores[0]] for each in (ours, theirs)
    ]
    if not np.allclose(logprobs[0], logprobs[1], atol=1e-3):
        raise StartupError("its log-probabilities are not those of the host's sampler")


def _count_blocks(backend: TritonBackend, reference: TorchBackend) -> int:
    if (budget := reference.budget) is None:
        return _INTERPRETED_BLOCKS
    torch.cuda.empty_cache()
    before = budget.used_bytes
    _run_largest_step(backend)
    # The allocator keeps the step's peak, so that counts as used. As much again is left for the
    # gaps that steps of other sizes make in it.
    spare = budget.used_bytes - before + backend.sampler.transient_bytes
    trial_pool = _count_trial_blocks(reference) * backend.block_bytes  # The real one replaces it.
    return budget.count_blocks(backend.block_bytes, spare - trial_pool)


def _run_largest_step(backend: TritonBackend) -> None:
    """Run the most tokens and draws, all penalized and scored, in spans that share their blocks.

    No tensor's size depends on the routing, so no other step of a mixture takes more.
    """
    length = backend.max_step_tokens // backend.max_step_draws
    span, _ = first_span(array("i", [0] * length), backend.blocks_per_state)
    span = attrs.evolve(
        span, num_prompt_tokens=1, sampling=_PENALIZED, scoring=ScoreRequest(20, ())
    )
    step = Step((span,) * backend.max_step_draws, bytearray(backend.max_step_draws))
    backend.sampler.draw(step, backend.forward(step))
