import json
from contextlib import suppress

import pytest
import trio

import triolet
from tests.fakes import FakeWorker, open_fake_runtime

SYSTEM = [{"role": "system", "content": "Be brief."}]


async def take_turn(chat, text, **options):
    async with chat.send(text, **options) as stream:
        async for _ in stream:
            pass
    return stream


async def test_a_turn_joins_the_transcript_with_its_last_chunk():
    async with open_fake_runtime() as runtime:
        chat = runtime.conversation(system="Be brief.", max_tokens=5)
        async with chat.send("Hi") as stream:
            async for chunk in stream:
                assert len(chat.transcript) == (3 if chunk.finish_reason else 1)
        turn = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": stream.text}]
        assert chat.transcript == SYSTEM + turn
        assert len(stream.text) == 5


async def test_an_unfinished_turn_leaves_no_trace():
    worker = FakeWorker()
    async with open_fake_runtime(worker) as runtime:
        chat = runtime.conversation(system="Be brief.")
        async with chat.send("All generated, but not taken", max_tokens=3) as stream:
            await anext(stream)
            await trio.sleep(0.05)
        with trio.move_on_after(0.02):
            await take_turn(chat, "Cancelled")
        with suppress(KeyError):
            async with chat.send("The caller fails"):
                raise KeyError
        with pytest.raises(triolet.RequestTooLargeError):
            await take_turn(chat, "x" * 2000)
        worker.fails = lambda step: True
        with pytest.raises(triolet.GenerationError):
            await take_turn(chat, "The model fails")
        assert chat.transcript == SYSTEM
        worker.fails = lambda step: False
        await take_turn(chat, "Hi", stop="d")
        assert len(chat.transcript) == 3


async def test_two_sends_at_a_time_are_refused_and_the_first_goes_on():
    async with open_fake_runtime() as runtime:
        chat = runtime.conversation(max_tokens=3)
        async with chat.send("One") as stream:
            for _ in range(2):
                with pytest.raises(triolet.ConversationBusyError, match="still replying"):
                    await take_turn(chat, "Two")
            async for _ in stream:
                pass
        assert [message["content"] for message in chat.transcript] == ["One", stream.text]


async def test_a_saved_transcript_carries_on_from_the_cache():
    async with open_fake_runtime() as runtime:
        chat = runtime.conversation(system="Be brief.", max_tokens=40, temperature=0)
        first = await take_turn(chat, "Hi")
        saved = json.dumps(chat.transcript)
        chat.transcript[0]["content"] = "It is a copy."
        restored = runtime.conversation(
            "Be brief.", json.loads(saved), max_tokens=40, temperature=0
        )
        second = await take_turn(restored, "Again")
        assert second.usage.cached_tokens == (first.usage.total_tokens - 1) // 16 * 16
        await take_turn(chat, "Again")
        assert chat.transcript == restored.transcript


async def test_a_turn_can_be_awaited_whole():
    async with open_fake_runtime() as runtime:
        chat = runtime.conversation(max_tokens=9)
        reply = await chat.generate("Hi", max_tokens=4)
        assert (len(reply.text), reply.usage.completion_tokens) == (4, 4)
        assert chat.transcript == [{"role": "user", "content": "Hi"}, reply.as_message()]
