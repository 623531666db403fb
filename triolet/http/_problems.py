"""Errors as HTTP clients see them."""

from __future__ import annotations

import logging
from typing import Any

import attrs

import triolet

logger = logging.getLogger("triolet.http")

_STATUSES: dict[type[Exception], int] = {
    triolet.InvalidRequestError: 400,
    triolet.OverloadedError: 429,
    triolet.RuntimeClosedError: 503,
    triolet.DeadlineError: 504,
    triolet.StalledError: 408,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
    504: {"x-should-retry": "false"},  # Or SDKs would spend the deadline twice more.
}


class Refusal(triolet.TrioletError):
    """An error that arises in HTTP itself."""

    def __init__(self, status: int, reason: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.param = param


@attrs.frozen
class Problem:
    """Describes an error in a form that every dialect can write."""

    status: int
    code: str
    message: str
    param: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Problem:
        if not isinstance(error, triolet.TrioletError):
            logger.error("unexpected error in a request", exc_info=error)
            return cls(500, "internal_error", "the server failed; its log has the details")
        known = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        status = error.status if isinstance(error, Refusal) else next(known, 500)
        return cls(status, error.reason, str(error), getattr(error, "param", None))

    @property
    def headers(self) -> dict[str, str]:
        return dict(_HEADERS.get(self.status, {}))

    def to_json(self) -> dict[str, Any]:
        """OpenAI's shape."""
        fallback = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, fallback)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }
