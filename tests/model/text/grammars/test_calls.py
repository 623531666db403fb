"""The grammars of each format of calls, on a vocabulary of single bytes."""

import json

import attrs
import pydantic
import pytest

from tests import chats
from tests.chats import accepts, constraint_for, tool
from tests.templates import SOURCES, format_of, template
from triolet import InvalidRequestError
from triolet._protocol import Constraint, Opening

TAGS, QUOTES = "a tag for each parameter", "its own quotes"


@pytest.mark.parametrize("kind", SOURCES)
def test_whatever_required_allows_is_calls_that_fit_their_schemas(kind):
    replies = chats.check_required_calls(format_of(kind), count=16)
    assert {name for calls in replies for name, _ in calls} == {"pick", "pick_none"}
    assert (max(map(len, replies)) > 1) == (kind != "channels")


@pytest.mark.parametrize("kind", SOURCES)
def test_required_allows_a_call_as_the_template_writes_it(kind):
    assert chats.grammar_allows_own_call(template(kind))


def strict(given):
    return {**given, "function": {**given["function"], "strict": True}}


NUMBER = [strict(tool("f", {"n": {"type": "integer"}}, ["n"]))]
FINAL, HEADER = "<|channel|>final<|message|>", "<|channel|>commentary to=functions.f"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("kind", "texts", "call"),
    [
        (
            "JSON in tags",
            ["Plain.", "<muse>A <use></muse>B"],
            'Hm.<use>\n{"name": "f", "arguments": {"n": N}}\n</use>',
        ),
        ("bare JSON", ["Plain {}."], '{"name": "f", "parameters": {"n": N}}'),
        ("the name before the JSON", ["[1]"], '[MUSE]Hm.[/MUSE]So.[USE]f[WITH]{"n": N}'),
        (TAGS, ["a < b"], "So.\n<use>\n<tool=f>\n<arg=n>\nN\n</arg>\n</tool>\n</use>"),
        (QUOTES, ["Plain."], "<|use>run:f{n:N}<use|>"),
        (
            "channels",
            [ANALYSIS + FINAL + "Hi"],
            ANALYSIS + HEADER + ' <|constrain|>json<|message|>{"n": N}',
        ),
    ],
)
def test_with_a_strict_tool_text_is_free_and_calls_are_not(kind, texts, call):
    constraint = constraint_for(NUMBER, tool_choice="auto")
    constraint = attrs.evolve(constraint, opening=Opening.BEFORE_THOUGHT)
    for text in *texts, call.replace("N", "1"):
        assert accepts(format_of(kind), constraint, text), text
    assert not accepts(format_of(kind), constraint, call.replace("N", "true"))


@pytest.mark.parametrize(
    ("kind", "opening", "allowed", "refused"),
    [
        (TAGS, Opening.IN_THOUGHT, ["Hm.\n</muse>\n\nyes"], ["yes", "</muse>\n\nno"]),
        (TAGS, Opening.BEFORE_THOUGHT, ["<muse>Hm.</muse>\nyes", "yes"], ["Hm.</muse>yes"]),
        (TAGS, Opening.BEFORE_ANSWER, ["yes"], ["<muse></muse>yes"]),
        ("channels", Opening.BEFORE_THOUGHT, [ANALYSIS + FINAL + "yes", FINAL + "yes"], ["yes"]),
        ("channels", Opening.IN_ANSWER, ["yes"], [FINAL + "yes"]),
    ],
)
def test_the_markup_around_a_constrained_answer(kind, opening, allowed, refused):
    constraint = Constraint(choices=("yes",), opening=opening)
    for text in allowed:
        assert accepts(format_of(kind), constraint, text)
        assert chats.parse([text], format_of(kind), opening=opening)[1] == "yes"
    assert not any(accepts(format_of(kind), constraint, text) for text in refused)


def test_a_constrained_answer_may_be_a_call_instead():
    constraint = constraint_for(NUMBER, tool_choice="auto", regex="a+")
    verdicts = [
        accepts(format_of(QUOTES), constraint, t) for t in ("aa", "<|use>run:f{n:1}<use|>", "b")
    ]
    assert verdicts == [True, True, False]


def call_with(kind, value):
    if kind == QUOTES:
        return f"<|use>run:f{{x:{value}}}<use|>"
    if kind == TAGS:
        return f"<use>\n<tool=f>\n<arg=x>\n{value}\n</arg>\n</tool>\n</use>"
    return f'<use>\n{{"name": "f", "arguments": {{"x": {value}}}}}\n</use>'


