"""Fits a chat to what a template accepts, without losing any of its text.

What is done depends only on the template's `Needs`, and what becomes of a message depends only on
those before it and on the rest of its own turn. So a chat that grows keeps its earlier prompt, and
the prefix cache still hits.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

import attrs

from triolet._protocol import Allowance, CallFormat, Chat
from triolet.model._text.formats._writing import dump, write_calls, write_outline
from triolet.model._text.templates._images import as_parts, with_placeholders

Messages: TypeAlias = Iterable[dict[str, Any]]

THOUGHT_PARTS = "content"  # As a `Needs.thought_field`, the thought is a part of the content.
FILLER = "OK."  # The assistant's turn, where a template wants one and the chat has none.

_TOOLS = """\
You have these tools, each with a JSON schema for its arguments:
<tools>
{tools}
</tools>
"""
_HOW_TO_CALL = """\
To use a tool, write a call in this form, and you will be given its result:
{outline}"""


@attrs.frozen(kw_only=True)
class Needs:
    """Lists what must be done to a chat for one template. By default, nothing is."""

    # The variables.
    functions_variable: bool = False  # It takes the tools as JSON text, in `functions`.
    empty_tools: bool = False  # With no tools it wants an empty list, and not None.
    # The fields of a message.
    content_as_parts: bool = False  # It takes only a list, even for plain text.
    images_as_parts: bool = False  # It writes the placeholder for a part of a user's message.
    image_placeholder: str = ""  # What the model wants in the prompt for each image.
    thought_field: str = "reasoning_content"
    thought_always: bool = False
    arguments_as_text: bool = False
    null_content: bool = False  # In a message that only has calls.
    short_ids: bool = False
    named_results: bool = False
    # What it has no place for, which becomes the text of other messages.
    tools_as_text: bool = False
    explained_calls: bool = False
    calls_as_text: bool = False
    results_as_text: bool = False
    stray_results_as_text: bool = False  # Those that follow no call.
    # The order of the messages.
    one_system: bool = False
    no_system: bool = False
    no_later_system: bool = False
    no_empty_answers: bool = False
    no_runs: bool = False  # Of messages that have the same role.
    one_call_a_turn: bool = False
    text_apart_from_calls: bool = False
    user_first: bool = False
    alternation: bool = False  # Of the user and the assistant, not counting calls and results.


def fit(chat: Chat, needs: Needs, form: CallFormat, allowance: Allowance) -> Chat:
    """Return the chat as the template needs it. Calls that become text are written in *form*."""
    steps: list[tuple[object, Callable[[Messages], Messages]]] = [
        (True, _complete_calls),
        (True, _order_results),
        (needs.one_system or needs.no_system, _join_opening_system),
        (chat.tools and needs.explained_calls, partial(_explain_tools, chat, needs, form)),
        (needs.no_later_system or needs.no_system, _move_later_system),
        (needs.no_system, _move_opening_system),
        (needs.no_empty_answers, _drop_empty_answers),
        (needs.results_as_text, partial(_spell_results, only_stray=False)),
        (needs.stray_results_as_text, partial(_spell_results, only_stray=True)),
        (needs.calls_as_text, partial(_spell_calls, form)),
        (needs.no_runs, _join_runs),
        (needs.one_call_a_turn, _one_call_a_turn),
        (needs.text_apart_from_calls, _part_text_from_calls),
        (needs.user_first, _put_user_first),
        (needs.alternation, _alternate),
        (needs.named_results, _name_results),
        (chat.num_images, lambda messages: (_show_images(each, needs) for each in messages)),
        (True, lambda messages: (_reshape(each, needs) for each in messages)),
    ]
    messages: Messages = (dict(message) for message in chat.messages)
    for is_needed, step in steps:
        if is_needed:
            messages = step(_pausing(messages, allowance))
    tools = () if needs.tools_as_text else list(chat.tools)
    return attrs.evolve(chat, messages=list(messages), tools=tools)


def _pausing(messages: Messages, allowance: Allowance) -> Messages:
    for message in messages:
        allowance.pause()
        yield message


def _joined(messages: Messages) -> dict[str, Any]:
    """Make one message of several. It has the role of the first."""
    first, *rest = run = list(messages)
    if not rest:
        return first
    joined = dict(first)
    for field in ("content", "reasoning_content"):
        if texts := [each[field] for each in run if each.get(field)]:
            joined[field] = "\n\n".join(texts)
    if calls := [call for each in run for call in each.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined


def _split_opening_system(messages: Messages) -> tuple[list[dict[str, Any]], Messages]:
    opening: list[dict[str, Any]] = []
    rest = iter(messages)
    for message in rest:
        if message["role"] != "system":
            return opening, itertools.chain([message], rest)
        opening.append(message)
    return opening, ()


def _complete_calls(messages: Messages) -> Messages:
    """Give every call an id and an object of arguments, and every result the id of a call."""
    numbers = itertools.count()
    unanswered: dict[str, None] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = calls = [_complete(call, next(numbers)) for call in calls]
            unanswered = dict.fromkeys(call["id"] for call in calls)
        elif message["role"] == "tool":
            message["tool_call_id"] = message.get("tool_call_id") or next(iter(unanswered), "")
            unanswered.pop(message["tool_call_id"], None)
        yield message


def _complete(call: dict[str, Any], number: int) -> dict[str, Any]:
    function = call["function"]
    if not isinstance(arguments := function["arguments"], dict):  # It may not even be JSON.
        function = {**function, "arguments": {} if arguments is None else {"arguments": arguments}}
    return {**call, "id": call["id"] or f"call{number:05}", "function": function}


def _order_results(messages: Messages) -> Messages:
    """Clients send results as they finish, but most templates pair them with calls by position."""
    places: dict[str, int] = {}
    for is_result, group in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        run = list(group)
        if is_result:
            run.sort(key=lambda each: places.get(each["tool_call_id"], len(places)))
        else:
            places = {call["id"]: i for i, call in enumerate(run[-1].get("tool_calls", ()))}
        yield from run


def _join_opening_system(messages: Messages) -> Messages:
    opening, rest = _split_opening_system(messages)
    return itertools.chain([_joined(opening)] if opening else [], rest)


def _explain_tools(chat: Chat, needs: Needs, form: CallFormat, messages: Messages) -> Messages:
    text = _HOW_TO_CALL.format(outline=write_outline(form))
    if needs.tools_as_text:
        text = _TOOLS.format(tools="\n".join(dump(each["function"]) for each in chat.tools)) + text
    opening, rest = _split_opening_system(messages)
    return itertools.chain([_joined([*opening, {"role": "system", "content": text}])], rest)


def _move_later_system(messages: Messages) -> Messages:
    """A system message in mid-chat joins the user's message or the result that it follows."""
    opening, rest = _split_opening_system(messages)
    yield from opening
    held: list[dict[str, Any]] = []
    for message in rest:
        if message["role"] == "system" and held and held[0]["role"] != "assistant":
            held.append(message)
            continue
        if held:
            yield _joined(held)
        held = [{**message, "role": "user"} if message["role"] == "system" else message]
    if held:
        yield _joined(held)


