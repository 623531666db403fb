"""Each image reaches any template once, in any role."""

from array import array

import pytest

from tests import chats
from tests.chats import HISTORIES, TOOLS
from tests.templates import SOURCES
from triolet import InvalidRequestError
from triolet.model._text.templates._images import number_images, take_marks
from triolet.model._text.templates._template import ChatTemplate

# Like SmolVLM's, it takes only lists, and writes no space before an image that comes first.
ONLY_PARTS = (
    "{% for m in messages %}{{ m.role }}:{{ ' ' if m.content[0].type != 'image' }}"
    "{% for part in m.content %}{{ '<img>' if part.type == 'image' else part.text }}{% endfor %};"
    "{% endfor %}"
)


def with_images(messages):
    return [{**each, "content": [each.get("content") or "", b"image"]} for each in messages]


@pytest.mark.parametrize("kind", SOURCES)
def test_no_history_loses_an_image(kind):
    template = ChatTemplate(SOURCES[kind], {}, image_placeholder="<img>")
    for name, messages in HISTORIES.items():
        prompt, numbers = take_marks(chats.prompt_of(template, with_images(messages), tools=TOOLS))
        assert sorted(numbers) == list(range(len(messages))), name
        assert prompt.count("<img>") == len(messages), name


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Hello", "user: Hello;"),
        ([b"1", "What?"], "user:<img>What?;"),
        (["a", "b", b"1", b"2", " c"], "user: a\nb<img><img> c;"),
    ],
)
def test_a_template_that_takes_parts_writes_the_placeholders_itself(content, expected):
    template = ChatTemplate(ONLY_PARTS, {}, image_placeholder="<img>")
    prompt = chats.prompt_of(template, [{"role": "user", "content": content}])
    assert take_marks(prompt)[0] == expected


def test_images_are_numbered_in_the_order_of_their_marks():
    number_images(tokens := array("i", [5, 9, 6, 9, 9]), 9, [2, 0, 1], 3)
    assert list(tokens) == [5, ~2, 6, ~0, ~1]


@pytest.mark.parametrize(("tokens", "numbers"), [([9], [0]), ([9, 9], [0, 0]), ([9] * 3, [0, 1])])
def test_a_template_that_drops_or_repeats_an_image_is_named(tokens, numbers):
    with pytest.raises(InvalidRequestError, match="each of the 2 image"):
        number_images(array("i", tokens), 9, numbers, 2)
