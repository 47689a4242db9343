"""Runs ggplug and native builds of llama.cpp and its fork in turns on the same files, on the CPU.

Each figure is the median of the rounds.
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness import (
    GGPLUG,
    QUESTION,
    Table,
    apart,
    ceilings,
    in_turns,
    large_model,
    made,
    new_parser,
    ours,
    peer,
    peer_program,
    run,
    run_stages,
    small_model,
    speaking,
    synthetic,
)
from race import Work, add_fork_argument, headings, judged, race

MEMORY_FACTOR, MEMORY_ALLOWANCE = 1.15, 200e6
WEIGHT_TYPES = (
    "F32,F16,BF16,Q8_0,Q4_0,Q4_1,Q5_0,Q5_1,Q2_K,Q3_K,Q4_K,Q5_K,Q6_K,IQ4_NL,IQ4_XS,MXFP4,"
    "IQ1_S,IQ1_M,IQ2_XXS,IQ2_XS,IQ2_S,IQ3_XXS,IQ3_S"
)
SEQUENCES = 8
LONG_CONTEXT = 4096

# The peer keeps its defaults, among them a context of only 512.
PEER_CHAT = """
import sys
from llama_cpp import Llama
path, question, threads = sys.argv[1], sys.argv[2], int(sys.argv[3])
model = Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False)
messages = [{"role": "user", "content": question}]
for chunk in model.create_chat_completion(messages, max_tokens=4, temperature=0, stream=True):
    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
"""


def models(args: argparse.Namespace) -> list[Path]:
    return args.model or [small_model(args, "Q8_0"), large_model(args)]


def has_vocabulary(model: Path) -> bool:
    return "tokenizer.ggml.tokens" in run(*GGPLUG, "inspect", "-m", model).stdout


def races(args: argparse.Namespace, files: Sequence[Path]) -> Table:
    yield "model", "test", *headings(args.fork)
    for model in files:
        for row in race(args, model, Work(args.n_prompt, args.n_gen)):
            yield model.stem, *row


def speed(args: argparse.Namespace) -> Table:
    """Tokens per second. A peer has flash attention, and its better setting of repacking."""
    return races(args, models(args))


def long(args: argparse.Namespace) -> Table:
    """Tokens per second of a long prompt, and of generating after one with two types of cache."""
    yield "model", "cache", "test", *headings(args.fork)
    deep = [Work(0, args.n_gen, LONG_CONTEXT, cache) for cache in ("f16", "q8_0")]
    for model in args.model or [small_model(args, "Q8_0")]:
        for work in (Work(prompt=LONG_CONTEXT), *deep):
            for row in race(args, model, work):
                yield model.stem, work.cache, *row


def shapes(args: argparse.Namespace) -> Table:
    """Tokens per second of a large model, a mixture of experts and a hybrid."""
    return races(args, [synthetic(args, shape, "Q4_K_M") for shape in args.shapes.split(",")])


def types(args: argparse.Namespace) -> Table:
    """Tokens per second with each native weight type."""
    return races(args, [synthetic(args, "llama3.2-1b", dtype) for dtype in args.types.split(",")])


def batch(args: argparse.Namespace) -> Table:
    """Tokens per second in all, of eight sequences that are decoded together."""
    yield "model", *headings(fork=None)
    for model in models(args):
        yield model.stem, *batch_of(args, model)


def batch_of(args: argparse.Namespace, model: Path) -> Sequence[str]:
    def peer_rate(repack: str) -> float:
        # It has no repetitions, and needs a prompt.
        lengths = ("-npp", 1, "-ntg", args.n_gen, "-npl", SEQUENCES, "-c", 4096)
        done = peer(
            args, "llama-batched-bench", model, *lengths, repack, "--output-format", "jsonl"
        )
        return float(json.loads(done.stdout)["speed_tg"])

    flags = ("-p", 0, "-n", args.n_gen, "-d", 1, "-np", SEQUENCES, "-r", 1, "-o", "json")
    rows, plain, repacked, limits = in_turns(
        args.rounds,
        lambda: json.loads(ours(args, "bench", model, *flags).stdout)[0],
        partial(peer_rate, "--no-repack"),
        partial(peer_rate, "--repack"),
        lambda: apart(ceilings, args.threads),
    )
    return judged(rows, [{False: plain, True: repacked}], limits)


def memory(args: argparse.Namespace) -> Table:
    """Peak memory at the default context, in MB. The bound is 1.15 × file + cache in use + 200."""
    yield "model", "work", "file", "cache in use", "peak", "bound", "within"
    for model in models(args):
        flags = ("-p", args.n_prompt, "-n", args.n_gen, "-c", 0, "-r", 1, "-o", "json")
        rows = json.loads(ours(args, "bench", model, *flags).stdout)
        row = max(rows, key=lambda row: row["kv_bytes"])
        peaks = [("bench", row["kv_bytes"], rows[-1]["peak_memory_bytes"])]
        if has_vocabulary(model):
            done = ours(args, "run", model, "-p", QUESTION, "-n", args.n_gen, "--temp", 0)
            counts = re.findall(r"(?:prompt|reply): ([\d,]+) tokens", done.stderr)
            tokens = sum(int(count.replace(",", "")) for count in counts)
            cache = row["kv_bytes"] * tokens / (row["n_prompt"] + row["n_gen"])
            peaks.append(("run", cache, done.peak_bytes))
        size = model.stat().st_size
        for work, cache, peak in peaks:
            bound = MEMORY_FACTOR * size + cache + MEMORY_ALLOWANCE
            sizes = (f"{nbytes / 1e6:.0f}" for nbytes in (size, cache, peak, bound))
            yield model.stem, work, *sizes, "yes" if peak <= bound else "NO"


def startup(args: argparse.Namespace) -> Table:
    """Seconds from the start of the process to the first token on screen."""
    if not args.peer_python:
        sys.exit("error: this stage needs --peer-python")
    yield "model", "ggplug", "llama-cpp-python", "speed ratio"
    files = args.model or [small_model(args, "Q8_0")]
    if args.vocabulary:
        files = [*files, speaking(args, "llama3.2-1b", args.vocabulary)]
    for model in filter(has_vocabulary, files):
        yield startup_of(args, model)


def startup_of(args: argparse.Namespace, model: Path) -> Sequence[str]:
    results = in_turns(
        args.rounds + 1,  # The first round fills the file cache, and does not count.
        lambda: ours(args, "run", model, "-p", QUESTION, "-n", 4, "--temp", 0),
        lambda: run(args.peer_python, "-c", PEER_CHAT, model, QUESTION, args.threads),
    )
    own, other = (median(run.seconds_to_output for run in runs[1:]) for runs in results)
    return model.stem, f"{own:.3f}", f"{other:.3f}", f"{other / own:.2f}"


def perplexity(args: argparse.Namespace) -> Table:
    """Perplexity at a context of 512. The default files are llama-quantize's."""
    yield "model", "ggplug", "llama.cpp", "difference"
    flags = ("-f", args.text, "-c", 512, "--chunks", args.chunks)
    files = args.model or [quantized(args, dtype) for dtype in ("F16", "Q8_0", "Q4_0", "Q4_K_M")]
    for model in filter(has_vocabulary, files):
        runs = (
            ours(args, "perplexity", model, *flags),
            peer(args, "llama-perplexity", model, *flags),
        )
        own, other = (
            float(re.findall(r"PPL = (\S+)", run.stdout + run.stderr)[-1]) for run in runs
        )
        yield model.stem, f"{own:.4f}", f"{other:.4f}", f"{own / other - 1:+.2%}"


