"""A request's id, and its one line in the log, to which the runtime and a front end both add."""

from __future__ import annotations

import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

import attrs

logger = logging.getLogger("triolet.requests")

Fields: TypeAlias = dict[str, str | int | float | None]

_current_line = ContextVar["RequestLine | None"]("request_line", default=None)


def request_id(offered: object) -> str:
    """The caller's own id, unless it could break a log line or a header."""
    if isinstance(offered, str) and re.fullmatch(r"[\w.:-]{1,128}", offered, re.ASCII):
        return offered
    return secrets.token_hex(12)


def log_fields(event: str, fields: Fields, level: int = logging.INFO) -> None:
    """Log a line of ``name=value``. No value may have a space, or any of a client's text."""
    if logger.isEnabledFor(level):
        pairs = (f"{name}={'-' if value is None else value}" for name, value in fields.items())
        extra = {"fields": {"event": event, **fields}}
        logger.log(level, "%s %s", event, " ".join(pairs), extra=extra)


def log_outcome(fields: Fields, *, is_error: bool) -> None:
    """Log how a request ended. An error's line waits for the status that a front end gives it."""
    line = _current_line.get()
    if is_error and line is not None and line.is_open and line.held is None:
        line.held = fields
    else:
        log_fields("request", fields)


@attrs.define(eq=False)
class RequestLine:
    """Holds back the line of a request that has failed, until its response begins."""

    held: Fields | None = None
    is_open: bool = True

    def release(self, more: Fields) -> bool:
        """Log the line that is held, with *more* fields. Return whether there was one."""
        held, self.held, self.is_open = self.held, None, False
        if held is not None:
            log_fields("request", held | more)
        return held is not None


@contextmanager
def open_line() -> Iterator[RequestLine]:
    """Collect the line of the request that this task serves. Leaving logs it, if it is held."""
    line = RequestLine()
    token = _current_line.set(line)
    try:
        yield line
    finally:
        _current_line.reset(token)
        line.release({})
