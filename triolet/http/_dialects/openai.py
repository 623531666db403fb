"""OpenAI's chat completions and completions, with the extensions of vLLM and llama.cpp."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from triolet import Choice, Chunk, InvalidRequestError, Logprob, Runtime, Stream, ToolCall, Usage
from triolet.http import _json
from triolet.http._dialects import fields
from triolet.http._dialects.dialect import TranslatedRequest
from triolet.http._dialects.fields import Body
from triolet.http._problems import Problem

_NAMES = {
    "max_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n": "n",
    "repeat_penalty": "repetition_penalty",
    "json_schema": "json_schema",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "tools": "tools",
    "tool_choice": "tool_choice",
    "parallel_tool_calls": "parallel_tool_calls",
    "continue_final_message": "continue_final_message",
}
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choice"}
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "prompt_logprobs": (),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "chat_template": (),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "guided_grammar": (),
    "grammar": ("",),
    "typical_p": (1,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "length_penalty": (1,),
}


def read_chat(body: Body) -> TranslatedRequest:
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        complaint = "messages must be a list of one or more objects with a role and content"
        raise InvalidRequestError(complaint, "messages")
    adds_prompt = body.get("continue_final_message") is not True
    fields.refuse(body, {"echo": (False,), "add_generation_prompt": (adds_prompt,)})
    request = _read_options(messages, body)
    if fields.switch(body, "logprobs"):
        fields.set_option(request, "logprobs", body.get("top_logprobs", 0), "top_logprobs")
    elif body.get("top_logprobs"):
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    if "reasoning_effort" in body:
        fields.set_thinking(request, body["reasoning_effort"] != "none")
    return request


def read_completion(body: Body) -> TranslatedRequest:
    prompt = body.get("prompt")
    prompts = prompt if isinstance(prompt, list) else []
    firsts = [each[0] if isinstance(each, list) and each else each for each in prompts]
    if not isinstance(prompt, str | list) or any(isinstance(each, dict) for each in firsts):
        raise InvalidRequestError("prompt must be text, token ids, or a list of either", "prompt")
    fields.refuse(body, {"add_special_tokens": (True,)})
    request = _read_options(prompt, {"max_tokens": 16} | body)  # OpenAI's default on this route.
    echoes = fields.switch(body, "echo")
    if (logprobs := body.get("logprobs", False)) is not False:
        request.options.update(logprobs=0 if logprobs is True else logprobs, prompt_logprobs=echoes)
    return request


def _read_options(prompt: object, body: Body) -> TranslatedRequest:
    fields.refuse(body, UNSUPPORTED | {"best_of": (1, body.get("n"))})
    request = fields.translate_options(prompt, body, _NAMES)
    if body.get("n_predict") == -1:  # llama.cpp's word for no limit.
        del request.options["max_tokens"]
    if wanted := fields.an_object(body, "response_format"):
        schema = fields.an_object(wanted, "json_schema").get("schema", wanted.get("schema"))
        fields.set_format(request, wanted.get("type"), schema, "response_format")
    for kind, value in fields.an_object(body, "structured_outputs").items():
        field = f"structured_outputs.{kind}"
        if kind in _STRUCTURED:
            fields.set_option(request, _STRUCTURED[kind], value, field)
        elif kind == "json_object" and value:
            fields.set_format(request, kind, None, field)
        elif value:
            raise InvalidRequestError(f"{field} is not supported; leave it out", field)
    return request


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


def logprob_json(entry: Logprob, *, with_top: bool = True) -> Body:
    value: Body = {
        "token": token_text(entry),
        "logprob": entry.logprob,
        "bytes": list(entry.token_bytes),
    }
    if with_top:
        value["top_logprobs"] = [logprob_json(each, with_top=False) for each in entry.top]
    return value


class _Writer:
    """Writes what the two routes have in common, which is all but a choice's content."""

    _prefix: str
    _object: str
    _chunk_object: str

    def __init__(self, runtime: Runtime, request_id: str, body: Body) -> None:
        options = fields.an_object(body, "stream_options")
        self._include_usage = fields.switch(options, "include_usage")
        self._has_logprobs = body.get("logprobs", False) is not False
        self._begun: set[int] = set()
        self._head = {
            "id": f"{self._prefix}-{request_id}",
            "object": self._chunk_object,
            "created": int(time.time()),
            "model": runtime.model,
        }

    def whole(self, stream: Stream) -> object:
        choices = (
            {"index": index, **self._content(index, choice), "finish_reason": choice.finish_reason}
            for index, choice in enumerate(stream.choices)
        )
        usage = usage_json(stream.usage)
        return self._head | {"object": self._object, "choices": choices, "usage": usage}

    def events(self, stream: Stream, chunks: Sequence[Chunk]) -> Iterator[bytes]:
        for chunk in chunks:
            is_first = chunk.index not in self._begun
            self._begun.add(chunk.index)
            delta = self._delta(stream, chunk, is_first)
            choice = {"index": chunk.index, **delta, "finish_reason": chunk.finish_reason}
            yield from _json.long_event(self._head | {"choices": [choice]})
        if stream.finish_reason:
            if self._include_usage:
                yield _json.event(self._head | {"choices": [], "usage": usage_json(stream.usage)})
            yield b"data: [DONE]\n\n"

    def error_event(self, problem: Problem) -> bytes:
        return _json.event(problem.to_json())

    def _content(self, index: int, choice: Choice) -> Body:
        raise NotImplementedError

    def _delta(self, stream: Stream, chunk: Chunk, is_first: bool) -> Body:
        raise NotImplementedError


class ChatWriter(_Writer):
    """Writes the replies of ``/v1/chat/completions``."""

    _prefix, _object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, runtime: Runtime, request_id: str, body: Body) -> None:
        super().__init__(runtime, request_id, body)
        self._num_calls: Counter[int] = Counter()

    def _content(self, index: int, choice: Choice) -> Body:
        message = choice.as_message()
        if choice.tool_calls and not choice.text:
            message["content"] = None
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
        return {"content": map(logprob_json, entries)} if self._has_logprobs else None


class CompletionWriter(_Writer):
    """Writes the replies of ``/v1/completions``."""

    _prefix, _object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, runtime: Runtime, request_id: str, body: Body) -> None:
        super().__init__(runtime, request_id, body)
        self._detokenize = runtime.detokenize
        self._body = body
        self._offsets: Counter[int] = Counter()

    def _content(self, index: int, choice: Choice) -> Body:
        return self._text(index, choice, choice)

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
            "top_logprobs": map(_top_json, entries()),
            "text_offset": (self._advance(index, entry) for entry in entries()),
        }
        return {"text": text, "logprobs": logprobs}

    def _prompt_text(self, index: int, choice: Choice) -> str:
        prompt: Any = self._body["prompt"]
        if isinstance(prompt, list) and isinstance(prompt[0], str | list):
            prompt = prompt[index // int(self._body.get("n", 1))]
        return prompt if isinstance(prompt, str) else self._detokenize(choice.prompt_token_ids)

    def _advance(self, index: int, entry: Logprob) -> int:
        offset = self._offsets[index]
        self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry.token_bytes)
        return offset


def _top_json(entry: Logprob) -> Body | None:
    if entry.logprob is None:
        return None
    return {token_text(each): each.logprob for each in (*entry.top, entry)}
