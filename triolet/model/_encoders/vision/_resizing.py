"""Resizes an image to just the pixels that Pillow gives, but in pieces with pauses between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from PIL import Image

PIXEL_BYTES = 4  # Pillow pads the three colours.
PIECE_PIXELS = 1 << 19
_TABLE_BYTES = 128  # Of a filter's weights, for each pixel along the side that is being resized.


class Size(NamedTuple):
    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height


def resize(image: Image.Image, size: Size, method: int, pause: Callable[[], None]) -> Image.Image:
    """The result is *image* itself if that has the size already."""
    for step in _halfway(Size(*image.size), size), size:
        if step != image.size:
            image = _resize_one_side(image, step, method, pause)
    return image


def count_bytes(source: Size, target: Size) -> int:
    """Return the most that `resize` takes beside its source and its result."""
    return bound_bytes(_halfway(source, target).area, max(*source, *target))


def bound_bytes(halfway_pixels: int, longest_side: int) -> int:
    return PIXEL_BYTES * (halfway_pixels + 2 * PIECE_PIXELS) + _TABLE_BYTES * longest_side


def _halfway(source: Size, target: Size) -> Size:
    """Pillow resizes one side and then the other. It rounds in between, so the order matters."""
    lost_width, lost_height = source.width - target.width, source.height - target.height
    if lost_height > max(0, 2 * lost_width):
        return Size(source.width, target.height)
    return Size(target.width, source.height)


def _resize_one_side(
    image: Image.Image, size: Size, method: int, pause: Callable[[], None]
) -> Image.Image:
    """Go through bands that run along the side that changes. No band affects another."""
    result = Image.new("RGB", size, None)
    by_rows = size.height == image.height
    lengths = (image.width, size.width) if by_rows else (image.height, size.height)
    count, step = size.height if by_rows else size.width, max(1, PIECE_PIXELS // max(lengths))
    for start in range(0, count, step):
        pause()
        stop = min(start + step, count)
        if by_rows:
            band = image.crop((0, start, image.width, stop))
            result.paste(band.resize((size.width, band.height), method), (0, start))
        else:
            band = image.crop((start, 0, stop, image.height))
            result.paste(band.resize((band.width, size.height), method), (start, 0))
    return result
