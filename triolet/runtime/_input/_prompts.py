"""A prompt and its options, checked, tokenized and sized."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

import attrs
import trio

from triolet._checks import check_integer, check_list, check_text, describe
from triolet._errors import InvalidRequestError, RequestTooLargeError
from triolet._protocol import Allowance, Chat, Ids, Message, Opening, Tokenizer
from triolet.runtime._budget._buffers import Account
from triolet.runtime._budget._division import REQUEST_BYTES, TOKEN_BYTES
from triolet.runtime._budget._workspace import Workspace
from triolet.runtime._images._parts import ImagePart
from triolet.runtime._images._placing import PromptImage
from triolet.runtime._images._reading import ImageReader
from triolet.runtime._input._constraints import after_opening
from triolet.runtime._input._continuation import Continuation, TokenizedPrompt
from triolet.runtime._input._messages import CHAT_OPTIONS, read_chat, rough_length
from triolet.runtime._input._options import MAX_CHOICES, ReplyOptions, read_reply_options
from triolet.runtime._input._parameter_types import read_parameter_types
from triolet.runtime._input._suffix import read_suffix
from triolet.runtime._input._trimming import Trimming
from triolet.runtime._input._typed import read_types

OnePrompt: TypeAlias = str | Sequence[int] | Sequence[Message]
Prompt: TypeAlias = OnePrompt | Sequence[OnePrompt]

BEYOND_CONTEXT = 32_768  # How many more tokens may be counted or spelled than can be computed.
OPENING_TOKENS = 128  # At the end of a chat, which show whether a thought has been opened.
SECONDS_PER_CHARACTER = 1e-6  # Roughly, to put short prompts before long ones.


@attrs.frozen
class PromptReader:
    """Turns what a caller sent into a `Continuation`, and refuses what could never fit."""

    _tokenizer: Tokenizer
    _defaults: Mapping[str, Any]
    _max_context: int
    _pool_tokens: int
    _workspace: Workspace
    _images: ImageReader

    @property
    def capacity(self) -> int:
        return min(self._max_context, self._pool_tokens)

    async def read(
        self, prompt: Prompt | Continuation, options: Mapping[str, Any], account: Account
    ) -> Continuation:
        """Also have *account* hold all that the request will need, apart from its grammars."""
        if isinstance(prompt, Continuation):
            for name in options:
                raise InvalidRequestError(f"a continuation already settles {name}", name)
            return await self._adopt(prompt, account)

        options, types = await read_types(options, self._workspace)
        reply = read_reply_options({**self._defaults, **options}, self._tokenizer.vocab_size)
        reply = attrs.evolve(reply, types=types)
        if (suffix := read_suffix(options, self._tokenizer)) and not reply.ignore_eos:
            reply = attrs.evolve(reply, stop_tokens=reply.stop_tokens | suffix.format.end_tokens)
        is_several = _is_list(prompt) and bool(prompt) and isinstance(prompt[0], str | list | tuple)
        prompts = cast(Sequence[OnePrompt], prompt if is_several else [prompt])
        if (count := len(prompts) * reply.num_choices) > MAX_CHOICES:
            message = f"the request asks for {count} replies, and the limit is {MAX_CHOICES}"
            raise InvalidRequestError(message, "prompt")
        if reply.tool_names and self._tokenizer.reply_format.calls.needs_types:
            seconds = SECONDS_PER_CHARACTER * rough_length((), options)
            found = await self._workspace.run(
                partial(read_parameter_types, options), "tools", seconds
            )
            reply = attrs.evolve(reply, parameter_types=found)
        starts = []
        for each in prompts:
            starts.append(await self._start(each, options, account))
            account.hold(self._size(starts, reply), "n" if reply.num_choices > 1 else "max_tokens")
            await trio.lowlevel.checkpoint()
        for start in (each for each in starts if each.images):
            await self._images.check_pixels(array("i", start.tokens), start.images, reply.namespace)
        if reply.constraint:
            constraint = after_opening(reply.constraint, starts[0].opening, options)
            reply = attrs.evolve(reply, constraint=constraint)
        return Continuation(tuple(starts), reply)

    async def tokenize(self, prompt: object, options: Mapping[str, Any]) -> list[int]:
        options, _ = await read_types(options, self._workspace)
        limit = self.capacity + BEYOND_CONTEXT
        tokens, parts = await self._encode(prompt, options, limit)
        if tokens is not None and parts:
            tokens = await self._images.expand(tokens, parts)
        if tokens is None or len(tokens) > limit:
            param = "prompt" if isinstance(prompt, str) else "messages"
            raise RequestTooLargeError(f"the text has more than {limit} tokens", param)
        return tokens.tolist()

    def detokenize(self, token_ids: object) -> str:
        listed = list(token_ids) if isinstance(token_ids, array) else token_ids
        tokens = self._ids("tokens", check_list("tokens", listed, self.capacity + BEYOND_CONTEXT))
        return b"".join(map(self._tokenizer.spell, tokens)).decode(errors="replace")

    async def _adopt(self, point: Continuation, account: Account) -> Continuation:
        """Check all that depends on the model, since a continuation may be another runtime's."""
        for start in point._prompts:
            self._check_length(len(self._ids("prompt", array("i", start.tokens))), "prompt")
        self._ids("logit_bias", point._options.sampling.bias_arrays[0])
        self._ids("stop_token_ids", list(point._options.stop_tokens))
        account.hold(self._size(point._prompts, point._options), "prompt")
        for start in point._prompts:
            await self._images.check_origin(start.images)
        return point

    async def _start(
        self, prompt: object, options: Mapping[str, Any], account: Account
    ) -> TokenizedPrompt:
        if not (isinstance(prompt, str) or _is_list(prompt)):
            message = f"the prompt must be text, token ids or messages, not {describe(prompt)}"
            raise InvalidRequestError(message, "prompt")
        given = cast(Sequence[Any], prompt)
        is_chat = bool(given) and isinstance(given[0], Mapping)
        for name in () if is_chat else filter(options.get, CHAT_OPTIONS):
            raise InvalidRequestError(f"{name} needs messages, and not a plain prompt", name)
        if options.get("suffix") and not isinstance(prompt, str):
            raise InvalidRequestError("suffix needs a prompt that is text", "suffix")
        ids = None
        images: tuple[PromptImage, ...] = ()
        if is_chat or isinstance(prompt, str):
            ids, parts = await self._encode(prompt, options, self.capacity)
            if ids is not None and parts:
                ids, images = await self._images.place(ids, parts, self.capacity, account)
            num_tokens = None if ids is None else len(ids)
            self._check_length(num_tokens, "messages" if is_chat else "prompt")
        if ids is None:
            num_kept = Trimming.read(options, self.capacity, is_text=False).num_kept
            given = given if num_kept is None else given[-num_kept:]
            self._check_length(len(given), "prompt")
            ids = self._ids("prompt", given)
        is_new, opening = is_chat and not options.get("continue_final_message"), Opening.IN_ANSWER
        if is_chat:
            end = b"".join(map(self._tokenizer.spell, ids[-OPENING_TOKENS:])).decode(
                errors="ignore"
            )
            opening = self._tokenizer.reply_format.opening_after(end, is_new_message=is_new)
        return TokenizedPrompt(ids.tobytes(), len(ids), is_chat, is_new, opening, images)

    async def _encode(
        self, prompt: object, options: Mapping[str, Any], limit: int
    ) -> tuple[Ids | None, list[ImagePart]]:
        """Return the tokens, or None if there are more than *limit*. Each image is still one."""
        trimming = Trimming.read(options, self.capacity, is_text=isinstance(prompt, str))
        suffix = read_suffix(options, self._tokenizer)

        def read(allowance: Allowance) -> tuple[str | Chat, list[ImagePart]]:
            if not isinstance(prompt, str):
                return read_chat(prompt, options, allowance)
            text = check_text("prompt", prompt)
            return suffix.around(text, allowance) if suffix else text, []

        def encode(allowance: Allowance) -> tuple[Ids | None, list[ImagePart]]:
            try:
                checked, parts = read(allowance)
                if parts:
                    self._images.check_can_see(parts[0].param)
                    trimming.check_keeps_all()
                ids = self._tokenizer.encode(checked, trimming.limit_before(limit), allowance)
            except RecursionError:
                message = "a value in the messages or tools is nested too deeply"
                raise InvalidRequestError(message, "messages") from None
            return None if ids is None else trimming.apply(ids, self._tokenizer, allowance), parts

        param = "prompt" if isinstance(prompt, str) else "messages"
        seconds = SECONDS_PER_CHARACTER * rough_length(prompt, options)
        return await self._workspace.run(encode, param, seconds)

    def _ids(self, name: str, ids: Sequence[Any]) -> Ids:
        last = self._tokenizer.vocab_size - 1
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= last:
            return array("i", ids)
        what = f"a token id in {name}"
        return array("i", (check_integer(name, token, 0, last, what=what) for token in ids))

    def _size(self, starts: Sequence[TokenizedPrompt], reply: ReplyOptions) -> int:
        num_new = self.capacity if reply.max_tokens is None else reply.max_tokens
        num_tokens = sum(min(start.num_prompt_tokens + num_new, self.capacity) for start in starts)
        score_bytes = 0 if reply.num_top_logprobs is None else 9 * (1 + reply.num_top_logprobs)
        each = len(starts) * REQUEST_BYTES + num_tokens * (TOKEN_BYTES + score_bytes)
        files = sum(start.image_bytes for start in starts)
        return reply.size_bytes + files + reply.num_choices * each

    def _check_length(self, num_tokens: int | None, param: str) -> None:
        if num_tokens == 0:
            raise InvalidRequestError("the prompt is empty: it has no tokens", param)
        if num_tokens is not None and num_tokens < self.capacity:
            return
        advice = "shorten the prompt"
        if self._pool_tokens < self._max_context:
            advice += (
                ", or raise --memory-budget (memory_budget= in Python), which leaves KV room for "
                f"only that many of the model's {self._max_context}"
            )
        # Clients know these first words, and shorten their history when they see them.
        raise RequestTooLargeError(
            f"This model's maximum context length is {self.capacity} tokens, reply included, but "
            f"the prompt has {num_tokens or f'more than {self.capacity}'} tokens; {advice}",
            param,
        )


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)
