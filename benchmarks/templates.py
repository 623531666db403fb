"""Tries real chat templates: their calls, their thoughts, their grammars and ordinary histories.

    python -m benchmarks.templates path/to/llama.cpp/models/templates

It prints the table in ``docs/reference/templates.md``. No model or tokenizer is needed.
"""

import argparse
import statistics
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks._harness import Verdicts
from tests import chats
from triolet import InvalidRequestError
from triolet.model._text.templates._template import ChatTemplate

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
LEAST_ROUND_TRIPS = 50


def kind_of(template):
    form = template.reply_format.calls
    if template.is_fall_back:
        return "fall-back"
    if form.parameters:
        return {"": "tags", '"': "Python", "'": "Python"}.get(form.parameters.quote, "own quotes")
    return "JSON" if form.object_keys else "name, then JSON"


def thought_is_kept_apart(template):
    """Return None if the template doesn't write a thought before a call."""
    opening, text = chats.written_reply(
        template, [chats.PLAIN_CALL], reasoning_content="Let me see."
    )
    if "Let me see." not in text or not template.reply_format.thought:
        return None
    parses = (
        chats.parse(each, template.reply_format, opening=opening) for each in chats.cuts(text)
    )
    return all(thought == "Let me see." and len(found) == 1 for thought, _, found in parses)


def grammar_holds(template):
    """What it allows must be valid calls. It should allow one as the template writes it, too."""
    with suppress(AssertionError):
        chats.check_required_calls(template.reply_format, count=6)
        return chats.grammar_allows_own_call(template) or "respelled"
    return False


def history_faults(template):
    for name, messages in chats.HISTORIES.items():
        for tools in [], chats.TOOLS, chats.UNTIDY_TOOLS:
            try:
                if lost := chats.lost_words(template, messages, tools):
                    yield f"{name}: it drops {lost}"
            except InvalidRequestError as error:
                yield f"{name}: {error}"


def takes_a_question(template):
    with suppress(InvalidRequestError):
        return not chats.lost_words(template, [chats.USER], [])
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    files = sorted(parser.parse_args().folder.glob("*.jinja"), key=lambda file: file.name.lower())
    words = {True: "yes", False: "**no**", None: "", "respelled": "in another layout"}
    counts, seconds, not_for_chats, faults = Counter(), [], [], []
    print("| Template | Calls | Round trip | Grammar | Thought | Histories |")
    print("| --- | --- | --- | --- | --- | --- |")
    for file in files:
        start = time.process_time()
        template = ChatTemplate(file.read_text(), SPECIAL_TOKENS, ["</s>"])
        took = time.process_time() - start
        if not takes_a_question(template):
            not_for_chats.append(file.stem)
            continue
        seconds.append(took)
        writes_calls = not template.needs.calls_as_text
        row = {
            "round trip": chats.round_trips(template),
            "grammar": grammar_holds(template),
            "thought": thought_is_kept_apart(template),
            "histories": not (found := list(history_faults(template))),
        }
        faults += (f"{file.stem}: {each}" for each in dict.fromkeys(found))
        faults += (f"{file.stem}: {name}" for name, is_fine in row.items() if is_fine is False)
        counts["chat templates"] += 1
        counts["write calls"] += writes_calls
        counts["of those, round-trip"] += writes_calls and row["round trip"]
        counts["have the fall-back"] += template.is_fall_back
        kind = kind_of(template) + " †" * (not writes_calls and not template.is_fall_back)
        print(f"| {' | '.join([file.stem, kind, *map(words.get, row.values())])} |")
    print(f"\nOf {len(files)}: {dict(counts)}. These take no plain question: {not_for_chats}")
    print(
        f"Start-up took {statistics.median(seconds):.2f} s of CPU, and {max(seconds):.2f} at most"
    )
    with Verdicts() as check:
        check(counts["of those, round-trip"] >= LEAST_ROUND_TRIPS, "enough round trips")
        check(not faults, "\n".join([f"{len(faults)} faults", *faults]))


if __name__ == "__main__":
    main()
