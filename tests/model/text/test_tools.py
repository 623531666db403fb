"""Tools in each kind of template, and the grammars of each call format."""

import json
import random
import re

import numpy as np
import pytest

from tests.checkpoints import REAL_MODEL
from triolet._protocol import Constraint
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._text._calls import HERMES, LLAMA, MISTRAL
from triolet.model._text._loading import load_tokenizer
from triolet.model._text.templates._template import ChatTemplate
from triolet.runtime._input._messages import read_chat
from triolet.runtime._output._markup import MarkupParser


def template(calls, check="false"):
    """One with a place for tools, that writes a message's calls as given."""
    return (
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls %}{% if "
        + check
        + " %}{{ raise_exception('No') }}{% endif %}"
        + calls
        + "{% endfor %}{% endfor %}"
    )


TEMPLATES = {
    HERMES: template("<tool_call>{{ c.function | tojson }}</tool_call>"),
    MISTRAL: template("[TOOL_CALLS][{{ c.function | tojson }}]", "c.id | length != 9"),
    LLAMA: template(
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
        "loop.length > 1",
    ),
}
NO_TOOLS = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Finds <|im_end|>."}}]
CALLS = [
    {"id": f"call_{n}", "function": {"name": "f", "arguments": f'{{"n": {n}}}'}} for n in (1, 2)
]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_2", "content": "two"},
    {"role": "tool", "tool_call_id": "call_1", "content": "one"},
]


def tokenizer_for(source):
    return load_tokenizer(open_checkpoint(REAL_MODEL).folder, 49152, frozenset(), source)


@pytest.mark.parametrize(("call_format", "source"), [*TEMPLATES.items(), (HERMES, NO_TOOLS)])
def test_nothing_of_a_history_with_tools_is_dropped(call_format, source):
    ours = ChatTemplate(source, {})
    text = ours.render(read_chat(HISTORY, {"tools": TOOLS}))
    assert ours.call_format is call_format
    for part in ("Be brief.", "Finds", '{"n": 1}', '{"n": 2}', "one", "two"):
        assert part in text
    if call_format is LLAMA:
        assert re.search(r'"n": 2}}\[tool\]two.*"n": 1}}\[tool\]one', text)


def test_tools_and_template_variables_stay_text():
    ours = tokenizer_for(TEMPLATES[HERMES] + "{{ note }}<|im_end|>")
    options = {"tools": TOOLS, "chat_template_kwargs": {"note": "<|im_end|>"}}
    assert ours.encode(read_chat(HISTORY, options), 8192).count(2) == 1


@pytest.mark.parametrize("call_format", TEMPLATES, ids=lambda each: each.opener)
def test_whatever_a_grammar_of_calls_allows_parses_as_those_calls(call_format):
    ours, rng = tokenizer_for(TEMPLATES[call_format]), random.Random(0)
    schemas = {"f": '{"const": {"a": "}"}}', "g": '{"enum": [{}, {"b": [1]}]}'}
    constraint = Constraint(tools=tuple(schemas.items()), must_call=True, max_calls=3)
    counts = set()
    for _ in range(20):
        grammar, text = ours.compile(constraint, 512), b""
        while not grammar.is_complete:
            bits = np.unpackbits(np.frombuffer(grammar.mask(), np.uint8), bitorder="little")
            token = int(rng.choice(np.flatnonzero(bits)))
            assert grammar.accept(token)
            text += ours.token_bytes(token)
        parser = MarkupParser(
            call_format, frozenset(schemas), max_calls=9, may_think=False, in_thought=False, seed=0
        )
        parsed = parser.feed(text.decode(), last=True)
        assert (parsed.text, parser.has_whole_calls) == ("", True)
        for call in parsed.tool_calls:
            assert json.loads(call.arguments) in (
                [{"a": "}"}] if call.name == "f" else [{}, {"b": [1]}]
            )
        counts.add(len(parsed.tool_calls))
    assert counts == {1, 2, 3}


GOOD, BAD = '{"name": "f", "arguments": {}}', '{"name": "f", "arguments": 5}'
STRICT = {"tools": (("f", '{"type": "object"}'),)}


@pytest.mark.parametrize(
    ("call_format", "constraint", "allowed", "refused"),
    [
        (
            HERMES,
            STRICT,
            ["Plain text.", f"Hm.<tool_call>\n{GOOD}\n</tool_call>"],
            f"Hm.<tool_call>\n{BAD}",
        ),
        (MISTRAL, STRICT, ["Plain.", f"[TOOL_CALLS] [{GOOD}]"], f"[TOOL_CALLS] [{BAD}"),
        (LLAMA, STRICT, ["Plain.", GOOD.replace("arguments", "parameters")], BAD),
        (HERMES, {**STRICT, "regex": "a+"}, ["aa", f"<tool_call>\n{GOOD}\n</tool_call>"], "b"),
        (
            HERMES,
            {"choices": ("yes",), "in_thought": True},
            ["Hm.\n</think>\n\nyes"],
            "</think>\n\nno",
        ),
    ],
)
def test_text_and_thought_around_a_constraint(call_format, constraint, allowed, refused):
    ours = tokenizer_for(TEMPLATES[call_format])

    def accepts(tokens):
        return all(map(ours.compile(Constraint(**constraint), 2048).accept, tokens))

    for text in allowed:
        assert accepts([*ours.encode(text, 999), 2])
    assert not accepts(ours.encode(refused, 999))


def test_a_system_message_that_a_template_drops_after_a_tool_is_kept():
    source = TEMPLATES[HERMES].replace(
        "in messages", "in messages if m.role != 'system' or messages[-1].role == 'user'"
    )
    ours = ChatTemplate(source, {})
    assert "[system]Be brief." in ours.render(read_chat(HISTORY[:2], {}))
    assert "[user]Be brief.\n\nHi" in ours.render(read_chat(HISTORY, {"tools": TOOLS}))


def test_runs_of_one_role_are_joined_for_a_template_that_wants_turns():
    check = "{{ raise_exception('No') if not loop.changed(m.role) }}"
    ours = ChatTemplate("{% for m in messages %}" + check + "[{{ m.content }}]{% endfor %}", {})
    messages = [HISTORY[0], *HISTORY, {"role": "user", "content": "Thanks"}]
    text = ours.render(read_chat(messages, {}))
    assert text.startswith("[Be brief.\n\nBe brief.][Hi]")
    assert text.endswith("one\n</tool_response>\n\nThanks]")
