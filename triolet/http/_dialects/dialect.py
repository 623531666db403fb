"""What a dialect is: a way to read requests, and a way to write replies and errors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import attrs

from triolet import Chunk, InvalidRequestError, Stream
from triolet.http._problems import Problem


@attrs.frozen
class TranslatedRequest:
    """A client's request, as the arguments of `Runtime.stream`."""

    prompt: Any
    options: dict[str, Any]
    streamed: bool
    aliases: dict[str, str]  # For an option that the client sent under another name, that name.
    left_out: list[str] = attrs.field(factory=list)  # The types of what the model won't be shown.
    lists: dict[str, str] = attrs.field(factory=dict)  # Aliases that also hold for each entry.
    images: list[str] = attrs.field(factory=list, repr=False)  # The data of those in the prompt.

    @property
    def image_bytes(self) -> int:
        return sum(map(len, self.images))

    @contextmanager
    def in_clients_terms(self) -> Iterator[None]:
        """Make errors name the field that the client sent."""
        try:
            yield
        except InvalidRequestError as error:
            param = error.param or ""
            start, *rest = re.split(r"(?<=\])\.", param)  # The rest is of the translated message.
            if rest and f"{start}.{rest[0]}" in self.aliases:  # An image has an alias of its own.
                start = f"{start}.{rest[0]}"
            listed, bracket, index = start.partition("[")
            if (alias := self.aliases.get(start)) is None and listed in self.lists:
                alias = self.lists[listed] + bracket + index
            if alias is None:
                raise
            raise type(error)(str(error).replace(param, alias, 1), alias) from None


class Writer(Protocol):
    """Writes one reply in a dialect's wire format."""

    def whole(self, stream: Stream) -> object:
        """The body of an unstreamed reply, for `_json.pieces`."""

    def events(self, stream: Stream, chunks: Sequence[Chunk]) -> Iterator[bytes]:
        """The events for these chunks and, after the last chunk, those that end the stream."""

    def heartbeat(self) -> bytes:
        """What to send after some seconds of silence. Many clients only count real events."""

    def error_body(self, problem: Problem) -> object:
        """The body of an error response, for when nothing has been sent yet."""

    def error_event(self, problem: Problem) -> bytes:
        """The events that end a stream early."""
