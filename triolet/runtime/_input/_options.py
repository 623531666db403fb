"""A request's options: what callers may pass, and the checked form that every API shares."""

from __future__ import annotations

import hashlib
import math
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import attrs

from triolet._checks import (
    check_integer,
    check_list,
    check_number,
    check_switch,
    check_text,
    check_timeout,
)
from triolet._errors import InvalidRequestError
from triolet._protocol import Constraint, Sampling
from triolet._settings import RuntimeSettings
from triolet.runtime._input._constraints import constraint_size, read_constraint, read_tool_use
from triolet.runtime._input._parameter_types import ParameterTypes, types_size
from triolet.runtime._input._typed import ReplyTypes

MAX_STOP_STRINGS = 128
MAX_STOP_TOKENS = 128
MAX_STOP_LENGTH = 1024
MAX_BIASES = 8192
MAX_SALT_LENGTH = 4096
MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 128


class Options(TypedDict, total=False):
    """The keywords of `Runtime.stream`. None means the default."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    cache_salt: str | None
    n: int | None
    logprobs: int | None
    prompt_logprobs: bool | None
    json_schema: Mapping[str, Any] | type[Any] | None
    regex: str | None
    grammar: str | None
    choice: Sequence[str] | None
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    suffix: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    timeout: float | None
    stall_timeout: float | None
    wait_for_room: bool | None
    request_id: str | None


@attrs.frozen(kw_only=True)
class StreamOptions:
    """Holds the options that concern one stream and don't change its text."""

    request_id: str
    timeout: float
    stall_timeout: float
    wait_for_room: bool


@attrs.frozen(kw_only=True)
class ReplyOptions:
    """Holds the checked options that, together with the prompt, decide the reply's text."""

    sampling: Sampling
    max_tokens: int | None
    stop: tuple[str, ...]
    stop_tokens: frozenset[int]
    includes_stop: bool  # Whether the text keeps the stop string or the token that ended it.
    ignore_eos: bool
    spells_controls: bool  # Whether the text has the reply's control tokens.
    namespace: bytes
    num_choices: int  # For each prompt.
    num_top_logprobs: int | None
    scores_prompt: bool
    constraint: Constraint | None
    tool_names: frozenset[str]  # Those that the reply may call.
    max_calls: int
    types: ReplyTypes = attrs.field(factory=ReplyTypes)
    parameter_types: ParameterTypes = attrs.field(factory=dict)  # If the model's format needs them.

    @property
    def size_bytes(self) -> int:
        stop_bytes = sum(100 + 4 * len(stop) for stop in self.stop)
        num_entries = len(self.sampling.logit_bias) + len(self.tool_names) + len(self.stop_tokens)
        return (
            1024
            + 128 * num_entries
            + stop_bytes
            + 4 * constraint_size(self.constraint)
            + types_size(self.parameter_types)
        )


def given(options: Options) -> dict[str, Any]:
    for name in options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option {name!r}; there are: {', '.join(Options.__annotations__)}")
    return {name: value for name, value in options.items() if value is not None}


def take_stream_options(
    options: dict[str, Any], request_id: str, settings: RuntimeSettings
) -> StreamOptions:
    """Remove the options that concern one stream from *options*, and check them."""
    timeout = check_timeout("timeout", options.pop("timeout", math.inf))
    stall_timeout = options.pop("stall_timeout", settings.stall_timeout)
    return StreamOptions(
        request_id=request_id,
        timeout=min(timeout, settings.request_timeout),
        stall_timeout=check_timeout("stall_timeout", stall_timeout),
        wait_for_room=check_switch("wait_for_room", options.pop("wait_for_room", False)),
    )


