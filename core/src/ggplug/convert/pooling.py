"""What makes a checkpoint an embedding or reranking model: its modules, or its classifier."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggplug.convert.recipe import CLASSIFIER, WRITERS, Recipe
from ggplug.errors import ModelError
from ggplug.formats.safetensors_reader import SINGLE_FILE, read_any_json, read_file, read_json
from ggplug.graph import Array
from ggplug.models.kit.pooling import POOLINGS, PROJECTIONS
from ggplug.models.kit.tensors import Tensors
from ggplug.models.layout import architecture_of

MODULES_FILE = "modules.json"
# sentence-transformers has a switch for each pooling in older files, and a name in newer ones.
_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
# A classifier's modules in GGUF -> in BERT, RoBERTa and decoders.
_CLASSIFIERS = {
    "cls": ("model.pooler.dense", "model.classifier.dense"),
    "cls.output": ("model.classifier", "model.classifier.out_proj", "score"),
}
# The prompt that Qwen3-Reranker was trained to answer with yes or no.
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Pooler(NamedTuple):
    """`keys` lack the architecture's prefix."""

    keys: dict[str, Any]
    tensors: dict[str, Array]
    prompt: str | None = None


def module_folders(folder: Path) -> list[tuple[str, str]]:
    """The kind and the folder of each module that follows the model itself."""
    path = folder / MODULES_FILE
    modules = read_any_json(path) if path.exists() else []
    try:
        found = [(module["type"].rpartition(".")[2], module["path"]) for module in modules[1:]]
        if all(re.fullmatch(r"\w[\w.-]*|", own) for _, own in found):
            return found
    except (TypeError, KeyError, AttributeError):
        pass
    raise ModelError(f"{path} does not list modules, each with a type and a folder beside it")


def writes_text(folder: Path, recipe: Recipe, name: str) -> bool:
    return recipe.task in WRITERS and not (
        _is_qwen_reranker(recipe, name) or module_folders(folder)
    )


def _is_qwen_reranker(recipe: Recipe, name: str) -> bool:
    """Nothing but its name tells it from a chat model."""
    return recipe.shape.architecture == "qwen3" and "reranker" in name.lower()


def read_pooler(
    folder: Path, recipe: Recipe, tensors: Tensors, name: str, tokens: list[str]
) -> Pooler | None:
    """None for a model that writes text."""
    if writes_text(folder, recipe, name):
        return None
    is_qwen = recipe.shape.architecture == "qwen3"
    if recipe.task == CLASSIFIER:
        return _classifier(folder, tensors)._replace(prompt=_QWEN_PROMPT if is_qwen else None)
    if _is_qwen_reranker(recipe, name):
        return _yes_or_no(folder, recipe, tensors, tokens)
    if modules := module_folders(folder):
        return _modules(folder, modules)
    return Pooler(_pooling("mean" if architecture_of(recipe.shape).is_encoder else "last"), {})


def _pooling(name: str) -> dict[str, Any]:
    return {"pooling_type": POOLINGS.index(name)}


def _classifier(folder: Path, tensors: Tensors) -> Pooler:
    found = {
        f"{ours}.{kind}": tensors.take(name, tensors.shape(name)).floats()
        for ours, modules in _CLASSIFIERS.items()
        for module in modules
        for kind in ("weight", "bias")
        if tensors.has(name := f"{module}.{kind}")
    }
    if "cls.output.weight" not in found:
        raise ModelError(f"{folder} lacks the weights of its classifier")
    named = read_json(folder / "config.json").get("id2label")
    count = len(found["cls.output.weight"])
    labels = [str(named.get(str(i), i) if isinstance(named, dict) else i) for i in range(count)]
    return Pooler(_pooling("rank") | {"classifier.output_labels": labels}, found)


def _yes_or_no(folder: Path, recipe: Recipe, tensors: Tensors, tokens: list[str]) -> Pooler:
    shape, labels = recipe.shape, ["yes", "no"]
    if not set(labels) <= set(tokens):
        raise ModelError(f"the vocabulary in {folder} lacks a reranker's answers, yes and no")
    name = "lm_head.weight" if tensors.has("lm_head.weight") else "model.embed_tokens.weight"
    output = tensors.take(name, (shape.vocabulary, shape.width))
    rows = [output.cut("", row, row + 1).floats() for row in map(tokens.index, labels)]
    keys = _pooling("rank") | {"classifier.output_labels": labels}
    return Pooler(keys, {"cls.output.weight": np.concatenate(rows)}, _QWEN_PROMPT)


def _modules(folder: Path, modules: list[tuple[str, str]]) -> Pooler:
    kinds = " ".join(kind for kind, _ in modules)
    if not re.fullmatch("Pooling( Dense){0,2}( Normalize)?", kinds):
        raise ModelError(f"{folder / MODULES_FILE}: the modules {kinds:.100} are not supported")
    keys = _pooling(_mode(folder / modules[0][1] / "config.json"))
    keys["normalize_embeddings"] = kinds.endswith("Normalize")
    tensors: dict[str, Array] = {}
    dense = (folder / own for kind, own in modules if kind == "Dense")
    for ours, own in zip(PROJECTIONS, dense, strict=False):
        activation = str(read_json(own / "config.json").get("activation_function", "Tanh"))
        weights = read_file(own / SINGLE_FILE)
        is_linear = weights.keys() - {"linear.bias"} == {"linear.weight"}
        if not (is_linear and activation.endswith("Identity")):
            raise ModelError(f"{own}: only a plain linear map is supported, with no activation")
        tensors |= {name.replace("linear", ours): weights[name].floats() for name in weights}
        outputs, inputs = np.atleast_2d(tensors[f"{ours}.weight"]).shape[:2]
        keys |= {f"{ours}_feat_in": inputs, f"{ours}_feat_out": outputs}
    return Pooler(keys, tensors)


def _mode(path: Path) -> str:
    config, prefix = read_json(path), "pooling_mode_"
    switches = [
        key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]
    ]
    named = config.get("pooling_mode") or switches
    given = "+".join(map(str, named)) if isinstance(named, list) else str(named)
    if (mode := _MODES.get(given, given)) not in _MODES.values():
        raise ModelError(f"{path}: the pooling {given!r:.60} is not supported")
    return mode
