"""A GGUF file as the model of a whole runtime."""

import subprocess
import sys

import triolet
from tests.checkpoints import make_tiny_checkpoint
from tests.gguf_conversion import convert
from tests.gguf_files import write_gguf
from tests.runtime.cache.tiers.test_format import identify

START = """
import sys, trio, triolet

async def main():
    async with triolet.open_runtime(sys.argv[1], backend="cpu", threads=1) as runtime:
        await runtime.generate("a", max_tokens=1)
        print({"torch", "transformers", "huggingface_hub"} & sys.modules.keys())
        print(sys.argv[1] in open("/proc/self/maps").read())

trio.run(main)
"""


async def test_the_file_alone_gives_the_replies_of_its_checkpoint(tmp_path):
    folder = make_tiny_checkpoint(tmp_path / "model")
    replies = []
    for model in folder, write_gguf(tmp_path / "no suffix", *convert(folder)):
        async with triolet.open_runtime(model, threads=1) as runtime:
            messages = [{"role": "user", "content": "Say 12 words."}]
            replies.append(await runtime.generate(messages, max_tokens=12, seed=1))
    assert replies[0].text == replies[1].text != ""


def test_it_starts_without_heavy_imports_and_maps_nothing(folder, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", *convert(folder))
    result = subprocess.run([sys.executable, "-c", START, path], capture_output=True, text=True)
    assert result.stdout == "set()\nFalse\n", result.stderr


def test_the_identity_of_blocks_covers_every_shard_but_not_the_path(folder, tmp_path):
    """The last norm is in the last shard, and changes neither the config nor the sample."""
    metadata, tensors = convert(folder)
    last = tensors.pop("output_norm.weight")
    first, same, other = (
        identify(
            write_gguf(tmp_path / name, metadata, tensors | {"output_norm.weight": norm}, "F32", 7)
        )
        for name, norm in [("a.gguf", last), ("b.gguf", last), ("c.gguf", 2 * last)]
    )
    assert first == same != other
