"""Prints the seconds that a peer takes for a file's texts, at the best of a few batch sizes.

Usage: retrieval_peers.py torch|ONNX_FILE_STEM FILE THREADS
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

Encode = Callable[[list[str], int], object]


def with_torch(threads: int) -> Encode:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return lambda texts, batch: model.encode(texts, batch_size=batch)


def with_onnx(stem: str, threads: int) -> Encode:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name, options = "Xenova/all-MiniLM-L6-v2", onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(name, f"onnx/{stem}.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()

    def pooled(texts: list[str]) -> np.ndarray:
        encoded = tokenizer.encode_batch(texts)
        ids, mask = np.array([(own.ids, own.attention_mask) for own in encoded]).transpose(1, 0, 2)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        return np.einsum("btd,bt->bd", session.run(None, inputs)[0], mask.astype(np.float32))

    def encode(texts: list[str], batch: int) -> object:
        ordered = sorted(texts, key=len)  # As sentence-transformers does, to pad less.
        return [pooled(ordered[first : first + batch]) for first in range(0, len(texts), batch)]

    return encode


def seconds(encode: Encode, texts: list[str], batch: int) -> float:
    encode(texts[:batch], batch)
    started = time.perf_counter()
    encode(texts, batch)
    return time.perf_counter() - started


if __name__ == "__main__":
    kind, path, count = sys.argv[1:]
    encoder = with_torch(int(count)) if kind == "torch" else with_onnx(kind, int(count))
    print(min(seconds(encoder, Path(path).read_text().split("\n"), size) for size in (8, 32)))
