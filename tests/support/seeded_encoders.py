"""Tiny embedding and reranking models of `transformers`, saved as their publishers save them."""

import copy
import json

import numpy as np

from support.seeded_models import MODELS, SIZES, seed

_BERT = {
    "vocab_size": 260,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 130,
    "layer_norm_eps": 0.01,
}
_QWEN = SIZES | MODELS["qwen3"][1] | {"pad_token_id": 259}
_GEMMA = SIZES | MODELS["gemma3"][1] | {"use_bidirectional_attention": True}
# A name -> its class, its settings, and its pooling.
ENCODERS = {
    "bert": ("BertModel", _BERT, "mean"),
    "bert-cls": ("BertModel", _BERT, "cls"),
    "roberta": ("XLMRobertaModel", _BERT | {"type_vocab_size": 1, "pad_token_id": 1}, "mean"),
    "nomic": ("NomicBertModel", _BERT, "mean"),
    "gemma": ("Gemma3TextModel", _GEMMA | {"final_logit_softcapping": None}, "mean"),
    "qwen3": ("Qwen3Model", _QWEN, "last"),
    "bert-rank": ("BertForSequenceClassification", _BERT | {"num_labels": 1}, "rank"),
    "roberta-rank": (
        "XLMRobertaForSequenceClassification",
        _BERT | {"num_labels": 1, "type_vocab_size": 1, "pad_token_id": 1},
        "rank",
    ),
    "qwen3-rank": ("Qwen3ForSequenceClassification", _QWEN | {"num_labels": 2}, "rank"),
}
_SWITCHES = {"mean": "mean_tokens", "cls": "cls_token", "last": "lasttoken"}


def saved_encoder(name, folder):
    """Gives a function from ids, and where a pair's second text starts, to its own output."""
    import torch
    import transformers

    kind, settings, pooling = ENCODERS[name]
    kind = getattr(transformers, kind)
    seed(kind(kind.config_class(**copy.deepcopy(settings)))).save_pretrained(folder)
    model = kind.from_pretrained(folder).eval()
    rng = np.random.default_rng(0)
    sizes = [(96, 64), (64, 96)] if name == "gemma" else []
    dense = [rng.normal(0, 0.2, size).astype(np.float32) for size in sizes]
    if pooling != "rank":
        save_modules(folder, pooling, dense)

    def theirs(ids, second=None):
        inputs = {"input_ids": torch.tensor([ids])}
        if second and settings.get("type_vocab_size") != 1 and "Bert" in kind.__name__:
            inputs["token_type_ids"] = (torch.arange(len(ids)) >= second).long()[None]
        with torch.no_grad():
            rows = model(**inputs)[0][0].numpy()
        if pooling != "rank":
            rows = {"mean": rows.mean(axis=0), "cls": rows[0], "last": rows[-1]}[pooling]
        for matrix in dense:
            rows = matrix @ rows
        return rows

    return theirs


def save_modules(folder, pooling, dense=(), normalize=False):
    """The files of sentence-transformers."""
    from safetensors.numpy import save_file

    modules = [("Transformer", None), ("Pooling", {f"pooling_mode_{_SWITCHES[pooling]}": True})]
    modules += [("Dense", {"activation_function": "torch.nn.modules.linear.Identity"})] * len(dense)
    modules += [("Normalize", None)] * normalize
    listed = []
    for index, (kind, config) in enumerate(modules):
        path = f"{index}_{kind}" if index else ""
        listed.append({"path": path, "type": f"sentence_transformers.models.{kind}"})
        if config:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(config))
        if kind == "Dense":
            save_file({"linear.weight": dense[index - 2]}, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
