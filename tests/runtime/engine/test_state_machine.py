"""The pool, the cache and the scheduler, driven in every order that Hypothesis can think of."""

from array import array
from collections import Counter
from contextlib import ExitStack

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.fakes import FakeModel, expected_tokens
from triolet._protocol import BLOCK_TOKENS, Sampling
from triolet.runtime._cache._trie import BlockPool, Lease, PrefixCache
from triolet.runtime._engine._scheduler import Scheduler
from triolet.runtime._engine._sequence import Sequence

TTL = 10
STEMS = [b"abcdefg" * 12, b"abcdefg" * 3 + b"x" * 63, b"y" * 84]
index = st.integers(0, 7)


class Machine(RuleBasedStateMachine):
    @initialize(
        num_blocks=st.integers(7, 16),
        max_idle=st.sampled_from([0, 2, 99]),
        max_running=st.integers(1, 6),
        step_tokens=st.sampled_from([5, 16, 64]),
        step_draws=st.sampled_from([2, 12]),
        speculate=st.booleans(),
    )
    def start(self, num_blocks, max_idle, max_running, step_tokens, step_draws, speculate):
        self.model = FakeModel(num_blocks, step_tokens, step_draws)
        self.pool = BlockPool(num_blocks)
        self.cache = PrefixCache(self.pool, max_idle=max_idle, ttl=TTL)
        self.scheduler = Scheduler(
            self.model, self.cache, max_running=max_running, speculate=speculate
        )
        self.max_idle, self.max_running = max_idle, max_running
        self.open, self.plan, self.now = {}, None, 0.0

    @rule(
        stem=st.sampled_from(STEMS),
        length=st.sampled_from([1, 15, 16, 17, 32, 33, 48, 64]),
        max_tokens=st.integers(1, 45),
        salt=st.sampled_from([b"", b"", b"other"]),
        seed=st.integers(0, 2),
    )
    def arrive(self, stem, length, max_tokens, salt, seed):
        sequence = Sequence(
            tokens=array("i", list(stem[:length])),
            num_prompt_tokens=length,
            max_length=length + max_tokens,
            end_tokens=frozenset(),
            sampling=Sampling(seed=seed),
            lease=Lease(self.cache, salt),
        )
        self.open[sequence] = ExitStack()
        self.open[sequence].enter_context(self.scheduler.queue(sequence))

    @precondition(lambda self: self.open)
    @rule(which=index)
    def leave(self, which):
        list(self.open)[which % len(self.open)].left = True
        self.release_leavers()

    @precondition(lambda self: self.open)
    @rule(which=index)
    def pause_or_resume(self, which):
        sequence = list(self.open)[which % len(self.open)]
        sequence.paused = not sequence.paused

    @precondition(lambda self: self.plan is None)
    @rule()
    def begin_step(self):
        self.plan = self.scheduler.plan(self.now)
        if self.plan is None:
            assert not any(sequence.wants_to_run for sequence in self.open)
            return
        holders = Counter(block for each in self.open for block in each.lease.blocks)
        published = {node.block for node in self.cache._nodes.values()}
        assert self.plan.sequences
        for sequence, span in zip(self.plan.sequences, self.plan.step.spans, strict=True):
            assert sequence.wants_to_run
            for block in span.blocks[span.start // BLOCK_TOKENS :]:
                assert holders[block] == 1
                assert block not in published

    @precondition(lambda self: self.plan is not None)
    @rule(fails=st.sampled_from([False] * 7 + [True]))
    def end_step(self, fails):
        plan, self.plan = self.plan, None
        plan.step.left[:] = bytes(fails or sequence.left for sequence in plan.sequences)
        draws = self.model.run(plan.step)
        if fails:
            for sequence in plan.sequences:
                sequence.left = True
        else:
            self.scheduler.commit(plan, draws, 0.01)
        self.release_leavers()

    @rule(count=st.integers(1, 25))
    def run(self, count):
        for _ in range(count):
            if self.plan is None:
                self.begin_step()
            if self.plan is not None:
                self.end_step(fails=False)

    @rule(seconds=st.sampled_from([1, TTL]))
    def wait(self, seconds):
        self.now += seconds
        self.cache.expire(self.now)

    @rule()
    def clear(self):
        self.cache.clear()

    def release_leavers(self):
        for sequence in list(self.open):
            if sequence.left and not (self.plan and sequence in self.plan.sequences):
                self.open.pop(sequence).close()
                sequence.lease.empty(self.now)
        self.model.trim(self.pool.mark_trimmed(self.pool.total))  # Poisons what is free.

    @invariant()
    def every_block_is_in_one_state(self):
        free = [*self.pool._resident, *self.pool._trimmed]
        cached = [node.block for node in self.cache._idle]
        leased = {block for sequence in self.open for block in sequence.lease.blocks}
        assert sorted([*free, *cached, *leased]) == list(range(self.pool.total))
        counts = self.cache.statistics()
        assert (counts.free, counts.cached, counts.leased) == (len(free), len(cached), len(leased))
        assert len(cached) <= self.max_idle

    @invariant()
    def the_trie_has_no_orphans_and_counts_its_holders(self):
        holders = Counter(node for sequence in self.open for node in sequence.lease._shared)
        for (parent, _), node in self.cache._nodes.items():
            assert isinstance(parent, bytes) or self.cache._nodes[parent.key] is parent
            assert node.holders == holders[node]
            assert (node in self.cache._idle) == (node.holders == 0)

    @invariant()
    def every_reply_is_what_it_would_be_alone(self):
        assert sum(sequence.seated for sequence in self.open) <= self.max_running
        for sequence in self.open:
            prompt = sequence.tokens[: sequence.num_prompt_tokens]
            reply = list(sequence.tokens[len(prompt) :])
            assert reply == expected_tokens(prompt, len(reply), sequence.sampling)
            assert sequence.num_cached < len(prompt)
            assert len(sequence.tokens) <= sequence.max_length

    def teardown(self):
        """Whatever has happened, everyone who stays finishes, and then nothing is leased."""
        if not hasattr(self, "open"):
            return
        for sequence in self.open:
            sequence.paused = False
        self.run(count=80 * len(self.open) + 1)
        self.every_reply_is_what_it_would_be_alone()
        for sequence in self.open:
            assert sequence.finish_reason == "length"
            sequence.left = True
        self.release_leavers()
        self.wait(TTL)
        assert self.pool.num_free == self.pool.total


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=200, stateful_step_count=50)
