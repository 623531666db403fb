"""What a back end is: the forward pass, and the memory that holds its keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import Step

MAX_STEP_TOKENS = 512
MAX_STEP_DRAWS = 64

LOGITS_MULTIPLE = 32
"""Rows of logits are padded to a multiple of this, so that kernels need only whole vectors."""


class Pool(Protocol):
    def trim(self, blocks: Sequence[int]) -> None: ...

    def read_block(self, block: int, into: memoryview) -> None: ...

    def write_block(self, block: int, data: memoryview) -> None: ...


class Backend(Protocol):
    description: str
    weight_bytes: int
    block_bytes: int
    transient_bytes: int  # The most main memory that a step takes beyond what is resident.
    max_blocks: int | None  # What fits the device, or None if the pool is in main memory.

    def allocate(self, num_blocks: int) -> Pool:
        """Make the pool that later steps use, in place of any earlier one."""

    def forward(self, step: Step) -> NDArray[np.float32]:
        """Return logits for the spans' draws, in order: ``[draws, padded vocabulary]``.

        The caller may overwrite them, and so will the next step. The padding, and the rows of a
        span that has left, may hold anything.
        """

    def close(self) -> None: ...
