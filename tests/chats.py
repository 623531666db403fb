"""Histories and calls that every chat template must take, and the checks on what it makes of them.

The tests run these on templates of our own, and ``benchmarks/templates.py`` on real ones.
"""

import json
import os.path
import random
import re

import attrs
import jsonschema
import numpy as np

from triolet._protocol import UNLIMITED, Constraint, Opening
from triolet.model._text.grammars._compiler import GrammarCompiler
from triolet.runtime._input._constraints import read_constraint, read_tool_use
from triolet.runtime._input._messages import read_chat
from triolet.runtime._input._parameter_types import read_parameter_types
from triolet.runtime._output._calls import CallableTools
from triolet.runtime._output._markup import MarkupParser

END = 256  # In the vocabulary of bytes that grammars are compiled against here.


def tool(name, properties, required=(), **schema):
    parameters = {"type": "object", "properties": properties, "required": list(required), **schema}
    function = {"name": name, "description": f"About-{name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def typed(kind, **schema):
    return {"type": kind, "description": "A field.", **schema}


# Its keys are in the alphabet's order, since some templates sort them.
EDIT = tool(
    "edit_file",
    {
        "code": typed("string"),
        "count": typed("integer"),
        "dry": typed("boolean"),
        "label": typed("string"),
        "places": typed(
            "array",
            items=typed("object", properties={"line": typed("integer"), "why": typed("string")}),
        ),
        "ratio": typed("number"),
    },
    ["code"],
)
TOOLS = [EDIT, tool("ping", {})]
ARGUMENTS = {
    "code": 'if a < b:\n    print("café {x}")',
    "count": 3,
    "dry": True,
    "label": "007",
    "places": [{"line": 1, "why": "first"}],
    "ratio": -0.5,
}
CALLS = [("edit_file", ARGUMENTS), ("ping", {})]
PLAIN_CALL = ("edit_file", {"code": "print(1)", "count": 3, "label": "007"})
# Schemas as clients' libraries write them, which many templates don't expect.
UNTIDY_TOOLS = [
    tool(
        "untidy",
        {
            "a": {},
            "b": {"type": ["string", "null"]},
            "c": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
            "d": {"type": "array"},
            "e": {"$ref": "#/$defs/E"},
            "f": {"type": "object", "additionalProperties": True},
            "g": {"enum": [1, "two"]},
        },
        **{"$defs": {"E": {"type": "object", "properties": {"x": {"type": "number"}}}}},
    ),
    {"type": "function", "function": {"name": "bare"}},
]
# Every value here is short, so that a random walk through the grammar ends.
BOUNDED_TOOLS = [
    tool(
        "pick",
        {
            "unit": {"enum": ["c", "f", 5, None]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "n": {"type": "integer", "minimum": 1, "maximum": 9},
            "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
            "spot": {"$ref": "#/$defs/Spot"},
        },
        ["n", "code"],
        **{
            "$defs": {
                "Spot": {
                    "type": "object",
                    "properties": {"x": {"const": "a b"}, "on": {"type": "boolean"}},
                    "required": ["x"],
                    "additionalProperties": False,
                }
            }
        },
    ),
    tool("pick_none", {}),
]


def says(role, word, **fields):
    return {"role": role, "content": f"Text-{word}.", **fields}


def calls(*functions, content="", **fields):
    listed = [
        {"id": f"call_{index}", "function": {"name": name, "arguments": text}}
        for index, (name, text) in enumerate(functions)
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed, **fields}


def result(index, word=""):
    return says("tool", f"result{index}{word}", tool_call_id=f"call_{index}")


SYSTEM, USER, ANSWER = says("system", "system"), says("user", "user"), says("assistant", "answer")
LATER_SYSTEM, LATER_USER = says("system", "reminder"), says("user", "again")
ONE, TWO = ("edit_file", '{"code": "Text-one."}'), ("edit_file", '{"code": "Text-two."}')
HISTORIES = {
    "instructions and a developer message": [SYSTEM, says("developer", "developer"), USER],
    "a system message in mid-chat": [SYSTEM, USER, ANSWER, LATER_SYSTEM, LATER_USER],
    "a system message last": [SYSTEM, USER, LATER_SYSTEM],
    "a system message after a result": [SYSTEM, USER, calls(ONE), result(0), LATER_SYSTEM],
    "only a system message": [SYSTEM],
    "the assistant first": [ANSWER, USER],
    "the assistant after the system": [SYSTEM, ANSWER, USER],
    "two of the user's": [SYSTEM, USER, LATER_USER],
    "two of the assistant's": [USER, ANSWER, says("assistant", "more"), LATER_USER],
    "an empty answer": [USER, {"role": "assistant", "content": ""}, LATER_USER],
    "the user after a result": [SYSTEM, USER, calls(ONE), result(0), LATER_USER],
    "two calls": [SYSTEM, USER, calls(ONE, TWO), result(0), result(1)],
    "results out of order": [USER, calls(ONE, TWO), result(1), result(0)],
    "calls in a row": [USER, calls(ONE), result(0), calls(TWO), result(0, "b")],
    "text before a call": [
        USER,
        ANSWER,
        calls(ONE),
        result(0),
        says("assistant", "end"),
        LATER_USER,
    ],
    "text and a thought with a call": [
        USER,
        calls(ONE, content="Text-beside.", reasoning_content="Hm."),
        result(0),
        ANSWER,
        LATER_USER,
    ],
    "a call with no result": [USER, calls(ONE), LATER_USER],
    "a result with no call": [USER, ANSWER, result(0), LATER_USER],
    "a result first": [SYSTEM, result(0), USER],
    "a result with no id": [USER, calls(ONE), says("tool", "result")],
    "arguments that are not JSON": [USER, calls(("edit_file", '{"code": "Text-cut.')), result(0)],
}


def prompt_of(template, messages, **options):
    return template.render(read_chat(messages, options)[0])


def lost_words(template, messages, tools):
    """Return the texts of a history, and of its tools, that are not in its prompt."""
    prompt = prompt_of(template, messages, tools=tools)
    words = re.findall(r"(?:Text|About)-\w+\.", json.dumps([messages, tools]))
    return [word for word in words if word not in prompt]


def parse(pieces, form, tools=TOOLS, opening=Opening.BEFORE_THOUGHT, max_calls=9):
    """Return the thought, the answer and the calls, with each call's arguments as JSON text."""
    names = frozenset(each["function"]["name"] for each in tools)
    types = read_parameter_types({"tools": tools}, UNLIMITED)
    parser = MarkupParser(form, CallableTools(names, types, max_calls), opening, seed=0)
    parts = [*map(parser.feed, pieces), parser.feed("", last=True)]
    found = {}
    for call in (call for part in parts for call in part.tool_calls):
        key = call.index, call.id, call.name
        found[key] = found.get(key, "") + call.arguments
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.text for part in parts),
        [(name, arguments) for (_, _, name), arguments in found.items()],
    )


