"""What a tier keeps its values in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol


class Store(Protocol):
    """Every call blocks, may raise anything, and may be made from several threads at once.

    A store forgets a value once the TTL has passed since its last use, which is in Unix time.
    """

    name: str

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """Each key's value, unchecked and perhaps cut short, with None for the gaps."""

    def contains(self, keys: Sequence[str]) -> list[bool]:
        """Return which of the keys it has. This is not a use of them."""

    def touch(self, used_at: Mapping[str, float]) -> list[bool]:
        """Note these uses, and return which of the keys it has."""

    def put(self, values: Mapping[str, bytearray], used_at: Mapping[str, float]) -> None: ...

    def clear(self) -> None:
        """Delete this model's values."""

    def tidy(self) -> None:
        """Delete what has expired. Raises if the store is out of reach."""

    def describe(self, error: Exception) -> str:
        """The error, fit for a log."""

    def close(self) -> None: ...
