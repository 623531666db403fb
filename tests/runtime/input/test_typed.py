"""Classes as ``json_schema``, and functions as ``tools``."""

import dataclasses
import datetime
import enum
import functools
import json
import pickle
from typing import Annotated, Literal, TypedDict

import attrs
import jsonschema
import pydantic
import pytest

import triolet
from tests.fakes import FakeModel, FakeWorker, open_fake_runtime
from triolet.runtime._input._schemas import arguments_type, function_schema, parse, type_schema

HI = [{"role": "user", "content": "Hi"}]


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class PydanticCity(pydantic.BaseModel):
    title: Literal["Paris", "Rome"]
    size: Size


@dataclasses.dataclass
class DataCity:
    title: Literal["Paris", "Rome"]
    size: Size


@attrs.frozen
class AttrsCity:
    title: Literal["Paris", "Rome"]
    size: Size


@attrs.frozen
class Tree:
    children: "list[Tree]"


@dataclasses.dataclass
class Trip:
    stops: list[AttrsCity]


class Visit(TypedDict):
    size: Size


class Picky(pydantic.BaseModel):
    flags: Annotated[set[bool], pydantic.Field(max_length=1)]  # A grammar can't enforce a set.

    @pydantic.model_validator(mode="after")
    def refuse(self):
        raise ValueError("nothing is good enough")


def book(city: DataCity, day: "datetime.date", nights: int = 1):
    """Book a hotel.

    It must have rooms.

    Args:
        day: When to arrive.
    """


async def test_each_kind_of_class_constrains_the_reply_and_comes_back(tiny_checkpoint):
    async with triolet.open_runtime(tiny_checkpoint) as runtime:
        generate = functools.partial(runtime.generate, seed=1, max_tokens=200)
        for kind in PydanticCity, DataCity, AttrsCity:
            reply = await generate(HI, json_schema=kind, n=2)
            for choice in reply, reply.choices[1], pickle.loads(pickle.dumps(reply)):
                data = json.loads(choice.text)
                assert choice.parsed == kind(title=data["title"], size=Size(data["size"]))
        start = await runtime.prepare(HI, json_schema=DataCity)
        assert isinstance((await runtime.generate(start)).parsed, DataCity)
        assert (await generate(HI, json_schema={"const": [1]})).parsed == [1]
        assert (await generate(HI, max_tokens=1)).parsed is None

        for options, cause in [
            ({"json_schema": DataCity, "max_tokens": 3}, "cut off after 3 tokens"),
            ({"json_schema": Picky}, "nothing is good enough"),
        ]:
            reply = await generate(HI, **options)
            with pytest.raises(triolet.ParseError, match=cause):
                _ = reply.parsed
        async with runtime.stream(HI, json_schema=DataCity) as stream:
            with pytest.raises(triolet.ParseError, match="not whole"):
                _ = stream.choice(0).parsed


@pytest.mark.parametrize(
    ("kind", "data", "value"),
    [
        (Tree, {"children": [{"children": []}]}, Tree([Tree([])])),
        (
            Trip,
            {"stops": [{"title": "Rome", "size": "large"}]},
            Trip([AttrsCity("Rome", Size.LARGE)]),
        ),
        (Visit, {"size": "small"}, {"size": Size.SMALL}),
        (list[DataCity], [{"title": "Rome", "size": "small"}], [DataCity("Rome", Size.SMALL)]),
    ],
)
def test_nested_and_recursive_types_allow_no_other_fields(kind, data, value):
    validator, text = jsonschema.Draft202012Validator(type_schema(kind)), json.dumps(data)
    assert validator.is_valid(data)
    assert not validator.is_valid(json.loads(text.replace("}", ', "other": 1}', 1)))
    assert parse(kind, text) == value
    with pytest.raises(ValueError, match=r"(?i)expected|should be"):
        parse(kind, "1")


def test_a_function_is_described_by_its_annotations_and_docstring():
    function = function_schema(functools.partial(book, city=None))["function"]
    assert function == {
        "name": "book",
        "description": "Book a hotel.\n\nIt must have rooms.",
        "parameters": {
            "type": "object",
            "properties": {
                "day": {"type": "string", "format": "date", "description": "When to arrive."},
                "nights": {"type": "integer"},
            },
            "required": ["day"],
            "additionalProperties": False,
        },
    }


def test_a_parameter_may_be_described_by_a_pydantic_field():
    def search(
        query: str = pydantic.Field(description="What to find."),
        count: int = pydantic.Field(5, le=9),
    ): ...

    parameters = function_schema(search)["function"]["parameters"]
    assert parameters["required"] == ["query"]
    assert parameters["properties"] == {
        "query": {"type": "string", "description": "What to find."},
        "count": {"type": "integer", "default": 5, "maximum": 9},
    }
    # The default must be passed, or the function would get the field itself.
    assert parse(arguments_type(search), '{"query": "a"}') == {"query": "a", "count": 5}


def test_only_the_annotations_that_the_model_sees_need_to_exist():
    def search(database: "Nowhere", sizes: list["Size"]) -> "Nowhere": ...  # noqa: F821

    kind = arguments_type(functools.partial(search, database=None))
    assert parse(kind, '{"sizes": ["small"]}') == {"sizes": [Size.SMALL]}


async def test_the_arguments_of_a_call_have_the_functions_types():
    def script(name, **arguments):
        return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"

    worker, tools = (
        FakeWorker(FakeModel(128), seconds_per_layer=0),
        [book, {"function": {"name": "plain"}}],
    )
    worker.model.script = (
        script("book", city={"title": "Rome", "size": "large"}, day="2030-01-02")
        + script("plain", day="2030-01-02")
        + script("book", day="soon")
    )
    async with open_fake_runtime(worker, max_context=2048) as runtime:
        assert "When to arrive." in runtime.detokenize(await runtime.tokenize(HI, tools=tools))
        typed, plain, wrong = (await runtime.generate(HI, tools=tools)).tool_calls
    assert typed.parsed == {"city": DataCity("Rome", Size.LARGE), "day": datetime.date(2030, 1, 2)}
    assert plain.parsed == {"day": "2030-01-02"}
    with pytest.raises(triolet.ParseError, match="arguments of book are wrong"):
        _ = wrong.parsed


def bare(city): ...
def spread(*cities: str): ...
def unknown(city: "Nowhere"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("options", "param", "cause"),
    [
        ({"tools": [book, bare]}, "tools[1]", "parameter city has no annotation"),
        ({"tools": [spread]}, "tools[0]", "cities is variadic positional"),
        ({"tools": [unknown]}, "tools[0]", "Nowhere"),
        ({"tools": [lambda: 0]}, "tools[0]", "needs a name"),
        ({"tools": book}, "tools", "must be a list"),
        ({"json_schema": FakeWorker}, "json_schema", "FakeWorker, for which no JSON schema"),
        ({"json_schema": DataCity("Rome", Size.SMALL)}, "json_schema", "must be an object"),
    ],
)
async def test_what_has_no_schema_is_refused_by_name(options, param, cause):
    async with open_fake_runtime() as runtime:
        with pytest.raises(triolet.InvalidRequestError, match=cause) as caught:
            await runtime.generate(HI, **options)
    assert caught.value.param == param
