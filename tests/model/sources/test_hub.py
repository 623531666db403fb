"""Models from the hub, which is a small server on loopback here."""

import json

import huggingface_hub
import pytest
from huggingface_hub import constants

import triolet
from tests.checkpoints import make_tiny_checkpoint
from tests.model.sources.hub import LISTING, MAIN, OLDER
from tests.model.sources.parts import NORM, edit_config, refusal
from triolet.model._sources._checkpoint import open_checkpoint


def shard(folder):
    (folder / "model.safetensors").rename(folder / "part-1.safetensors")
    index = {"weight_map": {NORM: "part-1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def download_as_another_program(hub, names):
    """It asks only for files that exist, so the cache can't say that the others don't."""
    for name in names:
        huggingface_hub.hf_hub_download("test/model", name)
    hub.requests.clear()


def test_only_needed_files_are_downloaded_and_only_once(hub, folder):
    shard(folder)
    needed = {path.name for path in folder.iterdir()} | {"additional_chat_templates/tool_use.jinja"}
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    (folder / "consolidated.safetensors").write_text("stray")
    assert open_checkpoint("test/model").architecture.vocab_size == 100
    assert {name for method, name in hub.requests if method == "GET"} == needed | {LISTING}
    hub.requests.clear()
    assert open_checkpoint("test/model").source.read(NORM).shape == (32,)
    assert hub.requests == []


def test_a_mirror_is_not_asked_for_ever_about_what_it_lacks(hub, folder):
    hub.is_mirror = True
    weights = (folder / "model.safetensors").rename(folder.parent / "not yet")
    assert "safetensors format" in refusal("test/model")
    weights.rename(folder / "model.safetensors")
    for _ in range(3):
        hub.requests.clear()
        assert open_checkpoint("test/model").end_tokens == {2}
    assert hub.requests == []


def test_an_unknown_architecture_is_refused_before_its_weights_are_downloaded(hub, folder):
    edit_config(folder, model_type="mamba")
    assert "'mamba'" in refusal("test/model")
    assert {name for _, name in hub.requests} == {LISTING, "config.json", "modules.json"}


def test_the_hubs_refusals_say_what_to_do(hub, folder):
    assert "accept its terms" in refusal("test/gated")
    assert "check the name, and set HF_TOKEN" in refusal("test/unknown")
    assert "no branch, tag or commit 'v9'" in refusal("test/model", revision="v9")
    (folder / "model.safetensors").unlink()
    assert "safetensors format" in refusal("test/model")


def test_being_offline_is_named_as_the_cause(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "can't download config.json of test/model" in refusal("test/model")


@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("failure", [503, 429, 403, "hang up"])
def test_a_failure_for_an_optional_file_is_not_taken_for_its_absence(
    hub, folder, failure, has_weights
):
    download_as_another_program(hub, ["config.json", "model.safetensors"] * has_weights)
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    hub.failures["generation_config.json"] = failure
    assert "can't download generation_config.json of test/model" in refusal("test/model")
    hub.failures.clear()
    assert open_checkpoint("test/model").end_tokens == {2, 7}


def test_a_file_from_another_commit_is_refused(hub, folder):
    download_as_another_program(hub, ["config.json"])
    hub.branches[MAIN], hub.commits[OLDER] = OLDER, folder
    assert "tokenizer.json of test/model from another commit" in refusal("test/model")


@pytest.mark.parametrize("failure", ["hang up", "silence", 503, 401])
def test_a_downloaded_model_starts_at_once_without_the_hub(hub, folder, failure, caplog):
    """A 401 is what a gated model gets once the token is gone."""
    shard(folder)
    download_as_another_program(hub, [path.name for path in folder.iterdir()])
    hub.failures["*"] = failure
    assert open_checkpoint("test/model").source.read(NORM).shape == (32,)
    assert (len(hub.requests), hub.retry_waits) == (1, [])
    assert caplog.text.count("starting from the local copy of test/model") == 1


def test_half_a_download_does_not_start_without_the_hub(hub, folder):
    shard(folder)
    download_as_another_program(hub, ["config.json", "model.safetensors.index.json"])
    hub.failures["*"] = "hang up"
    assert "check the name, the network" in refusal("test/model")


async def test_a_revision_selects_all_the_files_of_its_commit(hub, tmp_path):
    older = make_tiny_checkpoint(tmp_path / "older", max_position_embeddings=64)
    (older / "generation_config.json").write_text('{"eos_token_id": 7}')
    hub.branches["v1"], hub.commits[OLDER] = OLDER, older
    async with triolet.open_runtime("test/model", revision="v1") as runtime:
        assert runtime.limits.max_context == 64
    assert open_checkpoint("test/model").end_tokens == {2}
    hub.requests.clear()
    for revision in "v1", OLDER:
        assert open_checkpoint("test/model", revision=revision).end_tokens == {2, 7}
    assert hub.requests == []


def test_a_folder_has_no_revisions(folder):
    assert "--revision is for a model on the hub" in refusal(folder, revision="main")
