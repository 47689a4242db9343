"""Times embeddings, images and adapters beside their peers, as the median of the rounds.

--peer-python is a Python that has sentence-transformers and onnxruntime.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import ggplug
from harness import (
    GGPLUG,
    Table,
    apart,
    in_turns,
    large_model,
    made,
    new_parser,
    ours,
    peer,
    run,
    run_stages,
    small_model,
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXTS, RANK = 1000, 16
PEERS = Path(__file__).with_name("retrieval_peers.py")


def mixed_texts(source: Path, count: int) -> list[str]:
    """From 3 to 160 words, evenly on a log scale, as queries and passages are."""
    words, rng = source.read_text().split(), random.Random(0)
    sizes = (round(3 * (160 / 3) ** rng.random()) for _ in range(count))
    return [" ".join(words[(at := rng.randrange(len(words) - size)) : at + size]) for size in sizes]


def converted(args: argparse.Namespace, name: str, dtype: str, *flags: str) -> Path:
    command = (*GGPLUG, "convert", name, "--type", dtype, *flags)
    file = "".join((name.partition("/")[2], *flags, f"-{dtype}"))
    return made(args, file, lambda out: run(*command, out))


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def vectors(args: argparse.Namespace) -> Table:
    """MiniLM on 1,000 texts, from strings to vectors, without loading."""
    texts = mixed_texts(args.text, TEXTS)

    def own(dtype: str) -> float:
        with ggplug.load(
            converted(args, MINILM, dtype), device="cpu", threads=args.threads
        ) as model:
            model.embed(texts[:32])
            return timed(lambda: model.embed(texts))

    def llama(dtype: str, batch: int) -> float:
        flags = ("-b", batch, "-ub", batch, "--embd-output-format", "array")
        command = partial(peer, args, "llama-embedding", converted(args, MINILM, dtype), *flags)
        whole, start = command("-f", file.name), command("-p", "a")
        return whole.seconds_to_output - start.seconds_to_output

    def other(name: str) -> float:
        return float(run(args.peer_python, PEERS, name, file.name, args.threads).stdout)

    jobs = {
        "ggplug, Q8_0": partial(own, "Q8_0"),
        "ggplug, F16": partial(own, "F16"),
        "llama.cpp, Q8_0, batches of 256": partial(llama, "Q8_0", 256),
        "llama.cpp, Q8_0, batches of 512": partial(llama, "Q8_0", 512),
        "llama.cpp, F16, batches of 256": partial(llama, "F16", 256),
        "sentence-transformers, F32": partial(other, "torch"),
        "ONNX Runtime, F32": partial(other, "model"),
        "ONNX Runtime, int8": partial(other, "model_quantized"),
    }
    with tempfile.NamedTemporaryFile("w") as file:
        print(*texts, sep="\n", end="", file=file, flush=True)
        seconds = [*map(median, in_turns(args.rounds, *jobs.values()))]
    yield "engine", "texts/s", "ggplug's Q8_0 is"
    for name, taken in zip(jobs, seconds, strict=True):
        yield name, f"{TEXTS / taken:,.0f}", f"{taken / seconds[0]:.2f}×"


def scaling(args: argparse.Namespace) -> Table:
    """A new process's time for `embed`, and its peak memory without the texts and the vectors."""
    script = (
        "import json, sys, time, ggplug; texts = json.load(open(sys.argv[1]));"
        "model = ggplug.load(sys.argv[2], device='cpu', threads=int(sys.argv[3]));"
        "model.embed('a'); started = time.perf_counter(); rows = model.embed(texts);"
        "print(time.perf_counter() - started, rows.nbytes + sum(map(sys.getsizeof, texts)))"
    )

    def measured(copies: int) -> tuple[float, float]:
        with tempfile.NamedTemporaryFile("w") as file:
            print(json.dumps(mixed_texts(args.text, TEXTS) * copies), file=file, flush=True)
            model = converted(args, MINILM, "Q8_0")
            done = apart(run, sys.executable, "-c", script, file.name, model, args.threads)
        seconds, held = map(float, done.stdout.split())
        return seconds, (done.peak_bytes - held) / 1e6

    yield "texts", "seconds", "MB"
    rounds = in_turns(args.rounds, partial(measured, 1), partial(measured, 10))
    for copies, results in zip((1, 10), rounds, strict=True):
        seconds, megabytes = np.median(results, axis=0)
        yield f"{copies * TEXTS:,}", f"{seconds:.2f}", f"{megabytes:.0f}"


