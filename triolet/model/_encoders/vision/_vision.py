"""Takes an image file to the items of a tower."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import attrs
import numpy as np
from PIL import Image

from triolet._errors import InvalidRequestError
from triolet._protocol import Allowance, ImageFile, ImageLayout
from triolet.model._encoders.vision import _files, _resizing
from triolet.model._encoders.vision._resizing import PIXEL_BYTES, Size
from triolet.model._encoders.vision.towers._family import Family, Pixels, TowerShape, View
from triolet.model._encoders.vision.towers._tower import Tower


@attrs.frozen(eq=False)
class LoadedVision:
    """The `Vision` of every family."""

    _family: Family
    tower: Tower
    identity: bytes

    @property
    def max_image_tokens(self) -> int:
        return self._family.shape.max_image_tokens

    @property
    def chore_bytes(self) -> int:
        return count_chore_bytes(self._family.shape)

    @property
    def image_bytes(self) -> int:
        return count_image_bytes(self._family.shape)

    def open(self, image: object, param: str, allowance: Allowance) -> ImageFile:
        return _files.open_image(image, param, allowance)

    def lay_out(self, file: ImageFile, param: str) -> ImageLayout:
        return self._family.lay_out(self._plan(file, param))

    def check(self, file: ImageFile, param: str, allowance: Allowance) -> None:
        self._plan(file, param)
        _files.check(file, param, allowance)

    def cut(self, file: ImageFile, param: str, allowance: Allowance) -> list[Pixels]:
        views, items = self._plan(file, param), list[Pixels]()
        cutting_bytes = _count_cutting_bytes(Size(file.width, file.height), views)
        image = _files.decode(file, param, allowance, then_bytes=cutting_bytes)
        for view in views:
            method = self._family.processor.resample
            image = _resizing.resize(image, view.size, method, allowance.pause)
            if view.tile:
                num_tokens = math.prod(side // self._family.shape.token_side for side in view.tile)
                items += (
                    Pixels(it, num_tokens) for it in _tiles(image, view.tile, allowance.pause)
                )
        return items

    def _plan(self, file: ImageFile, param: str) -> list[View]:
        try:
            return self._family.plan(Size(file.width, file.height))
        except ValueError as error:
            raise InvalidRequestError(
                f"{param} has {file.width} x {file.height} pixels, but for this model {error}; "
                "crop or pad it",
                param,
            ) from None


def count_image_bytes(shape: TowerShape) -> int:
    return _count_item_bytes(shape) + 4 * shape.max_tile_tokens * shape.outputs


def count_chore_bytes(shape: TowerShape) -> int:
    """Bound `_count_cutting_bytes` for all images, or what decoding takes if that is more.

    An image that has been resized along one side has about the geometric mean of the two areas.
    It has more where a short side is rounded up, which is to one position at most.
    """
    source, view = _files.MAX_PIXELS, shape.max_view_pixels
    halfway = max(view, math.isqrt(source * view)) + shape.token_side * _files.MAX_SIDE
    resizing = _resizing.bound_bytes(halfway, max(_files.MAX_SIDE, view // shape.token_side))
    cutting = 2 * PIXEL_BYTES * view + resizing + _count_item_bytes(shape)
    return max(_files.DECODE_BYTES, PIXEL_BYTES * source + cutting)


def _count_item_bytes(shape: TowerShape) -> int:
    return 3 * shape.max_image_tokens * shape.token_pixels


def _count_cutting_bytes(source: Size, views: list[View]) -> int:
    """Two views are held at a time. The decoded image has been counted already."""
    most = held = items = 0
    for view in views:
        made = PIXEL_BYTES * view.size.area
        most = max(most, held + made + _resizing.count_bytes(source, view.size))
        items += 3 * view.size.area if view.tile else 0
        source, held = view.size, made
    return most + items


def _tiles(image: Image.Image, tile: Size, pause: Callable[[], None]) -> Iterator[np.ndarray]:
    lines = max(1, _resizing.PIECE_PIXELS // 4 // tile.width)  # Each piece is copied a few times.
    for top in range(0, image.height, tile.height):
        for left in range(0, image.width, tile.width):
            values = np.empty((tile.height, tile.width, 3), np.uint8)
            for start in range(0, tile.height, lines):
                pause()
                stop = min(start + lines, tile.height)
                piece = image.crop((left, top + start, left + tile.width, top + stop))
                values[start:stop] = np.asarray(piece)
            yield values
