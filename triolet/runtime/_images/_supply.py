"""The embeddings that one sequence has at hand. It has no I/O, clocks or awaits."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from triolet._protocol import Embedded, Media
from triolet.runtime._cache._lease import Lease
from triolet.runtime._images._placing import PromptImage


class Supply:
    """Knows where a prompt's tiles are, and keeps their embeddings until they have been computed.

    A position in a tile can be computed only while its embedding is here. It has those of one
    image at a time, and usually those of one tile.
    """

    def __init__(self, images: Sequence[PromptImage]) -> None:
        self.images = images
        self._tiles = tuple(tile for image in images for tile in image.tiles)
        self._embedded: tuple[Embedded, ...] = ()

    @property
    def end(self) -> int:
        """No position from this one on needs an embedding."""
        return self._tiles[-1].end

    @property
    def media(self) -> Media:
        return Media(self._tiles, self._embedded)

    def image_at(self, position: int) -> PromptImage:
        return self.images[bisect.bisect_right(self.images, position, key=lambda it: it.end)]

    def has_tail_at(self, position: int) -> bool:
        """Whether an image that starts in an earlier block ends in the one that begins here."""
        return any(it.start < position == it.last_boundary < it.end for it in self.images)

    def first_lacking(self, start: int) -> int | None:
        """Return the first position from *start* on that needs an embedding and has none."""
        for tile in self._tiles[bisect.bisect_right(self._tiles, start, key=lambda it: it.end) :]:
            position = max(start, tile.start)
            if not any(each.start <= position < each.end for each in self._embedded):
                return position
        return None

    def add(self, embedded: Embedded) -> None:
        """Also keep those of the same image's earlier tiles, which its tail may need."""
        first = self.image_at(embedded.start).start
        earlier = (each for each in self._embedded if first <= each.start < embedded.start)
        self._embedded = (*earlier, embedded)

    def clear(self) -> None:
        self._embedded = ()

    def catch_up(self, lease: Lease, num_computed: int) -> None:
        """Drop what has been computed, and take the image's tail if the cache has just that."""
        if self._embedded:
            self._drop_computed(lease, num_computed)
        if not self._embedded and (tail := lease.find_tail()) and num_computed < tail[-1].end:
            self._embedded = tail

    def _drop_computed(self, lease: Lease, num_computed: int) -> None:
        """At an image's end, this leaves its tail with the cache."""
        image = self.image_at(self._embedded[0].start)
        needed_from = min(num_computed, image.last_boundary)
        self._embedded = tuple(each for each in self._embedded if each.end > needed_from)
        if num_computed < image.start:  # It has been preempted.
            self.clear()
        elif num_computed >= image.end:
            if image.start < needed_from and self._embedded:
                lease.keep_tail(tuple(_from(needed_from, each) for each in self._embedded))
            self.clear()


def _from(position: int, embedded: Embedded) -> Embedded:
    start = max(position, embedded.start)
    width = len(embedded.values) // (embedded.end - embedded.start)
    return Embedded(start, embedded.end, embedded.values[width * (start - embedded.start) :])
