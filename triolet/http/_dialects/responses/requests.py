"""Reads the body of ``/v1/responses``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from triolet import InvalidRequestError
from triolet._checks import check_text
from triolet.http._dialects import fields
from triolet.http._dialects.dialect import TranslatedRequest
from triolet.http._dialects.fields import Body, FieldTable, Unsupported
from triolet.http._dialects.history import Content, History, tool_notice
from triolet.http._dialects.responses.tools import Toolbox, read_call

Item: TypeAlias = tuple[str, Body]
"""An item of the conversation, after the field that errors in it are blamed on."""

_NO_LOGPROBS = Unsupported("log-probabilities need /v1/chat/completions", (0,))
FIELDS = fields.COMMON | FieldTable(
    options={"max_output_tokens": "max_tokens", "parallel_tool_calls": "parallel_tool_calls"},
    translated={
        "input": (str, list),
        "instructions": (str, list),
        "previous_response_id": (str,),
        "store": (bool,),
        "metadata": (dict,),
        "include": (list,),
        "tools": (list,),
        "tool_choice": (str, dict),
        "text": (dict,),
        "reasoning": (dict,),
    },
    refused={
        "conversation": Unsupported("use previous_response_id, or send the history in input"),
        "prompt": Unsupported("it keeps no prompts, so send instructions and input"),
        "background": Unsupported("a reply ends when its client leaves, so use stream", (False,)),
        "top_logprobs": _NO_LOGPROBS,
    },
)


def list_items(body: Body) -> list[Item]:
    """Check the body, and return the items of its input. Some may refer to stored ones."""
    FIELDS.check(body)
    if isinstance(given := body.get("input", []), str):
        return [("input", {"role": "user", "content": given})]
    return list(fields.objects(given, "input"))


def is_reference(item: Body) -> bool:
    if item.get("type") is None:
        return "id" in item and "role" not in item
    return bool(item["type"] == "item_reference")


def read(
    body: Body, items: Sequence[Item], *, sees: bool = False
) -> tuple[TranslatedRequest, Toolbox]:
    """*items* is the whole conversation, with what was stored in place of references to it."""
    if (logprobs := "message.output_text.logprobs") in body.get("include", ()):
        raise _NO_LOGPROBS.error("include", logprobs)
    history, toolbox = History(sees), Toolbox()
    toolbox.add(body.get("tools", []), "tools")
    history.add_system("instructions", body.get("instructions", ""))
    num_instructions = len(history.messages)
    left_out = [item["type"] for name, item in items if not _add(history, toolbox, name, item)]
    if len(history.messages) == num_instructions:
        raise InvalidRequestError("input must have at least one message", "input")
    request = FIELDS.translate(history.finish(), body)
    request.aliases["messages"] = "input"
    request.left_out.extend(left_out)
    toolbox.offer(request, body.get("tool_choice"))
    if wanted := fields.an_object(fields.an_object(body, "text"), "format"):
        fields.set_format(request, wanted, "text.format")
    effort = fields.an_object(body, "reasoning").get("effort")
    fields.set_thinking(request, effort, "reasoning.effort")
    history.name_sources(request)
    history.settle_attachments(request)
    return request, toolbox


def _add(history: History, toolbox: Toolbox, name: str, item: Body) -> bool:
    """Add an item to the history. Return False for the record of a hosted tool's work."""
    match check_text(f"{name}.type", item.get("type") or "message"):
        case "message":
            role = item.get("role")
            texts = history.read(item.get("content"), f"{name}.content", role)
            if role == "assistant":
                _assistant(history, name)["content"] += texts
            else:
                history.add(name, {"role": role, "content": texts})
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            if thoughts := history.read(item.get(key) or [], f"{name}.{key}"):
                _assistant(history, name)
                history.add_thoughts(thoughts)
        case "function_call" | "custom_tool_call" | "tool_search_call":
            message = _assistant(history, name, is_call=True)
            message.setdefault("tool_calls", []).append(read_call(name, item))
        case "function_call_output" | "custom_tool_call_output":
            _add_result(history, name, item, history.read(item.get("output"), f"{name}.output"))
        case "tool_search_output":
            found = toolbox.add(item.get("tools"), f"{name}.tools", skips_known=True)
            notices: Content = [tool_notice(each, name) for each in found]
            _add_result(history, name, item, notices or ["No tools were found."])
        case "additional_tools":
            toolbox.add(item.get("tools"), f"{name}.tools", skips_known=True)
        case kind if kind.endswith("_call") or kind == "mcp_list_tools":
            return False
        case kind:
            remedy = "send messages, reasoning, calls of your own tools, and their outputs"
            raise Unsupported(remedy).error(f"{name}.type", kind)
    return True


def _assistant(history: History, name: str, *, is_call: bool = False) -> Body:
    """Return the message that an assistant's item belongs to, adding one if need be.

    Its reasoning, text and calls are separate items here, and one message in templates. Nothing
    may come between calls and their results, so all that follows a call joins its message.
    """
    last = history.messages[-1] if history.messages else {}
    is_open = is_call or "tool_calls" in last or not last.get("content")
    if not (last.get("role") == "assistant" and is_open):
        history.add(name, {"role": "assistant", "content": []})
    return history.messages[-1]


def _add_result(history: History, name: str, item: Body, texts: Content) -> None:
    history.add(name, {"role": "tool", "tool_call_id": item.get("call_id"), "content": texts})
