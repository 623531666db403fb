"""Writes the replies of ``/v1/chat/completions`` and ``/v1/completions``."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from triolet import Choice, Chunk, Logprob, Runtime, Stream, ToolCall, Usage
from triolet.http import _json
from triolet.http._dialects import fields
from triolet.http._dialects.fields import Body
from triolet.http._problems import Problem

# An event may be taken for the first token, so most heartbeats are comments. With one every five
# seconds, this makes an event every minute, for the clients that don't count comments.
HEARTBEATS_PER_EVENT = 12


def usage_json(usage: Usage) -> Body:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def token_text(entry: Logprob) -> str:
    try:
        return entry.token_bytes.decode()
    except UnicodeDecodeError:  # OpenAI's spelling for a part of a character.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token_bytes)


def _logprob_json(entry: Logprob) -> Body:
    return {"token": token_text(entry), "logprob": entry.logprob, "bytes": list(entry.token_bytes)}


def _ranked_json(entry: Logprob, num_top: int) -> Body | None:
    """vLLM's shape for a prompt's token. Its rank is only known if it is among the likeliest."""
    if entry.logprob is None:
        return None
    ranks = {each.token_id: rank for rank, each in enumerate(entry.top, 1)}
    return {
        str(each.token_id): {
            "logprob": each.logprob,
            "rank": ranks.get(each.token_id),
            "decoded_token": token_text(each),
        }
        for each in (entry, *entry.top[:num_top])
    }


class _Writer:
    """Writes what the two routes have in common, which is all but a choice's content."""

    _prefix: str
    _object: str
    _chunk_object: str
    _empty_delta: ClassVar[Body]

    def __init__(self, runtime: Runtime, request_id: str, body: Body) -> None:
        options = fields.an_object(body, "stream_options")
        self._include_usage = fields.switch(options, "include_usage")
        self._has_logprobs = body.get("logprobs", False) is not False
        self._body = body
        self._begun: set[int] = set()
        self._ended: set[int] = set()
        self._num_heartbeats = 0  # Since the last event.
        self._head = {
            "id": f"{self._prefix}-{request_id}",
            "object": self._chunk_object,
            "created": int(time.time()),
            "model": runtime.model,
        }

    def whole(self, stream: Stream) -> Body:
        choices = (
            {"index": index, **self._content(index, choice), "finish_reason": self._reason(choice)}
            for index, choice in enumerate(stream.choices)
        )
        usage = usage_json(stream.usage)
        return self._head | {"object": self._object, "choices": choices, "usage": usage}

    def events(self, stream: Stream, chunks: Sequence[Chunk]) -> Iterator[bytes]:
        self._num_heartbeats = 0
        for chunk in chunks:
            is_first = chunk.index not in self._begun
            self._begun.add(chunk.index)
            if chunk.finish_reason:
                self._ended.add(chunk.index)
            delta = self._delta(stream, chunk, is_first)
            choice = {"index": chunk.index, **delta, "finish_reason": self._reason(chunk)}
            yield from _json.long_event(self._head | {"choices": [choice]})
        if stream.finish_reason:
            if self._include_usage:
                yield _json.event(self._head | {"choices": [], "usage": usage_json(stream.usage)})
            yield b"data: [DONE]\n\n"

    def heartbeat(self) -> bytes:
        self._num_heartbeats += 1
        if self._num_heartbeats % HEARTBEATS_PER_EVENT:
            return _json.COMMENT
        index = next(each for each in itertools.count() if each not in self._ended)
        choice = {"index": index, **self._empty_delta, "logprobs": None, "finish_reason": None}
        return _json.event(self._head | {"choices": [choice]})

    def error_body(self, problem: Problem) -> object:
        return problem.to_json()

    def error_event(self, problem: Problem) -> bytes:
        return _json.event(problem.to_json())

    def _reason(self, part: Choice | Chunk) -> str | None:
        return part.finish_reason

    def _prompt_logprobs(self, choice: Choice) -> Body:
        if (num_top := self._body.get("prompt_logprobs")) is None:
            return {}
        entries = (_ranked_json(each, int(num_top)) for each in choice.prompt_logprobs)
        return {"prompt_logprobs": entries}

    def _content(self, index: int, choice: Choice) -> Body:
        raise NotImplementedError

    def _delta(self, stream: Stream, chunk: Chunk, is_first: bool) -> Body:
        raise NotImplementedError


