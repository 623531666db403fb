"""The forms in which a message may bring an image, and how each becomes a file's bytes."""

from __future__ import annotations

import binascii
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from triolet._checks import check_text, describe
from triolet._errors import InvalidRequestError
from triolet._protocol import Allowance, ImageFile
from triolet._units import MIB, format_size

MAX_FILE_BYTES = 64 * MIB  # The largest PIL image makes a file of 48, which a transcript keeps.

_DATA_URL = re.compile(r"\s{0,8}data:[^,]{0,200}; ?base64,", re.IGNORECASE)
_SLICE = 256 * 1024  # Characters of base64 that are decoded at a time.
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@attrs.frozen
class Base64:
    """A text that has base64 from `start` on. Cutting off what comes before would copy it."""

    text: str = attrs.field(repr=False)
    start: int = 0


@attrs.frozen(eq=False)
class ImagePart:
    """An image of a message, of which nothing has been read yet."""

    param: str  # What an error blames.
    given: object = attrs.field(repr=False)  # The part as the caller wrote it.
    _source: object = attrs.field(repr=False)  # `Base64`, bytes, a path or a PIL image.

    def load(self, allowance: Allowance) -> object:
        """Return the file's bytes, or else the object that the caller gave."""
        if isinstance(self._source, Base64):
            return self._decode(self._source, allowance)
        if isinstance(self._source, os.PathLike):
            return self._read(Path(self._source), allowance)
        if isinstance(self._source, bytes | bytearray | memoryview):
            self._reserve(memoryview(self._source).nbytes, allowance)
            return bytes(self._source)
        return self._source

    def _decode(self, source: Base64, allowance: Allowance) -> bytes:
        """Line breaks, missing padding and the alphabet for URLs are all common."""
        size = (len(source.text) - source.start) * 3 // 4
        self._reserve(size, allowance)
        allowance.reserve(size + 4 * _SLICE)  # For the pieces, until they are joined.
        pieces, rest = [], b""
        try:
            for start in range(source.start, len(source.text), _SLICE):
                allowance.pause()
                text = source.text[start : start + _SLICE].encode("ascii")
                rest += text.translate(_URL_SAFE, b" \t\r\n")
                whole = len(rest) - len(rest) % 4
                pieces.append(binascii.a2b_base64(rest[:whole], strict_mode=True))
                rest = rest[whole:]
            pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
        except (UnicodeError, binascii.Error):
            first = ascii(source.text[source.start : source.start + 16])
            message = f"{self.param} is not valid base64; its data begins with {first}"
            raise InvalidRequestError(message, self.param) from None
        return b"".join(pieces)

    def _read(self, path: Path, allowance: Allowance) -> bytes:
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):  # A pipe or a device may never end.
                raise InvalidRequestError(f"{self.param}: {path} is not a file", self.param)
            self._reserve(status.st_size, allowance)
            with path.open("rb") as file:
                return file.read(status.st_size)
        except OSError as error:
            message = f"{self.param}: can't read {path} ({error.strerror})"
            raise InvalidRequestError(message, self.param) from None

    def _reserve(self, size: int, allowance: Allowance) -> None:
        if size > MAX_FILE_BYTES:
            raise InvalidRequestError(
                f"{self.param} is a file of {format_size(size)}, and the limit is "
                f"{format_size(MAX_FILE_BYTES)}; scale it down, or save it as a JPEG",
                self.param,
            )
        allowance.reserve(size)


def find_image(name: str, part: object) -> ImagePart | None:
    """Return the image that a part of a message is, or None if it is something else."""
    if not isinstance(part, Mapping):
        return ImagePart(name, part, part) if _is_python_image(part) else None
    if part.get("type") == "image_url":
        link = part.get("image_url")
        return ImagePart(
            name, part, _data_url(name, link.get("url") if isinstance(link, Mapping) else link)
        )
    if part.get("type") != "image":
        return None
    if isinstance(file := part.get("image"), ImageFile):  # As a conversation keeps it.
        return ImagePart(name, part, file.data)
    if "base64" in part:
        return ImagePart(name, part, Base64(check_text(f"{name}.base64", part["base64"])))
    image = next((part[key] for key in ("image", "url", "path") if key in part), None)
    return ImagePart(name, part, image if _is_python_image(image) else _data_url(name, image))


def as_json_part(data: bytes, media_type: str) -> dict[str, Any]:
    """Return the part that OpenAI's API would take for this file."""
    text = binascii.b2a_base64(data, newline=False).decode()
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{text}"}}


def _is_python_image(value: object) -> bool:
    """No value of JSON is one of these, so no client can have a file opened."""
    is_pil_image = hasattr(value, "getbands")  # Which spares a text model the import of Pillow.
    return is_pil_image or isinstance(value, bytes | bytearray | memoryview | os.PathLike)


def _data_url(name: str, url: object) -> Base64:
    if isinstance(url, str) and (found := _DATA_URL.match(url)):
        return Base64(url, found.end())
    raise InvalidRequestError(
        f"{name} has {describe(url)} for an image, but no URL is fetched and no file is opened by "
        "its name; send the data, as in data:image/jpeg;base64,... (in Python also bytes, a "
        "pathlib.Path or a PIL image)",
        name,
    )
