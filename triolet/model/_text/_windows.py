"""Tokenizes long text a window at a time, and gets the tokens that the whole text would have.

The library takes some hundred bytes for each byte of text, and can't be interrupted. So it is only
given a few thousand characters. Neighbouring windows overlap around an *anchor*, a character that
is not white space. Each may be wrong near its own edge, but if both have the same tokens at the
anchor, then the first is right up to there and the second from there on. If they differ, a later
anchor is tried, with more overlap.
That is exact for BPE. A unigram model may break a tie in another way, in a very long word.

An anchor is never white space, because how a run of that is split depends on how the run ends.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import attrs
import tokenizers

from triolet._errors import RequestTooLargeError
from triolet._protocol import Allowance

STRIDE = 2048  # Characters from one anchor to the next.
FIRST_REACH = 96  # How far a window goes past its anchors, until that proves too little.
LONGEST_RUN = 24_576  # Of characters with no place to cut.
BYTES_PER_BYTE = 400  # The most that the library was seen to take is 330.
_WIDEST = LONGEST_RUN + 3 * STRIDE
_COMPARED = 8  # Characters on either side of an anchor.
_VISIBLE = re.compile(r"\S")


@attrs.frozen
class _Window:
    """The tokens of ``text[start:end]``."""

    start: int
    end: int
    encoding: tokenizers.Encoding

    def token_at(self, position: int) -> int | None:
        """Return the index of the first token that covers this character of the text."""
        index: int | None = self.encoding.char_to_token(position - self.start)
        return index

    def span_of(self, index: int) -> tuple[int, int]:
        start, end = self.encoding.token_to_chars(index) or (0, 0)
        return self.start + start, self.start + end

    def around(self, anchor: int) -> list[tuple[int, int]]:
        """Return where the tokens near an anchor start and end."""
        near = range(max(self.start, anchor - _COMPARED), anchor + _COMPARED)
        return [self.span_of(i) for i in map(self.token_at, near) if i is not None]

    def has_true_place(self, index: int, text: str) -> bool:
        """Where the library drops a character, it puts the rest of that word's tokens too early.

        That leaves the word's last characters with no token.
        """
        word = self.encoding.token_to_word(index)
        _, end = (word is not None and self.encoding.word_to_chars(word)) or (0, 0)
        after = _VISIBLE.search(text, self.start + end, self.end)
        return after is None or self.token_at(after.start()) is not None


class WindowedEncoder:
    """Tokenizes one text. Its memory is that of its largest window."""

    def __init__(
        self, inner: tokenizers.Tokenizer, text: str, param: str, allowance: Allowance
    ) -> None:
        self._inner, self._text, self._param, self._allowance = inner, text, param, allowance
        self._largest = 0

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the tokens in runs, with no start or end token added."""
        text = self._text
        if len(text) <= STRIDE:
            self._prepare(text)
            # The batch calls release the GIL, and the single one doesn't.
            yield self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids
            return
        anchor, reach = self._anchor_from(STRIDE), FIRST_REACH
        window, first = self._encode(0, anchor + reach), 0
        while window.end < len(text):
            next_anchor = self._anchor_from(anchor + STRIDE)
            if seam := self._find_seam(window, anchor, next_anchor, reach):
                last, following, next_first = seam
                yield window.encoding.ids[first:last]
                window, first, anchor, reach = following, next_first, next_anchor, FIRST_REACH
            else:
                anchor, reach = self._anchor_from(anchor + reach + 1), 2 * reach
                window = self._encode(window.start, anchor + reach)
        yield window.encoding.ids[first:]

    def _find_seam(
        self, window: _Window, anchor: int, next_anchor: int, reach: int
    ) -> tuple[int, _Window, int] | None:
        """If the next window agrees with this one, return it between the anchor's two indices."""
        start = max(window.start, anchor - reach)
        if (index := window.token_at(start)) is not None:
            start = window.span_of(index)[0]  # In a run of one letter, only this keeps in step.
        following = self._encode(start, next_anchor + FIRST_REACH)
        last, first = window.token_at(anchor), following.token_at(anchor)
        if last is None or first is None or window.around(anchor) != following.around(anchor):
            return None
        is_same = window.encoding.ids[last] == following.encoding.ids[first]
        is_placed = window.has_true_place(last, self._text)
        if is_same and is_placed and following.has_true_place(first, self._text):
            return last, following, first
        return None

    def _anchor_from(self, position: int) -> int:
        """Find the next anchor, or else the end of the text or of what a window could hold."""
        end = min(position + _WIDEST, len(self._text))
        found = _VISIBLE.search(self._text, position, end)
        return found.start() if found else end

    def _encode(self, start: int, end: int) -> _Window:
        end = min(end, len(self._text))
        if end - start > _WIDEST:
            raise RequestTooLargeError(
                "the text has a run of white space, or of other characters that can't be tokenized "
                f"in parts, after character {start}; the limit for such a run is {LONGEST_RUN}",
                self._param,
            )
        self._prepare(piece := self._text[start:end])
        return _Window(start, end, self._inner.encode_batch([piece], add_special_tokens=False)[0])

    def _prepare(self, piece: str) -> None:
        size = BYTES_PER_BYTE * len(piece.encode())
        self._allowance.reserve(max(0, size - self._largest))
        self._largest = max(self._largest, size)
        self._allowance.pause()
