"""Thoughts and tool calls in each format, wherever the text is cut."""

import gc
import json
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import chats
from tests.templates import SOURCES, format_of
from triolet._protocol import NAME, CallFormat, Opening, ReplyFormat
from triolet.model._text.formats import _known
from triolet.runtime._output._calls import CallableTools
from triolet.runtime._output._markup import MarkupParser

HERMES = ReplyFormat(calls=_known.HERMES, thought=_known.THINK)
MISTRAL = ReplyFormat(
    calls=CallFormat(
        before="[TOOL_CALLS][",
        head=('{"name": "', NAME, '", "arguments": '),
        between=", ",
        after="]",
        object_keys=("name", "arguments"),
    )
)
LLAMA, HARMONY = format_of("bare JSON"), _known.HARMONY
TAGS, QUOTES, PYTHON = map(format_of, ["a tag for each parameter", "its own quotes", "Python"])
TYPES = {
    "text": {"type": "string"},
    "number": {"type": "integer"},
    "list": {"$ref": "#/$defs/List"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "level": {"enum": ["1", "2"]},
}
TOOLS = [chats.tool("f", TYPES, **{"$defs": {"List": {"type": "array"}}}), chats.tool("g", {})]
TRICKY = json.dumps({"q": '}</tool_call>"\\', "deep": [{"a": [1]}]})


def parse(pieces, form, **options):
    return chats.parse(pieces, form, TOOLS, **options)


def parse_anyhow(reply, form):
    """Return what a reply parses as, having checked that no cut changes that."""
    parsed = parse(reply, form)
    for cut in range(len(reply)):
        assert parse([reply[:cut], reply[cut:]], form) == parsed
    return parsed


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


F, G = '{"name": "f", "arguments": {"x": 1}}', '{"name":"g","arguments":{}}'
CALL_F, CALL_G = ("f", '{"x": 1}'), ("g", "{}")
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
PREAMBLE = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
TO_F = "<|channel|>commentary to=functions.f"
UNKNOWN = hermes('{"name": "other", "arguments": {}}')


@pytest.mark.parametrize(
    ("form", "reply", "expected"),
    [
        (HERMES, "  Plain <b>text</b> <tool \n", ("", "  Plain <b>text</b> <tool \n", [])),
        (HERMES, "<think>\nHm, a </thing>\n</think>\n\nYes", ("Hm, a </thing>", "Yes", [])),
        (HERMES, "<think>\nCut short </thi", ("Cut short </thi", "", [])),
        (HERMES, "A <think> later", ("", "A <think> later", [])),
        (HERMES, f"<think>{hermes(F)}</think>", (hermes(F), "", [])),
        (HERMES, f"Let me see.\n{hermes(F)}\n{hermes(G)}\n", ("", "Let me see.", [CALL_F, CALL_G])),
        (HERMES, f"<think>Hm</think>\n{hermes(F)} Done.", ("Hm", "Done.", [CALL_F])),
        (HERMES, hermes(f'{{"arguments": {TRICKY}, "name": "f"}}'), ("", "", [("f", TRICKY)])),
        (HERMES, hermes('{"name": "f"}'), ("", "", [("f", "{}")])),
        (HERMES, hermes('{"name": "f", "arguments": "{\\"x\\": 1}"}'), ("", "", [CALL_F])),
        (HERMES, f"<tool_call>{F}", ("", "", [CALL_F])),
        (HERMES, UNKNOWN, ("", UNKNOWN, [])),
        (HERMES, f"{hermes(F)}\n{UNKNOWN}", ("", UNKNOWN, [CALL_F])),
        (HERMES, "Write <tool_call> to call.", ("", "Write <tool_call> to call.", [])),
        (HERMES, '<tool_call>{"na', ("", '<tool_call>{"na', [])),
        (HERMES, F, ("", F, [])),
        (
            HERMES,
            hermes('{"name": "f", "args": {"x": 1}}'),
            ("", hermes('{"name": "f", "args": {"x": 1}}'), []),
        ),
        (HERMES, hermes(F[:-1] + ', "parameters": {"x": 1}}'), ("", "", [CALL_F])),
        (HERMES, f"<tool_call>{F[:-1]}</tool_call> And more.", ("", "And more.", [CALL_F])),
        (LLAMA, '{"name": "f", "age": 3}', ("", '{"name": "f", "age": 3}', [])),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", ("", "", [CALL_F, CALL_G])),
        (MISTRAL, f"[1] Sure.[TOOL_CALLS][{F}]\n\nDone", ("", "[1] Sure.Done", [CALL_F])),
        (LLAMA, '{"name": "f", "parameters": {"x": 1}}', ("", "", [CALL_F])),
        (LLAMA, f"<|python_tag|>{F}; {G}", ("", "", [CALL_F, CALL_G])),
        (LLAMA, '{"type": "function", "name": "g", "parameters": {}}', ("", "", [CALL_G])),
        (LLAMA, '{"name": "Ada", "age": 36}', ("", '{"name": "Ada", "age": 36}', [])),
        (LLAMA, f"Like {F}", ("", f"Like {F}", [])),
        (HARMONY, f"{ANALYSIS}<|channel|>final<|message|>A < B", ("Hm", "A < B", [])),
        (HARMONY, ANALYSIS + TO_F + ' <|constrain|>json<|message|>{"x":1}', ("Hm", "", [CALL_F])),
        (HARMONY, " to=functions.g<|channel|>commentary<|message|>{}", ("", "", [CALL_G])),
        (HARMONY, f'{PREAMBLE}{TO_F}<|message|>{{"x":1}}<|call|>', ("", "Wait.", [CALL_F])),
        (format_of("a framed answer"), "<muse>Hm</muse><|say|>Yes<|said|>", ("Hm", "Yes", [])),
        (PYTHON, "So<|use|>[f(x=1), g()]<|used|>", ("", "So", [CALL_F, CALL_G])),
        (PYTHON, "<|use|>[f(1)]<|used|>", ("", "<|use|>[f(1)]<|used|>", [])),
        (QUOTES, "<|use>run:f{x:1}<use|><|use>run:h{}", ("", "<|use>run:h{}", [CALL_F])),
        (TAGS, "</muse>So <use><tool=f><arg=x>1</arg></tool>", ("", "So", [CALL_F])),
    ],
)
def test_a_reply_parses_the_same_wherever_it_is_cut(form, reply, expected):
    assert parse_anyhow(reply, form) == expected


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r'{"a": "C:\dir"}', {"a": r"C:\dir"}),
        (r'{"a": "C:\new\dir"}', {"a": r"C:\new\dir"}),
        (r'{"a": "A:\nB", "b": "\d+\n"}', {"a": "A:\nB", "b": "\\d+\n"}),
        ('{"a": "one\ntwo"}', {"a": "one\ntwo"}),
        ('{"a": "echo "x", "y"", "b": 1}', {"a": 'echo "x", "y"', "b": 1}),
        ("{'a': 'it\\'s', b: [True, None,],}", {"a": "it's", "b": [True, None]}),
        ('{"a": NaN, "b": 1e999, "c": 007}', {"a": "NaN", "b": "1e999", "c": "007"}),
        (r'{"a": "\ud83d\ude00\ud800"}', {"a": "\N{GRINNING FACE}\N{REPLACEMENT CHARACTER}"}),
        ("null", {}),
    ],
)
def test_arguments_are_repaired(written, meant):
    _, text, [(_, arguments)] = parse_anyhow(hermes(F.replace('{"x": 1}', written)), HERMES)
    assert (text, json.loads(arguments)) == ("", meant)


