"""What is learnt from a template is enough to read what it writes."""

import json

import pytest

from tests import chats
from tests.templates import SOURCES, chat, format_of, template
from triolet._protocol import Opening
from triolet.model._text.formats._known import HERMES
from triolet.model._text.templates._template import ChatTemplate

THINKING = [
    "JSON in tags",
    "the name before the JSON",
    "a tag for each parameter",
    "its own quotes",
    "a framed answer",
    "channels",
]


@pytest.mark.parametrize("kind", SOURCES)
def test_a_call_that_a_template_writes_is_parsed_back(kind):
    assert chats.round_trips(template(kind))
    assert template(kind).is_fall_back == (kind == "nothing of tools")


@pytest.mark.parametrize("kind", THINKING)
def test_a_thought_is_kept_apart_from_a_call(kind):
    opening, text = chats.written_reply(template(kind), chats.CALLS[:1], reasoning_content="A < B.")
    for pieces in chats.cuts(text.partition("<|im_end|>")[0].partition("<|call|>")[0]):
        thought, answer, [(_, arguments)] = chats.parse(pieces, format_of(kind), opening=opening)
        assert (thought, answer, json.loads(arguments)) == ("A < B.", "", chats.ARGUMENTS)


def test_only_templates_that_think_have_a_format_for_it():
    assert [kind for kind in SOURCES if format_of(kind).thought] == THINKING


@pytest.mark.parametrize("kind", SOURCES)
def test_our_words_are_added_only_where_the_template_has_none_for_tools(kind):
    prompt = chats.prompt_of(template(kind), [chats.USER], tools=chats.TOOLS)
    assert ("To use a tool" in prompt) == (kind in ("calls but no tools", "nothing of tools"))
    assert prompt.count("About-ping") == 1


@pytest.mark.parametrize("kind", ["calls but no tools", "nothing of tools"])
def test_a_model_that_copies_our_outline_of_a_call_calls_nothing(kind):
    prompt = chats.prompt_of(template(kind), [chats.USER], tools=chats.TOOLS)
    outline = prompt.partition("its result:\n")[2].replace("<tool name>", "ping")
    assert outline.startswith(format_of(kind).calls.before)
    assert chats.parse([outline], format_of(kind))[2] == []


def test_calls_that_cannot_be_learnt_fall_back_but_keep_the_templates_tools():
    source = chat("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}")
    ours = ChatTemplate(source, {})
    prompt = chats.prompt_of(ours, chats.HISTORIES["two calls"], tools=chats.TOOLS)
    assert (ours.is_fall_back, ours.reply_format.calls) == (True, HERMES)
    assert prompt.startswith(json.dumps(chats.TOOLS))
    assert '<tool_call>\n{"name": "edit_file", "arguments": {"code": "Text-two."}}' in prompt


@pytest.mark.parametrize(
    ("kind", "effort", "opening"),
    [
        ("a tag for each parameter", "low", Opening.IN_THOUGHT),
        ("a tag for each parameter", "none", Opening.BEFORE_ANSWER),
        ("channels", "low", Opening.BEFORE_THOUGHT),
        ("Python", "low", Opening.BEFORE_ANSWER),
    ],
)
def test_where_a_prompt_leaves_off(kind, effort, opening):
    prompt = chats.prompt_of(template(kind), [chats.USER], reasoning_effort=effort)
    assert format_of(kind).opening_after(prompt, is_new_message=True) is opening


PICKY = (
    "{% if thinking_effort not in ['no_think', 'low', 'high', 'max'] %}"
    "{{ raise_exception('No') if thinking_effort is defined }}{% endif %}"
    "{{ thinking_effort }} {{ thinking }}"
)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ reasoning_effort }}", "low, low, low, medium, high, high, high"),
        ("{{ enable_thinking }}", "False, True, True, True, True, True, True"),
        (PICKY, "no_think False, low True, low True, high True, high True, max True, max True"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(source, expected):
    ours = ChatTemplate(source, {})
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    prompts = (chats.prompt_of(ours, [chats.USER], reasoning_effort=each) for each in efforts)
    assert ", ".join(prompts) == expected


def test_a_requests_own_variables_win_over_its_effort():
    options = {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "mine"}}
    assert chats.prompt_of(template("channels"), [chats.USER], **options).startswith("Effort: mine")
