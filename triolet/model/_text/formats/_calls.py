"""Learns how a template writes calls, by having it write some whose every word is known.

All that it puts between those words is markup. Two calls with two arguments each show which of it
belongs to an argument, which to a call, and which to the whole row of calls.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

from triolet._protocol import (
    CALL_ID,
    COUNTER,
    KEY,
    NAME,
    CallFormat,
    ParameterFormat,
    Pattern,
    ThoughtFormat,
)
from triolet.model._text.formats._atoms import atoms, common_end, common_start, split_at
from triolet.model._text.formats._known import LLAMA_OPENER
from triolet.model._text.formats._probes import ANSWER, IDS, KEYS, NAMES, ReplyProber, calling
from triolet.model._text.formats._thoughts import without_thought

_VALUES = ("zvaluea", "zvalueb")
_ARGUMENTS = dict(zip(KEYS, _VALUES, strict=True))
# While the markup is worked out, each slot is a character for private use.
_NAME, _KEY, _ID, _COUNTER = "\ue000", "\ue001", "\ue002", "\ue003"
_SLOTS = {_NAME: NAME, _KEY: KEY, _ID: CALL_ID, _COUNTER: COUNTER}
_ANY_SLOT = re.compile(f"([{''.join(_SLOTS)}])")
# A value of each type, and how it may begin.
_SAMPLES: dict[str, tuple[object, str]] = {
    "number": (4217, "4217"),
    "boolean": (True, "[Tt]rue"),
    "null": (None, '(?<!")null|None'),
    "array": ([4217], r"\[\s*4217"),
    "object": ({"zinner": 4217}, r"\{\W*zinner"),
}


@attrs.frozen
class _Markup:
    """What a template writes around the arguments of two calls, or of one if it takes no more."""

    lead: str
    middle: str | None
    trail: str
    parameters: ParameterFormat | None


def learn_calls(prober: ReplyProber, thought: ThoughtFormat | None) -> CallFormat | None:
    """Return None if the template writes no calls, or writes them in a way that is not known."""
    try:
        markup = _find_markup(prober)
        lead = re.sub(r"^\s+(?=<)|^\n+", "", without_thought(markup.lead, thought))
        form = _divide(attrs.evolve(markup, lead=lead))
    except ValueError:
        return None
    if NAME not in form.head:
        return None
    if form.object_keys and not form.before.strip():
        return attrs.evolve(form, other_befores=(LLAMA_OPENER,), between=form.between or "; ")
    return _after_text(prober, form)


def _write(prober: ReplyProber, *arguments: Mapping[str, Any], **fields: Any) -> str:
    """Return the text of some calls, with a slot for each name, id and counter."""
    text = prober.reply(calling(*arguments, **fields))
    text = re.sub("|".join(IDS), _ID, re.sub("|".join(NAMES), _NAME, text))
    return re.sub(r'(?<=[":=])[0-9](?![\w.])', _COUNTER, text)


def _find_markup(prober: ReplyProber) -> _Markup:
    text = _write(prober, _ARGUMENTS, _ARGUMENTS)
    if (num_calls := text.count(_VALUES[0])) != 2:
        text, num_calls = _write(prober, _ARGUMENTS), 1
    as_json = r"\s*".join(map(re.escape, re.findall(r'"\w+"|\S', json.dumps(_ARGUMENTS))))
    pieces, parameters = re.split(as_json, text), None
    if len(pieces) != 1 + num_calls:
        words = [KEYS[0], _VALUES[0], KEYS[1], _VALUES[1]] * num_calls
        parameters, pieces = _find_parameters(prober, split_at(text, *words))
    middle = pieces[1] if num_calls == 2 else None
    return _Markup(pieces[0], middle, prober.without_ending(pieces[-1]), parameters)


def _find_parameters(prober: ReplyProber, pieces: list[str]) -> tuple[ParameterFormat, list[str]]:
    """Take the arguments' markup out of the pieces around keys and values. Return the rest too."""
    pieces = [re.sub("|".join(KEYS), _KEY, piece) for piece in pieces]
    key_closers = {"string": pieces[1]}
    for kind, (value, start) in _SAMPLES.items():
        rest = _write(prober, {KEYS[0]: value}).partition(KEYS[0])[2]
        found = re.search(start, rest)
        key_closers[kind] = rest[: found.start()] if found else key_closers["number"]
    # If a string has all that a number has and more, on both sides, then that is its quote.
    quote = pieces[1].removeprefix(key_closers["number"])
    if quote == pieces[1] or not pieces[2].startswith(quote):
        quote = ""
    key_closers["string"] = pieces[1].removesuffix(quote)

    inner, last = pieces[2].removeprefix(quote), pieces[4].removeprefix(quote)
    key_opener = common_end(pieces[0], inner)
    inner = inner.removesuffix(key_opener)
    value_closer = common_start(inner, last)
    if not (key_closers["string"].strip() and (quote or value_closer.strip())):
        raise ValueError("nothing shows where a key or a value ends")

    backwards = _write(prober, dict(reversed(_ARGUMENTS.items())))
    in_list = _write(prober, {KEYS[0]: [4217]}).partition(KEYS[0] + pieces[1])[2]
    item = re.match(rf"{re.escape(key_opener)}(\w+)", in_list) if key_opener else None
    parameters = ParameterFormat(
        key_opener=key_opener,
        key_closers=key_closers,
        value_closer=_pattern(value_closer),
        separator=inner.removeprefix(value_closer),
        quote=quote,
        sorts_keys=backwards.find(KEYS[0]) < backwards.find(KEYS[1]),
        item_key=item[1] if item else "",
        has_cdata="<![CDATA[" in _write(prober, {KEYS[0]: "<\n&"}),
    )
    outside = pieces[::4]
    outside[:-1] = (each.removesuffix(key_opener) for each in outside[:-1])
    outside[1:] = (each.removeprefix(quote + value_closer) for each in outside[1:])
    return parameters, outside


