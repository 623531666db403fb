"""OpenAI's Responses API, without stored state."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence

from triolet import Chunk, InvalidRequestError, Runtime, Stream
from triolet.http import _json
from triolet.http._dialects import fields
from triolet.http._dialects.dialect import TranslatedRequest
from triolet.http._dialects.fields import Body
from triolet.http._dialects.parts import Part, Parts, parts_of
from triolet.http._problems import Problem

UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
    "background": (False,),
    "top_logprobs": (0,),
}
_NAMES = {"max_output_tokens": "max_tokens", "parallel_tool_calls": "parallel_tool_calls"}
_TEXT = ("input_text", "output_text", "text", "reasoning_text")
# What a response repeats of its request, with the defaults.
_REPEATED: Body = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def read(body: Body) -> TranslatedRequest:
    fields.refuse(body, UNSUPPORTED)
    if "message.output_text.logprobs" in str(body.get("include")):
        raise InvalidRequestError("include: logprobs need /v1/chat/completions", "include")
    given = body.get("input")
    messages = _read_items(
        [{"role": "user", "content": given}] if isinstance(given, str) else given
    )
    if not messages:
        raise InvalidRequestError("input must have at least one item", "input")
    if instructions := fields.text_of(body.get("instructions", ""), "instructions", _TEXT):
        messages.insert(0, {"role": "system", "content": instructions, "source": "instructions"})
    request = fields.translate_options(messages, body, _NAMES)
    request.aliases["messages"] = "input"
    fields.name_sources(request)
    tools = fields.objects(body.get("tools", []), "tools")
    request.options["tools"] = [{"type": tool.get("type"), "function": tool} for _, tool in tools]
    choice = body.get("tool_choice")
    if isinstance(choice, dict):  # Flat here, and nested under its type in a chat completion.
        choice = {"type": choice.get("type"), "function": choice, "allowed_tools": choice}
    request.options["tool_choice"] = choice
    if wanted := fields.an_object(fields.an_object(body, "text"), "format"):
        fields.set_format(request, wanted.get("type"), wanted.get("schema"), "text.format")
    if effort := fields.an_object(body, "reasoning").get("effort"):
        fields.set_thinking(request, effort != "none")
    return request


def _read_items(items: object) -> list[Body]:
    """An assistant's reasoning, text and calls are three items here, and one message elsewhere."""
    messages: list[Body] = []

    def assistant(*, without: str = "") -> Body:
        if not messages or messages[-1]["role"] != "assistant" or without in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    for name, item in fields.objects(items, "input"):
        match item.get("type") or "message":
            case "message":
                text = fields.text_of(item.get("content"), f"{name}.content", _TEXT)
                if item.get("role") == "assistant":
                    assistant(without="content")["content"] = text
                else:
                    messages.append({"role": item.get("role"), "content": text})
            case "reasoning":
                text = fields.text_of(item.get("content") or "", f"{name}.content", _TEXT)
                assistant(without="content")["reasoning_content"] = text
            case "function_call":
                call = {"id": item.get("call_id"), "function": item}
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                text = fields.text_of(item.get("output"), f"{name}.output", _TEXT)
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": text}
                )
            case _:
                raise InvalidRequestError(f"the type of {name} is not supported", name)
        messages[-1]["source"] = name
    return messages


class Writer:
    """Writes a reply as a response object, or as the events that build one."""

    def __init__(self, runtime: Runtime, request_id: str, body: Body) -> None:
        self._id = request_id
        self._parts = Parts()
        self._numbers = itertools.count()
        self._head = {name: body.get(name, default) for name, default in _REPEATED.items()}
        for name, value in self._head.items():
            try:
                _json.dump(value)
            except ValueError:
                raise InvalidRequestError(f"{name} must not hold NaN or infinity", name) from None
        self._head |= {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": runtime.model,
            "store": False,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def whole(self, stream: Stream) -> object:
        return self._response(stream, parts_of(stream.choice(0)))

    def events(self, stream: Stream, chunks: Sequence[Chunk]) -> Iterator[bytes]:
        yield from self._opening()
        for chunk in chunks:
            is_cut = chunk.finish_reason == "length"
            for change, part, text in self._parts.add(chunk):
                yield from self._part_events(change, part, text, is_cut)
        if stream.finish_reason:
            response = self._response(stream, self._parts.all)
            yield self._event(response["status"], response=response)

    def error_event(self, problem: Problem) -> bytes:
        """The SDK raises for the first event. Other clients look for the second."""
        error = problem.to_json()["error"]
        opening = b"".join(self._opening())
        data = error | {"type": "error", "error": error, "sequence_number": next(self._numbers)}
        failed = self._head | {"status": "failed", "error": error | {"code": "server_error"}}
        return opening + _json.event(data, "error") + self._event("failed", response=failed)

    def _opening(self) -> Iterator[bytes]:
        if not self._parts.all:
            yield self._event("created", response=self._head)
            yield self._event("in_progress", response=self._head)

    def _part_events(self, change: str, part: Part, text: str, is_cut: bool) -> Iterator[bytes]:
        item = {"output_index": part.index}
        place: Body = item | {"item_id": self._item_id(part)}
        if part.call is None:
            place["content_index"] = 0
        extra: Body = {"logprobs": []} if part.kind == "text" else {}
        if change == "open":
            yield self._event("output_item.added", **item, item=self._item(part, "in_progress"))
            if part.call is None:
                yield self._event("content_part.added", **place, part=_content(part))
        elif change == "add":
            yield self._event(f"{_STREAMS[part.kind]}.delta", **place, **extra, delta=text)
        else:
            whole = (
                {"name": part.call.name, "arguments": part.text}
                if part.call
                else {"text": part.text}
            )
            yield self._event(f"{_STREAMS[part.kind]}.done", **place, **extra, **whole)
            if part.call is None:
                yield self._event("content_part.done", **place, part=_content(part))
            status = "incomplete" if is_cut else "completed"
            yield self._event("output_item.done", **item, item=self._item(part, status))

    def _event(self, kind: str, **data: object) -> bytes:
        head = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return _json.event(head | data, f"response.{kind}")

    def _response(self, stream: Stream, parts: list[Part]) -> Body:
        usage, is_cut = stream.usage, stream.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [
                self._item(each, status if each is parts[-1] else "completed") for each in parts
            ],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }

    def _item_id(self, part: Part) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[part.kind]
        return f"{prefix}_{self._id}_{part.index}"

    def _item(self, part: Part, status: str) -> Body:
        item = {"id": self._item_id(part), "status": status}
        if call := part.call:
            return item | {
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": part.text,
            }
        content = [] if status == "in_progress" else [_content(part)]
        if part.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}


def _content(part: Part) -> Body:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