def _move_opening_system(messages: Messages) -> Messages:
    """The system message opens the user's first message, or takes its place."""
    opening, rest = _split_opening_system(messages)
    rest = iter(rest)
    following = list(itertools.islice(rest, 1))
    if following and following[0]["role"] == "user":
        opening.append(following.pop())
    if opening:
        yield {**_joined(opening), "role": "user"}
    yield from itertools.chain(following, rest)


def _drop_empty_answers(messages: Messages) -> Messages:
    return (
        each
        for each in messages
        if each["role"] != "assistant" or each["content"] or each.get("tool_calls")
    )


def _spell_results(messages: Messages, *, only_stray: bool) -> Messages:
    follows_call = False
    for is_result, group in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        run = list(group)
        if is_result and not (only_stray and follows_call):
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            yield {"role": "user", "content": "\n".join(results)}
        else:
            follows_call = "tool_calls" in run[-1]
            yield from run


def _spell_calls(form: CallFormat, messages: Messages) -> Messages:
    for message in messages:
        if calls := message.pop("tool_calls", None):
            written = write_calls(form, (call["function"] for call in calls))
            message["content"] = f"{message['content']}\n{written}".lstrip()
        yield message


def _join_runs(messages: Messages) -> Messages:
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        listed = list(run)
        yield from listed if role == "tool" else [_joined(listed)]


