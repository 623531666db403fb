"""GGUF files from the hub, which is a small server on loopback here."""

import huggingface_hub
import pytest

import triolet
from tests.gguf_conversion import convert
from tests.gguf_files import write_gguf
from tests.model.sources.hub import LISTING, MAIN, OLDER
from tests.model.sources.parts import NORM, refusal
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._sources.gguf._names import label, list_models, select


@pytest.fixture
def repo(hub, folder, tmp_path):
    """The hub's test/model has only GGUF files, of which the Q8_0 is in shards in a subfolder."""
    repo = hub.commits[MAIN] = tmp_path / "repo"
    (repo / "Q8_0").mkdir(parents=True)
    model = convert(folder)
    write_gguf(repo / "tiny-Q4_K_M.gguf", *model, "Q4_0")
    write_gguf(repo / "tiny-F16.gguf", *model, "F16")
    write_gguf(repo / "Q8_0/tiny-Q8_0.gguf", *model, "Q8_0", tensors_per_shard=12)
    (repo / "mmproj-tiny-F16.gguf").write_text("for images")
    return repo


def opened(name, **options):
    """Return the names of the model's files, once a tensor has been read from them."""
    source = open_checkpoint(name, **options).source
    assert source.read(NORM).shape == (32,)
    return [path.name for path in source.files]


def downloaded(hub):
    return {name for method, name in hub.requests if method == "GET"} - {LISTING}


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        ("", ["tiny-Q4_K_M.gguf"]),
        (":f16", ["tiny-F16.gguf"]),
        (":tiny-F16.gguf", ["tiny-F16.gguf"]),
        (":Q8_0", [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]),
    ],
)
def test_only_one_quantization_is_downloaded_and_only_once(hub, repo, suffix, files, caplog):
    names = opened(f"test/model{suffix}")
    assert names == [file.rpartition("/")[2] for file in files]
    assert downloaded(hub) == set(files)
    hub.requests.clear()
    assert opened(f"test/model{suffix}") == names
    assert (hub.requests, caplog.text) == ([], "")


def test_a_config_beside_gguf_files_does_not_hide_them(hub, repo):
    (repo / "config.json").write_text('{"model_type": "llama"}')
    assert opened("test/model") == ["tiny-Q4_K_M.gguf"]


def test_safetensors_come_first_even_if_the_gguf_file_is_already_here(hub, folder):
    write_gguf(folder / "tiny-Q4_K_M.gguf", *convert(folder))
    assert opened("test/model:Q4_K_M") == ["tiny-Q4_K_M.gguf"]
    assert opened("test/model") == ["model.safetensors"]
    assert opened("test/model:Q4_K_M") == ["tiny-Q4_K_M.gguf"]


def test_a_quantization_that_is_not_there_gets_a_list_of_those_that_are(hub, repo):
    assert refusal("test/model:Q4_K").endswith(
        "has no Q4_K; put one of these after test/model: Q8_0, F16, Q4_K_M"
    )
    (repo / "tiny-Q4_K_M.gguf").unlink()
    assert refusal("test/model").endswith(
        "has no Q4_K_M; put one of these after test/model: Q8_0, F16"
    )
    assert downloaded(hub) == set()


def test_a_quantization_with_several_files_is_not_guessed_at(hub, repo):
    (repo / "base-Q4_K_M.gguf").write_text("another model")
    assert refusal("test/model").endswith("test/model: base-Q4_K_M.gguf, tiny-Q4_K_M.gguf")


def test_the_hubs_refusals_say_what_to_do(hub):
    assert "has no GGUF file of a language model; leave out :Q8_0" in refusal("test/model:Q8_0")
    assert "accept its terms" in refusal("test/gated:Q8_0")
    assert "check the name, and set HF_TOKEN" in refusal("test/unknown:Q8_0")
    assert "no branch, tag or commit 'v9'" in refusal("test/model:Q8_0", revision="v9")
    hub.failures[LISTING] = 503
    assert "can't list the files of test/model" in refusal("test/model:Q8_0")


def test_half_of_the_shards_do_not_start(hub, repo):
    second = "Q8_0/tiny-Q8_0-00002-of-00002.gguf"
    hub.failures[second] = 404
    assert f"lacks the shard {second}" in refusal("test/model:Q8_0")
    hub.failures = {"*": "hang up"}
    assert "check the name, the network" in refusal("test/model:Q8_0")


def test_a_download_that_failed_goes_on_from_the_shard_that_is_missing(hub, repo):
    second = "Q8_0/tiny-Q8_0-00002-of-00002.gguf"
    hub.failures[second] = 503
    assert f"can't download {second}" in refusal("test/model:Q8_0")
    hub.failures.clear()
    hub.requests.clear()
    assert len(opened("test/model:Q8_0")) == 2
    assert downloaded(hub) == {second}


@pytest.mark.parametrize("failure", ["hang up", "silence", 503, 401])
def test_a_file_that_another_program_downloaded_starts_without_the_hub(hub, repo, failure, caplog):
    huggingface_hub.hf_hub_download("test/model", "tiny-Q4_K_M.gguf")
    hub.requests.clear()
    hub.failures["*"] = failure
    assert opened("test/model:Q4_K_M") == ["tiny-Q4_K_M.gguf"]
    assert hub.requests == []
    assert opened("test/model") == ["tiny-Q4_K_M.gguf"]  # The hub may have safetensors too.
    assert (len(hub.requests), hub.retry_waits) == (1, [])
    assert caplog.text.count("starting from the local copy of test/model") == 1


async def test_a_revision_selects_the_commit_and_a_known_one_does_not_move(
    hub, repo, folder, tmp_path
):
    metadata, tensors = convert(folder)
    (older := tmp_path / "older").mkdir()
    for quant in "Q4_K_M", "F16":
        write_gguf(older / f"tiny-{quant}.gguf", metadata | {"llama.context_length": 64}, tensors)
    hub.branches["v1"], hub.commits[OLDER] = OLDER, older
    async with triolet.open_runtime("test/model:Q4_K_M", revision="v1") as runtime:
        assert runtime.limits.max_context == 64
    assert open_checkpoint("test/model:Q4_K_M").architecture.max_context == 8192
    hub.branches["v1"] = MAIN
    for revision in "v1", OLDER:
        assert open_checkpoint("test/model:F16", revision=revision).architecture.max_context == 64


def test_each_model_of_a_repository_has_a_label_that_selects_only_it():
    labels = {
        "Llama-3.2-1B-Instruct-Q4_K_M.gguf": "Q4_K_M",
        "Llama-3.2-1B-Instruct-UD-Q4_K_M.gguf": "UD-Q4_K_M",
        "Llama-3.2-1B-Instruct-IQ4_XS-imat.gguf": "IQ4_XS",
        "llama-2-7b.q4_0.gguf": "q4_0",
        "llama-2-7b.Q4_0_4_4.gguf": "Q4_0_4_4",
        "Qwen3-4B-BF16.gguf": "BF16",
        "Qwen3-4B-f16.gguf": "f16",
        "phi-MXFP4.gguf": "MXFP4",
        "Q6_K/big-Q6_K-00001-of-00002.gguf": "Q6_K",
        "both-q5_0.gguf": "q5_0",
        "model.gguf": "model.gguf",
    }
    others = ["Q6_K/big-Q6_K-00002-of-00002.gguf", "both-q5_0-00001-of-00002.gguf", "README.md"]
    models = list_models([*labels, *others, "mmproj-F16.gguf"])
    assert {name: label(name, models) for name in models} == labels
    assert all(select(models, quant) == [name] for name, quant in labels.items())
