"""Logs a download's progress, for when there is no terminal to draw a bar on."""

from __future__ import annotations

import logging
import sys
import time
from typing import Any

from tqdm import tqdm

from triolet._units import MIB, format_size

_logger = logging.getLogger("triolet")

REPORT_SECONDS = 10


def choose_progress_bar(model: str, name: str) -> Any:
    """Return the ``tqdm_class`` for downloading a model's file, or None for the library's own."""
    has_terminal = sys.stderr is not None and sys.stderr.isatty()
    if has_terminal or not _logger.isEnabledFor(logging.INFO):  # A notebook draws its own bar.
        return None
    return type("Progress", (_LoggedProgress,), {"subject": f"{name} of {model}"})


class _LoggedProgress(tqdm):  # type: ignore[type-arg]
    """A bar that draws nothing, and logs instead. The library makes one only if it downloads."""

    subject: str

    def __init__(self, *, total: int | None = None, initial: int = 0, **_: object) -> None:
        super().__init__(total=total, initial=initial, disable=True)
        self._started_at = self._reported_at = time.monotonic()
        self._num_received = initial
        self._size = format_size(total) if total else "an unknown size"
        _logger.info("downloading %s: %s", self.subject, self._size)

    def update(self, n: float | None = 1) -> None:
        """Count bytes that have been written to the file."""
        self.n += n or 0
        if self.n == self.total and self.n >= MIB:  # One line is enough for a small file.
            seconds = time.monotonic() - self._started_at
            _logger.info("downloaded %s in %.0f s", self.subject, seconds)
        else:
            self._report()

    def update_transfer(self, n: int) -> None:
        """Count bytes that have arrived. With Xet storage they are written long after that."""
        self._num_received += n
        self._report()

    def set_transfer_postfix_str(self, *_: object, **__: object) -> None:
        """The library calls this on a bar that has `update_transfer`."""

    def _report(self) -> None:
        if self.n != self.total and (now := time.monotonic()) - self._reported_at >= REPORT_SECONDS:
            self._reported_at = now
            done = format_size(int(max(self.n, self._num_received)))
            _logger.info("downloading %s: %s of %s", self.subject, done, self._size)