@pytest.mark.parametrize(
    "written",
    ['{"a": "x" "b": 1}', '{"a": }', "[1]", '"words"', '{"a": ' + "[" * 99, '{"a": "rm /t'],
)
def test_a_call_that_breaks_in_its_first_argument_is_text(written):
    reply = '<tool_call>{"name": "f", "arguments": ' + written
    assert parse_anyhow(reply, HERMES) == ("", reply, [])


@pytest.mark.parametrize(
    ("form", "start", "rest"),
    [
        (HERMES, '<tool_call>{"name": "f", "arguments": {"x": 1', ', "y": "rm /t'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"x": 1', ', "y": 12'),
        (TAGS, "<use><tool=f><arg=x>1</arg>", "<arg=y>rm /t"),
    ],
)
def test_a_call_that_is_cut_later_has_only_its_whole_arguments(form, start, rest):
    assert parse_anyhow(start + rest, form) == ("", rest, [CALL_F])


TEXT = st.text("C:\\\"'n\n,}]é\N{GRINNING FACE}\0")


@given(
    st.dictionaries(TEXT, TEXT | st.lists(TEXT | st.integers() | st.none())),
    st.booleans(),
)
def test_valid_json_is_never_changed_by_a_repair(arguments, is_ascii):
    reply = hermes(json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=is_ascii))
    assert json.loads(parse([reply], HERMES)[2][0][1]) == arguments


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("text", "12", "12"),
        ("text", "\n  a </arg> b\n", "\n  a </arg> b\n"),
        ("number", " 12 ", 12),
        ("number", "a dozen", "a dozen"),
        ("list", "['a', False]", ["a", False]),
        ("list", "", []),
        ("maybe", "None", None),
        ("maybe", "true", "true"),
        ("level", "1", "1"),
        ("undeclared", '{"a": 1}', {"a": 1}),
        ("undeclared", "[a]", "[a]"),
    ],
)
def test_a_value_with_no_quotes_gets_the_type_in_the_schema(key, written, meant):
    reply = f"<use>\n<tool=f>\n<arg={key}>\n{written}\n</arg>\n</tool>\n</use>"
    assert parse_anyhow(reply, TAGS)[2] == [("f", json.dumps({key: meant}))]


