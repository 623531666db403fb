"""Embeddings in OpenAI's wire format, and reranking in that of vLLM and llama.cpp."""

from __future__ import annotations

import base64
from array import array
from collections.abc import Sequence
from typing import Any

from triolet import Embeddings, InvalidRequestError, Ranking, Usage
from triolet._checks import check_integer, check_list, describe
from triolet.http._dialects.dialect import TranslatedRequest
from triolet.http._dialects.fields import Body, FieldTable, Unsupported, own_names, set_option

_SHARED = FieldTable(
    options=own_names("timeout", "truncate"),
    translated={"truncate_prompt_tokens": (int,)},
    refused={
        "truncation_side": Unsupported("a text that is cut keeps its start", ("right",)),
        "add_special_tokens": Unsupported("send token ids to do without them", (True,)),
        "use_activation": Unsupported("the model's own files decide that"),
    },
)
EMBEDDING_FIELDS = _SHARED | FieldTable(
    options=own_names("dimensions", "prompt_name"),
    translated={"input": (str, list), "encoding_format": (str,)},
    refused={
        "messages": Unsupported("send the text as input"),
        "normalize": Unsupported("the model's own files decide that"),
        "embed_dtype": Unsupported("vectors are always float32", ("float32",)),
    },
    required=("input",),
)
RERANK_FIELDS = _SHARED | FieldTable(
    translated={
        "query": (str,),
        "documents": (list,),
        "top_n": (int,),
        "return_documents": (bool,),
        "max_tokens_per_doc": (int,),
    },
    required=("documents", "query"),
)


def read_embedding(body: Body) -> TranslatedRequest:
    """The request's prompt is the texts for `Runtime.embed`."""
    request = _read(EMBEDDING_FIELDS, body, "input")
    request.lists["texts"] = "input"
    if request.prompt == []:
        raise InvalidRequestError("input is an empty list; send at least one text", "input")
    if (wanted := body.get("encoding_format", "float")) not in ("float", "base64"):
        message = f"encoding_format must be float or base64, not {describe(wanted)}"
        raise InvalidRequestError(message, "encoding_format")
    return request


def write_embeddings(model: str | None, body: Body, embeddings: Embeddings) -> object:
    """The response, for `_json.pieces`. Each vector is turned into text only as it is sent."""
    is_packed = body.get("encoding_format") == "base64"
    data = (
        {"object": "embedding", "index": index, "embedding": _encode(vector, is_packed)}
        for index, vector in enumerate(embeddings.vectors)
    )
    return {"object": "list", "model": model, "data": data, "usage": _usage(embeddings.usage)}


def read_rerank(body: Body) -> TranslatedRequest:
    """The request's prompt is the documents for `Runtime.rerank`."""
    request = _read(RERANK_FIELDS, body, "documents")
    check_integer("top_n", body.get("top_n", 0), 0)
    if num_kept := body.get("max_tokens_per_doc"):  # Cohere's clients have no other way to cut.
        set_option(request, "truncate", num_kept, "max_tokens_per_doc")
    request.options["query"] = body["query"]
    request.prompt[:] = map(_text_of, check_list("documents", request.prompt))
    return request


def write_ranking(
    model: str | None, request_id: str, body: Body, documents: Sequence[str], ranking: Ranking
) -> object:
    """The response, for `_json.pieces`. As in vLLM, a ``top_n`` of 0 means all."""

    def result(index: int) -> Body:
        fields: Body = {"index": index, "relevance_score": ranking.scores[index]}
        if body.get("return_documents", True):
            fields["document"] = {"text": documents[index]}
        return fields

    return {
        "id": f"rerank-{request_id}",
        "object": "list",
        "model": model,
        "results": map(result, ranking.order[: body.get("top_n") or None]),
        "usage": _usage(ranking.usage),
    }


def count_texts(request: TranslatedRequest) -> int:
    """Return how many results a request asks for. A list of token ids is one text."""
    texts = request.prompt
    return 1 if isinstance(texts, str) or (texts and type(texts[0]) is int) else len(texts)


def longest_echo(body: Body, request: TranslatedRequest) -> int:
    """Return the length of the longest document that the response may repeat."""
    lengths = (len(text) for text in request.prompt if isinstance(text, str))
    return max(lengths, default=0) if body.get("return_documents", True) else 0


def _read(fields: FieldTable, body: Body, name: str) -> TranslatedRequest:
    fields.check(body)
    request = fields.translate(body[name], body)
    if (num_kept := body.get("truncate_prompt_tokens")) is not None:  # -1 is the model's length.
        set_option(request, "truncate", num_kept == -1 or num_kept, "truncate_prompt_tokens")
    return request


def _text_of(document: Any) -> Any:
    """Clients of Cohere and Jina may send a document as an object."""
    return document.get("text", document) if isinstance(document, dict) else document


def _encode(vector: array[float], is_packed: bool) -> object:
    return base64.b64encode(vector).decode() if is_packed else vector.tolist()


def _usage(usage: Usage) -> Body:
    return {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.total_tokens}
