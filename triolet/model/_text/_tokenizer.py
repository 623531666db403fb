"""Text and chats to tokens, and tokens to bytes."""

from __future__ import annotations

import itertools
import logging
from array import array
from collections.abc import Iterable, Mapping, Sequence

import attrs
import tokenizers

from triolet._errors import InvalidRequestError
from triolet._protocol import UNLIMITED, Allowance, Chat, Constraint, Grammar, Ids, ReplyFormat
from triolet.model._text._builder import CHARACTER_BYTES
from triolet.model._text._controls import ControlGuard
from triolet.model._text._fill_in import find_fill_in
from triolet.model._text._vocabulary import Vocabulary
from triolet.model._text._windows import WindowedEncoder
from triolet.model._text.formats._known import ALWAYS_SHOWN, HERMES
from triolet.model._text.formats._writing import write_outline
from triolet.model._text.grammars._compiler import GrammarCompiler
from triolet.model._text.templates._images import Placeholder, number_images, take_marks
from triolet.model._text.templates._template import ChatTemplate

_logger = logging.getLogger("triolet")

TEMPLATE_COPIES = 2  # Of its input that a template may hold, as it trims, splits and adds strings.


class Tokenizer:
    """Puts the library's tokenizer, the chat template and the grammar compiler together."""

    def __init__(
        self,
        inner: tokenizers.Tokenizer,
        source: str | None,
        special_tokens: Mapping[str, str],
        vocab_size: int,
        end_tokens: frozenset[int],
        placeholder: Placeholder | None = None,
    ) -> None:
        """*source* is the chat template, which may use the *special_tokens* by name."""
        self.vocab_size = vocab_size
        self.end_tokens = end_tokens
        template = None
        if source is not None:
            ends = filter(None, map(inner.id_to_token, sorted(end_tokens)))
            template = ChatTemplate(
                source,
                special_tokens,
                list(ends),
                lambda text: inner.token_to_id(text) is not None,
                placeholder.text if placeholder else "",
            )
        self.reply_format = template.reply_format if template else ReplyFormat(calls=HERMES)
        self.fill_in = find_fill_in(inner, vocab_size)
        self._inner = inner
        self._template = template
        self._placeholder = placeholder
        self._controls = ControlGuard(inner)
        self._vocabulary = Vocabulary(
            inner, vocab_size, _find_markup(inner, self.reply_format) - end_tokens
        )
        self.adds_space = self._vocabulary.adds_space or bool(template and template.adds_space)
        # The start and end tokens that the tokenizer puts around any text.
        sample = inner.encode("a")
        own = [index for index, source in enumerate(sample.sequence_ids) if source is not None]
        self._before = sample.ids[: min(own, default=len(sample))]
        self._after = sample.ids[max(own, default=len(sample)) + 1 :]
        self._compiler = GrammarCompiler(
            self._vocabulary.token_bytes, end_tokens, self.reply_format
        )

    def log_format(self) -> None:
        """Tell the operator how tools will be offered to the model."""
        if self._template is None:
            return
        outline = " ".join(write_outline(self.reply_format.calls).split())
        if self._template.is_fall_back:
            _logger.info(
                "tool calls are in Triolet's fall-back format, since the chat template shows "
                "none, and the model may not have been trained on it: %s",
                outline,
            )
        else:
            _logger.info("tool calls are in the chat template's own format: %s", outline)
        if thought := self.reply_format.thought:
            _logger.info("thoughts are in %s ... %s", thought.opener.strip(), thought.closer)

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.token_bytes[token]

    def spell(self, token: int) -> bytes:
        return self._vocabulary.spell(token)

    def trial(self, constraint: Constraint, max_bytes: int) -> tuple[Sequence[str], bytes]:
        return self._compiler.trial(constraint, max_bytes)

    def compile(self, constraint: Constraint, max_states: int) -> Grammar:
        return self._compiler.compile(constraint, max_states)

    def encode(
        self, prompt: str | Chat, limit: int, allowance: Allowance = UNLIMITED
    ) -> Ids | None:
        if isinstance(prompt, str):
            if len(prompt) > limit * self._vocabulary.longest:
                return None
            body = WindowedEncoder(self._inner, prompt, "prompt", allowance)
            runs = itertools.chain([self._before], body, [self._after])
            return self._collect(runs, limit, "prompt", allowance)
        if self._template is None:
            raise InvalidRequestError(
                "this model has no chat template; send a plain prompt, use an instruct model, "
                "or pass --chat-template",
                "messages",
            )
        fields = self._controls.mark(attrs.asdict(prompt, recurse=False), allowance)
        if (length := _count_characters(fields, allowance)) > limit * self._vocabulary.longest:
            return None
        allowance.reserve(TEMPLATE_COPIES * CHARACTER_BYTES * length)
        text = self._template.render(Chat(**fields), allowance)
        numbers: list[int] = []
        if prompt.num_images:
            allowance.reserve(CHARACTER_BYTES * len(text))
            text, numbers = take_marks(text)
        tokens = self._collect(self._encode_chat(text, allowance), limit, "messages", allowance)
        if prompt.num_images and tokens is not None:
            assert self._placeholder is not None
            number_images(tokens, self._placeholder.token, numbers, prompt.num_images)
        return tokens

    def _encode_chat(self, text: str, allowance: Allowance) -> Iterable[Iterable[int]]:
        if (aliased := self._controls.for_twin(text, allowance)) is None:
            return WindowedEncoder(self._inner, text, "messages", allowance)
        runs = WindowedEncoder(self._controls.twin, aliased, "messages", allowance)
        return (map(self._controls.true_ids.get, run, run) for run in runs)

    def _collect(
        self, runs: Iterable[Iterable[int]], limit: int, param: str, allowance: Allowance
    ) -> Ids | None:
        tokens = array("i")
        for run in runs:
            more = array("i", run)
            if (highest := max(more, default=0)) >= self.vocab_size:
                name = self._inner.id_to_token(highest)
                message = f"the model has no embedding for the token {name!r}"
                raise InvalidRequestError(message, param)
            if len(tokens) + len(more) > limit:
                return None
            allowance.reserve(2 * more.itemsize * len(more))  # An array moves when it grows.
            tokens += more
        return tokens


def _find_markup(inner: tokenizers.Tokenizer, form: ReplyFormat) -> set[int]:
    """Return the added tokens that are part of a reply's markup."""
    markup = "\0".join([*ALWAYS_SHOWN, *form.markup()])
    added = inner.get_added_tokens_decoder()
    return {index for index, token in added.items() if token.content in markup}


def _count_characters(value: object, allowance: Allowance) -> int:
    allowance.pause()
    if isinstance(value, dict):
        return sum(_count_characters(each, allowance) for item in value.items() for each in item)
    if isinstance(value, list):
        return sum(_count_characters(each, allowance) for each in value)
    return len(value) if isinstance(value, str) else 0
