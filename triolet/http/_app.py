"""Puts the routes together as an app, and turns their errors into responses."""

from __future__ import annotations

from collections.abc import Sequence

import quart
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from triolet import Runtime, TrioletError
from triolet._blame import blaming_keywords
from triolet._settings import AccessSettings
from triolet.http import _openapi
from triolet.http._dialects import error_body
from triolet.http._problems import Problem
from triolet.http._routes import (
    _browser,
    _encoding,
    _generation,
    _page,
    _responses,
    _status,
    _tokens,
)
from triolet.http._routes._access import guard
from triolet.http._server._exchange import Exchange, current_exchange, error_response


def create_app(
    runtime: Runtime,
    *,
    api_key: str | None = None,
    cors_origin: str | Sequence[str] = (),
    response_ttl: str | float | None = None,
) -> QuartTrio:
    """Make an ASGI app that serves *runtime*, which the caller keeps open.

    The keywords are the flags of ``triolet serve``.
    """
    with blaming_keywords():
        access = AccessSettings(api_key=api_key, cors_origin=cors_origin, response_ttl=response_ttl)  # type: ignore[arg-type]
    app = QuartTrio("triolet.http", static_folder=None)
    app.asgi_http_class = Exchange
    guard(app, access)
    _add_error_handler(app, runtime)
    for routes in _generation, _encoding, _tokens, _status, _browser:
        routes.add_routes(app, runtime)
    _responses.add_routes(app, runtime, access.response_ttl)
    _page.add_routes(app)
    _openapi.add_routes(app, needs_key=access.api_key is not None)
    return app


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
        response = error_response(problem, error_body(problem, request))
        response.headers.update(headers)
        return response
