"""The pool, the cache and the scheduler, driven in every order that Hypothesis can think of."""

from array import array
from collections import Counter
from contextlib import ExitStack

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.fakes import FakeModel, FakePair, expected_tokens
from triolet._protocol import BLOCK_TOKENS, Sampling, Step
from triolet.runtime._cache._snapshots import make_cache
from triolet.runtime._cache._state_lease import make_lease
from triolet.runtime._engine._scheduler import Scheduler
from triolet.runtime._engine._sequence import Sequence
from triolet.runtime._engine._states import Event, State

TTL = 10
STEMS = [b"abcdefg" * 12, b"abcdefg" * 3 + b"x" * 63, b"y" * 84, b"y" * 34 + b"." + b"z" * 49]
END_OF_TURN = frozenset(b".")
index = st.integers(0, 7)


def pick(sequences, which):
    return list(sequences)[which % len(sequences)]


class TierRead:
    """A read from a tier that has every block, cut where the real one awaits."""

    def __init__(self, sequence):
        self.sequence, self.unread, self.copied = sequence, None, None

    def move_on(self, model, count):
        """Start, copy *count* blocks in, or publish them. Return False when all are read."""
        lease, tokens = self.sequence.lease, self.sequence.tokens
        depth = (len(tokens) - 1) // BLOCK_TOKENS
        if self.unread is None:
            if self.sequence.is_seated and model.blocks_per_state:
                self.unread, _ = lease.claim_snapshot(tokens, depth)
            elif self.sequence.is_seated:
                self.unread, _ = lease.claim(tokens)
        elif self.copied is not None:
            if not lease.publish_filled(self.copied, tokens):
                self.unread = None
            self.copied = None
        elif self.unread.indices:
            self.copied, self.unread = self.unread.split(count)
            stored = [tokens[at * BLOCK_TOKENS :][:BLOCK_TOKENS] for at in range(depth)]
            stored += getattr(model, "served", model).state_after(tokens[: depth * BLOCK_TOKENS])
            for number, block in lease.blocks_to_fill(self.copied).items():
                model.write_block(block, stored[number])
        else:
            return False
        return True


class FullGrammar:
    """It has run out of states, and so refuses the next token that is drawn."""

    def accept(self, token):
        return False


