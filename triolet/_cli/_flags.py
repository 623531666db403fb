"""Makes command-line flags from the settings, and starts a command that has been given them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import attrs
import click

from triolet import _settings
from triolet._blame import blaming_flags, warn_of_unknown_variables
from triolet._system._log import TEXT_LAYOUT, open_log
from triolet._system._process import prepare_process

Command = TypeVar("Command", bound=Callable[..., None])


def flags_of(*kinds: type[attrs.AttrsInstance]) -> Callable[[Command], Command]:
    """Add a flag for each of these classes' settings."""

    def decorate(command: Command) -> Command:
        for field in reversed([field for kind in kinds for field in attrs.fields(kind)]):
            default, meaning = field.metadata["default"], field.metadata["help"]
            command = click.option(
                _settings.flag(field.name),
                default=None,
                is_flag=default is False or None,
                multiple=default == (),
                metavar=field.metadata["metavar"],
                help=f"{meaning} Default: {default}." if default else meaning,
            )(command)
        return command

    return decorate


@contextmanager
def running_command(flags: Mapping[str, Any], layout: str = TEXT_LAYOUT) -> Iterator[None]:
    """Set up the process and its log, and have errors name each setting as it was given."""
    with blaming_flags(flags):
        prepare_process()
        log = _settings.from_environment(_settings.LogSettings, flags)
        open_log(log.log_level, log.log_format, layout)
        warn_of_unknown_variables()
        yield
