"""Small random encoders of many kinds, against sentence-transformers."""

import json
import shutil
from array import array

import numpy as np
import pytest
import safetensors.torch
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize
from sentence_transformers.sentence_transformer.modules import Pooling
from torch.utils._python_dispatch import TorchDispatchMode

import triolet
from tests.model.encoders.checkpoints import (
    CONFIGS,
    MAX_TOKENS,
    WIDTH,
    edit,
    save_embedder,
    save_ranker,
)
from triolet._protocol import TextItem
from triolet.model._backends.transformers._peak import PeakMeter
from triolet.model._encoders._loading import open_encoder

TEXTS = ["a b c", "", "g " * 7, "A zebra b", "a b c d e f g " * 500, "d [SEP] e"]
PROMPTS = {"query": "query: ", "document": "passage: "}


class OperationLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.add((operation, *(kwargs or {}).values()))
        return operation(*args, **kwargs or {})


def open_runtime(folder, **settings):
    return triolet.open_runtime(folder, **{"threads": 1, "dtype": "float32"} | settings)


def assert_close(vectors, expected):
    np.testing.assert_allclose(np.array(vectors), expected, atol=2e-4)


@pytest.fixture(scope="module")
def _embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    save_embedder(folder, layers=[Dense(WIDTH, 8), Normalize()])
    return folder


@pytest.fixture
def embedder(_embedder, tmp_path):
    """A folder that the test may spoil."""
    return shutil.copytree(_embedder, tmp_path / "embedder")


@pytest.mark.parametrize("family", CONFIGS)
async def test_vectors_are_the_librarys_and_passes_keep_to_their_memory(tmp_path, family):
    reference = save_embedder(tmp_path, family, max_tokens=500)
    async with open_runtime(tmp_path) as runtime:
        assert_close((await runtime.embed(TEXTS, truncate=True)).vectors, reference.encode(TEXTS))
        network = runtime._encoders.embedding.encoder
        for lengths in [500], [250, 249], [8] * 64:
            items, pauses = [TextItem(array("i", [4] * length)) for length in lengths], []
            with PeakMeter([]) as meter:
                network.encode(items, lambda: pauses.append(None))  # noqa: B023
            assert meter.peak_bytes < network.pass_bytes(len(lengths) * lengths[0])
            assert len(pauses) >= 2 * 4  # Each of the two layers has at least four matrices.
        with OperationLog() as log:
            network.encode(items, lambda: None)
    # Without approximate="tanh", PyTorch's GELU keeps a kernel for each shape.
    assert (torch.ops.aten.gelu.default,) not in log.operations


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "mpnet"])
async def test_the_fastest_type_keeps_the_direction_of_vectors(tmp_path, family):
    """The longest text has more tokens than go through a matrix together."""
    expected = save_embedder(tmp_path, family, max_tokens=600).encode(TEXTS)
    async with open_runtime(tmp_path, dtype="auto") as runtime:
        vectors = (await runtime.embed(TEXTS, truncate=True)).vectors
    assert torch.cosine_similarity(torch.tensor(vectors), torch.tensor(expected)).min() > 0.999


@pytest.mark.parametrize("include_prompt", [True, False])
async def test_all_poolings_layers_and_prompts_are_the_librarys(tmp_path, include_prompt):
    pooling = Pooling(WIDTH, Pooling.POOLING_MODES, include_prompt=include_prompt)
    layers = [
        Dense(6 * WIDTH, 16, use_residual=True),
        Dense(16, 16, bias=False, activation_function=torch.nn.Identity(), use_residual=True),
        Normalize(),
    ]
    reference = save_embedder(
        tmp_path, "bert", pooling, layers, prompts=PROMPTS, default_prompt_name="document"
    )
    async with open_runtime(tmp_path) as runtime:
        for name in None, "query":
            embeddings = await runtime.embed(TEXTS, prompt_name=name, truncate=True)
            assert_close(embeddings.vectors, reference.encode(TEXTS, prompt_name=name))
        shortened = await runtime.embed(TEXTS[:2], dimensions=5)
        expected = reference.encode(TEXTS[:2], truncate_dim=5, normalize_embeddings=True)
        assert_close(shortened.vectors, expected)


