"""Writes the replies and errors of ``/v1/messages``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from triolet import Chunk, RequestTooLargeError, Runtime, Stream
from triolet.http import _json
from triolet.http._dialects.fields import Body
from triolet.http._dialects.parts import Part, Parts, parts_of
from triolet.http._problems import Problem

# Some clients only send a thought back if it has a signature. Nothing checks this one.
_SIGNATURE = "unsigned"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(problem: Problem) -> Body:
    fallback = "api_error" if problem.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(problem.status, fallback)
    message = problem.message
    if problem.code == RequestTooLargeError.reason:  # Claude Code compacts when it sees this.
        message = f"prompt is too long. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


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
        content = [_part_json(part, _SIGNATURE) for part in parts_of(stream.choice(0))]
        return self._head | {"content": content, **_ending(stream), "usage": _usage(stream)}

    def events(self, stream: Stream, chunks: Sequence[Chunk]) -> Iterator[bytes]:
        if not self._parts.all:
            unknown: Body = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield _event("message_start", message=self._head | unknown | {"usage": _usage(stream)})
        for chunk in chunks:
            for change, part, text in self._parts.add(chunk):
                yield from _part_events(change, part, text)
        if stream.finish_reason:
            yield _event("message_delta", delta=_ending(stream), usage=_usage(stream))
            yield _event("message_stop")

    def heartbeat(self) -> bytes:
        return _event("ping")

    def error_body(self, problem: Problem) -> object:
        return error_body(problem)

    def error_event(self, problem: Problem) -> bytes:
        return _json.event(error_body(problem), "error")


def _event(kind: str, **data: object) -> bytes:
    return _json.event({"type": kind, **data}, kind)


def _part_events(change: str, part: Part, text: str) -> Iterator[bytes]:
    if change == "open":
        yield _event("content_block_start", index=part.index, content_block=_part_json(part, ""))
    elif change == "add":
        kind, key = _DELTAS[part.kind]
        yield _event("content_block_delta", index=part.index, delta={"type": kind, key: text})
    else:
        if part.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield _event("content_block_delta", index=part.index, delta=delta)
        yield _event("content_block_stop", index=part.index)


def _part_json(part: Part, signature: str) -> Body:
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    if part.call is None:
        return {"type": "text", "text": part.text}
    return {"type": "tool_use", "id": part.call.id, "name": part.call.name, "input": part.arguments}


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
