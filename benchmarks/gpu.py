"""Checks the CUDA and Vulkan plugins on a card, and times them beside llama.cpp.

Stages run in order of value, and each result is saved as soon as it is known. A failure costs only
its own rows, and makes the exit status 1.
"""

import argparse
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import groupby
from pathlib import Path

import gpu_checks
import gpu_pack
import gpu_peer
import gpu_rehearsal
import gpu_speed
from gpu_board import Board
from harness import Failed, Target, count, stage_parser

CHECKS = (*gpu_checks.CUDA_STAGES, gpu_checks.vulkan_suite)
STAGES = (
    *gpu_checks.CUDA_STAGES,
    *gpu_speed.CUDA_STAGES,
    gpu_checks.vulkan_suite,
    gpu_speed.vulkan,
)


def parse() -> argparse.Namespace:
    groups = {"checks": gpu_checks.CUDA_STAGES, "table": gpu_speed.CUDA_STAGES}
    parser = stage_parser(__doc__, STAGES, "all", **groups)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    parser.set_defaults(threads=min(cores, 8), timeout=450)
    add: Callable[..., object] = parser.add_argument
    for api, peer_device in (("cuda", "CUDA0"), ("vulkan", "Vulkan0")):
        add(f"--{api}", default=f"{api}:0", metavar="DEVICE", help="ours (%(default)s)")
        add(f"--peer-{api}", type=Path, metavar="DIR", help="llama.cpp's programs for this API")
        add(f"--peer-{api}-device", default=peer_device, metavar="NAME", help="(%(default)s)")
    add("--out", type=Path, default=gpu_checks.ROOT / "build/gpu", metavar="DIR", help="reports")
    add("--peer-source", type=Path, metavar="DIR", help="llama.cpp, to build for CUDA meanwhile")
    add("--pack", type=Path, metavar="FOLDER", help="only write a bundle, with FOLDER/run")
    add("--rehearse", action="store_true", help="with the shim for the card, and tiny models")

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
    try:
        (args.pack or args.out).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{'--pack' if args.pack else '--out'}: {error}")
    if args.rehearse:
        gpu_rehearsal.set_up(args)
    peer_cuda = args.peer_cuda or (args.peer_source and gpu_peer.build_folder(args) / "bin")
    args.on_cuda = Target(args.cuda, args.peer_cuda_device, peer_cuda)
    args.on_vulkan = Target(args.vulkan, args.peer_vulkan_device, args.peer_vulkan)
    return args


def main() -> int:
    args = parse()
    if args.pack:
        try:
            gpu_pack.pack(args.pack)
        except (Failed, OSError) as error:
            sys.exit(f"error: {error}")
        return 0

    board, stages = Board(args.out), [stage for stage in STAGES if stage in args.stages]
    races = [stage for stage in stages if stage not in CHECKS]
    # The peer and the models need no GPU, so the checks run meanwhile.
    with ThreadPoolExecutor() as beside:
        models = [
            beside.submit(gpu_speed.prepare, args, shape) for shape in gpu_speed.shapes_of(races)
        ]
        needs_peer = args.peer_source and set(races) & set(gpu_speed.CUDA_STAGES)
        build = beside.submit(gpu_peer.build, args) if needs_peer else None
        for are_checks, together in groupby(stages, lambda stage: stage in CHECKS):
            if are_checks:
                gpu_checks.run_all(args, list(together), board)
                continue
            wait(models)
            if build:
                with board.attempt("building llama.cpp"):
                    board.say(f"\n{build.result()}")
                build = None
            gpu_speed.run_all(args, list(together), board)
    return board.verdict()


if __name__ == "__main__":
    sys.exit(main())
