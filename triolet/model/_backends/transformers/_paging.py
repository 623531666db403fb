"""Attention over keys and values that are in the pool's blocks, for a model that we don't know."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from triolet._protocol import BLOCK_TOKENS, Span
from triolet.model._backends._backend import MAX_STEP_TOKENS
from triolet.model._backends._pool import round_up
from triolet.model._backends.torch._attention import to_device
from triolet.model._backends.torch._sizes import PAGE_TOKENS
from triolet.model._backends.torch._softmax import RunningSoftmax, quarantine
from triolet.model._backends.transformers._plug import AttentionCall


@attrs.frozen(eq=False)
class CallMemory:
    """The part of the pool that one attention call uses."""

    keys: Tensor  # [blocks, positions, KV heads, key size]
    values: Tensor
    is_borrowed: bool  # An earlier call of the pass has stored the same keys and values.


class BlockLayout:
    """Gives each attention call of a pass its place in a block, in the order of the calls.

    It is made from the calls of one pass. A call that was handed the very tensors of an earlier
    one shares its place, as in models whose last layers have no keys of their own.
    """

    def __init__(self, calls: Sequence[AttentionCall], dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._owners = [
            next(index for index, other in enumerate(calls) if _share_keys(call, other))
            for call in calls
        ]
        self._shapes = {
            owner: (calls[owner].keys.shape[1:], calls[owner].values.shape[1:])
            for owner in self._owners
        }
        values = sum(shape.numel() for pair in self._shapes.values() for shape in pair)
        self.block_bytes = round_up(BLOCK_TOKENS * values * dtype.itemsize, mmap.PAGESIZE)
        self.temporary_bytes = max(map(_temporary_bytes, calls))

    def view(self, blocks: Tensor) -> list[CallMemory]:
        """Divide a pool's ``[blocks, bytes]`` among the calls."""
        numbers, start = blocks.view(self._dtype), 0
        parts: dict[int, list[Tensor]] = {owner: [] for owner in self._shapes}
        for owner, pair in self._shapes.items():
            for shape in pair:
                stop = start + BLOCK_TOKENS * shape.numel()
                parts[owner].append(numbers[:, start:stop].view(len(blocks), BLOCK_TOKENS, *shape))
                start = stop
        return [
            CallMemory(parts[owner][0], parts[owner][1], is_borrowed=owner != index)
            for index, owner in enumerate(self._owners)
        ]


class PagedAttention:
    """Answers the attention calls of one pass, whose rows are the new tokens of *spans*.

    *check_flags* is called in every layer and for every page, and may raise to abandon the pass.
    """

    def __init__(
        self, spans: Sequence[Span], memory: Sequence[CallMemory], check_flags: Callable[[], None]
    ) -> None:
        self._spans, self._check_flags = spans, check_flags
        self._memory = iter(memory)
        device = memory[0].keys.device
        self._tables = [to_device(span.blocks, device) for span in spans]
        self._positions = [torch.arange(it.start, len(it.tokens), device=device) for it in spans]
        pairs = zip(self._tables, self._positions, strict=True)
        self._blocks = torch.cat([table[new // BLOCK_TOKENS] for table, new in pairs])
        self._slots = torch.cat(self._positions) % BLOCK_TOKENS

    def __call__(self, call: AttentionCall) -> Tensor:
        if (memory := next(self._memory, None)) is None:
            raise RuntimeError("the model made more attention calls than it did at start-up")
        if not memory.is_borrowed:
            self._store(call, memory)
        queries = torch.split(call.queries.float() * call.scale, list(map(len, self._positions)))
        attended = [self._attend(call, memory, *each) for each in enumerate(queries)]
        return torch.cat(attended).to(call.values.dtype)

    def finish(self) -> None:
        """Raise if the model left out a call, since the later ones then used the wrong places."""
        if next(self._memory, None) is not None:
            raise RuntimeError("the model made fewer attention calls than it did at start-up")

    def _store(self, call: AttentionCall, memory: CallMemory) -> None:
        keys, values = call.keys.to(memory.keys.dtype), call.values.to(memory.values.dtype)
        places = self._blocks, self._slots
        memory.keys[places], memory.values[places] = quarantine(keys, values)

    def _attend(self, call: AttentionCall, memory: CallMemory, index: int, q: Tensor) -> Tensor:
        """Attend from the new tokens of one span over all that they see, a page at a time."""
        span, table, new = self._spans[index], self._tables[index], self._positions[index]
        *_, num_kv_heads, value_size = memory.values.shape
        grouped = torch.unflatten(q, 1, (num_kv_heads, -1))
        softmax = RunningSoftmax(grouped, value_size, call.sinks, call.soft_cap)
        first = max(0, call.sight.first_seen(span.start))
        for start in range(first, len(span.tokens), PAGE_TOKENS):
            self._check_flags()
            page = torch.arange(start, min(start + PAGE_TOKENS, len(span.tokens)), device=q.device)
            places = table[page // BLOCK_TOKENS], page % BLOCK_TOKENS
            keys, values = memory.keys[places].float(), memory.values[places].float()
            softmax.add_page(keys, values, call.sight.sees(new, page))
        return softmax.attended.flatten(1, 2)


def _share_keys(call: AttentionCall, other: AttentionCall) -> bool:
    return call.keys.is_set_to(other.keys) and call.values.is_set_to(other.values)


def _temporary_bytes(call: AttentionCall) -> int:
    """Return a bound on what answering such a call holds at once, in the largest pass."""
    _, num_heads, key_size = call.queries.shape
    for_each_head = 3 * PAGE_TOKENS + 6 * (key_size + call.values.shape[-1])
    return 4 * MAX_STEP_TOKENS * num_heads * for_each_head
