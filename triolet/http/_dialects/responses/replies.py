"""Writes the replies of ``/v1/responses``."""

from __future__ import annotations

import itertools
import re
import secrets
import time
from collections.abc import Iterator, Sequence

from triolet import Chunk, InvalidRequestError, Runtime, Stream
from triolet.http import _json
from triolet.http._dialects.fields import Body
from triolet.http._dialects.parts import Part, Parts, parts_of
from triolet.http._dialects.responses.tools import Toolbox, is_left_out
from triolet.http._problems import Problem

# What a response repeats of its request, with the defaults.
_REPEATED: Body = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_ID_PREFIXES = {
    "reasoning": "rs",
    "text": "msg",
    "function": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


def locate_item(item_id: str) -> tuple[str, int] | None:
    """Return the response that an output item's id belongs to, and the item's index there."""
    found = re.fullmatch(r"[a-z]+_([0-9a-f]{32})_([0-9]{1,6})", item_id)
    return (f"resp_{found[1]}", int(found[2])) if found else None


class Writer:
    """Writes a reply as a response object, or as the events that build one.

    Attributes:
        response: The response so far. It has its output and usage once the reply is whole.
    """

    def __init__(self, runtime: Runtime, body: Body, toolbox: Toolbox, *, is_stored: bool) -> None:
        # Whoever knows the id can read the response. So it is not the request's id, which clients
        # may choose and which is logged.
        self._key = secrets.token_hex(16)
        self._tools = toolbox.by_function
        self._parts = Parts()
        self._numbers = itertools.count()
        self._is_created = False
        self.response: Body = _repeat(body) | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": runtime.model,
            "store": is_stored,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def whole(self, stream: Stream) -> object:
        self._finish(stream, parts_of(stream.choice(0)))
        return self.response

    def events(self, stream: Stream, chunks: Sequence[Chunk]) -> Iterator[bytes]:
        yield self._opening()
        for chunk in chunks:
            for change, part, text in self._parts.add(chunk):
                if change == "open":
                    yield from self._open(part)
                elif change == "add":
                    yield from self._add(part, text)
                else:
                    is_cut = change == "end" and chunk.finish_reason == "length"
                    yield from self._close(part, "incomplete" if is_cut else "completed")
        if stream.finish_reason:
            self._finish(stream, self._parts.all)
            yield self._event(self.response["status"], response=self.response)

    def heartbeat(self) -> bytes:
        return self._opening() or self._event("in_progress", response=self.response)

    def error_body(self, problem: Problem) -> object:
        return problem.to_json()

    def error_event(self, problem: Problem) -> bytes:
        """The SDK raises for the first event. Other clients look for the second."""
        opening, error = self._opening(), problem.to_json()["error"]
        data = error | {"type": "error", "error": error, "sequence_number": next(self._numbers)}
        code = _FAILURE_CODES.get(problem.status, "server_error")
        failed = self.response | {"status": "failed", "error": error | {"code": code}}
        return opening + _json.event(data, "error") + self._event("failed", response=failed)

    def _opening(self) -> bytes:
        """The events that begin a stream, unless they have been sent."""
        kinds, self._is_created = () if self._is_created else ("created", "in_progress"), True
        return b"".join(self._event(kind, response=self.response) for kind in kinds)

    def _open(self, part: Part) -> Iterator[bytes]:
        item = self._item(part, "in_progress")
        yield self._event("output_item.added", output_index=part.index, item=item)
        if part.call is None:
            yield self._part_event("content_part.added", part, part=_content(part))

    def _add(self, part: Part, text: str) -> Iterator[bytes]:
        """The calls of other tools than functions can only be translated once they are whole."""
        match self._kind(part):
            case "reasoning":
                yield self._part_event("reasoning_text.delta", part, delta=text)
            case "text":
                yield self._part_event("output_text.delta", part, delta=text, logprobs=[])
            case "function":
                yield self._part_event("function_call_arguments.delta", part, delta=text)

    def _close(self, part: Part, status: str) -> Iterator[bytes]:
        item = self._item(part, status)
        match self._kind(part):
            case "reasoning":
                yield self._part_event("reasoning_text.done", part, text=part.text)
            case "text":
                yield self._part_event("output_text.done", part, text=part.text, logprobs=[])
            case "function":
                whole = {"name": item["name"], "arguments": part.text}
                yield self._part_event("function_call_arguments.done", part, **whole)
            case "custom":
                yield self._part_event("custom_tool_call_input.delta", part, delta=item["input"])
                yield self._part_event("custom_tool_call_input.done", part, input=item["input"])
        if part.call is None:
            yield self._part_event("content_part.done", part, part=_content(part))
        yield self._event("output_item.done", output_index=part.index, item=item)

    def _part_event(self, kind: str, part: Part, /, **data: object) -> bytes:
        place = {"output_index": part.index, "item_id": self._item_id(part)}
        return self._event(kind, **place, **({} if part.call else {"content_index": 0}), **data)

    def _event(self, kind: str, **data: object) -> bytes:
        head = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return _json.event(head | data, f"response.{kind}")

    def _finish(self, stream: Stream, parts: list[Part]) -> None:
        usage, is_cut = stream.usage, stream.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        cache_use = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
        self.response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [
                self._item(each, status if each is parts[-1] else "completed") for each in parts
            ],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": cache_use,
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }

    def _kind(self, part: Part) -> str:
        return self._tools[part.call.name].kind if part.call else part.kind

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[self._kind(part)]}_{self._key}_{part.index}"

    def _item(self, part: Part, status: str) -> Body:
        item = {"id": self._item_id(part), "status": status}
        if call := part.call:
            return {**item, "call_id": call.id, **self._tools[call.name].call_json(part)}
        content = [] if status == "in_progress" else [_content(part)]
        if part.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}


def _repeat(body: Body) -> Body:
    repeated: Body = {name: body.get(name, default) for name, default in _REPEATED.items()}
    repeated["tools"] = [each for each in repeated["tools"] if not is_left_out("tools", each)]
    for name, value in repeated.items():
        try:
            _json.dump(value)
        except ValueError:
            raise InvalidRequestError(f"{name} must not hold NaN or infinity", name) from None
    return repeated


def _content(part: Part) -> Body:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
