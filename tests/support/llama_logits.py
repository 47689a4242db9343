"""llama.cpp's logits for a file that has the tiny model's vocabulary of bytes."""

import numpy as np

from ggplug.formats.gguf_reader import read_gguf
from support.llama_programs import run_llama, skip_unless_known
from support.tiny_model import BOS, tiny_metadata

# llama.cpp looks for certain tokens in models of certain names, so the name goes with it.
VOCABULARY = {k: it for k, it in tiny_metadata().items() if k.startswith(("token", "general.name"))}
TEXT = "Whoever wants to know a river's length must first decide just where, on a map, it begins."
IDS = [BOS, *TEXT.encode()]


def llama_logits(path, context=512, *more):
    skip_unless_known(read_gguf(path).metadata["general.architecture"])
    out = path.with_suffix(".logits")
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-dev", "none", "-fit", "off")
    run_llama(
        "llama-results", "-m", path, "-p", TEXT, "-o", out, "-c", context, "-t", 1, *exact, *more
    )
    results = read_gguf(out).weights
    assert results["tokens"].read().view(np.int32).ravel().tolist() == IDS
    return results["logits"].floats().reshape(len(IDS), -1)
