"""Serves the chat page and its assets."""

from __future__ import annotations

from importlib import resources
from pathlib import PurePath

import quart
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse

from triolet.http._routes._access import public

_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def add_routes(app: QuartTrio) -> None:
    files = {
        file.name: (file.read_bytes(), _TYPES[suffix])
        for file in (resources.files("triolet.http") / "static").iterdir()
        if (suffix := PurePath(file.name).suffix) in _TYPES
    }

    @app.get("/", defaults={"name": "index.html"})
    @app.get("/assets/<name>")
    @public
    async def page(name: str) -> TrioResponse:
        if name not in files:
            quart.abort(404)
        data, kind = files[name]
        return TrioResponse(data, headers=dict(_HEADERS), content_type=kind)
