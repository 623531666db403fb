"""Embed the runtime, and print a reply as it is written."""

import trio

import triolet


async def main():
    async with triolet.open_runtime("HuggingFaceTB/SmolLM2-135M-Instruct") as runtime:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        async with runtime.stream(messages, max_tokens=32, temperature=0) as stream:
            async for chunk in stream:
                print(chunk.text, end="", flush=True)
        print(f"\n[{stream.finish_reason} after {stream.usage.completion_tokens} tokens]")


trio.run(main)
