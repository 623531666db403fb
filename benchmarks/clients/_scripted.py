"""``triolet``, with a model whose replies follow a script, for prompts too long to wait for.

Everything else is real: SmolLM3's tokenizer and template, the cache, and a tiny random model that
computes every token. Only what that model draws is replaced.
"""

import functools
import json
import os
import re
import shutil
import sys
import time
from array import array

import huggingface_hub
import tokenizers

from tests.checkpoints import make_tiny_checkpoint
from triolet._cli import main
from triolet._open import _decoder

MODEL = "HuggingFaceTB/SmolLM3-3B"
END_TOKEN = 128012
ENDLESS_TASK = "Without any tool, write a story of two thousand words about a lighthouse."
DELAY_VARIABLE = "SCRIPTED_DELAY"

# The model calls each of these tools that its prompt describes.
CALLS = {
    "get_weather": {"city": "Paris"},
    "exec_command": {"cmd": "cat weather.txt"},  # Codex's.
    "goals__get_goal": {},  # One of Codex's, in a namespace.
    "Bash": {"command": "cat weather.txt"},  # Claude Code's.
    "bash": {"command": "cat weather.txt", "description": "Read the weather"},  # opencode's.
}


def make_checkpoint(folder):
    sizes = {"vocab_size": 128256, "max_position_embeddings": 32768}
    folder = make_tiny_checkpoint(folder, **sizes, bos_token_id=None, eos_token_id=END_TOKEN)
    names = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
    for name in (*names, "chat_template.jinja"):
        shutil.copyfile(huggingface_hub.hf_hub_download(MODEL, name), folder / name)
    return folder


def reply_to(prompt):
    if ENDLESS_TASK in prompt:
        return "The lamp turned. " * 5000
    thought = "" if prompt.rstrip().endswith("</think>") else "<think>\nLet me see.\n</think>\n"
    if found := re.search(r"It is [\d.]+ degrees", prompt):
        return f"{thought}{found[0]}."
    calls = [
        f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        for name, arguments in CALLS.items()
        if re.search(rf"""name["']: ["']{name}["']""", prompt)
    ]
    return f"{thought}I will look.{''.join(calls)}"


class ScriptedModel:
    def __init__(self, model, tokenizer):
        self._model, self._tokenizer = model, tokenizer
        self._script = functools.lru_cache(8)(self._write)

    def __getattr__(self, name):
        return getattr(self._model, name)

    def run(self, step):
        results = self._model.run(step)
        return [self._follow(*pair) for pair in zip(step.spans, results, strict=True)]

    def _follow(self, span, result):
        if not result.tokens:
            return result
        script = self._script(span.tokens[: span.num_prompt_tokens].tobytes())
        end = len(span.tokens) - span.num_prompt_tokens + 1
        places = range(end - span.num_draws, end)
        return result._replace(tokens=[script[i] if i < len(script) else END_TOKEN for i in places])

    def _write(self, prompt):
        text = reply_to(self._tokenizer.decode(array("i", prompt), skip_special_tokens=False))
        if "<tool_call>" in text:  # As if the first prompt took this long.
            time.sleep(float(os.environ.get(DELAY_VARIABLE, 0)))
        return self._tokenizer.encode(text, add_special_tokens=False).ids


if __name__ == "__main__":
    _, _, folder, *_ = sys.argv
    tokenizer, worker = (
        tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json"),
        _decoder.ThreadWorker,
    )
    _decoder.ThreadWorker = lambda thread, model: worker(thread, ScriptedModel(model, tokenizer))
    main()
