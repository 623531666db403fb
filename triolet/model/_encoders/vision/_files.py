"""Checks and decodes image files, within stated limits and an allowance of memory."""

from __future__ import annotations

import contextlib
import io
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from math import ceil

import PIL
from PIL import Image
from PIL.ImageFile import ImageFile as LazyImage

from triolet._errors import InvalidRequestError
from triolet._protocol import Allowance, ImageFile
from triolet.model._encoders.vision._formats import (
    READABLE,
    Picture,
    Source,
    exif_orientation,
    identify,
)
from triolet.model._encoders.vision._pixels import as_shown, upright_size

MAX_PIXELS = 4096 * 4096  # As decoded. A JPEG with more is decoded at 1/2, 1/4 or 1/8 of its size.
MAX_SIDE = 65535
DECODE_BYTES = 176 * 2**20  # The most that any function here reserves for itself.
# For the keys of cached blocks. Raise the number with any change to the pixels that a file gives.
DECODER_IDENTITY = f"1, Pillow {PIL.__version__}"

_HEADER_BYTES = 2**21  # Enough for the header of nearly any file, with its color profile.
_STRIP_BYTES = 12 * 2**20  # For a decoder's rows, a color transform, and the strips of `as_shown`.
_PIECE_PIXELS = 2**17  # About this many are decoded between two pauses.
_JPEG_SCALES = (1, 2, 4, 8)  # Its decoder can divide the sides by any of these.

_loading = threading.Lock()  # Two requests may share a PIL image that is yet to read its file.


def open_image(image: object, param: str, allowance: Allowance) -> ImageFile:
    """Check the header of a file's bytes, or make a lossless file of a PIL image.

    The size that is returned is that of the image which `decode` gives.

    Raises:
        InvalidRequestError: If it is no image, or is past a limit. The error blames *param*.
    """
    if isinstance(image, Image.Image):
        return _make_file(image, _Reading(param, allowance))
    if not isinstance(image, bytes):
        raise InvalidRequestError(
            f"{param} must be an image file or a PIL image, but is {type(image).__name__}", param
        )
    reading = _Reading(param, allowance)
    with reading.guard():
        picture, _ = _open(image, reading, _JPEG_SCALES)
        width, height = upright_size(picture.size, picture.orientation())
        return ImageFile(image, width, height, media_type=f"image/{picture.format}".lower())


def check(file: ImageFile, param: str, allowance: Allowance) -> None:
    """Raise the error that `decode` would, at less cost: no picture is made for anyone to see."""
    reading = _Reading(param, allowance)
    with reading.guard():
        # A JPEG is read to its end at any scale.
        _load(file.data, reading, _JPEG_SCALES[::-1]).close()


def decode(file: ImageFile, param: str, allowance: Allowance, then_bytes: int = 0) -> Image.Image:
    """Return the picture, or the first frame of an animation, upright and in RGB.

    Args:
        then_bytes: What the caller will take beside the picture. It is reserved too, as far as
            the memory that decoding has freed by then does not cover it.

    Raises:
        InvalidRequestError: If the file is damaged or cut short. The error blames *param*.
    """
    reading = _Reading(param, allowance)
    with reading.guard():
        picture = _load(file.data, reading, _JPEG_SCALES)
        shown = as_shown(picture, picture.orientation(), reading)
    picture.close()
    allowance.reserve(max(0, 4 * shown.width * shown.height + then_bytes - reading.reserved))
    return shown


