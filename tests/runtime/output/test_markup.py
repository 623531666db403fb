"""Thoughts and tool calls in each format, wherever the text is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triolet.model._text._calls import FORMATS, HERMES, LLAMA, MISTRAL
from triolet.runtime._output._markup import MarkupParser

TRICKY = json.dumps({"q": '}</tool_call>"\\', "deep": [{"a": [1]}]})


def parse(pieces, call_format, *, in_thought=False, max_calls=9):
    parser = MarkupParser(
        call_format,
        frozenset("fg"),
        max_calls=max_calls,
        may_think=True,
        in_thought=in_thought,
        seed=0,
    )
    parts = [*map(parser.feed, pieces), parser.feed("", last=True)]
    calls = {}
    for call in (call for part in parts for call in part.tool_calls):
        calls[call.index, call.id, call.name] = (
            calls.get((call.index, call.id, call.name), "") + call.arguments
        )
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.text for part in parts),
        [(name, arguments) for (_, _, name), arguments in calls.items()],
    )


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


F, G = '{"name": "f", "arguments": {"x": 1}}', '{"name":"g","arguments":{}}'
CALL_F, CALL_G = ("f", '{"x": 1}'), ("g", "{}")
UNKNOWN = hermes('{"name": "other", "arguments": {}}')


@pytest.mark.parametrize(
    ("call_format", "reply", "expected"),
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
        (HERMES, '<tool_call>{"name": "f", "arguments": {"x": ', ("", "", [("f", '{"x": ')])),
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
    ],
)
def test_a_reply_parses_the_same_wherever_it_is_cut(call_format, reply, expected):
    assert parse(reply, call_format) == expected
    for cut in range(len(reply)):
        assert parse([reply[:cut], reply[cut:]], call_format) == expected


def test_a_prompt_may_have_opened_the_thought():
    assert parse("\nHm\n</think>\n\nYes", HERMES, in_thought=True) == ("Hm", "Yes", [])


def test_a_reply_ends_at_its_last_allowed_call():
    assert parse([hermes(F) + hermes(G)], HERMES, max_calls=1) == ("", "", [CALL_F])


scraps = st.sampled_from(
    ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", *'{}[]":,\\ <x']
)


@given(st.lists(scraps), st.sampled_from(FORMATS))
def test_text_that_calls_nothing_comes_through_whole(pieces, call_format):
    assert parse(pieces, call_format) == ("", "".join(pieces), [])
