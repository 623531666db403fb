"""Grammars that a client writes, in GBNF and in Lark's notation."""

import gc

import pytest

import triolet
from tests.chats import accepts
from tests.templates import format_of
from triolet._protocol import Constraint


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('# Plurals.\nroot ::= word "s"\nword ::= [a-z]+', "glasses", "glass!"),
        ('root ::= "(" root ")" | inner-part\ninner-part ::= [0-9]{1,2}', "((12))", "((12)"),
        ('start: NAME "=" /[0-9]+/\nNAME: "a" | "b"', "b=10", "c=10"),
    ],
)
def test_a_reply_fits_the_grammar(grammar, good, bad):
    assert accepts(format_of("Python"), Constraint(grammar=grammar), good)
    assert not accepts(format_of("Python"), Constraint(grammar=grammar), bad)


def test_a_recursive_grammar_leaves_no_cycle():
    form, constraint = format_of("Python"), Constraint(grammar='root ::= "a" root | "b"')
    gc.collect()
    gc.disable()
    try:
        assert accepts(form, constraint, "aab")
        assert not [each for each in gc.get_objects() if type(each).__name__ == "RuleRefNode"]
    finally:
        gc.enable()


BAD = [
    ("root ::= missing", "not valid GBNF: Rule 'missing' not found"),
    ("root ::= " + "(" * 9000, "not valid GBNF"),
    ("start: missing", 'unknown name: "missing"'),
    ('answer ::= "a"', "needs a rule to start from"),
    ("start: " + "a" * 70_000, "the limit is 65536"),
    # The token is beyond the trial's usual vocabulary, and must not hide what follows it.
    ("start: <[300]> /" + "a?" * 20_000 + "/", "too deep or too complex"),
]


async def test_a_runtime_tries_a_grammar_and_then_follows_it(tiny_checkpoint):
    async with triolet.open_runtime(tiny_checkpoint, threads=1) as runtime:
        reply = await runtime.generate("Hi", grammar='root ::= "yes" | "no"')
        assert (reply.text in ("yes", "no"), reply.finish_reason) == (True, "stop")
        for grammar, cause in BAD:
            with pytest.raises(triolet.InvalidRequestError, match=cause) as caught:
                await runtime.generate("Hi", grammar=grammar)
            assert caught.value.param == "grammar"
        assert runtime.statistics().memory.reserved_bytes == 0
