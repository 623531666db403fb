"""The stored format is a promise. A change that fails here needs a new version number."""

import hashlib
import json
import re
import shutil
import struct
from contextlib import closing
from types import SimpleNamespace

import attrs
import pytest
import xxhash

from tests.checkpoints import REAL_MODEL
from tests.fake_vision import FakeTile, FakeVision, open_seeing_runtime
from tests.fakes import FakeWorker
from tests.runtime.cache.tiers.parts import IDENTITY, open_tiered, stored_files
from tests.runtime.images.test_forms import user
from triolet._settings import RuntimeSettings
from triolet.model import _identity
from triolet.model._backends.cpu import _layout, _provider
from triolet.model._load import Compute, load_model
from triolet.model._native import _jit
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.runtime._cache.tiers._tiers import open_storage

STORED = {
    "0001020304050607-d6fa2edb05727e93c72cc530482fd6520ed6289005577275693b83bfcd7a375b": (
        "544b56314c7f0765663489963c087f493b6e5561"
    ),
    "0001020304050607-bbc25f3bcccf53e667f918e0de7de0cf70c63f43d42bbd2f9d1b6c9191bde591": (
        "544b56316fb8ae4421645a0ba91aef4aa642352d"
    ),
}


def documented_entry(digest, data):
    key = f"{IDENTITY[:8].hex()}-{hashlib.sha256(b'TKV1' + IDENTITY + digest).hexdigest()}"
    return key, b"TKV1" + xxhash.xxh3_128_digest(key.encode() + data) + data


def documented(salt, tokens, marks=None, tail=None):
    """The keys and values as the docs define them. The fake model's block is its tokens."""
    digest = hashlib.sha256(salt.encode()).digest()
    for start in range(0, len(tokens), 16):
        block = struct.pack("<16i", *tokens[start : start + 16])
        digest = hashlib.sha256(digest + block + (marks or {}).get(start // 16, b"")).digest()
        yield documented_entry(digest, block)
    if tail:
        yield documented_entry(hashlib.sha256(digest + b"tail").digest(), tail.ljust(64, b"\0"))


async def test_both_tiers_hold_exactly_the_promised_bytes(tmp_path, valkey):
    blocks = struct.pack("<16i", *range(16)), struct.pack("<16i", *range(16, 32))
    promised = {
        key: bytes.fromhex(header) + block
        for (key, header), block in zip(STORED.items(), blocks, strict=True)
    }
    assert dict(documented("tenant", range(32))) == promised

    async with open_tiered(cache_dir=tmp_path, cache_url=valkey.url) as runtime:
        await runtime.generate(list(range(33)), max_tokens=1, cache_salt="tenant")
    assert {path.name: path.read_bytes() for path in stored_files(tmp_path)} == promised
    assert {key.decode(): valkey.client.get(key) for key in valkey.client.scan_iter()} == {
        f"triolet-kv-1:{key}": value for key, value in promised.items()
    }


async def test_an_image_marks_the_block_in_which_it_starts_and_leaves_a_tail(tmp_path):
    vision, worker = FakeVision(identity=b"tower"), FakeWorker(seconds_per_layer=0)
    image = b"2 tiles"
    messages = user("Look at this one:", image)
    settings = RuntimeSettings(cache_dir=tmp_path)
    with open_storage(settings, IDENTITY, worker.model.block_bytes) as storage:
        async with open_seeing_runtime(vision, worker, storage=storage) as runtime:
            tokens = await runtime.tokenize(messages)
            await runtime.generate(messages, max_tokens=1)

    tiles = b"[(1, 4, 5), (22, 4, 5)]"
    image_key = hashlib.sha256(b"tower" + hashlib.sha256(image).digest() + tiles).digest()
    index, place = divmod(len("<user>Look at this one:|"), 16)
    # The second tile ends at position 64, which is the first of the fifth block.
    tail = struct.pack("<HHf", 0b1, 1, FakeTile(image, 1, 20).values[-1])
    promised = dict(documented("", tokens[:64], {index: bytes([place]) + image_key}, tail))
    stored = {path.name: path.read_bytes() for path in stored_files(tmp_path)}
    assert stored.keys() == promised.keys()
    *_, tail_key = promised
    assert stored[tail_key] == promised[tail_key]


CPU = Compute(device="cpu", dtype="bfloat16", backend="cpu", threads=1)


def identify(folder, **changes):
    checkpoint = open_checkpoint(str(folder))
    with closing(load_model(checkpoint, attrs.evolve(CPU, **changes), lambda: None)) as model:
        return _identity.identify(checkpoint, model, lambda: None)


@pytest.fixture
def copy(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "copy")


def test_identity_ignores_the_path_and_the_threads(tiny_checkpoint, copy):
    assert identify(copy, threads=7) == identify(tiny_checkpoint)


def test_identity_follows_one_bit_of_the_weights(tiny_checkpoint, copy):
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-9] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    assert identify(copy) != identify(tiny_checkpoint)


@pytest.mark.parametrize("change", [{"rope_theta": 12345}, {"rms_norm_eps": 1e-3}])
def test_identity_follows_the_config(tiny_checkpoint, copy, change):
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | change))
    assert identify(copy) != identify(tiny_checkpoint)


def test_identity_follows_the_arithmetic(tiny_checkpoint, monkeypatch):
    identities = [
        identify(tiny_checkpoint),
        identify(tiny_checkpoint, quantize="int8"),
        identify(tiny_checkpoint, backend="torch"),
        identify(tiny_checkpoint, backend="torch", dtype="float32"),
    ]
    monkeypatch.setattr(_provider, "_VECTOR_FEATURE", re.compile("another CPU"))
    identities.append(identify(tiny_checkpoint))
    monkeypatch.setattr(_layout, "_GATES", {"silu": (1.01, 0)})  # Another kernel.
    identities.append(identify(tiny_checkpoint))
    assert len(set(identities)) == len(identities)


def test_the_identity_of_version_1(tmp_path, monkeypatch):
    """If this changes, every block that users have stored is lost."""
    (tmp_path / "weights").write_bytes(b"weights")
    checkpoint = SimpleNamespace(
        config={"b": 1, "a": [2.5]},
        source=SimpleNamespace(files=[tmp_path / "weights"]),
        outline=SimpleNamespace(vocab_size=251, max_context=99),
    )
    model = SimpleNamespace(
        compute=CPU, block_bytes=16, blocks_per_state=0, allocate=id, write_block=lambda *_: None
    )
    model.run = lambda step: setattr(model, "data", bytes(list(step.spans[0].tokens)))
    model.read_block = lambda block, into: into.__setitem__(
        slice(None), model.data[16 * block :][:16]
    )
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(_jit, "CPU_FEATURES", {"fma", "avx2", "xsave"})
    assert (
        _identity.identify(checkpoint, model, lambda: None).hex()
        == "667d002402665f7fc4850e08fc256d8c1037e1207a1317987009d380ffd14b80"
    )


def test_a_model_from_the_hub_has_the_identity_of_its_plain_copy(tmp_path):
    folder = open_checkpoint(REAL_MODEL).folder
    for name in "config.json", "model.safetensors":
        shutil.copyfile(folder / name, tmp_path / name)
    assert identify(tmp_path) == identify(REAL_MODEL)
    (tmp_path / "model.safetensors").unlink()
