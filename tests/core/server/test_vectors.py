"""Embeddings and reranking, through the clients that people use."""

import numpy as np
import openai
import pytest

import ggplug
from support.servers import serving

TEXTS = ["one", "two words", "and three more"]


@pytest.fixture(scope="module")
def embedder(tiny_encoder):
    with serving(ggplug.load(tiny_encoder, device="cpu")) as client:
        yield client


@pytest.fixture(scope="module")
def reranker(tiny_reranker):
    with serving(ggplug.load(tiny_reranker, device="cpu")) as client:
        yield client


def embedded(server, texts, **options):
    answer = server.openai.embeddings.create(**{"model": "any", "input": texts} | options)
    assert [own.index for own in answer.data] == [*range(len(answer.data))]
    return np.array([own.embedding for own in answer.data], np.float32), answer.usage.total_tokens


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 8}])
def test_every_form_of_input_gives_the_models_vectors(embedder, options):
    expected = embedder.model.embed(TEXTS, dimensions=options.get("dimensions"))
    ids = [*map(embedder.model.tokenize, TEXTS)]
    for given, count in ((TEXTS, 3), (ids, 3), (TEXTS[0], 1), (ids[0], 1)):
        rows, tokens = embedded(embedder, given, **options)
        assert np.array_equal(rows, expected[:count])
        assert tokens == sum(map(len, ids[:count]))


def test_llama_servers_own_route_has_its_format(embedder):
    (answer,) = embedder.http.post("/embedding", json={"content": "one"}).json()
    assert answer == {"index": 0, "embedding": [embedder.model.embed("one").tolist()]}


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        ("a " * 200, {}, "202 tokens, and the model takes 130"),
        ([], {}, "1 to 4,096 texts"),
        (["a"] * 4097, {}, "1 to 4,096 texts"),
        ([[1.5]], {}, "id"),
        ([[5]], {"model": "text-embedding-3-small"}, "check_embedding_ctx_length=False"),
        ("a", {"dimensions": 0}, "dimensions"),
    ],
)
def test_bad_requests_get_400(embedder, given, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        embedded(embedder, given, **options)
    assert len(embedded(embedder, "a " * 200, extra_body={"truncate": True})[0]) == 1


def test_the_wrong_kind_of_model_says_what_it_is_for(embedder, reranker, server):
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        embedder.chat()
    with pytest.raises(openai.BadRequestError, match="/v1/rerank"):
        reranker.complete("a")
    with pytest.raises(openai.BadRequestError, match="--pooling"):
        embedded(server, "a")
    for path in ("/health", "/props", "/v1/models", "/metrics", "/lora-adapters"):
        assert embedder.http.get(path).status_code == 200, path


def test_reranking_gives_the_best_first(reranker):
    scores = reranker.model.rerank("q", TEXTS)
    best = scores.argsort()[::-1].tolist()
    body = {"query": "q", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "return_documents": True}
    assert reranker.http.post("/v1/rerank", json=body | {"top_n": 2}).json()["results"] == [
        {"index": index, "relevance_score": scores[index], "document": {"text": TEXTS[index]}}
        for index in best[:2]
    ]
    answer = reranker.http.post("/rerank", json={"query": "q", "texts": TEXTS}).json()
    assert answer == [{"index": index, "score": scores[index]} for index in best]
    assert reranker.http.post("/rerank", json={"query": "q", "texts": [1]}).status_code == 400


@pytest.mark.slow
def test_a_retrieval_program_with_langchain():
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    def at(server):
        return {"base_url": f"{server.http.base_url}/v1", "api_key": "none", "model": "local"}

    notes = [
        "The boiler was serviced in May.",
        "The spare key is in the garage.",
        "Tea is at five.",
    ]
    with (
        serving(ggplug.load(hf="sentence-transformers/all-MiniLM-L6-v2")) as vectors,
        serving(ggplug.load(hf="HuggingFaceTB/SmolLM2-135M-Instruct")) as writer,
    ):
        embeddings = OpenAIEmbeddings(**at(vectors), check_embedding_ctx_length=False)
        question = "Where is the spare key?"
        (found,) = InMemoryVectorStore.from_texts(notes, embeddings).similarity_search(question, 1)
        assert found.page_content == notes[1]
        chat = ChatOpenAI(**at(writer), temperature=0, max_completion_tokens=24)
        assert "garage" in chat.invoke(f"{found.page_content}\n\n{question}").content
