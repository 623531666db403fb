"""What the log says of a response. It has no error's message, since that may quote the client."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable

import quart

from triolet._request_log import Fields, RequestLine, log_fields
from triolet.http._problems import Problem, logger

MAX_SEGMENTS = 6
MAX_TYPES = 8

# It is too short for the key of a stream or the id of a stored response, which are secrets.
_WORD = re.compile(r"[\w.-]{0,20}", re.ASCII)
_FIELD = re.compile(r"\w{1,40}(\.\w{1,40}|\[\d{1,9}\]){0,8}", re.ASCII)


def log_response(
    line: RequestLine, request_id: str, place: Fields, status: int, problem: Problem | None
) -> None:
    """Add to the runtime's line for an error, or write one if the runtime never saw the request.

    Any other response is logged only at the level debug. *place* is from `locate`.
    """
    fields = place | {"status": status, "field": _name_field(problem.param) if problem else None}
    if line.release(fields):
        return
    is_probe = place["route"] == "/health" and status == 503  # While loading, they come in a row.
    if problem is None or is_probe:
        log_fields("response", {"id": request_id, **place, "status": status}, logging.DEBUG)
    else:
        log_fields("refused", {"id": request_id, "reason": problem.code, **fields})


def log_refused_connection(problem: Problem) -> None:
    """Log an error for a connection that has no usable request."""
    fields: Fields = {"id": None, "reason": problem.code, "method": None, "route": None}
    log_fields("refused", {**fields, "status": problem.status, "field": None})


def log_left_out(request_id: str, types: Iterable[str]) -> None:
    """A client can write anything as a type, so one that is no name is not logged."""
    names = sorted({repr(each) if _FIELD.fullmatch(each) else "*" for each in types})
    message = "request id=%s has tools or content that the model is not shown, of type %s"
    logger.warning(message, request_id, ", ".join(names[:MAX_TYPES]))


def locate(request: quart.Request) -> Fields:
    """Name the method and the route. Of a path that matches none, only short words are kept."""
    if request.url_rule is not None:
        route = request.url_rule.rule.replace("<path:", "<")
    else:
        _, *segments = request.path.split("/", MAX_SEGMENTS)
        route = "/" + "/".join(map(_mask, segments))
    return {"method": _mask(request.method), "route": route}


def _mask(word: str) -> str:
    return word if _WORD.fullmatch(word) else "*"


def _name_field(param: str | None) -> str | None:
    """A field's name may end in a key that the client made up. If that is no name, it is cut."""
    if param is None or _FIELD.fullmatch(param):
        return param
    return _mask(re.split(r"[.\[]", param)[0])
