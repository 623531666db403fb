"""How an image becomes positions of a prompt.

A *tower* is the encoder of a model that can see. It takes one *tile* of an image at a time, and
makes an embedding for each of that tile's positions. Some models cut an image into many tiles, and
for others the whole image is one.
"""

from __future__ import annotations

from collections.abc import Sequence, Sized
from typing import Any, Protocol

import attrs

from triolet._protocol._chores import Allowance
from triolet._protocol._encoders import Encoder
from triolet._protocol._steps import Ids, Tile


@attrs.frozen(eq=False)
class ImageFile:
    """An image whose header has been checked, but whose pixels are still compressed."""

    data: bytes = attrs.field(repr=False)
    width: int  # These two are those of the image once it has been turned upright.
    height: int
    media_type: str


@attrs.frozen
class ImageLayout:
    """Says what an image of some size becomes in a prompt."""

    tokens: Ids  # They take the place of the one image token that the chat template writes.
    tiles: tuple[Tile, ...]  # In order, with positions that count from the first of those tokens.


class Vision(Protocol):
    """All that a model needs to see. Any thread may call its methods."""

    @property
    def identity(self) -> bytes:
        """A hash of all that decides the embeddings of a file with a given layout.

        That is how the file is decoded and preprocessed, and the tower's arithmetic.
        """

    @property
    def tower(self) -> Encoder[Any]:
        """It takes the items of `cut`, each alone. A result is ``[tile's positions, hidden]``."""

    @property
    def max_image_tokens(self) -> int:
        """The most positions that the tiles of one image have together."""

    @property
    def chore_bytes(self) -> int:
        """The most that any of the methods below reserves for one image."""

    @property
    def image_bytes(self) -> int:
        """The most that the items of one image take, together with one tile's embeddings."""

    def open(self, image: object, param: str, allowance: Allowance) -> ImageFile:
        """Check the header of a file's bytes, or make a file of a PIL image.

        Raises:
            InvalidRequestError: If it is no image, or is past a limit. The error blames *param*.
        """

    def lay_out(self, file: ImageFile, param: str) -> ImageLayout:
        """Go by the size alone. Raises `InvalidRequestError` for one that the model can't take."""

    def check(self, file: ImageFile, param: str, allowance: Allowance) -> None:
        """Raise `InvalidRequestError` if `cut` would, as for a file that has been cut short."""

    def cut(self, file: ImageFile, param: str, allowance: Allowance) -> Sequence[Sized]:
        """Decode and preprocess an image, and return an item for each tile of its layout."""
