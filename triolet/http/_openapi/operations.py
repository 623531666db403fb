"""Says what each route does, which table checks its body, and what it answers with."""

from __future__ import annotations

import attrs

from triolet.http._dialects import anthropic, encoding, openai, responses
from triolet.http._dialects.fields import Body, FieldTable
from triolet.http._openapi import replies
from triolet.http._openapi.schemas import OBJECT, Schema
from triolet.http._routes import _tokens


@attrs.frozen
class Operation:
    """Describes one method of one path.

    Attributes:
        reply: The schema of its answer, if that can be JSON.
        text_types: The media types of its other answers.
        no_content: What a 204 means, if it can answer with one.
        error: The name of its errors' schema.
    """

    summary: str
    reply: Schema | None = None
    fields: FieldTable | None = None
    example: Body | None = None
    text_types: tuple[str, ...] = ()
    no_content: str | None = None
    error: str = "Error"


_EVENTS = ("text/event-stream",)
_CHAT: Body = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}
_RERANK = Operation(
    "Order documents by how well they answer a query",
    replies.RANKING,
    encoding.RERANK_FIELDS,
    {"query": "What is a triolet?", "documents": ["A small flute.", "A poem of eight lines."]},
)

OPERATIONS = {
    "POST /v1/chat/completions": Operation(
        "Reply to a chat, as OpenAI's API does",
        replies.CHAT_COMPLETION,
        openai.requests.CHAT_FIELDS,
        _CHAT,
        _EVENTS,
    ),
    "POST /v1/completions": Operation(
        "Go on with a text, as OpenAI's API does",
        replies.TEXT_COMPLETION,
        openai.requests.COMPLETION_FIELDS,
        {"prompt": "Once upon a time", "max_tokens": 32},
        _EVENTS,
    ),
    "POST /v1/responses": Operation(
        "Reply to a chat, as OpenAI's Responses API does",
        replies.RESPONSE,
        responses.requests.FIELDS,
        {"input": "Hello!", "max_output_tokens": 32},
        _EVENTS,
    ),
    "GET /v1/responses/{response_id}": Operation("Read a stored response", replies.RESPONSE),
    "DELETE /v1/responses/{response_id}": Operation(
        "Forget a stored response", replies.DELETED_RESPONSE
    ),
    "POST /v1/messages": Operation(
        "Reply to a chat, as Anthropic's Messages API does",
        replies.MESSAGE,
        anthropic.requests.FIELDS,
        _CHAT,
        _EVENTS,
        error="MessagesError",
    ),
    "POST /v1/messages/count_tokens": Operation(
        "Count the tokens of a body for /v1/messages",
        replies.TOKEN_COUNT,
        anthropic.requests.FIELDS,
        _CHAT,
        error="MessagesError",
    ),
    "POST /v1/embeddings": Operation(
        "Turn texts into vectors",
        replies.EMBEDDINGS,
        encoding.EMBEDDING_FIELDS,
        {"input": ["A poem of eight lines."]},
    ),
    "POST /v1/rerank": _RERANK,
    "POST /v2/rerank": _RERANK,
    "POST /rerank": _RERANK,
    "POST /tokenize": Operation(
        "Turn a text, or a body for /v1/chat/completions, into tokens",
        replies.TOKENS,
        _tokens.TOKENIZE_FIELDS,
        {"prompt": "Hello!"},
    ),
    "POST /detokenize": Operation(
        "Turn tokens into text", replies.TEXT, _tokens.DETOKENIZE_FIELDS, {"tokens": [72, 105]}
    ),
    "POST /streams": Operation(
        "Make a stream that an EventSource can read, from a chat with no n, tools or logprobs",
        replies.STREAM,
        openai.requests.CHAT_FIELDS,
        _CHAT,
    ),
    "GET /streams/{key}": Operation(
        "Read a stream, from its start or after the event that Last-Event-ID names",
        text_types=_EVENTS,
        no_content="The stream has ended, and the client has all of it.",
    ),
    "DELETE /streams/{key}": Operation("End a stream and forget it", no_content="It is gone."),
    "GET /v1/models": Operation("List the models that are loaded", replies.MODELS),
    "GET /v1/models/{name}": Operation("Describe one of the models", replies.MODEL),
    "GET /health": Operation("Say whether the server takes requests", replies.HEALTH),
    "GET /stats": Operation("Count requests, blocks, memory and tokens", replies.STATISTICS),
    "GET /metrics": Operation("Give the metrics, for Prometheus", text_types=("text/plain",)),
    "DELETE /cache": Operation("Forget every cached prefix", replies.CLEARED_CACHE),
    "GET /": Operation("Serve the chat page", text_types=("text/html",)),
    "GET /assets/{name}": Operation(
        "Serve a file of the chat page",
        text_types=("text/css", "text/html", "text/javascript", "image/svg+xml"),
    ),
    "GET /openapi.json": Operation("Give this document", OBJECT),
}
