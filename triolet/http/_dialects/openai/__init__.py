"""OpenAI's chat completions and completions, with the extensions of other servers."""

from triolet.http._dialects.openai.replies import ChatWriter, CompletionWriter, usage_json
from triolet.http._dialects.openai.requests import read_chat, read_completion

__all__ = ["ChatWriter", "CompletionWriter", "read_chat", "read_completion", "usage_json"]
