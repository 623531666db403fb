"""A fake draft model under the whole runtime: when it works, when it waits, and when it fails."""

import logging
import math
import random
import zlib
from array import array

import pytest
import trio

from tests.fakes import (
    FakePair,
    FakeWorker,
    expected_tokens,
    fake_logprob,
    open_fake_runtime,
)
from triolet._protocol import MAX_DRAFT_ROWS, Sampling, SpanResult
from triolet.model._drafting._model import CATCH_UP_ROWS
from triolet.model._drafting._policy import TRIAL_INTERVAL

PROMPT = list(b"The start of a story. ")
WRONG = 0


@pytest.fixture(autouse=True)
def _text_that_never_repeats(monkeypatch):
    """So a lookup finds nothing, and every draft is the draft model's."""
    monkeypatch.setattr("tests.fakes.next_token", unpredictable)


def unpredictable(history, sampling):
    seed = sampling.seed % 2**32 if sampling.temperature else 0
    return random.Random(zlib.crc32(array("i", history), seed)).randrange(1, 128)


def make_pair(num_blocks=64, is_right=lambda _: True, confidence=lambda _: 0.9, **limits):
    def guess(history, sampling):
        token = unpredictable(history, sampling) if is_right(history) else WRONG
        return token, confidence(history)

    pair = FakePair(num_blocks, 512, **limits)
    pair.draft.guess = guess
    return pair


def mostly(history):
    return zlib.crc32(history, 7) % 5 > 0


async def check_reply(runtime, prompt, count, seed=0, **options):
    reply = await runtime.generate(prompt, max_tokens=count, seed=seed, **options)
    assert list(reply.token_ids) == expected_tokens(prompt, count, Sampling(seed=seed))
    return reply


def rows_of(pair, model):
    return [sum(step) for step in pair.steps[model]]


async def test_drafts_save_time_and_change_neither_text_nor_scores(autojump_clock):
    pair = make_pair(is_right=mostly)
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        reply = await check_reply(runtime, PROMPT, 300, seed=5, logprobs=1)
        tokens = runtime.statistics().tokens
    whole = [*PROMPT, *reply.token_ids]
    expected = [fake_logprob(whole[:end], whole[end]) for end in range(len(PROMPT), len(whole))]
    assert [each.logprob for each in reply.logprobs] == expected
    assert 0 < tokens.accepted < tokens.drafted
    assert tokens.accepted + len(pair.steps[pair.served]) == 300
    assert pair.now < 300 / 1.8
    assert not pair.draft.misreads


async def test_a_draft_model_that_is_always_right_fills_the_step(autojump_clock):
    pair = make_pair(confidence=lambda history: 1)
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        await check_reply(runtime, PROMPT, 300)
    assert rows_of(pair, pair.served)[-10:-1] == [MAX_DRAFT_ROWS] * 9


async def test_a_draft_ends_at_a_guess_that_its_maker_is_unsure_of(autojump_clock):
    pair = make_pair(is_right=mostly, confidence=lambda history: 0.99 if mostly(history) else 0.05)
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        await check_reply(runtime, PROMPT, 600)
        tokens = runtime.statistics().tokens
    num_steps = len(pair.steps[pair.served])
    assert tokens.drafted - tokens.accepted < num_steps + 5  # Nothing follows a wrong guess.
    assert tokens.accepted > 2.5 * num_steps


@pytest.mark.parametrize("flaw", ["wrong", "slow"])
async def test_a_draft_model_that_does_not_pay_is_only_tried_now_and_then(autojump_clock, flaw):
    pair = make_pair(is_right=lambda history: flaw != "wrong")
    if flaw == "slow":
        pair.costs[pair.draft] = 1.2, 0.01
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        await check_reply(runtime, PROMPT, 900)
    late = rows_of(pair, pair.served)[-10 * (TRIAL_INTERVAL + 1) - 2 : -2]
    assert sum(rows > 1 for rows in late) == 10


async def test_drafts_come_back_once_they_are_right_again(autojump_clock):
    pair = make_pair(is_right=lambda history: len(history) > 300)
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        await check_reply(runtime, PROMPT, 700)
    assert min(rows_of(pair, pair.served)[-10:-1]) > 4


