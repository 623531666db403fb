"""What towers and their preprocessing really take, in a process that is set up as a server's is."""

import gc
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

MIB = 2**20
# These are wide enough, and their images large enough, for a pass to take tens of megabytes.
QWEN = {"depth": 2, "num_heads": 4, "patch_size": 14}
WIDE = QWEN | {"hidden_size": 288, "intermediate_size": 800, "out_hidden_size": 48}
SIGLIP = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}
QWEN_PIXELS = {"patch_size": 14, "min_pixels": 28 * 28, "max_pixels": 28 * 28 * 600}
CHANGES = {
    "idefics3": (
        SIGLIP | {"num_attention_heads": 4, "image_size": 512, "patch_size": 16},
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
    ),
    "qwen2_5_vl": (WIDE | {"window_size": 112, "fullatt_block_indexes": [1]}, QWEN_PIXELS),
    "qwen3_5": (WIDE | {"depth": 1, "num_position_embeddings": 36}, QWEN_PIXELS),
}


class Counting(list):
    reserve = list.append

    def pause(self):
        pass


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder):
    """Yield what was taken, its bound, and a label. This runs in a process of its own."""
    from triolet._system._process import prepare_process

    prepare_process()
    import numpy as np
    from PIL import Image

    from triolet._system._memory import trim_heap
    from triolet.model._backends._provider import Compute
    from triolet.model._encoders.vision._loading import open_tower
    from triolet.model._encoders.vision.towers._family import Pixels
    from triolet.model._sources._checkpoint import open_checkpoint

    def peak(function, *arguments):
        trim_heap()
        Path("/proc/self/clear_refs").write_text("5")
        before, result = status("VmRSS"), function(*arguments)
        return status("VmHWM") - before, result

    def load(model_type, dtype):
        compute = Compute(device="cpu", dtype=dtype, threads=2)
        opened = open_tower(open_checkpoint(f"{folder}/{model_type}"), compute, 2048)
        return opened.load(Counting().pause)

    def bitmap(*size):
        Image.new("RGB", size, "teal").save(data := io.BytesIO(), "BMP")
        return data.getvalue()

    gc.disable()
    for model_type in CHANGES:
        vision, exact = load(model_type, "auto"), load(model_type, "float32")
        for size in (3000, 3000), (40, 8000), (1, 1):
            file, reserved = vision.open(bitmap(*size), "it", Counting()), Counting()
            taken, items = peak(vision.cut, file, "it", reserved)
            yield taken, sum(reserved), f"{model_type}: cutting {size}"
            yield sum(reserved), vision.chore_bytes, f"{model_type}: reserving for {size}"
            held = sum(it.values.nbytes for it in items) + 4 * 48 * len(items[0])
            yield held, vision.image_bytes, f"{model_type}: the items of {size}"
            for dtype, each in ("auto", vision), ("float32", exact):
                taken, _ = peak(each.tower.encode, items[:1], reserved.pause)
                yield taken, each.tower.pass_bytes(len(items[0])), f"{model_type}: {dtype} {size}"

    def encode_shapes(shapes):
        for rows, columns in shapes:
            pixels = Pixels(np.zeros((28 * rows, 28 * columns, 3), np.uint8), rows * columns)
            vision.tower.encode([pixels], reserved.pause)
        trim_heap()
        return status("VmRSS")

    settled = encode_shapes([(3, 24)])
    grown = encode_shapes((rows, columns) for rows in range(1, 4) for columns in range(1, 25))
    yield grown - settled, MIB, "growth with new shapes"


def test_bounds_hold_and_nothing_grows_with_new_shapes(tmp_path, monkeypatch):
    from tests import vision_checkpoints as tiny

    for model_type, (tower, pixels) in CHANGES.items():
        changed = tiny.VISION_MODELS[model_type] | {"vision_config": tower}
        monkeypatch.setitem(tiny.VISION_MODELS, model_type, changed)
        monkeypatch.setattr(
            tiny, "QWEN_PIXELS" if "qwen" in model_type else "IDEFICS_PIXELS", pixels
        )
        tiny.save_vision_model(model_type, tmp_path / model_type)
    command = [sys.executable, "-m", __name__, tmp_path]
    results = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3]))
    assert [each for each in results if each[0] > each[1]] == []
    assert max(taken / bound for taken, bound, label in results if "float32" in label) > 0.4


if __name__ == "__main__":
    print(json.dumps(list(measure(sys.argv[1]))))
