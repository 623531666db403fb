"""Reservations, accounts and loans, in every order that Hypothesis can think of."""

from contextlib import ExitStack, suppress

import attrs
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from triolet import InvalidRequestError, OverloadedError
from triolet._units import MIB
from triolet.runtime._budget._buffers import Buffers

TOTAL = 16 * MIB
CONNECTION = 300_000
sizes = st.sampled_from([MIB // 8, MIB, 2 * MIB, 3 * MIB, 6 * MIB, 7 * MIB, 8 * MIB])
index = st.integers(0, 11)


@attrs.define(eq=False)
class Reply:
    """It needs a loan of each of these sizes in turn, and then it is whole."""

    needs: list
    held: ExitStack
    loan: object

    def move_on(self):
        if self.needs:
            self.loan.ask(self.needs.pop(0), "regex", lambda: None)
        else:
            self.held.close()
            self.loan = None


@attrs.define(eq=False)
class Request:
    held: ExitStack
    account: object
    replies: list

    @property
    def open_replies(self):
        return [reply for reply in self.replies if reply.loan is not None]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.buffers, self.requests = Buffers(TOTAL), []
        self.held = ExitStack()
        self.kept = self.held.enter_context(self.buffers.reserve(0, self.give_way))

    def give_way(self):
        assert self.buffers.used + self.buffers.yielding > TOTAL
        self.kept.resize(max(0, self.buffers.yielding - MIB))

    @rule(size=sizes)
    def keep_more(self, size):
        try:
            self.kept.resize(self.buffers.yielding + size)
        except OverloadedError:
            assert self.buffers.used + self.buffers.yielding + size > TOTAL

    @rule(
        body=st.sampled_from([1000, MIB, 7 * MIB]),
        size=sizes,
        needs=st.lists(st.lists(sizes, max_size=3).map(sorted), min_size=1, max_size=4),
    )
    def arrive(self, body, size, needs):
        was_idle = not self.requests
        try:
            with ExitStack() as held:
                for front_end in CONNECTION, body:
                    held.enter_context(self.buffers.reserve(front_end))
                account = held.enter_context(self.buffers.open_account())
                account.hold(size, "n")
                replies = []
                for each in needs:
                    own = held.enter_context(ExitStack())
                    replies.append(Reply(each, own, own.enter_context(account.open_loan())))
                self.requests.append(Request(held.pop_all(), account, replies))
        except InvalidRequestError:
            assert size > self.buffers.most
        except OverloadedError:
            assert not was_idle

    @precondition(lambda self: self.requests)
    @rule(which=index, reply=index)
    def compute(self, which, reply):
        request = self.requests[which % len(self.requests)]
        self.move_on(request, request.replies[reply % len(request.replies)])

    @precondition(lambda self: self.requests)
    @rule(which=index)
    def leave(self, which):
        self.end(self.requests[which % len(self.requests)])

    @rule()
    def compute_each(self):
        self.compute_all()

    def compute_all(self):
        """Return whether anything could happen."""
        pairs = [(request, reply) for request in self.requests for reply in request.open_replies]
        return sum(self.move_on(*pair) for pair in pairs) > 0

    def move_on(self, request, reply):
        if request not in self.requests or reply.loan is None:
            return False
        try:
            if reply.loan.wanted:
                reply.loan.give_up_if_deadlocked()
                return False
            reply.move_on()
            if not request.open_replies:
                request.account.finish()
        except OverloadedError:
            assert len(self.requests) > 1
            self.end(request)
        except InvalidRequestError:
            self.end(request)
        return True

    def end(self, request):
        self.requests.remove(request)
        request.held.close()

    @invariant()
    def the_count_adds_up_and_holds(self):
        accounts = [request.account for request in self.requests]
        for request in self.requests:
            assert request.account.lent_bytes == sum(it.loan.size for it in request.open_replies)
        held = [account.fixed_bytes + account.lent_bytes for account in accounts]
        assert sum(held) <= self.buffers.used <= TOTAL - self.buffers.yielding
        assert max(held, default=0) <= self.buffers.most

    def teardown(self):
        """With no newcomers every request ends, even if those that are whole never leave."""
        while self.compute_all():
            self.the_count_adds_up_and_holds()
        assert not any(request.open_replies for request in self.requests)
        for request in self.requests[:]:
            self.end(request)
        self.held.close()
        assert self.buffers.used == self.buffers.yielding == 0


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=300, stateful_step_count=30)


def test_newcomers_leave_room_for_a_request_that_waits():
    buffers, granted = Buffers(TOTAL), []
    with ExitStack() as others, buffers.open_account() as account, account.open_loan() as loan:
        with suppress(OverloadedError):
            while True:
                last = others.enter_context(ExitStack())
                last.enter_context(buffers.open_account()).hold(MIB, None)
        last.close()
        loan.ask(3 * MIB, None, lambda: granted.append(True))
        assert (granted, loan.is_deadlocked) == ([], False)
        with pytest.raises(OverloadedError), buffers.open_account():
            pass
        others.close()
        assert granted