def read_reply_options(options: Mapping[str, Any], vocab_size: int) -> ReplyOptions:
    def count(name: str, low: int, high: float = math.inf) -> int | None:
        return check_integer(name, options[name], low, high) if name in options else None

    def switch(name: str, default: bool = False) -> bool:
        return check_switch(name, options.get(name, default))

    sampling, max_tokens = read_sampling(options, vocab_size), count("max_tokens", 0)
    if max_tokens is not None and sampling.min_tokens > max_tokens:
        raise InvalidRequestError(
            f"min_tokens is {sampling.min_tokens}, but the reply may have only {max_tokens} "
            "tokens; lower it, or raise max_tokens",
            "min_tokens",
        )
    salt = check_text("cache_salt", options.get("cache_salt", ""), MAX_SALT_LENGTH)
    scores_prompt = switch("prompt_logprobs")
    num_top_logprobs = count("logprobs", 0, MAX_TOP_LOGPROBS)
    tools = read_tool_use(options)
    return ReplyOptions(
        sampling=sampling,
        max_tokens=max_tokens,
        stop=_stop_strings(options.get("stop", ())),
        stop_tokens=_stop_tokens(options.get("stop_token_ids", ()), vocab_size),
        includes_stop=switch("include_stop_str_in_output"),
        ignore_eos=switch("ignore_eos"),
        spells_controls=not switch("skip_special_tokens", True),
        namespace=hashlib.sha256(salt.encode()).digest(),
        num_choices=count("n", 1, MAX_CHOICES) or 1,
        num_top_logprobs=(num_top_logprobs or 0) if scores_prompt else num_top_logprobs,
        scores_prompt=scores_prompt,
        constraint=read_constraint(options, tools),
        tool_names=frozenset(tool["name"] for tool in tools.callable),
        max_calls=tools.max_calls,
    )


def read_sampling(options: Mapping[str, Any], vocab_size: int) -> Sampling:
    def number(name: str, default: float, low: float, high: float) -> float:
        return check_number(name, options.get(name, default), low, high)

    top_k = check_integer("top_k", options.get("top_k", 0), low=-1)  # -1 and 0 both mean all.
    seed = check_integer("seed", options.get("seed", -1))
    return Sampling(
        temperature=number("temperature", 1, 0, 100),
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=number("top_p", 1, 0, 1),
        min_p=number("min_p", 0, 0, 1),
        # Clients of other servers send -1 to ask for a random seed.
        seed=secrets.randbits(64) if seed == -1 else seed % 2**64,
        presence_penalty=number("presence_penalty", 0, -2, 2),
        frequency_penalty=number("frequency_penalty", 0, -2, 2),
        repetition_penalty=number("repetition_penalty", 1, 0.01, 100),
        logit_bias=_logit_bias(options.get("logit_bias", {}), vocab_size),
        min_tokens=check_integer("min_tokens", options.get("min_tokens", 0), 0, 2**31 - 1),
    )


def _logit_bias(value: object, vocab_size: int) -> tuple[tuple[int, float], ...]:
    if not isinstance(value, Mapping) or len(value) > MAX_BIASES:
        message = f"logit_bias must map at most {MAX_BIASES} token ids to numbers"
        raise InvalidRequestError(message, "logit_bias")
    biases = {}
    for key, bias in value.items():
        token = int(key) if isinstance(key, str) and re.fullmatch(r"-?[0-9]{1,12}", key) else key
        token = check_integer(
            "logit_bias", token, 0, vocab_size - 1, what="a token id in logit_bias"
        )
        biases[token] = check_number("logit_bias", bias, -100, 100)
    return tuple(biases.items())


def _stop_strings(value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or len(strings) > MAX_STOP_STRINGS:
        message = f"stop must be a string or a list of at most {MAX_STOP_STRINGS} strings"
        raise InvalidRequestError(message, "stop")
    return tuple(sorted({check_text("stop", stop, MAX_STOP_LENGTH) for stop in strings} - {""}))


def _stop_tokens(value: object, vocab_size: int) -> frozenset[int]:
    name, what = "stop_token_ids", "a token id in stop_token_ids"
    tokens = check_list(name, value, MAX_STOP_TOKENS)
    return frozenset(check_integer(name, each, 0, vocab_size - 1, what=what) for each in tokens)
