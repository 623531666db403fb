"""Divides the memory budget at start-up."""

from __future__ import annotations

import attrs

from triolet._errors import StartupError
from triolet._protocol import BLOCK_TOKENS
from triolet._units import MIB, format_size

REQUEST_BYTES = 64 * 1024  # An open request's tasks, channel and chunks.
TOKEN_BYTES = 24  # What a request keeps for each token: copies of its id, and its text.
NODE_BYTES = 1024  # The cache's entry for a block, and its places in the tiers' backlogs.
MIN_BUFFER_BYTES = 16 * MIB
MIN_BLOCKS = 16
USEFUL_TOKENS = 2048  # A budget that is advised has a pool of this many, so that a chat fits.
# A model that sees gets bodies and files of megabytes, so it has this much more for buffers.
MIN_IMAGE_BUFFER_BYTES, IMAGE_BUFFER_BYTES = 48 * MIB, 256 * MIB
SMALL_IMAGE_BYTES = 64 * MIB  # Of the workspace.


def headroom_bytes(max_context: int) -> int:
    """This is for what is brief or uncounted: parsing a body, garbage and the heap's gaps."""
    return 24 * MIB + 128 * max_context


def workspace_bytes(max_context: int, image_chore_bytes: int = 0) -> int:
    """This is for chores. It holds a grammar's compiler, or a chat that fills the context.

    For a model that sees it also holds the largest image, and small ones beside it.
    """
    images = image_chore_bytes + SMALL_IMAGE_BYTES if image_chore_bytes else 0
    return 24 * MIB + 384 * max(max_context, 1024) + images


def least_buffers(image_chore_bytes: int) -> int:
    return MIN_BUFFER_BYTES + (MIN_IMAGE_BUFFER_BYTES if image_chore_bytes else 0)


def least_budget(model_bytes: int, max_context: int, image_chore_bytes: int = 0) -> int:
    """The budget below which there is no room for a KV pool at all."""
    workspace = workspace_bytes(max_context, image_chore_bytes)
    return model_bytes + headroom_bytes(max_context) + workspace + least_buffers(image_chore_bytes)


def enough_budget(needed: int, pool_bytes: int = 0) -> int:
    """A round budget that has room for such a pool, even if the next start takes a little more."""
    margin = 96 * MIB + needed // 50  # An estimate misses what warming up leaves in the heap.
    size = needed + pool_bytes * 3 // 2 + margin  # The buffers take a third of what is spare.
    return -(-size // (64 * MIB)) * 64 * MIB


def too_small(budget: int, enough: int) -> StartupError:
    return StartupError(
        f"a memory budget of {format_size(budget)} is too small for this model; use "
        f"--memory-budget {enough // MIB}MiB, or choose a smaller model"
    )


@attrs.frozen(kw_only=True)
class BudgetDivision:
    """Says how many bytes of the memory budget go to each use."""

    budget: int
    resident: int  # Measured once the model was warm.
    headroom: int
    workspace: int
    buffers: int
    num_blocks: int
    block_bytes: int
    blocks_per_state: int = 0
    image_chore_bytes: int = 0

    @property
    def pool_tokens(self) -> int:
        """The most tokens that the pool can hold for one reply."""
        return (self.num_blocks - self.blocks_per_state) * BLOCK_TOKENS

    def describe(self, weight_bytes: int) -> str:
        room = f"{self.num_blocks * BLOCK_TOKENS:,} tokens"
        if self.blocks_per_state:
            state_tokens = self.blocks_per_state * BLOCK_TOKENS
            room += f", less {state_tokens:,} for each reply's state and each snapshot"
        return (
            f"memory budget {format_size(self.budget)}: weights {format_size(weight_bytes)}, "
            f"code and scratch {format_size(max(0, self.resident - weight_bytes))}, "
            f"request buffers {format_size(self.buffers)}, "
            f"workspace {format_size(self.workspace)}, headroom {format_size(self.headroom)}, "
            f"KV pool {format_size(self.num_blocks * self.block_bytes)} ({room})"
        )


def divide(
    budget: int,
    *,
    resident: int,
    block_bytes: int,
    device_blocks: int | None,
    max_context: int,
    max_requests: int,
    blocks_per_state: int = 0,
    image_chore_bytes: int = 0,
) -> BudgetDivision:
    """Give buffers what a full queue needs, up to a third of what is spare, and the pool the rest.

    Args:
        device_blocks: How many blocks fit on the device, if the pool is not in host memory.
        image_chore_bytes: What decoding the largest image takes, or 0 if the model can't see.
    """
    block_cost = NODE_BYTES + (block_bytes if device_blocks is None else 0)
    min_blocks = MIN_BLOCKS + blocks_per_state
    if blocks_per_state and device_blocks is not None and device_blocks < min_blocks:
        raise StartupError(
            f"the device has room for {format_size(device_blocks * block_bytes)} of blocks, but "
            f"a reply and its recurrent state need {format_size(min_blocks * block_bytes)}; raise "
            "--gpu-memory-budget, or choose a smaller model"
        )
    needed = least_budget(resident, max_context, image_chore_bytes) + min_blocks * block_cost
    if budget < needed:
        pool_bytes = min(max_context, USEFUL_TOKENS) // BLOCK_TOKENS * block_cost
        raise too_small(budget, enough_budget(needed, pool_bytes))
    wanted = 64 * MIB + max_requests * (2 * REQUEST_BYTES + TOKEN_BYTES * max_context)
    wanted += IMAGE_BUFFER_BYTES if image_chore_bytes else 0
    buffers = min(wanted, least_buffers(image_chore_bytes) + (budget - needed) // 3)
    headroom, workspace = (
        headroom_bytes(max_context),
        workspace_bytes(max_context, image_chore_bytes),
    )
    num_blocks = (budget - resident - headroom - workspace - buffers) // block_cost
    return BudgetDivision(
        budget=budget,
        resident=resident,
        headroom=headroom,
        workspace=workspace,
        buffers=buffers,
        num_blocks=num_blocks if device_blocks is None else min(num_blocks, device_blocks),
        block_bytes=block_bytes,
        blocks_per_state=blocks_per_state,
        image_chore_bytes=image_chore_bytes,
    )
