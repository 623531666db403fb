"""The app: which route does what."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial

import attrs
import prometheus_client
import quart
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from triolet import Runtime, RuntimeClosedError, TrioletError
from triolet._settings import AccessSettings
from triolet.http._dialects import DIALECTS
from triolet.http._problems import Problem
from triolet.http._routes import _browser, _page, _tokens
from triolet.http._routes._access import guard, public
from triolet.http._routes._replies import Dialect, answer, generates
from triolet.http._server._exchange import Deferred, Exchange, current_exchange, json_response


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
    for path, dialect in DIALECTS.items():
        _add_generation_route(app, runtime, path, dialect)
    _tokens.add_routes(app, runtime)
    _add_status_routes(app, runtime)
    _browser.add_routes(app, runtime)
    _page.add_routes(app)
    return app


def _add_generation_route(app: QuartTrio, runtime: Runtime, path: str, dialect: Dialect) -> None:
    @app.post(path, endpoint=path)
    @generates
    async def generate() -> TrioResponse:
        exchange = current_exchange()
        body = await exchange.read_json(runtime)
        call, writer = dialect.read(body), dialect.make_writer(runtime, exchange.request_id, body)
        return Deferred(partial(answer, runtime, exchange, dialect, call, writer))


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
        dialect = DIALECTS.get(request.path.removesuffix("/count_tokens"))
        body = dialect.error_body(problem) if dialect else problem.to_json()
        return json_response(body, problem.status, problem.headers | headers)
