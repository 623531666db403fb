"""Shares the pieces of a pass among threads, each of which computes its piece alone.

PyTorch would split every operation among its threads instead, and have them wait for each other
thousands of times a second. That is slower, and many times slower whenever a core is busy with
something else. Those threads also spin as they wait, on the cores that a step needs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from triolet._errors import StartupError
from triolet.model._encoders._pauses import pause

Piece = TypeVar("Piece")


class Crew:
    """With a size of 1, the calling thread does the work itself."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._threads: ThreadPoolExecutor | None = None

    def start(self) -> None:
        if self.size == 1:
            return
        usual, together = torch.get_num_threads(), threading.Barrier(self.size)

        def work_alone(_: int) -> None:
            torch.get_num_threads()  # A thread's first use of PyTorch would undo the next line.
            torch.set_num_threads(1)
            together.wait()  # So that each thread takes one call.

        self._threads = ThreadPoolExecutor(self.size, "triolet-encoder")
        try:
            list(self._threads.map(work_alone, range(self.size)))
        except RuntimeError as error:
            together.abort()
            raise StartupError(f"{error}; lower --threads from {self.size}") from None
        finally:
            torch.set_num_threads(usual)  # The last call also counts for threads that start later.

    def close(self) -> None:
        if self._threads is not None:
            self._threads.shutdown()

    def share(self, work: Callable[[Piece], object], pieces: Iterable[Piece]) -> None:
        """Call *work* for each piece, and pause the pass before each.

        The pieces that were handed out go on during a pause. They have ended when this raises.
        """
        running: set[Future[object]] = set()
        try:
            for piece in pieces:
                if len(running) > self.size:  # With one in line, no thread waits for this one.
                    ended, running = wait(running, return_when=FIRST_COMPLETED)
                    _check(ended)
                pause()
                if self._threads is None:
                    work(piece)
                else:
                    running.add(self._threads.submit(work, piece))
        finally:
            wait(running)
        _check(running)


def _check(ended: Iterable[Future[object]]) -> None:
    for future in ended:
        future.result()
