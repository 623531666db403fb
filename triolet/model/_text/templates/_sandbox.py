"""Runs Jinja as chat templates expect it, in its sandbox and within a chore's allowance.

A template is a program, and what it makes of a small input can be large. So every look-up and call
in it is a point where it can be stopped, and whatever can multiply text reserves its result first.
"""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.filters
import jinja2.parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from triolet._protocol import UNLIMITED, Allowance
from triolet.model._text._builder import CHARACTER_BYTES, join

_SMALL_JSON = 4096  # Characters and items.
_allowance = ContextVar("allowance", default=UNLIMITED)


def compile_template(source: str, variables: Mapping[str, str]) -> jinja2.Template:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters.update(tojson=_to_json, indent=_indent)
    sandbox.globals.update(
        variables,
        raise_exception=_refuse,
        strftime_now=lambda pattern: datetime.datetime.now().strftime(pattern),
    )
    return sandbox.from_string(source)


def render(template: jinja2.Template, variables: Mapping[str, Any], allowance: Allowance) -> str:
    token = _allowance.set(allowance)
    try:
        return join(template.generate(variables), allowance)
    finally:
        _allowance.reset(token)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with the allowance consulted wherever it offers a hook."""

    intercepted_binops = frozenset({"*"})

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja calls this for the output of a macro, and of a ``set`` with a body."""
        listed = list(pieces)
        _allowance.get().reserve(CHARACTER_BYTES * sum(map(len, listed)))
        return "".join(listed)

    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Jinja would rewrite the traceback, which leaves the variables in a reference cycle."""
        raise

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Some templates keep a queue in a list. Every list that one is given is a copy."""
        is_queue = type(obj) is list and attr in ("append", "pop")
        if is_queue:
            _allowance.get().reserve(16)
        return is_queue or super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        _allowance.get().pause()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _allowance.get().pause()
        return super().getitem(obj, argument)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        _allowance.get().pause()
        return super().call(context, obj, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for repeated, count in (left, right), (right, left):
            if isinstance(repeated, Sized) and isinstance(count, int):
                _allowance.get().reserve(8 * len(repeated) * max(0, count))
        return super().call_binop(context, operator, left, right)


class _GenerationTag(jinja2.ext.Extension):
    """``{% generation %}`` tells training which text is the model's. Here it does nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own, it doesn't escape HTML."""
    if isinstance(value, Iterator):  # The result of a filter such as `map`.
        value = list(value)
    # The check keeps a table of the open values, which would stay in a cycle if it were stopped.
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, check_circular=False, **options)
    # Encoding piece by piece can be stopped, but it is slow and leaves cycles for the collector.
    is_quick = encoder.indent is None and _is_small(value)
    return join(
        [encoder.encode(value)] if is_quick else encoder.iterencode(value), _allowance.get()
    )


def _is_small(value: object) -> bool:
    """Say whether a value has few parts and little text, without looking at all of a large one."""
    parts, room = [value], _SMALL_JSON
    while parts:
        part = parts.pop()
        if (room := room - (len(part) if isinstance(part, Sized) else 0)) < 0:
            return False
        if isinstance(part, dict | list | tuple):
            parts += part.items() if isinstance(part, dict) else part
    return True


def _indent(text: str, width: int | str = 4, *args: Any, **kwargs: Any) -> str:
    num_lines = 1 + sum(map(text.count, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"))
    added = num_lines * (len(width) if isinstance(width, str) else max(0, width))
    # It makes a string of each line, and then joins them.
    _allowance.get().reserve(128 * num_lines + 3 * CHARACTER_BYTES * (len(text) + added))
    return jinja2.filters.do_indent(text, width, *args, **kwargs)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
