"""Small GGUF files, written with the ``gguf`` package as llama.cpp's converter writes them."""

import math
import re
import tempfile
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from tests.checkpoints import make_tiny_checkpoint
from tests.gguf_conversion import convert

# A row of the K types is a multiple of 256 values.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
# For each type that the package can't quantize, where a chunk has its scale as a float16, and then
# the scale of its minimums if it has those. Any value of its other bytes is valid.
SCALE_OFFSETS = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS"), (0,)),
    **dict.fromkeys(("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"), (0,)),
}
# The quantizer leaves these in floats, as it does whatever has one axis.
_NEVER_QUANTIZED = re.compile(r".*(\.bias|ffn_gate_inp\.weight|ssm_conv1d\.weight)")


def make_tiny_gguf(path, types="F32", **changes) -> Path:
    """Write a random Llama with SmolLM2's tokenizer. *changes* replace entries of its config."""
    with tempfile.TemporaryDirectory() as folder:
        return write_gguf(path, *convert(make_tiny_checkpoint(folder, **WIDE | changes)), types)


def write_gguf(path, metadata, tensors, types="F32", tensors_per_shard=0) -> Path:
    """Write a file, or several shards, and return the path of the first.

    Args:
        types: The name of the type for all matrices, or a function from a matrix's name to one.
    """
    metadata = dict(metadata)
    architecture = metadata.pop("general.architecture")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_shard)
    if alignment := metadata.pop("general.alignment", None):
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for seed, (name, values) in enumerate(tensors.items()):
        kind = "F32"
        if values.ndim > 1 and not _NEVER_QUANTIZED.fullmatch(name):
            kind = types(name) if callable(types) else types
        writer.add_tensor(name, quantize(values, kind, seed), raw_dtype=GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def quantize(values, kind, seed=0):
    """Return a matrix in a type, or else random chunks of that type that have the same spread."""
    if kind in SCALE_OFFSETS:
        return random_chunks(kind, values.shape, values.std(), seed)
    return gguf.quantize(values, GGMLQuantizationType[kind])


def random_chunks(kind, shape, spread, seed=0):
    """Return ``[rows, bytes]`` for a matrix with a mean near 0 and about this spread."""
    random, qtype = np.random.default_rng(seed), GGMLQuantizationType[kind]
    chunk_values, chunk_bytes = gguf.GGML_QUANT_SIZES[qtype]
    data = random.integers(
        256, size=(math.prod(shape) // chunk_values, chunk_bytes), dtype=np.uint8
    )

    def with_scales(*scales):
        for offset, scale in zip(SCALE_OFFSETS[kind], scales, strict=False):
            data[:, offset : offset + 2].view("<f2")[:, 0] = scale
        return data

    def widened(*scales):
        return gguf.dequantize(with_scales(*scales).reshape(1, -1), qtype).reshape(len(data), -1)

    of_minimums = 0
    if len(SCALE_OFFSETS[kind]) == 2:
        of_minimums = widened(1, 0).mean(axis=1) / np.maximum(-widened(0, 1).mean(axis=1), 1)
    scale = spread / widened(1, of_minimums).std() * random.uniform(0.5, 1.5, len(data))
    return with_scales(scale, scale * of_minimums).reshape(*shape[:-1], -1)
