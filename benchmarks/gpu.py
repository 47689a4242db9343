"""Checks the CUDA and Vulkan plugins on a card, and then times them beside llama.cpp.

A failure costs only its own rows, and makes the exit status 1.
"""

import argparse
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpu_checks
import gpu_speed
from gpu_board import Board
from harness import Target, count, stage_parser


def parse() -> argparse.Namespace:
    parser = stage_parser(__doc__, (*gpu_checks.STAGES, *gpu_speed.STAGES), "all")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    parser.set_defaults(threads=min(cores, 8), timeout=450)
    add: Callable[..., object] = parser.add_argument
    for api, peer_device in (("cuda", "CUDA0"), ("vulkan", "Vulkan0")):
        add(f"--{api}", default=f"{api}:0", metavar="DEVICE", help="ours (%(default)s)")
        add(f"--peer-{api}", type=Path, metavar="DIR", help="llama.cpp's programs for this API")
        add(f"--peer-{api}-device", default=peer_device, metavar="NAME", help="(%(default)s)")
    add("--out", type=Path, default=gpu_checks.ROOT / "build/gpu", metavar="DIR", help="reports")

    add = parser.add_argument_group("checks").add_argument
    add("-j", "--jobs", type=count, default=cores, help="processes for each check (the cores)")
    add("-k", action="append", default=[], metavar="TEXT", help="only these conformance cases")
    add("--sanitizer", default="compute-sanitizer", metavar="PATH")

    add = parser.add_argument_group("speed").add_argument
    add("--vocabularies", type=Path, metavar="DIR", help="holds llama.cpp's ggml-vocab-*.gguf")
    add("-p", "--n-prompt", default="512,2048", help="a comma list (%(default)s)")
    add("-n", "--n-gen", type=count, default=128)
    add("-d", "--n-depth", type=count, default=32_768)
    add("--depth-rounds", type=count, default=1, help="each fills the cache anew (1)")

    args = parser.parse_args()
    args.on_cuda = Target(args.cuda, args.peer_cuda_device, args.peer_cuda)
    args.on_vulkan = Target(args.vulkan, args.peer_vulkan_device, args.peer_vulkan)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: {error}")
    return args


def main() -> int:
    args = parse()
    checks = [it for it in gpu_checks.STAGES if it in args.stages]
    races = [it for it in gpu_speed.STAGES if it in args.stages]
    board = Board(args.out / "gpu.log")
    # Making the models needs no GPU, so the checks run meanwhile.
    with ThreadPoolExecutor() as beside:
        for shape in gpu_speed.shapes_of(races):
            beside.submit(gpu_speed.prepare, args, shape)
        if checks:
            gpu_checks.run_all(args, checks, board)
    if races:
        gpu_speed.run_all(args, races, board)
    return board.verdict()


if __name__ == "__main__":
    sys.exit(main())
