"""Hold a conversation, save it as JSON, and go on from what was saved."""

import json

import trio

import triolet


async def say(chat, text):
    print(f"> {text}")
    async with chat.send(text, max_tokens=40, temperature=0) as stream:
        async for chunk in stream:
            print(chunk.text, end="", flush=True)
    print(f"\n[{stream.usage.cached_tokens} prompt tokens came from the cache]")


async def main():
    async with triolet.open_runtime("HuggingFaceTB/SmolLM2-135M-Instruct") as runtime:
        chat = runtime.conversation(system="Be brief.")
        await say(chat, "I have a cat called Biscuit.")

        async with chat.send("Tell me a long story.") as stream:
            await anext(stream)  # A turn that is left before its end never enters the transcript.

        saved = json.dumps(chat.transcript)
        restored = runtime.conversation(transcript=json.loads(saved))
        await say(restored, "What is my cat called?")
        print([message["role"] for message in restored.transcript])


trio.run(main)
