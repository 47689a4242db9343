"""A real model that recites scripts, for tests of what models write.

Each script is cut into tokens of its own, and each token's likeliest successor is the next.
After any other token the first script starts, unless a small bias chooses another.
"""

import numpy as np

from ggplug.models.kit import Shape
from ggplug.models.layout import model_metadata, tensor_shapes
from support.tiny_model import TURN_END, tiny_metadata, tiny_tensors, write_tiny_model

PYTHON_TAG = "<|python_tag|>"
WIDTH, PIECE = 256, 7


def write_reciting_model(path, scripts):
    """Returns the `logit_bias` that starts each script."""
    keys = tiny_metadata()
    tokens, types = keys["tokenizer.ggml.tokens"], list(keys["tokenizer.ggml.token_type"])
    successors, biases = {}, {}
    for name, script in scripts.items():
        data, chain = script.removeprefix(PYTHON_TAG).encode(), []
        if script.startswith(PYTHON_TAG):
            chain, tokens, types = [len(tokens)], [*tokens, PYTHON_TAG], [*types, 3]
        piece = ""
        for left, byte in enumerate(data, 1 - len(data)):
            piece += tokens[byte]
            if piece not in tokens and (len(piece) >= PIECE or not left):
                chain.append(len(tokens))
                tokens, types, piece = [*tokens, piece], [*types, 1], ""
        assert not piece, f"{name} must end in a way of its own"
        successors |= dict(zip(chain, [*chain[1:], TURN_END], strict=True))
        biases[name] = {chain[0]: 20}

    shape = Shape("llama", 1, WIDTH, 32, 2, 1, 16, len(tokens), context=4096)
    tensors = {
        name: np.ones(size) if len(size) == 1 else np.zeros(size)
        for name, size in tensor_shapes(shape).items()
    }
    embedding, output = np.zeros((2, len(tokens), WIDTH))
    for lane, (token, successor) in enumerate(successors.items()):
        embedding[token, lane], output[successor, lane] = 1, 4
    tensors["output.bias"] = np.zeros(len(tokens))
    tensors["output.bias"][list(next(iter(biases.values())))] = 1
    tensors |= {"token_embd.weight": embedding, "output.weight": output}
    keys |= model_metadata(shape, "reciting", "F32") | {"tokenizer.ggml.model": "gpt2"}
    keys |= {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": np.array(types, "i4")}
    write_tiny_model(path, keys, dict.fromkeys(tiny_tensors()) | tensors)
    return biases
