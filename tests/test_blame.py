"""An error names a setting as its user wrote it."""

import re

import pytest
from click.testing import CliRunner

import triolet
from tests.checkpoints import make_tiny_checkpoint
from triolet._blame import warn_of_unknown_variables
from triolet._cli import _flags, main
from triolet._units import parse_size
from triolet.http import create_app


@pytest.fixture
def refusal(monkeypatch):
    """Run a command in this process, whose log and allocator it leaves alone."""
    monkeypatch.setattr(_flags, "prepare_process", lambda: None)
    monkeypatch.setattr(_flags, "open_log", lambda *args: None)

    def run(*arguments, **variables):
        env = {f"TRIOLET_{name.upper()}": str(value) for name, value in variables.items()}
        result = CliRunner().invoke(main, list(map(str, arguments)), env=env)
        assert result.exit_code == 1, result.output
        return result.stderr.removeprefix("Error: ").rstrip()

    return run


def test_a_bad_value_is_blamed_on_its_flag_its_variable_or_its_keyword(refusal):
    cause = " is wrong: 'lots' is not a size; write it like 2GiB, 512M or a number of bytes"
    assert refusal("serve", memory_budget="lots") == f"TRIOLET_MEMORY_BUDGET{cause}"
    assert refusal("serve", "--memory-budget=lots", memory_budget="1G") == f"--memory-budget{cause}"
    with pytest.raises(triolet.StartupError) as caught:
        triolet.open_runtime(memory_budget="lots")
    assert str(caught.value) == f"memory_budget={cause}"

    assert refusal("serve", api_key="").startswith("TRIOLET_API_KEY is wrong")
    assert refusal("serve", log_level="loud").startswith("TRIOLET_LOG_LEVEL is wrong")
    assert "'--port' is not a size" in refusal("serve", cache_size="--port", port=0)
    with pytest.raises(triolet.StartupError, match=r"^api_key= is wrong"):
        create_app(None, api_key="")


async def test_a_remedy_in_python_has_keywords(tiny_checkpoint):
    with pytest.raises(triolet.StartupError, match=r'device= and dtype=, or use backend="torch"$'):
        async with triolet.open_runtime(tiny_checkpoint, backend="cpu", dtype="float32"):
            pass


def test_a_remedy_names_each_setting_as_it_was_given(refusal, tiny_checkpoint):
    message = refusal("serve", tiny_checkpoint, "--port=0", "--dtype=float32", backend="cpu")
    assert message.endswith("leave out --device and --dtype, or use TRIOLET_BACKEND=torch")


def test_a_model_that_came_from_a_variable_is_blamed_on_it(refusal, tmp_path):
    assert refusal("serve", port=0, model=tmp_path).startswith("TRIOLET_MODEL: ")
    assert "TRIOLET" not in refusal("serve", tmp_path, port=0, model=tmp_path)


def test_a_misspelt_variable_gets_the_nearest_name_and_never_its_value(monkeypatch, caplog):
    right = {"TRIOLET_MODEL": "a/b", "TRIOLET_LOG_FORMAT": "text"}
    links = {"TRIOLET_SERVICE_HOST": "h", "TRIOLET_PORT_80_TCP": "t", "TRIOLET_A_PORT": "tcp://h"}
    wrong = dict.fromkeys(["TRIOLET_APIKEY", "TRIOLET_MEM_BUDGET", "triolet_port"], "sesame")
    for name, value in (right | links | wrong).items():
        monkeypatch.setenv(name, value)
    warn_of_unknown_variables()
    assert [(line.split()[0], line.split()[-1]) for line in caplog.messages] == [
        ("TRIOLET_APIKEY", "TRIOLET_API_KEY"),
        ("TRIOLET_MEM_BUDGET", "TRIOLET_MEMORY_BUDGET"),
        ("triolet_port", "TRIOLET_PORT"),
    ]
    assert "sesame" not in caplog.text


async def test_the_one_budget_that_is_advised_holds_a_chat(tmp_path):
    """This model's blocks, and the tensors of one of its steps, are large beside its weights."""
    shape = {"num_attention_heads": 64, "num_key_value_heads": 64, "head_dim": 128}
    model = make_tiny_checkpoint(tmp_path / "model", num_hidden_layers=4, **shape)
    settings = {"backend": "torch", "dtype": "float32", "cache_dir": tmp_path / "cache"}
    with pytest.raises(triolet.StartupError) as caught:
        async with triolet.open_runtime(model, memory_budget="1MiB", **settings):
            pass
    advice = r'a memory budget of 1 MiB is too small for this model; use memory_budget="(\w+)", \D+'
    budget = re.fullmatch(advice, str(caught.value))[1]
    async with triolet.open_runtime(model, memory_budget=budget, **settings) as runtime:
        assert runtime.statistics().memory.budget_bytes == parse_size(budget)
        assert 2048 <= runtime.limits.max_context < 4096
