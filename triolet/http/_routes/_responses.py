"""The routes of the Responses API, whose requests may lean on what earlier ones have stored."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

import quart
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse

from triolet import Runtime, RuntimeClosedError
from triolet._checks import check_text
from triolet.http._dialects import responses
from triolet.http._dialects.fields import Body, Unsupported
from triolet.http._problems import Refusal
from triolet.http._routes._generation import answer, generates
from triolet.http._routes._stored import ResponseStore, StoredImage, StoredResponse
from triolet.http._server._exchange import Deferred, Exchange, current_exchange, json_response

SENDING_COPIES = 4  # Of a stored response: itself, in case it is dropped, and those for the socket.


def add_routes(app: QuartTrio, runtime: Runtime, ttl: float) -> None:
    store = ResponseStore(runtime, ttl)

    @app.post("/v1/responses")
    @generates(runtime)
    async def create_response() -> TrioResponse:
        exchange, sees = current_exchange(), runtime.limits.max_image_tokens > 0
        body = await exchange.read_json(runtime, with_images=sees)
        items = await _gather_items(store, exchange, body)
        request, toolbox = responses.read(body, items, sees=sees)
        exchange.confirm_images(request.image_bytes)
        is_stored = body.get("store", True) and ttl > 0
        writer = responses.Writer(runtime, body, toolbox, is_stored=is_stored)

        async def keep() -> None:
            if is_stored:
                with suppress(RuntimeClosedError):  # The reply is whole all the same.
                    await store.keep(writer.response, [item for _, item in items], request.images)

        return Deferred(partial(answer, runtime, exchange, request, writer, keep))

    @app.get("/v1/responses/<response_id>")
    async def show_response(response_id: str) -> TrioResponse:
        if (stream := quart.request.args.get("stream", "false")) != "false":
            raise Unsupported("events are not stored, so leave it out").error("stream", stream)
        pieces = list(_find(store, response_id, None).to_json())
        exchange = current_exchange()
        exchange.hold(runtime, SENDING_COPIES * sum(map(len, pieces)))

        async def send() -> None:
            await exchange.end(await exchange.write_most(pieces))

        return Deferred(send)

    @app.delete("/v1/responses/<response_id>")
    async def delete_response(response_id: str) -> TrioResponse:
        _find(store, response_id, None)
        store.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


async def _gather_items(
    store: ResponseStore, exchange: Exchange, body: Body
) -> list[responses.Item]:
    """Return the whole conversation, with stored items in the places of references to them."""
    given = responses.list_items(body)
    earlier: tuple[bytes, ...] = ()
    images: tuple[StoredImage, ...] = ()
    if previous_id := body.get("previous_response_id"):
        previous = _find(store, previous_id, "previous_response_id")
        earlier, images = (*previous.history, *previous.output), previous.images
    referred = [_find_item(store, *each) for each in given if responses.is_reference(each[1])]
    if not (earlier or referred):
        return given
    image_bytes = sum(len(image.data) for image in images)
    parsed = await exchange.parse_more([*earlier, *referred], image_bytes, "input")
    for image in images:
        image.put_into(parsed)
    recalled = iter(parsed)
    items = [("previous_response_id", next(recalled)) for _ in earlier]
    return items + [
        (name, next(recalled) if responses.is_reference(item) else item) for name, item in given
    ]


def _find(store: ResponseStore, response_id: str, param: str | None) -> StoredResponse:
    if (stored := store.find(response_id)) is None:
        code = "previous_response_not_found" if param else "response_not_found"
        raise Refusal(404, code, _explain(store, "response", response_id), param)
    return stored


def _find_item(store: ResponseStore, name: str, reference: Body) -> bytes:
    item_id = check_text(f"{name}.id", reference.get("id"))
    response_id, index = responses.locate_item(item_id) or ("", 0)
    stored = store.find(response_id)
    if stored is None or index >= len(stored.output):
        raise Refusal(404, "item_not_found", _explain(store, "item", item_id), name)
    return stored.output[index]


def _explain(store: ResponseStore, kind: str, missing_id: str) -> str:
    return (
        f"the {kind} {missing_id[:64]!a} is not stored. A response is kept in this server's "
        f"memory for {store.ttl:g} s after its last use (--response-ttl), unless store was false, "
        "it was deleted, or live requests needed the room; send the whole history in input"
    )
