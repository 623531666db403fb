"""A fake hybrid under the whole runtime: where snapshots are taken, and what they save."""

import random
from array import array

import pytest
import trio

import triolet
from tests.fakes import (
    END,
    GARBLED,
    FakeModel,
    FakeWorker,
    expected_tokens,
    fake_logprob,
    open_fake_runtime,
)
from tests.runtime.engine.test_sharing import check_reply
from triolet._protocol import Sampling, Span, StateBlocks, Step
from triolet.runtime._engine._forks import LONG_INTERVAL, SHORT_INTERVAL

STATE = 20  # In blocks.
REPLY_OPENER = list(b"<bot>")
THOUGHT = list(b"<t></t>")  # As in Qwen3.5, it opens a new reply but not an earlier one.


def hybrid(num_blocks=1024, step_tokens=512):
    return FakeWorker(FakeModel(num_blocks, step_tokens, 16, STATE))


def text(length, seed):
    return random.Random(seed).choices(range(128, 256), k=length)


def history(*messages):
    return [token for message in messages for token in (*message, END)]


def chat(*messages):
    return history(*messages) + REPLY_OPENER + THOUGHT


async def count_cached(runtime, prompt, count=1, seed=0):
    return (await check_reply(runtime, prompt, count, seed)).usage.cached_tokens


def count_rows(worker):
    return sum(map(sum, worker.steps))


def test_the_fake_goes_wrong_after_a_wrong_state():
    model, tokens, state = (
        FakeModel(blocks_per_state=2),
        array("i", b"abcd" * 4),
        array("i", [5, 6]),
    )

    def draw(start):
        span = Span(
            tokens, start, array("i", [0]), 1, 1, Sampling(), state=StateBlocks(state, state)
        )
        return model.run(Step((span,), bytearray(1)))[0].tokens

    assert draw(0) == expected_tokens(tokens, 1, Sampling())
    assert draw(3) == [GARBLED]


@pytest.mark.parametrize("length", range(1000, 1016))
async def test_a_second_user_computes_at_most_32_tokens_of_the_system_prompt(
    autojump_clock, length
):
    system = text(length, 0)
    async with open_fake_runtime(hybrid(), max_context=2048) as runtime:
        await check_reply(runtime, chat(system, text(90, 1)), 40)
        assert length - await count_cached(runtime, chat(system, text(90, 2)), 40) <= 32


@pytest.mark.parametrize("length", range(1, 64, 3))
async def test_an_edited_reply_costs_at_most_32_of_the_tokens_before_it(autojump_clock, length):
    messages = [text(200, 0), text(length, 1)]
    async with open_fake_runtime(hybrid(), max_context=2048) as runtime:
        await check_reply(runtime, chat(*messages), 40)
        for turn in range(2, 6):
            num_before = len(history(*messages) + REPLY_OPENER)
            messages += [REPLY_OPENER + text(length, -turn), text(length, turn)]
            assert num_before - await count_cached(runtime, chat(*messages), 40) <= 32


@pytest.mark.parametrize("no_speculate", [True, False])
@pytest.mark.parametrize("count", [97, 109, 150])
async def test_a_reply_that_comes_back_unchanged_is_cached(autojump_clock, no_speculate, count):
    prompt = chat(text(35, 0))
    async with open_fake_runtime(hybrid(), no_speculate=no_speculate) as runtime:
        whole = prompt + list((await check_reply(runtime, prompt, count)).token_ids)
        # The reply has left one snapshot, however many blocks it has.
        assert runtime.statistics().blocks.cached <= len(whole) // 16 + 2 * STATE
        assert (runtime.statistics().tokens.accepted > 0) != no_speculate
        num_computed = len(whole) - await count_cached(runtime, [*whole, END, *text(9, 1)])
        assert num_computed <= (16 if no_speculate else SHORT_INTERVAL)


