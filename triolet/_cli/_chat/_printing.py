"""Replies go to standard output. Thoughts and notes go to standard error, dimmed."""

from __future__ import annotations

import re

import click

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tab and newline.


def show(text: str) -> None:
    print(printable(text), end="", flush=True)


def note(text: str, *, ends_line: bool = True) -> None:
    click.secho(printable(text), dim=True, err=True, nl=ends_line)


def printable(text: str) -> str:
    """Spell out control characters, with which a reply could drive the terminal."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)