class ChatWriter(_Writer):
    """Writes the replies of ``/v1/chat/completions``."""

    _prefix, _object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _empty_delta: ClassVar[Body] = {"delta": {"content": ""}}

    def __init__(self, runtime: Runtime, request_id: str, body: Body) -> None:
        super().__init__(runtime, request_id, body)
        self._num_calls: Counter[int] = Counter()
        self._has_functions = bool(body.get("functions"))  # Then a call has the older shape.

    def whole(self, stream: Stream) -> Body:
        return super().whole(stream) | self._prompt_logprobs(stream.choice(0))

    def _reason(self, part: Choice | Chunk) -> str | None:
        is_function_call = self._has_functions and part.finish_reason == "tool_calls"
        return "function_call" if is_function_call else part.finish_reason

    def _content(self, index: int, choice: Choice) -> Body:
        message = choice.as_message()
        if choice.tool_calls and not choice.text:
            message["content"] = None
        if choice.tool_calls and self._has_functions:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
        return {"message": message, "logprobs": self._logprobs(choice.logprobs)}

    def _delta(self, stream: Stream, chunk: Chunk, is_first: bool) -> Body:
        # The role goes with the first token and not before, since benchmarks time the first event.
        delta: Body = {"role": "assistant"} if is_first else {}
        if chunk.text or not (chunk.reasoning or chunk.tool_calls):
            delta["content"] = chunk.text
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            delta["tool_calls"] = [self._call_delta(chunk.index, call) for call in chunk.tool_calls]
            if self._has_functions:
                delta["function_call"] = delta.pop("tool_calls")[0]["function"]
        if self._has_logprobs:
            return {"delta": delta, "logprobs": self._logprobs(chunk.logprobs)}
        return {"delta": delta}

    def _call_delta(self, choice: int, call: ToolCall) -> Body:
        """Clients join every string that they get, so the id and the name go out once."""
        if call.index < self._num_calls[choice]:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._num_calls[choice] += 1
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": call.index, "id": call.id, "type": "function", "function": function}

    def _logprobs(self, entries: Sequence[Logprob]) -> Body | None:
        return {"content": map(self._entry_json, entries)} if self._has_logprobs else None

    def _entry_json(self, entry: Logprob) -> Body:
        top = entry.top[: int(self._body.get("top_logprobs", 0))]
        return _logprob_json(entry) | {"top_logprobs": [_logprob_json(each) for each in top]}


class CompletionWriter(_Writer):
    """Writes the replies of ``/v1/completions``."""

    _prefix, _object, _chunk_object = "cmpl", "text_completion", "text_completion"
    _empty_delta: ClassVar[Body] = {"text": ""}

    def __init__(self, runtime: Runtime, request_id: str, body: Body) -> None:
        super().__init__(runtime, request_id, body)
        self._detokenize = runtime.detokenize
        self._offsets: Counter[int] = Counter()

    def _content(self, index: int, choice: Choice) -> Body:
        return self._text(index, choice, choice) | self._prompt_logprobs(choice)

    def _delta(self, stream: Stream, chunk: Chunk, is_first: bool) -> Body:
        return self._text(chunk.index, chunk, stream.choice(chunk.index) if is_first else None)

    def _text(self, index: int, part: Choice | Chunk, beginning: Choice | None) -> Body:
        text, runs = part.text, [part.logprobs]
        if beginning is not None and self._body.get("echo"):
            text = self._prompt_text(index, beginning) + text
            runs.insert(0, beginning.prompt_logprobs)
        if not self._has_logprobs:
            return {"text": text, "logprobs": None}

        def entries() -> Iterator[Logprob]:
            return itertools.chain(*runs)

        logprobs = {
            "tokens": map(token_text, entries()),
            "token_logprobs": (entry.logprob for entry in entries()),
            "top_logprobs": map(self._top_json, entries()),
            "text_offset": (self._advance(index, entry) for entry in entries()),
        }
        return {"text": text, "logprobs": logprobs}

    def _prompt_text(self, index: int, choice: Choice) -> str:
        prompt: Any = self._body["prompt"]
        if isinstance(prompt, list) and isinstance(prompt[0], str | list):
            prompt = prompt[index // int(self._body.get("n", 1))]
        is_as_sent = isinstance(prompt, str) and "truncate_prompt_tokens" not in self._body
        return str(prompt) if is_as_sent else self._detokenize(choice.prompt_token_ids)

    def _advance(self, index: int, entry: Logprob) -> int:
        offset = self._offsets[index]
        self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry.token_bytes)
        return offset

    def _top_json(self, entry: Logprob) -> Body | None:
        if entry.logprob is None:
            return None
        asked = self._body["logprobs"]
        top = entry.top[: 0 if asked is True else int(asked)]
        return {token_text(each): each.logprob for each in (*top, entry)}
