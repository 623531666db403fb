"""What a back end is: the forward pass, and the memory that holds its keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import SpanResult, Step

MAX_STEP_TOKENS = 512
MAX_STEP_DRAWS = 64

LOGITS_MULTIPLE = 32
"""Rows of logits are padded to a multiple of this, so that kernels need only whole vectors."""


# Logits stay where a back end made them, and its sampler takes them from there.
Logits_co = TypeVar("Logits_co", covariant=True)
Logits_contra = TypeVar("Logits_contra", contravariant=True)


class Pool(Protocol):
    def trim(self, blocks: Sequence[int]) -> None: ...

    def read_block(self, block: int, into: memoryview) -> None: ...

    def write_block(self, block: int, data: memoryview) -> None: ...


class Backend(Protocol[Logits_co]):
    description: str
    weight_bytes: int
    block_bytes: int
    transient_bytes: int  # The most main memory that a step takes beyond what is resident.

    @property
    def max_blocks(self) -> int | None:
        """What fits the device, or None if the pool is in main memory."""

    def allocate(self, num_blocks: int) -> Pool:
        """Make the pool that later steps use, in place of any earlier one."""

    def forward(self, step: Step) -> Logits_co:
        """Return logits for the spans' draws, in order: ``[draws, padded vocabulary]``.

        The caller may overwrite them, and so will the next step. The padding, and the rows of a
        span that has left, may hold anything. A device may be at work until the sampler returns.
        """

    def close(self) -> None: ...


class Sampler(Protocol[Logits_contra]):
    transient_bytes: int

    def draw(self, step: Step, logits: Logits_contra) -> Sequence[SpanResult]:
        """Return each span's draws and scores. A draw that fails is an error of its span alone."""

    def read(self, logits: Logits_contra) -> NDArray[np.float32]:
        """Copy the logits to the host, without their padding."""
