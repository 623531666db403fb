"""A GPU's memory: the budget on it, and the pool of KV blocks in it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from triolet._errors import StartupError
from triolet._units import format_size

# An allowance for what PyTorch's allocator doesn't count: CUDA's context, code and graphs.
CONTEXT_BYTES = 1 << 30
_SLACK_BYTES = 96 << 20  # For cuBLAS's workspace, and the allocator's rounding to whole segments.
_MIN_BLOCKS = 16


class DeviceBudget:
    """Counts what PyTorch reserves from now on, and with a *budget*, has it refuse any more."""

    def __init__(self, device: torch.device, budget: int | None) -> None:
        self._device, self._budget = device, budget
        torch.cuda.empty_cache()
        self._baseline = torch.cuda.memory_reserved(device)
        self._earlier_fraction = torch.cuda.get_per_process_memory_fraction(device)
        if budget is not None:
            _, total = torch.cuda.mem_get_info(device)
            ceiling = self._baseline + max(0, budget - CONTEXT_BYTES)
            torch.cuda.set_per_process_memory_fraction(min(1.0, ceiling / total), device)

    @property
    def used_bytes(self) -> int:
        return CONTEXT_BYTES + torch.cuda.memory_reserved(self._device) - self._baseline

    def count_blocks(self, block_bytes: int, step_bytes: int) -> int:
        """Return how many blocks fit beside what is in use, with *step_bytes* to spare."""
        free, _ = torch.cuda.mem_get_info(self._device)
        if self._budget is None:
            room = int(0.9 * free)
        else:
            room = min(self._budget - self.used_bytes, free - CONTEXT_BYTES // 2)
        room -= step_bytes + _SLACK_BYTES
        if (missing := _MIN_BLOCKS * block_bytes - room) > 0:
            raise too_little_memory(f"a step and a KV pool ({format_size(missing)} short)")
        return room // block_bytes

    def close(self) -> None:
        if self._budget is not None:
            torch.cuda.set_per_process_memory_fraction(self._earlier_fraction, self._device)
        with contextlib.suppress(RuntimeError):  # A broken context must not hide what broke it.
            torch.cuda.empty_cache()


class DevicePool:
    """Keeps blocks in a device's memory.

    Its copies run on the stream that steps run on, and are over when they return.
    """

    def __init__(self, num_blocks: int, block_bytes: int, device: torch.device) -> None:
        try:
            self.blocks = torch.empty(num_blocks, block_bytes, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            raise too_little_memory("the KV pool") from None

    def trim(self, blocks: Sequence[int]) -> None:
        """A device's memory stays with the pool."""

    def read_block(self, block: int, into: memoryview) -> None:
        torch.from_numpy(np.frombuffer(into, np.uint8)).copy_(self.blocks[block])

    def write_block(self, block: int, data: memoryview) -> None:
        self.blocks[block] = torch.tensor(np.frombuffer(data, np.uint8))


def too_little_memory(what: str) -> StartupError:
    return StartupError(
        f"there is too little GPU memory for {what}; free some, raise --gpu-memory-budget, "
        "or choose a smaller model"
    )
