"""Quantized mixtures and hybrids on the cpu back end, against the same files in float32."""

import numpy as np
import pytest

from tests.families import save_family
from tests.gguf_conversion import convert
from tests.gguf_files import write_gguf
from tests.model.reference import reference_logits
from tests.model.steps import all_logits, loaded, random_tokens
from tests.quantized import quantizable

TOKENS = random_tokens(60)


@pytest.mark.parametrize(
    ("name", "experts"),
    [
        ("granite-moe", "Q4_K"),
        ("qwen3.5", None),
        ("qwen3.5-moe", "Q4_K"),
        ("gpt-oss", "MXFP4"),
        ("gemma4", None),
        ("gemma4-moe", "Q4_0"),
    ],
)
def test_matrices_keep_their_types(tmp_path, name, experts, caplog):
    """A chunk of Q6_K spans two value heads of a recurrent layer."""

    def type_of(tensor):
        return experts if "_exps" in tensor else "Q6_K" if "ssm_out" in tensor else "Q8_0"

    save_family(name, tmp_path, **quantizable(name))
    metadata, tensors = convert(tmp_path)
    if name.startswith("gemma4"):  # It doesn't scale its scores, and large ones magnify rounding.
        tensors |= {key: values / 8 for key, values in tensors.items() if "attn_q_norm" in key}
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors, type_of)
    with loaded(path, backend="cpu", threads=2) as model:
        assert "widened" not in caplog.text
        assert (experts or "Q8_0") in model.description
        logits = all_logits(model, TOKENS)
        np.testing.assert_array_equal(all_logits(model, TOKENS, chunk=7), logits)
    expected = reference_logits(path, TOKENS)
    # Where two experts are nearly tied, rounding may swap them, so the median position counts.
    assert np.median((logits - expected).std(axis=1)) < 0.05 * expected.std()