def image(args: argparse.Namespace) -> Table:
    """Seconds from the command to SmolVLM-256M's first token, for a picture of 1,600 × 1,200."""
    from PIL import Image

    def first_token(start: Callable[..., object], program: str, dtype: str) -> float:
        flags = ("--mmproj", converted(args, SMOLVLM, dtype, "--mmproj"), "--image", file.name)
        flags += ("-p", "What is this?", "-n", 1, "-c", 2048, "--temp", 0, "--no-warmup")
        return timed(lambda: start(args, program, converted(args, SMOLVLM, "Q8_0"), *flags))

    yield "projector", "ggplug", "llama.cpp", "ratio"
    with tempfile.NamedTemporaryFile(suffix=".jpg") as file:
        Image.effect_mandelbrot((1600, 1200), (-2, -1.2, 1, 1.2), 100).convert("RGB").save(
            file.name
        )
        for dtype in ("Q8_0", "F16"):
            converted(args, SMOLVLM, dtype, "--mmproj"), converted(args, SMOLVLM, "Q8_0")
            jobs = (
                partial(first_token, ours, "run", dtype),
                partial(first_token, peer, "llama-mtmd-cli", dtype),
            )
            own, theirs = map(median, in_turns(args.rounds, *jobs))
            yield dtype, f"{own:.1f}", f"{theirs:.1f}", f"{theirs / own:.2f}"


def write_adapter(base: Path, out: Path) -> None:
    """Seeded, in F16, for every matrix of every layer."""
    from ggplug.formats.gguf_reader import read_gguf
    from ggplug.formats.gguf_writer import PendingWeight, write_gguf
    from ggplug.graph import DType

    file, rng = read_gguf(base), np.random.default_rng(0)
    halves = [
        PendingWeight(
            f"{name}.lora_{half}", DType.F16, size, [rng.normal(0, 0.01, size).astype("f2")]
        )
        for name, weight in file.weights.items()
        if name.startswith("blk.") and len(weight.shape) == 2
        for half, size in (("a", (RANK, weight.shape[1])), ("b", (weight.shape[0], RANK)))
    ]
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(RANK)}
    write_gguf(out, {"general.architecture": file.metadata["general.architecture"], **keys}, halves)


def adapter(args: argparse.Namespace) -> Table:
    """Decoding, in tokens per second, with a rank-16 adapter on every matrix of every layer."""

    def rate(model: Path, *flags: object) -> float:
        test = ("-p", 0, "-n", 32, "-r", args.repetitions, "-o", "json")
        return float(json.loads(ours(args, "bench", model, *test, *flags).stdout)[0]["avg_ts"])

    yield "model", "plain", "adapted", "cost"
    for model in (args.model or large_model(args), small_model(args, "Q8_0")):
        lora = made(args, f"{model.stem}-lora", partial(write_adapter, model))
        jobs = partial(rate, model), partial(rate, model, "--lora", lora)
        plain, adapted = map(median, in_turns(args.rounds, *jobs))
        yield model.stem, f"{plain:.1f}", f"{adapted:.1f}", f"{1 - adapted / plain:.1%}"


if __name__ == "__main__":
    parser = new_parser(__doc__, [vectors, scaling, image, adapter])
    parser.add_argument("--peer-python", default=sys.executable, metavar="PYTHON")
    parser.add_argument("-m", "--model", type=Path, help="in place of SmolLM2-1.7B Q4_K_M")
    run_stages(parser.parse_args())
