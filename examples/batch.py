"""Label each line of a file, with a progress bar: ``python examples/batch.py FILE > out.jsonl``."""

import asyncio
import dataclasses
import json
import sys
from typing import Literal

from tqdm.asyncio import tqdm

import triolet.asyncio


@dataclasses.dataclass
class Label:
    sentiment: Literal["positive", "negative"]


async def label(runtime, review):
    question = f"Review: {review}\nIs the sentiment of this review positive or negative?"
    try:
        reply = await runtime.generate(
            [{"role": "user", "content": question}],
            json_schema=Label,
            temperature=0,
            max_tokens=64,
            wait_for_room=True,  # However many are started, none is refused for a full queue.
        )
        return {"review": review, **dataclasses.asdict(reply.parsed)}
    except triolet.TrioletError as error:  # One bad line must not end the job.
        return {"review": review, "error": str(error)}


async def main(reviews):
    async with triolet.asyncio.open_runtime("HuggingFaceTB/SmolLM2-135M-Instruct") as runtime:
        for row in await tqdm.gather(*(label(runtime, review) for review in reviews)):
            print(json.dumps(row))


if len(sys.argv) != 2:
    sys.exit(__doc__)
with open(sys.argv[1], encoding="utf-8-sig") as file:  # Windows may begin a file with a mark.
    reviews = [line.strip() for line in file if line.strip()]
asyncio.run(main(reviews))
