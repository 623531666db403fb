"""The record of which keys and values the draft model has computed."""

from __future__ import annotations

from triolet._protocol import BLOCK_TOKENS, Ids


class DraftProgress:
    """Counts, for each block, how many of its first positions the draft model has computed.

    The count belongs to the block and not to a reply, so replies that share a prefix share the
    draft model's work on it. A block gets other tokens only when the served model or a tier writes
    to it. So nobody has to report that a block was freed, as long as every such write is reported
    to `forget`.
    """

    def __init__(self, num_blocks: int) -> None:
        self._counts = bytearray(num_blocks)

    def first_missing(self, blocks: Ids) -> int:
        """Return the first position in these blocks that the draft model has yet to compute."""
        counts = bytes(map(self._counts.__getitem__, blocks))
        rest = counts.lstrip(bytes([BLOCK_TOKENS]))
        return (len(counts) - len(rest)) * BLOCK_TOKENS + (rest[0] if rest else 0)

    def record(self, blocks: Ids, start: int, end: int) -> None:
        """Note that the positions from *start* to *end* are computed, as those before them were."""
        for index in _indices(start, end):
            self._counts[blocks[index]] = min(end - index * BLOCK_TOKENS, BLOCK_TOKENS)

    def forget(self, blocks: Ids, start: int, end: int) -> None:
        """Note that the positions from *start* to *end* are about to be overwritten."""
        for index in _indices(start, end):
            block = blocks[index]
            self._counts[block] = min(self._counts[block], max(0, start - index * BLOCK_TOKENS))

    def forget_block(self, block: int) -> None:
        self._counts[block] = 0


def _indices(start: int, end: int) -> range:
    return range(start // BLOCK_TOKENS, -(-end // BLOCK_TOKENS))
