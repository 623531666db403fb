"""A running server as a chat's partner, over OpenAI's API."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import httpx2

from triolet._cli._address import CONNECT_SECONDS, SILENCE_SECONDS, Address
from triolet._cli._chat._partners import Partner, Piece
from triolet._cli._chat._printing import note
from triolet._errors import InvalidRequestError, RequestTooLargeError, StartupError, TrioletError
from triolet._protocol import Message
from triolet.runtime._input._options import Options

MAX_MESSAGE_LENGTH = 400
_MALFORMED = ValueError, LookupError, TypeError, AttributeError  # From JSON of another shape.


@contextmanager
def open_remote(url: str, api_key: str | None, model: str | None) -> Iterator[Partner]:
    """Attach to the server at *url*, for its *model* or else the first that it lists."""
    address = Address.parse(url)
    client = httpx2.Client(
        base_url=f"{'https' if address.tls else 'http'}://{address.authority}{address.root}",
        headers={"authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=httpx2.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS),
        trust_env=address.host not in ("localhost", "127.0.0.1", "::1"),  # No proxy reaches those.
    )
    with client:
        partner = _find_model(_Server(client, address.authority), model)
        note(f"Talking to {partner.name} at {address.authority}.")
        yield partner


@attrs.frozen
class _Server:
    _client: httpx2.Client
    authority: str

    @contextmanager
    def ask(self, method: str, route: str, **options: Any) -> Iterator[httpx2.Response]:
        """Give a response that is a 200. Leaving before its end closes the connection."""
        try:
            with self._client.stream(method, route, **options) as response:
                if response.status_code != 200:
                    raise self._refusal(response)
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise TrioletError(
                f"can't reach {self.authority} ({error}); check --url, and that the server runs"
            ) from None
        except httpx2.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise TrioletError(f"the connection to {self.authority} failed ({cause})") from None

    def _refusal(self, response: httpx2.Response) -> TrioletError:
        error: dict[str, Any] = {}
        with suppress(*_MALFORMED):
            error = dict(json.loads(response.read())["error"])
        status = response.status_code
        cause = str(error.get("message") or response.reason_phrase)[:MAX_MESSAGE_LENGTH]
        if status == 401:
            if "authorization" in self._client.headers:
                return StartupError(f"{self.authority} refused the key; check --api-key")
            return StartupError(f"{self.authority} needs a key; set TRIOLET_API_KEY or --api-key")
        if status == 413 or error.get("code") == RequestTooLargeError.reason:
            return RequestTooLargeError(cause)
        if status == 400:
            return InvalidRequestError(cause, str(error.get("param")))
        remedy = "; check --url" if status < 400 or status == 404 else ""
        return TrioletError(f"{self.authority} answered {status}: {cause}{remedy}")


def _find_model(server: _Server, name: str | None) -> _RemotePartner:
    with server.ask("GET", "models", timeout=CONNECT_SECONDS) as response:
        body = response.read()
    try:
        models = {str(each["id"]): each for each in json.loads(body)["data"]}
        name = name or [*models][0]  # noqa: RUF015
        if name not in models:
            listed = ", ".join(models)[:MAX_MESSAGE_LENGTH]
            raise StartupError(f"{server.authority} has {listed}, and not {name}; leave out MODEL")
        max_context = float(models[name].get("max_model_len") or math.inf)
        # Other servers don't say what a model takes, and are left to refuse an image themselves.
        sees_images = "image" in models[name].get("input_modalities", ["image"])
    except _MALFORMED:
        raise StartupError(f"{server.authority} lists no models; check --url") from None
    return _RemotePartner(server, name, max_context, sees_images)


@attrs.frozen
class _RemotePartner:
    _server: _Server
    name: str
    _max_context: float
    sees_images: bool

    @contextmanager
    def stream(self, messages: Sequence[Message], options: Options) -> Iterator[Iterator[Piece]]:
        body = {"model": self.name, "messages": messages, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        # As ASCII, since an argument that is not valid Unicode is for the server to refuse.
        content, headers = json.dumps(body), {"content-type": "application/json"}
        with self._server.ask("POST", "chat/completions", content=content, headers=headers) as sent:
            yield self._read(sent)

    def _read(self, response: httpx2.Response) -> Iterator[Piece]:
        is_whole = False
        for event in httpx2.EventSource(response):
            if event.data == "[DONE]":
                is_whole = True
            elif event.data:
                yield self._parse(event.data)
        if not is_whole:
            raise TrioletError(f"{self._server.authority} broke off its reply")

    def _parse(self, data: str) -> Piece:
        try:
            event = json.loads(data)
            if not (error := event.get("error")):
                choice = (event.get("choices") or [{}])[0]
                delta, usage = choice.get("delta") or {}, event.get("usage") or {}
                return Piece(
                    str(delta.get("content") or ""),
                    str(delta.get("reasoning_content") or delta.get("reasoning") or ""),
                    is_cut=choice.get("finish_reason") == "length",
                    is_context_full=usage.get("total_tokens", 0) >= self._max_context,
                )
            cause = str(error["message"])[:MAX_MESSAGE_LENGTH]
        except _MALFORMED:
            cause = "it sent an event that is not a chat completion's"
        raise TrioletError(f"{self._server.authority} broke off its reply: {cause}")
