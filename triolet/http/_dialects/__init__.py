"""The wire formats. Each only translates: limits, deadlines and cancellation are not here."""

from werkzeug.sansio.request import Request

from triolet.http._dialects import anthropic
from triolet.http._problems import Problem


def error_body(problem: Problem, request: Request) -> object:
    """The error in the shape that the client expects. Both SDKs call some of the same routes."""
    is_anthropic = request.path.startswith("/v1/messages") or (
        request.path.startswith("/v1/models") and "anthropic-version" in request.headers
    )
    return anthropic.error_body(problem) if is_anthropic else problem.to_json()
