"""Lets any module of a network pause the pass that it is in, without being told of that pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_current: ContextVar[Callable[[], None]] = ContextVar("pause")


@contextmanager
def pausing_with(callback: Callable[[], None]) -> Iterator[None]:
    """Mark a pass. It may begin within a pause of another one.

    No mode of PyTorch is set for a pass, since the steps that its pauses run would be in it too.
    """
    token = _current.set(callback)
    try:
        yield
    finally:
        _current.reset(token)


def pause() -> None:
    _current.get()()


def cut(stop: int, size: int, start: int = 0) -> list[slice]:
    """Cut a range into pieces of *size*. The last may be shorter."""
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
