"""``triolet list``, ``pull`` and ``rm``, with a hub on loopback and a cache of their own."""

import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
from click.testing import CliRunner

import triolet
from tests.gguf_conversion import convert
from tests.gguf_files import write_gguf
from tests.model.sources.hub import MAIN, OLDER, running_hub
from tests.vision_checkpoints import save_vision_model
from triolet._cli import main


@pytest.fixture
def hub(tiny_checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("triolet._cli._pull.running_command", nullcontext)
    # The commands set the level of the log, which this puts back afterwards.
    with (
        caplog.at_level("WARNING", "triolet"),
        running_hub(tiny_checkpoint, tmp_path, monkeypatch) as hub,
    ):
        yield hub


def run(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def listed():
    return [re.split(r"  +", line) for line in run("list").splitlines()[1:]]


def test_a_model_is_pulled_listed_without_the_network_and_deleted(hub, tmp_path, monkeypatch):
    assert run("list") == ""
    assert run("pull", "test/model").endswith(f"snapshots/{MAIN}\n")
    run("pull", "test/copy")  # It has the same commit.
    hub.requests.clear()
    assert listed() == [[name, "main", "8 MiB", "yes"] for name in ("test/copy", "test/model")]

    assert run("rm", "test/model") == "Deleted test/model, which freed 8 MiB.\n"
    assert [path.name for path in tmp_path.glob("cache/models--*")] == ["models--test--copy"]
    assert "has no test/model" in run("rm", "test/model", status=1)
    assert hub.requests == []

    monkeypatch.setattr("triolet._cli._list.free_bytes", lambda: 2**20)
    assert re.fullmatch(r"no: it needs \d+ MiB of memory, and 1 MiB is free", listed()[0][3])


def test_a_model_runs_here_exactly_if_it_would_start(hub, tmp_path, monkeypatch):
    """This one can see, and images take far more memory than its text does."""
    save_vision_model("idefics3", hub.commits.setdefault(OLDER, tmp_path / "sees"))
    run("pull", "test/model", "--revision", OLDER)
    monkeypatch.setattr("triolet._cli._list.free_bytes", lambda: 2**20)
    monkeypatch.setattr("triolet._open._startup.free_bytes", lambda: 2**20)
    monkeypatch.setattr("triolet._open._startup.Startup.measure_held", lambda self: 0)
    needed = re.match(r"no: it needs (\d+ MiB)", listed()[0][3])[1]
    with (
        pytest.raises(triolet.StartupError, match=f"this model needs {needed}"),
        triolet.sync.open_runtime("test/model", revision=OLDER),
    ):
        pass


def test_half_a_download_is_listed_with_its_cause_and_can_be_deleted_alone(hub):
    run("pull", "test/model")
    hub.commits[OLDER] = hub.commits[MAIN]
    hub.failures["model.safetensors"] = 403
    assert "can't download" in run("pull", "test/model", "--revision", OLDER, status=1)
    assert [row[1::2] for row in listed()] == [
        [OLDER, "no: model.safetensors is missing"],
        ["main", "yes"],
    ]
    run("rm", "test/model", "--revision", OLDER)
    assert [row[1::2] for row in listed()] == [["main", "yes"]]


def test_a_model_that_has_lost_a_file_can_be_deleted_whole(hub, tmp_path):
    run("pull", "test/model")
    [weights] = tmp_path.glob("**/snapshots/*/model.safetensors")
    weights.resolve().unlink()
    assert "is damaged" in run("rm", "test/model", "--revision", "main", status=1)
    assert "Deleted test/model" in run("rm", "test/model")
    assert not weights.parents[2].exists()


def test_each_quantization_is_a_model_of_its_own(hub, tiny_checkpoint, tmp_path):
    repo = hub.commits[MAIN] = tmp_path / "repo"
    (repo / "Q8_0").mkdir(parents=True)
    model = convert(tiny_checkpoint)
    write_gguf(repo / "tiny-F16.gguf", *model, "F16")
    write_gguf(repo / "Q8_0/tiny-Q8_0.gguf", *model, "Q8_0", tensors_per_shard=12)
    assert run("pull", "test/model:f16").endswith("tiny-F16.gguf\n")
    run("pull", "test/model:Q8_0")
    assert [row[::3] for row in listed()] == [["test/model:F16", "yes"], ["test/model:Q8_0", "yes"]]
    for wrong in "test/model:", "test/model:Q4_0":
        assert "has no" in run("rm", wrong, status=1)
    run("rm", "test/model:q8_0")
    assert [row[0] for row in listed()] == ["test/model:F16"]
    assert len(list(tmp_path.glob("cache/models--*/blobs/*"))) == 1


def test_a_folder_is_neither_pulled_nor_deleted(hub, tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "mine")
    assert "on this machine already" in run("pull", str(folder), status=1)
    assert "has no" in run("rm", str(folder), status=1)
    assert (folder / "config.json").exists()


def test_with_no_terminal_a_download_is_logged_and_a_cached_file_is_not(hub, caplog, monkeypatch):
    monkeypatch.setattr("triolet.model._sources._downloads.REPORT_SECONDS", 0)
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 4 * 2**20)
    with caplog.at_level("INFO", "triolet"):
        run("pull", "test/model")
        start, progress, *_, end = (each for each in caplog.messages if "safetensors" in each)
        assert start == "downloading model.safetensors of test/model: 6 MiB"
        assert progress == "downloading model.safetensors of test/model: 4 MiB of 6 MiB"
        assert re.fullmatch(r"downloaded model.safetensors of test/model in \d+ s", end)
        caplog.clear()
        run("pull", "test/model")
        assert "download" not in caplog.text


def test_an_embedding_model_is_pulled_and_runs_here(monkeypatch):
    monkeypatch.setattr("triolet._cli._pull.running_command", nullcontext)
    result = CliRunner().invoke(main, ["pull", "sentence-transformers/all-MiniLM-L6-v2"])
    assert (result.exit_code, "can't run" in result.stderr) == (0, False)
    assert (Path(result.stdout.split(" is in ")[1].strip()) / "model.safetensors").exists()
