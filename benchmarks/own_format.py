"""Checks that a real model thinks, calls a tool in its own format, and uses the result.

python -m benchmarks.own_format [MODEL]
"""

import argparse
import json

import trio

import triolet
from benchmarks._harness import Verdicts

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather now.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = [{"role": "user", "content": "How warm is it now in the capital of Norway?"}]


async def run(model, check):
    async with triolet.open_runtime(model, quantize="int8", max_context=2048) as runtime:

        async def ask(messages, **options):
            reply = await runtime.generate(messages, tools=TOOLS, temperature=0, **options)
            print(f"The model wrote: {runtime.detokenize(reply.token_ids)!r}", flush=True)
            return reply

        def calls_of(reply):
            return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]

        expected = [("get_weather", {"city": "Oslo"})]
        first = await ask(QUESTION, reasoning_effort="low", max_tokens=300)
        check(first.reasoning and "think>" not in first.text, "the thought is kept apart")
        check(calls_of(first) == expected, f"it calls {calls_of(first)}")

        if first.tool_calls:
            result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "-17 C"}
            history = [*QUESTION, first.as_message(), result]
            second = await ask(history, reasoning_effort="low", max_tokens=200)
            check("17" in second.text, f"it answers {second.text!r}")
            cached, before = second.usage.cached_tokens, first.usage.prompt_tokens
            check(cached > before - 16, f"{cached} of the first turn's {before} tokens were cached")

        forced = await ask(QUESTION, reasoning_effort="low", tool_choice="required", max_tokens=300)
        check(calls_of(forced) == expected, f"under `required` it calls {calls_of(forced)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    with Verdicts() as check:
        trio.run(run, parser.parse_args().model, check)


if __name__ == "__main__":
    main()