def _load(data: bytes, reading: _Reading, jpeg_scales: Sequence[int]) -> Picture:
    picture, needed = _open(data, reading, jpeg_scales)
    reading.reserve(needed)
    pieces = 1 + picture.width * picture.height // _PIECE_PIXELS
    picture.decodermaxblock = min(max(len(data) // pieces, 256), 2**16)
    picture.load()
    return picture


def _open(data: bytes, reading: _Reading, jpeg_scales: Sequence[int]) -> tuple[Picture, int]:
    """Read and check the header. Also return how many more bytes it takes to decode the file.

    A JPEG gets the first of *jpeg_scales* at which it is within the limits.
    """
    format = identify(data)
    if format is None or format.open is None:
        what = f"a file of the type {format.name}" if format else "not an image of a known format"
        raise reading.refusal(f"is {what if data else 'an empty file'}; send one of {READABLE}")
    reading.kind = f"{format.name} file"
    source = Source(data, reading, reading.reserve)
    picture = format.open(source)
    source.in_header = False

    width, height = picture.size
    scales = jpeg_scales if picture.format == "JPEG" else (1,)
    for scale in (each for each in scales if each <= min(width, height)):
        pixels = ceil(width / scale) * ceil(height / scale)
        # The decoder's own memory is free again by the time that the upright copy is made.
        needed = 4 * pixels + max(picture.working_bytes(), 4 * pixels) + _STRIP_BYTES
        if pixels <= MAX_PIXELS and reading.used + needed <= DECODE_BYTES:
            picture.draft(None, (width // scale, height // scale))
            _check_size(picture, reading)
            return picture, needed
    if picture.info.get("progressive"):
        reading.kind = "progressive JPEG file"
    else:
        _check_size(picture, reading)
    raise reading.refusal(
        f"has {width} x {height} pixels, and this {reading.kind} would take more than the limit of "
        f"{DECODE_BYTES >> 20} MiB to decode; scale it down, or save it as a baseline JPEG"
    )


def _check_size(image: Image.Image, reading: _Reading) -> None:
    width, height = image.size
    if width * height == 0:
        raise reading.refusal("has no pixels")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise reading.too_many_pixels(f"{width} x {height}")


def _make_file(image: Image.Image, reading: _Reading) -> ImageFile:
    """Write the image as a BMP file, which is the quickest to write and to read."""
    _check_size(image, reading)
    with reading.guard():
        reading.reserve(8 * image.width * image.height + _STRIP_BYTES)
        with _loading:
            if isinstance(image, LazyImage) and image.tile and image.fp is None:
                raise reading.refusal(
                    "is a PIL image whose file was closed before its pixels were read; call its "
                    "load() while the file is open, or give the file's path"
                )
            image.load()
        shown = as_shown(image, exif_orientation(image.info.get("exif")), reading)
        file = _Sink(reading)
        shown.save(file, "BMP")
    return ImageFile(file.getvalue(), *shown.size, media_type="image/bmp")


class _Sink(io.BytesIO):
    def __init__(self, allowance: Allowance) -> None:
        super().__init__()
        self._allowance = allowance

    def write(self, piece: bytes, /) -> int:  # type: ignore[override]
        self._allowance.pause()
        return super().write(piece)


class _Interrupted(BaseException):
    """Carries an error through Pillow, which catches and replaces many kinds of exception."""

    def take(self) -> Exception:
        """Hand the error over. A cycle between the two would keep the picture in memory."""
        error: Exception = self.args[0]
        self.args, self.__context__ = (), None
        return error


class _Reading:
    """One call's dealings with Pillow. It is the allowance for the code inside `guard`."""

    def __init__(self, param: str, allowance: Allowance) -> None:
        self.kind = "PIL image"
        self.used = 0
        self.reserved = 0
        self._param = param
        self._allowance = allowance

    def reserve(self, size: int) -> None:
        self.used += size
        with _passing_through():
            if self.used > DECODE_BYTES:
                raise self.refusal(f"would take more than {DECODE_BYTES >> 20} MiB to read")
            if self.used > self.reserved:  # Some is taken ahead, as a header has many small reads.
                more = min(self.used + _HEADER_BYTES, DECODE_BYTES) - self.reserved
                self._allowance.reserve(more)
                self.reserved += more

    def pause(self) -> None:
        with _passing_through():
            self._allowance.pause()

    def refusal(self, predicate: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self._param} {predicate}", self._param)

    def too_many_pixels(self, count: str) -> InvalidRequestError:
        return self.refusal(
            f"has {count} pixels, but the limit is {MAX_PIXELS:,} in all and {MAX_SIDE:,} on a "
            "side; scale it down (a JPEG file may have 64 times as many)"
        )

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Turn whatever Pillow raises into a refusal, and silence its warnings."""
        _PillowWarning.ignore()
        token = _is_guarded.set(True)
        try:
            yield
        except _Interrupted as interrupted:
            raise interrupted.take() from None
        except InvalidRequestError:
            raise
        except Image.DecompressionBombError:
            raise self.too_many_pixels("too many") from None
        except Exception as error:
            raise self.refusal(
                f"is damaged, cut short or a rare kind of {self.kind}: {error!s:.200}"
            ) from None
        finally:
            _is_guarded.reset(token)


@contextlib.contextmanager
def _passing_through() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Interrupted(error) from None


_is_guarded = ContextVar("is_guarded", default=False)


class _MatchesWhileGuarded(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_guarded.get()


class _PillowWarning(Warning, metaclass=_MatchesWhileGuarded):
    """Stands for every warning inside `_Reading.guard`, and for none elsewhere.

    Python remembers each distinct warning for ever, and one damaged file can cause thousands.
    `warnings.catch_warnings` is not safe with threads, and a plain filter would also hide the
    warnings of the program that embeds the runtime.
    """

    @classmethod
    def ignore(cls) -> None:
        if not warnings.filters or warnings.filters[0][2] is not cls:
            warnings.simplefilter("ignore", cls)