def _divide(markup: _Markup) -> CallFormat:
    """Divide the markup around the arguments into that of one call and that of the row."""
    lead, middle, trail = markup.lead, markup.middle, markup.trail
    start = _ANY_SLOT.split(lead)[0]
    head = lead.removeprefix(start)
    tail, object_keys = "", None
    if markup.parameters is None and (found := _find_object(lead, trail)):
        head, tail, object_keys = found
    elif parameters := markup.parameters:
        # The tail is as much of the markup as it takes to tell that no more arguments follow.
        tail = common_start(trail, parameters.separator + parameters.key_opener)
        rest = trail.removeprefix(tail)
        tail += rest.removesuffix(rest.lstrip()) + "".join(atoms(rest.lstrip())[:1])
        if not tail.strip():
            raise ValueError("nothing shows where the arguments end")
    closer, between, after = trail.removeprefix(tail), None, ""
    if middle is not None and middle.startswith(tail) and middle.endswith(head):
        between = middle.removeprefix(tail).removesuffix(head)
        shared = common_start(between, closer).rstrip()
        closer, between, after = shared, between.removeprefix(shared), closer.removeprefix(shared)
    if _ANY_SLOT.search(closer + (between or "") + after):
        raise ValueError("a name or an id comes after the arguments")
    return CallFormat(
        before=lead.removesuffix(head),
        head=_pattern(head),
        tail=_pattern(tail),
        closer=closer,
        between=between,
        after=after,
        parameters=markup.parameters,
        object_keys=object_keys,
    )


def _find_object(lead: str, trail: str) -> tuple[str, str, tuple[str, str]] | None:
    """If a call is one JSON object, return its head, its tail and its two keys."""
    start, end = lead.rfind("{"), trail.find("}") + 1
    head, tail = lead[start:], trail[:end]
    if start < 0 or _ANY_SLOT.search(lead[:start]):
        return None
    try:
        members = json.loads(f'{head}"{_KEY}"{tail}')
        keys = {value: key for key, value in members.items() if isinstance(value, str)}
        return head, tail, (keys[_NAME], keys[_KEY])
    except (ValueError, KeyError):
        return None


def _after_text(prober: ReplyProber, form: CallFormat) -> CallFormat:
    """Add what differs when calls follow an answer's text."""
    _, found, rest = _write(prober, _ARGUMENTS, content=ANSWER).partition(ANSWER)
    if not (found and _NAME in rest):
        return form
    lead = _ANY_SLOT.split(rest)[0]
    if form.object_keys:
        lead = lead.rpartition("{")[0]
    if lead.rstrip().endswith(form.before.strip()):
        joiner = lead.rstrip().removesuffix(form.before.strip()).strip()
        is_in_one_turn = prober.before_end_marker(joiner) == joiner
        return attrs.evolve(form, joiner=joiner if is_in_one_turn else "")
    # Then the opener that was learnt has more in front of it, such as an empty answer.
    shared = common_end(lead, form.before).lstrip()
    return attrs.evolve(form, other_befores=(shared,)) if re.search(r"\w", shared) else form


def _pattern(text: str) -> Pattern:
    return tuple(_SLOTS.get(piece, piece) for piece in _ANY_SLOT.split(text) if piece)
