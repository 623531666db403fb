"""A draft model where the served model, the draft model or both have recurrent layers."""

import pytest
import trio

from tests.fakes import FakeWorker, open_fake_runtime
from tests.runtime.engine.test_draft_model import (
    PROMPT,
    check_reply,
    make_pair,
    mostly,
    unpredictable,
)
from tests.runtime.engine.test_hybrids import chat, text
from triolet.model._drafting._states import MAX_REPLIES, NUM_STATES


@pytest.fixture(autouse=True)
def _text_that_never_repeats(monkeypatch):
    monkeypatch.setattr("tests.fakes.next_token", unpredictable)


def count_caught_up(pair):
    """How many tokens the draft model has read in large pieces, since this was last asked."""
    steps, pair.steps[pair.draft] = pair.steps[pair.draft], []
    return sum(size for step in steps for size in step if size > 12)


@pytest.mark.parametrize("states", [(3, 0), (0, 2), (3, 2)], ids=str)
async def test_drafts_save_time_and_change_no_text(autojump_clock, states):
    pair = make_pair(is_right=mostly, blocks_per_state=states)
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        await check_reply(runtime, PROMPT, 300, seed=5)
        tokens = runtime.statistics().tokens
    assert 0 < tokens.accepted < tokens.drafted
    assert pair.now < 300 / 1.7
    assert not pair.draft.misreads


@pytest.mark.parametrize("states", [(0, 2), (3, 2)], ids=str)
async def test_a_hybrid_draft_model_does_not_read_a_chat_again(autojump_clock, states):
    pair = make_pair(256, is_right=mostly, blocks_per_state=states)
    messages = [text(300, 0), text(40, 1)]
    async with open_fake_runtime(FakeWorker(pair), max_context=4096) as runtime:
        await check_reply(runtime, chat(*messages), 60)
        assert count_caught_up(pair) > 330
        for turn in range(2, 2 + NUM_STATES):
            messages += [text(20, -turn), text(20, turn)]
            await check_reply(runtime, chat(*messages), 60)
            assert count_caught_up(pair) < 42 + 48
    assert not pair.draft.misreads


async def test_a_hybrid_draft_model_reads_a_system_prompt_only_twice(autojump_clock):
    pair, counts = make_pair(256, is_right=mostly, blocks_per_state=(3, 2)), []
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        for user in range(1, 2 * NUM_STATES):
            await check_reply(runtime, chat(text(300, 0), text(40, user)), 60)
            counts.append(count_caught_up(pair))
    assert min(counts[:2]) > 300 > 80 > max(counts[2:])
    assert not pair.draft.misreads


async def test_replies_never_take_each_others_states(autojump_clock):
    """The draft model waits until one of them has ended, and then reads each of the others once."""
    pair = make_pair(256, is_right=mostly, blocks_per_state=(3, 2))
    async with open_fake_runtime(FakeWorker(pair)) as runtime, trio.open_nursery() as nursery:
        for seed in range(MAX_REPLIES + 1):
            nursery.start_soon(check_reply, runtime, text(99, seed), 400 if seed else 30)
    assert max(sum(map(bool, step)) for step in pair.steps[pair.draft]) == MAX_REPLIES
    assert runtime.statistics().tokens.accepted > 300
    assert count_caught_up(pair) <= (MAX_REPLIES + 1) * (99 + 50)
    assert not pair.draft.misreads


async def test_its_states_are_given_back_with_the_blocks(autojump_clock):
    pair, fresh = make_pair(blocks_per_state=(3, 2)), make_pair(blocks_per_state=(3, 2))
    async with open_fake_runtime(FakeWorker(pair), cache_size=0) as runtime:
        await check_reply(runtime, text(70, 0), 100)
        assert pair.draft.blocks[pair.num_blocks :] != fresh.draft.blocks[pair.num_blocks :]
        await trio.sleep(10)
    assert pair.draft.blocks == fresh.draft.blocks
