"""Runs `ggplug quantize` and a native llama-quantize in turns on SmolLM2-1.7B-Instruct.

llama.cpp runs both programs' files, so only the weights differ. Times are medians of the rounds.
"""

import argparse
import re
from functools import partial
from pathlib import Path
from statistics import median

from harness import (
    GGPLUG,
    LARGE_MODEL,
    Failed,
    Table,
    in_turns,
    made,
    new_parser,
    peer,
    peer_program,
    run,
    run_stages,
)


def quantize(args: argparse.Namespace) -> Table:
    """The time to write each type, and the mean KL divergence from the F16 model."""
    yield "type", "program", "seconds", "CPU seconds", "peak MB", "file MB", "KL divergence"
    convert = (*GGPLUG, "convert", LARGE_MODEL, "--type", "F16")
    source: Path = args.model or made(args, "SmolLM2-1.7B-F16", lambda out: run(*convert, out))
    args.work.mkdir(parents=True, exist_ok=True)
    base = args.work / f"{source.stem}.logits"
    scoring = ("-c", 512, "--chunks", args.chunks, "--kl-divergence-base", base)
    peer(args, "llama-perplexity", source, "-f", args.text, *scoring)
    programs = {
        "ggplug": (*GGPLUG, "quantize"),
        "llama.cpp": (peer_program(args, "llama-quantize"),),
    }
    flags = ("--imatrix", args.imatrix) if args.imatrix else ()
    for type_name in args.types.split(","):
        files = {name: args.work / f"{source.stem}-{type_name}-{name}.gguf" for name in programs}
        jobs = (
            partial(run, *command, *flags, source, files[name], type_name, args.threads)
            for name, command in programs.items()
        )
        for (name, file), runs in zip(files.items(), in_turns(args.rounds, *jobs), strict=True):
            scored = peer(args, "llama-perplexity", file, *scoring, "--kl-divergence")
            output = scored.stdout + scored.stderr
            if not (divergence := re.search(r"Mean +KLD: +(\S+) ± +(\S+)", output)):
                raise Failed(
                    f"llama-perplexity gave no KL divergence for {file}:\n{output[-2000:]}"
                )
            yield (
                *(type_name, name, f"{median(each.seconds for each in runs):.1f}"),
                f"{median(each.cpu_seconds for each in runs):.1f}",
                f"{max(each.peak_bytes for each in runs) / 1e6:.0f}",
                f"{file.stat().st_size / 1e6:.0f}",
                " ± ".join(divergence.groups()),
            )


def main() -> None:
    parser = new_parser(__doc__, (quantize,))
    add = parser.add_argument
    add("-m", "--model", type=Path, help="a file in F16 or BF16, in place of the default model")
    add("--types", default="Q4_K_M,Q6_K", help="a comma list")
    add("--imatrix", type=Path, metavar="FILE", help="for both programs")
    run_stages(parser.parse_args())


if __name__ == "__main__":
    main()
