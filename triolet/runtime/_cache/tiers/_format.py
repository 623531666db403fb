"""How a block is named and stored. Other versions and other machines depend on these bytes."""

from __future__ import annotations

import hashlib
import struct
from array import array

import attrs
import xxhash

from triolet._protocol import BLOCK_TOKENS, Embedded
from triolet.runtime._cache._tails import Tail
from triolet.runtime._cache._trie import chain

VERSION = 1

_MAGIC = b"TKV%d" % VERSION
_HEADER_BYTES = len(_MAGIC) + 16
_TAIL_SHAPE = struct.Struct("<HH")  # A bit for each position that it has, and an embedding's size.


@attrs.frozen
class Format:
    """Gives the keys and the size of one model's stored blocks."""

    identity: bytes  # A hash of all that decides a block's bytes, except salt and tokens.
    block_bytes: int

    @property
    def value_bytes(self) -> int:
        return _HEADER_BYTES + self.block_bytes

    @property
    def prefix(self) -> str:
        """What all of this model's keys begin with."""
        return f"{self.identity[:8].hex()}-"

    def key(self, digest: bytes) -> str:
        return self.prefix + hashlib.sha256(_MAGIC + self.identity + digest).hexdigest()

    def tail_key(self, digest: bytes) -> str:
        """Name the tail of the image that ends in the block after the one with this digest."""
        return self.key(chain(digest, b"tail"))

    def can_hold(self, tail: Tail) -> bool:
        """A tail is stored as if it were a block, which on real models is several times larger."""
        size = sum(memoryview(each.values).nbytes for each in tail)
        return 0 < size <= self.block_bytes - _TAIL_SHAPE.size

    def pack_tail(self, tail: Tail) -> bytearray:
        """Return a value that is yet to be sealed."""
        places = [position % BLOCK_TOKENS for it in tail for position in range(it.start, it.end)]
        width = sum(len(each.values) for each in tail) // len(places)
        shape = _TAIL_SHAPE.pack(sum(1 << place for place in places), width)
        parts = [bytes(_HEADER_BYTES), shape, *(each.values.tobytes() for each in tail)]
        return bytearray().join(parts).ljust(self.value_bytes, b"\0")

    def is_intact(self, key: str, value: bytes) -> bool:
        return len(value) == self.value_bytes and value[:_HEADER_BYTES] == _header(key, value)


def block_of(value: bytes | bytearray) -> memoryview:
    return memoryview(value)[_HEADER_BYTES:]


def unpack_tail(block: memoryview, start: int) -> Tail:
    """*start* is the first position of the block in which the image ends."""
    places, width = _TAIL_SHAPE.unpack_from(block)
    values = array("f")
    values.frombytes(block[_TAIL_SHAPE.size :][: values.itemsize * width * places.bit_count()])
    positions = (start + place for place in range(BLOCK_TOKENS) if places >> place & 1)
    return tuple(
        Embedded(position, position + 1, values[row * width : (row + 1) * width])
        for row, position in enumerate(positions)
    )


def seal(key: str, value: bytearray) -> None:
    """Write the header, once the block is in place."""
    value[:_HEADER_BYTES] = _header(key, value)


def _header(key: str, value: bytes | bytearray) -> bytes:
    checksum = xxhash.xxh3_128(key.encode())  # So that a value under the wrong key is corrupt.
    checksum.update(block_of(value))
    return _MAGIC + checksum.digest()
