"""Routes that tokenize and compute nothing."""

from __future__ import annotations

import trio
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse

from triolet import InvalidRequestError, Runtime
from triolet.http import _json
from triolet.http._dialects import anthropic, openai
from triolet.http._dialects.dialect import TranslatedRequest
from triolet.http._dialects.fields import Body, FieldTable, Unsupported
from triolet.http._routes._generation import read_request
from triolet.http._server._exchange import current_exchange, json_response

TOKEN_BYTES = (
    24  # For an id in a response: its digits, in the copies made on the way to the socket.
)
CHARACTER_BYTES = 6  # For a character of JSON that is in a response twice, in those same copies.
SLICE_TOKENS = 4096

_NO_PIECES = Unsupported("send the ids to /detokenize for their text", (False,))
TOKENIZE_FIELDS = FieldTable(
    options={"timeout": "timeout"},
    translated={
        "prompt": (str,),
        "content": (str,),
        "messages": (list,),
        "add_special_tokens": (bool,),
        "add_special": (bool,),
    },
    refused={"with_pieces": _NO_PIECES, "return_token_strs": _NO_PIECES},
)
DETOKENIZE_FIELDS = FieldTable(translated={"tokens": (list,)}, required=("tokens",))


def add_routes(app: QuartTrio, runtime: Runtime) -> None:
    """The first two take and give the fields of both vLLM and llama.cpp."""

    @app.post("/tokenize")
    async def tokenize() -> TrioResponse:
        _, request = await read_request(runtime, _read_tokenize)
        tokens = await _tokenize(runtime, request)
        current_exchange().expect(TOKEN_BYTES * len(tokens), "prompt")
        limit = runtime.limits.max_context
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": limit})

    @app.post("/detokenize")
    async def detokenize() -> TrioResponse:
        body = await current_exchange().read_json(runtime)
        DETOKENIZE_FIELDS.check(body)
        tokens, length = body["tokens"], 0
        for start in range(0, len(tokens), SLICE_TOKENS):  # A token can be a hundred characters.
            length += len(_json.dump(runtime.detokenize(tokens[start : start + SLICE_TOKENS])))
            current_exchange().expect(CHARACTER_BYTES * length, "tokens")
            await trio.lowlevel.checkpoint()
        text = runtime.detokenize(tokens)
        await _json.notice_leaving(length)
        return json_response({"prompt": text, "content": text})

    @app.post("/v1/messages/count_tokens")
    async def count_tokens() -> TrioResponse:
        _, request = await read_request(runtime, anthropic.read)
        return json_response({"input_tokens": len(await _tokenize(runtime, request))})


def _read_tokenize(body: Body, *, sees: bool) -> TranslatedRequest:
    TOKENIZE_FIELDS.check(body)
    if "messages" in body:
        return openai.read_chat(body, sees=sees)
    if (text := body.get("prompt", body.get("content"))) is None:
        raise InvalidRequestError("send a prompt, as a string, or messages", "prompt")
    request = TOKENIZE_FIELDS.translate(text, body)
    adds_special = body.get("add_special", "prompt" in body)  # Each server's own default.
    request.options["add_special_tokens"] = body.get("add_special_tokens", adds_special)
    return request


async def _tokenize(runtime: Runtime, request: TranslatedRequest) -> list[int]:
    with request.in_clients_terms():
        return await runtime.tokenize(request.prompt, **request.options)
