"""The files beside ``tokenizer.json``, against what ``transformers`` makes of the same folder."""

import json

import pytest
import tokenizers
import transformers

from triolet import InvalidRequestError, StartupError
from triolet._protocol import Chat
from triolet.model._text._loading import load_default_options, load_tokenizer

MESSAGES = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


@pytest.fixture
def folder(tmp_path):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({piece: index for index, piece in enumerate(alphabet)}, [])
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<s>"])
    inner.add_tokens(["</s>"])
    inner.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def load(folder, template=None):
    return load_tokenizer(folder, 300, frozenset(), template and str(template))


def encode(tokenizer, prompt):
    return list(tokenizer.encode(prompt, 9999))


def prompt_of(tokenizer, **chat):
    return b"".join(
        map(tokenizer.spell, encode(tokenizer, Chat(messages=MESSAGES, **chat)))
    ).decode()


def says(word):
    return word + " {{ messages[-1].content }}"


def listing(**templates):
    return [{"name": name, "template": source} for name, source in templates.items()]


PLACES = {
    "tokenizer_config.json": {"chat_template": says("config")},
    "chat_template.jinja": says("jinja"),
    "additional_chat_templates/default.jinja": says("folder"),
    "chat_template.json": {"chat_template": says("json")},
    "processor_config.json": {"chat_template": says("processor")},
    "preprocessor_config.json": {},
}


@pytest.mark.parametrize(
    ("names", "word"),
    [
        ("tokenizer_config.json chat_template.json", "config"),
        ("tokenizer_config.json chat_template.json chat_template.jinja", "jinja"),
        ("tokenizer_config.json additional_chat_templates/default.jinja", "folder"),
        ("chat_template.jinja additional_chat_templates/default.jinja", "folder"),
    ],
)
def test_a_model_of_text_has_its_tokenizers_template(folder, names, word):
    write(folder, {name: PLACES[name] for name in names.split()})
    theirs = transformers.TokenizersBackend.from_pretrained(folder)
    assert prompt_of(load(folder)) == theirs.apply_chat_template(MESSAGES, tokenize=False)
    assert prompt_of(load(folder)) == f"{word} Hi"


@pytest.mark.parametrize(
    ("names", "word"),
    [
        ("chat_template.json", "json"),
        ("preprocessor_config.json tokenizer_config.json chat_template.jinja", "jinja"),
        (
            "preprocessor_config.json chat_template.jinja additional_chat_templates/default.jinja",
            "jinja",
        ),
        ("preprocessor_config.json chat_template.jinja chat_template.json", "json"),
        ("processor_config.json chat_template.jinja chat_template.json", "processor"),
    ],
)
def test_a_model_with_a_processor_has_the_processors_template(folder, names, word):
    write(folder, {name: PLACES[name] for name in names.split()})
    theirs, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    assert theirs["chat_template"] == says(word)
    assert prompt_of(load(folder)) == f"{word} Hi"


# Both begin and end with white space, which Jinja treats specially beside a tag.
DEFAULT = "  {% macro say(it) %}plain {{ it }}{% endmacro %}\n{{ say(messages[-1].content) }}\n  "
TOOL_USE = """
{{ tools | tojson }}
{% for message in messages %}
{{ message.content }}
{% for call in message.tool_calls %}
<tool_call>
{{ call.function | tojson }}
</tool_call>
{% endfor %}
{% endfor %}
go

"""


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": listing(tool_use=TOOL_USE, default=DEFAULT)}},
        {"tokenizer_config.json": {"chat_template": {"default": DEFAULT, "tool_use": TOOL_USE}}},
        {"chat_template.jinja": DEFAULT, "additional_chat_templates/tool_use.jinja": TOOL_USE},
    ],
    ids=["list", "object", "files"],
)
def test_a_chat_with_tools_gets_the_template_for_those(folder, files):
    write(folder, files)
    ours, theirs = load(folder), transformers.TokenizersBackend.from_pretrained(folder)
    assert prompt_of(ours) == theirs.apply_chat_template(MESSAGES, tokenize=False)
    assert prompt_of(ours, tools=TOOLS) == theirs.apply_chat_template(
        MESSAGES, tools=TOOLS, tokenize=False
    )


def test_named_templates_with_no_default_say_so(folder):
    write(folder, {"tokenizer_config.json": {"chat_template": listing(rag=says("rag"))}})
    with pytest.raises(InvalidRequestError, match="no default one"):
        prompt_of(load(folder))


