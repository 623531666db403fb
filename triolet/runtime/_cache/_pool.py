"""The blocks that nobody holds."""

from __future__ import annotations

from array import array

from triolet._protocol import Ids


class BlockPool:
    """The free blocks. Those that are still resident go out first, so the pool stays compact."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._resident = array("i")
        self._trimmed = array("i", reversed(range(total)))

    @property
    def num_free(self) -> int:
        return len(self._resident) + len(self._trimmed)

    def take(self) -> int:
        return (self._resident or self._trimmed).pop()

    def give(self, block: int) -> None:
        self._resident.append(block)

    def mark_trimmed(self, most: int) -> Ids:
        """Pick free, resident blocks, whose memory the caller must return before any `take`."""
        blocks = self._resident[:most]
        del self._resident[:most]
        self._trimmed += blocks
        return blocks
