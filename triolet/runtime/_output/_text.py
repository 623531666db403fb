"""Tokens to text, a piece at a time."""

from __future__ import annotations

import bisect
import codecs
from collections.abc import Callable


class TextDecoder:
    """Holds back half a character, and whatever could still become a stop string."""

    def __init__(
        self,
        token_bytes: Callable[[int], bytes],
        sorted_stops: tuple[str, ...],
        *,
        drops_space: bool = False,
        includes_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        """No stop string is looked for in the text of the first *min_tokens* tokens."""
        self.stopped_at: str | None = None
        self._drops_space = drops_space
        self._includes_stop = includes_stop
        self._num_to_pass = min_tokens
        self._token_bytes = token_bytes
        self._stops = sorted_stops
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def feed(self, token: int | None, *, last: bool = False) -> str:
        """Return the text that is now certain. None stands for a token that has no text."""
        data = b"" if token is None else self._token_bytes(token)
        if self._drops_space and data:
            data, self._drops_space = data.removeprefix(b" "), False
        text = self._held + self._utf8.decode(data, last)
        if self._num_to_pass:
            self._num_to_pass -= 1
            return text
        if not self._stops:
            return text
        matches = [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]
        if matches:
            end, self.stopped_at = min(matches)
            return text[:end] + (self.stopped_at if self._includes_stop else "")
        end = len(text) if last else self._start_of_possible_stop(text)
        self._held = text[end:]
        return text[:end]

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            index = bisect.bisect_left(self._stops, tail)
            if index < len(self._stops) and self._stops[index].startswith(tail):
                return start
        return len(text)
