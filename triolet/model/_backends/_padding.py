"""Clears the bytes of blocks that a model with recurrent layers doesn't use.

Its blocks hold keys and values at one time, and a piece of a state at another. So their unused
bytes would keep some of an earlier reply's data, and a tier would store that with this reply's.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from triolet._protocol import BLOCK_TOKENS, Step


class Padding:
    """Knows where the data ends in each block of a state, and if keys and values leave gaps."""

    def __init__(self, block_bytes: int, kv_bytes: int, state_ends: Mapping[int, int]) -> None:
        self._kv_has_gaps = kv_bytes < block_bytes
        self._state_ends = {index: end for index, end in state_ends.items() if end < block_bytes}

    def clear(self, blocks: Any, step: Step) -> None:
        """Call this before a step, with the pool as an array or a tensor: ``[blocks, bytes]``."""
        for span, has_left in zip(step.spans, step.left, strict=True):
            if span.state is None or has_left or span.start == len(span.tokens):
                continue
            if span.start == 0 or span.state.source != span.state.target:
                for index, end in self._state_ends.items():
                    blocks[span.state.target[index], end:] = 0
            if self._kv_has_gaps:
                first, end = (-(-at // BLOCK_TOKENS) for at in (span.start, len(span.tokens)))
                for block in span.blocks[first:end]:
                    blocks[block] = 0
