"""OpenAI's Responses API. What is stored between requests is the routes' concern."""

from triolet.http._dialects.responses.replies import Writer, locate_item
from triolet.http._dialects.responses.requests import Item, is_reference, list_items, read

__all__ = ["Item", "Writer", "is_reference", "list_items", "locate_item", "read"]
