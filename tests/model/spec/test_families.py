"""Each family's logits against those of ``transformers``."""

import json
import shutil
from array import array

import numpy as np
import pytest
import torch
import transformers
from numpy.linalg import norm

import triolet
from tests.families import FAMILIES, GEMMA, LLAMA3, SHAPE, randomized, save_family
from tests.model.steps import all_logits, loaded
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._spec.families import describe

TOKENS = array("i", np.random.default_rng(0).integers(3, 320, 300).tolist())
TORCH, CPU = {"backend": "torch", "device": "cpu", "dtype": "float32"}, {"backend": "cpu"}


def our_logits(folder, compute, length, chunk=50, max_context=None):
    with loaded(open_checkpoint(str(folder), max_context), **compute) as model:
        return all_logits(model, TOKENS[:length], chunk, blocks=range(20)[::-1])


@torch.inference_mode()
def their_logits(model, length):
    return model(input_ids=torch.tensor([TOKENS[:length]])).logits[0].float().numpy()


def assert_matches(logits, reference):
    expected = their_logits(reference, len(logits))
    assert np.abs(logits - expected).max() < 2e-4 * expected.std()


def is_as_close_as_bfloat16_allows(logits, reference, folder):
    """The bound is how far ``transformers`` strays when it computes in bfloat16 itself.

    How much the cpu back end rounds depends on the CPU, but it never rounds more values than that
    does. The one largest error is partly chance, so it gets twice the room. Where two experts are
    nearly tied, any rounding may swap them, so only a mixture's better half of positions counts.
    """
    rounding = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, experts_implementation="eager"
    )
    expected = their_logits(reference, len(logits))
    ours, theirs = logits - expected, their_logits(rounding, len(logits)) - expected
    if any("experts" in name for name, _ in reference.named_modules()):
        kept = len(logits) // 2
        ours, theirs = (each[norm(each, axis=1).argsort()[:kept]] for each in (ours, theirs))
    return norm(ours) < norm(theirs) and np.abs(ours).max() < 2 * np.abs(theirs).max()


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match(tmp_path, name, backend):
    reference, length = save_family(name, tmp_path), 120 if name == "phi4" else 300
    if backend == "torch":
        assert_matches(our_logits(tmp_path, TORCH, length), reference)
    else:
        logits = our_logits(tmp_path, CPU, length)
        assert is_as_close_as_bfloat16_allows(logits, reference, tmp_path)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("phi3", {"sliding_window": 34}),
        ("gemma3", {"query_pre_attn_scalar": 22}),
        ("qwen2", {"model_type": "mistral", "sliding_window": 40}),  # It loses the biases.
        ("llama3", {"rope_parameters": LLAMA3 | {"factor": 4.2}}),
    ],
)
def test_that_bound_catches_a_small_mistake(tmp_path, name, mistake):
    reference = save_family(name, tmp_path / "right")
    wrong = shutil.copytree(tmp_path / "right", tmp_path / "wrong")
    config = json.loads((wrong / "config.json").read_text())
    (wrong / "config.json").write_text(json.dumps(config | mistake))
    logits = our_logits(wrong, CPU, 300)
    assert not is_as_close_as_bfloat16_allows(logits, reference, tmp_path / "right")


@pytest.mark.parametrize("name", ["mistral", "gemma3"])
def test_a_sliding_window_gives_the_same_bits_however_the_prompt_is_cut(tmp_path, name):
    save_family(name, tmp_path)
    whole, by_token = (our_logits(tmp_path, CPU, 300, chunk) for chunk in (60, 1))
    assert np.array_equal(whole, by_token)


def test_longrope_takes_its_long_frequencies_when_a_long_context_is_served(tmp_path):
    reference = save_family("phi4", tmp_path)
    assert open_checkpoint(str(tmp_path)).architecture.max_context == 128
    assert_matches(our_logits(tmp_path, TORCH, 300, max_context=512), reference)
    with pytest.raises(triolet.StartupError, match="at most 512 tokens"):
        open_checkpoint(str(tmp_path), 513)


def test_gemma_beside_a_vision_tower(tmp_path):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Gemma3Config(text_config=SHAPE | GEMMA, vision_config=vision)
    reference = randomized(transformers.Gemma3ForConditionalGeneration(config))
    reference.save_pretrained(tmp_path)
    assert_matches(our_logits(tmp_path, TORCH, 60), reference)


@pytest.mark.parametrize(
    "older",
    [
        {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6},
        {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": False},
        {
            "model_type": "qwen3",
            "rope_scaling": {
                "type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 512,
            },
        },
        {"model_type": "smollm3", "num_hidden_layers": 4},
        {
            "model_type": "gemma3_text",
            "num_hidden_layers": 7,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        {
            "model_type": "phi3",
            "original_max_position_embeddings": 128,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [2.0] * 6,
                "long_factor": [3.0] * 6,
            },
        },
    ],
    ids=lambda config: config["model_type"],
)
def test_configs_as_older_releases_wrote_them(older):
    """They mean what ``transformers`` makes of them today."""
    config = SHAPE | older
    today = transformers.AutoConfig.for_model(**json.loads(json.dumps(config))).to_dict()
    assert describe(config) == describe(today)


@pytest.mark.parametrize(
    ("name", "stray"),
    [
        ("llama3", {"query_pre_attn_scalar": 3, "hidden_activation": "gelu_pytorch_tanh"}),
        ("qwen2", {"attention_bias": True, "mlp_bias": True}),
        ("phi3", {"layer_types": ["full_attention"] * 2}),
        ("qwen3", {"original_max_position_embeddings": 64}),  # It wins over the RoPE's own.
    ],
)
def test_a_key_counts_only_where_transformers_reads_it(tmp_path, name, stray):
    save_family(name, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | stray))
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_matches(our_logits(tmp_path, TORCH, 60), reference)


async def test_a_family_generates_by_its_generation_config_and_the_given_template(tmp_path):
    save_family("qwen3", tmp_path, vocab_size=49152)
    (tmp_path / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 5}')
    (tmp_path / "mine.jinja").write_text("Q: {{ messages[-1].content }}{{ ending }}")
    settings = {"chat_template": tmp_path / "mine.jinja", "max_context": 64}
    async with triolet.open_runtime(tmp_path, **settings) as runtime:
        messages = [{"role": "user", "content": "Hi"}]
        reply = await runtime.generate(messages, chat_template_kwargs={"ending": "?"})
        assert runtime.detokenize(reply.prompt_token_ids) == "Q: Hi?"
        assert reply.token_ids == (await runtime.generate("Q: Hi?", temperature=0)).token_ids
        assert len(reply.token_ids) == 5
        assert (await runtime.generate("Hi", max_tokens=999)).usage.total_tokens == 64
