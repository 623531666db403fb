"""Turns the table that checks a route's body into the schema of that body.

A table has every field's name, and the types of those that its dialect reads. The values of the
others are checked by the runtime, and the tests hold `_OPTIONS` to what that accepts.
"""

from __future__ import annotations

from triolet.http._dialects.fields import FieldTable, Unsupported
from triolet.http._openapi.schemas import (
    BOOLEAN,
    INTEGER,
    NUMBER,
    OBJECT,
    STRING,
    Schema,
    between,
    either,
    list_of,
    record,
    word,
)

_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_TOOL = record(function=record({"description": STRING, "parameters": OBJECT}, name=STRING))

# For each of the runtime's options, its values and its meaning.
_OPTIONS: dict[str, tuple[Schema, str]] = {
    "max_tokens": (INTEGER | {"minimum": -1}, "The reply's length at most; -1 is no limit."),
    "min_tokens": (INTEGER | {"minimum": 0}, "The reply can't stop before it is this long."),
    "temperature": (between(NUMBER, 0, 100), "0 picks the likeliest token."),
    "top_p": (between(NUMBER, 0, 1), "Sample from this much probability."),
    "top_k": (INTEGER | {"minimum": -1}, "Sample from this many tokens; 0 and -1 mean all."),
    "min_p": (between(NUMBER, 0, 1), "Drop tokens below this share of the likeliest's odds."),
    "seed": (INTEGER, "Makes the reply repeatable; -1 is random."),
    "presence_penalty": (between(NUMBER, -2, 2), "Lowers each token that the reply has."),
    "frequency_penalty": (between(NUMBER, -2, 2), "Lowers a token for each time the reply has it."),
    "repetition_penalty": (between(NUMBER, 0.01, 100), "Above 1, discourages repeating."),
    "logit_bias": (
        OBJECT | {"additionalProperties": between(NUMBER, -100, 100)},
        "For a token's id, what to add to its logit.",
    ),
    "stop": (either(STRING, list_of(STRING)), "Text that ends the reply."),
    "stop_token_ids": (list_of(INTEGER), "Tokens that end the reply."),
    "include_stop_str_in_output": (BOOLEAN, "Keep the stop string or token in the text."),
    "ignore_eos": (BOOLEAN, "The model's own end tokens don't end the reply."),
    "skip_special_tokens": (BOOLEAN, "If false, the text has the reply's control tokens."),
    "add_special_tokens": (BOOLEAN, "If false, the tokenizer adds no start or end token."),
    "truncate_prompt_tokens": (INTEGER, "Keep only this many of the prompt's last tokens."),
    "cache_salt": (STRING, "Requests share cached prefixes only under one salt."),
    "timeout": (NUMBER | {"exclusiveMinimum": 0}, "Seconds for the whole request."),
    "n": (between(INTEGER, 1, 128), "The number of replies to each prompt."),
    "suffix": (STRING, "The text that follows the reply, for a model with fill-in tokens."),
    "json_schema": (OBJECT, "The reply is JSON that fits this schema."),
    "regex": (STRING, "The reply matches this regular expression."),
    "grammar": (STRING, "The reply fits this grammar, in GBNF or Lark."),
    "choice": (list_of(STRING), "The reply is one of these."),
    "tools": (list_of(_TOOL), "The functions that the model may call."),
    "tool_choice": (
        either(word("auto", "none", "required", "any"), OBJECT),
        "Whether the reply may call a tool, or must, and which.",
    ),
    "parallel_tool_calls": (BOOLEAN, "If false, the reply makes one call at most."),
    "chat_template_kwargs": (OBJECT, "Variables for the chat template."),
    "continue_final_message": (BOOLEAN, "Go on with the last message, and begin no new one."),
    "dimensions": (INTEGER | {"minimum": 1}, "How many of each vector's first numbers to keep."),
    "prompt_name": (STRING, "Which of the model's prompts to put before each text."),
    "truncate": (either(BOOLEAN, INTEGER), "Cut a text that is too long, or cut it to this many."),
}

_CONTENT = either(STRING, list_of(either(STRING, OBJECT)), {"type": "null"})
# The entries of lists that dialects read. Their finer points are in the manual.
_ITEMS = {
    "messages": record({"content": _CONTENT}, role=STRING),
    "documents": either(STRING, record(text=STRING)),
    "tokens": INTEGER,
    "tools": OBJECT,
    "functions": OBJECT,
}


def describe_body(table: FieldTable) -> Schema:
    properties = {name: _describe_types(name, types) for name, types in table.translated.items()}
    properties |= {name: _describe_option(option) for name, option in table.options.items()}
    properties |= {name: _describe_refusal(each) for name, each in table.refused.items()}
    model = STRING | {"description": "It is ignored: the model that is loaded answers."}
    return OBJECT | {"properties": {"model": model, **properties}, "required": [*table.required]}


def _describe_types(name: str, types: tuple[type, ...]) -> Schema:
    names = [_JSON_TYPES[each] for each in types if not (each is int and float in types)]
    items = {"items": _ITEMS.get(name, {})} if list in types else {}
    return {"type": names if len(names) > 1 else names[0], **items}


def _describe_option(option: str) -> Schema:
    schema, meaning = _OPTIONS[option]
    return schema | {"description": meaning}


def _describe_refusal(unsupported: Unsupported) -> Schema:
    description = f"It is not supported; {unsupported.remedy}."
    return {"enum": [*unsupported.harmless, None], "description": description}
