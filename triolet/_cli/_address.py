"""Reads a server's URL as people write it, with or without its scheme and its ``/v1``."""

from __future__ import annotations

import re
import ssl
from urllib.parse import quote, urlsplit

import attrs

from triolet._errors import TrioletError

CONNECT_SECONDS = 10
SILENCE_SECONDS = 600  # A slow server may take minutes over a long prompt.


@attrs.frozen
class Address:
    """Says where a server listens, and under which path its API is."""

    host: str
    port: int
    authority: str
    root: str  # The path that "/models" follows.
    tls: ssl.SSLContext | None

    @classmethod
    def parse(cls, url: str) -> Address:
        url = url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
            if parts.scheme not in ("http", "https") or not (parts.hostname and port):
                raise ValueError
            if parts.hostname.isdigit():  # A port alone, which the system would take for a host.
                raise ValueError
            authority = parts.netloc.rpartition("@")[2].encode("idna").decode()
        except ValueError:
            message = f"{url[:200]!r} is not a URL; write it like http://127.0.0.1:8000"
            raise TrioletError(message) from None
        root = quote(parts.path, safe="/%").rstrip("/").removesuffix("/chat/completions")
        if not re.search(r"/v\d[^/]*(/|$)", root):
            root += "/v1"
        tls = ssl.create_default_context() if parts.scheme == "https" else None
        return cls(parts.hostname, port, authority, root, tls)
