"""Builds long text within a chore's allowance."""

from __future__ import annotations

import io
from collections.abc import Iterable

from triolet._protocol import Allowance

CHARACTER_BYTES = 4  # One astral character makes Python keep four bytes for all of a string's.


def join(pieces: Iterable[str], allowance: Allowance) -> str:
    """Join pieces as they are made, so that too long a text is refused before it exists."""
    text = io.StringIO(newline="")
    for piece in pieces:
        allowance.pause()
        allowance.reserve(2 * CHARACTER_BYTES * len(piece))  # In the buffer, and in the result.
        text.write(piece)
    return text.getvalue()
