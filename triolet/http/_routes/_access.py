"""Who may call: the API key, and the origins of web pages."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

import quart
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse

from triolet._settings import AccessSettings
from triolet.http._problems import Refusal

View = TypeVar("View", bound=Callable[..., object])


def public(view: View) -> View:
    """Declare that a route needs no key. Every other route does."""
    vars(view)["is_public"] = True
    return view


def is_public(view: object) -> bool:
    return getattr(view, "is_public", False)


def guard(app: QuartTrio, settings: AccessSettings) -> None:
    def is_allowed(origin: str) -> bool:
        return "*" in settings.cors_origin or origin.lower() in settings.cors_origin

    @app.before_request
    async def check() -> TrioResponse | None:
        request = quart.request
        origin = request.headers.get("origin")
        if request.method == "OPTIONS" and origin is not None and is_allowed(origin):
            return _preflight(request)
        if is_public(app.view_functions.get(request.endpoint or "")):
            return None
        if settings.api_key is not None:
            _check_key(request, settings.api_key)
        # A page can send a form or plain text anywhere, without asking first.
        elif origin is not None and not (is_allowed(origin) or _is_own(origin, request)):
            raise Refusal(
                403,
                "origin_not_allowed",
                "pages from this origin may not call the server; "
                "name the origin with --cors-origin, or set --api-key",
            )
        return None

    @app.after_request
    async def label(response: quart.Response) -> quart.Response:
        response.headers["x-content-type-options"] = "nosniff"
        origin = quart.request.headers.get("origin")
        if settings.cors_origin:
            response.headers["vary"] = "Origin"
        if origin is not None and is_allowed(origin):
            response.headers["access-control-allow-origin"] = origin
            response.headers["access-control-expose-headers"] = (
                "x-request-id, retry-after, x-should-retry"
            )
        return response


def _preflight(request: quart.Request) -> TrioResponse:
    asked = request.headers.get("access-control-request-headers", "")
    headers = {
        "access-control-allow-methods": "GET, POST, DELETE",
        "access-control-allow-headers": asked,  # SDKs add many of their own.
        "access-control-max-age": "600",
    }
    return TrioResponse(b"", 204, headers)


def _check_key(request: quart.Request, key: str) -> None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offers = [token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key")]
    # Digests have one length, so the time taken says nothing of the key's.
    expected, *offered = (hashlib.sha256((each or "").encode()).digest() for each in (key, *offers))
    if not any(hmac.compare_digest(expected, each) for each in offered):
        message = "send the API key as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'"
        raise Refusal(401, "invalid_api_key", f"wrong key; {message}" if any(offers) else message)


def _is_own(origin: str, request: quart.Request) -> bool:
    """Whether it is this server's own page. Anyone can point a DNS name here, so none counts."""
    try:
        page = urlsplit(origin.lower())
        if page.netloc != request.headers.get("host", "").lower():
            return False
        name = page.hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name).version)
    except ValueError:
        return False
