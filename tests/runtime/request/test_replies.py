"""Several replies to a request, log-probabilities, and tools, on the fake model."""

from functools import partial

import pytest
import trio

import triolet
from tests.fakes import FakeModel, FakeWorker, expected_tokens, fake_logprob, open_fake_runtime
from triolet._protocol import Sampling

PROMPT = list(b"abcdefg" * 14)
TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = '<think>Sum.</think>Adding.<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


async def test_replies_share_their_prompts_blocks_and_leave_together(autojump_clock):
    worker = FakeWorker()
    async with open_fake_runtime(worker, no_speculate=True) as runtime:
        async with runtime.stream(PROMPT, n=4) as stream:
            while not all(choice.text for choice in stream.choices):
                await anext(stream)
            assert runtime.statistics().blocks.leased == 6 + 4
            assert runtime.statistics().requests.running == 1
        assert sum(map(sum, worker.steps)) < len(PROMPT) + 20
        stats = runtime.statistics()
        assert (stats.blocks.leased, stats.requests.cancelled, stats.memory.reserved_bytes) == (
            0,
            1,
            0,
        )


@pytest.mark.parametrize("max_running", [1, 64])
async def test_each_of_several_replies_is_its_own_draw(autojump_clock, max_running):
    prompts = [PROMPT, [120, 121]]
    async with open_fake_runtime(max_running=max_running) as runtime:
        reply = await runtime.generate(prompts, n=3, seed=4, max_tokens=50)
        assert len({choice.text for choice in reply.choices}) == 6
        for prompt, first in zip(prompts, reply.choices[::3], strict=True):
            assert list(first.token_ids) == expected_tokens(prompt, 50, Sampling(seed=4))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (100, 300)
        assert runtime.statistics().requests.completed == 1


async def test_a_slow_reader_of_many_replies_is_not_cut(autojump_clock):
    async with open_fake_runtime(stall_timeout=5) as runtime:
        async with runtime.stream([97], n=8, max_tokens=20) as stream:
            async for _ in stream:
                await trio.sleep(4.9)
        assert stream.usage.completion_tokens == 160


@pytest.mark.parametrize("max_tokens", [0, 60])
async def test_logprobs_are_right_when_cached_preempted_and_drafted(autojump_clock, max_tokens):
    async def check(runtime):
        reply = await runtime.generate(PROMPT, n=2, max_tokens=max_tokens, prompt_logprobs=True)
        for choice in reply.choices:
            tokens, entries = (
                [*PROMPT, *choice.token_ids],
                [*choice.prompt_logprobs, *choice.logprobs],
            )
            expected = [fake_logprob(tokens[:at], tokens[at]) for at in range(1, len(tokens))]
            assert [entry.token_id for entry in entries] == tokens
            assert [entry.logprob for entry in entries] == [None, *expected]
            assert len(choice.token_ids) == max_tokens

    async with open_fake_runtime(FakeWorker(FakeModel(num_blocks=16))) as runtime:
        await runtime.generate(PROMPT, max_tokens=1)
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(check, runtime)


async def test_a_conversation_keeps_calls_and_takes_their_results():
    worker = FakeWorker()
    async with open_fake_runtime(worker) as runtime:
        chat = runtime.conversation(tools=TOOLS)
        worker.model.script = CALL
        async with chat.send("1 + 1?") as stream:
            pieces = [call.arguments async for chunk in stream for call in chunk.tool_calls]
        [call] = stream.choice(0).tool_calls
        assert (stream.finish_reason, stream.text, call.name) == ("tool_calls", "Adding.", "add")
        assert (pieces, call.arguments) == (['{"a": 1', "}"], '{"a": 1}')
        worker.model.script = "Two."
        async with chat.send([{"role": "tool", "tool_call_id": call.id, "content": "2"}]) as stream:
            async for _ in stream:
                pass
        assert [each["role"] for each in chat.transcript] == [
            "user",
            "assistant",
            "tool",
            "assistant",
        ]
        assert chat.transcript[1]["reasoning_content"] == "Sum."
        prompt = runtime.detokenize(stream.choice(0).prompt_token_ids)
        assert '{"name": "add", "arguments": {"a": 1}}' in prompt
        assert "<tool_response>\n2\n" in prompt


async def test_a_continuation_carries_on_inside_a_thought_or_a_call():
    worker = FakeWorker()
    worker.model.script = CALL
    async with open_fake_runtime(worker) as runtime:
        point = await runtime.prepare([{"role": "user", "content": "Hi"}], tools=TOOLS)
        async with runtime.stream(point) as stream:
            whole, chunks = [chunk async for chunk in stream], []
        while point is not None:
            async with runtime.stream(point) as stream:
                chunks.append(await anext(stream))
            point = stream.continuation()
    assert chunks == whole


async def test_tools_with_a_plain_prompt_are_refused_and_not_dropped():
    async with open_fake_runtime() as runtime:
        with pytest.raises(triolet.InvalidRequestError, match="tools needs messages"):
            await runtime.generate("Hi", tools=TOOLS)


async def test_a_request_with_many_replies_leaves_others_a_seat(autojump_clock):
    async with open_fake_runtime(max_running=4) as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(partial(runtime.generate, [97], n=8, max_tokens=100))
        await trio.sleep(0.01)
        with trio.fail_after(0.01):
            await runtime.generate([120], max_tokens=1)


async def test_replies_that_could_never_fit_the_buffers_are_not_told_to_retry(autojump_clock):
    async with open_fake_runtime(buffer_bytes=2**22) as runtime:
        with pytest.raises(triolet.InvalidRequestError, match="make n smaller"):
            await runtime.generate([97], n=128)


async def test_a_deadline_spares_the_block_once_a_stop_string_has_ended_the_reply(autojump_clock):
    worker = FakeWorker(layers=1, seconds_per_layer=1)
    worker.model.script = "abcdef"
    async with open_fake_runtime(worker) as runtime:
        async with runtime.stream([120], stop="b", timeout=2.5) as stream:
            async for _ in stream:
                pass
            await trio.sleep(5)
        assert trio.current_time() == 7
