"""Triolet for scripts, notebooks and threads, with the same methods as under Trio and no ``await``.

    with triolet.sync.open_runtime(model) as runtime:
        reply = runtime.generate("Once upon a time", max_tokens=20)

The runtime lives on a thread of its own, and any number of threads may use it. Ctrl-C, or leaving a
``with`` in any other way, frees the request before the next line runs. The runtime's errors are
raised by the next read, or else on leaving.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, TypeVar, Unpack

import triolet
from triolet._bridge._portal import Call, Job
from triolet._bridge._proxies import ConversationProxy, Proxy, RuntimeProxy, StreamProxy
from triolet._bridge._stays import RuntimeStay, Stay, StreamStay
from triolet._protocol import Message

__all__ = ["Conversation", "Runtime", "Stream", "open_runtime"]

P = ParamSpec("P")
T = TypeVar("T")
Target = TypeVar("Target")

_GENERATOR_SECONDS = 5


def _act_and_wait(job: Job, act: Callable[[], None], condition: Callable[[], bool]) -> None:
    """At Ctrl-C the job is cancelled, and ends first. A second Ctrl-C doesn't wait for that."""
    try:
        act()
        job.block_until(condition)
    except BaseException:
        job.cancel()
        job.block_until(job.is_done)
        raise


def _enter(stay: Stay[T]) -> T:
    _act_and_wait(stay, stay.start, stay.has_answered)
    return stay.value()


def _leave(stay: Stay[Any], error: BaseException | None) -> None:
    _act_and_wait(stay, partial(stay.leave, error), stay.is_done)
    stay.raise_on_leaving(error)


def _leave_from_closed_generator(stay: StreamStay) -> None:
    """The garbage collector may close a generator on any thread, and under any lock.

    The request may need that very thread or lock in order to end, so the wait must have a limit.
    """
    stay.cancel()
    if not threading.current_thread().name.startswith("triolet-"):
        stay.block_until(stay.is_done, _GENERATOR_SECONDS)


class _OpeningRuntime(AbstractContextManager["Runtime", None]):
    """Runs a runtime on a thread of its own, for as long as the ``with`` is open."""

    def __init__(self, manager: AbstractAsyncContextManager[triolet.Runtime]) -> None:
        self._manager = manager

    def __enter__(self) -> Runtime:
        self._stay = RuntimeStay(self._manager)
        try:
            self._runtime = Runtime(self._stay.portal, _enter(self._stay))
        except BaseException:
            self._stay.close_portal()
            raise
        # In a notebook, running a cell again drops the last names for a runtime that is still open.
        weakref.finalize(self._runtime, self._stay.portal.close, wait=False).atexit = False
        return self._runtime

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            _leave(self._stay, error)
        finally:
            self._stay.close_portal()

    if not TYPE_CHECKING:  # Or any name would pass for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"open_runtime() has no {name!r}, since it is not yet the runtime; write `with "
                "open_runtime() as runtime`, or in a notebook use contextlib.ExitStack"
            )


class _OpeningStream(AbstractContextManager["Stream", None]):
    """Keeps a request open for as long as the ``with`` is."""

    def __init__(
        self, owner: Proxy[Any], manager: AbstractAsyncContextManager[triolet.Stream]
    ) -> None:
        self._owner = owner  # It keeps the runtime open.
        self._stay = StreamStay(owner._portal, manager)

    def __enter__(self) -> Stream:
        _enter(self._stay)
        return Stream(self._stay)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, GeneratorExit):
            _leave_from_closed_generator(self._stay)
        else:
            _leave(self._stay, error)

    if not TYPE_CHECKING:  # Or it would pass for an iterable.

        def __iter__(self) -> NoReturn:
            raise TypeError("open the stream first: `with ... as stream`, then iterate over that")


def _blocking(
    method: Callable[Concatenate[Target, P], Awaitable[T]],
) -> Callable[Concatenate[Proxy[Target], P], T]:
    """Make a method that blocks from an async one."""

    @wraps(method)
    def call(self: Proxy[Target], /, *args: P.args, **kwargs: P.kwargs) -> T:
        job = Call(self._portal, partial(method, self._target, *args, **kwargs))
        _act_and_wait(job, job.start, job.is_done)
        return job.result()

    return call


def _streamed(
    method: Callable[Concatenate[Target, P], AbstractAsyncContextManager[triolet.Stream]],
) -> Callable[Concatenate[Proxy[Target], P], AbstractContextManager[Stream, None]]:
    """Make a method for a plain ``with`` from one that opens a stream for Trio."""

    @wraps(method, assigned=["__name__"])
    def call(self: Proxy[Target], /, *args: P.args, **kwargs: P.kwargs) -> _OpeningStream:
        """Stream a reply for as long as the ``with`` stays open."""
        return _OpeningStream(self, method(self._target, *args, **kwargs))

    return call


def _opened(
    function: Callable[P, AbstractAsyncContextManager[triolet.Runtime]],
) -> Callable[P, AbstractContextManager[Runtime, None]]:
    @wraps(function, assigned=["__name__", "__qualname__"])
    def call(*args: P.args, **kwargs: P.kwargs) -> _OpeningRuntime:
        """Load a model as `triolet.open_runtime` does, and use it inside a plain ``with``."""
        return _OpeningRuntime(function(*args, **kwargs))

    return call


open_runtime = _opened(triolet.open_runtime)


class Runtime(RuntimeProxy):
    """A `triolet.Runtime` whose methods block. Made by `open_runtime`."""

    stream = _streamed(triolet.Runtime.stream)
    generate = _blocking(triolet.Runtime.generate)
    embed = _blocking(triolet.Runtime.embed)
    rerank = _blocking(triolet.Runtime.rerank)
    prepare = _blocking(triolet.Runtime.prepare)
    tokenize = _blocking(triolet.Runtime.tokenize)
    drain = _blocking(triolet.Runtime.drain)
    start_task = _blocking(triolet.Runtime.start_task)

    def conversation(
        self,
        system: str | None = None,
        transcript: Sequence[Message] = (),
        **options: Unpack[triolet.Options],
    ) -> Conversation:
        """Start a chat, or go on from *transcript*. The options are the defaults of every turn."""
        return Conversation(self, self._target.conversation(system, transcript, **options))


class Conversation(ConversationProxy):
    """A `triolet.Conversation` whose methods block."""

    def __init__(self, runtime: Runtime, target: triolet.Conversation) -> None:
        super().__init__(runtime._portal, target)
        self._runtime = runtime  # It keeps the runtime open.

    send = _streamed(triolet.Conversation.send)
    generate = _blocking(triolet.Conversation.generate)


class Stream(StreamProxy):
    """A `triolet.Stream` as a plain iterator of chunks, for one thread at a time."""

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> triolet.Chunk:
        self._stay.block_until(self._stay.can_take)
        if (chunk := self._stay.take()) is None:
            raise StopIteration
        return chunk

    def receive_ready(self) -> list[triolet.Chunk]:
        """Wait for a chunk, and take it with all others that are ready. Empty after the last."""
        self._stay.block_until(self._stay.can_take)
        return self._stay.take_ready()
