"""Writes the grammar of a whole reply: a thought, and then an answer or calls."""

from __future__ import annotations

import json
import re

from triolet._protocol import CallFormat, Constraint, Opening, ReplyFormat
from triolet.model._text.grammars._building import Part
from triolet.model._text.grammars._lark import (
    ANY,
    GrammarWriter,
    either,
    is_lenient,
    literal,
    regex,
    written,
)
from triolet.model._text.grammars._parameters import ParameterGrammar


def write_grammar(constraint: Constraint, form: ReplyFormat) -> list[Part]:
    """Raises `InvalidRequestError` if a strict tool's schema can't be enforced in this format."""
    writer, replies = GrammarWriter(), []
    answer = _constrained_answer(writer, constraint)
    if constraint.tools:
        calls = _calls(writer, constraint, form.calls)
        befores = [form.calls.before, *form.calls.other_befores]
        replies.append(f"{either(map(literal, befores))} {calls}")
        if not (answer or constraint.must_call):
            answer = _free_answer(writer, form, calls)
    if answer and not constraint.must_call:
        replies.append(f"{_answer_opener(form, constraint.opening)} {answer}")
    return writer.finish(f"{_thought(writer, form, constraint.opening)} {either(replies)}")


def _thought(writer: GrammarWriter, form: ReplyFormat, opening: Opening) -> str:
    if not form.thought or opening not in (Opening.IN_THOUGHT, Opening.BEFORE_THOUGHT):
        return ""
    gap = literal(form.thought.gap) if form.thought.gap else r"/\n{1,3}/?"
    rest = f"{writer.through(form.thought.closer)} {gap}"
    if opening is Opening.IN_THOUGHT:
        return rest
    return f"({literal(form.thought.opener.rstrip())} {rest})?"


def _answer_opener(form: ReplyFormat, opening: Opening) -> str:
    is_needed = form.needs_answer_opener and opening is not Opening.IN_ANSWER
    return literal(form.answer_openers[0]) if is_needed else ""


def _constrained_answer(writer: GrammarWriter, constraint: Constraint) -> str:
    if constraint.schema is not None:
        schema = json.loads(constraint.schema)
        return writer.json(schema, is_lenient=is_lenient(schema))
    if constraint.regex is not None:
        return writer.part(lark_grammar=f"start: {regex(constraint.regex)}")
    if constraint.grammar is not None:
        is_gbnf = re.search(r"(?m)^[ \t]*root[ \t]*::=", constraint.grammar)
        return writer.part(**{"gbnf" if is_gbnf else "lark_grammar": constraint.grammar})
    if constraint.choices:
        return writer.terminal(either(map(literal, constraint.choices)))
    return ""


def _free_answer(writer: GrammarWriter, form: ReplyFormat, calls: str) -> str:
    """Any text, but if it opens a call, then that must be a good one."""
    # Text that began as a thought or as a bare call would take that out of the grammar's hands.
    starts = [form.thought.opener.strip()] if form.thought else []
    if form.calls.object_keys and not form.calls.before:
        starts.append("{")
    exceptions = (rf" & ~(/\s*/ {literal(start)} {ANY})" for start in starts)
    text = writer.terminal(ANY + "".join(exceptions))
    answers = [text]
    for before in form.calls.joiner + form.calls.before, *form.calls.other_befores:
        # The opener is its first word, after which models often put other white space.
        if opener := re.match(r"\s*(\S+?)\[?(?=\s|$)", before):
            rest = literal(before[opener.end(1) :])
            answers.append(f"{writer.through(opener[1], text)} {rest} {calls}")
    return either(answers)


def _calls(writer: GrammarWriter, constraint: Constraint, form: CallFormat) -> str:
    """Return the grammar of all that follows the opener."""
    alternatives = []
    for name, text in constraint.tools:
        schema = json.loads(text)
        if form.parameters:
            arguments = ParameterGrammar(writer, form.parameters, name, schema).arguments()
        else:
            arguments = writer.json(schema, is_lenient=is_lenient(schema), may_be_tight=True)
        ending = written((*form.tail, form.closer), name)
        alternatives.append(f"{written(form.head, name)} {arguments} {ending}")
    call, more = writer.rule(either(alternatives)), ""
    if form.between is not None and constraint.max_calls > 1:
        more = f"({literal(form.between)} {call}){{0,{constraint.max_calls - 1}}}"
    return writer.rule(f"{call} {more} {literal(form.after)}")
