"""``/openapi.json`` is valid, has every route, and agrees with what the routes do."""

import re

import jsonschema
import openapi_spec_validator
import pytest

from tests.fake_encoders import FakeEncoder, open_encoding_runtime
from tests.fakes import END
from triolet.http import create_app
from triolet.http._openapi.operations import OPERATIONS

SAMPLES = True, 3, 0.5, "word", ["word"], {"word": "word"}  # One of each JSON type.


@pytest.fixture
async def runtime(mock_clock):
    async with open_encoding_runtime(FakeEncoder(mock_clock, 512)) as runtime:
        yield runtime


@pytest.fixture
def app(runtime):
    return create_app(runtime)


async def read_document(app, **options):
    return await (await app.test_client().get("/openapi.json", **options)).get_json()


def list_operations(document):
    return [
        (method, path, operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]


def body_of(operation):
    return operation.get("requestBody", {}).get("content", {}).get("application/json", {})


async def check_answer(document, operation, response):
    responses = operation["responses"]
    described = responses["default" if response.status_code >= 400 else str(response.status_code)]
    if response.status_code != 204:
        schema = described["content"][response.mimetype]["schema"]
        value = await (response.get_json() if response.is_json else response.get_data(True))
        jsonschema.validate(value, schema | {"components": document["components"]})


async def test_it_is_valid_and_describes_every_route_and_no_other(app):
    document = await read_document(app)
    openapi_spec_validator.validate(document)
    routes = {
        (method.lower(), re.sub(r"<(path:)?(\w+)>", r"{\2}", rule.rule))
        for rule in app.url_map.iter_rules()
        for method in rule.methods - {"HEAD", "OPTIONS"}
    }
    operations = list_operations(document)
    assert {(method, path) for method, path, it in operations if "summary" in it} == routes
    assert len(routes) == len(OPERATIONS)
    assert not any("security" in operation for *_, operation in operations)


async def test_it_needs_no_key_says_which_routes_do_and_knows_where_it_is_mounted(runtime):
    app = create_app(runtime, api_key="sesame")
    app.add_url_rule("/mine/<int:number>", "mine", lambda number: "")
    response = await app.test_client().get("/llm/openapi.json", root_path="/llm")
    document = await response.get_json()
    openapi_spec_validator.validate(document)
    assert document["servers"] == [{"url": "/llm"}]
    assert "/mine/{number}" in document["paths"]
    for method, path, operation in list_operations(document):
        response = await app.test_client().open(re.sub("{.*}", "1", path), method=method.upper())
        assert (response.status_code == 401) == ("security" in operation), path


async def test_every_example_works_and_every_answer_fits_its_schema(app):
    document, client = await read_document(app), app.test_client()
    stored = await client.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 2})
    chat = body_of(document["paths"]["/streams"]["post"])["example"]
    stream = await client.post("/streams", json=chat | {"max_tokens": 2})
    names = {
        "response_id": (await stored.get_json())["id"],
        "key": (await stream.get_json())["id"],
        "name": "icon.svg",
    }
    deletions_last = sorted(list_operations(document), key=lambda it: it[0] == "delete")
    for method, path, operation in deletions_last:
        options = {"json": body["example"]} if (body := body_of(operation)) else {}
        response = await client.open(path.format(**names), method=method.upper(), **options)
        assert response.status_code < 300, path
        await check_answer(document, operation, response)
        if body:
            jsonschema.validate(body["example"], body["schema"])
            await check_answer(document, operation, await client.post(path, data="not JSON"))


@pytest.mark.parametrize(
    "path",
    [
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/embeddings",
        "/v1/rerank",
        "/tokenize",
        "/detokenize",
    ],
)
async def test_a_route_refuses_what_its_schema_does_and_takes_the_ends_of_each_range(app, path):
    body = body_of((await read_document(app))["paths"][path]["post"])
    schema, client = body["schema"], app.test_client()
    # The example's limit would hide a value under another name, so a bias ends the reply instead.
    example = {name: value for name, value in body["example"].items() if "max_" not in name}
    example["logit_bias"] = {str(END): 100}

    async def is_refused(fields):
        return (await client.post(path, json=example | fields)).status_code == 400

    for name, field in schema["properties"].items():
        assert await is_refused({name: None}) or name not in schema["required"], name
        validator = jsonschema.Draft202012Validator(field)
        ends = [field[end] for end in ("minimum", "maximum") if end in field]
        for value in (*SAMPLES, *(end + step for end in ends for step in (-1, 1))):
            is_ignored = name == "model" or value in field.get("enum", ())  # Here True equals 1.
            if not (is_ignored or validator.is_valid(value)):
                assert await is_refused({name: value}), (name, value)
        for value in ends:
            assert not await is_refused({name: value}), (name, value)
