"""What is kept of a browser's reply between connections: its events, and where to carry on."""

from __future__ import annotations

import math
import secrets
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import attrs
import trio

from triolet import Continuation, OverloadedError, Reservation, Runtime, Stream
from triolet.http import _json
from triolet.http._problems import Refusal

KEEP_SECONDS = 60
ENTRY_BYTES = 12 * 1024  # A transcript's own objects, and the task that owns it, which is more.


@attrs.define(eq=False)
class Transcript:
    """Holds a reply's events, numbered from 1. All but the final one are text or reasoning."""

    continuation: Continuation | None
    timeout: float | None
    deadline: float | None = None  # Runs from the first attachment.
    cached_tokens: int | None = None  # Of the first attachment; later ones find their own work.
    final: tuple[str, object] | None = None
    attachment: trio.CancelScope | None = None
    stream: Stream | None = None  # The attachment's, whose chunks taken so far are all in here.
    lifetime: trio.CancelScope = attrs.field(factory=trio.CancelScope)  # That of its owner.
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
    """Finds transcripts by their keys. Together they take at most half of the request buffers.

    Each has a task of its own, in the runtime's nursery, which holds its place here and its memory.
    A transcript expires, or is deleted, by that task being cancelled.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._by_key: dict[str, Transcript] = {}
        # Each one's reservation and the size of that, with the longest unattached first.
        self._charges: dict[Transcript, tuple[Reservation, int]] = {}
        self._spare_bytes = runtime.limits.buffer_bytes // 2

    async def add(self, transcript: Transcript) -> str:
        """Keep the transcript for `KEEP_SECONDS`, and return its key."""
        key = secrets.token_urlsafe(24)
        await self._runtime.start_task(self._own, key, transcript)
        return key

    def find(self, key: str) -> Transcript:
        transcript = self._by_key.get(key)
        if transcript is None or transcript.lifetime.cancel_called:
            message = f"no such stream; one is kept for {KEEP_SECONDS} s after its last connection"
            raise Refusal(404, "stream_not_found", message)
        return transcript

    def forget(self, transcript: Transcript) -> None:
        transcript.detach()
        transcript.lifetime.cancel()

    @contextmanager
    def attach(self, transcript: Transcript) -> Iterator[trio.CancelScope]:
        """Run the ``with`` until it ends, another attaches, or the transcript is forgotten."""
        transcript.detach()
        transcript.lifetime.deadline = math.inf
        with trio.CancelScope() as scope:
            transcript.attachment = scope
            try:
                yield scope
            finally:
                if transcript.attachment is scope:
                    transcript.attachment = None
                    transcript.let_go_of_stream()
                    self._keep(transcript)

    async def _own(
        self, key: str, transcript: Transcript, task_status: trio.TaskStatus[None]
    ) -> None:
        if (size := transcript.size_bytes) > self._spare_bytes:
            raise OverloadedError(
                "the streams that wait for their browsers have all the memory that they may take; "
                "retry shortly, or raise --memory-budget"
            )
        transcript.lifetime.deadline = trio.current_time() + KEEP_SECONDS
        with self._runtime.reserve(size) as reservation, transcript.lifetime:
            self._by_key[key], self._charges[transcript] = transcript, (reservation, size)
            self._spare_bytes -= size
            try:
                task_status.started()
                await trio.sleep_forever()
            finally:
                del self._by_key[key]
                self._spare_bytes += self._charges.pop(transcript)[1]

    def _keep(self, transcript: Transcript) -> None:
        """Count what it has grown by, which was its request's memory until a moment ago."""
        if transcript not in self._charges:
            return
        transcript.lifetime.deadline = trio.current_time() + KEEP_SECONDS
        reservation, size_before = self._charges[transcript]
        try:
            reservation.resize(size := transcript.size_bytes)
        except OverloadedError:  # Others have the memory, so dropping more streams would not help.
            self.forget(transcript)
            return
        del self._charges[transcript]
        self._charges[transcript] = reservation, size
        self._spare_bytes -= size - size_before
        excess = -self._spare_bytes
        for oldest, (_, size) in self._charges.items():
            if excess <= 0:
                break
            if oldest.attachment is None:
                self.forget(oldest)
                excess -= size