@pytest.mark.parametrize(
    ("prompt", "spans"),
    [
        (chat(text(9, 0)), [22]),
        (chat(text(40, 0), text(9, 1)), [32, 31]),
        (chat(text(40, 0), text(9, 1), text(9, 2), text(40, 3)), [32, 64, 18]),
        (text(100, 0), [96, 4]),
        (history(text(40, 0)) + text(60, 1), [32, 64, 5]),
    ],
    ids=["short", "short question", "long history", "plain text", "reply to continue"],
)
async def test_a_prompt_is_cut_only_at_its_forks(autojump_clock, prompt, spans):
    async with open_fake_runtime(worker := hybrid()) as runtime:
        await check_reply(runtime, prompt, 1)
    assert worker.steps == [[size] for size in spans]


async def test_a_snapshot_is_taken_where_a_prompt_leaves_the_trie(autojump_clock):
    async with open_fake_runtime(hybrid()) as runtime:
        hits = [await count_cached(runtime, text(300, 0) + text(99, n)) for n in range(1, 4)]
    assert hits == [0, 0, 288]


async def test_a_fork_near_a_snapshot_gets_its_own_once_it_is_popular(autojump_clock):
    async with open_fake_runtime(hybrid()) as runtime:
        await check_reply(runtime, text(100, 0), 1)
        hits = [await count_cached(runtime, text(112, 0) + text(99, n)) for n in range(1, 5)]
    assert hits == [96, 96, 96, 112]


async def test_a_long_text_that_differs_halfway_resumes_at_an_interval(autojump_clock):
    async with open_fake_runtime(hybrid(), max_context=8192) as runtime:
        await check_reply(runtime, text(6000, 0), 1)
        assert await count_cached(runtime, text(5000, 0)) == LONG_INTERVAL


async def test_a_retry_resumes_where_the_last_whole_step_ended(autojump_clock):
    worker, prompt = hybrid(step_tokens=100), text(900, 0)
    async with open_fake_runtime(worker) as runtime:
        with trio.move_on_after(0.0105):
            await runtime.generate(prompt)
        assert runtime.statistics().blocks.cached == 5 * 6 + STATE
        assert await count_cached(runtime, prompt) == 5 * 96


