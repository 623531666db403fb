"""The routes that embed and rerank, in front of a fake encoder."""

import base64

import pytest
import trio

from tests.fake_encoders import FakeEncoder, fake_vector, open_encoding_runtime
from tests.fakes import open_fake_runtime
from triolet.http import create_app

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
ONE_PAIR = {"query": "q", "documents": ["a" * 5000]}


@pytest.fixture
async def runtime(mock_clock):
    async with open_encoding_runtime(FakeEncoder(mock_clock, 512)) as runtime:
        yield runtime


async def post(runtime, path, body, **access):
    response = await create_app(runtime, **access).test_client().post(path, json=body)
    return response.status_code, await response.get_json()


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ({"input": "abc"}, ["abc"]),
        ({"input": ["a", "", "long text"]}, ["a", "", "long text"]),
        ({"input": [256, 97, 98]}, ["ab"]),
        ({"input": [[256, 97], [256, 98]]}, ["a", "b"]),
        ({"input": "abc", "prompt_name": "query"}, ["q: abc"]),
        ({"input": "x" * 999}, ["x" * 999]),
        ({"input": "x" * 5000, "truncate": True}, ["x" * 999]),
        ({"input": "x" * 5000, "truncate_prompt_tokens": -1}, ["x" * 999]),
        ({"input": ["abcdef", [256, 97, 98, 99]], "truncate_prompt_tokens": 3}, ["ab", "ab"]),
    ],
)
async def test_each_form_of_input_is_embedded(mock_clock, runtime, body, texts):
    num_tokens = sum(1 + len(text) for text in texts)
    assert await post(runtime, EMBED, body) == (
        200,
        {
            "object": "list",
            "model": "embedder",
            "data": [
                {"object": "embedding", "index": index, "embedding": list(fake_vector(text))}
                for index, text in enumerate(texts)
            ],
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
        },
    )
    assert runtime.statistics().requests.completed == 1
    assert runtime.statistics().memory.reserved_bytes == 0


async def test_vectors_can_be_shortened_and_packed(mock_clock, runtime):
    body = {"input": "abc", "dimensions": 2, "encoding_format": "base64"}
    _, answer = await post(runtime, EMBED, body)
    assert base64.b64decode(answer["data"][0]["embedding"]) == fake_vector("abc")[:2].tobytes()


@pytest.mark.parametrize("path", [RERANK, "/rerank", "/v2/rerank"])
async def test_the_best_documents_come_first(mock_clock, runtime, path):
    body = {"query": "q", "documents": ["b", {"text": "c"}, "a"], "top_n": 2}
    _, answer = await post(runtime, path, body)
    assert answer["results"] == [
        {"index": 1, "relevance_score": fake_vector("qc")[0], "document": {"text": "c"}},
        {"index": 0, "relevance_score": fake_vector("qb")[0], "document": {"text": "b"}},
    ]
    assert (answer["model"], answer["usage"]["total_tokens"]) == ("ranker", 9)
    _, answer = await post(runtime, path, body | {"top_n": 0, "return_documents": False})
    assert [list(result) for result in answer["results"]] == [["index", "relevance_score"]] * 3
    assert (await post(runtime, path, body | {"documents": []}))[1]["results"] == []


@pytest.mark.parametrize(("most", "num_tokens"), [(4096, 1000), (50, 50), (0, None)])
async def test_coheres_field_cuts_a_document(mock_clock, runtime, most, num_tokens):
    _, answer = await post(runtime, "/v2/rerank", ONE_PAIR | {"max_tokens_per_doc": most})
    if num_tokens is None:
        assert answer["error"]["code"] == "context_length_exceeded"
    else:
        assert answer["usage"]["total_tokens"] == num_tokens


@pytest.mark.parametrize(
    ("path", "body", "param", "cause"),
    [
        (EMBED, {}, "input", "is required"),
        (EMBED, {"input": []}, "input", "empty list"),
        (EMBED, {"input": 5}, "input", "a string or a list"),
        (EMBED, {"input": ["a", None]}, "input[1]", "input[1] must be a string"),
        (EMBED, {"input": ["a", "\ud800"]}, "input[1]", "lone surrogate"),
        (EMBED, {"input": [[]]}, "input[0]", "no tokens"),
        (EMBED, {"input": [1, 257]}, "input[0]", "from 0 to 256, but input[0] has 257; send text"),
        (EMBED, {"input": [1, -1]}, "input[0]", "at least 0"),
        (EMBED, {"input": ["a"] * 2049}, "input", "the limit is 2048"),
        (EMBED, {"input": ["a", "x" * 1000]}, "input[1]", "maximum context length is 1000"),
        (EMBED, {"input": [1] * 1001}, "input[0]", "input[0] has 1001"),
        (EMBED, {"input": "a", "dimensions": 4}, "dimensions", "from 1 to 3"),
        (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format", "float or base64"),
        (EMBED, {"input": "a", "prompt_name": "x"}, "prompt_name", "it has query"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 1}, "truncate_prompt_tokens", "least 2"),
        (EMBED, {"input": "a", "normalize": False}, "normalize", "does not support"),
        (EMBED, {"input": "a", "timeout": 0}, "timeout", "above 0"),
        (RERANK, {"documents": ["a"]}, "query", "is required"),
        (RERANK, {"query": "q", "documents": "a"}, "documents", "a list"),
        (RERANK, {"query": "q", "documents": [{"image": "a"}]}, "documents[0]", "a string"),
        (RERANK, {"query": "q", "documents": ["a"], "top_n": -1}, "top_n", "at least 0"),
        (RERANK, ONE_PAIR | {"max_tokens_per_doc": -1}, "max_tokens_per_doc", "at least"),
        (RERANK, {"query": "q" * 1000, "documents": ["a"]}, "query", "query has more"),
        (RERANK, {"query": "q" * 500, "documents": ["a" * 500]}, "documents[0]", "with the query"),
    ],
)
async def test_bad_input_is_refused_once_with_its_cause(
    mock_clock, runtime, path, body, param, cause
):
    status, answer = await post(runtime, path, body)
    assert (status, answer["error"]["param"]) == (400, param)
    assert cause in answer["error"]["message"]
    assert runtime.statistics().requests.rejected == 1
    assert trio.current_time() == 0  # No layer ran.


@pytest.mark.parametrize("path", [EMBED, RERANK])
async def test_the_routes_need_the_key_and_a_model(path):
    body = {"input": "a", "query": "q", "documents": ["a"]}
    async with open_fake_runtime() as runtime:
        assert (await post(runtime, path, body, api_key="secret"))[0] == 401
        status, answer = await post(runtime, path, body)
        assert (status, answer["error"]["param"]) == (400, "model")
        assert "model is loaded; name one with --" in answer["error"]["message"]


async def test_a_failure_and_a_deadline_have_their_statuses(mock_clock, runtime):
    assert (await post(runtime, EMBED, {"input": "!"}))[0] == 500
    assert (await post(runtime, EMBED, {"input": "a", "timeout": 1.5}))[0] == 504
    counts = runtime.statistics().requests
    assert (counts.failed, counts.cancelled, counts.rejected) == (1, 1, 0)


async def test_all_models_are_listed(mock_clock, runtime):
    client = create_app(runtime).test_client()
    listed = (await (await client.get("/v1/models")).get_json())["data"]
    lengths = [(model["id"], model["max_model_len"]) for model in listed]
    assert lengths == [("fake", 1024), ("embedder", 1000), ("ranker", 1000)]
    assert await (await client.get("/v1/models/ranker")).get_json() == listed[2]