def cuts(text, count=8):
    """Yield a text whole, character by character, and in pieces of random sizes."""
    yield [text]
    yield list(text)
    rng = random.Random(0)
    for _ in range(count):
        ends = sorted(rng.sample(range(len(text)), len(text) // rng.randrange(2, 12)))
        yield [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


def written_reply(template, functions, **fields):
    """Return where the prompt leaves off, and all that the template writes up to the first result.

    If its histories lack something that its prompts end with, the reply starts before that.
    """
    options = {"tools": TOOLS, "reasoning_effort": "high"}
    message = calls(*((name, json.dumps(each)) for name, each in functions), **fields)
    results = [result(index) for index in range(len(functions))]
    question = prompt_of(template, [USER], **options).rpartition(USER["content"])[2]
    whole = prompt_of(template, [USER, message, *results], **options)
    whole = whole.rpartition(USER["content"])[2].partition(results[0]["content"])[0]
    shared = os.path.commonprefix([question, whole])  # noqa: RUF071
    if shared != question:
        shared = re.sub(r"<[^>]*$", "", shared)
    opening = template.reply_format.opening_after(shared, is_new_message=True)
    return opening, whole.removeprefix(shared)


def some_calls(template):
    """Return as many of `CALLS` as the template writes in one turn."""
    return CALLS[: 1 if template.needs.one_call_a_turn else 2]


def round_trips(template):
    """Say whether the calls that a template writes are parsed back, however they are cut."""
    for functions in some_calls(template), CALLS[1:]:
        opening, text = written_reply(template, functions)
        for pieces in cuts(text):
            *_, found = parse(pieces, template.reply_format, opening=opening)
            if json.dumps([(name, json.loads(each)) for name, each in found]) != json.dumps(
                functions
            ):
                return False
    return True


def compile_bytes(form, constraint: Constraint):
    tokens = [*(bytes([byte]) for byte in range(END)), b""]
    return GrammarCompiler(tokens, frozenset({END}), form).compile(constraint, 8192)


def constraint_for(tools, **options):
    options = {"tools": tools, "tool_choice": "required", **options}
    return read_constraint(options, read_tool_use(options))


def accepts(form, constraint, text, *, is_whole=True):
    grammar = compile_bytes(form, constraint)
    assert not grammar.error, grammar.error
    return all(map(grammar.accept, [*text.encode(), *[END] * is_whole]))


def random_reply(form, constraint, rng):
    grammar, tokens = compile_bytes(form, constraint), []
    while not grammar.is_complete:
        bits = np.unpackbits(np.frombuffer(grammar.mask(), np.uint8), bitorder="little")
        tokens.append(int(rng.choice(np.flatnonzero(bits))))
        assert grammar.accept(tokens[-1]), grammar.error
    return bytes(token for token in tokens if token != END).decode()


def check_required_calls(form, count):
    """Whatever the grammar of ``required`` allows must parse as calls that fit their schemas."""
    rng, constraint = random.Random(0), constraint_for(BOUNDED_TOOLS)
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in BOUNDED_TOOLS}
    seen = []
    for _ in range(count):
        reply = random_reply(form, constraint, rng)
        _, text, found = parse([reply], form, BOUNDED_TOOLS, Opening.BEFORE_ANSWER, max_calls=64)
        assert found, reply
        assert text == "", reply
        for name, arguments in found:
            assert jsonschema.Draft202012Validator(schemas[name]).is_valid(json.loads(arguments)), (
                reply
            )
        seen.append(found)
    return seen


def grammar_allows_own_call(template):
    """Say whether ``required`` allows the reply that the template writes, up to its last value."""
    thought = "Hm." if template.reply_format.thought else None
    opening, text = written_reply(template, [PLAIN_CALL], reasoning_content=thought)
    constraint = attrs.evolve(constraint_for(TOOLS), opening=opening)
    text = text[: text.index("007") + 3].lstrip("\n")
    return accepts(template.reply_format, constraint, text, is_whole=False)
