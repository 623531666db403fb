"""Embeddings and reranking through Triolet's server, by turns against sentence-transformers.

python -m benchmarks.embeddings [--threads N] [--rounds N] [--passages N]

The library is called in this process, with its defaults, so only Triolet pays for HTTP and JSON.
The texts are cut from Python's own documentation, which comes with the interpreter.
"""

import argparse
import base64
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks._harness import Verdicts, bystander, spread, token_gaps, watched_server
from tests.checkpoints import REAL_MODEL
from triolet._system._cgroups import usable_cores

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
NUM_CLIENTS = 16
WORDS = " ".join(topics.values()).split()


def cut_texts(count, least_words, most_words):
    chance = random.Random(0)
    starts = chance.sample(range(len(WORDS) - most_words), count)
    return [" ".join(WORDS[at : at + chance.randint(least_words, most_words)]) for at in starts]


def post(server, path, **body):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", path, json.dumps(body | {"truncate": True}))
        return json.load(connection.getresponse())


def embed(server, texts):
    data = post(server, "/v1/embeddings", input=texts, encoding_format="base64")["data"]
    return np.array([np.frombuffer(base64.b64decode(it["embedding"]), np.float32) for it in data])


def rerank(server, query, documents):
    results = post(server, "/v1/rerank", query=query, documents=documents)["results"]
    return [result["index"] for result in results]


def race(check, name, num_texts, ours, theirs, rounds):
    """Time the two by turns, and return the last results of both."""
    rates, results = {ours: [], theirs: []}, {}
    for number in range(rounds):
        for run in (ours, theirs)[:: (-1) ** number]:
            started = time.perf_counter()
            results[run] = run()
            rates[run].append(num_texts / (time.perf_counter() - started))
    shown = [f"{median(each):.0f} ({min(each):.0f} to {max(each):.0f})" for each in rates.values()]
    figures = f"{name}: {shown[0]} texts a second, against {shown[1]}"
    check(median(rates[ours]) >= median(rates[theirs]), figures)
    return results[ours], results[theirs]


def compare(check, server, passages, rounds):
    embedder, ranker = (
        SentenceTransformer(EMBEDDER, device="cpu"),
        CrossEncoder(RANKER, device="cpu"),
    )
    queries = cut_texts(len(passages) // 2, 4, 14)
    query, documents = queries[0], passages[: len(passages) // 4]
    embedder.encode(passages[:8]), ranker.rank(query, documents[:8])
    embed(server, passages[:8]), rerank(server, query, documents[:8])

    def embed_each(num_clients):
        with ThreadPoolExecutor(num_clients) as clients:
            return list(clients.map(lambda text: embed(server, text), queries))

    def encode_each():
        return list(map(embedder.encode, queries))

    ours, theirs = race(
        check,
        f"{len(passages)} passages in one call",
        len(passages),
        lambda: embed(server, passages),
        lambda: embedder.encode(passages),
        rounds,
    )
    check((least := (ours * theirs).sum(1).min()) >= 0.999, f"least cosine: {least:.7f}")
    race(check, "queries, one at a time", len(queries), lambda: embed_each(1), encode_each, rounds)
    name = f"queries from {NUM_CLIENTS} clients"
    race(check, name, len(queries), lambda: embed_each(NUM_CLIENTS), encode_each, rounds)
    ours, theirs = race(
        check,
        f"reranking {len(documents)} passages",
        len(documents),
        lambda: rerank(server, query, documents),
        lambda: [result["corpus_id"] for result in ranker.rank(query, documents)],
        rounds,
    )
    check(ours == theirs, "the order is the same")


def share(server, passages):
    """Show what a large request does to a reply and to small requests."""
    with bystander(token_gaps, server) as gaps:
        time.sleep(1)
    print("gaps between a reply's tokens, alone:", spread(gaps))
    waits = []
    with bystander(token_gaps, server) as gaps, ThreadPoolExecutor() as client:
        large = client.submit(embed, server, passages)
        while not large.done():
            time.sleep(0.2)
            started = time.perf_counter()
            embed(server, "a short query")
            waits.append(time.perf_counter() - started)
        large.result()
    print("the same, beside a large request and queries:", spread(gaps))
    print("those queries:", spread(waits))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--passages", type=int, default=192)
    arguments = parser.parse_args()
    passages = cut_texts(arguments.passages, 20, 120)
    torch.set_num_threads(arguments.threads)
    flags = f"--embedding-model {EMBEDDER} --rerank-model {RANKER} --threads {arguments.threads}"
    with (
        Verdicts() as check,
        watched_server(REAL_MODEL, f"{flags} --memory-budget 1600MiB") as server,
    ):
        print(f"memory at the start: {server.memory():.0f} MiB")
        compare(check, server, passages, arguments.rounds)
        time.sleep(1.5)
        print(f"memory when idle again: {server.memory():.0f} MiB")
        share(server, passages)
        server.check_survived(check)
