"""Loads a checkpoint into the back end that suits, and presents the two as a `Model`."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet._protocol import SpanResult, Step
from triolet.model._backends._backend import Backend, Pool, cut_to_draft
from triolet.model._backends._choice import PROVIDERS, choose
from triolet.model._backends._provider import Compute as Compute
from triolet.model._sources._checkpoint import Checkpoint, Outline
from triolet.model._spec._layers import DeltaNet


class LoadedModel:
    """A warm model. It can run steps once `allocate` has given it a pool.

    Attributes:
        compute: The settings as they turned out, with no "auto" left in them.
    """

    has_draft_model = False

    def __init__(self, outline: Outline, backend: Backend[Any], compute: Compute) -> None:
        self._backend = backend
        self._pool: Pool | None = None
        self.compute = attrs.evolve(compute, backend=backend.name)  # It may have fallen back.
        self.description = backend.description
        self.max_step_tokens, self.max_step_draws = backend.max_step_tokens, backend.max_step_draws
        self.num_blocks = 0
        self.block_bytes, self.blocks_per_state = backend.block_bytes, backend.blocks_per_state
        self.weight_bytes = backend.weight_bytes
        self.transient_bytes = backend.transient_bytes + backend.sampler.transient_bytes
        self.max_blocks = backend.max_blocks
        self.pool_on_host = self.max_blocks is None
        self.attention_break_even = outline.attention_break_even

    def allocate(self, num_blocks: int) -> None:
        self._pool = self._backend.allocate(num_blocks)
        self.num_blocks = num_blocks

    def run(self, step: Step) -> Sequence[SpanResult]:
        try:
            results = self._backend.sampler.draw(step, self._backend.forward(step))
            if any(span.state and span.num_drafted for span in step.spans):
                self._backend.settle(Step(tuple(map(cut_to_draft, step.spans, results)), step.left))
            return results
        except Exception:
            self._backend.check_usable()
            raise

    def logits(self, step: Step) -> NDArray[np.float32]:
        """Run a step, but return the logits of its draws: ``[draws, vocabulary]``."""
        return self._backend.sampler.read(self._backend.forward(step))

    def trim(self, blocks: Sequence[int]) -> None:
        assert self._pool is not None
        self._pool.trim(blocks)

    def read_block(self, block: int, into: memoryview) -> None:
        assert self._pool is not None
        self._pool.read_block(block, into)

    def write_block(self, block: int, data: memoryview) -> None:
        assert self._pool is not None
        self._pool.write_block(block, data)

    def close(self) -> None:
        """End the back end's threads, and free the weights and the pool."""
        self._pool = None
        self._backend.close()


def estimate_bytes(checkpoint: Checkpoint, asked: Compute) -> int:
    """Return how far `load_model` will raise the process's resident memory, at its peak."""
    compute = choose(asked, has_family=checkpoint.has_family)
    return PROVIDERS[compute.backend].estimate_bytes(checkpoint, compute)


def estimate_pool_bytes(
    checkpoint: Checkpoint, asked: Compute, num_tokens: int, num_states: int = 1
) -> int:
    """Return about how much of the host's memory a pool for these tokens and states will take."""
    compute = choose(asked, has_family=checkpoint.has_family)
    if compute.device != "cpu":
        return 0
    if not checkpoint.has_family:  # Its layers are known only once it is loaded.
        return estimate_bytes(checkpoint, asked) // 8
    model = checkpoint.architecture
    token_values = sum(2 * each.num_kv_heads * each.head_dim for each in model.attentions)
    state_values = sum(
        each.num_heads * each.key_dim * each.value_dim + each.num_taps * each.num_channels
        for each in model.sublayers_of(DeltaNet)
    )
    value_bytes = 4 if compute.dtype == "float32" else 2
    return num_tokens * token_values * value_bytes + num_states * state_values * 4


def load_model(
    checkpoint: Checkpoint, asked: Compute, check_cancelled: Callable[[], None]
) -> LoadedModel:
    """Load and warm a model. *check_cancelled* is called often, and may raise to stop that.

    Raises:
        StartupError: If the settings don't go together, or don't suit this machine.
    """
    compute, backend = choose(asked, has_family=checkpoint.has_family), None
    try:
        backend = PROVIDERS[compute.backend].open(
            checkpoint, compute, check_cancelled, may_fall_back=asked.backend == "auto"
        )
        return LoadedModel(checkpoint.outline, backend, compute)
    except BaseException as error:
        # An exception's frames would keep the weights for as long as anyone keeps the exception.
        traceback.clear_frames(error.__traceback__)
        if backend is not None:  # Counting a device's blocks may find that too few fit.
            backend.close()
        raise