class Machine(RuleBasedStateMachine):
    blocks_per_state = 0

    @initialize(
        num_blocks=st.integers(7, 16),
        num_states=st.sampled_from([1, 2, 4, 9]),
        max_idle=st.sampled_from([0, 2, 7, 99]),
        max_running=st.integers(1, 6),
        step_tokens=st.sampled_from([5, 16, 64]),
        step_draws=st.sampled_from([2, 12]),
        speculate=st.sampled_from([None, "by lookup", "with a model", "with a hybrid"]),
    )
    def start(
        self, num_blocks, num_states, max_idle, max_running, step_tokens, step_draws, speculate
    ):
        sizes = num_blocks + num_states * self.blocks_per_state, step_tokens, step_draws
        self.pair = None
        if speculate in ("with a model", "with a hybrid"):
            states = self.blocks_per_state, 2 * (speculate == "with a hybrid")
            self.pair = FakePair(*sizes, max_context=90, blocks_per_state=states)
        self.served = self.pair.served if self.pair else FakeModel(*sizes, self.blocks_per_state)
        self.model = self.pair or self.served
        self.cache = make_cache(self.model, max_idle=max_idle, ttl=TTL)
        self.pool = self.cache.pool
        self.scheduler = Scheduler(
            self.model,
            self.cache,
            max_running=max_running,
            speculate=bool(speculate),
            end_tokens=END_OF_TURN,
        )
        self.max_idle, self.max_running = max_idle, max_running
        self.open, self.plan, self.now = {}, None, 0.0
        self.reads = {}  # For each sequence that reads from a tier, how far that has got.

    @rule(
        stem=st.sampled_from(STEMS),
        length=st.sampled_from([1, 15, 16, 17, 32, 33, 48, 64]),
        max_tokens=st.integers(1, 45),
        salt=st.sampled_from([b"", b"", b"other"]),
        seed=st.integers(0, 2),
        owner=st.integers(0, 2),
        restores=st.booleans(),
    )
    def arrive(self, stem, length, max_tokens, salt, seed, owner, restores):
        sequence = Sequence(
            owner=owner,
            tokens=array("i", list(stem[:length])),
            num_prompt_tokens=length,
            max_length=length + max_tokens,
            end_tokens=frozenset(),
            sampling=Sampling(seed=seed),
            lease=make_lease(self.cache, salt, lambda: self.now),
        )
        self.open[sequence] = ExitStack()
        self.open[sequence].enter_context(sequence.lease)
        self.open[sequence].enter_context(self.scheduler.queue(sequence))
        if restores:
            sequence.lifecycle.process(Event.START_RESTORING)
            self.reads[sequence] = TierRead(sequence)

    @precondition(lambda self: self.open)
    @rule(which=index)
    def leave(self, which):
        self.end(pick(self.open, which))

    @precondition(lambda self: self.open)
    @rule(which=index)
    def pause_or_resume(self, which):
        if (sequence := pick(self.open, which)) not in self.reads:
            sequence.lifecycle.process(
                Event.RESUME if sequence.state is State.PAUSED else Event.PAUSE
            )

    @precondition(lambda self: self.reads)
    @rule(which=index, count=st.integers(1, 2))
    def move_a_read_on(self, which, count):
        read = self.reads[pick(self.reads, which)]
        if not read.move_on(self.model, count):
            self.end_read(read.sequence)

    @precondition(lambda self: self.reads)
    @rule(which=index, length=st.sampled_from([17, 33]), is_preempted=st.booleans())
    def overtake_a_read(self, which, length, is_preempted):
        """Another request computes the start of the same prompt, and the reply loses its seat."""
        self.run(1)
        sequence = pick(self.reads, which)
        if self.reads[sequence].unread is None:
            self.reads[sequence].move_on(self.model, 1)
        stem, salt = sequence.tokens, sequence.lease.namespace
        self.arrive(stem, min(length, len(stem)), 1, salt, 0, owner=3, restores=False)
        self.run(8)
        if is_preempted:
            self.scheduler._preempt(sequence)
        elif sequence.is_seated:
            sequence.lifecycle.process(Event.LOSE_SEAT)
        self.run(1)

    @precondition(lambda self: self.plan is None)
    @rule()
    def begin_step(self):
        self.plan = self.scheduler.plan(self.now)
        if self.plan is None:
            states = {sequence.state for sequence in self.open}
            assert State.RUNNING not in states
            assert State.RESTORING in states or not any(each.seeks_seat for each in self.open)
            return
        holders = Counter(block for each in self.open for block in each.lease.blocks)
        published = {node.block for node in self.cache._nodes.values()}
        assert self.plan.sequences
        for sequence, span in zip(self.plan.sequences, self.plan.step.spans, strict=True):
            assert sequence.state is State.RUNNING
            for block in span.blocks[span.start // BLOCK_TOKENS :]:
                assert holders[block] == 1
                assert block not in published

    @precondition(lambda self: self.plan is not None)
    @rule(fails=st.sampled_from([False] * 7 + [True]))
    def end_step(self, fails):
        plan, self.plan = self.plan, None
        plan.step.left[:] = bytes(fails or each.state is State.LEFT for each in plan.sequences)
        results = self.model.run(plan.step)
        if fails:
            self.scheduler.fail(plan, "it raised")
        else:
            self.scheduler.commit(plan, results, 0.01)
        assert len(plan.sequences) == 1 or all(
            each.state is not State.FAILED for each in plan.sequences
        )
        self.release_leavers()

    @precondition(lambda self: self.open and self.plan is None)
    @rule(which=index)
    def refuse_a_token(self, which):
        sequence = pick(self.open, which)
        sequence.grammar = FullGrammar()
        self.run(1)
        sequence.grammar = None
        if sequence.state is State.STUCK:
            sequence.lifecycle.process(Event.GRAMMAR_REPLACED)

    @precondition(lambda self: self.pair and self.plan is None)
    @rule(which=index, after=st.integers(0, 2), fails=st.booleans())
    def interrupt_the_draft_model(self, which, after, fails):
        """In the middle of a step, a reply leaves, or the draft model raises with a mess made."""
        countdown = iter(range(after, -99, -1))

        def before_step(model, step):
            if model is not self.pair.draft or next(countdown):
                return
            if fails:
                FakeModel.run(model, Step(step.spans, bytearray(b"\1" * len(step.spans))))
                raise MemoryError
            sequence = pick(plan.sequences, which)
            sequence.lifecycle.process(Event.LEAVE)
            step.left[plan.sequences.index(sequence)] = 1

        self.begin_step()
        if plan := self.plan:
            self.pair.before_step = before_step
            self.end_step(fails=False)
            self.pair.before_step = lambda model, step: None

    @rule(count=st.integers(1, 25))
    def run(self, count):
        if self.plan is not None:
            self.end_step(fails=False)
        for _ in range(count):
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

    def end_read(self, sequence):
        del self.reads[sequence]
        sequence.lifecycle.process(Event.END_RESTORING)

    def end(self, sequence):
        self.reads.pop(sequence, None)
        sequence.lifecycle.process(Event.LEAVE)
        if not (self.plan and sequence in self.plan.sequences):
            self.open.pop(sequence).close()
        self.release_leavers()

    def release_leavers(self):
        for sequence in list(self.open):
            is_gone = sequence.state in (State.LEFT, State.FAILED)
            if is_gone and not (self.plan and sequence in self.plan.sequences):
                self.open.pop(sequence).close()
        self.model.trim(self.pool.mark_trimmed(self.pool.total))  # Poisons what is free.

    def cached_blocks(self):
        return [node.block for node in self.cache._idle]

    def leased_blocks(self):
        return list({block for sequence in self.open for block in sequence.lease.blocks})

    @invariant()
    def every_block_is_in_one_state(self):
        free = [*self.pool._resident, *self.pool._trimmed]
        cached, leased = self.cached_blocks(), self.leased_blocks()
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
    def every_published_block_holds_its_own_tokens(self):
        for node in self.cache.nodes():
            assert self.served.blocks[node.block].tobytes() == node.key[1]

    @invariant()
    def the_draft_model_reads_only_what_it_has_computed(self):
        assert not (self.pair and self.pair.draft.misreads)

    @invariant()
    def every_reply_is_what_it_would_be_alone(self):
        assert sum(sequence.is_seated for sequence in self.open) <= self.max_running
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
        for read in list(self.reads.values()):
            while read.unread is not None and read.move_on(self.model, 1):
                self.every_published_block_holds_its_own_tokens()
            self.end_read(read.sequence)
        for sequence in self.open:
            if sequence.state is State.PAUSED:
                sequence.lifecycle.process(Event.RESUME)
        self.run(count=80 * len(self.open) + 1)
        self.every_reply_is_what_it_would_be_alone()
        self.the_draft_model_reads_only_what_it_has_computed()
        for sequence in list(self.open):
            assert sequence.finish_reason == "length"
            self.end(sequence)
        self.wait(TTL)
        assert self.pool.num_free == self.pool.total


class HybridMachine(Machine):
    blocks_per_state = 3

    def held_snapshots(self):
        leases = [sequence.lease for sequence in self.open]
        held = [each for lease in leases for each in [*lease._held, lease._provisional] if each]
        return Counter(held), Counter(lease._source for lease in leases)

    def cached_blocks(self):
        snapshots = [block for each in self.cache._idle_snapshots for block in each.blocks]
        return super().cached_blocks() + snapshots

    def leased_blocks(self):
        states = [block for sequence in self.open for block in sequence.lease.state]
        snapshots = [block for each in self.held_snapshots()[0] for block in each.blocks]
        return super().leased_blocks() + states + snapshots

    @invariant()
    def snapshots_count_their_holders_and_have_the_state_of_their_prefix(self):
        holders, readers = self.held_snapshots()
        for snapshot in {*holders, *self.cache._snapshots.values(), *self.cache._spare}:
            if snapshot.blocks:
                assert self.served.holds_state(snapshot.blocks, prefix_of(snapshot.node))
                assert (snapshot.holders, snapshot.readers) == (
                    holders[snapshot],
                    readers[snapshot],
                )
                assert (snapshot in self.cache._idle_snapshots) == (not snapshot.holders)
                assert (snapshot in self.cache._spare) == (
                    snapshot.holders and not snapshot.readers
                )

    @invariant()
    def every_cached_block_has_a_snapshot_at_or_below_it(self):
        useful = set()
        for node in self.cache._snapshots:
            while not isinstance(node, bytes):
                useful.add(node)
                node, _ = node.key
        assert self.cache._idle.keys() <= useful <= set(self.cache.nodes())
        assert self.cache._num_children == Counter(parent for parent, _ in self.cache._nodes)

    @invariant()
    def a_step_writes_only_to_the_states_of_its_own_replies(self):
        if self.plan is not None:
            for sequence, span in zip(self.plan.sequences, self.plan.step.spans, strict=True):
                assert span.state.target == sequence.lease.state
                assert len(span.state.source) == len(span.state.target) == self.blocks_per_state


def prefix_of(node):
    parent, tokens = node.key
    return (array("i") if isinstance(parent, bytes) else prefix_of(parent)) + array("i", tokens)


TestMachine, TestHybridMachine = Machine.TestCase, HybridMachine.TestCase
TestMachine.settings = TestHybridMachine.settings = settings(
    max_examples=200, stateful_step_count=50
)
