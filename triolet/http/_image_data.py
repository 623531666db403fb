"""Takes the base64 of images out of a body before the rest is parsed.

Parsing can't be interrupted, and one emoji makes its copy of the whole body four times as large.
Base64 is ASCII and has no structure, so it can be read in slices, and kept at a byte a character.
"""

from __future__ import annotations

import json
import re
import secrets
from typing import Any

import attrs
import trio

# How JPEG, PNG, WebP, GIF and TIFF files begin in base64, of which JSON may escape some characters.
# These count under any media type, since programs often guess that wrong.
_SURE = r'\\?/9j\\?/|_9j_|iVBORw|UklGR[^"]{6,36}XRUJQ|R0lGOD|SUkq|TU0A'
_ANY_TYPE = r'data:[^,"]{0,200},'
# BMP, AVIF and HEIC files begin as others do, so they count only where no type says otherwise.
_LIKELY = r"Qk[0-3]|AAAA"
_NO_TYPE = r"data:(?:application\\?/octet-stream)?;base64,"
IMAGE_START = re.compile(f"data:image|(?:{_ANY_TYPE})?(?:{_SURE})|(?:{_NO_TYPE})?(?:{_LIKELY})")

LEAST_LENGTH = 1024  # A shorter image is left in the text.
_LONG_IMAGE = re.compile(rf'"(?:{IMAGE_START.pattern})[^"]{{{LEAST_LENGTH}}}'.encode())
_SLICE = 256 * 1024


@attrs.define
class ImageData:
    """Holds the strings that were taken out of one body, until the parser puts them back."""

    _strings: list[str] = attrs.field(factory=list)
    # An object with this key stands in for each. No client can guess it.
    _mark: str = attrs.field(factory=lambda: "image" + secrets.token_hex(8))

    @property
    def size(self) -> int:
        return sum(map(len, self._strings))

    async def take_from(self, body: bytearray) -> None:
        """Shorten *body* in place. Nothing but the strings takes more memory than a slice."""
        kept = copied = searched = 0  # What was before `copied` now ends at `kept`.
        while searched < len(body):
            await trio.lowlevel.checkpoint()
            found = _LONG_IMAGE.search(body, searched, searched + _SLICE + 2 * LEAST_LENGTH)
            if found is None:
                searched += _SLICE
                continue
            start, end = found.start(), body.find(b'"', found.end())
            if end < 0:
                break
            is_value = body[max(copied, start - 64) : start].rstrip().endswith(b":")
            if is_value and (string := await _read_ascii(body, start + 1, end)) is not None:
                stand_in = b'{"%b":%d}' % (self._mark.encode(), len(self._strings))
                self._strings.append(string)
                kept = _move(body, copied, start, kept)
                body[kept : kept + len(stand_in)] = stand_in
                kept, copied = kept + len(stand_in), end + 1
            searched = end + 1
        if copied:
            del body[_move(body, copied, len(body), kept) :]

    def put_back(self, parsed: dict[str, Any]) -> object:
        """Serve as the parser's ``object_hook``."""
        return self._strings[parsed[self._mark]] if self._mark in parsed else parsed


def _move(body: bytearray, start: int, end: int, to: int) -> int:
    """Move a range of the body towards its front, and return where it then ends."""
    with memoryview(body) as view:
        view[to : to + end - start] = view[start:end]
    return to + end - start


async def _read_ascii(body: bytearray, start: int, end: int) -> str | None:
    """Return the inside of a JSON string, which is spoilt in *body*, or None if it isn't ASCII."""
    slices, position = [], start
    while position < end:
        stop = min(position + _SLICE, end)
        if stop < end and (escape := body.rfind(b"\\", stop - 6, stop)) >= 0:
            stop = escape
        slices.append(slice(position, stop))
        position = stop
        await trio.lowlevel.checkpoint()
        if _unescape(body[slices[-1]]) is None:
            return None
    if body.find(b"\\", start, end) >= 0:  # PHP, Swift, Java and .NET each escape some of base64.
        end = start
        for each in slices:
            await trio.lowlevel.checkpoint()
            piece = _unescape(body[each]) or b""
            body[end : end + len(piece)] = piece
            end += len(piece)
    with memoryview(body) as view:
        return str(view[start:end], "ascii")


def _unescape(piece: bytearray) -> bytes | None:
    try:
        text: str = json.loads(f'"{piece.decode("ascii")}"')
        return text.encode("ascii")
    except ValueError:
        return None
