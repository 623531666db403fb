"""The responses that are kept for ``previous_response_id``, ``item_reference`` and ``GET``."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, AnyStr, NoReturn, TypeAlias

import attrs
import trio

from triolet import OverloadedError, Reservation, Runtime
from triolet._system._memory import trim_heap
from triolet._units import MIB
from triolet.http._dialects.fields import Body
from triolet.http._image_data import LEAST_LENGTH

RESPONSE_BYTES = 1024  # A stored response's own objects.
PIECE_BYTES = 256  # Beside its text, a piece has a header, a count and a place in the table.
REFERENCE_BYTES = 8
IMAGE_BYTES = 1024  # For the record of where an image belongs.
TRIM_BYTES = 2 * MIB  # How far the store may shrink before the heap is told to give pages back.
ITEMS_PER_TURN = 256  # How many are turned into JSON before other tasks get to run.

_Path: TypeAlias = tuple[int | str, ...]

_encode = json.JSONEncoder(separators=(",", ":")).encode  # An ignored field may hold NaN.


@attrs.frozen
class StoredImage:
    """An image's base64, which is kept as the string that it is, and so is never copied."""

    path: _Path  # Its place in the history.
    data: str = attrs.field(repr=False)

    def put_into(self, history: Sequence[Body]) -> None:
        holder: Any = history
        for key in self.path[:-1]:
            holder = holder[key]
        holder[self.path[-1]] = self.data


@attrs.define(eq=False)
class StoredResponse:
    """Holds a response and the conversation that led to it, in *pieces* of JSON text."""

    fields: tuple[bytes, ...]  # Each is a name and its value. The output is not among them.
    history: tuple[bytes, ...]  # The items of its input, and of the responses that it follows.
    output: tuple[bytes, ...]
    images: tuple[StoredImage, ...]  # They have been taken out of the history.
    expires_at: float = 0

    @property
    def pieces(self) -> tuple[bytes | str, ...]:
        return *self.fields, *self.history, *self.output, *(each.data for each in self.images)

    @property
    def own_bytes(self) -> int:
        """Its size without that of the pieces, which it may share."""
        return RESPONSE_BYTES + REFERENCE_BYTES * len(self.pieces) + IMAGE_BYTES * len(self.images)

    def to_json(self) -> Iterator[bytes]:
        yield b"{"
        for field in self.fields:
            yield from (field, b",")
        yield b'"output":['
        for index, item in enumerate(self.output):
            yield from (b"," if index else b"", item)
        yield b"]}"


@attrs.define(eq=False)
class _SharedPiece:
    text: Any  # Bytes or a string, as its key is.
    num_holders: int = 0


