"""A client's messages, on their way to the plain ones that the runtime takes.

The dialects' kinds of content have different names, so one reader serves them all. An *attachment*
is content that the model can't be shown, such as audio, or an image if the model can't see.
"""

from __future__ import annotations

import base64
import re
from contextlib import suppress
from typing import TypeAlias

import attrs

from triolet import InvalidRequestError
from triolet._checks import check_list, check_object, check_text, describe
from triolet.http._dialects.dialect import TranslatedRequest
from triolet.http._dialects.fields import Body, an_object
from triolet.http._dialects.images import Image, find_image

Content: TypeAlias = list[str | Image]

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_TEXT_FILE = re.compile(r"data:(?:text/|application/json)[^,]{0,100};base64,")
# Claude Code opens its system prompt with this line, which changes from request to request. It
# says nothing to the model, and would keep all that follows it from being found in the cache.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;){0,32}\s*")


@attrs.define
class History:
    """Collects messages, and notes the attachments that it has replaced with placeholders."""

    _sees: bool = False  # Whether the model can.
    messages: list[Body] = attrs.field(factory=list)
    _sources: list[str] = attrs.field(factory=list)  # The client's field for each message.
    _thoughts: dict[int, list[str]] = attrs.field(factory=dict)  # By the index of their message.
    _attachments: list[tuple[str, str]] = attrs.field(factory=list)  # Each one's field and type.

    def add(self, source: str, message: Body) -> None:
        self.messages.append(message)
        self._sources.append(source)

    def add_system(self, source: str, content: object) -> None:
        """Add a system prompt that the dialect keeps apart from the messages, if there is one."""
        if any(texts := _only_text(self.read(content, source, "system"))):
            self.add(source, {"role": "system", "content": texts})

    def add_thoughts(self, thoughts: Content) -> None:
        """Add to the reasoning of the last message."""
        self._thoughts.setdefault(len(self.messages) - 1, []).extend(_only_text(thoughts))

    def read(self, content: object, name: str, role: object = None) -> Content:
        """Return the texts and images of a string or a list of parts. The runtime joins them."""
        if isinstance(content, str):
            texts: Content = [content]
        else:
            parts = enumerate(check_list(name, content))
            texts = [text for i, part in parts for text in self.read_part(part, f"{name}[{i}]")]
        first = texts[0] if texts and isinstance(texts[0], str) else ""
        if role in ("system", "developer") and (found := _BILLING_HEADER.match(first)):
            rest = first[found.end() :]
            texts[:1] = [rest] if rest else []
        return texts

    def read_part(self, given: object, name: str) -> Content:
        if isinstance(given, str):
            return [given]
        part = dict(check_object(name, given))
        kind = check_text(f"{name}.type", part.get("type", "text"), 64)
        if kind in _TEXT_TYPES:
            return [check_text(f"{name}.text", part.get("text"))]
        match kind:
            case "refusal":
                return [check_text(f"{name}.refusal", part.get("refusal"))]
            case "tool_reference":
                return [tool_notice(part.get("tool_name"), f"{name}.tool_name")]
            case "search_result":
                content = self.read(part.get("content"), f"{name}.content")
                return [*_labels(part, name, "title", "source"), *content]
            case "document":
                return [*_labels(part, name, "title", "context"), *self._read_source(part, name)]
            case "file" | "input_file":
                file = an_object(part, "file") or part
                text = _decode_text_file(file.get("file_data"))
                content = [self._read_other(file, name, kind) if text is None else text]
                return [*_labels(file, name, "filename"), *content]
        return [self._read_other(part, name, kind)]

    def finish(self) -> list[Body]:
        """Return the messages, each with its thoughts joined."""
        for index, thoughts in self._thoughts.items():
            self.messages[index]["reasoning_content"] = "\n".join(thoughts)
        return self.messages

    def name_sources(self, request: TranslatedRequest) -> None:
        """Have errors name the client's field that each message came from."""
        for index, source in enumerate(self._sources):
            request.aliases[f"messages[{index}]"] = source

    def settle_attachments(self, request: TranslatedRequest) -> None:
        """Put the images in the runtime's form, and refuse attachments unless tools are in use.

        A person who asks about a picture should hear that the model can't see it. An agent must
        not be refused, since it would send the same history again for the rest of its run.
        """
        if self._sees:
            self._settle_images(request)
        has_results = any(each.get("role") == "tool" for each in self.messages)
        if self._attachments and not (request.options.get("tools") or has_results):
            field, kind = self._attachments[0]
            remedy = "send the data of a text or an image" if self._sees else "send text"
            message = f"{field} has type {describe(kind)}, which the model can't read; {remedy}"
            raise InvalidRequestError(message, field)
        request.left_out.extend(kind for _, kind in self._attachments)

    def _settle_images(self, request: TranslatedRequest) -> None:
        for index, message in enumerate(self.messages):
            if not isinstance(content := message.get("content"), list):
                continue
            for place, part in enumerate(content):
                if isinstance(part, Image):
                    content[place] = part.for_runtime()
                    request.aliases[f"messages[{index}].content[{place}]"] = part.field
                    request.images.append(part.data)

    def _read_source(self, document: Body, name: str) -> Content:
        source = an_object(document, "source")
        if source.get("type") == "text":
            return [check_text(f"{name}.source.data", source.get("data"))]
        if source.get("type") == "content":
            return self.read(source.get("content"), f"{name}.source.content")
        return [self._read_other(document, name, "document")]

    def _read_other(self, part: Body, name: str, kind: str) -> str | Image:
        if self._sees and (image := find_image(part, name, kind)):
            return image
        self._attachments.append((name, kind))
        readable = "text and images" if self._sees else "text"
        return f"[An attachment of type {kind} was here, but you can only read {readable}.]"


def tool_notice(tool: object, name: str, *, is_available: bool = True) -> str:
    """Tell the model of a tool that the client has just loaded or taken away."""
    state = "now" if is_available else "no longer"
    return f"[The tool {check_text(name, tool, 300)} is {state} available.]"


def _only_text(content: Content) -> list[str]:
    for part in content:
        if isinstance(part, Image):
            complaint = f"{part.field} is an image; send it in a message or a tool's result"
            raise InvalidRequestError(complaint, part.field)
    return [part for part in content if isinstance(part, str)]


def _labels(part: Body, name: str, *keys: str) -> list[str]:
    return [check_text(f"{name}.{key}", part[key]) for key in keys if part.get(key)]


def _decode_text_file(data: object) -> str | None:
    if isinstance(data, str) and (found := _TEXT_FILE.match(data)):
        with suppress(ValueError):
            return base64.b64decode(data[found.end() :]).decode()
    return None
