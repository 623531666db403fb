"""OpenAI's chat completions and completions."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from triolet import Chunk, InvalidRequestError, Stream, Usage
from triolet.http import _json
from triolet.http._problems import Problem
from triolet.http._replies import Call

# The runtime's options go by the same names, and it checks their values.
_OPTIONS = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "stop",
    "ignore_eos",
    "cache_salt",
    "timeout",
)
_ALIASES = {"max_completion_tokens": "max_tokens", "repeat_penalty": "repetition_penalty"}

# Fields of OpenAI, vLLM and llama.cpp that would change the answer, and the values that don't.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "grammar": ("",),
    "json_schema": (),
    "typical_p": (1,),
    "mirostat": (0,),
}


def read_chat(body: dict[str, Any]) -> Call:
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        complaint = "messages must be a list of one or more objects with a role and content"
        raise InvalidRequestError(complaint, "messages")
    return _read_call(messages, body)


def read_completion(body: dict[str, Any]) -> Call:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise InvalidRequestError("a list of several prompts is not supported", "prompt")
        prompt = prompt[0]
    is_ids = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], dict))
    if not (isinstance(prompt, str) or is_ids):
        raise InvalidRequestError("prompt must be a string or a list of token ids", "prompt")
    return _read_call(prompt, {"max_tokens": 16} | body)  # OpenAI's default on this route.


def _read_call(prompt: object, body: dict[str, Any]) -> Call:
    for name in body.keys() & _UNSUPPORTED:
        value, harmless = body[name], _UNSUPPORTED[name]
        if value not in harmless or (name == "logprobs" and value is not False):
            raise InvalidRequestError(f"{name} is not supported; leave it out", name)
    options = {name: body[name] for name in _OPTIONS if name in body}
    aliases = {name: alias for alias, name in _ALIASES.items() if alias in body}
    options |= {name: body[alias] for name, alias in aliases.items()}
    return Call(prompt, options, _switch(body, "stream"), aliases)


def _switch(fields: dict[str, Any], name: str) -> bool:
    value = fields.get(name)
    if value is not None and not isinstance(value, bool):
        raise InvalidRequestError(f"{name} must be true or false", name)
    return bool(value)


def usage_json(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


class CompletionWriter:
    _prefix, _object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, request_id: str, body: dict[str, Any]) -> None:
        stream_options = body.get("stream_options", {})
        if not isinstance(stream_options, dict):
            raise InvalidRequestError("stream_options must be an object", "stream_options")
        self._include_usage = _switch(stream_options, "include_usage")
        self._head = {
            "id": f"{self._prefix}-{request_id}",
            "object": self._chunk_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, stream: Stream) -> object:
        choice = {"index": 0, **self._content(stream.text), "logprobs": None}
        return self._head | {
            "object": self._object,
            "choices": [choice | {"finish_reason": stream.finish_reason}],
            "usage": usage_json(stream.usage),
        }

    def events(self, stream: Stream, chunks: Sequence[Chunk]) -> bytes:
        events = []
        for chunk in chunks:
            choice = {"index": 0, **self._delta(chunk.text), "finish_reason": chunk.finish_reason}
            events.append(_json.event(self._head | {"choices": [choice]}))
        if stream.finish_reason:
            if self._include_usage:
                usage = usage_json(stream.usage)
                events.append(_json.event(self._head | {"choices": [], "usage": usage}))
            events.append(b"data: [DONE]\n\n")
        return b"".join(events)

    def error_event(self, problem: Problem) -> bytes:
        return _json.event(problem.to_json())

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _delta(self, text: str) -> dict[str, Any]:
        return {"text": text}


class ChatWriter(CompletionWriter):
    _prefix, _object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _has_begun = False

    def _content(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str) -> dict[str, Any]:
        # The role goes with the first token and not before, since benchmarks time the first event.
        role = {} if self._has_begun else {"role": "assistant"}
        self._has_begun = True
        return {"delta": {**role, "content": text}}
