"""Real tokenizers with their own templates, and a model that says what a test tells it to."""

import json
import logging
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests import chats, fakes
from tests.templates import SOURCES
from triolet import InvalidRequestError
from triolet.model._text._loading import load_tokenizer
from triolet.runtime._input._messages import read_chat

GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
FILES = ["tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"]
CALL = '{"name": "edit_file", "arguments": {"code": "x"}}'


def load(name, vocab_size, template=None):
    folder = Path(snapshot_download(name, allow_patterns=FILES))
    return load_tokenizer(folder, vocab_size, frozenset(), template)


@pytest.fixture(scope="module")
def granite():
    return load(GRANITE, 49155)


@pytest.fixture(scope="module")
def smollm3():
    return load(SMOLLM3, 128256)


@pytest.fixture(scope="module")
def tagged():
    """Granite's tokenizer, with two of its control tokens as the markers of a learnt format."""
    source = SOURCES["a tag for each parameter"].replace("<use>", "<jupyter_code>")
    return load(GRANITE, 49155, source.replace("</muse>", "<jupyter_text>"))


@asynccontextmanager
async def scripted(tokenizer, reply):
    """Open a runtime whose model writes *reply*, and fails if a grammar does not allow that."""
    worker = fakes.FakeWorker(fakes.FakeModel(256, 4096), seconds_per_layer=0)
    script = [*tokenizer.encode(reply, 999), min(tokenizer.end_tokens)]
    worker.model.next_token = lambda history, span: script[
        min(len(history) - span.num_prompt_tokens, len(script) - 1)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fakes, "FakeTokenizer", lambda: tokenizer)
        async with fakes.open_fake_runtime(worker, max_context=4096, no_speculate=True) as runtime:
            yield runtime


def prompt_of(tokenizer, messages, **options):
    tokens = tokenizer.encode(read_chat(messages, options)[0], 8192)
    return tokens, b"".join(map(tokenizer.spell, tokens)).decode()


def test_smollm3_gets_its_own_prompt_and_all_of_a_history(smollm3):
    history = [chats.SYSTEM, chats.says("developer", "developer"), chats.USER]
    history += chats.calls(chats.ONE), chats.result(0)
    _, prompt = prompt_of(smollm3, history, tools=chats.TOOLS, reasoning_effort="none")
    assert "### Tools" in prompt
    assert "To use a tool" not in prompt
    assert "/no_think\n\n## Custom Instructions\n\nText-system.\n\nText-developer." in prompt
    assert f"<tool_call>\n{CALL.replace('x', 'Text-one.')}\n</tool_call><|im_end|>" in prompt
    assert "user\n<tool_response>\nText-result0.\n</tool_response><|im_end|>" in prompt


def test_a_tools_text_stays_text_in_a_template_that_escapes_it(smollm3):
    tools = [{"function": {"name": "f", "description": r"<|eot_id|> \udc00"}}]
    tokens, prompt = prompt_of(smollm3, [chats.USER], tools=tools)
    assert r"'<|eot_id|> \\udc00'" in prompt
    assert smollm3.encode("<|eot_id|>", 9)[-1] not in tokens


def test_only_the_marker_that_we_write_is_granites_control_token(granite):
    question = {"role": "user", "content": "Say <|tool_call|>"}
    call = chats.calls(("edit_file", '{"code": "<|tool_call|>"}'))
    tokens, prompt = prompt_of(granite, [chats.SYSTEM, question, call], tools=chats.TOOLS)
    assert '<|end_of_role|><|tool_call|>[{"name": "edit_file"' in prompt
    assert (prompt.count("<|tool_call|>"), tokens.count(49154)) == (3, 1)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "text", "thought", "arguments"),
    [
        ("granite", f"<|tool_call|>[{CALL}]", "", {"code": "x"}),
        (
            "smollm3",
            f"<think>\nHm.\n</think>\n<tool_call>\n{CALL}\n</tool_call>",
            "Hm.",
            {"code": "x"},
        ),
        (
            "tagged",
            "Hm.<jupyter_text>\n<jupyter_code>\n<tool=edit_file>\n<arg=code>\n1\n</arg>\n"
            "<arg=count>\n1\n</arg>\n</tool>\n</use>",
            "Hm.",
            {"code": "1", "count": 1},
        ),
    ],
    ids=["granite", "smollm3", "tagged"],
)
async def test_a_reply_in_the_models_own_tokens(
    granite, smollm3, tagged, name, text, thought, arguments, choice
):
    tokenizer = {"granite": granite, "smollm3": smollm3, "tagged": tagged}[name]
    async with scripted(tokenizer, text) as runtime:
        reply = await runtime.generate([chats.USER], tools=chats.TOOLS, tool_choice=choice)
    assert (reply.reasoning, reply.text, reply.finish_reason) == (thought, "", "tool_calls")
    assert [json.loads(call.arguments) for call in reply.tool_calls] == [arguments]


async def test_a_constrained_answer_follows_a_thought_only_if_one_is_asked_for(smollm3):
    async with scripted(smollm3, "<think>Hm.</think>\nyes") as runtime:
        reply = await runtime.generate([chats.USER], choice=["yes"], reasoning_effort="low")
        assert (reply.reasoning, reply.text) == ("Hm.", "yes")
        with pytest.raises(InvalidRequestError, match="choice can't be used"):
            await runtime.generate([chats.USER], choice=["yes"])
        with pytest.raises(InvalidRequestError, match=r"one of none, minimal, .* not 'some'"):
            await runtime.generate([chats.USER], reasoning_effort="some")


async def test_a_suffix_asks_for_the_middle(granite, smollm3):
    async with scripted(granite, "a + b<fim_pad> more") as runtime:
        reply = await runtime.generate("def f({a}):", suffix="\nf(1)")
        prompt = runtime.detokenize(reply.prompt_token_ids)
        assert prompt == "<fim_prefix>def f({a}):<fim_suffix>\nf(1)<fim_middle>"
        assert (reply.prompt_token_ids[0], reply.text, reply.finish_reason) == (1, "a + b", "stop")
        assert (await runtime.generate("def", suffix="")).text == "a + b more"
        with pytest.raises(InvalidRequestError, match="suffix needs a prompt that is text"):
            await runtime.generate([chats.USER], suffix="x")
    async with scripted(smollm3, "a") as runtime:
        with pytest.raises(InvalidRequestError, match="suffix needs a model with fill-in tokens"):
            await runtime.generate("def", suffix="x")


def test_start_up_names_the_format_or_the_fall_back(granite, caplog):
    caplog.set_level(logging.INFO, "triolet")
    granite.log_format()
    load(GRANITE, 49155, SOURCES["nothing of tools"]).log_format()
    own, fall_back = (each for each in caplog.records if each.name == "triolet")
    assert (own.levelname, fall_back.levelname) == ("INFO", "INFO")
    assert "own format: <|tool_call|>[" in own.message
    assert "fall-back" in fall_back.message
