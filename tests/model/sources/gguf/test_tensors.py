"""The tensors of a GGUF file, against those of the checkpoint that it was made from."""

import gguf
import numpy as np
import pytest

from tests.checkpoints import make_tiny_checkpoint
from tests.gguf_conversion import convert
from tests.gguf_files import SCALE_OFFSETS, make_tiny_gguf, write_gguf
from tests.model.steps import ODD_CONFIG
from triolet.model._sources._checkpoint import open_checkpoint

TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4", "TQ2_0"]
QUERIES, VALUES = (f"model.layers.0.self_attn.{each}_proj.weight" for each in "qv")


@pytest.mark.parametrize("tensors_per_shard", [0, 7])
def test_every_tensor_is_as_it_was_before_the_converter(tmp_path, tensors_per_shard):
    folder = make_tiny_checkpoint(tmp_path / "model", **ODD_CONFIG)
    path = write_gguf(tmp_path / "model.gguf", *convert(folder), "F32", tensors_per_shard)
    original, source = open_checkpoint(str(folder)).source, open_checkpoint(str(path)).source
    assert source.shapes == original.shapes
    assert source.files == sorted(tmp_path.glob("*.gguf"))
    for name in original.shapes:
        for rows in (0, None), (3, 5), (21, 43), (22, 44), (43, 10_000), (7, 7):
            np.testing.assert_array_equal(source.read(name, *rows), original.read(name, *rows))


@pytest.mark.parametrize("kind", [*TYPES, *SCALE_OFFSETS])
def test_a_type_has_the_bytes_and_the_values_that_the_package_reads(tmp_path, kind):
    def choose(name):
        return kind if "blk.0" in name else "Q8_0"

    path = make_tiny_gguf(tmp_path / "model.gguf", choose, vocab_size=300, num_hidden_layers=1)
    source = open_checkpoint(str(path)).source
    theirs = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert source.format_of(VALUES).name == kind
    assert source.format_of("model.embed_tokens.weight").name == "Q8_0"
    # In the file, a head's two halves alternate.
    of_queries = [64 * head + row for head in range(4) for row in np.r_[0:64:2, 1:64:2]]
    for name, stored, order in (VALUES, "v", range(64)), (QUERIES, "q", of_queries):
        tensor = theirs[f"blk.0.attn_{stored}.weight"]
        data = tensor.data.view(np.uint8)[order]
        np.testing.assert_array_equal(source.read_stored(name, 5, 60), data[5:60])
        np.testing.assert_array_equal(source.read(name), gguf.dequantize(data, tensor.tensor_type))
        assert 0.03 < source.read(name).std() < 0.1


def test_a_file_may_have_its_own_alignment(tmp_path):
    folder = make_tiny_checkpoint(tmp_path / "model", **ODD_CONFIG)
    metadata, tensors = convert(folder)
    path = write_gguf(tmp_path / "model.gguf", metadata | {"general.alignment": 4096}, tensors)
    values = open_checkpoint(str(path)).source.read(VALUES)
    np.testing.assert_array_equal(values, tensors["blk.0.attn_v.weight"])
