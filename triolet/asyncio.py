"""Triolet for asyncio programs, with the same methods as under Trio.

    async with triolet.asyncio.open_runtime(model) as runtime:
        reply = await runtime.generate("Once upon a time", max_tokens=20)

The runtime lives on a thread of its own. Cancelling a task, or leaving an ``async with`` in any
other way, frees the request before the next line runs. Unlike under Trio, the runtime never cancels
the caller's code: its errors are raised by the next read, or else on leaving.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, TypeVar, Unpack

import triolet
from triolet._bridge._portal import Call, Job, Portal
from triolet._bridge._proxies import ConversationProxy, Proxy, RuntimeProxy, StreamProxy
from triolet._bridge._stays import RuntimeStay, Stay, StreamStay
from triolet._protocol import Message

__all__ = ["Conversation", "Runtime", "Stream", "open_runtime"]

P = ParamSpec("P")
T = TypeVar("T")
Target = TypeVar("Target")


async def _wait(job: Job, condition: Callable[[], bool]) -> None:
    """Wait until *condition* holds. If that is cancelled, the job goes on."""
    loop = asyncio.get_running_loop()

    def wake(event: asyncio.Event) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody waits any more.
            loop.call_soon_threadsafe(event.set)

    while not condition():
        changed = asyncio.Event()
        job.wake_on_change(partial(wake, changed))
        if not condition():
            await changed.wait()


async def _wait_or_cancel(job: Job, condition: Callable[[], bool]) -> None:
    """Wait until *condition* holds. If that is cancelled, so is the job, and it ends first."""
    try:
        await _wait(job, condition)
    except GeneratorExit:  # The task is being destroyed, and can't wait.
        job.cancel()
        raise
    except BaseException:
        job.cancel()
        while not job.is_done():
            with suppress(asyncio.CancelledError):  # AnyIO cancels again at every await.
                await _wait(job, job.is_done)
        raise


async def _enter(stay: Stay[T]) -> T:
    stay.start()
    await _wait_or_cancel(stay, stay.has_answered)
    return stay.value()


async def _leave(stay: Stay[Any], error: BaseException | None) -> None:
    stay.leave(error)
    await _wait_or_cancel(stay, stay.is_done)
    stay.raise_on_leaving(error)


# These two are classes because asyncio finalizes abandoned generators in any order. It could close
# the one of an `asynccontextmanager` while the caller's own generator is leaving through it.


class _OpeningRuntime(AbstractAsyncContextManager["Runtime", None]):
    """Runs a runtime on a thread of its own, for as long as the ``async with`` is open."""

    def __init__(self, manager: AbstractAsyncContextManager[triolet.Runtime]) -> None:
        self._manager = manager

    async def __aenter__(self) -> Runtime:
        self._stay = RuntimeStay(self._manager)
        try:
            return Runtime(self._stay.portal, await _enter(self._stay))
        except BaseException:
            self._stay.close_portal()
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            await _leave(self._stay, error)
        finally:
            self._stay.close_portal()


class _OpeningStream(AbstractAsyncContextManager["Stream", None]):
    """Keeps a request open for as long as the ``async with`` is."""

    def __init__(
        self, portal: Portal, manager: AbstractAsyncContextManager[triolet.Stream]
    ) -> None:
        self._stay = StreamStay(portal, manager)

    async def __aenter__(self) -> Stream:
        await _enter(self._stay)
        return Stream(self._stay)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await _leave(self._stay, error)

    if not TYPE_CHECKING:  # Or it would pass for an iterable.

        def __aiter__(self) -> NoReturn:
            raise TypeError(
                "open the stream first: `async with ... as stream`, then iterate over that"
            )


def _awaited(
    method: Callable[Concatenate[Target, P], Awaitable[T]],
) -> Callable[Concatenate[Proxy[Target], P], Coroutine[Any, Any, T]]:
    """Make a method for asyncio from an async one for Trio."""

    @wraps(method)
    async def call(self: Proxy[Target], /, *args: P.args, **kwargs: P.kwargs) -> T:
        job = Call(self._portal, partial(method, self._target, *args, **kwargs))
        job.start()
        await _wait_or_cancel(job, job.is_done)
        return job.result()

    return call


def _streamed(
    method: Callable[Concatenate[Target, P], AbstractAsyncContextManager[triolet.Stream]],
) -> Callable[Concatenate[Proxy[Target], P], AbstractAsyncContextManager[Stream, None]]:
    """Make a method for asyncio from one that opens a stream for Trio."""

    @wraps(method, assigned=["__name__"])
    def call(self: Proxy[Target], /, *args: P.args, **kwargs: P.kwargs) -> _OpeningStream:
        """Stream a reply for as long as the ``async with`` stays open."""
        return _OpeningStream(self._portal, method(self._target, *args, **kwargs))

    return call


def _opened(
    function: Callable[P, AbstractAsyncContextManager[triolet.Runtime]],
) -> Callable[P, AbstractAsyncContextManager[Runtime, None]]:
    @wraps(function, assigned=["__name__", "__qualname__", "__doc__"])
    def call(*args: P.args, **kwargs: P.kwargs) -> _OpeningRuntime:
        return _OpeningRuntime(function(*args, **kwargs))

    return call


open_runtime = _opened(triolet.open_runtime)


class Runtime(RuntimeProxy):
    """A `triolet.Runtime` for asyncio. Made by `open_runtime`."""

    stream = _streamed(triolet.Runtime.stream)
    generate = _awaited(triolet.Runtime.generate)
    embed = _awaited(triolet.Runtime.embed)
    rerank = _awaited(triolet.Runtime.rerank)
    prepare = _awaited(triolet.Runtime.prepare)
    tokenize = _awaited(triolet.Runtime.tokenize)
    drain = _awaited(triolet.Runtime.drain)
    start_task = _awaited(triolet.Runtime.start_task)

    def conversation(
        self,
        system: str | None = None,
        transcript: Sequence[Message] = (),
        **options: Unpack[triolet.Options],
    ) -> Conversation:
        """Start a chat, or go on from *transcript*. The options are the defaults of every turn."""
        return Conversation(self._portal, self._target.conversation(system, transcript, **options))


class Conversation(ConversationProxy):
    """A `triolet.Conversation` for asyncio."""

    send = _streamed(triolet.Conversation.send)
    generate = _awaited(triolet.Conversation.generate)


class Stream(StreamProxy):
    """A `triolet.Stream` for asyncio. A read that is cancelled loses no chunk."""

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> triolet.Chunk:
        await self._wait_for_chunk()
        if (chunk := self._stay.take()) is None:
            raise StopAsyncIteration
        return chunk

    async def receive_ready(self) -> list[triolet.Chunk]:
        """Wait for a chunk, and take it with all others that are ready. Empty after the last."""
        await self._wait_for_chunk()
        return self._stay.take_ready()

    async def _wait_for_chunk(self) -> None:
        if self._stay.can_take() and not self.finish_reason:
            await asyncio.sleep(0)  # Or a reader that is behind would never let other tasks run.
        await _wait(self._stay, self._stay.can_take)
