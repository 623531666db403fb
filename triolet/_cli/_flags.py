"""Makes command-line flags from the settings."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import attrs
import click

from triolet import _settings

Command = TypeVar("Command", bound=Callable[..., None])


def model_and_flags(*kinds: type[attrs.AttrsInstance]) -> Callable[[Command], Command]:
    """Add the model argument, and a flag for each of these classes' settings."""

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
        model = click.argument("model", default=_settings.DEFAULT_MODEL, envvar="TRIOLET_MODEL")
        return model(command)

    return decorate
