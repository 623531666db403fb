"""What speculation gains one user, on the same prompts and by turns, so that drift cancels out.

Without a draft model, it checks that prompt lookup costs nothing where it can't help:

    python -m benchmarks.speculation

With one, it checks the gain on everyday questions:

    python -m benchmarks.speculation HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8 \\
        --draft-model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import itertools
import time
from statistics import median

import trio

import triolet
from benchmarks._harness import QUESTIONS, Verdicts
from tests.checkpoints import REAL_MODEL
from triolet._cli._bench._workloads import words

REPLY_TOKENS = 96
KINDS = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.8}}
LOOKUP_TARGETS = {"greedy": 0.97, "sampled": 0.97}
DRAFT_MODEL_TARGETS = {"greedy": 1.5, "sampled": 1.25}  # For a draft model a tenth of the size.


async def timed(runtime, question, options):
    """Return the seconds that a reply took, those until its first token, and its tokens."""
    messages, started = [{"role": "user", "content": question}], time.perf_counter()
    async with runtime.stream(
        messages, max_tokens=REPLY_TOKENS, ignore_eos=True, **options
    ) as stream:
        times = [time.perf_counter() - started async for _ in stream]
    return times[-1], times[0], stream.choice(0).token_ids


async def compare(check, plain, speculating, kind, questions, target):
    gains, delays, num_same = [], [], 0
    before = speculating.statistics().tokens
    for seed, question in enumerate(questions):
        order = (plain, speculating) if seed % 2 else (speculating, plain)
        runs = {each: await timed(each, question, KINDS[kind] | {"seed": seed}) for each in order}
        (whole, first, tokens), (new_whole, new_first, new_tokens) = runs[plain], runs[speculating]
        gains.append(whole / new_whole)
        delays.append(new_first / first)
        num_same += tokens == new_tokens
    after = speculating.statistics().tokens
    spread = f"{min(gains):.2f} to {max(gains):.2f}"
    check(median(gains) >= target, f"{kind}: {median(gains):.2f} of plain speed ({spread})")
    check(
        num_same == len(questions), f"{kind}: {num_same} of {len(questions)} replies are the same"
    )
    drafted, accepted = after.drafted - before.drafted, after.accepted - before.accepted
    generated = after.generated - before.generated
    print(
        f"       {kind}: {generated / (generated - accepted):.2f} tokens a step, {accepted} of "
        f"{drafted} drafted tokens accepted, first token in {median(delays):.2f} of the time"
    )


async def main(check, args):
    settings = {"quantize": args.quantize, "threads": args.threads}
    async with (
        triolet.open_runtime(args.model, no_speculate=True, **settings) as plain,
        triolet.open_runtime(args.model, draft_model=args.draft_model, **settings) as speculating,
    ):
        for kind in KINDS:
            if args.draft_model:
                questions, targets = itertools.cycle(QUESTIONS), DRAFT_MODEL_TARGETS
            else:
                questions = (f"Write a long story about: {words(8)}" for _ in itertools.count())
                targets = LOOKUP_TARGETS
            questions = list(itertools.islice(questions, args.rounds))
            await compare(check, plain, speculating, kind, questions, targets[kind])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default=REAL_MODEL)
    parser.add_argument("--draft-model")
    parser.add_argument("--quantize")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=16)
    with Verdicts() as check:
        trio.run(main, check, parser.parse_args())
