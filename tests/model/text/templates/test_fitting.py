"""Any ordinary history reaches any template whole, and a longer one keeps the prompt's start."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import chats
from tests.chats import ANSWER, HISTORIES, LATER_SYSTEM, ONE, SYSTEM, TOOLS, TWO, USER
from tests.templates import SOURCES, chat, each_call, template
from triolet import InvalidRequestError
from triolet.model._text.templates._fitting import Needs
from triolet.model._text.templates._template import ChatTemplate


@pytest.mark.parametrize("kind", SOURCES)
def test_no_history_is_refused_or_loses_text(kind):
    for name, messages in HISTORIES.items():
        for tools in [], TOOLS:
            assert chats.lost_words(template(kind), messages, tools) == [], name


# What an agent adds between two requests: the model's reply, and then something of its own.
turns = st.sampled_from(
    [
        [ANSWER, USER],
        [ANSWER, USER, USER, LATER_SYSTEM],
        [ANSWER, LATER_SYSTEM, USER],
        [chats.calls(ONE), chats.result(0)],
        [chats.calls(ONE), chats.result(0), LATER_SYSTEM],
        [chats.calls(ONE), chats.result(0), USER],
        [chats.calls(ONE, TWO, content="Text-beside."), chats.result(1), chats.result(0)],
        [chats.calls(ONE), USER],
    ]
)
starts = st.sampled_from([[USER], [SYSTEM, USER], [SYSTEM, SYSTEM, USER], [SYSTEM, ANSWER, USER]])


@given(st.sampled_from(list(SOURCES)), starts, st.lists(turns, min_size=1, max_size=4))
def test_fitting_never_changes_an_earlier_turn(kind, messages, later_turns):
    prompt = chats.prompt_of(template(kind), messages, tools=TOOLS)
    for turn in later_turns:
        messages = messages + turn
        earlier, prompt = prompt, chats.prompt_of(template(kind), messages, tools=TOOLS)
        assert prompt.startswith(earlier)


def test_a_template_that_takes_everything_is_given_the_chat_as_it_is():
    assert template("JSON in tags").needs == Needs()


def turns_of(kind, name):
    prompt = chats.prompt_of(template(kind), HISTORIES[name]).replace("Text-", "")
    return [turn.removesuffix("<|im_end|>\n") for turn in prompt.split("<|im_start|>")[1:-1]]


def test_what_becomes_of_a_system_message():
    kind = "a tag for each parameter"
    assert (
        turns_of(kind, "instructions and a developer message")[0] == "system\nsystem.\n\ndeveloper."
    )
    assert turns_of(kind, "a system message last")[-1] == "user\nuser.\n\nreminder."
    assert turns_of(kind, "a system message after a result")[-1] == "tool\nresult0.\n\nreminder."
    assert turns_of("nothing of tools", "two of the user's") == ["user\nsystem.\n\nuser.\n\nagain."]


def test_missing_turns_are_put_in():
    kind = "the name before the JSON"
    assert turns_of(kind, "the assistant first") == ["user\n", "assistant\nanswer.", "user\nuser."]
    assert turns_of(kind, "the user after a result")[-2:] == ["assistant\nOK.", "user\nagain."]


def test_results_are_paired_with_their_calls_whatever_order_they_came_in():
    def order(kind):
        return re.findall(r"one|two|result.", "".join(turns_of(kind, "results out of order")))

    assert order("JSON in tags") == ["one", "two", "result0", "result1"]
    assert order("bare JSON") == ["one", "result0", "two", "result1"]


def test_tools_that_a_template_fails_on_are_described_in_its_own_format():
    start = (
        "{% for t in tools or () %}{{ t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %}{{ p.type + '' }}{% endfor %}"
        "{% endfor %}"
    )
    ours = ChatTemplate(chat(each_call("<use>{{ f | tojson }}</use>"), start=start), {})
    assert "<tools>" not in chats.prompt_of(ours, [USER], tools=TOOLS)
    prompt = chats.prompt_of(ours, [USER], tools=chats.UNTIDY_TOOLS)
    assert "About-untidy" in prompt
    assert '<use>{"name": "<tool name>"' in prompt


@pytest.mark.parametrize("kind", SOURCES)
def test_a_last_message_can_be_continued(kind):
    prompt = chats.prompt_of(template(kind), [USER, ANSWER], continue_final_message=True)
    assert prompt.endswith(ANSWER["content"])


def test_a_template_may_keep_a_queue_but_not_change_an_object():
    queue = "{% set q = [] %}{% set _ = q.append(messages[0].content) %}{{ q.pop(0) }}"
    assert chats.prompt_of(ChatTemplate(queue, {}), [USER]) == USER["content"]
    with pytest.raises(InvalidRequestError, match="unsafe"):
        chats.prompt_of(ChatTemplate("{{ messages[0].pop('role') }}", {}), [USER])