@pytest.mark.parametrize(
    "content",
    [
        says("mine"),
        json.dumps({"chat_template": says("mine")}),
        json.dumps({"chat_template": listing(default=says("mine"))}),
    ],
)
def test_a_given_template_is_unwrapped_from_json(folder, content):
    write(folder, {"chat_template.jinja": says("jinja"), "given": content})
    assert prompt_of(load(folder, folder / "given")) == "mine Hi"
    assert prompt_of(load(folder, content)) == "mine Hi"


@pytest.mark.parametrize(
    "content",
    ["", "chatml", '{"eos_token": "</s>"}', '{"chat_template": null}', '{"chat_template": [1]}'],
)
def test_a_given_file_with_no_jinja_is_refused(folder, content):
    write(folder, {"given": content})
    with pytest.raises(StartupError, match="given has no Jinja"):
        load(folder, folder / "given")


def test_a_models_own_template_with_no_jinja_is_refused_unless_it_is_replaced(folder):
    write(folder, {"chat_template.jinja": "Entry not found"})
    with pytest.raises(StartupError, match="has no Jinja"):
        load(folder)
    assert prompt_of(load(folder, says("mine"))) == "mine Hi"


def added(**tokens):
    return {"added_tokens_decoder": {name[1:]: token for name, token in tokens.items()}}


NEW = {"content": "<new>", "special": True, "normalized": False, "lstrip": True}


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config.json": added(_258=NEW, _259={"content": "<more>"})
            | {"eos_token": "<new>"}
        },
        {"tokenizer_config.json": added(_257={"content": "</s>", "special": True, "rstrip": True})},
        {
            "tokenizer_config.json": {
                "eos_token": {"__type": "AddedToken", **NEW},
                "bos_token": "<s>",
            }
        },
        {"tokenizer_config.json": {"additional_special_tokens": ["<more>", "<new>"]}},
        {"tokenizer_config.json": {"extra_special_tokens": {"image_token": "<new>"}}},
        {
            "tokenizer_config.json": {
                "image_token": "<new>",
                "pad_token": "<more>",
                "add_bos_token": True,
            }
        },
        {
            "tokenizer_config.json": {"eos_token": "<s>"},
            "special_tokens_map.json": {"eos_token": "</s>"},
        },
        {
            "tokenizer_config.json": added() | {"eos_token": "<s>"},
            "special_tokens_map.json": {"eos_token": "</s>"},
        },
        {
            "tokenizer_config.json": {"eos_token": "<new>"},
            "added_tokens.json": {"<new>": 259, "<more>": 258},
        },
    ],
    ids=[
        "listed",
        "other-flags",
        "named",
        "unnamed",
        "own-names",
        "order",
        "older-file-wins",
        "older-file-loses",
        "oldest-file",
    ],
)
def test_tokens_that_only_the_side_files_have(folder, files):
    template = "{{ bos_token }}|{{ eos_token }}|{{ image_token }}|{{ messages[0].content }}"
    write(folder, files | {"chat_template.jinja": template})
    ours, theirs = load(folder), transformers.TokenizersBackend.from_pretrained(folder)
    text = "a <new> b <more> c </s> d <s>"
    tokens = encode(ours, text)
    assert tokens == theirs.encode(text)
    shown = b"".join(map(ours.token_bytes, tokens)).decode()
    assert shown == theirs.decode(tokens, skip_special_tokens=True)
    assert ours.end_tokens == {theirs.eos_token_id} - {None}
    assert (
        encode(ours, Chat(messages=MESSAGES)) == theirs.apply_chat_template(MESSAGES)["input_ids"]
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (added(_270=NEW), "'<new>' is listed as token 270, but would be 258"),
        (added(_256=NEW), "'<new>' is listed as token 256, but would be 258"),
        (added(_258=7), "don't agree"),
        ({"eos_token": {"text": "</s>"}}, "don't agree"),
        ([], "not a JSON object"),
    ],
)
def test_side_files_that_would_give_wrong_ids_are_refused(folder, config, cause):
    write(folder, {"tokenizer_config.json": config})
    with pytest.raises(StartupError, match=cause):
        load(folder)


def test_an_end_token_that_can_never_be_drawn_is_left_out(folder):
    assert load_tokenizer(folder, 300, frozenset({-1, 257, 300})).end_tokens == {257}


def test_sampling_that_is_not_supported_is_named(folder, caplog):
    config = {"top_k": 5, "suppress_tokens": [3], "num_beams": 1, "typical_p": 0.5}
    write(folder, {"generation_config.json": config})
    assert load_default_options(folder) == {"top_k": 5}
    assert [message.split()[0] for message in caplog.messages] == ["suppress_tokens", "typical_p"]
