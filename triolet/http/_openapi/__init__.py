"""``GET /openapi.json``. Its paths come from the app, and its bodies from the field tables."""

from __future__ import annotations

import functools
import importlib.metadata
import re
from collections.abc import Iterator

import quart
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse
from werkzeug.routing import Rule

from triolet.http._openapi import replies
from triolet.http._openapi.bodies import describe_body
from triolet.http._openapi.operations import OPERATIONS, Operation
from triolet.http._openapi.schemas import STRING, Schema
from triolet.http._routes._access import is_public, public
from triolet.http._server._exchange import json_response

_PARAMETER = re.compile(r"<(?:\w+:)?(\w+)>")
_ABOUT = (
    "A language-model server where leaving frees everything: to stop a request, close its "
    "connection. In a body, a field that is null counts as absent, and one that is not described "
    "here is ignored."
)
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def add_routes(app: QuartTrio, *, needs_key: bool) -> None:
    @functools.cache
    def document() -> Schema:
        return describe_app(app, needs_key=needs_key)

    @app.get("/openapi.json")
    @public  # It says nothing that the manual doesn't, and tools fetch it before they have a key.
    async def show_openapi() -> TrioResponse:
        return json_response(document() | {"servers": [{"url": quart.request.root_path or "/"}]})


def describe_app(app: QuartTrio, *, needs_key: bool) -> Schema:
    paths: dict[str, Schema] = {}
    for rule, method in _list_routes(app):
        path = _PARAMETER.sub(r"{\1}", rule.rule)
        operation = _describe_operation(method, path, _PARAMETER.findall(rule.rule))
        if needs_key and not is_public(app.view_functions[rule.endpoint]):
            operation["security"] = [{scheme: []} for scheme in _KEY_SCHEMES]
        paths.setdefault(path, {})[method.lower()] = operation
    version = importlib.metadata.version("triolet")
    return {
        "openapi": "3.1.0",
        "info": {"title": "Triolet", "version": version, "description": _ABOUT},
        "paths": dict(sorted(paths.items())),
        "components": {"schemas": replies.ERRORS, "securitySchemes": _KEY_SCHEMES},
    }


def _list_routes(app: QuartTrio) -> Iterator[tuple[Rule, str]]:
    for rule in app.url_map.iter_rules():
        for method in sorted(set(rule.methods or ()) - {"HEAD", "OPTIONS"}):
            yield rule, method


def _describe_operation(method: str, path: str, parameters: list[str]) -> Schema:
    """A route that the app's owner has added is listed with no details."""
    described: Schema = {
        "operationId": "_".join(re.findall(r"[a-zA-Z0-9]+", f"{method.lower()} {path}")),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": STRING} for name in parameters
        ],
    }
    if (operation := OPERATIONS.get(f"{method} {path}")) is None:
        return described
    described |= {"summary": operation.summary, "responses": _describe_responses(operation)}
    if operation.fields is not None:
        body = {"schema": describe_body(operation.fields), "example": operation.example}
        described["requestBody"] = {"required": True, "content": {"application/json": body}}
    return described


def _describe_responses(operation: Operation) -> Schema:
    content = {kind: {"schema": STRING} for kind in operation.text_types}
    if operation.reply is not None:
        content = {"application/json": {"schema": operation.reply}, **content}
    error = {"application/json": {"schema": {"$ref": f"#/components/schemas/{operation.error}"}}}
    responses: Schema = {}
    if content:
        responses["200"] = {"description": "It worked.", "content": content}
    if operation.no_content:
        responses["204"] = {"description": operation.no_content}
    return responses | {"default": {"description": "An error, with its cause.", "content": error}}
