"""The app: which route does what."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import prometheus_client
import quart
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from triolet import Runtime, RuntimeClosedError, TrioletError
from triolet._settings import AccessSettings
from triolet.http import _browser, _openai, _page
from triolet.http._access import guard, public
from triolet.http._exchange import Deferred, Exchange, current_exchange, json_response
from triolet.http._problems import Problem
from triolet.http._replies import Call, Writer, answer, generates


def create_app(
    runtime: Runtime, *, api_key: str | None = None, cors_origin: str | Sequence[str] = ()
) -> QuartTrio:
    """Make an ASGI app that serves *runtime*, which the caller keeps open.

    The keywords are the flags of ``triolet serve``.
    """
    access = AccessSettings(api_key=api_key, cors_origin=cors_origin)  # type: ignore[arg-type]
    app = QuartTrio("triolet.http", static_folder=None)
    app.asgi_http_class = Exchange
    app.config["BACKGROUND_TASK_SHUTDOWN_TIMEOUT"] = 0
    guard(app, access)
    _add_error_handler(app, runtime)
    _add_generation_routes(app, runtime)
    _add_status_routes(app, runtime)
    _browser.add_routes(app, runtime)
    _page.add_routes(app)
    return app


def _add_generation_routes(app: QuartTrio, runtime: Runtime) -> None:
    def add(
        path: str,
        read: Callable[[dict[str, Any]], Call],
        make_writer: Callable[[str, str, dict[str, Any]], Writer],
    ) -> None:
        @app.post(path, endpoint=path)
        @generates
        async def generate() -> TrioResponse:
            exchange = current_exchange()
            body = await exchange.read_json(runtime)
            call, writer = read(body), make_writer(runtime.model, exchange.request_id, body)
            return Deferred(partial(answer, runtime, exchange, call, writer))

    add("/v1/chat/completions", _openai.read_chat, _openai.ChatWriter)
    add("/v1/completions", _openai.read_completion, _openai.CompletionWriter)


def _add_status_routes(app: QuartTrio, runtime: Runtime) -> None:
    model = {
        "id": runtime.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "triolet",
        "max_model_len": runtime.limits.max_context,
    }

    @app.get("/v1/models")
    async def list_models() -> TrioResponse:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/<path:name>")
    async def show_model(name: str) -> TrioResponse:
        return json_response(model)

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


def _add_error_handler(app: QuartTrio, runtime: Runtime) -> None:
    @app.errorhandler(Exception)
    async def explain(error: Exception) -> TrioResponse:
        request, headers = quart.request, {}
        if isinstance(error, HTTPException):
            message = f"{error.name}: {request.method} {request.path[:200]}"
            problem = Problem(error.code or 500, error.name.lower().replace(" ", "_"), message)
            if isinstance(error, MethodNotAllowed):
                headers["allow"] = ", ".join(sorted(error.valid_methods or ()))
        else:
            problem = Problem.of(error)
        view = app.view_functions.get(request.endpoint or "")
        if isinstance(error, TrioletError) and hasattr(view, "generates"):
            runtime.record_rejection(error, request_id=current_exchange().request_id)
        # Its frames hold the body, and Quart leaves the error to the garbage collector.
        error.__traceback__ = error.__context__ = None
        return json_response(problem.to_json(), problem.status, problem.headers | headers)
