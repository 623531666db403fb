"""Reads the bodies of ``/v1/chat/completions`` and ``/v1/completions``."""

from __future__ import annotations

from triolet import InvalidRequestError
from triolet._checks import check_integer, check_object
from triolet.http._dialects import fields
from triolet.http._dialects.dialect import TranslatedRequest
from triolet.http._dialects.fields import Body, FieldTable, Unsupported, own_names
from triolet.http._dialects.history import History

MAX_TOP_LOGPROBS = 20

_USE_FILTERS = "leave it out, and use top_p, top_k or min_p"
_BOTH = fields.COMMON | FieldTable(
    options={
        **own_names("max_tokens", "n", "add_special_tokens", "suffix"),
        **own_names("json_schema", "regex", "grammar"),
        **own_names("tools", "tool_choice", "parallel_tool_calls", "continue_final_message"),
        "max_completion_tokens": "max_tokens",
        # vLLM's names.
        "guided_json": "json_schema",
        "guided_regex": "regex",
        "guided_grammar": "grammar",
        "guided_choice": "choice",
        # llama.cpp's and Ollama's.
        "n_predict": "max_tokens",
        "num_predict": "max_tokens",
        "repeat_penalty": "repetition_penalty",
        # SGLang's, and those of Hugging Face's servers.
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "ebnf": "grammar",
        "no_stop_trim": "include_stop_str_in_output",
        "stop_sequences": "stop",
        # Mistral's.
        "random_seed": "seed",
    },
    translated={
        "stream_options": (dict,),
        "echo": (bool,),
        "best_of": (int, float),
        "prompt_logprobs": (int, float),
        "response_format": (dict,),
        "structured_outputs": (dict,),
    },
    refused={
        "modalities": Unsupported("replies are text, so leave it out", (["text"],)),
        "audio": Unsupported("replies are text, so leave it out"),
        "web_search_options": Unsupported("give the model a search function in tools"),
        "chat_template": Unsupported("start the server with --chat-template"),
        "bad_words": Unsupported("use logit_bias or stop", ([],)),
        "allowed_token_ids": Unsupported("use logit_bias, or a constraint such as guided_choice"),
        "use_beam_search": Unsupported("use n to get several replies", (False,)),
        "length_penalty": Unsupported("use min_tokens and max_tokens", (1,)),
        "typical_p": Unsupported(_USE_FILTERS, (1,)),
        "mirostat": Unsupported(_USE_FILTERS, (0,)),
        "xtc_probability": Unsupported(_USE_FILTERS, (0,)),
        "dry_multiplier": Unsupported("use repetition_penalty or frequency_penalty", (0,)),
    },
)
CHAT_FIELDS = _BOTH | FieldTable(
    translated={
        "messages": (list,),
        "add_generation_prompt": (bool,),
        "logprobs": (bool,),
        "top_logprobs": (int, float),
        "functions": (list,),
        "function_call": (str, dict),
        "reasoning_effort": (str,),
        "reasoning": (dict, str, bool),  # OpenRouter's.
        "thinking": (dict, bool),  # DeepSeek's and Z.ai's.
        "think": (str, bool),  # Ollama's.
        "enable_thinking": (bool,),  # Alibaba's.
    },
    refused={"echo": Unsupported("use it with /v1/completions", (False,))},
    required=("messages",),
)
COMPLETION_FIELDS = _BOTH | FieldTable(
    translated={"prompt": (str, list), "logprobs": (int, float, bool)},
    refused={"functions": Unsupported("use /v1/chat/completions", ([],))},
    required=("prompt",),
)
_STRUCTURED = {"json": "json_schema", "regex": "regex", "grammar": "grammar", "choice": "choice"}


def read_chat(body: Body, *, sees: bool = False) -> TranslatedRequest:
    CHAT_FIELDS.check(body)
    messages = body["messages"]
    if not (messages and isinstance(messages[0], dict)):
        complaint = "messages must be a list of one or more objects with a role and content"
        raise InvalidRequestError(complaint, "messages")
    adds_prompt = body.get("continue_final_message") is not True
    if body.get("add_generation_prompt", adds_prompt) != adds_prompt:
        remedy = "it must be false when continue_final_message is true, and true otherwise"
        raise Unsupported(remedy).error("add_generation_prompt", not adds_prompt)
    history = _read_messages(messages, sees)
    request = CHAT_FIELDS.translate(history.finish(), body)
    if body.get("logprobs"):
        fields.set_option(request, "logprobs", body.get("top_logprobs", 0), "top_logprobs")
    elif body.get("top_logprobs"):
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    if body.get("tool_choice") == "any":  # Mistral's word.
        request.options["tool_choice"] = "required"
    _read_functions(request, body)
    _read_thinking(request, body)
    _read_shared(request, body)
    history.settle_attachments(request)
    return request