async def test_drafts_come_back_soon_after_a_busy_spell(autojump_clock):
    pair = make_pair()
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        for seconds, is_drafting in (0.1, True), (3, False), (0.1, True):
            pair.costs[pair.draft] = seconds, 0.01
            await check_reply(runtime, PROMPT, 400)
            assert (min(rows_of(pair, pair.served)[-6:-1]) > 1) == is_drafting


async def test_a_reply_that_cannot_be_guessed_does_not_cost_the_next_its_drafts(autojump_clock):
    pair = make_pair(is_right=lambda history: history[0] == PROMPT[0])
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        await check_reply(runtime, [1, 2, 3], 300)
        num_before = len(pair.steps[pair.served])
        await check_reply(runtime, PROMPT, 60)
    assert len(pair.steps[pair.served]) - num_before < 35


@pytest.mark.parametrize("length", [1, 17, 400])
async def test_the_first_token_never_waits_for_the_draft_model(autojump_clock, length):
    """With 17 tokens, the second time, only one is missing, as in a step that decodes."""
    pair, prompt = make_pair(), random.Random(0).choices(range(128, 256), k=length)
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        for _ in range(2):
            lengths = []
            pair.before_step = lambda model, step, lengths=lengths: lengths.append(
                (model, len(step.spans[0].tokens))
            )
            await check_reply(runtime, prompt, 9)
            first_guess = [model for model, _ in lengths].index(pair.draft)
            assert lengths[first_guess - 1] == (pair.served, length)


async def test_a_long_prompt_is_read_in_pieces_and_only_once(autojump_clock):
    pair, prompt = make_pair(), random.Random(0).choices(range(128, 256), k=400)
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        await check_reply(runtime, prompt, 60)
        first = rows_of(pair, pair.draft)
        await check_reply(runtime, prompt, 60, seed=1)
    assert first[:6] == [CATCH_UP_ROWS] * 6
    assert sum(first) < 400 + 60
    assert sum(rows_of(pair, pair.draft)[len(first) :]) < 16 + 60


async def test_it_steps_aside_in_a_full_batch_and_catches_up_afterwards(autojump_clock):
    pair, crowds = make_pair(128), []
    pair.before_step = lambda model, step: model is pair.draft and crowds.append(len(step.spans))
    async with open_fake_runtime(FakeWorker(pair)) as runtime, trio.open_nursery() as nursery:
        for seed in range(7):
            nursery.start_soon(check_reply, runtime, PROMPT, 400 if seed == 0 else 100, seed)
    served = pair.steps[pair.served]
    assert sum(step == [1] * 7 for step in served) > 80
    assert max(crowds) < 7
    assert served[-2][0] > 4
    assert not pair.draft.misreads


async def test_several_replies_share_its_steps_and_its_reading_of_the_prompt(autojump_clock):
    pair, prompt = make_pair(), random.Random(0).choices(range(128, 256), k=200)
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        drafted = await runtime.generate(prompt, max_tokens=50, seed=1, n=3)
    async with open_fake_runtime() as runtime:
        plain = await runtime.generate(prompt, max_tokens=50, seed=1, n=3)
    assert [each.token_ids for each in drafted.choices] == [it.token_ids for it in plain.choices]
    assert [1, 1, 1] in pair.steps[pair.draft]
    assert sum(rows_of(pair, pair.draft)) < 200 + 3 * (16 + 50)
    assert not pair.draft.misreads


@pytest.mark.parametrize("states", [(0, 0), (1, 0), (0, 2), (1, 2)], ids=str)
async def test_replies_survive_preemption(autojump_clock, states):
    pair = make_pair(12 + 3 * states[0], is_right=mostly, blocks_per_state=states)
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        async with trio.open_nursery() as nursery:
            for seed in range(4):
                nursery.start_soon(check_reply, runtime, PROMPT, 120, seed)
        tokens = runtime.statistics().tokens
    assert sum(rows_of(pair, pair.served)) > 4 * (len(PROMPT) + 120) + tokens.drafted / 2
    assert tokens.accepted > 100
    assert not pair.draft.misreads


async def test_a_long_match_in_the_text_needs_no_draft_model(autojump_clock, monkeypatch):
    monkeypatch.setattr("tests.fakes.next_token", lambda history, sampling: history[-20])
    pair = make_pair()
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        await check_reply(runtime, list(range(1, 21)) * 2, 100)
        assert runtime.statistics().tokens.accepted > 80
    assert not pair.steps[pair.draft]


