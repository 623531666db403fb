"""The schemas of the JSON that routes answer with. The tests hold real answers to them."""

from __future__ import annotations

import attrs

from triolet import Statistics
from triolet.http._openapi.schemas import (
    BOOLEAN,
    INTEGER,
    NUMBER,
    OBJECT,
    STRING,
    Schema,
    either,
    list_of,
    or_null,
    record,
    word,
)


def _counts(kind: type) -> Schema:
    """Describe a class whose attributes are counts, or more such classes."""
    fields = attrs.fields(attrs.resolve_types(kind))
    return record(**{it.name: _counts(it.type) if attrs.has(it.type) else INTEGER for it in fields})


def _completion(kind: str, **content: Schema) -> Schema:
    choice = record(index=INTEGER, **content, logprobs=or_null(OBJECT), finish_reason=STRING)
    usage = record(
        prompt_tokens=INTEGER,
        completion_tokens=INTEGER,
        total_tokens=INTEGER,
        prompt_tokens_details=record(cached_tokens=INTEGER),
    )
    head = {"id": STRING, "object": word(kind), "created": INTEGER, "model": STRING}
    return record(**head, choices=list_of(choice), usage=usage)


ERRORS = {
    "Error": record(error=record(message=STRING, type=STRING, param=or_null(STRING), code=STRING)),
    "MessagesError": record(type=word("error"), error=record(type=STRING, message=STRING)),
}

_CALL = record(id=STRING, type=word("function"), function=record(name=STRING, arguments=STRING))
_PART = record(type=STRING)
_INPUT_USAGE = record(prompt_tokens=INTEGER, total_tokens=INTEGER)

CHAT_COMPLETION = _completion(
    "chat.completion",
    message=record(
        {"reasoning_content": STRING, "tool_calls": list_of(_CALL)},
        role=word("assistant"),
        content=or_null(STRING),
    ),
)
TEXT_COMPLETION = _completion("text_completion", text=STRING)
RESPONSE = record(
    id=STRING,
    object=word("response"),
    created_at=INTEGER,
    model=STRING,
    status=word("completed", "incomplete"),
    output=list_of(_PART),
    usage=record(input_tokens=INTEGER, output_tokens=INTEGER, total_tokens=INTEGER),
)
DELETED_RESPONSE = record(id=STRING, object=word("response"), deleted=BOOLEAN)
MESSAGE = record(
    id=STRING,
    type=word("message"),
    role=word("assistant"),
    model=STRING,
    content=list_of(_PART),
    stop_reason=STRING,
    stop_sequence=or_null(STRING),
    usage=record(input_tokens=INTEGER, cache_read_input_tokens=INTEGER, output_tokens=INTEGER),
)
EMBEDDINGS = record(
    object=word("list"),
    model=STRING,
    data=list_of(
        record(object=word("embedding"), index=INTEGER, embedding=either(list_of(NUMBER), STRING))
    ),
    usage=_INPUT_USAGE,
)
RANKING = record(
    id=STRING,
    model=STRING,
    results=list_of(
        record({"document": record(text=STRING)}, index=INTEGER, relevance_score=NUMBER)
    ),
    usage=_INPUT_USAGE,
)
TOKEN_COUNT = record(input_tokens=INTEGER)
TOKENS = record(tokens=list_of(INTEGER), count=INTEGER, max_model_len=INTEGER)
TEXT = record(prompt=STRING, content=STRING)
MODEL = record(
    {"input_modalities": list_of(STRING)},
    id=STRING,
    object=word("model"),
    created=INTEGER,
    owned_by=STRING,
    max_model_len=INTEGER,
)
MODELS = record(object=word("list"), data=list_of(MODEL))
STREAM = record(id=STRING, url=STRING)
HEALTH = record(status=word("ok"))
STATISTICS = _counts(Statistics)
CLEARED_CACHE = record(freed_blocks=INTEGER)
