"""The routes that describe the server and its model, and the one that empties its cache."""

from __future__ import annotations

from datetime import UTC, datetime

import attrs
import prometheus_client
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse

from triolet import Runtime, RuntimeClosedError
from triolet.http._routes._access import public
from triolet.http._server._exchange import json_response


def add_routes(app: QuartTrio, runtime: Runtime) -> None:
    started, limits = datetime.now(UTC).replace(microsecond=0), runtime.limits
    lengths = {
        runtime.model: limits.max_context,
        runtime.embedding_model: limits.max_embedding_tokens,
        runtime.rerank_model: limits.max_rerank_tokens,
    }
    models = {name: _describe(name, length, started) for name, length in lengths.items() if name}
    if limits.max_image_tokens:
        models[runtime.model]["input_modalities"] = ["text", "image"]

    @app.get("/v1/models")
    async def list_models() -> TrioResponse:
        page = {"has_more": False, "first_id": runtime.model, "last_id": [*models][-1]}
        return json_response({"object": "list", "data": list(models.values()), **page})

    @app.get("/v1/models/<path:name>")
    async def show_model(name: str) -> TrioResponse:
        return json_response(models.get(name, models[runtime.model]))

    @app.get("/health")
    @public
    async def health() -> TrioResponse:
        if not runtime.accepting:
            raise RuntimeClosedError("the runtime is shutting down or has stopped")
        return json_response({"status": "ok"})

    @app.get("/stats")
    async def stats() -> TrioResponse:
        return json_response(attrs.asdict(runtime.statistics()), 200, {"cache-control": "no-store"})

    @app.get("/metrics")
    async def metrics() -> TrioResponse:
        # Newer formats would rewrite the colons in the names that routers read.
        text = prometheus_client.generate_latest(runtime.metrics)
        return TrioResponse(text, content_type="text/plain; version=0.0.4; charset=utf-8")

    @app.delete("/cache")
    async def clear_cache() -> TrioResponse:
        return json_response({"freed_blocks": runtime.clear_cache()})


def _describe(name: str, max_tokens: int, started: datetime) -> dict[str, object]:
    return {
        "id": name,
        # OpenAI's fields, and vLLM's.
        "object": "model",
        "created": int(started.timestamp()),
        "owned_by": "triolet",
        "max_model_len": max_tokens,
        "input_modalities": ["text"],  # OpenRouter's name.
        # Anthropic's.
        "type": "model",
        "display_name": name,
        "created_at": started.isoformat(),
        "lifecycle": "active",
        "max_input_tokens": max_tokens,
    }
