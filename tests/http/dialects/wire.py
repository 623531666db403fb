"""Asks the fake site, and holds every answer to the types of the official SDKs."""

import functools
import json

import anthropic.types
import openai.types
import openai.types.chat
import openai.types.responses
import pydantic

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

# For each route, the type of a whole reply and that of an event.
TYPES = {
    CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    TEXT: (openai.types.Completion, openai.types.Completion),
    RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}
# The fields that we send and the SDKs' types don't declare. Any other is a misspelling.
EXTENSIONS = {
    ("ChatCompletionMessage", "reasoning_content"),  # As DeepSeek and llama.cpp.
    ("ChoiceDelta", "reasoning_content"),
    ("ChatCompletion", "prompt_logprobs"),  # As vLLM.
    ("CompletionChoice", "prompt_logprobs"),
    ("Response", "store"),
    ("ResponseCustomToolCall", "status"),  # Vercel's SDK needs it.
    ("ResponseFunctionCallArgumentsDoneEvent", "name"),  # Older releases of the SDK need it.
    ("ResponseErrorEvent", "error"),  # Only this makes the SDK raise.
}

_adapter = functools.cache(pydantic.TypeAdapter)


def validate(kind, value, *, allows_extras=False):
    parsed = _adapter(kind).validate_json(json.dumps(value), strict=True)
    assert allows_extras or set(_extras(parsed)) <= EXTENSIONS
    return parsed


def _extras(value):
    if isinstance(value, pydantic.BaseModel):
        yield from ((type(value).__name__, name) for name in value.model_extra or ())
        value = [getattr(value, name) for name in type(value).model_fields]
    for each in value if isinstance(value, list) else ():
        yield from _extras(each)


def validate_error(path, body):
    if path.startswith(MESSAGES):
        validate(anthropic.types.ErrorResponse, body)
    else:
        validate(openai.types.ErrorObject, body["error"])


def validate_events(path, events):
    for event in events:
        data = event["data"]
        if path in (RESPONSES, MESSAGES):
            assert event["event"] == data["type"]
        if data == "[DONE]" or (path, data) == (MESSAGES, {"type": "ping"}):
            continue  # The SDKs pass over these, and have no type for them.
        if "error" in data and path != RESPONSES:
            validate_error(path, data)
        else:
            validate(TYPES[path][1], _without_known_nulls(path, data))
    if path == RESPONSES:
        assert [each["data"]["sequence_number"] for each in events] == list(range(len(events)))


def _without_known_nulls(path, completion):
    """OpenAI's own completions have these nulls, though the SDK's type leaves no room for them."""
    if path != TEXT:
        return completion
    completion = json.loads(json.dumps(completion))
    for choice in completion["choices"]:
        choice["finish_reason"] = choice["finish_reason"] or "stop"  # Null until a stream's end.
        for name in ("token_logprobs", "top_logprobs"):  # Null for a prompt's first token.
            if (values := (choice["logprobs"] or {}).get(name)) and values[0] is None:
                del values[0]
    return completion


async def ask(site, path, body, *, says=None, status=200, **headers):
    """Post *body*, with the model's reply being *says*, and return the checked response."""
    if says is not None:
        site.worker.model.script = says
    response = await site.ask("POST", path, body, **headers)
    assert response.status == status, response.body
    if status != 200:
        validate_error(path, response.json)
    elif body.get("stream"):
        validate_events(path, response.events)
    else:
        validate(TYPES[path][0], _without_known_nulls(path, response.json))
    return response


async def prompt_of(site, path, body, **how):
    """Ask as `ask` does, and return the text of the prompt that the model was given."""
    model, prompts = site.worker.model, []

    def run(step):
        prompts.extend(span.tokens[: span.num_prompt_tokens] for span in step.spans)
        return type(model).run(model, step)

    model.run = run
    try:
        await ask(site, path, body, **{"says": "OK"} | how)
    finally:
        del model.run
    return site.runtime.detokenize(prompts[-1])


def call_of(name, **arguments):
    """The text with which the fake model calls a tool."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def in_order(text, *pieces):
    for piece in pieces:
        _, found, text = text.partition(piece)
        if not found:
            return False
    return True
