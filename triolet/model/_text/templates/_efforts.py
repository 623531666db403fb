"""Learns which of a template's variables ask for each effort of reasoning."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from triolet._checks import EFFORTS

_LEVEL_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_USUAL_LEVELS = ("low", "medium", "high")
_OTHER_SPELLINGS = {"none": ("no_think",)}


def switches(thinks: bool) -> dict[str, Any]:
    """Return the variables with which templates turn thinking on or off."""
    return {
        "enable_thinking": thinks,
        "thinking": thinks,
        "thinking_mode": "enabled" if thinks else "disabled",
        "disable_reasoning": not thinks,
        **({} if thinks else {"thinking_budget": 0}),
    }


def learn_efforts(
    source: str, accepts: Callable[[Mapping[str, Any]], bool]
) -> dict[str, dict[str, Any]]:
    """Return the variables for each of `EFFORTS`. *accepts* says whether some can be rendered.

    A template that has levels gets the nearest one that it knows, and the higher of two. It knows
    the usual three and any that it names, unless it refuses them.
    """
    variables = {effort: switches(effort != "none") for effort in EFFORTS}
    for variable in filter(source.__contains__, _LEVEL_VARIABLES):
        known = {
            rank: word
            for rank, effort in enumerate(EFFORTS)
            for word in (effort, *_OTHER_SPELLINGS.get(effort, ()))
            if word in _USUAL_LEVELS or re.search(f"""['"]{word}['"]""", source)
            if accepts(variables[effort] | {variable: word})
        }
        for rank, effort in enumerate(EFFORTS):
            # Only "none" may turn thinking off.
            choices = [(abs(each - rank), -each) for each in known if each > 0 or rank == 0]
            if choices:
                variables[effort][variable] = known[-min(choices)[1]]
    return variables
