"""Anthropic's Messages API."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from triolet import Chunk, InvalidRequestError, Runtime, Stream
from triolet.http import _json
from triolet.http._dialects import fields
from triolet.http._dialects.dialect import TranslatedRequest
from triolet.http._dialects.fields import Body
from triolet.http._dialects.parts import Part, Parts, parts_of
from triolet.http._problems import Problem

UNSUPPORTED: dict[str, tuple[object, ...]] = {"mcp_servers": ([],), "container": ()}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def read(body: Body) -> TranslatedRequest:
    fields.refuse(body, UNSUPPORTED)
    messages = [
        each | {"source": name} for name, given in fields.objects(body.get("messages"), "messages")
        for each in _read_message(name, given)
    ]  # fmt: skip
    if not messages:
        raise InvalidRequestError("messages must have at least one message", "messages")
    if system := fields.text_of(body.get("system", ""), "system", ("text",)):
        messages.insert(0, {"role": "system", "content": system, "source": "system"})
    request = fields.translate_options(
        messages, body, {"max_tokens": "max_tokens", "stop_sequences": "stop"}
    )
    fields.name_sources(request)
    last = messages[-1]
    request.options["continue_final_message"] = (
        last["role"] == "assistant" and "tool_calls" not in last
    )
    request.options["tools"] = [
        _read_tool(*each) for each in fields.objects(body.get("tools", []), "tools")
    ]
    if choice := fields.an_object(body, "tool_choice"):
        kind = str(choice.get("type"))
        if kind != "tool" and kind not in _TOOL_CHOICES:
            raise InvalidRequestError(
                "tool_choice.type must be auto, any, tool or none", "tool_choice"
            )
        request.options["tool_choice"] = _TOOL_CHOICES.get(kind, {"function": choice})
        request.options["parallel_tool_calls"] = not fields.switch(
            choice, "disable_parallel_tool_use"
        )
    fields.set_thinking(
        request, fields.an_object(body, "thinking").get("type", "disabled") != "disabled"
    )
    output = fields.an_object(fields.an_object(body, "output_config"), "format")
    if wanted := output or fields.an_object(body, "output_format"):
        fields.set_format(request, wanted.get("type"), wanted.get("schema"), "output_config.format")
    return request


def _read_tool(name: str, tool: Body) -> Body:
    if tool.get("type") not in (None, "custom"):
        raise InvalidRequestError(f"{name} is a built-in tool, which is not supported", name)
    return {"function": tool | {"parameters": tool.get("input_schema")}}


def _read_message(name: str, given: Body) -> Iterator[Body]:
    """A tool's result is a part of a user's message here, and a message of its own in templates."""
    message = {"role": given.get("role"), "content": given.get("content")}
    if not isinstance(message["content"], list):
        yield message
        return
    texts, has_results = [], False
    for field, part in fields.objects(given["content"], f"{name}.content"):
        match part.get("type"):
            case "text":
                texts.append(part)
            case "thinking":
                message["reasoning_content"] = part.get("thinking")
            case "redacted_thinking":
                pass
            case "tool_use":
                function = {"name": part.get("name"), "arguments": part.get("input")}
                calls = message.setdefault("tool_calls", [])
                calls.append({"id": part.get("id"), "function": function})  # type: ignore[union-attr]
            case "tool_result":
                text = fields.text_of(part.get("content") or "", f"{field}.content", ("text",))
                text = f"Error: {text}" if part.get("is_error") else text
                has_results = True
                yield {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": text}
            case _:
                raise InvalidRequestError(f"{field} is not text, thinking or tool use", field)
    if texts or not has_results:
        yield message | {"content": texts}


def error_body(problem: Problem) -> Body:
    fallback = "api_error" if problem.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(problem.status, fallback)
    return {"type": "error", "error": {"type": kind, "message": problem.message}}


class Writer:
    """Writes a reply as a message, or as the events that build one."""

    def __init__(self, runtime: Runtime, request_id: str, body: Body) -> None:
        self._head = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": runtime.model,
        }
        self._parts = Parts()

    def whole(self, stream: Stream) -> object:
        content = [_part_json(part) for part in parts_of(stream.choice(0))]
        return self._head | {"content": content, **_ending(stream), "usage": _usage(stream)}

    def events(self, stream: Stream, chunks: Sequence[Chunk]) -> Iterator[bytes]:
        if not self._parts.all:
            unknown: Body = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield _event("message_start", message=self._head | unknown | {"usage": _usage(stream)})
        for chunk in chunks:
            for change, part, text in self._parts.add(chunk):
                if change == "open":
                    yield _event(
                        "content_block_start", index=part.index, content_block=_part_json(part)
                    )
                elif change == "add":
                    kind, key = _DELTAS[part.kind]
                    yield _event(
                        "content_block_delta", index=part.index, delta={"type": kind, key: text}
                    )
                else:
                    yield _event("content_block_stop", index=part.index)
        if stream.finish_reason:
            yield _event("message_delta", delta=_ending(stream), usage=_usage(stream))
            yield _event("message_stop")

    def error_event(self, problem: Problem) -> bytes:
        return _json.event(error_body(problem), "error")


def _event(kind: str, **data: object) -> bytes:
    return _json.event({"type": kind, **data}, kind)


def _part_json(part: Part) -> Body:
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    if part.call is None:
        return {"type": "text", "text": part.text}
    arguments = {}
    with suppress(ValueError, RecursionError):  # As when max_tokens has cut them short.
        _json.dump(parsed := json.loads(part.text))
        arguments = parsed if isinstance(parsed, dict) else {}
    return {"type": "tool_use", "id": part.call.id, "name": part.call.name, "input": arguments}


def _ending(stream: Stream) -> Body:
    stop = stream.choice(0).stop_string if stream.finish_reason == "stop" else None
    reason = "stop_sequence" if stop else _STOP_REASONS[stream.finish_reason or "stop"]
    return {"stop_reason": reason, "stop_sequence": stop}


def _usage(stream: Stream) -> Body:
    usage = stream.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # Here the two add up.
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