def read_completion(body: Body, *, sees: bool = False) -> TranslatedRequest:
    """A completion has no images, whether or not the model *sees*."""
    COMPLETION_FIELDS.check(body)
    prompt = body["prompt"]
    prompts = prompt if isinstance(prompt, list) else []
    firsts = [each[0] if isinstance(each, list) and each else each for each in prompts]
    if any(isinstance(each, dict) for each in firsts):
        raise InvalidRequestError("prompt must be text, token ids, or a list of either", "prompt")
    request = COMPLETION_FIELDS.translate(prompt, {"max_tokens": 16} | body)  # OpenAI's default.
    if (logprobs := body.get("logprobs", False)) is not False:
        request.options["logprobs"] = 0 if logprobs is True else logprobs
        request.options["prompt_logprobs"] = body.get("echo")
    _read_shared(request, body)
    return request


def _read_messages(messages: list[object], sees: bool) -> History:
    """They have the runtime's shape already, apart from attachments and other spellings."""
    history, call_id = History(sees), None
    for index, given in enumerate(messages):
        name = f"messages[{index}]"
        message = dict(check_object(name, given))
        role, content = message.get("role"), message.get("content")
        if _has_other_parts(content) or (index == 0 and role == "system" and content):
            message["content"] = history.read(content, f"{name}.content", role)
        if isinstance(thought := message.get("reasoning"), str):
            message["reasoning_content"] = message.get("reasoning_content") or thought
        # The old `functions` had no ids, and a result answered the call before it.
        if (function := message.pop("function_call", None)) and not message.get("tool_calls"):
            call_id = f"call{index:05d}"
            check_object(f"{name}.function_call", function)
            message["tool_calls"] = [{"id": call_id, "function": function}]
        if role == "function":
            message |= {"role": "tool", "tool_call_id": call_id}
        history.add(name, message)
    return history


def _has_other_parts(content: object) -> bool:
    """Plain text is left to the runtime, which reads it without holding up other requests."""
    parts = content if isinstance(content, list) else ()
    return any(isinstance(each, dict) and each.get("type") != "text" for each in parts)


def _read_functions(request: TranslatedRequest, body: Body) -> None:
    """Before there were ``tools``, a reply could make one call of one of the ``functions``."""
    functions, choice = body.get("functions", []), body.get("function_call", "auto")
    if not functions and choice in ("auto", "none"):
        return
    if body.get("tools"):
        field = "functions" if functions else "function_call"
        raise InvalidRequestError(f"{field} can't be used together with tools", field)
    fields.set_option(request, "tools", [{"function": each} for each in functions], "functions")
    request.aliases.update({f"tools[{i}]": f"functions[{i}]" for i in range(len(functions))})
    choice = choice if isinstance(choice, str) else {"function": choice}
    fields.set_option(request, "tool_choice", choice, "function_call")
    request.options["parallel_tool_calls"] = False


def _read_thinking(request: TranslatedRequest, body: Body) -> None:
    """Each server has a field of its own for this, which holds a switch, an effort or both."""
    for field in ("enable_thinking", "think", "thinking", "reasoning", "reasoning_effort"):
        match body.get(field):
            case {"enabled": False} | {"type": "disabled"}:
                fields.set_thinking(request, False, field)
            case str(effort) | bool(effort) | {"effort": str(effort)}:
                fields.set_thinking(request, effort, field)
            case {"enabled": True} | {"type": str()}:
                fields.set_thinking(request, True, field)


def _read_shared(request: TranslatedRequest, body: Body) -> None:
    if body.get("best_of", 1) not in (1, request.options.get("n")):
        remedy = "use n with logprobs, and choose among the replies"
        raise Unsupported(remedy).error("best_of", body["best_of"])
    if "prompt_logprobs" in body:
        _read_prompt_logprobs(request, body["prompt_logprobs"])
    if wanted := fields.an_object(body, "response_format"):
        described = fields.an_object(wanted, "json_schema")
        fields.set_format(
            request, wanted | described | {"type": wanted.get("type")}, "response_format"
        )
    for kind, value in fields.an_object(body, "structured_outputs").items():
        field = f"structured_outputs.{kind}"
        if kind in _STRUCTURED:
            fields.set_option(request, _STRUCTURED[kind], value, field)
        elif kind == "json_object" and value:
            fields.set_format(request, {"type": kind}, field)
        elif value:
            raise Unsupported(f"use one of {', '.join(_STRUCTURED)}").error(field, value)


def _read_prompt_logprobs(request: TranslatedRequest, value: object) -> None:
    """The runtime lists as many alternatives for the prompt as for the reply, so ask for enough."""
    if request.streamed:
        raise Unsupported("it needs stream to be false").error("prompt_logprobs", value)
    counts = {
        "prompt_logprobs": value,
        request.aliases.get("logprobs", "logprobs"): request.options.get("logprobs", 0),
    }
    most = max(check_integer(name, count, 0, MAX_TOP_LOGPROBS) for name, count in counts.items())
    request.options.update(prompt_logprobs=True, logprobs=most)
