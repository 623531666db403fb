"""What is kept of a browser's reply between connections: its events, and where to carry on."""

from __future__ import annotations

import math
import secrets
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import attrs
import trio

from triolet import Continuation, OverloadedError, Runtime, Stream
from triolet.http import _json
from triolet.http._problems import Refusal

KEEP_SECONDS = 60
ENTRY_BYTES = 1024


@attrs.define(eq=False)
class Transcript:
    """Events are numbered from 1. All are text or reasoning but the final one."""

    continuation: Continuation | None
    timeout: float | None
    deadline: float | None = None  # Runs from the first attachment.
    cached_tokens: int | None = None  # Of the first attachment; later ones find their own work.
    final: tuple[str, object] | None = None
    attachment: trio.CancelScope | None = None
    stream: Stream | None = None  # The attachment's, whose chunks taken so far are all in here.
    charged_bytes: int = 0
    _num_reasoning: int = 0  # Those events come first.
    _text: bytearray = attrs.field(factory=bytearray)
    _offsets: array[int] = attrs.field(factory=lambda: array("I", [0]))

    @property
    def last_id(self) -> int:
        return len(self._offsets) - 1 + (self.final is not None)

    @property
    def size_bytes(self) -> int:
        kept = self.continuation.size_bytes if self.continuation else 0
        return ENTRY_BYTES + kept + len(self._text) + 4 * len(self._offsets)

    def add(self, text: str, *, is_reasoning: bool = False) -> None:
        if text:
            self._num_reasoning += is_reasoning
            self._text += text.encode()
            self._offsets.append(len(self._text))

    def end(self, name: str, data: object) -> None:
        self.final = name, data
        self.continuation = self.stream = None

    def event(self, number: int) -> bytes:
        if self.final is not None and number == self.last_id:
            return _json.event(self.final[1], self.final[0], number)
        text = self._text[self._offsets[number - 1] : self._offsets[number]].decode()
        return _json.event(
            {"text": text}, "reasoning" if number <= self._num_reasoning else None, number
        )

    def let_go_of_stream(self) -> None:
        if self.stream is not None:
            self.continuation, self.stream = self.stream.continuation(), None

    def detach(self) -> None:
        """Cancel the attachment without waiting for it, since it may be stuck in a send."""
        self.let_go_of_stream()
        if self.attachment is not None:
            self.attachment.cancel()
            self.attachment = None


class Transcripts:
    """The one table. It is a single reservation, so it can take at most half of the buffers."""

    def __init__(self, runtime: Runtime) -> None:
        self._lifetime = ExitStack()  # That of the table: at no size, there is nothing to return.
        self._reservation = self._lifetime.enter_context(runtime.reserve(0))
        self._size = 0
        self._all: dict[str, Transcript] = {}
        self._unattached: OrderedDict[str, float] = OrderedDict()  # To when each expires.

    def add(self, transcript: Transcript) -> str:
        self.expire()
        self._charge(transcript, transcript.size_bytes)
        key = secrets.token_urlsafe(24)
        self._all[key] = transcript
        self._unattached[key] = trio.current_time() + KEEP_SECONDS
        return key

    def find(self, key: str) -> Transcript:
        self.expire()
        if key not in self._all:
            message = f"no such stream; one is kept for {KEEP_SECONDS} s after its last connection"
            raise Refusal(404, "stream_not_found", message)
        return self._all[key]

    def remove(self, key: str) -> None:
        transcript = self._all.pop(key)
        self._unattached.pop(key, None)
        transcript.detach()
        self._charge(transcript, 0)

    @contextmanager
    def attach(self, key: str) -> Iterator[trio.CancelScope]:
        """Run the block until it ends, another attaches, or the transcript is removed."""
        transcript = self.find(key)
        transcript.detach()
        self._unattached.pop(key, None)
        with trio.CancelScope() as scope:
            transcript.attachment = scope
            try:
                yield scope
            finally:
                if transcript.attachment is scope:
                    transcript.attachment = None
                    transcript.let_go_of_stream()
                    self._keep(key, transcript)

    def expire(self) -> None:
        while next(iter(self._unattached.values()), math.inf) <= trio.current_time():
            self.remove(next(iter(self._unattached)))

    def _keep(self, key: str, transcript: Transcript) -> None:
        """What it grew by was counted as the request's until now."""
        self._unattached[key] = trio.current_time() + KEEP_SECONDS
        while key in self._all:
            try:
                self._charge(transcript, transcript.size_bytes)
                return
            except OverloadedError:
                self.remove(next(iter(self._unattached)))

    def _charge(self, transcript: Transcript, size: int) -> None:
        total = self._size + size - transcript.charged_bytes
        self._reservation.resize(total)
        self._size, transcript.charged_bytes = total, size
