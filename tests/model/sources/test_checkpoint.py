import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from tests.checkpoints import make_tiny_checkpoint
from triolet._errors import StartupError
from triolet.model._sources._checkpoint import open_checkpoint

NORM = "model.norm.weight"


@pytest.fixture
def folder(tmp_path):
    return make_tiny_checkpoint(tmp_path / "model", vocab_size=100)


def refusal(name):
    with pytest.raises(StartupError) as caught:
        open_checkpoint(str(name))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_end_tokens_are_those_of_both_configs(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert open_checkpoint(str(folder)).end_tokens == {2, 7, 9}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks 'low_freq_factor'"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"hidden_size": "big"}, "hidden_size must be an integer of at least 1, not 'big'"),
        ({"num_key_value_heads": 3}, "can't share"),
        ({"intermediate_size": 65}, "shape [64, 32], but its config.json implies [65, 32]"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
)
def test_a_config_that_would_compute_wrongly_is_refused(folder, changes, cause):
    edit_config(folder, **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(folder, name):
    path = folder / name
    for content in path.read_bytes()[:-9], b"", b"[]":
        path.write_bytes(content)
        assert f"can't read {path}" in refusal(folder)
    path.unlink()
    assert f"{path} is missing" in refusal(folder)


def test_integer_weights_are_refused(folder):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {NORM: np.zeros(32, np.int8)}, path)
    assert f"stores {NORM} as I8" in refusal(folder)


def test_an_index_may_not_point_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {NORM: "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "files beside it" in refusal(folder)


@pytest.mark.parametrize("name", ["", "/no/such/folder", "two words"])
def test_a_name_that_can_be_no_model_is_refused(name):
    assert "neither a folder nor" in refusal(name)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A hub on loopback that serves *folder* as test/model. Gives the requests that it has had."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, model, _, _, name = self.path.split("/")
            requests.append((self.command, name))
            error = {"gated": "GatedRepo", "unknown": "RepoNotFound"}.get(model)
            error = error or (None if (folder / name).exists() else "EntryNotFound")
            body = b"" if error else (folder / name).read_bytes()
            self.send_response(200 if not error else 404 if error == "EntryNotFound" else 401)
            self.send_header("X-Error-Code", error or "")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_GET(self):
            self.do_HEAD()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield requests
        server.shutdown()


def test_only_needed_files_are_downloaded_and_only_once(hub, folder):
    (folder / "model.safetensors").rename(folder / "part-1.safetensors")
    index = {"weight_map": {NORM: "part-1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    needed = {path.name for path in folder.iterdir()}
    (folder / "consolidated.safetensors").write_text("stray")
    assert open_checkpoint("test/model").architecture.vocab_size == 100
    assert {name for method, name in hub if method == "GET"} == needed
    hub.clear()
    assert open_checkpoint("test/model").source.read(NORM).shape == (32,)
    assert hub == []


def test_an_unknown_architecture_is_refused_before_its_weights_are_downloaded(hub, folder):
    edit_config(folder, model_type="mamba")
    assert "'mamba'" in refusal("test/model")
    assert {name for _, name in hub} == {"config.json"}


def test_the_hubs_refusals_say_what_to_do(hub, folder):
    assert "accept its terms" in refusal("test/gated")
    assert "check the name, and set HF_TOKEN" in refusal("test/unknown")
    (folder / "model.safetensors").unlink()
    assert "safetensors format" in refusal("test/model")


def test_being_offline_is_named_as_the_cause(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "can't download config.json of test/model" in refusal("test/model")
