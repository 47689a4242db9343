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


def _write(path, metadata, tensors):
    arrays = {name: np.asarray(it, np.float32) for name, it in tensors.items() if it is not None}
    weights = [PendingWeight(name, DType.F32, it.shape, [it]) for name, it in arrays.items()]
    write_gguf(path, {key: it for key, it in metadata.items() if it is not None}, weights)
    return path
