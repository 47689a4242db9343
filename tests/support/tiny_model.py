"""A tiny seeded Llama whose tokens are bytes. It writes only letters, and never ends its turn."""

import string

import numpy as np

from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.gguf_writer import PendingWeight, write_gguf
from ggplug.graph import DType
from ggplug.models.kit import Shape
from ggplug.models.layout import model_metadata, tensor_shapes

CONTROLS = ["<s>", "<|im_start|>", "<|im_end|>"]
BOS, TURN_START, TURN_END = 256, 257, 258
ACCENTS = 259  # The one merged token: "é".
SHAPE = Shape("llama", 2, 64, 96, 4, 2, 16, 260, context=256)


def tiny_metadata():
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    tokens = [chr(0x100 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    return model_metadata(SHAPE, "tiny", "F32") | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*tokens, *CONTROLS, "Ã©"],
        "tokenizer.ggml.token_type": np.array([1] * 256 + [3, 3, 3, 1], np.int32),
        "tokenizer.ggml.merges": ["Ã ©"],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": TURN_END,
        "tokenizer.ggml.add_bos_token": True,
    }


def only(*tokens):
    """An output bias that leaves the model just these tokens."""
    bias = np.full(SHAPE.vocabulary, -100.0)
    bias[list(tokens)] = 0
    return {"output.bias": bias}


def tiny_tensors():
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(1, 0.25, size) if len(size) == 1 else rng.normal(0, 0.2, size)
        for name, size in tensor_shapes(SHAPE).items()
    } | only(*string.ascii_lowercase.encode())


def write_tiny_model(path, metadata=None, tensors=None):
    """The given keys and tensors replace the model's own, and None removes one."""
    return _write(path, tiny_metadata() | (metadata or {}), tiny_tensors() | (tensors or {}))


def rewrite(source, path, metadata=None, tensors=None):
    """The same, for any small model."""
    file = read_gguf(source)
    own = {name: weight.floats() for name, weight in file.weights.items()}
    return _write(path, dict(file.metadata) | (metadata or {}), own | (tensors or {}))


def write_adapter(base, path, seed=0, rank=4):
    """A GGUF adapter for each matrix of the base's layers."""
    file, rng, tensors = read_gguf(base), np.random.default_rng(seed), {}
    for name, weight in file.weights.items():
        if name.startswith("blk.") and len(weight.shape) > 1:
            *experts, outputs, inputs = weight.shape
            tensors[f"{name}.lora_a"] = rng.normal(0, 0.1, (*experts, rank, inputs))
            tensors[f"{name}.lora_b"] = rng.normal(0, 0.1, (*experts, outputs, rank))
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}
    return _write(
        path, {"general.architecture": file.metadata["general.architecture"]} | keys, tensors
    )


def _write(path, metadata, tensors):
    arrays = {name: np.asarray(it, np.float32) for name, it in tensors.items() if it is not None}
    weights = [PendingWeight(name, DType.F32, it.shape, [it]) for name, it in arrays.items()]
    write_gguf(path, {key: it for key, it in metadata.items() if it is not None}, weights)
    return path


def write_tiny_encoder(path, ranks=False):
    """A BERT whose WordPiece vocabulary has a token for each printable ASCII character."""
    shape = Shape("bert", 2, 64, 96, 4, 4, 16, 260, True, context=130, extra=2)
    printable = [*map(chr, range(33, 127))]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"▁{own}" for own in printable), *printable]
    tokens += [f"▁unused{number}" for number in range(len(tokens), 260)]
    keys = model_metadata(shape, "tiny", "F32") | {
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.array([3] * 4 + [1] * 256, np.int32),
        "tokenizer.ggml.unknown_token_id": 1,
        "tokenizer.ggml.bos_token_id": 2,
        "tokenizer.ggml.seperator_token_id": 3,
    }
    rng = np.random.default_rng(0)
    sizes = tensor_shapes(shape) | ({"cls.output.weight": (1, 64)} if ranks else {})
    means = {name: len(size) == 1 and name.endswith("weight") for name, size in sizes.items()}
    return _write(path, keys, {name: rng.normal(means[name], 0.2, sizes[name]) for name in sizes})
