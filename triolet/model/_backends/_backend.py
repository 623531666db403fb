"""What a back end is: a forward pass, a sampler, and the memory that holds keys and values."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from triolet._errors import StartupError
from triolet._protocol import BLOCK_TOKENS, Sampling, Span, SpanResult, Step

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
    transient_bytes: int  # The most main memory that a step takes beyond what is resident.
    max_step_tokens: int
    max_step_draws: int

    @property
    def sampler(self) -> Sampler[Logits]: ...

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

    def check_usable(self) -> None:
        """After a step has raised, raise `BrokenModelError` if no later step can work."""

    def close(self) -> None: ...


def warmed(backend: AnyBackend, check_cancelled: Callable[[], None]) -> AnyBackend:
    """Return the back end once it has run a first step. If that fails, it is closed."""
    span = Span(array("i", [0] * BLOCK_TOKENS), 0, array("i", [0]), 1, 1, Sampling())
    step = Step((span,), bytearray(1))
    try:
        check_cancelled()
        backend.allocate(1)
        [result] = backend.sampler.draw(step, backend.forward(step))
        if result.error:
            raise StartupError(
                "the model computes NaN; download it again, or try --dtype bfloat16 or float32"
            )
    except BaseException:
        backend.close()
        raise
    return backend
