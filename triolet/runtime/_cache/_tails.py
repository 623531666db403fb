"""Keeps the embeddings of the last few positions of images whose other blocks are cached.

An image seldom ends with a block. Its last positions, its *tail*, share one with the text that
follows, so another question about the same image must compute them again. Without their
embeddings, that would take a pass of the tower.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeAlias

from triolet._protocol import Embedded
from triolet._units import MIB

TAIL_BYTES = 16 * MIB  # For all tails together.
_ENTRY_BYTES = 512

Tail: TypeAlias = tuple[Embedded, ...]


class Tails:
    """Each tail belongs to the node before it, and goes with that node or when room is short."""

    def __init__(self) -> None:
        self.used = 0
        self._tails: OrderedDict[Hashable, Tail] = OrderedDict()  # The least recently used first.

    def find(self, node: Hashable) -> Tail:
        return self._tails.get(node, ())

    def keep(self, node: Hashable, tail: Tail) -> None:
        self.drop(node)
        self._tails[node] = tail
        self.used += _size(tail)
        while self.used > TAIL_BYTES:
            self.drop(next(iter(self._tails)))

    def drop(self, node: Hashable) -> None:
        self.used -= _size(self._tails.pop(node, ()))

    def clear(self) -> None:
        self._tails.clear()
        self.used = 0


def _size(tail: Tail) -> int:
    return sum(_ENTRY_BYTES + each.values.itemsize * len(each.values) for each in tail)
