"""Loads a model for the kernels, and hands them steps."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import Step
from triolet.model._backends._backend import MAX_STEP_DRAWS, MAX_STEP_TOKENS
from triolet.model._backends._pool import HostPool
from triolet.model._backends.cpu import _forward, _listing
from triolet.model._backends.cpu._layout import Layout
from triolet.model._backends.cpu._probe import check_dot_products
from triolet.model._backends.cpu._state import KernelState
from triolet.model._backends.cpu._team import Team
from triolet.model._native import _jit
from triolet.model._sampling._host import HostSampler
from triolet.model._sources._checkpoint import Checkpoint

_NO_STEP = _listing.empty_step(bytearray())


class CpuBackend:
    """Runs each step as one call of compiled code, which a team of threads takes part in."""

    name = "cpu"
    transient_bytes = 0
    max_step_tokens, max_step_draws = MAX_STEP_TOKENS, MAX_STEP_DRAWS
    max_blocks: int | None = None

    def __init__(
        self,
        checkpoint: Checkpoint,
        layout: Layout,
        threads: int,
        check_cancelled: Callable[[], None],
    ) -> None:
        self._model = checkpoint.architecture
        check_dot_products(layout.weights.packed_formats)
        self.sampler = HostSampler(self._model.vocab_size)
        self._team = Team(threads)
        self._pool: HostPool | None = None
        state = layout.make_state(self._team)
        self._take_part = _jit.compiled(_forward.take_part, state, 0, 0, _NO_STEP)
        layout.load(checkpoint, state, threads, check_cancelled)
        for memory in _arrays(state):
            memory.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] |= 0  # Makes it resident.
        self._state: KernelState | None = state
        self._team.start(lambda member: self._take_part(state, member, 0, _NO_STEP))
        self.weight_bytes = state.weights.nbytes
        self.block_bytes = 4 * int(state.header["block_words"][0])
        self.blocks_per_state = int(state.header["blocks_per_state"][0])
        self._first_settling, self._padding = layout.first_settling, layout.padding
        names = "+".join(sorted(each.name for each in layout.weights.packed_formats))
        self.description = f"cpu back end, {names}, {threads} thread{'s' * (threads > 1)}"

    def allocate(self, num_blocks: int) -> HostPool:
        assert self._state is not None
        self._pool = HostPool(num_blocks, self.block_bytes)
        self._state.header["pool"] = self._pool.blocks.ctypes.data
        self._state.header["num_blocks"] = num_blocks
        return self._pool

    def forward(self, step: Step) -> NDArray[np.float32]:
        assert self._pool is not None
        with suppress(IndexError):  # The step lacks a block, and `_run` refuses it for that.
            self._padding.clear(self._pool.blocks, step)
        return self._run(0, step).logits[: sum(span.num_draws for span in step.spans)]

    def settle(self, drafts: Step) -> None:
        self._run(self._first_settling, drafts)

    def _run(self, first_phase: int, step: Step) -> KernelState:
        assert self._state is not None
        if not self._take_part(self._state, 0, first_phase, _listing.flatten(step, self._model)):
            raise ValueError("the step is too large, or names a token or block that is not there")
        return self._state

    def check_usable(self) -> None:
        """A step that raises has computed nothing, so it leaves nothing broken."""

    def close(self) -> None:
        self._team.close()
        self._state = self._pool = None


def measure(layout: Layout, threads: int) -> tuple[int, bool]:
    """Return the size of the weights and buffers, and whether the kernels are already compiled."""
    state = layout.make_state(Team(threads))
    is_cached = _jit.is_cached(_forward.take_part, state, 0, 0, _NO_STEP)
    size = sum(memory.nbytes for memory in _arrays(state))
    return size, is_cached and layout.are_compiled(state)


def _arrays(nested: tuple[Any, ...]) -> list[NDArray[Any]]:
    return [a for it in nested for a in (_arrays(it) if isinstance(it, tuple) else [it])]
