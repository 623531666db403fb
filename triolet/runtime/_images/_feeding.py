"""Encodes a reply's images, a tile at a time, as its steps reach them.

Nothing is done ahead, so what the cache has is never decoded or encoded. A reply that leaves has
cached the tiles that it got through, and its retry goes on from there.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Hashable, Sized
from collections.abc import Sequence as SequenceOf
from contextlib import asynccontextmanager
from functools import partial

import trio

from triolet._protocol import Embedded, Vision
from triolet.runtime._budget._workspace import Workspace
from triolet.runtime._encoding._batches import Job
from triolet.runtime._encoding._passes import PassRunner
from triolet.runtime._engine._engine import Engine
from triolet.runtime._engine._sequence import Sequence
from triolet.runtime._engine._states import State
from triolet.runtime._images._placing import PromptImage
from triolet.runtime._images._reading import decoding_seconds

MAX_OPEN_IMAGES = 4
"""How many images have pixels and embeddings in memory at once. Their tiles take turns."""


class ImageFeeder:
    """Serves the generation tasks of all replies that have images.

    Only a reply that can take steps holds one of the places for an open image. So each place comes
    free again, and no reply waits for one for ever.
    """

    def __init__(
        self, vision: Vision | None, engine: Engine, runner: PassRunner, workspace: Workspace
    ) -> None:
        self._vision = vision
        self._engine = engine
        self._runner = runner
        self._workspace = workspace
        self._open: set[Hashable] = set()
        self._waiting: dict[trio.Event, Hashable] = {}  # The oldest first.

    @property
    def used(self) -> int:
        """The most memory that the open images may be holding."""
        return len(self._open) * self._vision.image_bytes if self._vision else 0

    async def feed(self, sequence: Sequence) -> None:
        """Get a sequence through the image that it has reached, unless it loses its seat first.

        Cancellation:
            The decoder or the tower stops within a piece of its work. The pixels and the
            embeddings have been dropped when this returns.

        Raises:
            InvalidRequestError: If the image is damaged.
            GenerationError: If the tower fails on it.
        """
        vision, supply = self._vision, sequence.supply
        assert vision is not None
        assert supply is not None
        image = supply.image_at(sequence.num_computed)
        items: SequenceOf[Sized] = ()
        async with self._place((sequence.lease.namespace, image.key)):
            try:
                while (index := await self._next_tile(sequence, image)) is not None:
                    if not items:
                        cut = partial(vision.cut, image.file, image.param)
                        items = await self._workspace.run(cut, image.param, decoding_seconds(image))
                    tile, job = image.tiles[index], Job(vision.tower, [items[index]])
                    supply.add(Embedded(tile.start, tile.end, *await self._runner.encode(job)))
                    del job
            finally:
                supply.clear()
                del items  # An exception's traceback may outlive the place.

    async def _next_tile(self, sequence: Sequence, image: PromptImage) -> int | None:
        """Let the sequence compute what it can, and return which of the tiles it then awaits."""

        def is_within() -> bool:
            is_running = sequence.state is State.RUNNING
            return is_running and image.start <= sequence.num_computed < image.end

        while is_within():
            self._engine.wake()  # A plan also takes up what others have cached meanwhile.
            await self._engine.wait_until(lambda: sequence.awaits_tile or not is_within())
            if sequence.awaits_tile and is_within():
                return sum(tile.end <= sequence.num_computed for tile in image.tiles)
        return None

    @asynccontextmanager
    async def _place(self, key: Hashable) -> AsyncIterator[None]:
        """Wait for a place, and for anyone who has the same image open to have cached it."""
        self._waiting[granted := trio.Event()] = key
        try:
            self._grant()
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._open.remove(key)
                self._grant()
            else:
                del self._waiting[granted]

    def _grant(self) -> None:
        for granted, key in list(self._waiting.items()):
            if len(self._open) < MAX_OPEN_IMAGES and key not in self._open:
                del self._waiting[granted]
                self._open.add(key)
                granted.set()
