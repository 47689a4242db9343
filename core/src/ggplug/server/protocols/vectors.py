"""Embeddings and reranking: OpenAI's and Cohere's formats, and llama-server's and TEI's."""

from base64 import b64encode
from typing import Any, Literal

from pydantic import AliasChoices, Field

from ggplug.api.vectors import Results
from ggplug.graph import Array
from ggplug.server.errors import Refusal
from ggplug.server.protocols.exchange import Json
from ggplug.server.protocols.request import Body, aliased
from ggplug.server.served import Served

MAX_TEXTS = 4096


class Embeddings(Body):
    input: str | list[Any] = Field(validation_alias=AliasChoices("input", "content"))
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False
    embd_normalize: Literal[-1, 2] | None = None

    def results(self, served: Served) -> Results:
        given = self.input
        is_one = isinstance(given, str) or (given and type(given[0]) is int)
        texts = _counted([given] if is_one else list(given), "input")
        if self.model.startswith("text-embedding-") and not all(type(own) is str for own in texts):
            raise Refusal(
                "these look like the ids of OpenAI's tokenizer, which mean other words here; send "
                "texts (in LangChain, check_embedding_ctx_length=False)",
                param="input",
            )
        normalize = served.normalize if self.embd_normalize is None else self.embd_normalize == 2
        return served.model._vectors.embed(texts, self.truncate, self.dimensions, normalize)

    def encoded(self, row: Array) -> Any:
        if self.encoding_format == "base64":
            return b64encode(row.astype("<f4").tobytes()).decode()
        return row.tolist()


class Rerank(Body):
    query: str
    documents: list[Any] | None = None
    texts: list[Any] | None = None
    top_n: int | None = Field(None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool | None = aliased("return_documents", "return_text")
    truncate: bool = False


def openai_embeddings(body: Embeddings, served: Served, client: str) -> Json:
    rows, tokens = body.results(served)
    data = [
        {"object": "embedding", "index": index, "embedding": body.encoded(row)}
        for index, row in enumerate(rows)
    ]
    return {"object": "list", "model": served.name, "data": data, "usage": _usage(tokens)}


def llama_embeddings(body: Embeddings, served: Served, client: str) -> list[Json]:
    rows = body.results(served).values
    return [{"index": index, "embedding": [row.tolist()]} for index, row in enumerate(rows)]


def rerank(body: Rerank, served: Served, client: str) -> Json | list[Json]:
    """With `texts` in place of `documents`, the answer is TEI's."""
    given = _counted(body.documents or body.texts or [], "documents")
    texts: list[Any] = [own.get("text") if isinstance(own, dict) else own for own in given]
    scores, tokens = served.model._vectors.rerank(body.query, texts, body.truncate)
    results = []
    for index in (-scores).argsort(kind="stable")[: body.top_n].tolist():
        score, text = float(scores[index]), {"text": texts[index]}
        own, shown = (
            ({"relevance_score": score}, {"document": text})
            if body.documents
            else ({"score": score}, text)
        )
        results.append({"index": index} | own | (shown if body.return_documents else {}))
    if not body.documents:
        return results
    return {"object": "list", "model": served.name, "results": results, "usage": _usage(tokens)}


def _counted(texts: list[Any], param: str) -> list[Any]:
    if not 0 < len(texts) <= MAX_TEXTS:
        raise Refusal(
            f"{param} must have 1 to {MAX_TEXTS:,} texts, not {len(texts):,}", param=param
        )
    return texts


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
