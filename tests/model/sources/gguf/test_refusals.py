"""A GGUF file that can't be served gets one line with the cause."""

import struct

import gguf
import numpy as np
import pytest

from tests.gguf_conversion import convert
from tests.gguf_files import write_gguf
from tests.model.sources.parts import refusal
from triolet._errors import StartupError
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._text._loading import load_text

KEYS = "blk.0.attn_k.weight"


@pytest.fixture
def write(folder, tmp_path):
    """Writes the tiny model with some metadata and some tensors replaced, or dropped for None."""
    metadata, tensors = convert(folder)

    def write(more_metadata=None, more_tensors=None, **options):
        kept = {k: v for k, v in (tensors | (more_tensors or {})).items() if v is not None}
        return write_gguf(tmp_path / "m.gguf", metadata | (more_metadata or {}), kept, **options)

    return write


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def type_offset(path, name):
    """Return where the header has the type of a matrix. Its offset follows."""
    return path.read_bytes().index(name.encode()) + len(name) + 4 + 2 * 8


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "mamba"}, "the architecture 'mamba', which is not supported"),
        ({"general.architecture": "clip"}, "is an mmproj"),
        ({"general.type": "mmproj"}, "is an mmproj"),
        ({"general.type": "adapter"}, "is not a model, but of the type 'adapter'"),
        ({"llama.expert_count": 8}, "it lacks llama.expert_used_count"),
        ({"llama.attention.causal": False}, "attention that is not causal"),
        ({"llama.final_logit_softcapping": 30.0}, "has llama.final_logit_softcapping, which"),
        ({"llama.rope.scaling.type": "spiral"}, "the RoPE scaling 'spiral'"),
        ({"llama.rope.scaling.type": "longrope"}, "m.gguf lacks 'short_factor'"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor is not supported"),
        ({"llama.block_count": None}, "it lacks llama.block_count"),
        ({"llama.block_count": 2**30}, "too few tensors for its 1073741824 layers"),
        ({"llama.block_count": 3}, "it lacks the tensor blk.2.attn_q.weight"),
        ({"llama.block_count": 1}, "the tensor 'blk.1.attn_k.weight', which is not supported"),
        ({"llama.attention.head_count": 0}, "its llama.attention.head_count is 0"),
        ({"llama.attention.head_count_kv": [1, 2]}, "head_count_kv must be a whole number"),
        ({"llama.feed_forward_length": 96}, "shape [64, 32], but its metadata implies [96, 32]"),
    ],
)
def test_metadata_that_no_back_end_could_follow(write, metadata, cause):
    assert cause in refusal(write(metadata))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"token_embd.weight": None}, "it lacks the tensor token_embd.weight"),
        ({"output.bias": np.zeros(300, np.float32)}, "the tensor 'output.bias'"),
        ({"rope_freqs.weight": np.ones(1, np.float32)}, "must be 8 positive numbers"),
        ({"rope_freqs.weight": np.zeros(8, np.float32)}, "must be 8 positive numbers"),
    ],
)
def test_tensors_that_are_missing_or_would_be_ignored(write, tensors, cause):
    assert cause in refusal(write(None, tensors))


def test_a_setting_that_is_not_known_is_named(write, caplog):
    open_checkpoint(str(write({"llama.vocab_size": 300, "llama.logit_scale": 2.0})))
    assert caplog.text.strip().endswith("are ignored: llama.logit_scale")


@pytest.mark.parametrize(
    ("number", "cause"),
    [
        (999, f"stores {KEYS!r} in the unknown type 999"),
        (gguf.GGMLQuantizationType.I32, f"{KEYS} in the type I32, which is not supported"),
        (gguf.GGMLQuantizationType.Q4_K, "of shape [16, 32] can't be Q4_K"),
        (gguf.GGMLQuantizationType.F64, "is out of place"),
    ],
)
def test_a_type_that_can_not_be_read(write, number, cause):
    path = write()
    patch(path, type_offset(path, KEYS), struct.pack("<I", number))
    assert cause in refusal(path)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"<!DOCTYPE html>", "is not a GGUF file"),
        (b"GGUF\1\0\0\0", "of version 1"),
        (b"GGUF\0\0\0\3", "big-endian"),
    ],
)
def test_a_file_of_another_kind(write, start, cause):
    patch(path := write(), 0, start)
    assert cause in refusal(path)


def test_a_path_that_is_wrong(write, tmp_path):
    assert "other.gguf is missing; name a .gguf file" in refusal(tmp_path / "other.gguf")
    assert "m.gguf is a file" in refusal(write(), revision="main")
    assert "or a .gguf file" in refusal(tmp_path)


def test_a_file_that_is_cut_anywhere_is_called_truncated(write):
    data = (path := write()).read_bytes()
    header_size = gguf.GGUFReader(path).data_offset
    for size in *range(4, header_size, 37), len(data) // 2, len(data) - 1:
        path.write_bytes(data[:size])
        assert "it is truncated" in refusal(path), size
    assert f"with {len(data) - 1:,} of its {len(data):,} bytes" in refusal(path)


def test_a_damaged_header_never_gives_another_error(write):
    """The long texts of the header are left out, so most bytes that are hit have a meaning."""
    path = write({"tokenizer.chat_template": None})
    data, random, num_refused = path.read_bytes(), np.random.default_rng(0), 0
    end = gguf.GGUFReader(path).data_offset
    offsets = [*range(0, 900, 3), *range(900, end, 29)]
    for offset in offsets:
        patch(path, offset, bytes([data[offset] ^ int(random.integers(1, 256))]))
        try:
            load_text(open_checkpoint(str(path)), None)
        except StartupError:
            num_refused += 1
        patch(path, offset, data[offset : offset + 1])
    assert num_refused > len(offsets) / 2


def test_shards_that_do_not_make_a_whole(write):
    first = write(tensors_per_shard=7)
    second, third = (first.with_name(f"m-0000{number}-of-00003.gguf") for number in (2, 3))
    assert refusal(second).endswith(f"is shard 2 of 3; name the first one, {first.name}")
    kept = first.read_bytes()
    write(None, {"output.weight": np.zeros((300, 32), np.float32)}, tensors_per_shard=7)
    first.write_bytes(kept)
    assert "its shards have 21 tensors, and should have 20" in refusal(first)
    third.replace(second)
    assert "it is not shard 2 of 3" in refusal(first)
    second.unlink()
    assert f"{second} is missing; put all 3 shards in one folder" in refusal(first)
    assert "end in -00001-of-00003.gguf" in refusal(first.rename(first.with_name("m.gguf")))
