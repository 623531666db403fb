"""The templates, end tokens and sampling of a GGUF file, and tokenizers that are refused."""

import pytest
from gguf import TokenType

from tests.model.text.gguf.parts import prefixed
from triolet._errors import InvalidRequestError, StartupError
from triolet._protocol import Chat

CHAT = Chat(messages=[{"role": "user", "content": "hi"}])
TWO_TOKENS = {"tokens": ["a", "b"], "token_type": [1, 1], "merges": ["a b"]}


def rendered(tokenizer, chat):
    return b"".join(map(tokenizer.spell, tokenizer.encode(chat, 1000))).decode()


def test_the_template_for_tools_serves_only_chats_that_have_some(load):
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}plain {{ messages[-1].content }}",
        "tokenizer.chat_template.tool_use": "{{ tools | tojson }}{% for m in messages %}"
        "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}"
        "\n</tool_call>{% endfor %}{% endfor %} with tools",
    }
    tokenizer, _ = load(templates)
    assert rendered(tokenizer, CHAT) == "<|im_start|>plain hi"
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    assert rendered(tokenizer, Chat(messages=CHAT.messages, tools=tools)).endswith("hi with tools")


def test_a_template_may_be_missing_or_replaced(load):
    with pytest.raises(InvalidRequestError, match="no chat template"):
        load({"tokenizer.chat_template": None})[0].encode(CHAT, 100)
    tokenizer, _ = load({"tokenizer.chat_template": "chatml"}, "{{ eos_token }}")
    assert rendered(tokenizer, CHAT) == "<|im_end|>"


def test_a_reply_ends_at_the_tokens_that_the_file_names_and_at_the_usual_ones(load):
    texts = ["<eos>", "a", "b", "ab", "<|eot_id|>", "<end_of_turn>", "<|eom_id|>", "<x>", "<y>"]
    kinds = [TokenType.NORMAL] * 4 + [TokenType.USER_DEFINED] * 2 + [TokenType.CONTROL] * 3
    values = prefixed(tokens=texts, token_type=[*map(int, kinds)], merges=["a b"])
    tokenizer, _ = load(values | prefixed(eos_token_id=7, eot_token_id=8, eom_token_id=999))
    assert tokenizer.end_tokens == {4, 5, 6, 7, 8}


def test_sampling_is_as_it_was_written_and_what_we_lack_is_named(load, caplog):
    stated = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "penalty_repeat": 1.1}
    stated |= {"mirostat": 2, "xtc_probability": 0.0, "penalty_last_n": 64}
    _, options = load({f"general.sampling.{key}": value for key, value in stated.items()})
    assert options == {
        "temperature": 0.6,
        "top_p": 0.95,
        "top_k": 20,
        "min_p": 0.05,
        "repetition_penalty": 1.1,
    }
    named = [message.split()[0].removeprefix("general.sampling.") for message in caplog.messages]
    assert named == ["mirostat", "penalty_last_n"]
    assert load({})[1] == {}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"pre": "novel"}, "the pre-tokenizer 'novel', which is not supported"),
        ({"pre": None}, "names no pre-tokenizer"),
        ({"model": "bert"}, "a tokenizer of the kind 'bert'"),
        ({"model": "llama"}, "it lacks the list tokenizer.ggml.scores"),
        ({"model": "llama", "scores": [0.0]}, "it has 400 tokens, but 1 scores"),
        ({"model": "llama", "metaspace.prepend_scheme": "often"}, "prepend_scheme 'often'"),
        ({"normalizer.lowercase": True}, "normalizer.lowercase, which is not supported"),
        ({"token_type": [1]}, "it has 400 tokens, but 1 types"),
        ({"tokens": [1, 2]}, "each item of its tokenizer.ggml.tokens must be text"),
        (TWO_TOKENS, "lacks a token to merge 'a' and 'b'"),
        (TWO_TOKENS | {"tokens": ["a", "a"]}, "its vocabulary has 'a' twice"),
        (
            {"add_bos_token": True, "bos_token_id": None},
            "adds a bos_token to each text, but has none",
        ),
    ],
)
def test_a_tokenizer_whose_tokens_could_be_wrong_is_refused(load, values, cause):
    with pytest.raises(StartupError, match=cause):
        load(prefixed(**values))
