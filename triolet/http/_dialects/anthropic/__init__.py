"""Anthropic's Messages API."""

from triolet.http._dialects.anthropic.replies import Writer, error_body
from triolet.http._dialects.anthropic.requests import read

__all__ = ["Writer", "error_body", "read"]
