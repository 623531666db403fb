"""``triolet chat`` with a model of its own, over a real terminal and over pipes."""

import re

import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tests.checkpoints import REAL_MODEL, make_tiny_checkpoint
from tests.cli.terminal import CTRL_A, CTRL_C, CTRL_D, UP, open_terminal, pipe


@pytest.fixture(scope="module")
def escaping_model(tmp_path_factory):
    """A model with a context of 128 tokens that says nothing but the escape character."""
    folder = make_tiny_checkpoint(tmp_path_factory.mktemp("escape"), max_position_embeddings=128)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        tensor[:] = "norm" in name or "embed" in name
    [escape] = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("\x1b").ids
    tensors["model.embed_tokens.weight"][escape] = 4
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_session_edits_lines_remembers_turns_and_outlives_ctrl_c():
    with open_terminal(REAL_MODEL, "--temperature=0", "--threads=1") as terminal:
        assert f"Loading {REAL_MODEL}" in terminal.read_to_prompt()

        terminal.type(f"never sent{CTRL_C}")
        terminal.read_to_prompt()

        terminal.send("Tell a long story about a lighthouse.")
        terminal.read_until(" the ")
        terminal.type(CTRL_C)
        assert "Stopped" in terminal.read_to_prompt()

        reply = terminal.enter(f"France?{CTRL_A}What is the capital of ")
        assert "Paris" in reply
        assert "outcome=" not in reply
        assert "Rome" in terminal.enter("And of Italy?")

        assert "Started over" in terminal.enter("/new")
        assert terminal.enter(UP * 3) == reply  # So the stopped turn had left no trace either.

        terminal.type(CTRL_D)
        assert terminal.process.wait(60) == 0


def test_a_message_that_can_never_fit_is_refused_and_the_session_goes_on(escaping_model):
    with open_terminal(escaping_model) as terminal:
        terminal.read_to_prompt()
        assert "maximum context length is 128" in terminal.enter("a " * 200)
        assert "Cut off at the end of the context" in terminal.enter("Hi")
        assert "dropped the oldest 2 messages" in terminal.enter("Hi")


def test_piped_lines_get_replies_with_escapes_spelled_out_beyond_a_full_context(escaping_model):
    flags = "--max-tokens", "3", "--system", "Be brief.", "--stall-timeout", "10m"
    status, output, notes = pipe("Hello\n\n" * 12, escaping_model, *flags)
    assert (status, output) == (0, "\\x1b\\x1b\\x1b\n" * 12)
    assert re.search(r"dropped the oldest \d+ messages", notes)
    assert "Cut off at --max-tokens" in notes


def test_a_bad_flag_is_an_error_before_the_model_is_looked_for():
    status, _, notes = pipe("", "no/such-model", "--top-p", "2")
    assert (status, notes) == (1, "Error: --top-p must be a number from 0 to 1, not 2.0\n")
    status, _, notes = pipe("", "no/such-model", "--image", "gone.png")
    assert (status, "'gone.png' does not exist" in notes) == (2, True)
    status, _, notes = pipe("", "no/such-model", "Why is the sky blue?")
    assert (status, "give a message as --prompt" in notes) == (2, True)
