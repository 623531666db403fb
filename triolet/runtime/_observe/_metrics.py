"""The runtime's statistics as Prometheus metrics, read at the moment of the scrape."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import attrs
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from triolet.runtime._observe._ledger import Ledger
from triolet.runtime._observe._statistics import Statistics

# Exported from the start, so that rates and alerts see the first one of each.
_USUAL_OUTCOMES = {
    "completed": ("stop", "length", "tool_calls"),
    "cancelled": ("client_left", "deadline", "stalled", "shutdown"),
    "failed": ("model_error",),
    "rejected": ("invalid_request", "context_length_exceeded", "overloaded", "shutdown"),
}


@attrs.frozen(eq=False)
class StatisticsCollector(Collector):
    """Reads the statistics whenever Prometheus asks for them."""

    _model: str
    _statistics: Callable[[], Statistics]
    _ledger: Ledger

    def collect(self) -> Iterator[Metric]:
        now = self._statistics()

        ended = CounterMetricFamily(
            "triolet_requests", "Requests that have ended.", labels=["outcome", "reason"]
        )
        usual = {(kind, why): 0 for kind, reasons in _USUAL_OUTCOMES.items() for why in reasons}
        for labels, count in (usual | dict(self._ledger.outcomes)).items():
            ended.add_metric(labels, count)
        yield ended

        tokens = CounterMetricFamily(
            "triolet_tokens", "Tokens; kind=cached counts prefix cache hits.", labels=["kind"]
        )
        for kind, count in attrs.asdict(now.tokens).items():
            tokens.add_metric([kind], count)
        yield tokens

        states = {key: getattr(now.requests, key) for key in ("running", "waiting", "paused")}
        yield _gauge("triolet_open_requests", "Requests now open.", "state", states)
        states = {key: getattr(now.blocks, key) for key in ("free", "leased", "cached")}
        yield _gauge("triolet_blocks", "KV blocks.", "state", states)
        sizes = {key.removesuffix("_bytes"): size for key, size in attrs.asdict(now.memory).items()}
        yield _gauge("triolet_memory_bytes", "The budget and its use.", "kind", sizes)

        for name, value in {
            "vllm:num_requests_running": now.requests.running,
            "vllm:num_requests_waiting": now.requests.waiting,
            "vllm:kv_cache_usage_perc": now.blocks.leased / max(1, now.blocks.total),
        }.items():
            yield _gauge(
                name, "Under the name that routers read.", "model_name", {self._model: value}
            )


def _gauge(name: str, description: str, label: str, values: dict[str, float]) -> Metric:
    gauge = GaugeMetricFamily(name, description, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
