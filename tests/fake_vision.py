"""A tower whose tiles depend on the image's bytes, for the fake model to see with.

An image is any bytes that don't begin with ``bad``. Its first byte says how many tiles it has, from
1 to 4, so ``b"2..."`` has two. One that contains ``cut`` is damaged, which only decoding finds.
"""

import zlib
from array import array
from contextlib import asynccontextmanager

import attrs
import trio

from tests.fakes import IMAGE, FakeWorker, open_fake_runtime
from triolet import InvalidRequestError
from triolet._protocol import ImageFile, ImageLayout, Tile
from triolet.runtime._encoding._passes import PassRunner
from triolet.runtime._encoding._request import Encoders
from triolet.runtime._engine._worker import ModelThread

NUM_LAYERS = 3


@attrs.frozen
class FakeTile:
    data: bytes
    number: int
    size: int

    def __len__(self):
        return self.size

    @property
    def values(self):
        """The fake model stores these in place of tokens. Floats hold them exactly."""
        seeds = range(self.number * self.size, (self.number + 1) * self.size)
        return [1000 + zlib.crc32(self.data, seed) % 2**20 for seed in seeds]


class FakeVision:
    """It is its own tower.

    Attributes:
        decoded, checked: The bytes of each image that `cut` or `check` was called for.
        encoded: For each pass that has ended, its tile.
        in_layer: If set, it is awaited in each layer, on Trio's thread.
    """

    chore_bytes = image_bytes = 1000
    max_tokens, batch_tokens = 200, 0

    def __init__(self, rows=4, columns=5, identity=b"fake"):
        self.tower, self.identity = self, identity
        self.grid, self.tile_size = (rows, columns), rows * columns
        self.max_image_tokens = 4 * self.tile_size
        self.decoded, self.checked, self.encoded = [], [], []
        self.layers_run, self.in_layer = 0, None
        self._token = trio.lowlevel.current_trio_token()

    def open(self, image, param, allowance):
        if not isinstance(image, bytes) or not image or image.startswith(b"bad"):
            raise InvalidRequestError(f"{param} is not an image", param)
        return ImageFile(image, (image[0] - 1) % 4 + 1, 1, "image/png")

    def lay_out(self, file, param):
        """Each tile comes after a ``|``, and a ``]`` ends the image."""
        tokens = array("i", [ord("|"), *[IMAGE] * self.tile_size] * file.width + [ord("]")])
        starts = range(1, len(tokens) - 1, self.tile_size + 1)
        return ImageLayout(tokens, tuple(Tile(start, *self.grid) for start in starts))

    def check(self, file, param, allowance):
        self.checked.append(file.data)
        if b"cut" in file.data:
            raise InvalidRequestError(f"{param} is damaged", param)

    def cut(self, file, param, allowance):
        self.decoded.append(file.data)
        return self._tiles(file)

    def pass_bytes(self, num_tokens):
        return 1000

    def encode(self, items, pause):
        [tile] = items
        for _ in range(NUM_LAYERS):
            pause()
            self.layers_run += 1
            if self.in_layer:
                trio.from_thread.run(self.in_layer, trio_token=self._token)
        if b"NaN" in tile.data:
            raise FloatingPointError("NaN")
        self.encoded.append(tile)
        return [array("f", tile.values)]

    def seen(self, *parts):
        """What the fake model's blocks hold for a user's message that has these parts."""
        history = list(b"<user>")
        for part in parts:
            if isinstance(part, str):
                history += part.encode()
                continue
            for tile in self._tiles(self.open(part, "", None)):
                history += [ord("|"), *tile.values]
            history.append(ord("]"))
        return history + list(b"<assistant>")

    def _tiles(self, file):
        return [FakeTile(file.data, number, self.tile_size) for number in range(file.width)]


@asynccontextmanager
async def open_seeing_runtime(vision=None, worker=None, **settings):
    thread = ModelThread()
    encoders = Encoders(PassRunner(thread), vision=vision or FakeVision())
    with thread.running():
        async with open_fake_runtime(worker or FakeWorker(), encoders=encoders, **settings) as it:
            yield it