def _one_call_a_turn(messages: Messages) -> Messages:
    """Each call goes right before its result. The first of them keeps the text and the thought."""
    waiting: list[dict[str, Any]] = []
    fields: dict[str, Any] = {}

    def turn(call: dict[str, Any]) -> dict[str, Any]:
        nonlocal fields
        message, fields = {**fields, "tool_calls": [call]}, {"role": "assistant", "content": ""}
        return message

    for message in messages:
        if message["role"] != "tool":
            yield from map(turn, waiting)
            waiting, fields = list(message.get("tool_calls", ())), message
            if waiting:
                continue
        elif waiting:
            ids, answered = [call["id"] for call in waiting], message["tool_call_id"]
            yield turn(waiting.pop(ids.index(answered) if answered in ids else 0))
        yield message
    yield from map(turn, waiting)


def _part_text_from_calls(messages: Messages) -> Messages:
    for message in messages:
        if message["content"] and "tool_calls" in message:
            yield {"role": "assistant", "content": message["content"]}
            message["content"] = ""
        yield message


def _put_user_first(messages: Messages) -> Messages:
    opening, rest = _split_opening_system(messages)
    rest = iter(rest)
    following = list(itertools.islice(rest, 1))
    if not following or following[0]["role"] != "user":
        opening.append({"role": "user", "content": ""})
    return itertools.chain(opening, following, rest)


def _alternate(messages: Messages) -> Messages:
    """Put in the turn that is missing between two of the user's, or two of the assistant's."""
    speaker = None  # Of the last message that counts.
    for message in messages:
        role = message["role"]
        if role == speaker == "user":
            yield {"role": "assistant", "content": FILLER}
        elif role == speaker == "assistant":
            yield {"role": "user", "content": ""}
            speaker = "user"
        if role == "user" or (role == "assistant" and "tool_calls" not in message):
            speaker = role
        yield message


def _name_results(messages: Messages) -> Messages:
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            message.setdefault("name", names.get(message["tool_call_id"], "tool"))
        yield message


def _show_images(message: dict[str, Any], needs: Needs) -> dict[str, Any]:
    """Templates drop or refuse the images of other roles, so those get their placeholders here."""
    if needs.images_as_parts and message["role"] == "user":
        message["content"] = as_parts(message["content"])
    else:
        message["content"] = with_placeholders(message["content"], needs.image_placeholder)
    return message


def _reshape(message: dict[str, Any], needs: Needs) -> dict[str, Any]:
    """Put a message's fields where the template looks for them, and in the form that it wants."""
    for call in message.get("tool_calls", ()):
        if needs.short_ids:
            call["id"] = _short_id(call["id"])
        if needs.arguments_as_text:
            function = call["function"]
            call["function"] = {**function, "arguments": dump(function["arguments"])}
    if needs.short_ids and message["role"] == "tool":
        message["tool_call_id"] = _short_id(message["tool_call_id"])
    if needs.thought_always and message["role"] == "assistant":
        message.setdefault("reasoning_content", "")
    if thought := message.get("reasoning_content"):
        text = {"type": "text", "text": message["content"]}
        parts = [{"type": "thinking", "thinking": thought}, text]
        message[needs.thought_field] = parts if needs.thought_field == THOUGHT_PARTS else thought
    if needs.null_content and "tool_calls" in message:
        message["content"] = message["content"] or None
    if needs.content_as_parts and isinstance(message["content"], str):
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def _short_id(call_id: str) -> str:
    """Mistral's templates insist on nine letters or digits."""
    if len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
