"""Sorts a reply's text into thought, answer and tool calls, as it arrives.

A reply is a row of *sections*: a thought, some calls, or text that goes on up to the next markup.
What looks like a call, but is not one of a declared tool, stays text. White space beside markup is
dropped with it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from triolet._protocol import Opening, ReplyFormat, ThoughtFormat
from triolet.runtime._output._calls import CallableTools, CallLog, CallReader
from triolet.runtime._output._cursor import Cursor, Reading
from triolet.runtime._output._values import ToolCall


class Parsed(NamedTuple):
    """What some more of a reply has added to its answer, its thought and its calls."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class MarkupParser:
    """Parses one reply. The *seed* decides the ids of its calls."""

    def __init__(
        self, form: ReplyFormat, tools: CallableTools, opening: Opening, seed: int
    ) -> None:
        self._cursor = Cursor()
        self._log = CallLog(seed)
        self._max_calls = tools.max_calls
        # A generator that this object's own method made would be a reference cycle.
        self._sections = _SectionReader(self._cursor, form, tools, self._log)
        self._reading = self._sections.read(opening)

    @property
    def has_whole_calls(self) -> bool:
        return 0 < self._log.num_whole == self._log.num_announced

    @property
    def has_all_calls(self) -> bool:
        return self._log.num_whole == self._max_calls

    def feed(self, text: str, *, last: bool = False) -> Parsed:
        self._cursor.text += text
        self._cursor.is_complete = last
        next(self._reading, None)
        sections = self._sections
        parsed = Parsed("".join(sections.text), "".join(sections.reasoning), self._log.take())
        sections.text.clear()
        sections.reasoning.clear()
        return parsed


class _SectionReader:
    """Reads section after section, and adds what it finds to `text`, `reasoning` and the log."""

    def __init__(
        self, cursor: Cursor, form: ReplyFormat, tools: CallableTools, log: CallLog
    ) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self._cursor = cursor
        self._format = form
        self._log = log
        self._max_calls = tools.max_calls
        self._calls = CallReader(cursor, form.calls, tools, log)
        calls = form.calls
        befores = (calls.joiner + calls.before, calls.before, *calls.other_befores)
        # A list of calls may lack its bracket.
        openers = [each.rstrip("[ \n") if calls.object_keys else each for each in befores]
        self._has_bare_calls = bool(tools.names) and not calls.before.strip()
        self._call_openers = _longest_first(openers if tools.names else ())
        self._answer_closers = _longest_first(form.answer_closers)

    def read(self, opening: Opening) -> Reading[None]:
        cursor, thought = self._cursor, self._format.thought
        if opening is Opening.IN_ANSWER:
            yield from self._answer()
        elif opening is Opening.IN_THOUGHT and thought:
            yield from self._thought(thought)
        else:
            yield from self._section()
        while self._log.num_whole < self._max_calls and (yield from cursor.skip_space()):
            cursor.take()
            yield from self._section()

    def _section(self) -> Reading[None]:
        cursor, thought = self._cursor, self._format.thought
        if thought and (yield from self._accept_any([thought.gap])):
            return
        if thought and (yield from cursor.accept(thought.opener)):
            yield from self._thought(thought)
            return
        has_opener = yield from self._accept_any(self._call_openers)
        if (has_opener or self._has_bare_calls) and (yield from self._calls.calls()):
            return
        cursor.position = 0
        # A model that doesn't think may still write the closer.
        if thought and (yield from cursor.accept(thought.closer)):
            return
        if (yield from self._accept_any(self._format.answer_openers)):
            yield from cursor.skip_space()
            cursor.take()
        yield from self._answer()

    def _thought(self, thought: ThoughtFormat) -> Reading[None]:
        cursor, closer = self._cursor, thought.closer.strip()
        yield from cursor.skip_space()
        cursor.take()
        while (yield from self._pass_text(self.reasoning, [closer])):
            if (yield from cursor.accept(closer)):
                return
            cursor.position += 1

    def _answer(self) -> Reading[None]:
        cursor = self._cursor
        markers = [*self._call_openers, *self._answer_closers]
        while (yield from self._pass_text(self.text, markers)):
            if (yield from self._accept_any(self._call_openers)):
                if (yield from self._calls.calls()):
                    return
            elif (yield from self._accept_any(self._answer_closers)):
                return
            else:
                cursor.position += 1
        self.text.append(cursor.take())

    def _pass_text(self, out: list[str], markers: list[str]) -> Reading[bool]:
        """Pass text on, up to a character that one of *markers* begins with or to the end.

        Return whether it was such a character. The white space before it stays in the cursor.
        """
        cursor = self._cursor
        letters = re.compile("|".join(re.escape(each[0]) for each in markers) or "(?!)")
        while True:
            found = letters.search(cursor.text, cursor.position)
            end = found.start() if found else len(cursor.text)
            cursor.position = len(cursor.text[:end].rstrip()) if markers else end
            out.append(passed := cursor.take())
            cursor.position = end - len(passed)
            if found or cursor.is_complete:
                return bool(found)
            yield

    def _accept_any(self, markers: Iterable[str]) -> Reading[bool]:
        for marker in markers:
            if marker.strip() and (yield from self._cursor.accept(marker)):
                return True
        return False


def _longest_first(markers: Iterable[str]) -> list[str]:
    return sorted({each.strip() for each in markers} - {""}, key=lambda each: (-len(each), each))
