"""Learns what a template writes around a thought and around an answer."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from triolet._protocol import ReplyFormat, ThoughtFormat
from triolet.model._text.formats._atoms import MARKER, atoms, split_at
from triolet.model._text.formats._known import RESPONSE_CLOSER, RESPONSE_OPENER, THOUGHTS
from triolet.model._text.formats._probes import (
    ANSWER,
    NAMES,
    THOUGHT,
    ReplyProber,
    calling,
    says,
)


def learn_thought(prober: ReplyProber, has_marker: Callable[[str], bool]) -> ThoughtFormat | None:
    """*has_marker* says whether a marker is in the template's source or in the vocabulary."""
    # Some templates show a thought only before an answer, and some only before a call.
    for message, word in (says("assistant", ANSWER), ANSWER), (calling({}), NAMES[0]):
        try:
            text = prober.reply({**message, "reasoning_content": THOUGHT})
            lead, rest, _ = split_at(text, THOUGHT, word)
        except ValueError:
            continue
        if (closer := MARKER.search(rest)) and (opener := _opener(prober, lead, closer[0])):
            thought = ThoughtFormat(opener, closer[0])
            if word != ANSWER:
                return thought
            gap = rest[closer.end() :].removesuffix(_answer_opener(prober, thought))
            return attrs.evolve(thought, gap=gap if gap.strip() else "")
    return next((each for each in THOUGHTS if has_marker(each.closer)), None)


def learn_answer_markers(prober: ReplyProber, form: ReplyFormat, source: str) -> ReplyFormat:
    """Add what may open an answer's text, and what may close it."""
    openers: list[str] = []
    closers: list[str] = []
    if usual := _answer_opener(prober, form.thought):
        lead, found, _ = prober.reply(calling({}, content=ANSWER)).partition(ANSWER)
        before_call = without_thought(lead, form.thought) if found and NAMES[0] not in lead else ""
        openers += usual, before_call
        if marker := MARKER.search(ending := prober.before_end_marker(prober.ending)):
            closers += ending, marker[0]
    if RESPONSE_OPENER + RESPONSE_CLOSER in source:
        openers.append(RESPONSE_OPENER)
        closers.append(RESPONSE_CLOSER)
    return attrs.evolve(
        form,
        answer_openers=tuple(dict.fromkeys(filter(str.strip, openers))),
        needs_answer_opener=bool(usual),
        answer_closers=tuple(dict.fromkeys(closers)),
    )


def without_thought(lead: str, thought: ThoughtFormat | None) -> str:
    """Remove the empty thought, or the half of one, that many templates begin each message with."""
    if thought is None:
        return lead
    before, closer, after = lead.partition(thought.closer)
    if closer and before.strip() in ("", thought.opener.strip()):
        return after.removeprefix(thought.gap)
    return lead.lstrip("\n").removeprefix(thought.opener.strip())


def _opener(prober: ReplyProber, lead: str, closer: str) -> str:
    """Return the opener of a thought, which is before it, in the prompt, or even in the header."""
    in_header = "".join(atoms(prober.header.rstrip())[-1:])
    is_open = in_header == closer.replace("/", "") or prober.opening("none").strip() == closer
    candidates = lead, prober.opening("high"), in_header if is_open else ""
    return next((each.lstrip("\n") for each in candidates if each.strip()), "")


def _answer_opener(prober: ReplyProber, thought: ThoughtFormat | None) -> str:
    lead, found, _ = prober.reply(says("assistant", ANSWER)).partition(ANSWER)
    lead = without_thought(lead, thought).lstrip("\n")
    return lead if found and lead.strip() else ""