@pytest.mark.parametrize("cache_size", [None, 0])
@pytest.mark.parametrize("length", [100, 1000])
@pytest.mark.parametrize("join", [chat, list.__add__], ids=["chat", "plain text"])
async def test_requests_that_arrive_together_compute_their_prefix_once(
    autojump_clock, join, length, cache_size
):
    worker = hybrid()
    async with open_fake_runtime(worker, max_context=2048, cache_size=cache_size) as runtime:
        async with trio.open_nursery() as nursery:
            for user in range(1, 9):
                nursery.start_soon(check_reply, runtime, join(text(length, 0), text(40, user)), 9)
        assert runtime.statistics().tokens.cached == 7 * (length // 16 * 16)


async def test_requests_with_different_salts_do_not_wait_for_each_other(autojump_clock):
    async def ask(salt):
        await runtime.generate(text(40, 0), max_tokens=1, cache_salt=salt)

    async with open_fake_runtime(worker := hybrid()) as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(check_reply, runtime, [97], 1)
        await trio.sleep(0.001)  # So that the next two arrive within one step.
        for salt in "ab":
            nursery.start_soon(ask, salt)
    assert worker.steps == [[1], [32, 32], [8, 8]]


async def test_those_who_wait_for_a_request_go_on_when_it_leaves(autojump_clock):
    async def leave():
        with trio.move_on_after(0.005):
            await runtime.generate(chat(text(900, 0), [1]))

    async with open_fake_runtime(worker := hybrid(step_tokens=96)) as runtime:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(leave)
            await trio.sleep(0.001)
            for user in 2, 3:
                nursery.start_soon(check_reply, runtime, chat(text(900, 0), [user]), 1)
        assert runtime.statistics().requests.cancelled == 1
    assert count_rows(worker) < 900 + 96 + 2 * 32


async def test_a_long_queue_leaves_room_for_the_system_prompts_snapshot(autojump_clock):
    worker = hybrid(num_blocks=4 * (STATE + 12))
    async with open_fake_runtime(worker) as runtime:
        async with trio.open_nursery() as nursery:
            for user in range(1, 21):
                nursery.start_soon(check_reply, runtime, chat(text(100, 0), text(40, user)), 20)
        assert runtime.statistics().tokens.cached == 19 * 96
    assert max(map(len, worker.steps)) >= 3


async def test_several_replies_compute_their_prompt_once(autojump_clock):
    prompt, options = chat(text(300, 0), text(99, 1)), {"n": 4, "max_tokens": 30, "seed": 1}
    async with open_fake_runtime(worker := hybrid(), no_speculate=True) as runtime:
        reply = await runtime.generate(prompt, **options)
    async with open_fake_runtime() as runtime:
        dense = await runtime.generate(prompt, **options)
    assert [each.token_ids for each in reply.choices] == [each.token_ids for each in dense.choices]
    assert count_rows(worker) < len(prompt) + 4 * (32 + 30)


async def test_a_continuation_starts_from_its_replys_snapshot(autojump_clock):
    prompt = chat(text(100, 0))
    async with open_fake_runtime(worker := hybrid(), no_speculate=True) as runtime:
        async with runtime.stream(prompt, max_tokens=90, seed=0) as stream:
            first = [token for _ in range(55) for token in (await anext(stream)).token_ids]
            point = stream.continuation()
        worker.steps.clear()
        rest = await runtime.generate(point)
    assert [*first, *rest.token_ids] == expected_tokens(prompt, 90, Sampling())
    assert worker.steps[0] == [(len(prompt) + len(first)) % 16]


async def test_prompt_logprobs_are_right_when_cached_and_preempted(autojump_clock):
    prompt = chat(text(40, 0), text(40, 1))
    async with open_fake_runtime(hybrid(num_blocks=3 * STATE + 16)) as runtime:
        for _ in range(2):
            reply = await runtime.generate(prompt, n=3, max_tokens=300, prompt_logprobs=True)
            for choice in reply.choices:
                whole = [*prompt, *choice.token_ids]
                scores = [each.logprob for each in [*choice.prompt_logprobs, *choice.logprobs]]
                assert scores[1:] == [fake_logprob(whole[:at], whole[at]) for at in range(1, 394)]


async def test_replies_survive_preemption_in_a_small_pool(autojump_clock):
    worker = hybrid(num_blocks=4 * STATE + 12)
    async with (
        open_fake_runtime(worker, no_speculate=True) as runtime,
        trio.open_nursery() as nursery,
    ):
        for seed in range(6):
            nursery.start_soon(check_reply, runtime, text(30, seed), 250, seed)
    assert count_rows(worker) > 6 * (30 + 250)


async def test_snapshots_give_way_before_any_reply_is_preempted(autojump_clock):
    """The pool holds the two whole replies exactly, and at first two snapshots besides."""
    worker = hybrid(num_blocks=2 * (STATE + 30))
    async with (
        open_fake_runtime(worker, no_speculate=True) as runtime,
        trio.open_nursery() as nursery,
    ):
        for seed in range(2):
            nursery.start_soon(check_reply, runtime, text(40, seed), 440)
    assert any(32 in step for step in worker.steps)
    assert count_rows(worker) == 2 * 479


async def test_a_snapshot_that_does_not_fit_costs_no_span(autojump_clock):
    async with open_fake_runtime(worker := hybrid(num_blocks=2 * STATE)) as runtime:
        await check_reply(runtime, chat(text(40, 0), text(40, 1)), 1)
        assert runtime.statistics().blocks.free == 2 * STATE
    assert worker.steps == [[94]]


async def test_a_pool_with_room_for_one_state_still_uses_a_snapshot(autojump_clock):
    async with open_fake_runtime(hybrid(num_blocks=2 * STATE)) as runtime:
        await check_reply(runtime, text(64, 0), 1)  # It ends with a block, and so leaves its state.
        assert await count_cached(runtime, text(99, 0), 20) == 64


async def test_a_prompt_that_never_fits_beside_its_state_is_refused(autojump_clock):
    async with open_fake_runtime(hybrid(num_blocks=STATE + 4)) as runtime:
        with pytest.raises(triolet.RequestTooLargeError, match=r"is 64 tokens.*--memory-budget"):
            await runtime.generate(text(64, 0))
        reply = await runtime.generate(text(60, 0), max_tokens=1000)
        assert (reply.finish_reason, reply.usage.total_tokens) == ("length", 64)


@pytest.mark.parametrize("num_states", [1, 8])
async def test_a_paused_reply_goes_on_with_or_without_its_state(autojump_clock, num_states):
    worker, prompt = hybrid(num_blocks=num_states * STATE + 16), text(70, 0)
    async with open_fake_runtime(worker, no_speculate=True) as runtime:
        async with runtime.stream(prompt, max_tokens=100, seed=0) as stream:
            await trio.sleep(10)
            assert runtime.statistics().requests.paused == 1
            await check_reply(runtime, text(70, 1), 1)
            tokens = [token async for chunk in stream for token in chunk.token_ids]
        assert tokens == expected_tokens(prompt, 100, Sampling())
    assert (count_rows(worker) > 70 + 169) == (num_states == 1)


def fail_with_torn_states(worker, condition):
    def fails(step):
        if is_failing := condition(step):
            worker.model.run(Step(step.spans, bytearray(b"\1" * len(step.spans))))
        return is_failing

    worker.fails = fails


async def test_after_a_step_that_raises_replies_go_back_to_their_snapshots(autojump_clock):
    worker = hybrid()
    fail_with_torn_states(worker, lambda step: len(worker.steps) == 60)
    async with (
        open_fake_runtime(worker, no_speculate=True) as runtime,
        trio.open_nursery() as nursery,
    ):
        for seed in range(3):
            nursery.start_soon(check_reply, runtime, text(200, seed), 100)
    assert len(worker.steps[59]) == 3
    assert 0 < count_rows(worker) - 3 * 299 <= 3 * 17


async def test_replies_end_even_if_every_step_that_they_share_raises(autojump_clock):
    """After each failure it takes a reply several steps to get back to where it was."""
    worker = hybrid(step_tokens=5)
    fail_with_torn_states(worker, lambda step: len(step.spans) > 1)
    with trio.fail_after(10):
        async with open_fake_runtime(worker) as runtime, trio.open_nursery() as nursery:
            for seed in range(2):
                nursery.start_soon(check_reply, runtime, text(13, seed), 20)


async def test_a_request_that_breaks_every_step_fails_alone(autojump_clock):
    async def break_steps():
        with pytest.raises(triolet.GenerationError):
            await runtime.generate([*text(200, 1), 0, 1])

    worker = hybrid(step_tokens=32)
    fail_with_torn_states(worker, lambda step: any(0 in span.tokens for span in step.spans))
    async with open_fake_runtime(worker) as runtime:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(check_reply, runtime, [97], 100)
            await trio.sleep(0.005)
            nursery.start_soon(break_steps)
        assert runtime.statistics().requests.failed == 1


async def test_a_failed_draw_in_a_rejected_draft_costs_only_the_state(autojump_clock):
    """The reply has all the draws that it needs, but the span's new state may hold anything."""
    worker, errors = hybrid(), []
    draw = worker.model._draw

    def fail_after_a_wrong_guess(span):
        result = draw(span)
        if span.num_drafted and result.tokens[0] != span.tokens[span.start + 1]:
            errors.append(span)
            return result._replace(tokens=result.tokens[:1], error="NaN")
        return result

    worker.model._draw = fail_after_a_wrong_guess
    async with open_fake_runtime(worker) as runtime:
        await check_reply(runtime, list(b"abcdefg" * 5), 200)
    assert errors


async def test_a_state_that_ran_past_the_end_of_its_reply_is_not_kept(autojump_clock):
    """The draft is right beyond the token that ends the reply, which is the first of a block."""
    prompt = [*b"abcdefgh", END, *b"ijk", *text(12, 0)]
    worker = hybrid()
    worker.model.next_token = lambda history, span: prompt[len(history) - len(prompt)]
    async with open_fake_runtime(worker) as runtime:
        reply = await runtime.generate(prompt)
        assert (reply.text, runtime.statistics().tokens.accepted > 0) == ("abcdefgh", True)
        del worker.model.next_token
        await check_reply(runtime, [*prompt, *b"abcdefgh", END], 5)


async def test_snapshots_expire_and_their_blocks_go_with_them(autojump_clock):
    system = text(100, 0)
    async with open_fake_runtime(worker := hybrid(), cache_ttl="1m") as runtime:
        await check_reply(runtime, chat(system, text(100, 1)), 1)
        await trio.sleep(50)
        await check_reply(runtime, chat(system, [1]), 1)
        assert runtime.statistics().blocks.cached == 12 + 2 * STATE
        await trio.sleep(5)
        worker.trimmed.clear()
        await trio.sleep(10)
        assert (runtime.statistics().blocks.cached, len(worker.trimmed)) == (6 + STATE,) * 2
        await trio.sleep(50)
        assert runtime.statistics().blocks.cached == 0


async def test_a_long_chat_keeps_its_system_prompt_for_other_users(autojump_clock):
    messages = [text(100, 0), text(50, 1)]
    async with open_fake_runtime(hybrid(), cache_ttl="1m") as runtime:
        for turn in range(2, 6):
            await check_reply(runtime, chat(*messages), 1)
            messages += [text(50, -turn), text(50, turn)]
            await trio.sleep(50)
        assert await count_cached(runtime, chat(messages[0], [1])) == 96


async def test_a_snapshot_does_not_expire_while_its_request_is_open(autojump_clock):
    worker, prompt = hybrid(), chat(text(100, 0))
    worker.seconds_per_layer = 1
    async with open_fake_runtime(worker, cache_ttl="1m", no_speculate=True) as runtime:
        await check_reply(runtime, prompt, 100)
        assert await count_cached(runtime, [*prompt[:101], 1]) == 96


@pytest.mark.parametrize(("size", "kept"), [(STATE, 0), (STATE + 12, 6), (2 * STATE + 12, 12)])
async def test_the_cache_size_counts_snapshots_and_keeps_no_block_without_one(
    autojump_clock, size, kept
):
    prompt = chat(text(100, 0), text(100, 1))
    async with open_fake_runtime(hybrid(), cache_size=size * FakeModel.block_bytes) as runtime:
        await check_reply(runtime, prompt, 1)
        stats = runtime.statistics()
        assert (stats.blocks.cached, stats.blocks.leased) == (kept + kept // 6 * STATE, 0)
        assert stats.memory.cached_bytes == stats.blocks.cached * FakeModel.block_bytes
        gauge = runtime.metrics.get_sample_value("triolet_blocks", {"state": "cached"})
        assert gauge == stats.blocks.cached
        assert await count_cached(runtime, prompt) == 16 * kept


async def test_clearing_the_cache_spares_a_request_that_reads_a_snapshot(autojump_clock):
    prompt = chat(text(100, 0))
    async with open_fake_runtime(hybrid()) as runtime:
        await check_reply(runtime, prompt, 1)
        await check_reply(runtime, text(40, 1), 1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(check_reply, runtime, prompt, 60)
            await trio.sleep(0.001)
            assert runtime.clear_cache() == 2 + STATE
        blocks = runtime.statistics().blocks
        assert (runtime.statistics().tokens.cached, blocks.free) == (96, blocks.total)