async def test_the_files_of_older_releases_are_followed(embedder):
    settings = {"max_seq_length": 9, "do_lower_case": True}
    (embedder / "sentence_bert_config.json").write_text(json.dumps(settings))
    pooling = {"word_embedding_dimension": WIDTH, "pooling_mode_max_tokens": True}
    (embedder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    weights = safetensors.torch.load_file(embedder / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in weights.items() if "pooler" not in name}
    safetensors.torch.save_file(kept, embedder / "model.safetensors")
    expected = SentenceTransformer(str(embedder)).encode(TEXTS)
    async with open_runtime(embedder) as runtime:
        assert_close((await runtime.embed(TEXTS, truncate=True)).vectors, expected)
        assert runtime.limits.max_embedding_tokens == 9


@pytest.mark.parametrize(
    ("family", "activation"),
    [("bert", None), ("xlm-roberta", torch.nn.Identity()), ("deberta-v2", None), ("qwen3", None)],
)
async def test_scores_are_the_librarys_however_a_pair_is_cut(tmp_path, family, activation):
    reference = save_ranker(tmp_path, family, activation_fn=activation)
    documents = ["a b c d " * count for count in (0, 1, 5, 6, 8, 11)]
    async with open_runtime(tmp_path) as runtime:
        for query in "g f", "e f g " * 8, "e f g " * 15:
            ranking = await runtime.rerank(query, documents, truncate=True)
            assert_close(ranking.scores, reference.predict([(query, it) for it in documents]))


async def test_an_encoder_as_the_model_refuses_to_generate(embedder):
    async with open_runtime(embedder, served_model_name="mine") as runtime:
        assert (runtime.model, runtime.embedding_model) == ("mine", "mine")
        assert runtime.limits.max_context == MAX_TOKENS
        for call in runtime.generate, runtime.prepare, runtime.tokenize:
            with pytest.raises(triolet.InvalidRequestError, match="only embeds or reranks"):
                await call("a")
        with pytest.raises(triolet.InvalidRequestError, match="--rerank-model"):
            await runtime.rerank("a", ["b"])
        assert runtime.metrics.get_sample_value("triolet_blocks", {"state": "free"}) == 0
        assert runtime.clear_cache() == 0


async def test_a_token_that_is_nan_fails_only_its_own_text(embedder):
    weights = safetensors.torch.load_file(embedder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    weights["embeddings.word_embeddings.weight"][5] = torch.nan
    safetensors.torch.save_file(weights, embedder / "model.safetensors")
    async with open_runtime(embedder) as runtime:
        with pytest.raises(triolet.GenerationError, match=r"NaN.*at index 1"):
            await runtime.embed(["a", "b", "c"])
        assert len((await runtime.embed(["a", "c"])).vectors) == 2


def replace_module(folder, index, **changes):
    modules = json.loads((folder / "modules.json").read_text())
    modules[index] |= changes
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        (2, {"type": "custom.Dense"}, "own code is never run"),
        (2, {"type": "sentence_transformers.models.LSTM"}, "LSTM is not supported"),
        (2, {"path": "../2_Dense"}, "not a folder beside it"),
        (0, {"path": "0_Transformer"}, "in the model's own folder"),
        ("2_Dense/config.json", {"activation_function": "os.abort"}, "os.abort is not one of"),
        ("2_Dense/config.json", {"out_features": 9}, "size mismatch"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("2_Dense/model.safetensors", None, "only in the safetensors format"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median' is not one of"),
        ("sentence_bert_config.json", {"query_length": 4}, "sets query_length"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "is for fill-mask"),
        ("sentence_bert_config.json", {"max_seq_length": 2}, "no room for any text"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "not among its"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncates on the left"),
        ("config.json", {"model_type": "novel"}, "own code is never run"),
        ("config.json", {"num_hidden_layers": 3}, "lacks the tensor"),
        ("model.safetensors", None, "model.safetensors is missing"),
    ],
)
def test_what_is_not_supported_is_refused_with_its_cause(embedder, file, changes, cause):
    if isinstance(file, int):
        replace_module(embedder, file, **changes)
    elif changes is None:
        (embedder / file).unlink()
    else:
        edit(embedder / file, **changes)
    with pytest.raises(triolet.StartupError, match=f"as the embedding model: .*{cause}"):
        open_encoder(str(embedder), "embedding").load(1, lambda: None)


async def test_settings_that_do_not_suit_are_refused(embedder, tiny_checkpoint):
    for model, settings, cause in [
        (embedder, {"quantize": "int8"}, "leave out quantize="),
        (embedder, {"embedding_model": embedder}, "leave out embedding_model="),
        (embedder, {"rerank_model": embedder}, "it is a model for embedding_model="),
        (embedder, {"rerank_model": tiny_checkpoint}, "no head that scores"),
        (embedder, {"memory_budget": "32MiB"}, "is too small"),
        (tiny_checkpoint, {"draft_model": embedder}, "can't generate text"),
    ]:
        with pytest.raises(triolet.StartupError, match=cause):
            async with open_runtime(model, **settings):
                pass
