"""An ASGI app that exists before the model has loaded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import quart
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable, Scope
from quart_trio import QuartTrio

from triolet import Runtime
from triolet._settings import AccessSettings
from triolet.http._app import create_app
from triolet.http._dialects import error_body
from triolet.http._problems import Problem
from triolet.http._server._exchange import Exchange, error_response


class Gate:
    """Passes requests to the runtime's app while it has one, and answers 503 before and after."""

    def __init__(self) -> None:
        self.runtime: Runtime | None = None
        self.excuse = "the model is still loading"
        self._app = self._closed = QuartTrio("triolet.http", static_folder=None)
        self._closed.asgi_http_class = Exchange

        @self._closed.before_request
        async def refuse() -> Any:
            problem = Problem(503, "unavailable", self.excuse)
            return error_response(problem, error_body(problem, quart.request))

    async def __call__(
        self, scope: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable
    ) -> None:
        await self._app(scope, receive, send)

    @contextmanager
    def open(self, runtime: Runtime, access: AccessSettings) -> Iterator[None]:
        self.runtime, self._app = runtime, create_app(runtime, **attrs.asdict(access))
        try:
            yield
        finally:
            self.runtime, self._app, self.excuse = None, self._closed, "the runtime has stopped"
