"""One real server with a chat model, an embedding model and a rerank model."""

import http.client
import json

import httpx
import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.checkpoints import REAL_MODEL
from tests.servers import eventually, running_server
from tests.test_examples import run

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "The city is known for its museums and its night life.",
    "In 2019, 3,669,491 people were registered in the German capital.",
    "Paris est la capitale de la France, n'est-ce pas ?",
    "東京は日本の首都です 🙂",
    "def add(a, b):\n\treturn a + b",
    " ",
    "The population of Berlin has grown since reunification. " * 200,
]


@pytest.fixture(scope="module")
def server():
    flags = "--embedding-model", EMBEDDER, "--rerank-model", RANKER, "--threads", "1"
    with running_server(REAL_MODEL, *flags, "--memory-budget", "2GiB") as server:
        yield server
        assert server.wait_until_idle()["requests"]["failed"] == 0
        assert "Traceback" not in server.log


def test_vectors_are_those_of_sentence_transformers(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        with pytest.raises(openai.BadRequestError, match=r"is 256 tokens, but input\[7\] has more"):
            client.embeddings.create(model=EMBEDDER, input=TEXTS)
        answer = client.embeddings.create(
            model=EMBEDDER, input=TEXTS, extra_body={"truncate": True}
        )
    vectors = np.array([each.embedding for each in answer.data])
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert (vectors * SentenceTransformer(EMBEDDER).encode(TEXTS)).sum(1).min() >= 0.9999


def test_the_ranking_is_that_of_sentence_transformers(server):
    query = "How many people live in Berlin?"
    body = {"query": query, "documents": TEXTS, "truncate": True}
    results = httpx.post(f"{server.url}/v1/rerank", json=body, timeout=60).json()["results"]
    expected = CrossEncoder(RANKER).rank(query, TEXTS)
    assert [it["index"] for it in results] == [it["corpus_id"] for it in expected]
    scores = [it["relevance_score"] for it in results]
    np.testing.assert_allclose(scores, [it["score"] for it in expected], atol=1e-3)


def test_a_reply_streams_during_a_large_request_which_a_disconnect_ends(server):
    before = server.wait_until_idle()["requests"]
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/embeddings", json.dumps({"input": ["word " * 250] * 1000}))
    eventually(lambda: server.stats()["requests"]["running"])
    body = {"prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}
    assert "Paris" in httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).text
    connection.close()
    after = server.wait_until_idle()["requests"]
    assert after == before | {key: before[key] + 1 for key in ("completed", "cancelled")}


def test_the_example_retrieves_reranks_and_answers(server):
    sources, _, answer = run("rag.py", server.url).partition("\n\n")
    assert "The ferry" in sources.splitlines()[0]
    assert "Osprey" in answer
