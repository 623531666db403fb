"""What a dialect is: a way to read requests, and a way to write replies and errors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import attrs

from triolet import Chunk, InvalidRequestError, Runtime, Stream
from triolet.http._problems import Problem


@attrs.frozen
class TranslatedRequest:
    """A client's request, as the arguments of `Runtime.stream`."""

    prompt: Any
    options: dict[str, Any]
    streamed: bool
    aliases: dict[str, str]  # For an option that the client sent under another name, that name.

    @contextmanager
    def in_clients_terms(self) -> Iterator[None]:
        """Make errors name the field that the client sent."""
        try:
            yield
        except InvalidRequestError as error:
            param = error.param or ""
            start = re.split(r"(?<=\])\.", param)[0]  # What follows is of the translated message.
            if (alias := self.aliases.get(start)) is None:
                raise
            raise InvalidRequestError(str(error).replace(param, alias, 1), alias) from None


class Writer(Protocol):
    """Writes one reply in a dialect's wire format."""

    def whole(self, stream: Stream) -> object:
        """The body of an unstreamed reply, for `_json.pieces`."""

    def events(self, stream: Stream, chunks: Sequence[Chunk]) -> Iterator[bytes]:
        """The events for these chunks and, after the last chunk, those that end the stream."""

    def error_event(self, problem: Problem) -> bytes: ...


@attrs.frozen
class Dialect:
    """The three translations that make up one wire format."""

    read: Callable[[dict[str, Any]], TranslatedRequest]
    make_writer: Callable[[Runtime, str, dict[str, Any]], Writer]  # Also the request's id and body.
    error_body: Callable[[Problem], object] = Problem.to_json
