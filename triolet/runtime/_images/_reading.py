"""Takes the images of a request from its messages to its prompt, before it is admitted."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import attrs

from triolet._errors import InvalidRequestError
from triolet._protocol import BLOCK_TOKENS, Ids, Vision
from triolet.runtime._budget._buffers import Account
from triolet.runtime._budget._workspace import Workspace
from triolet.runtime._cache._lease import BlockKeys
from triolet.runtime._cache._trie import PrefixCache
from triolet.runtime._images._parts import ImagePart
from triolet.runtime._images._placing import PromptImage, expand, lay_out, mark_blocks, open_part

# Both are rough, and only put short chores before long ones.
OPENING_SECONDS = 0.005
SECONDS_PER_PIXEL = 1e-8


def decoding_seconds(image: PromptImage) -> float:
    return SECONDS_PER_PIXEL * image.file.width * image.file.height


@attrs.frozen
class ImageReader:
    """Each image is a chore of its own, so that a chat of many needs no more of the workspace."""

    _vision: Vision | None
    _cache: PrefixCache
    _workspace: Workspace

    def check_can_see(self, param: str) -> Vision:
        if self._vision is None:
            message = f"{param} is an image, but the model can't see; send text"
            raise InvalidRequestError(message, param)
        return self._vision

    async def place(
        self, tokens: Ids, parts: Sequence[ImagePart], limit: int, account: Account
    ) -> tuple[Ids | None, tuple[PromptImage, ...]]:
        """Return the tokens with those of the images, and the images in the prompt's order.

        The tokens are None as soon as there are more than *limit*. *account* holds the files.
        """
        images, length = [], len(tokens)
        for part in parts:
            images.append(image := await self._open(part))
            account.hold(account.fixed_bytes + image.size_bytes, "messages")
            if (length := length + len(image.layout.tokens) - 1) > limit:
                return None, ()
        tokens, offsets = expand(tokens, [image.layout for image in images])
        placed = (attrs.evolve(image, offset=at) for image, at in zip(images, offsets, strict=True))
        return tokens, tuple(sorted(placed, key=lambda image: image.offset))

    async def expand(self, tokens: Ids, parts: Sequence[ImagePart]) -> Ids:
        """Return only the tokens that `place` would. No file is kept."""
        return expand(tokens, [(await self._open(part)).layout for part in parts])[0]

    async def check_pixels(
        self, tokens: Ids, images: Sequence[PromptImage], namespace: bytes
    ) -> None:
        """Refuse a damaged image now, while a client can still be given a status.

        One that the cache has blocks of was decoded before, and is passed over.
        """
        keys = BlockKeys(mark_blocks(images)).of(tokens)
        num_known = BLOCK_TOKENS * len(self._cache.follow(namespace, keys))
        for image in images:
            if image.start >= num_known:
                check = partial(self.check_can_see(image.param).check, image.file, image.param)
                await self._workspace.run(check, image.param, decoding_seconds(image))

    async def check_origin(self, images: Sequence[PromptImage]) -> None:
        """Refuse the images of a continuation, if this runtime would see them differently."""
        for image in images:
            again = partial(lay_out, self.check_can_see(image.param), image.param, image.file)
            if (await self._workspace.run_whole(again, image.param, 0)).key != image.key:
                raise InvalidRequestError(
                    "the continuation is from a runtime that encodes images differently; send "
                    "its messages again",
                    "prompt",
                )

    async def _open(self, part: ImagePart) -> PromptImage:
        opening = partial(open_part, self.check_can_see(part.param), part)
        return await self._workspace.run(opening, part.param, OPENING_SECONDS)
