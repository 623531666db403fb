"""What a chore may ask of the runtime. A *chore* is work for one request that is not a step."""

from __future__ import annotations

from typing import Protocol


class Allowance(Protocol):
    """Is given to a chore, which runs in a thread and calls it from there.

    Either method may block while other chores have their turn. Either may also raise, because the
    request has left or needs too much, and the chore must let that exception through.
    """

    def reserve(self, size: int) -> None:
        """Count *size* more bytes until the chore ends. Call it before taking them.

        Raises:
            RequestTooLargeError: If the total is more than one chore may ever have.
        """

    def pause(self) -> None:
        """Mark the end of a piece of work, which should take a few milliseconds at most."""


class _Unlimited:
    """The allowance for work at start-up, which belongs to no request."""

    def reserve(self, size: int) -> None:
        pass

    def pause(self) -> None:
        pass


UNLIMITED: Allowance = _Unlimited()