async def test_short_matches_are_used_while_the_draft_model_is_idle(autojump_clock, monkeypatch):
    def run_of_four(history, sampling):
        """Four fixed tokens, and then one that is new."""
        return 1 + len(history) % 5 if len(history) % 5 < 4 else 10 + len(history) // 5

    monkeypatch.setattr("tests.fakes.next_token", run_of_four)
    async with open_fake_runtime(FakeWorker(make_pair(max_context=4))) as runtime:
        await check_reply(runtime, PROMPT, 200)
        assert runtime.statistics().tokens.accepted > 10


async def test_an_end_within_a_draft_ends_the_reply_there(autojump_clock):
    pair = FakePair()
    pair.served.script = "abcdefgabcd"
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        reply = await runtime.generate(PROMPT, max_tokens=50)
        assert (reply.text, reply.finish_reason) == ("abcdefgabcd", "stop")
        assert runtime.statistics().tokens.accepted > 0


async def test_it_stops_at_the_end_of_its_own_context(autojump_clock):
    pair, ends = make_pair(max_context=50), []
    pair.before_step = lambda model, step: model is pair.draft and ends.append(step.spans[0].tokens)
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        await check_reply(runtime, PROMPT, 100)
    assert 45 < max(map(len, ends)) <= 50


async def test_neither_model_is_given_a_token_that_only_the_other_has(autojump_clock):
    pair, given = make_pair(vocab_size=200), {}
    pair.draft.guess = lambda history, sampling: (200, 1)
    pair.before_step = lambda model, step: given.setdefault(model, set()).update(
        step.spans[0].tokens
    )
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        await check_reply(runtime, [1, 2, 201], 10)
        await check_reply(runtime, [1, 2, 3], 10)
    assert 200 not in given[pair.served]
    assert 201 not in given[pair.draft]
    assert 0 in given[pair.draft]  # It still reads that prompt.


@pytest.mark.parametrize("failure", ["raises", "draws nothing", "scores NaN"])
async def test_replies_go_on_while_the_draft_model_fails(autojump_clock, failure, caplog):
    pair = make_pair()
    good_guess, good_draw = pair.draft.guess, pair.draft._draw

    def fail(*args):
        raise MemoryError

    if failure == "scores NaN":
        pair.draft.guess = lambda history, sampling: (1, math.nan)
    else:
        pair.draft._draw = fail if failure == "raises" else lambda span: SpanResult(error="NaN")
    async with open_fake_runtime(FakeWorker(pair)) as runtime:
        await check_reply(runtime, PROMPT, 4 * TRIAL_INTERVAL)
        assert len(pair.steps[pair.draft]) == 4
        pair.draft.guess, pair.draft._draw = good_guess, good_draw
        await check_reply(runtime, PROMPT, 4 * TRIAL_INTERVAL)
        assert runtime.statistics().tokens.accepted > TRIAL_INTERVAL
    warnings = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert len(warnings) == (failure == "raises")
    assert not pair.draft.misreads


async def test_a_failure_of_the_served_model_after_drafting_is_retried_alone(autojump_clock):
    pair, countdown = make_pair(), iter(range(12, -999, -1))

    def fail_once(model, step):
        if model is pair.served and not next(countdown):
            assert [span.num_draws > 1 for span in step.spans] == [True, True]
            raise MemoryError

    pair.before_step = fail_once
    async with open_fake_runtime(FakeWorker(pair)) as runtime, trio.open_nursery() as nursery:
        for seed in range(2):
            nursery.start_soon(check_reply, runtime, PROMPT, 150, seed)
    assert next(countdown) < 0
    assert not pair.draft.misreads


async def test_an_idle_runtime_gives_back_the_blocks_of_both_models(autojump_clock):
    pair = make_pair()
    async with open_fake_runtime(FakeWorker(pair), cache_size=0) as runtime:
        await check_reply(runtime, PROMPT, 100)
        assert pair.draft.blocks != FakePair().draft.blocks
        await trio.sleep(10)
    assert pair.draft.blocks == pair.served.blocks == FakePair().draft.blocks
