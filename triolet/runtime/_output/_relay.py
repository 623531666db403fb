"""One reply's tokens as chunks. No awaits: the relay task only carries what this makes."""

from __future__ import annotations

from collections.abc import Sequence as SequenceOf

from triolet._protocol import Tokenizer
from triolet.runtime._engine._sequence import FinishReason, Sequence
from triolet.runtime._input._continuation import TokenizedPrompt
from triolet.runtime._input._options import ReplyOptions
from triolet.runtime._output._calls import CallableTools
from triolet.runtime._output._markup import MarkupParser, Parsed
from triolet.runtime._output._scores import Logprob, Logprobs
from triolet.runtime._output._text import TextDecoder
from triolet.runtime._output._values import Chunk


class Relay:
    """Follows a sequence's new tokens, and makes a chunk whenever there is something to deliver."""

    def __init__(
        self,
        index: int,
        start: TokenizedPrompt,
        options: ReplyOptions,
        tokenizer: Tokenizer,
        sequence: Sequence,
        leader: Sequence,
    ) -> None:
        """The *leader* is the first reply to the same prompt, and has the prompt's scores."""
        self.start = start
        self.sequence = sequence
        self.first_position = self._position = self._sent = len(sequence.tokens)
        self._index = index
        self._prompt_scores = leader.scores if options.scores_prompt else None
        self._spell = tokenizer.spell
        self._silent_tokens = frozenset() if options.includes_stop else sequence.end_tokens
        self._decoder = TextDecoder(
            tokenizer.spell if options.spells_controls else tokenizer.token_bytes,
            options.stop,
            drops_space=start.is_new_message and tokenizer.adds_space,
            includes_stop=options.includes_stop,
            min_tokens=options.sampling.min_tokens,
        )
        self._parser = None
        form = tokenizer.reply_format
        if start.is_chat and (options.tool_names or form.thought or form.answer_openers):
            tools = CallableTools(options.tool_names, options.parameter_types, options.max_calls)
            seed = sequence.sampling.seed ^ hash(tuple(sequence.tokens[: start.num_prompt_tokens]))
            self._parser = MarkupParser(form, tools, start.opening, seed)
        for token in sequence.tokens[start.num_prompt_tokens :]:
            self._read(token, last=False)  # An earlier stream delivered all that isn't held back.

    @property
    def stop_string(self) -> str | None:
        return self._decoder.stopped_at

    def next_chunk(self) -> Chunk | None:
        """None until there are more tokens. Only a whole reply gets a last chunk."""
        sequence = self.sequence
        while self._position < len(sequence.tokens) or sequence.finish_reason:
            token = None
            if self._position < len(sequence.tokens):
                token = sequence.tokens[self._position]
                self._position += 1
            reason = sequence.finish_reason if self._position == len(sequence.tokens) else None
            parsed = self._read(None if token in self._silent_tokens else token, last=bool(reason))
            reason = self._finish_reason(reason)
            if reason or any(parsed):
                sent, self._sent = self._sent, self._position
                return Chunk(
                    text=parsed.text,
                    token_ids=tuple(sequence.tokens[sent : self._position]),
                    finish_reason=reason,
                    index=self._index,
                    reasoning=parsed.reasoning,
                    tool_calls=parsed.tool_calls,
                    logprobs=self.logprobs(sent, self._position),
                )
        return None

    def logprobs(self, start: int, end: int) -> SequenceOf[Logprob]:
        scores = self.sequence.scores
        return () if scores is None else Logprobs(scores, range(start, end), 0, self._spell)

    def prompt_logprobs(self) -> SequenceOf[Logprob]:
        if (scores := self._prompt_scores) is None:
            return ()
        positions = range(min(scores.end, self.start.num_prompt_tokens))
        return Logprobs(scores, positions, self.sequence.tokens[0], self._spell)

    def _read(self, token: int | None, *, last: bool) -> Parsed:
        text = self._decoder.feed(token, last=last)
        if self._parser is None:
            return Parsed(text)
        return self._parser.feed(text, last=last or self.stop_string is not None)

    def _finish_reason(self, reason: FinishReason | None) -> FinishReason | None:
        parser = self._parser
        if parser is not None and parser.has_all_calls:
            return "tool_calls"
        if self.stop_string is not None:
            reason = "stop"
        return "tool_calls" if reason == "stop" and parser and parser.has_whole_calls else reason
