"""Serves the chat page and its assets."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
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
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def add_routes(app: QuartTrio) -> None:
    files = {
        name: (file.read_bytes(), _TYPES[suffix])
        for name, file in _walk(resources.files("triolet.http") / "static")
        if (suffix := PurePath(name).suffix) in _TYPES
    }

    @app.get("/", defaults={"name": "index.html"})
    @app.get("/assets/<path:name>")
    @public
    async def page(name: str) -> TrioResponse:
        if name not in files:
            quart.abort(404)
        data, kind = files[name]
        return TrioResponse(data, headers=dict(_HEADERS), content_type=kind)


def _walk(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, Traversable]]:
    """Yield each file below *folder*, with its path from there."""
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _walk(entry, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry
