"""Reads the body of ``/v1/messages``."""

from __future__ import annotations

from triolet import InvalidRequestError
from triolet._checks import check_text, describe
from triolet.http._dialects import fields
from triolet.http._dialects.dialect import TranslatedRequest
from triolet.http._dialects.fields import Body, FieldTable, Unsupported
from triolet.http._dialects.history import History, tool_notice

FIELDS = fields.COMMON | FieldTable(
    options={"max_tokens": "max_tokens", "stop_sequences": "stop"},
    translated={
        "messages": (list,),
        "system": (str, list),
        "tools": (list,),
        "tool_choice": (dict,),
        "thinking": (dict,),
        "output_config": (dict,),
        "output_format": (dict,),
    },
    refused={
        "mcp_servers": Unsupported("connect to them in the client, and send their tools", ([],)),
        "container": Unsupported("it runs no code, so leave it out"),
    },
    required=("messages",),
)
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def read(body: Body, *, sees: bool = False) -> TranslatedRequest:
    FIELDS.check(body)
    if not body["messages"]:
        raise InvalidRequestError("messages must have at least one message", "messages")
    history, tools = History(sees), list(fields.objects(body.get("tools", []), "tools"))
    history.add_system("system", body.get("system", ""))
    for name, message in fields.objects(body["messages"], "messages"):
        tools += _read_message(history, name, message)
    request, last = FIELDS.translate(history.finish(), body), history.messages[-1]
    request.options["continue_final_message"] = (
        last["role"] == "assistant" and "tool_calls" not in last
    )
    _read_tools(request, tools)
    if choice := fields.an_object(body, "tool_choice"):
        _read_tool_choice(request, choice)
    output = fields.an_object(body, "output_config")
    thinks = fields.an_object(body, "thinking").get("type", "disabled") != "disabled"
    fields.set_thinking(request, thinks and output.get("effort", True), "output_config.effort")
    if wanted := fields.an_object(output, "format") or fields.an_object(body, "output_format"):
        fields.set_format(request, wanted, "output_config.format")
    history.name_sources(request)
    history.settle_attachments(request)
    return request


def _read_tools(request: TranslatedRequest, tools: list[tuple[str, Body]]) -> None:
    """A built-in tool is left out, since only Anthropic can run it or knows its schema."""
    functions = request.options["tools"] = list[Body]()
    places: dict[str, int] = {}
    for field, tool in tools:
        if (kind := tool.get("type")) not in (None, "custom"):
            request.left_out.append(check_text(f"{field}.type", kind))
            continue
        function = {"function": tool | {"parameters": tool.get("input_schema")}}
        name = check_text(f"{field}.name", tool.get("name"))
        if name in places and field.startswith("messages"):  # It is being defined anew.
            functions[places[name]] = function
        else:
            places[name] = len(functions)
            functions.append(function)
        request.aliases[f"tools[{places[name]}]"] = field


def _read_tool_choice(request: TranslatedRequest, choice: Body) -> None:
    kind = choice.get("type")
    if kind not in ("tool", *_TOOL_CHOICES):
        message = f"tool_choice.type must be auto, any, tool or none, not {describe(kind)}"
        raise InvalidRequestError(message, "tool_choice")
    request.options["tool_choice"] = _TOOL_CHOICES.get(kind, {"function": choice})
    request.options["parallel_tool_calls"] = not fields.switch(choice, "disable_parallel_tool_use")


def _read_message(history: History, name: str, given: Body) -> list[tuple[str, Body]]:
    """Add a message to the history, and return the tools that it defines, each with its field.

    A tool's result is a part of a user's message here, and a message of its own in templates.
    """
    role, content, tools = given.get("role"), given.get("content"), []
    if not (isinstance(content, list) and content):
        history.add(name, {"role": role, "content": content})
        return []
    message: Body | None = None
    for field, part in fields.objects(content, f"{name}.content"):
        if part.get("type") == "tool_result":
            history.add(field, _read_result(history, field, part))
            message = None
            continue
        if message is None:
            history.add(name, message := {"role": role, "content": []})
        match part.get("type"):
            case "thinking":
                history.add_thoughts([check_text(f"{field}.thinking", part.get("thinking") or "")])
            case "redacted_thinking":
                pass  # Only Anthropic can decrypt it.
            case "tool_use":
                function = {"name": part.get("name"), "arguments": part.get("input")}
                call = {"id": part.get("id"), "function": function}
                message.setdefault("tool_calls", []).append(call)
            case "tool_addition" | "tool_removal" as kind:
                tool, is_added = fields.an_object(part, "tool"), kind == "tool_addition"
                if definition := fields.an_object(tool, "definition"):
                    tools.append((field, definition))
                tool_name = (definition or tool).get("name")
                message["content"].append(tool_notice(tool_name, field, is_available=is_added))
            case _:
                message["content"] += history.read_part(part, field)
    return tools


def _read_result(history: History, name: str, part: Body) -> Body:
    texts = history.read(part.get("content") or "", f"{name}.content")
    if part.get("is_error"):
        first = texts.pop(0) if texts and isinstance(texts[0], str) else ""
        texts.insert(0, f"Error: {first}")
    return {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": texts}
