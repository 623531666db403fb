"""JSON in, within limits on what parsing may cost; JSON and events out."""

from __future__ import annotations

import codecs
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import trio

from triolet import InvalidRequestError
from triolet._units import MIB

MAX_DEPTH = 64
MAX_WEIGHT = 400_000  # A value weighs 1, and a string, list or object 2 more.
WEIGHT_BYTES = 80  # What a unit can take once parsed, with the copies that checking it makes.
COMMENT = b": waiting\n\n"  # In a stream of events, it only shows that the server is there.
_SLICE = 32 * 1024
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def dump(value: object) -> bytes:
    """ASCII only, since some clients split lines at U+2028."""
    return _encode(value).encode()


def pieces(value: object) -> Iterator[bytes]:
    """As `dump`, where an iterator stands for a list too long to build or to write at once."""
    try:
        yield dump(value)
        return
    except TypeError:
        if not isinstance(value, dict | list | Iterator):
            raise
    yield b"{" if isinstance(value, dict) else b"["
    for index, item in enumerate(value):
        comma = b"," if index else b""
        yield comma + dump(item) + b":" if isinstance(value, dict) else comma
        yield from pieces(value[item] if isinstance(value, dict) else item)
    yield b"}" if isinstance(value, dict) else b"]"


def long_event(data: object) -> Iterator[bytes]:
    yield b"data: "
    yield from pieces(data)
    yield b"\n\n"


def event(data: object, name: str | None = None, number: int | None = None) -> bytes:
    head = "" if number is None else f"id: {number}\n"
    head += "" if name is None else f"event: {name}\n"
    return f"{head}data: {_encode(data)}\n\n".encode()


def to_utf8(body: bytes) -> bytes:
    """Windows tools save JSON as UTF-16, or with a byte-order mark."""
    encoding = json.detect_encoding(body)
    if encoding.startswith("utf-8"):
        return body.removeprefix(codecs.BOM_UTF8)
    try:
        return body.decode(encoding).encode()
    except UnicodeError as error:
        raise InvalidRequestError(f"the body is not valid {encoding}: {error}") from None


async def weigh(body: bytes, most: int) -> int:
    """Measure the structure a slice at a time, since parsing it can't be interrupted."""
    count = depth = 0
    in_string = escaped = False
    for start in range(0, len(body), _SLICE):
        if start:
            await trio.lowlevel.checkpoint()
        piece = body[start + escaped : start + _SLICE].replace(b"\\\\", b"")
        escaped = piece.endswith(b"\\")
        parts = piece.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE).split(b'"')
        structure = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        count += len(structure) + len(parts) - 1  # Commas, brackets and quotes.
        if count > most:
            raise InvalidRequestError(
                "the body has too many JSON values; send fewer prompts at a time"
            )
        changes = map(_DEPTH_CHANGE.__getitem__, structure.replace(b",", b""))
        depths = list(itertools.accumulate(changes, initial=depth))
        if max(depths) > MAX_DEPTH:
            raise InvalidRequestError(f"the body's JSON is nested more than {MAX_DEPTH} deep")
        depth = depths[-1]
    return count


async def notice_leaving(size: int) -> None:
    """Pause between two passes over a text of this size, if each takes some milliseconds.

    A bare checkpoint would not do, since a disconnect takes a few rounds of the loop to arrive.
    """
    if size > MIB:
        await trio.sleep(0.001)


async def parse_object(
    body: bytes, object_hook: Callable[[dict[str, Any]], object] | None = None
) -> dict[str, Any]:
    """Parse a body that `weigh` has passed. A field that is null counts as absent."""
    try:
        text = body.decode()
        await notice_leaving(len(body))
        value = json.loads(text, object_hook=object_hook)
    except UnicodeDecodeError as error:
        message = f"the body is not UTF-8: byte {error.start} is 0x{body[error.start]:02x}"
        raise InvalidRequestError(message) from None
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return {name: field for name, field in value.items() if field is not None}
