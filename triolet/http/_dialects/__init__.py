"""The wire formats. Each only translates: limits, deadlines and cancellation are not here."""

from triolet.http._dialects import anthropic, openai, responses
from triolet.http._dialects.dialect import Dialect

DIALECTS = {
    "/v1/chat/completions": Dialect(openai.read_chat, openai.ChatWriter),
    "/v1/completions": Dialect(openai.read_completion, openai.CompletionWriter),
    "/v1/responses": Dialect(responses.read, responses.Writer),
    "/v1/messages": Dialect(anthropic.read, anthropic.Writer, anthropic.error_body),
}
