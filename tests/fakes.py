"""A model whose output depends on what is in its blocks, so that a wrong block changes the text."""

import math
import zlib
from array import array
from contextlib import asynccontextmanager
from functools import partial

import trio

from triolet._protocol import BLOCK_TOKENS, SpanResult
from triolet._settings import RuntimeSettings
from triolet.model._drafting._model import DraftedModel, DraftLimits
from triolet.model._drafting._states import NUM_STATES
from triolet.model._text.templates._images import number_images, take_marks
from triolet.model._text.templates._template import ChatTemplate
from triolet.runtime._budget._division import BudgetDivision
from triolet.runtime._runtime import Runtime

END = 256  # Below it, a token is a byte.
IMAGE = 0  # The token of a position that a tile fills.
POISON = -1
GARBLED = ord("?")


def next_token(history, sampling):
    """Mostly the letter after the last, so that drafts are often right, and now and then wrong."""
    if sampling.logit_bias:
        forced = [token for token, _ in sampling.logit_bias]
        return forced[(forced.index(history[-1]) + 1) % len(forced) if history[-1] in forced else 0]
    seed = sampling.seed % 2**32 if sampling.temperature else 0
    digest = zlib.crc32(array("i", history), seed)
    return 97 + (digest // 8 % 7 if digest % 8 == 0 else (history[-1] - 96) % 7)


def fake_logprob(history, token):
    return -(zlib.crc32(array("i", [*history, token])) % 1024) / 64


def expected_tokens(prompt, count, sampling):
    history = list(prompt)
    for _ in range(count):
        history.append(next_token(history, sampling))
    return history[len(prompt) :]


def read_inputs(span):
    """The span's tokens, with its embeddings in the place of those that it has one for."""
    inputs = span.tokens[:]
    for tile in span.media.tiles if span.media else ():
        for position in range(tile.start, min(tile.end, len(inputs))):
            inputs[position] = POISON
    for embedded in span.media.embedded if span.media else ():
        for position in range(embedded.start, min(embedded.end, len(inputs))):
            inputs[position] = int(embedded.values[position - embedded.start])
    return inputs


class FakeTokenizer:
    vocab_size = 257
    end_tokens = frozenset({END})
    template = ChatTemplate(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>",
        {},
        is_token=lambda text: text == "</think>",
        image_placeholder=chr(IMAGE),
    )
    reply_format = template.reply_format
    fill_in = None
    adds_space = False

    def encode(self, prompt, limit, allowance):
        text = prompt if isinstance(prompt, str) else self.template.render(prompt)
        text, numbers = take_marks(text)
        tokens = array("i", list(text.encode()))
        if numbers:
            number_images(tokens, IMAGE, numbers, prompt.num_images)
        return tokens if len(tokens) <= limit else None

    def token_bytes(self, token):
        return b"" if token == END else bytes([token])

    spell = token_bytes


class FakeModel:
    """A position's "keys and values" are its token, or its embedding if it is in an image.

    With *blocks_per_state* it is a hybrid, whose state is a checksum of the tokens so far. After a
    state that is wrong in any of its blocks, every draw is `GARBLED`.
    """

    block_bytes = 4 * BLOCK_TOKENS
    attention_break_even = 1000
    has_draft_model = False
    script = None  # If set, the text of every reply.
    nan_token = None  # If set, no draw after this token works.

    def __init__(self, num_blocks=64, max_step_tokens=32, max_step_draws=16, blocks_per_state=0):
        self.num_blocks, self.blocks_per_state = num_blocks, blocks_per_state
        self.max_step_tokens, self.max_step_draws = max_step_tokens, max_step_draws
        self.blocks = [array("i", [POISON] * BLOCK_TOKENS) for _ in range(num_blocks)]

    def run(self, step):
        assert sum(len(span.tokens) - span.start for span in step.spans) <= self.max_step_tokens
        assert sum(span.num_draws for span in step.spans) <= self.max_step_draws
        for span, left in zip(step.spans, step.left, strict=True):
            inputs = read_inputs(span)
            for position in range(span.start, len(span.tokens)):
                block, slot = divmod(position, BLOCK_TOKENS)
                self.blocks[span.blocks[block]][slot] = POISON if left else inputs[position]
        results = [self._draw(span) for span in step.spans]
        if self.blocks_per_state:
            return list(map(self._recur, step.spans, step.left, results))
        return results

    def trim(self, blocks):
        for block in blocks:
            self.blocks[block] = array("i", [POISON] * BLOCK_TOKENS)

    def read_block(self, block, into):
        into[:] = self.blocks[block].tobytes()

    def write_block(self, block, data):
        self.blocks[block] = array("i", bytes(data))

    def _draw(self, span):
        stored = array("i", b"".join(self.blocks[block] for block in span.blocks))
        ends = range(len(span.tokens) - span.num_draws + 1, len(span.tokens) + 1)
        drawn = [self.next_token(stored[:end], span) for end in ends]
        if self.nan_token in stored[: len(span.tokens)]:
            drawn = drawn[: sum(self.nan_token not in stored[:end] for end in ends)]
        scores = []
        if span.scoring:
            targets = [*span.scoring.known, *drawn[len(span.scoring.known) :]][: len(drawn)]
            for end, token in zip(ends, targets, strict=False):
                score = (token, fake_logprob(stored[:end], token))
                scores.append([score] * (1 + span.scoring.num_top))
        return SpanResult(drawn, scores, "NaN" if len(drawn) < span.num_draws else None)

    def holds_state(self, blocks, tokens):
        return [self.blocks[block] for block in blocks] == self.state_after(tokens)

    def state_after(self, tokens):
        checksums = (zlib.crc32(tokens, index) // 2 for index in range(self.blocks_per_state))
        return [array("i", [checksum] * BLOCK_TOKENS) for checksum in checksums]

    def _recur(self, span, left, result):
        """Write the span's new state, and return its result, garbled if the old state was wrong."""
        if span.start == len(span.tokens):
            return result
        is_right = not span.start or self.holds_state(span.state.source, span.tokens[: span.start])
        end = len(span.tokens) - span.num_drafted
        for drawn in result.tokens[span.num_draws - span.num_drafted - 1 :][: span.num_drafted]:
            if drawn != span.tokens[end]:
                break
            end += 1
        is_torn = left or result.error or not is_right
        state = self.state_after(array("i", [POISON]) if is_torn else span.tokens[:end])
        for block, piece in zip(span.state.target, state, strict=True):
            self.blocks[block] = piece
        return result if is_right else self._garble(span, result)

    def _garble(self, span, result):
        scores = [[(token, 0.0) for token, _ in score] for score in result.scores]
        return result._replace(tokens=[GARBLED] * len(result.tokens), scores=scores)

    def next_token(self, history, span):
        if self.script is None:
            return next_token(history, span.sampling)
        position = len(history) - span.num_prompt_tokens
        return self.script.encode()[position] if position < len(self.script.encode()) else END


class FakeDraftModel(FakeModel):
    """Guesses the letter after the last, unless a test gives it another way to guess."""

    def __init__(self, *sizes, **state):
        super().__init__(*sizes, **state)
        self.guess = lambda history, sampling: (97 + (history[-1] - 96) % 7, 0.9)
        self.misreads = []  # It can't raise these, since a draft model's errors are survived.

    def _draw(self, span):
        stored = array("i", b"".join(self.blocks[block] for block in span.blocks))
        if stored[: span.start] != span.tokens[: span.start]:
            self.misreads.append(span)
        if not span.num_draws:
            return SpanResult()
        token, confidence = self.guess(stored[: len(span.tokens)], span.sampling)
        return SpanResult([token], [[(token, math.log(confidence))]])

    def _garble(self, span, result):
        self.misreads.append(span)
        return result


class FakePair(DraftedModel):
    """A fake model with a fake draft model, whose steps take time on a clock of their own.

    Attributes:
        costs: For each of the two, the seconds that a step takes and that each row adds.
        steps: For each of the two, how many tokens each span of each step computed.
        before_step: It is called with the model that is about to run, and its step.
    """

    def __init__(
        self,
        num_blocks=64,
        *sizes,
        max_context=2**20,
        vocab_size=FakeTokenizer.vocab_size,
        blocks_per_state=(0, 0),
    ):
        self.served = FakeModel(num_blocks, *sizes, blocks_per_state=blocks_per_state[0])
        num_blocks += NUM_STATES * blocks_per_state[1]
        self.draft = FakeDraftModel(num_blocks, *sizes, blocks_per_state=blocks_per_state[1])
        self.costs = {self.served: (1, 0.03), self.draft: (0.1, 0.01)}
        self.steps = {self.served: [], self.draft: []}
        self.before_step = lambda model, step: None
        self.now = 0
        for model in self.costs:
            model.run = partial(self._run_timed, model, model.run)
        limits = DraftLimits(max_context=max_context, vocab_size=vocab_size)
        super().__init__(self.served, self.draft, limits, lambda: self.now)

    def _run_timed(self, model, run, step):
        self.before_step(model, step)
        self.steps[model].append([len(span.tokens) - span.start for span in step.spans])
        self.now += self.costs[model][0] + self.costs[model][1] * sum(self.steps[model][-1])
        return run(step)


class FakeWorker:
    """Takes its time on Trio's clock, which a thread could not."""

    def __init__(self, model=None, *, layers=2, seconds_per_layer=0.001):
        self.model = model or FakeModel()
        self.layers, self.seconds_per_layer = layers, seconds_per_layer
        self.layers_run = 0
        self.steps = []  # For each, how many tokens each span computed.
        self.trimmed = []
        self.fails = lambda step: False

    async def run(self, step, grammars):
        self.steps.append([len(span.tokens) - span.start for span in step.spans])
        try:
            for _ in range(self.layers):
                await trio.lowlevel.checkpoint_if_cancelled()
                if all(step.left):
                    break
                with trio.CancelScope(shield=True):
                    await trio.sleep(self.seconds_per_layer)
                self.layers_run += 1
        except trio.Cancelled:
            step.left[:] = b"\1" * len(step.left)
            raise
        if self.fails(step):
            raise MemoryError("no room for this step")
        return self.model.run(step)

    async def trim(self, blocks):
        self.trimmed += blocks
        self.model.trim(blocks)
        await trio.lowlevel.checkpoint()

    async def read_blocks(self, blocks, into):
        for block, view in zip(blocks, into, strict=True):
            self.model.read_block(block, view)
        await trio.lowlevel.checkpoint()

    async def write_blocks(self, blocks, data):
        for block, view in zip(blocks, data, strict=True):
            self.model.write_block(block, view)
        await trio.lowlevel.checkpoint()


@asynccontextmanager
async def open_fake_runtime(
    worker=None, *, max_context=1024, buffer_bytes=2**27, storage=None, encoders=None, **settings
):
    worker = worker or FakeWorker()
    model = worker.model
    runtime = Runtime(
        name="fake",
        model=model,
        worker=worker,
        tokenizer=FakeTokenizer(),
        defaults={},
        max_context=max_context,
        division=BudgetDivision(
            budget=2**30,
            resident=0,
            headroom=0,
            workspace=24 * 2**20,
            buffers=buffer_bytes,
            num_blocks=model.num_blocks,
            block_bytes=model.block_bytes,
            blocks_per_state=model.blocks_per_state,
        ),
        settings=RuntimeSettings(**settings),
        storage=storage,
        encoders=encoders,
    )
    async with runtime._running():
        yield runtime
