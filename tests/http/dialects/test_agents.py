"""What coding agents send: their kinds of tool and content, and prompts that outgrow the model."""

import base64
import json

import pytest

from tests.http.clients import HI, open_fake_site
from tests.http.dialects.wire import (
    CHAT,
    MESSAGES,
    RESPONSES,
    TEXT,
    ask,
    call_of,
    in_order,
    prompt_of,
)
from triolet.http._dialects import anthropic, responses
from triolet.http._routes import _generation

OBJECT = {"type": "object", "properties": {}}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH_RULE"}
TOOLS = [
    {"type": "function", "name": "spawn", "parameters": OBJECT},
    {"type": "custom", "name": "patch", "description": "Edits files.", "format": GRAMMAR},
    {
        "type": "namespace",
        "name": "crew",
        "description": "Runs helpers.",
        "tools": [{"type": "function", "name": "spawn"}, {"type": "custom", "name": "note"}],
    },
    {"type": "tool_search", "execution": "client", "parameters": OBJECT},
    {"type": "web_search", "external_web_access": False},
]
PATCH = '*** Begin\n+ "é" \\n\n*** End'


async def output_of(site, body, says):
    response = await ask(site, RESPONSES, body, says=says)
    if not body.get("stream"):
        return response.json["output"]
    items = [each["item"] for each in response.data if each["type"] == "response.output_item.done"]
    assert items == response.data[-1]["response"]["output"]
    return items


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("says", "expected"),
    [
        (call_of("spawn", a=1), {"type": "function_call", "name": "spawn", "namespace": None}),
        (call_of("crew__spawn", a=1), {"name": "spawn", "namespace": "crew"}),
        (call_of("patch", input=PATCH), {"type": "custom_tool_call", "input": PATCH}),
        (call_of("crew__note", input="x"), {"name": "note", "namespace": "crew", "input": "x"}),
        (call_of("tool_search", q="x"), {"type": "tool_search_call", "arguments": {"q": "x"}}),
    ],
    ids=["function", "namespace", "custom", "custom in a namespace", "search"],
)
async def test_each_kind_of_tool_is_called_and_reads_the_same_in_the_history(
    site, says, expected, stream
):
    body = {"input": HI, "tools": TOOLS, "stream": stream, "store": False}
    [call] = await output_of(site, body, says)
    assert {name: call.get(name) for name in expected} == expected
    kind = call["type"].replace("search_call", "search") + "_output"
    result = {"type": kind, "call_id": call["call_id"], "output": "Done.", "tools": []}
    prompt = await prompt_of(site, RESPONSES, body | {"input": [*HI, call, result]})
    written = json.dumps(json.loads(says.splitlines()[1]), ensure_ascii=False)
    assert in_order(prompt, "Edits files.", "PATCH_RULE", "Runs helpers.", written, "response>")


async def test_a_custom_tool_gets_its_text_under_whatever_name_the_model_used(site):
    [call] = await output_of(site, {"input": HI, "tools": TOOLS}, call_of("patch", diff=PATCH))
    assert call["input"] == PATCH


async def test_a_long_call_of_a_custom_tool_is_not_a_silence(site, monkeypatch):
    """Each argument is a chunk, and the writer holds them all back."""
    monkeypatch.setattr(_generation, "HEARTBEAT_SECONDS", 0.1)
    body, more = {"input": HI, "tools": TOOLS, "stream": True}, {str(n): n for n in range(50)}
    events = (await ask(site, RESPONSES, body, says=call_of("patch", input="x", **more))).data
    kinds = " ".join(each["type"] for each in events)
    assert in_order(kinds, "output_item.added", "in_progress", "input.delta", "input.done")


