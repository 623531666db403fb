"""The formats that can't be learnt, because a template doesn't show them or shows only a part."""

from __future__ import annotations

from triolet._protocol import (
    JSON_TYPES,
    NAME,
    CallFormat,
    ParameterFormat,
    ReplyFormat,
    Slot,
    ThoughtFormat,
)

_NAME_AND_ARGUMENTS = ('{"name": "', NAME, '", "arguments": ')

# This is also the fall-back, for a model whose template knows nothing of tools.
HERMES = CallFormat(
    before="<tool_call>\n",
    head=_NAME_AND_ARGUMENTS,
    tail=("}",),
    closer="\n</tool_call>",
    between="\n<tool_call>\n",
    object_keys=("name", "arguments"),
)
_GRANITE_3 = CallFormat(
    before="<|tool_call|>[",
    other_befores=("<tool_call>[",),
    head=_NAME_AND_ARGUMENTS,
    tail=("}",),
    between=", ",
    after="]",
    object_keys=("name", "arguments"),
)
_LFM2 = CallFormat(
    before="<|tool_call_start|>[",
    head=(NAME, "("),
    tail=(")",),
    between=", ",
    after="]<|tool_call_end|>",
    parameters=ParameterFormat(
        key_closers=dict.fromkeys(JSON_TYPES.values(), "="), separator=", ", quote='"'
    ),
)
# Some templates describe tools but never write a call. These words in the prompt give the format.
CALLS_BY_HINT = {
    "<|tool_call|>": _GRANITE_3,
    "<tool_call>": HERMES,
    "<|tool_list_start|>": _LFM2,
    "List of tools: [": _LFM2,
}
LLAMA_OPENER = "<|python_tag|>"  # Llama 3 may write it before a call, though its template doesn't.

THINK = ThoughtFormat("<think>", "</think>")
# For a template that never writes a thought, but has its closer in its text or its vocabulary.
THOUGHTS = (
    THINK,
    ThoughtFormat("[THINK]", "[/THINK]"),
    ThoughtFormat("<|inner_prefix|>", "<|inner_suffix|>"),
)
# Granite 3.3's prompt asks for the answer that follows a thought to be between these.
RESPONSE_OPENER, RESPONSE_CLOSER = "<response>", "</response>"

# gpt-oss writes a row of messages, each to a channel. Its template puts the recipient of a call
# before the channel, and the model itself usually puts it after.
HARMONY_SIGNS = ("<|channel|>", "<|message|>", "<|call|>")
HARMONY = ReplyFormat(
    calls=CallFormat(
        before="<|channel|>commentary to=functions.",
        other_befores=(" to=functions.", "<|channel|>analysis to=functions."),
        head=(
            NAME,
            Slot(r"(<\|channel\|>commentary)?( ?<\|constrain\|> ?json| json)", " json"),
            "<|message|>",
        ),
    ),
    thought=ThoughtFormat("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
    answer_openers=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",  # What it tells the user before a call.
    ),
    needs_answer_opener=True,
    answer_closers=("<|end|>", "<|call|>", "<|return|>"),
)

# These stay in a reply's text in any vocabulary, even where they are control tokens.
ALWAYS_SHOWN = ("<think></think>", "<tool_call></tool_call>", "[TOOL_CALLS]", LLAMA_OPENER)
