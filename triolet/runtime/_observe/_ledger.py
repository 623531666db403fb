"""How each request went: one outcome, counted once, logged once, and timed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import attrs
import prometheus_client
import trio

from triolet._errors import DeadlineError, GenerationError, InvalidRequestError, TrioletError
from triolet._request_log import Fields, log_outcome
from triolet.runtime._observe._statistics import Usage

_SECONDS = [step * 10.0**power for power in range(-4, 3) for step in (1, 2, 5)]


class Progress(Protocol):
    """What the ledger reads of a request that has been admitted."""

    @property
    def finish_reason(self) -> str | None: ...

    @property
    def usage(self) -> Usage: ...


class Ledger:
    """Counts the outcomes of all requests, and keeps histograms of their times."""

    def __init__(self, registry: prometheus_client.CollectorRegistry) -> None:
        def histogram(name: str, description: str) -> prometheus_client.Histogram:
            buckets = [float(f"{bound:g}") for bound in _SECONDS]
            name = f"triolet_{name}_seconds"
            return prometheus_client.Histogram(
                name, description, buckets=buckets, registry=registry
            )

        self.outcomes: Counter[tuple[str, str]] = Counter()
        self.queue_time = histogram("queue", "From arrival to the first seat.")
        self.first_token = histogram("time_to_first_token", "From arrival to the first token.")
        self.token_gap = histogram("time_between_tokens", "Between steps that add to a reply.")
        self.release_time = histogram("cancel_to_release", "From cancellation to blocks free.")

    def count(self, outcome: str) -> int:
        return sum(number for (kind, _), number in self.outcomes.items() if kind == outcome)

    @contextmanager
    def open(self, request_id: str) -> Iterator[LedgerEntry]:
        entry = LedgerEntry(self, request_id, trio.current_time())
        try:
            yield entry
        except BaseException as error:
            entry.close(error)
            raise
        entry.close(None)


@attrs.define(eq=False)
class LedgerEntry:
    """Follows one request, and records its one outcome."""

    _ledger: Ledger
    _request_id: str
    _arrived_at: float
    _stream: Progress | None = None
    _first_token_at: float | None = None
    is_closed: bool = False

    @property
    def is_complete(self) -> bool:
        return self._stream is not None and self._stream.finish_reason is not None

    def admit(self, stream: Progress) -> None:
        self._stream = stream

    def seated(self, moment: float) -> None:
        """Note when the request's first reply got its first seat."""
        self._ledger.queue_time.observe(moment - self._arrived_at)

    def advanced(self, last_advanced_at: float | None) -> float:
        """Note that a step has added to one of the replies, and return the time."""
        now = trio.current_time()
        if last_advanced_at is not None:
            self._ledger.token_gap.observe(now - last_advanced_at)
        elif self._first_token_at is None:
            self._first_token_at = now
            self._ledger.first_token.observe(now - self._arrived_at)
        return now

    def released(self, seconds: float) -> None:
        self._ledger.release_time.observe(seconds)

    def close(self, error: BaseException | None) -> None:
        """Record the outcome, unless there is one already."""
        if self.is_closed:
            return
        self.is_closed = True
        outcome, reason = self._outcome(error)
        self._ledger.outcomes[outcome, reason] += 1
        nothing = Usage(prompt_tokens=0, completion_tokens=0, cached_tokens=0)
        usage = self._stream.usage if self._stream else nothing
        fields: Fields = {
            "id": self._request_id,
            "outcome": outcome,
            "reason": reason,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "ttft_ms": self._milliseconds_until(self._first_token_at),
            "total_ms": self._milliseconds_until(trio.current_time()),
        }
        log_outcome(fields, is_error=isinstance(error, Exception))

    def _outcome(self, error: BaseException | None) -> tuple[str, str]:
        if self._stream is not None and self._stream.finish_reason:
            return "completed", self._stream.finish_reason
        if not isinstance(error, Exception):  # A disconnect, a break or a cancelled scope.
            return "cancelled", "client_left"
        if not isinstance(error, TrioletError):
            return ("cancelled", "caller_error") if self._stream else ("failed", "internal_error")
        if isinstance(error, GenerationError) or (
            self._stream and isinstance(error, InvalidRequestError)
        ):
            return "failed", error.reason
        was_accepted = self._stream is not None or isinstance(error, DeadlineError)
        return "cancelled" if was_accepted else "rejected", error.reason

    def _milliseconds_until(self, moment: float | None) -> float | None:
        return None if moment is None else round(1000.0 * (moment - self._arrived_at), 1)
