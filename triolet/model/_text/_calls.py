"""How models write tool calls, and tools for templates that have no place for them."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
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

_PROBE_CALL = {
    "id": "probe0000",
    "type": "function",
    "function": {"name": "probe", "arguments": {}},
}
_PROBE_TOOL = {
    "name": "probe",
    "description": "A probe's description.",
    "parameters": {"type": "object", "properties": {}},
}
PROBE = Chat(
    messages=[
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
        {"role": "tool", "content": "Done", "tool_call_id": _PROBE_CALL["id"]},
    ],
    tools=[{"type": "function", "function": _PROBE_TOOL}],
)


def find_format(render: Callable[[Chat], str]) -> CallFormat | None:
    """Have a template write out a call. None, if it drops tools or has a format of its own."""
    try:
        text = render(PROBE)
    except InvalidRequestError:
        return None
    if "s description." not in text:
        return None
    for each in FORMATS:
        is_marked = each.is_bare or each.opener in text
        if is_marked and f'{{"name": "probe", "{each.arguments_key}": {{}}' in text:
            return each
    return None


def fit_calls(chat: Chat, call_format: CallFormat) -> Chat:
    """Clients send histories from other models, which these two families' templates refuse."""
    messages = [dict(message) for message in chat.messages]
    if call_format is MISTRAL:
        for message in messages:
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [{**call, "id": _short_id(call["id"])} for call in calls]
            elif message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
    elif call_format is LLAMA:
        messages = list(_one_call_a_turn(messages))
    return attrs.evolve(chat, messages=messages)


def _short_id(call_id: str) -> str:
    if len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


def _one_call_a_turn(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Each call goes right before its result, by id or else in order."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [each["tool_calls"][0]["id"] for each in waiting]
            answered = message.get("tool_call_id")
            yield waiting.pop(ids.index(answered) if answered in ids else 0)
        elif message["role"] != "tool":
            yield from waiting
            waiting = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
        if message["role"] == "tool" or not waiting:
            yield message
    yield from waiting


def spell_out_tools(chat: Chat) -> Chat:
    """Put tools, calls and results into the text of ordinary messages, in Hermes's format."""
    messages: list[Message] = []
    for is_result, run in itertools.groupby(chat.messages, lambda each: each["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            messages.append({"role": "user", "content": "\n".join(results)})
        else:
            messages += map(_with_calls_spelled_out, run)
    if chat.tools:
        text = _INSTRUCTIONS.format(tools="\n".join(_dump(tool["function"]) for tool in chat.tools))
        if messages[0]["role"] == "system":
            text = f"{messages.pop(0)['content']}\n\n{text}"
        messages.insert(0, {"role": "system", "content": text})
    return attrs.evolve(chat, messages=messages, tools=())


def _with_calls_spelled_out(message: Message) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    written = HERMES.between.join(_dump(call["function"]) for call in calls)
    content = f"{message['content']}\n{HERMES.before}{written}{HERMES.after}".lstrip()
    return {"role": "assistant", "content": content}


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
