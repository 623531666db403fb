"""What a back end is: a forward pass, a sampler, and the memory that holds keys and values."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet._errors import StartupError
from triolet._protocol import (
    BLOCK_TOKENS,
    Ids,
    Sampling,
    Span,
    SpanResult,
    StateBlocks,
    Step,
    count_accepted,
)

# A step that is computed or sampled on the host has at most these.
MAX_STEP_TOKENS = 512
MAX_STEP_DRAWS = 64

LOGITS_MULTIPLE = 32
"""Rows of logits are padded to a multiple of this, so that kernels need only whole vectors."""

# Logits stay where a back end made them, and its sampler takes them from there.
Logits = TypeVar("Logits")
Logits_contra = TypeVar("Logits_contra", contravariant=True)
AnyBackend = TypeVar("AnyBackend", bound="Backend[Any]")


class Pool(Protocol):
    """The memory of all blocks. Its methods are those of `Model` that have the same names."""

    def trim(self, blocks: Sequence[int]) -> None: ...

    def read_block(self, block: int, into: memoryview) -> None: ...

    def write_block(self, block: int, data: memoryview) -> None: ...


class Sampler(Protocol[Logits_contra]):
    """Turns a back end's logits into tokens and log-probabilities."""

    transient_bytes: int

    def draw(self, step: Step, logits: Logits_contra) -> Sequence[SpanResult]:
        """Return each span's draws and scores. A draw that fails is an error of its span alone."""

    def read(self, logits: Logits_contra) -> NDArray[np.float32]:
        """Copy the logits to the host, without their padding."""


class Backend(Protocol[Logits]):
    """One implementation of the forward pass, with a model's weights loaded into it."""

    name: str  # It is also the name of its provider.
    description: str
    weight_bytes: int
    block_bytes: int
    blocks_per_state: int
    max_step_tokens: int
    max_step_draws: int

    @property
    def sampler(self) -> Sampler[Logits]: ...

    @property
    def transient_bytes(self) -> int:
        """The most main memory that a step takes beyond what is resident."""

    @property
    def max_blocks(self) -> int | None:
        """The number of blocks that fit the device, or None if the pool is in main memory."""

    def allocate(self, num_blocks: int) -> Pool:
        """Make the pool that later steps use, in place of any earlier one."""

    def forward(self, step: Step) -> Logits:
        """Return logits for the spans' draws, in order: ``[draws, padded vocabulary]``.

        The caller may overwrite them, and so will the next step. The padding, and the rows of a
        span that has left, may hold anything. A device may be at work until the sampler returns.

        A position whose keys or values are not finite spoils only itself and those that see it.
        """

    def settle(self, drafts: Step) -> None:
        """Take the accepted tokens of the last step's drafts into their states.

        `forward` leaves a state as it is before a span's draft. *drafts* has the same spans again,
        each cut down to its draft, of which only the rejected part is still marked as drafted.
        """

    def check_usable(self) -> None:
        """After a step has raised, raise `BrokenModelError` if no later step can work."""

    def close(self) -> None: ...


def first_span(tokens: Ids, blocks_per_state: int) -> tuple[Span, int]:
    """Make a span that draws after *tokens* in a pool's first blocks, and say how many it takes."""
    count = -(-len(tokens) // BLOCK_TOKENS)
    own = array("i", range(count, count + blocks_per_state))
    state = StateBlocks(own, own) if own else None
    span = Span(tokens, 0, array("i", range(count)), len(tokens), 1, Sampling(), state=state)
    return span, count + blocks_per_state


def cut_to_draft(span: Span, result: SpanResult) -> Span:
    """Return what `Backend.settle` takes for a span, given what was drawn at it."""
    start = len(span.tokens) - span.num_drafted
    num_rejected = span.num_drafted - count_accepted(span, result)
    state = span.state and StateBlocks(span.state.target, span.state.target)
    return attrs.evolve(span, start=start, num_draws=0, num_drafted=num_rejected, state=state)


def warmed(backend: AnyBackend, check_cancelled: Callable[[], None]) -> AnyBackend:
    """Return the back end once it has run a first step. If that fails, it is closed."""
    span, num_blocks = first_span(array("i", [0] * BLOCK_TOKENS), backend.blocks_per_state)
    step = Step((span,), bytearray(1))
    try:
        check_cancelled()
        backend.allocate(num_blocks)
        [result] = backend.sampler.draw(step, backend.forward(step))
        if result.error:
            raise StartupError(
                "the model computes NaN; download it again, or try --dtype bfloat16 or float32"
            )
    except BaseException:
        backend.close()
        raise
    return backend
