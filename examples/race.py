"""Race several prompts and keep the first reply. Cancelling the nursery frees the others."""

import trio

import triolet

QUESTIONS = [
    "Tell a long story about a lighthouse.",
    "What is the capital of France?",
    "Explain in detail how a compiler works.",
]


async def first_reply(runtime, questions):
    replies = []

    async def ask(question):
        messages = [{"role": "user", "content": question}]
        replies.append(await runtime.generate(messages, temperature=0))
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for question in questions:
            nursery.start_soon(ask, question)
    return replies[0]


async def main():
    async with triolet.open_runtime("HuggingFaceTB/SmolLM2-135M-Instruct") as runtime:
        reply = await first_reply(runtime, QUESTIONS)
        print(reply.text)
        now = runtime.statistics()
        print(f"[{now.requests.cancelled} cancelled, {now.blocks.leased} blocks leased]")


trio.run(main)