async def test_a_tool_that_a_search_found_can_be_called(site):
    found = {"type": "namespace", "name": "web", "tools": [{"type": "function", "name": "get"}]}
    search = [
        {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "web"}},
        {"type": "tool_search_output", "call_id": "c", "tools": [found]},
    ]
    body = {"input": [*HI, *search, *search], "tools": TOOLS}
    [call] = await output_of(site, body, call_of("web__get"))
    assert (call["namespace"], call["name"]) == ("web", "get")


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ({"type": "function", "name": "spawn"}, ["spawn"]),
        ({"type": "function", "name": "spawn", "namespace": "crew"}, ["crew__spawn"]),
        ({"type": "custom", "name": "note"}, ["crew__note"]),
        ({"type": "namespace", "name": "crew"}, ["crew__spawn", "crew__note"]),
    ],
)
async def test_a_tool_choice_names_tools_as_the_client_knows_them(site, allowed, expected):
    choice, called = {"type": "allowed_tools", "mode": "auto", "tools": [allowed]}, []
    for name in ("spawn", "crew__spawn", "crew__note"):
        body = {"input": HI, "tools": TOOLS[:3], "tool_choice": choice}
        [item] = await output_of(site, body, call_of(name, input="x"))
        called += [name] if item["type"] != "message" else []
    assert called == expected


@pytest.mark.parametrize(
    ("path", "body", "kind"),
    [
        (RESPONSES, {"input": HI, "tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"input": [{"type": "web_search_call"}, *HI]}, "web_search_call"),
        (MESSAGES, {"messages": HI, "tools": [{"type": "web_search_1"}]}, r"web_search_1"),
    ],
)
async def test_a_hosted_tool_is_left_out_and_logged(site, caplog, path, body, kind):
    assert await prompt_of(site, path, body) == await prompt_of(site, CHAT, {"messages": HI})
    [line] = caplog.messages
    assert line.endswith(f"not shown, of type '{kind}'")


def with_system(path, *texts):
    parts = [{"type": "text", "text": text} for text in texts]
    if path == CHAT:
        return {"messages": [{"role": "system", "content": parts}, *HI]}
    if path == RESPONSES:
        return {"instructions": "\n".join(texts), "input": HI}
    return {"system": parts, "messages": HI}


@pytest.mark.parametrize("path", [MESSAGES, CHAT, RESPONSES])
async def test_claude_codes_billing_header_does_not_spoil_the_cache(site, path):
    rules = "Follow the rules. " * 50
    for check in ("4f2a1", "09bc7"):
        header = f"x-anthropic-billing-header: cc_version=2.1.0.a1; cc_entrypoint=cli; cch={check};"
        prompt = await prompt_of(site, path, with_system(path, header, rules))
    assert site.runtime.statistics().tokens.cached >= len(prompt) - 16
    assert prompt == await prompt_of(site, path, with_system(path, rules))


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
NOTES = "data:text/plain;base64," + base64.b64encode("Buy crêpes.".encode()).decode()


def as_result(path, parts):
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "c", "output": parts}
        return {"input": [*HI, call, result]}
    if path == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f"}}]}
        return {"messages": [*HI, call, {"role": "tool", "tool_call_id": "c", "content": parts}]}
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": parts}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return {"messages": [*HI, *turns]}


def as_question(path, parts):
    return {"input" if path == RESPONSES else "messages": [{"role": "user", "content": parts}]}


def around(part):
    return [{"type": "text", "text": "Before."}, part, {"type": "text", "text": "After."}]


@pytest.mark.parametrize("place", [as_result, as_question])
@pytest.mark.parametrize(
    ("path", "part", "texts"),
    [
        (MESSAGES, {"type": "tool_reference", "tool_name": "Grep"}, ["Grep is now available"]),
        (
            MESSAGES,
            {"type": "document", "title": "List", "source": {"type": "text", "data": "Buy milk."}},
            ["List", "Buy milk."],
        ),
        (
            MESSAGES,
            {"type": "document", "source": {"type": "content", "content": around("Buy tea.")}},
            ["Buy tea."],
        ),
        (
            MESSAGES,
            {"type": "search_result", "title": "Tea", "source": "wiki", "content": ["Leaves."]},
            ["Tea", "wiki", "Leaves."],
        ),
        (RESPONSES, {"type": "input_file", "filename": "a.txt", "file_data": NOTES}, ["crêpes"]),
        (CHAT, {"type": "file", "file": {"file_data": NOTES}}, ["Buy crêpes."]),
    ],
)
async def test_text_reaches_the_model_in_whatever_it_is_wrapped(site, place, path, part, texts):
    prompt = await prompt_of(site, path, place(path, around(part)))
    assert in_order(prompt, "Before.", *texts, "After.")


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (MESSAGES, IMAGE),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": "AA=="}}),
        (MESSAGES, {"type": "not_invented_yet"}),
        (RESPONSES, {"type": "input_image", "image_url": "data:image/png;base64,AA=="}),
        (RESPONSES, {"type": "input_file", "file_data": "data:text/plain;base64,/w=="}),
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}),
    ],
)
async def test_an_attachment_is_a_placeholder_for_agents_and_refused_for_others(site, path, part):
    question = as_question(path, around(part))
    shapes = {CHAT: {"function": {"name": "f"}}, RESPONSES: {"type": "function", "name": "f"}}
    tools = {"tools": [shapes.get(path, {"name": "f"})]}
    for body in as_result(path, around(part)), question | tools:
        prompt = await prompt_of(site, path, body)
        assert in_order(prompt, "Before.", f"attachment of type {part['type']}", "After.")
    refusal = (await ask(site, path, question, status=400)).error["message"]
    assert f"[0].content[1] has type '{part['type']}'" in refusal


