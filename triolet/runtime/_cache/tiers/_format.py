"""How a block is named and stored. Other versions and other machines depend on these bytes."""

from __future__ import annotations

import hashlib

import attrs
import xxhash

VERSION = 1

_MAGIC = b"TKV%d" % VERSION
_HEADER_BYTES = len(_MAGIC) + 16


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

    def is_intact(self, key: str, value: bytes) -> bool:
        return len(value) == self.value_bytes and value[:_HEADER_BYTES] == _header(key, value)


def block_of(value: bytes | bytearray) -> memoryview:
    return memoryview(value)[_HEADER_BYTES:]


def seal(key: str, value: bytearray) -> None:
    """Write the header, once the block is in place."""
    value[:_HEADER_BYTES] = _header(key, value)


def _header(key: str, value: bytes | bytearray) -> bytes:
    checksum = xxhash.xxh3_128(key.encode())  # So that a value under the wrong key is corrupt.
    checksum.update(block_of(value))
    return _MAGIC + checksum.digest()