class ResponseStore:
    """Keeps responses in memory that no live request needs, and in at most half of the buffers.

    Each turn of an agent repeats its tools and all earlier turns, so equal pieces are kept once.
    The response that has gone unused for longest is the first to expire, and to give way.

    A task in the runtime's nursery holds the memory, from when the first response is stored.
    """

    def __init__(self, runtime: Runtime, ttl: float) -> None:
        self.ttl = ttl
        self._runtime = runtime
        self._most_bytes = runtime.limits.buffer_bytes // 2
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._pieces: dict[bytes | str, _SharedPiece] = {}
        self._size = self._untrimmed_size = 0
        self._reservation: Reservation | None = None
        self._starting = trio.Lock()

    def find(self, response_id: str) -> StoredResponse | None:
        """Finding a response counts as a use of it."""
        self._drop_expired()
        if (stored := self._responses.get(response_id)) is not None:
            stored.expires_at = trio.current_time() + self.ttl
            self._responses.move_to_end(response_id)
        return stored

    def delete(self, response_id: str) -> None:
        self._forget(response_id)
        self._resize()

    async def keep(
        self, response: Body, history: Sequence[Body], images: Sequence[str] = ()
    ) -> None:
        """Store a response, and drop older ones to make room. One that can't fit is not kept.

        The data of *images* is taken out of *history*, which is of no use afterwards.
        """
        fields = (
            _encode({name: value})[1:-1].encode()
            for name, value in response.items()
            if name != "output"
        )
        taken = await _take_images(history, images)
        output = await _dump(response["output"])
        new = StoredResponse(tuple(fields), await _dump(history), output, taken)
        if new.own_bytes + sum(PIECE_BYTES + len(each) for each in new.pieces) > self._most_bytes:
            return
        async with self._starting:
            if self._reservation is None:
                await self._runtime.start_task(self._own)
        self._responses[response["id"]] = StoredResponse(
            self._share(new.fields),
            self._share(new.history),
            self._share(new.output),
            tuple(StoredImage(each.path, *self._share([each.data])) for each in new.images),
            trio.current_time() + self.ttl,
        )
        self._size += new.own_bytes
        self._resize()

    async def _own(self, task_status: trio.TaskStatus[None]) -> NoReturn:
        with self._runtime.reserve(0, give_way=self._give_way) as self._reservation:
            try:
                task_status.started()
                while True:
                    next_expiry = self._drop_expired()
                    await trio.sleep_until(next_expiry)
            finally:
                self._reservation = None
                self._resize()

    def _drop_expired(self) -> float:
        """Return the time to look again."""
        now = trio.current_time()
        while self._responses:
            oldest, stored = next(iter(self._responses.items()))
            if stored.expires_at > now:
                return stored.expires_at
            self.delete(oldest)
        return now + max(self.ttl, 1)

    def _give_way(self) -> None:
        self.delete(next(iter(self._responses)))

    def _resize(self) -> None:
        """Make the reservation match what is stored, after dropping what it has no room for."""
        while not self._reserve() and self._responses:
            self._forget(next(iter(self._responses)))
        self._untrimmed_size = max(self._untrimmed_size, self._size)
        if self._untrimmed_size - self._size > TRIM_BYTES:
            trim_heap()
            self._untrimmed_size = self._size

    def _reserve(self) -> bool:
        if self._reservation is None or self._size > self._most_bytes:
            return False
        try:
            self._reservation.resize(self._size)
        except OverloadedError:
            return False
        return True

    def _share(self, texts: Iterable[AnyStr]) -> tuple[AnyStr, ...]:
        """Hold these pieces, and return the one copy of each."""
        copies = []
        for text in texts:
            if (piece := self._pieces.get(text)) is None:
                piece = self._pieces[text] = _SharedPiece(text)
                self._size += PIECE_BYTES + len(text)
            piece.num_holders += 1
            copies.append(piece.text)
        return tuple(copies)

    def _forget(self, response_id: str) -> None:
        stored = self._responses.pop(response_id)
        self._size -= stored.own_bytes
        for text in stored.pieces:
            self._pieces[text].num_holders -= 1
            if not self._pieces[text].num_holders:
                del self._pieces[text]
                self._size -= PIECE_BYTES + len(text)
        if not self._responses:  # Otherwise the tables would stay as large as they once were.
            self._responses, self._pieces = OrderedDict(), {}


async def _take_images(history: Sequence[Body], images: Sequence[str]) -> tuple[StoredImage, ...]:
    """Leave empty strings where the history has these very *images*, and note the places."""
    wanted, found = {id(each) for each in images if len(each) > LEAST_LENGTH}, []
    for number, (path, holder) in enumerate(_walk(history, ()) if wanted else (), 1):
        if id(value := holder[path[-1]]) in wanted:
            found.append(StoredImage(path, value))
            holder[path[-1]] = ""
        if number % ITEMS_PER_TURN == 0:
            await trio.lowlevel.checkpoint()
    return tuple(found)


def _walk(holder: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    """Yield the path of each value at any depth, with the list or the object that holds it."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield (*path, key), holder
        if isinstance(value, dict | list):
            yield from _walk(value, (*path, key))


async def _dump(items: Sequence[Body]) -> tuple[bytes, ...]:
    texts = []
    for number, item in enumerate(items, 1):
        texts.append(_encode(item).encode())
        if number % ITEMS_PER_TURN == 0:
            await trio.lowlevel.checkpoint()
    return tuple(texts)