def test_a_type_that_the_call_states_decides_where_the_schema_does_not():
    arguments = '<arg key="maybe" text="true">null</arg><arg key="x" text="true">1</arg>'
    reply = f'<use tool="f">{arguments}</use>'
    assert parse([reply], format_of("tags that state a type"))[2] == [
        ("f", '{"maybe": "null", "x": "1"}')
    ]


def test_an_argument_is_passed_on_once_it_is_whole_and_the_parser_is_no_cycle():
    parser = MarkupParser(QUOTES, CallableTools(frozenset("f"), {}, 9), Opening.BEFORE_ANSWER, 0)
    pieces = ["So <|use>run:f{a:<|q|>x", "<|q|>,b:1", "2}"]
    parts = [
        (each.text, [c.arguments for c in each.tool_calls]) for each in map(parser.feed, pieces)
    ]
    assert parts == [("So", []), ("", ['{"a": "x"']), ("", [', "b": 12}'])]
    gc.disable()
    try:
        reading, parser = weakref.ref(parser._reading), None
        assert reading() is None
    finally:
        gc.enable()


def test_a_prompt_may_have_opened_the_thought():
    assert parse("\nHm\n</think>\n\nYes", HERMES, opening=Opening.IN_THOUGHT) == ("Hm", "Yes", [])


def test_a_reply_ends_at_its_last_allowed_call():
    assert parse([hermes(F) + hermes(G)], HERMES, max_calls=1) == ("", "", [CALL_F])


OPENERS = [
    "<tool_call>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "<use>",
    "<tool=",
    "<|use>run:",
    "[USE]",
]


@given(st.lists(st.sampled_from([*OPENERS, *'{}[]":,\\ <x'])), st.sampled_from(list(SOURCES)))
def test_text_that_calls_nothing_comes_through_whole(pieces, kind):
    for form in HERMES, MISTRAL, format_of(kind):
        assert parse(pieces, form) == ("", "".join(pieces), [])