async def test_no_text_of_a_messages_history_is_lost_or_moved(site):
    def text(words):
        return {"type": "text", "text": words}

    thoughts = [{"type": "thinking", "thinking": each} for each in ("Two.", "Three.")]
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "Six.", "is_error": True}
    new_tool = {"type": "tool_definition", "definition": {"name": "g", "description": "Zero."}}
    messages = [
        {"role": "user", "content": "One."},
        {"role": "assistant", "content": [*thoughts, text("Four."), call, text("Five.")]},
        {"role": "user", "content": [result, text("Seven.")]},
        {
            "role": "system",
            "content": [text("Eight."), {"type": "tool_addition", "tool": new_tool}],
        },
    ]
    prompt = await prompt_of(site, MESSAGES, {"messages": messages})
    expected = "Zero. One. Four. Five. Error: Six. Seven. Eight. available".split()  # noqa: SIM905
    assert in_order(prompt, *expected)
    assert anthropic.read({"messages": messages}).prompt[1]["reasoning_content"] == "Two.\nThree."


def test_an_assistants_items_become_one_message_with_nothing_lost():
    def thought(key, words):
        return {"type": "reasoning", key: [{"type": "summary_text", "text": words}]}

    items = [
        *HI,
        thought("content", "One."),
        thought("summary", "Two."),
        {"role": "assistant", "content": "Three."},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Four."}]},
        {"type": "function_call", "call_id": "b", "name": "f", "arguments": "{}"},
    ]
    body = {"input": items}
    _, message = responses.read(body, responses.list_items(body))[0].prompt
    assert (message["reasoning_content"], message["content"]) == ("One.\nTwo.", ["Three.", "Four."])
    assert [call["id"] for call in message["tool_calls"]] == ["a", "b"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", ["max_context", "the pool"])
async def test_each_dialect_says_in_its_own_words_that_a_prompt_is_too_long(limit, stream):
    text, sentence = "x" * 20_000, "This model's maximum context length is"
    messages = [{"role": "user", "content": text}]
    async with open_fake_site(max_context=9000 if limit == "max_context" else 10**5) as site:
        for path, body in [
            (CHAT, {"messages": messages}),
            (TEXT, {"prompt": text}),
            (RESPONSES, {"input": text}),
        ]:
            error = (await ask(site, path, body | {"stream": stream}, status=400)).error
            assert error["code"] == "context_length_exceeded"
            assert error["message"].startswith(f"{sentence} {site.runtime.limits.max_context} ")
        body = {"messages": messages, "stream": stream}
        error = (await ask(site, MESSAGES, body, status=400)).error
        assert error["message"].startswith("prompt is too long")
