"""The tools of a Responses request, as the plain functions that models know.

=============== ================================================================================
``function``    Stays as it is.
``namespace``   Each of its tools becomes a function named ``namespace__tool``.
``custom``      Takes free text. It becomes a function with one string parameter, ``input``.
``tool_search`` If the client runs it, it becomes a function of that name.
Any other       Is left out, since only OpenAI can run it or knows its schema.
=============== ================================================================================
"""

from __future__ import annotations

from typing import Literal

import attrs

from triolet import InvalidRequestError
from triolet._checks import check_text, describe
from triolet.http._dialects import fields
from triolet.http._dialects.dialect import TranslatedRequest
from triolet.http._dialects.fields import Body, Unsupported
from triolet.http._dialects.parts import Part

_MAX_NAME_LENGTH = 128
_SEARCH = "tool_search"


@attrs.frozen
class ClientTool:
    """A tool as the client knows it."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None

    @property
    def function_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name

    def call_json(self, part: Part) -> Body:
        """The fields of an output item that depend on the kind of tool that it calls."""
        if self.kind == "tool_search":
            return {"type": "tool_search_call", "execution": "client", "arguments": part.arguments}
        named = {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        if self.kind == "custom":
            return {"type": "custom_tool_call", **named, "input": _free_text(part)}
        return {"type": "function_call", **named, "arguments": part.text}


@attrs.define
class Toolbox:
    """Collects a request's tools, and remembers which of them each function stands for."""

    by_function: dict[str, ClientTool] = attrs.field(factory=dict)
    _functions: list[tuple[str, Body]] = attrs.field(factory=list)  # Each with its field.
    _left_out: list[str] = attrs.field(factory=list)

    def add(self, tools: object, name: str, *, skips_known: bool = False) -> list[str]:
        """Add a list of tools, and return the names of their functions."""
        names = []
        for field, tool in fields.objects(tools, name):
            for member, known, function in self._unpack(field, tool):
                names.append(known.function_name)
                if not (skips_known and known.function_name in self.by_function):
                    self.by_function[known.function_name] = known
                    self._functions.append((member, function | {"name": known.function_name}))
        return names

    def offer(self, request: TranslatedRequest, choice: str | Body | None) -> None:
        """Set the request's tools, and its choice among them."""
        request.options["tools"] = [{"function": function} for _, function in self._functions]
        for index, (field, _) in enumerate(self._functions):
            request.aliases[f"tools[{index}]"] = field
        request.left_out.extend(self._left_out)
        if not isinstance(choice, dict):
            request.options["tool_choice"] = choice
        elif choice.get("type") == "allowed_tools":
            listed = fields.objects(choice.get("tools"), "tool_choice.tools")
            names = self._find([each for _, each in listed])
            allowed = {"mode": choice.get("mode"), "tools": [{"name": each} for each in names]}
            request.options["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
        elif names := self._find([choice]):
            request.options["tool_choice"] = {"function": {"name": names[0]}}
        else:
            message = f"tool_choice is {describe(choice)}; name a function or custom tool in tools"
            raise InvalidRequestError(message, "tool_choice")

    def _unpack(self, field: str, tool: Body) -> list[tuple[str, ClientTool, Body]]:
        """Return each function that a tool becomes, after its field and what it stands for."""
        if is_left_out(field, tool):
            self._left_out.append(tool["type"])
            return []
        if tool["type"] != "namespace":
            return [(field, *_read_tool(field, tool, None))]
        namespace = _read_name(f"{field}.name", tool.get("name"))
        members = [
            (member, *_read_tool(member, each, namespace))
            for member, each in fields.objects(tool.get("tools"), f"{field}.tools")
        ]
        if members and tool.get("description"):  # It may be long, so it is only said once.
            about = check_text(f"{field}.description", tool["description"])
            first = members[0][2]
            first["description"] += f"\n\nAbout all of the {namespace} tools: {about}"
        return members

    def _find(self, mentions: list[Body]) -> list[str]:
        """Return the functions that a tool choice names. It may leave out their namespace."""
        wanted = set()
        for each in mentions:
            name, namespace = str(each.get("name", each.get("type"))), each.get("namespace")
            if each.get("type") == "namespace":
                wanted.add((name, "*"))
            else:
                is_anywhere = namespace is None and name not in self.by_function
                wanted.add(("*" if is_anywhere else str(namespace or ""), name))
        return [
            function
            for function, tool in self.by_function.items()
            if wanted & {(tool.namespace or "", tool.name), ("*", tool.name), (tool.namespace, "*")}
        ]


def is_left_out(field: str, tool: Body) -> bool:
    kind = check_text(f"{field}.type", tool.get("type"))
    if kind == _SEARCH:
        return tool.get("execution") != "client"
    return kind not in ("function", "custom", "namespace")


def read_call(name: str, item: Body) -> Body:
    """Translate a call in the history. It reads as the model would have written it."""
    if item["type"] == "tool_search_call":
        tool = ClientTool("tool_search", _SEARCH)
    else:
        namespace = _read_name(f"{name}.namespace", item.get("namespace") or "")
        tool = ClientTool("function", check_text(f"{name}.name", item.get("name")), namespace)
    is_custom = item["type"] == "custom_tool_call"
    arguments = {"input": item.get("input") or ""} if is_custom else item.get("arguments")
    function = {"name": tool.function_name, "arguments": arguments}
    return {"id": item.get("call_id"), "function": function}


def _read_tool(field: str, tool: Body, namespace: str | None) -> tuple[ClientTool, Body]:
    kind = tool.get("type")
    if kind not in ("function", "custom", "tool_search"):
        raise Unsupported("a namespace holds functions and custom tools").error(
            f"{field}.type", kind
        )
    name = _SEARCH if kind == _SEARCH else _read_name(f"{field}.name", tool.get("name"))
    function = {
        "description": check_text(f"{field}.description", tool.get("description") or ""),
        "parameters": _text_parameter(field, tool) if kind == "custom" else tool.get("parameters"),
        "strict": tool.get("strict"),
    }
    return ClientTool(kind, name, namespace), function


def _read_name(field: str, value: object) -> str:
    return check_text(field, value, _MAX_NAME_LENGTH)


def _text_parameter(field: str, tool: Body) -> Body:
    """The model is shown a custom tool's grammar, but is not held to it."""
    description, form = (
        "The whole input of the tool, as plain text.",
        fields.an_object(tool, "format"),
    )
    if form.get("type") == "grammar":
        definition = check_text(f"{field}.format.definition", form.get("definition"))
        notation = "regular expression" if form.get("syntax") == "regex" else "Lark grammar"
        description += f" It must match this {notation}:\n{definition}"
    properties = {"input": {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": ["input"]}


def _free_text(part: Part) -> str:
    """A model may give the one parameter another name. Failing that, the tool gets all it wrote."""
    arguments = part.arguments
    text = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get("input")
    return text if isinstance(text, str) else part.text
