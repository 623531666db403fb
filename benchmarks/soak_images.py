"""A long run in which every request has a new picture, and 40% of the clients leave.

python -m benchmarks.soak_images tiny|real [--requests N] [--plot FILE]
"""

import argparse
import base64
import io
import json
import math
import random
import socket
import struct
import tempfile
from collections import Counter
from contextlib import contextmanager
from statistics import median

import attrs
import numpy as np
import trio
from PIL import Image

from benchmarks._harness import Verdicts, fetch, in_parallel
from benchmarks.soak import NUM_REPLAYS, Size, Users, plot, post_body, soak
from tests.servers import running_server
from tests.vision_checkpoints import save_vision_model

REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES = {
    # The tiny model's blocks are so small that they would expire before they filled the pool.
    "tiny": Size(5000, 8, "1088MiB", 0.1, 0, "--threads 1 --cache-size 2MiB", checkpoint="tiny"),
    "real": Size(200, 4, "1856MiB", 2, 0, "--max-image-tokens 64", checkpoint="real"),
}
WAYS = {"stay": 60, "close": 20, "reset": 6, "half-close": 6, "deadline": 8}
STAGES = ("upload", "check", "encoding", "reply")
# Each format with the mode of its pixels, its share of the pictures, and how it is saved.
FORMATS = [
    ("JPEG", "RGB", 40, {"quality": 90}),
    ("JPEG", "RGB", 5, {"progressive": True}),
    ("JPEG", "CMYK", 5, {}),
    ("PNG", "RGBA", 15, {"compress_level": 1}),
    ("PNG", "P", 5, {"compress_level": 1}),
    ("WEBP", "RGB", 15, {"method": 0}),
    ("GIF", "P", 5, {}),
    ("BMP", "RGB", 4, {}),
    ("TIFF", "RGB", 4, {"compression": "tiff_lzw"}),
]
PHONE_SHARE = 0.02  # These are JPEG files of 12 megapixels and about 4 MB.


def make_picture():
    """Return the data URL of a picture that no other request has."""
    [(format, mode, _, options)] = random.choices(FORMATS, [each[2] for each in FORMATS])
    size = [int(64 * 16 ** random.random()) for _ in "xy"]
    if random.random() < PHONE_SHARE:
        (format, mode, _, options), size = FORMATS[0], (4032, 3024)
    shape = size[1] // 12 + 1, size[0] // 12 + 1, 3
    colors = np.random.default_rng().integers(256, size=shape, dtype=np.uint8)
    image = Image.fromarray(colors).convert(mode).resize(size, Image.Resampling.NEAREST)
    (exif := Image.Exif())[0x0112] = random.randint(1, 8)  # The orientation.
    image.save(file := io.BytesIO(), format, exif=exif, **options)
    return f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


class UsersWithPictures(Users):
    def __init__(self, server, size):
        super().__init__(server, size)
        self._stages = Counter()

    async def run(self, num_requests):
        ways = [way for way, share in WAYS.items() for _ in range(share)]
        ways = (ways * (num_requests // 100 + 1))[: max(num_requests, 100)]
        await in_parallel(self._size.num_users, random.sample(ways, num_requests), self.visit)

    def check_growth(self, samples, num_pool_blocks, check):
        """A peak depends on which large pictures happen to meet, so this compares medians."""
        total = samples[-1].num_done
        second, last = (
            median(each.own for each in samples if start <= each.num_done / total < start + 0.25)
            for start in (0.25, 0.75)
        )
        check(
            last < 1.02 * second,
            f"own memory, second quarter {second:.1f} MiB, last {last:.1f}",
        )
        check(set(self._stages) == set(STAGES), f"clients left during {dict(self._stages)}")

    async def visit(self, way):
        image = {"type": "image_url", "image_url": await trio.to_thread.run_sync(make_picture)}
        body = {
            "messages": [{"role": "user", "content": [image, "What is this?"]}],
            "max_tokens": 1500,
            "ignore_eos": True,
            "stream": True,
        }
        with trio.fail_after(1800):
            await self._send(body, way)
        self.ways[way] += 1

    async def text_of(self, body):
        status, data = await fetch(self._server, post_body(body))
        if status != 200 or json.loads(data)["usage"]["completion_tokens"] != body["max_tokens"]:
            self.faults.append(data[:999])
            return None
        return json.loads(data)["choices"][0]["message"]["content"]

    async def _stay(self, body):
        body |= {"max_tokens": 8, "seed": random.getrandbits(32), "stream": False}
        text = await self.text_of(body)
        if random.random() < NUM_REPLAYS / max(0.6 * self._size.num_requests, 500):
            self.replies.append((body, text))

    async def _leave(self, body, way):
        """A reset that overtakes the request would leave the server nothing to log."""
        stage, request = random.choice(STAGES[2 * (way == "reset") :]), post_body(body)
        async with await trio.open_tcp_stream("127.0.0.1", self._server.port) as stream:
            await stream.send_all(request[: -100 if stage == "upload" else None])
            if stage in ("encoding", "reply"):
                await stream.receive_some()  # The headers come once the picture has been checked.
            seen = b""
            with trio.move_on_after(self._patience(stage)):
                while seen.count(b'"content"') < 3 and (more := await stream.receive_some()):
                    seen += more
            if way == "reset":
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            elif way == "half-close":
                await stream.send_eof()
                async for _ in stream:
                    pass
        self._stages[stage] += 1

    def _patience(self, stage):
        most = self._size.longest_timeout if stage == "encoding" else 0.02
        return math.inf if stage == "reply" else random.uniform(0, most)


@contextmanager
def checkpoint(name):
    """A model whose kernels are on disk, so that the compiler's memory is not measured."""
    with tempfile.TemporaryDirectory() as folder:
        model = save_vision_model("idefics3", folder).folder if name == "tiny" else REAL_MODEL
        with running_server(model):
            pass
        yield model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SIZES)
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--requests", type=int)
    arguments = parser.parse_args()
    size = SIZES[arguments.model]
    size = attrs.evolve(size, num_requests=arguments.requests or size.num_requests)
    with Verdicts() as check, checkpoint(size.checkpoint) as model:
        samples, budget = soak(model, size, check, UsersWithPictures)
        if arguments.plot:
            name = REAL_MODEL if model == REAL_MODEL else "a tiny checkpoint"
            plot(samples, budget, f"{samples[-1].num_done:,} pictures on {name}", arguments.plot)


if __name__ == "__main__":
    main()
