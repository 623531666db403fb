"""The routes that embed and rerank."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse

from triolet import Runtime
from triolet.http import _json
from triolet.http._dialects import encoding
from triolet.http._dialects.dialect import TranslatedRequest
from triolet.http._problems import Problem
from triolet.http._routes._generation import generates
from triolet.http._server._exchange import Deferred, Exchange, current_exchange

RESULT_BYTES = 128  # For the objects around one text's result, while the response is being sent.
CHARACTER_BYTES = 48  # For a character as escaped JSON, in the copies on its way to the socket.


def add_routes(app: QuartTrio, runtime: Runtime) -> None:
    @app.post("/v1/embeddings")
    @generates(runtime)
    async def embed() -> TrioResponse:
        exchange = current_exchange()
        body = await exchange.read_json(runtime)
        request = encoding.read_embedding(body)
        vector_bytes = 4 * runtime.limits.max_dimensions
        exchange.expect(encoding.count_texts(request) * (RESULT_BYTES + vector_bytes), "input")

        async def compute() -> object:
            embeddings = await runtime.embed(
                request.prompt, **request.options, request_id=exchange.request_id
            )
            return encoding.write_embeddings(runtime.embedding_model, body, embeddings)

        return Deferred(partial(_answer, exchange, request, compute))

    @app.post("/rerank")
    @app.post("/v1/rerank")
    @app.post("/v2/rerank")
    @generates(runtime)
    async def rerank() -> TrioResponse:
        exchange = current_exchange()
        body = await exchange.read_json(runtime)
        request = encoding.read_rerank(body)
        size = RESULT_BYTES * encoding.count_texts(request)
        exchange.expect(size + CHARACTER_BYTES * encoding.longest_echo(body, request), "documents")

        async def compute() -> object:
            ranking = await runtime.rerank(
                documents=request.prompt, **request.options, request_id=exchange.request_id
            )
            return encoding.write_ranking(
                runtime.rerank_model, exchange.request_id, body, request.prompt, ranking
            )

        return Deferred(partial(_answer, exchange, request, compute))


async def _answer(
    exchange: Exchange, request: TranslatedRequest, compute: Callable[[], Awaitable[object]]
) -> None:
    """The runtime has counted any error of *compute*, so the app's own handler must not see it."""
    try:
        with request.in_clients_terms():
            response = await compute()
    except Exception as error:
        problem = Problem.of(error)
        await exchange.refuse(problem, problem.to_json())
        return
    await exchange.end(await exchange.write_most(_json.pieces(response)))
