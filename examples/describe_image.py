"""Ask a model that can see about a picture on disk.

python examples/describe_image.py PICTURE [QUESTION]
"""

import sys
from pathlib import Path

import trio

import triolet

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


async def main(picture, question="Describe this picture."):
    # One view of the whole picture is quick. Leave max_image_tokens out to read small print.
    async with triolet.open_runtime(MODEL, max_image_tokens=64) as runtime:
        content = [{"type": "image", "image": Path(picture)}, question]
        messages = [{"role": "user", "content": content}]
        async with runtime.stream(messages, max_tokens=128, temperature=0) as stream:
            async for chunk in stream:
                print(chunk.text, end="", flush=True)
        print()


if len(sys.argv) not in (2, 3):
    sys.exit(__doc__)
trio.run(main, *sys.argv[1:])
