"""The parts of a runtime, a stream and a conversation that never wait, for another thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import attrs
import prometheus_client

from triolet._bridge._portal import Portal
from triolet._bridge._stays import StreamStay
from triolet.runtime._budget._buffers import Reservation
from triolet.runtime._engine._sequence import FinishReason
from triolet.runtime._input._continuation import Continuation
from triolet.runtime._observe._statistics import Statistics, Usage
from triolet.runtime._output._values import Choice
from triolet.runtime._request._conversation import Conversation
from triolet.runtime._request._stream import Stream
from triolet.runtime._runtime import Limits, Runtime

P = ParamSpec("P")
T = TypeVar("T")
Target = TypeVar("Target")


class Proxy(Generic[Target]):
    """Stands for an object that lives on the Trio thread."""

    def __init__(self, portal: Portal, target: Target) -> None:
        self._portal = portal
        self._target = target


class Forwarded(Generic[T]):
    """Gives a proxy its target's attribute of the same name, which any thread may use."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, proxy: Proxy[Any] | None, owner: type) -> T:
        return cast(T, self if proxy is None else getattr(proxy._target, self._name))


def _on_trio_thread(
    method: Callable[Concatenate[Target, P], T], *, even_if_closed: bool = False
) -> Callable[Concatenate[Proxy[Target], P], T]:
    """Make a proxy's method from a quick one of its target's. It blocks for one trip."""

    @wraps(method)
    def call(self: Proxy[Target], /, *args: P.args, **kwargs: P.kwargs) -> T:
        run = self._portal.call_even_if_closed if even_if_closed else self._portal.call
        return run(partial(method, self._target, *args, **kwargs))

    return call


class ReservationProxy(Proxy[Reservation]):
    """A part of the memory budget, from ``runtime.reserve``."""

    check_possible = _on_trio_thread(Reservation.check_possible, even_if_closed=True)
    resize = _on_trio_thread(Reservation.resize, even_if_closed=True)


class RuntimeProxy(Proxy[Runtime]):
    """Has all of a runtime that is the same under both bridges."""

    model = Forwarded[str]()
    embedding_model = Forwarded[str | None]()
    rerank_model = Forwarded[str | None]()
    limits = Forwarded[Limits]()
    accepting = Forwarded[bool]()
    detokenize = Forwarded[Callable[[Sequence[int]], str]]()
    clear_cache = _on_trio_thread(Runtime.clear_cache)
    record_rejection = _on_trio_thread(Runtime.record_rejection)

    def statistics(self) -> Statistics:
        return self._portal.call_even_if_closed(self._target.statistics)

    @cached_property
    def metrics(self) -> prometheus_client.CollectorRegistry:
        """The runtime's Prometheus registry, from which any thread may collect."""
        registry = prometheus_client.CollectorRegistry()
        registry.register(_Collector(self._portal, self._target.metrics))
        return registry

    @contextmanager
    def reserve(
        self, size: int, *, give_way: Callable[[], None] | None = None
    ) -> Iterator[ReservationProxy]:
        """As `triolet.Runtime.reserve`. *give_way* is called on the runtime's own thread."""
        manager = self._target.reserve(size, give_way=give_way)
        reservation = self._portal.call(manager.__enter__)
        try:
            yield ReservationProxy(self._portal, reservation)
        finally:
            self._portal.call_even_if_closed(partial(manager.__exit__, None, None, None))


class StreamProxy(Proxy[Stream]):
    """Has the attributes of a stream, which describe the chunks that the caller has taken."""

    def __init__(self, stay: StreamStay) -> None:
        super().__init__(stay.portal, stay.value())
        self._stay = stay

    request_id = Forwarded[str]()
    text = Forwarded[str]()
    finish_reason = Forwarded[FinishReason | None]()
    usage = Forwarded[Usage]()
    choices = Forwarded[tuple[Choice, ...]]()
    choice = Forwarded[Callable[[int], Choice]]()
    continuation = Forwarded[Callable[[], Continuation | None]]()


class ConversationProxy(Proxy[Conversation]):
    """Has all of a conversation that is the same under both bridges."""

    transcript = Forwarded[list[dict[str, Any]]]()


@attrs.frozen(eq=False)
class _Collector:
    """Collects from a registry on the Trio thread."""

    _portal: Portal
    _registry: prometheus_client.CollectorRegistry

    def collect(self) -> list[prometheus_client.Metric]:
        return self._portal.call_even_if_closed(lambda: list(self._registry.collect()))
