"""What differs between the families of towers."""

from __future__ import annotations

from typing import Any, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from triolet._errors import StartupError
from triolet._protocol import ImageLayout
from triolet.model._encoders._matrices import Arithmetic
from triolet.model._encoders.vision._resizing import Size


@attrs.frozen(eq=False)
class Pixels:
    """The item of a tower: one tile, in a quarter of the memory that it takes once normalized."""

    values: NDArray[np.uint8] = attrs.field(repr=False)  # [height, width, 3]
    num_tokens: int

    def __len__(self) -> int:
        return self.num_tokens


@attrs.frozen
class View:
    """One resizing of an image, and how the result is cut into tiles, row by row."""

    size: Size
    tile: Size | None = None  # None if it is only a step towards the next view.


@attrs.frozen(kw_only=True)
class TowerShape:
    """The sizes that decide how much memory a tower and its images take."""

    token_side: int  # A position stands for a square with so many pixels along each side.
    token_pixels: int  # Those of that square, and a share of any that the tower ignores.
    token_patches: int
    patch_values: int  # How many numbers the first matrix takes for each patch.
    width: int  # Of a patch's vector in the layers.
    outputs: int  # The size of a position's embedding.
    max_columns: int  # Of a tile's positions.
    max_tile_tokens: int
    max_image_tokens: int
    max_view_pixels: int
    sample_side: int  # In positions, of the square tile that the tower is tried with.


class Family(Protocol):
    """The preprocessing and the network of one checkpoint. The library has both."""

    @property
    def processor(self) -> Any:
        """The library's image processor, which has the checkpoint's settings."""

    @property
    def image_token(self) -> int: ...

    @property
    def placeholder(self) -> str:
        """What the model's chat template writes for one image."""

    @property
    def shape(self) -> TowerShape: ...

    def plan(self, size: Size) -> list[View]:
        """Return the views of an image. Each is made from the one before it.

        Raises:
            ValueError: If the model can't take an image of this size.
        """

    def lay_out(self, views: list[View]) -> ImageLayout: ...

    def build(self) -> nn.Module:
        """Return the library's modules, with weights that have only shapes.

        The name of each weight is the checkpoint's, without ``model.`` before it.
        """

    def adapt(self, network: Any, arithmetic: Arithmetic) -> None:
        """Make the loaded *network* work in pieces."""

    def embed(self, network: Any, pixels: NDArray[np.float32], arithmetic: Arithmetic) -> Tensor:
        """Take a normalized tile, ``[3, height, width]``, to ``[positions, hidden]``."""


def check_room(max_image_tokens: int, least: int) -> None:
    if max_image_tokens < least:
        raise StartupError(
            f"the smallest image of this model takes {least} tokens; raise --max-image-tokens "
            f"from {max_image_tokens} to at least {least}, or set it to 0 to "
            "serve only text"
        )
