"""Embedding and reranking models agree with transformers, and with llama.cpp."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest

import ggplug
from ggplug.convert.convert import convert
from ggplug.formats.gguf_reader import read_gguf
from ggplug.hub.locate import fetch_safetensors
from ggplug.models.kit.pooling import Text
from support.llama_logits import IDS, VOCABULARY
from support.llama_programs import llama_server
from support.seeded_encoders import ENCODERS, save_modules, saved_encoder
from support.tiny_model import rewrite

TOLERANCE = 1e-3
TEXTS = [Text(IDS, 30), Text(IDS[5:6]), Text(IDS[40:9:-1], 7), Text(IDS[:2])]
SCRIPTS = [
    "The river's mouth lies forty miles north of the city.",
    "Où se trouve la gare ? Übermorgen fährt der Zug.",
    "Река впадает в море к северу от города.",
    "河流在城市以北入海。川は海に注ぐ。",
    "يصب النهر في البحر شمال المدينة",
    "नदी शहर के उत्तर में समुद्र में मिलती है",
    "강은 바다로 흘러간다 🌊 def f(x): return x ** 2",
    "A long text. " * 100,
]


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    """Gives a model's GGUF file, and transformers' results for `TEXTS`."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        theirs = saved_encoder(name, folder)
        convert(folder, folder / "model.gguf", "F32")
        return folder / "model.gguf", np.stack([theirs(*text) for text in TEXTS])

    return make


def encoded(path, device="cpu", texts=TEXTS, **settings):
    with ggplug.load(path, device=device, **settings) as model:
        assert model.devices == (device,)
        return model._loaded.encode(texts)


def distance(rows, expected):
    return np.abs(rows - expected).max() / np.sqrt(np.square(expected).mean())


@pytest.mark.parametrize("name", ENCODERS)
def test_seeded_models_match(seeded, name, host_device):
    path, expected = seeded(name)
    assert distance(encoded(path, host_device), expected) < TOLERANCE


@pytest.mark.parametrize("name", ["bert-rank", "roberta-rank", "nomic", "gemma"])
def test_every_kind_of_norm_and_bias_matters(seeded, name, tmp_path):
    path, expected = seeded(name)
    vectors = (own for own in read_gguf(path).weights.values() if len(own.shape) == 1)
    kinds = {re.sub(r"blk\.\d+\.", "", own.name): own for own in reversed([*vectors])}
    kinds.pop("attn_k.bias", None)  # It adds the same to all of a token's scores.
    assert len(kinds) >= 6
    for kind, vector in kinds.items():
        off = {vector.name: np.full(vector.shape, 0 if kind.endswith(".bias") else 1)}
        changed = encoded(rewrite(path, tmp_path / "off.gguf", {}, off))
        assert distance(changed, expected) > 2 * TOLERANCE, kind


@pytest.mark.parametrize("name", sorted(ENCODERS.keys() - {"qwen3-rank"}))
def test_llama_cpp_agrees_on_the_converted_file(seeded, name, tmp_path):
    path = rewrite(seeded(name)[0], tmp_path / "text.gguf", VOCABULARY)
    with llama_server("-m", path, "--embedding", "-c", 128) as post:
        (theirs,) = post("/embedding", content=IDS, embd_normalize=-1)[0]["embedding"]
    (ours,) = encoded(path, texts=[Text(IDS)])
    # Its GELU is a table of f16 values, in the form with tanh.
    assert distance(ours, np.array(theirs[: len(ours)])) < 10 * TOLERANCE