def divergence(args: argparse.Namespace) -> Table:
    """Each engine's mean KL divergence from its own run of the same weights, all in float32."""
    yield "model", "ggplug", "llama.cpp"
    engines = (partial(ours, args, "perplexity"), partial(peer, args, "llama-perplexity"))
    for model in args.model or [quantized(args, dtype) for dtype in ("Q8_0", "Q4_K_M")]:
        with TemporaryDirectory(dir=args.work) as folder:
            wide, base = Path(folder, "f32.gguf"), Path(folder, "logits")
            run(peer_program(args, "llama-quantize"), "--allow-requantize", model, wide, "F32")
            flags = ("-c", 512, "--chunks", args.chunks, "--kl-divergence-base", base)
            means = []
            for engine in engines:
                engine(wide, *flags, "-f", args.text, "-ctk", "f32", "-ctv", "f32")
                done = engine(model, *flags, "--kl-divergence")
                means += re.findall(r"Mean +KLD: +(\S+(?: ± +\S+)?)", done.stdout + done.stderr)
                base.unlink()
        yield model.stem, *(" ".join(mean.split()) for mean in means)


def quantized(args: argparse.Namespace, dtype: str) -> Path:
    def make(out: Path) -> None:
        run(peer_program(args, "llama-quantize"), small_model(args, "F32"), out, dtype)

    return made(args, f"SmolLM2-135M-llama-quantize-{dtype}", make)


def main() -> None:
    stages = (speed, long, shapes, types, batch, memory, startup, perplexity, divergence)
    parser = new_parser(__doc__, stages)
    add_fork_argument(parser)
    add = parser.add_argument
    add("--peer-python", type=Path, metavar="PATH", help="a Python that has llama-cpp-python")
    add("-m", "--model", type=Path, action="append", help="in place of the default models")
    add(
        "--shapes",
        default="qwen3-8b,olmoe-1b-7b,glm-4.7-flash-12l,qwen3.5-0.8b,granite4-h-1b",
        help="a comma list",
    )
    add("--types", default=WEIGHT_TYPES, help="a comma list")
    add("--vocabulary", type=Path, help="llama.cpp's ggml-vocab-llama-bpe.gguf, to start the 1B")
    add("-p", "--n-prompt", type=int, default=512)
    add("-n", "--n-gen", type=int, default=128)
    run_stages(parser.parse_args())


if __name__ == "__main__":
    main()
