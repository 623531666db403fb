"""The log of a process that is Triolet's own: one handler, on standard error, as text or JSON."""

from __future__ import annotations

import io
import json
import logging
import re
import sys
import threading
from datetime import UTC, datetime
from typing import Any, TextIO

TEXT_LAYOUT = "%(asctime)s %(levelname)s %(message)s"

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")  # All but tab and newline.

logger = logging.getLogger("triolet")


def open_log(level: str, form: str, layout: str = TEXT_LAYOUT) -> None:
    """Log all that this process has to say, the lines of its libraries included.

    Call it before those are imported, since some of them give themselves a handler then.

    Args:
        level: The least that is logged. Libraries are held to warnings, unless it is "debug".
        form: "text", in which a line has this *layout*, or "json".
    """
    handler = _make_handler(level, form, layout)
    logging.basicConfig(handlers=[handler], force=True)
    logging.root.setLevel(logging.INFO if level == "debug" else logging.WARNING)
    handler.addFilter(lambda record: _is_ours(record) or record.levelno >= logging.root.level)
    logging.setLoggerClass(_ForwardingLogger)
    logging.captureWarnings(True)
    if form == "json":
        _capture_standard_error()


def open_guest_log(level: str, form: str) -> None:
    """Log only Triolet's own lines, and leave them to the host's handlers if it has any."""
    handler = _make_handler(level, form, TEXT_LAYOUT)
    if not logger.hasHandlers():
        logger.addHandler(handler)


def is_json() -> bool:
    return isinstance(sys.stderr, _LoggedStream)


def _make_handler(level: str, form: str, layout: str) -> logging.Handler:
    logger.setLevel(level.upper())
    handler = logging.StreamHandler()
    handler.setLevel(level.upper())
    handler.setFormatter(_JsonFormatter() if form == "json" else _TextFormatter(layout))
    return handler


def _is_ours(record: logging.LogRecord) -> bool:
    return record.name.partition(".")[0] == "triolet"


class _TextFormatter(logging.Formatter):
    """Indents all but a record's first line, so that nothing in it can pass for another record."""

    def format(self, record: logging.LogRecord) -> str:
        text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], super().format(record))
        return text.rstrip("\n").replace("\n", "\n  ")


class _JsonFormatter(logging.Formatter):
    """Writes a record as one object on one line. Its ``fields``, if it has any, become keys."""

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        entry = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().rstrip("\n"),
            **(getattr(record, "fields", {}) if _is_ours(record) else {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _ForwardingLogger(logging.Logger):
    """Passes over the handlers that PyTorch, transformers and the hub's library give themselves."""

    def callHandlers(self, record: logging.LogRecord) -> None:
        logging.root.callHandlers(record)


class _LoggedStream(io.TextIOBase):
    """Stands in for standard error, and logs each line that is written to it."""

    def __init__(self, original: TextIO) -> None:
        self._original = original
        self._unfinished = ""
        self._thread = threading.local()

    def write(self, text: str) -> int:
        # If a handler fails, `logging` says so here, which must not lead back to that handler.
        if not getattr(self._thread, "is_logging", False):
            *lines, self._unfinished = (self._unfinished + text).split("\n")
            self._thread.is_logging = True
            try:
                for line in filter(str.strip, lines):
                    logging.getLogger("stderr").warning("%s", line)
            finally:
                self._thread.is_logging = False
        return len(text)

    def fileno(self) -> int:
        return self._original.fileno()


def _capture_standard_error() -> None:
    """Log what Python would print by itself. A traceback is one record."""

    def log_uncaught(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        logger.critical("the process failed", exc_info=error)

    def log_from_thread(event: threading.ExceptHookArgs) -> None:
        logger.error("a thread failed", exc_info=event.exc_value)

    def log_unraisable(event: Any) -> None:
        logger.error("an error was ignored during clean-up", exc_info=event.exc_value)

    sys.excepthook = log_uncaught
    threading.excepthook = log_from_thread
    sys.unraisablehook = log_unraisable
    sys.stderr = _LoggedStream(sys.stderr)
