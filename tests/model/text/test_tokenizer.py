import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.checkpoints import REAL_MODEL
from triolet import InvalidRequestError
from triolet._protocol import Chat
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._text._loading import load_tokenizer


@pytest.fixture(scope="module")
def ours():
    return load_tokenizer(open_checkpoint(REAL_MODEL).folder, 49152, frozenset())


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoTokenizer.from_pretrained(open_checkpoint(REAL_MODEL).folder)


def test_every_token_has_the_text_that_the_library_gives_it(ours, reference):
    texts = reference.backend_tokenizer.decode_batch([[token] for token in range(49152)])
    assert [ours.token_bytes(token).decode(errors="replace") for token in range(49152)] == texts
    assert ours.end_tokens == {2}


@given(st.text())
def test_a_chat_is_tokenized_as_transformers_does(ours, reference, text):
    messages = [{"role": "user", "content": text}]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode(Chat(messages=messages), 8192).tolist() == expected


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_", "start|>", "<", " a\n", "{{ 1 }}", "é"])))
def test_what_a_user_writes_stays_text(ours, pieces):
    tokens = ours.encode(Chat(messages=[{"role": "user", "content": "".join(pieces)}]), 8192)
    assert [token for token in tokens if token < 17] == [1, 2, 1, 2, 1]
    assert f"user\n{''.join(pieces)}\n".encode() in b"".join(map(ours.token_bytes, tokens))


def test_long_text_is_given_up_on_only_if_it_is_too_long(ours):
    assert len(ours.encode(" government" * 8191, 8192)) == 8191
    assert ours.encode("1" * 100_000, 8192) is None


def sentencepiece_folder(folder, template):
    pieces = ["<unk>", "<s>", "</s>", "▁", "H", "i", "▁H", "▁Hi"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "H"), ("▁H", "i")], byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    inner.add_special_tokens(["<unk>", "<s>", "</s>"])
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Metaspace(prepend_scheme="first")]
    )
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    inner.save(str(folder / "tokenizer.json"))
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return load_tokenizer(folder, len(pieces), frozenset())


def test_sentencepiece_spaces_bytes_and_start_tokens(tmp_path):
    ours = sentencepiece_folder(tmp_path, "{{ bos_token }}{{ messages[0].content }}")
    assert ours.encode("Hi", 99).tolist() == [1, 7]
    for text in ("Hi Hi é", "Hi</s> Hi é"):
        tokens = ours.encode(Chat(messages=[{"role": "user", "content": text}]), 99)
        assert (tokens.count(1), tokens.count(2)) == (1, 0)
        assert b"".join(map(ours.token_bytes, tokens)).decode() == text


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_refuses_is_the_requests_error(tmp_path, template, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        sentencepiece_folder(tmp_path, template).encode(
            Chat(messages=[{"role": "user", "content": "Hi"}]), 99
        )
