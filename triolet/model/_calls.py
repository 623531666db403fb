"""How models write tool calls, and tools for templates that have no place for them."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import attrs

from triolet._errors import InvalidRequestError
from triolet._protocol import CallFormat, Chat, Message

HERMES = CallFormat(  # Also Qwen's.
    opener="<tool_call>",
    closer="</tool_call>",
    before="<tool_call>\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
)
MISTRAL = CallFormat(opener="[TOOL_CALLS]", before="[TOOL_CALLS] [", between=", ", after="]")
LLAMA = CallFormat(opener="<|python_tag|>", is_bare=True, between="; ", arguments_key="parameters")
FORMATS = (HERMES, MISTRAL, LLAMA)

_INSTRUCTIONS = """\
You have these tools, each with a JSON schema for its arguments:
<tools>
{tools}
</tools>
To use one, write a call in this form, and you will be given its result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


def find_format(render: Callable[[Chat], str]) -> CallFormat | None:
    """Have a template write out a call. None, if it drops tools or has a format of its own."""
    call = {"id": "probe0000", "type": "function", "function": {"name": "probe", "arguments": {}}}
    schema = {"type": "object", "properties": {}}
    tool = {"name": "probe", "description": "A probe's description.", "parameters": schema}
    chat = Chat(
        messages=[
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Done", "tool_call_id": call["id"]},
        ],
        tools=[{"type": "function", "function": tool}],
    )
    try:
        text = render(chat)
    except InvalidRequestError:
        return None
    if "s description." not in text:
        return None
    for each in FORMATS:
        is_marked = each.is_bare or each.opener in text
        if is_marked and f'{{"name": "probe", "{each.arguments_key}": {{}}' in text:
            return each
    return None


def spell_out_tools(chat: Chat) -> Chat:
    """Put tools, calls and results into the text of ordinary messages, in Hermes's format."""
    messages: list[Message] = []
    follows_result = False
    for message in chat.messages:
        content = message["content"]
        if message["role"] == "tool":
            earlier = messages.pop()["content"] + "\n" if follows_result else ""
            result = f"{earlier}<tool_response>\n{content}\n</tool_response>"
            messages.append({"role": "user", "content": result})
        elif calls := message.get("tool_calls"):
            written = HERMES.between.join(_dump(call["function"]) for call in calls)
            content = f"{content}\n{HERMES.before}{written}{HERMES.after}".lstrip()
            messages.append({"role": "assistant", "content": content})
        else:
            messages.append(message)
        follows_result = message["role"] == "tool"
    if chat.tools:
        text = _INSTRUCTIONS.format(tools="\n".join(_dump(tool["function"]) for tool in chat.tools))
        if messages[0]["role"] == "system":
            text = f"{messages.pop(0)['content']}\n\n{text}"
        messages.insert(0, {"role": "system", "content": text})
    return attrs.evolve(chat, messages=messages, tools=())


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