@pytest.mark.parametrize("kind", ["F32", "F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("name", ["bert", "nomic", "gemma", "qwen3", "bert-rank"])
def test_a_text_has_the_same_bits_alone_and_in_any_batch(seeded, name, kind, tmp_path):
    convert(seeded(name)[0].parent, tmp_path / "m.gguf", kind)
    rng = np.random.default_rng(0)
    texts = [
        Text(rng.integers(256, size=size).tolist()) for size in (1, 2, 3, 128, *range(4, 99, 5))
    ]
    with ggplug.load(tmp_path / "m.gguf", device="cpu") as model:
        alone = np.concatenate([model._loaded.encode([text]) for text in texts])
    for micro_batch, threads in ((512, 2), (140, 1), (2048, 3)):
        order = rng.permutation(np.arange(2 * len(texts)) % len(texts))
        mixed = [texts[index] for index in order]
        rows = encoded(tmp_path / "m.gguf", texts=mixed, micro_batch=micro_batch, threads=threads)
        assert np.array_equal(rows, alone[order])


def test_the_repository_declares_the_pooling_and_the_length(seeded, tmp_path):
    folder = shutil.copytree(seeded("bert")[0].parent, tmp_path / "model")
    expected = seeded("bert-cls")[1][1]
    for normalize in (False, True):
        save_modules(folder, "cls", normalize=normalize)
        convert(folder, tmp_path / "m.gguf", "F32")
        with ggplug.load(tmp_path / "m.gguf", device="cpu") as model:
            (row,) = model.embed([TEXTS[1].ids])
        assert distance(row, expected / (np.linalg.norm(expected) if normalize else 1)) < TOLERANCE


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pooling 'max_tokens'"),
        ("modules.json", [{}, {"type": "x.CNN", "path": "1"}], "modules CNN"),
        ("modules.json", [{}, {"type": "Pooling", "path": "../other"}], "a folder beside it"),
        ("modules.json", {"a": 1}, "does not list modules"),
    ],
)
def test_modules_that_would_be_left_out_are_refused(seeded, file, content, cause, tmp_path):
    folder = shutil.copytree(seeded("bert")[0].parent, tmp_path / "model")
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(ggplug.ModelError, match=cause):
        convert(folder, tmp_path / "m.gguf")


def fetched(name):
    try:
        return fetch_safetensors(name)
    except ggplug.HubError as error:
        pytest.skip(str(error))


def their_outputs(folder, kind, *texts):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = getattr(transformers, kind).from_pretrained(folder).eval()
    with torch.no_grad():
        rows = zip(*texts, strict=True)
        return [model(**tokenizer(*row, return_tensors="pt"))[0][0].numpy() for row in rows]


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_real_embeddings_match(name, tmp_path):
    folder = fetched(f"sentence-transformers/{name}")
    texts = [*SCRIPTS, ""]
    expected = np.stack([rows.mean(axis=0) for rows in their_outputs(folder, "AutoModel", texts)])
    sizes = np.linalg.norm(expected, axis=1)
    for kind, least in (("F16", 0.9999), ("Q8_0", 0.999)):
        convert(folder, tmp_path / "m.gguf", kind)
        with ggplug.load(tmp_path / "m.gguf", device="cpu") as model:
            rows = model.embed(texts)
        ours = np.linalg.norm(rows, axis=1)
        # Only the first repository has a module that normalizes.
        assert ours == pytest.approx(sizes if "paraphrase" in name else 1, rel=0.02)
        cosines = (rows * expected).sum(axis=1) / sizes / ours
        # An empty text is only its two marks, whose few huge values 8 bits hold badly.
        assert cosines[: -1 if kind == "Q8_0" else None].min() >= least


def test_a_real_reranker_gives_the_same_order(tmp_path):
    folder, query = fetched("cross-encoder/ms-marco-MiniLM-L6-v2"), "Where does the Rhine end?"
    documents = [
        "The Rhine flows into the North Sea in the Netherlands.",
        "The Rhine rises in the Swiss Alps.",
        "The Danube ends in the Black Sea.",
        "Riesling is grown along the Rhine, and the harvest ends in October.",
        "A delta is where a river ends.",
        "Press any key to continue.",
    ]
    kind = "AutoModelForSequenceClassification"
    expected = np.concatenate(their_outputs(folder, kind, [query] * len(documents), documents))
    for kind, most in (("F16", 0.01), ("Q8_0", 0.25)):
        convert(folder, tmp_path / "m.gguf", kind)
        with ggplug.load(tmp_path / "m.gguf", device="cpu") as model:
            scores = model.rerank(query, documents)
        assert scores.argsort().tolist() == expected.argsort().tolist()
        assert scores == pytest.approx(expected, abs=most)