TREE = {"type": "array", "items": {"$ref": "#/properties/x"}}


@pytest.mark.parametrize(
    ("kind", "schema", "good", "bad"),
    [
        (TAGS, {"type": "string", "maxLength": 3}, 'a"\n', "abcd"),
        (TAGS, {"type": "string", "pattern": "b+c"}, "abbcd", "ac"),
        (TAGS, {"type": "string", "format": "date"}, "2031-02-03", "2031-13-03"),
        (TAGS, {"anyOf": [{"type": "integer"}, {"type": "null"}]}, "null", "none"),
        (TAGS, TREE, "[[], [[]]]", "[1]"),
        (QUOTES, TREE, "[[],[[]]]", "[1]"),
        (QUOTES, {"type": "array", "minItems": 2}, "[1,{a:<|q|>}<|q|>}]", "[1]"),
        (QUOTES, {"const": {"a": ["b"]}}, "{a:[<|q|>b<|q|>]}", "{a:[]}"),
        (QUOTES, {"properties": {"b": {}, "a": {}}, "required": ["b"]}, "{a:1,b:2}", "{a:1}"),
    ],
)
def test_a_schema_is_enforced_on_arguments_that_are_not_json(kind, schema, good, bad):
    constraint = constraint_for([strict(tool("f", {"x": schema}, ["x"]))])
    assert accepts(format_of(kind), constraint, call_with(kind, good))
    assert not accepts(format_of(kind), constraint, call_with(kind, bad))


@pytest.mark.parametrize("kind", ["JSON in tags", TAGS, QUOTES])
@pytest.mark.parametrize(
    "keywords",
    [{"pattern": "^(?!x).+$"}, {"pattern": r"(a)\1"}, {"format": "path"}, {"$ref": "#/no"}],
)
def test_what_cannot_be_enforced_is_passed_over_unless_the_tool_is_strict(kind, keywords):
    loose = tool("f", {"x": {"type": "string", **keywords}}, ["x"])
    value = {TAGS: "x", QUOTES: "<|q|>x<|q|>"}.get(kind, '"x"')
    assert accepts(format_of(kind), constraint_for([loose]), call_with(kind, value))
    try:
        error = chats.compile_bytes(format_of(kind), constraint_for([strict(loose)])).error
    except InvalidRequestError as refusal:
        error = str(refusal)
    assert error


def test_a_bad_pattern_does_not_cost_the_good_one_beside_it():
    properties = {"x": {"type": "string", "pattern": "^a$"}, "y": {"pattern": "(?<=b)"}}
    constraint, kind = constraint_for([tool("f", properties, ["x"])]), "JSON in tags"
    assert accepts(format_of(kind), constraint, call_with(kind, '"a"'))
    assert not accepts(format_of(kind), constraint, call_with(kind, '"b"'))


@pytest.mark.parametrize("kind", [TAGS, QUOTES])
@pytest.mark.parametrize("schema", [{"type": 5}, {"anyOf": 1}, {"$ref": "#/properties/x"}, False])
def test_a_malformed_schema_is_refused_or_passed_over(kind, schema):
    loose = tool("f", {"x": schema}, ["x"])
    assert not chats.compile_bytes(format_of(kind), constraint_for([loose])).error
    with pytest.raises(InvalidRequestError, match="the strict tool f has"):
        chats.compile_bytes(format_of(kind), constraint_for([strict(loose)]))


def test_references_cannot_multiply_a_grammar_without_limit():
    properties = {f"p{n}": {"$ref": "#/$defs/Big"} for n in range(2000)}
    big = tool("f", properties, **{"$defs": {"Big": {"enum": [f"v{n}" for n in range(9000)]}}})
    with pytest.raises(InvalidRequestError, match="is written out"):
        chats.compile_bytes(format_of(TAGS), constraint_for([big]))


def test_a_lenient_schema_may_have_the_keywords_that_pydantic_writes():
    class Record(pydantic.BaseModel):
        numbers: set[int]
        path: pydantic.FilePath
        key: pydantic.UUID4
        data: bytes

    schema, form = Record.model_json_schema(), format_of("Python")
    assert chats.compile_bytes(form, Constraint(schema=json.dumps(schema))).error
    constraint = Constraint(schema=json.dumps(schema | {"x-guidance": {"lenient": True}}))
    assert accepts(form, constraint, '{"numbers": [1], "path": "a", "key": "b", "data": "c"}')
    assert not accepts(form, constraint, '{"numbers": ["1"]', is_whole=False)
