"""The small models, the server and the folder that the manual's snippets run with."""

import json

import attrs
import pytest
from PIL import Image

import triolet._open
from tests.checkpoints import REAL_MODEL
from tests.servers import running_server
from tests.vision_checkpoints import save_vision_model
from triolet.model._sources._checkpoint import open_checkpoint

SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def make_brief_copy(model, folder):
    """Link to a real model's files, but make its replies short and greedy by default."""
    for file in open_checkpoint(model).folder.iterdir():
        if file.name == "generation_config.json":
            defaults = json.loads(file.read_text()) | {"max_new_tokens": 16, "do_sample": False}
            (folder / file.name).write_text(json.dumps(defaults))
        else:
            (folder / file.name).symlink_to(file)
    return str(folder)


@pytest.fixture(scope="package")
def chat_model(tmp_path_factory):
    return make_brief_copy(REAL_MODEL, tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="package")
def seeing_model(tmp_path_factory):
    """A tiny one, since each snippet would load the real one anew. The server has the real one."""
    return str(save_vision_model("idefics3", tmp_path_factory.mktemp("seeing")).folder)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """One server that chats, sees, embeds and reranks."""
    model = make_brief_copy(SEEING_MODEL, tmp_path_factory.mktemp("served"))
    encoders = "--embedding-model", EMBEDDER, "--rerank-model", RANKER
    with running_server(model, *encoders, "--max-image-tokens", "64") as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


@pytest.fixture
def small_models(monkeypatch, chat_model, seeing_model):
    """Whichever model a snippet opens, it gets a small one of the same kind."""
    stand_ins = {SEEING_MODEL: seeing_model, EMBEDDER: EMBEDDER, RANKER: RANKER}
    open_with_settings = triolet._open.open_with_settings

    def open_stand_in(name, settings, **keywords):
        settings = attrs.evolve(settings, draft_model=settings.draft_model and chat_model)
        return open_with_settings(stand_ins.get(name, chat_model), settings, **keywords)

    monkeypatch.setattr(triolet._open, "open_with_settings", open_stand_in)


@pytest.fixture
def readers_folder(monkeypatch, tmp_path):
    """Snippets run in a folder that has a photo."""
    Image.new("RGB", (320, 240), "red").save(tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    return tmp_path
