"""Stand-ins with which gpu.py reaches every stage's code without a card. Its figures mean nothing.

The shim is the card, its search for races the sanitizer, and llama.cpp on the CPU the peer.
"""

import os
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

from ggplug.tools.synth import SHAPES, TINY_SHAPES, synth
from gpu_checks import CLEAN, ROOT
from gpu_speed import VOCABULARIES, WEIGHTS
from harness import made

CASES = ("matmul/q4_k/n=19,k=256,t=1+4+5+29+70,values=overflow", "attention/f16+f16/*sinks=7")
SANITIZER = f"""#!/bin/sh
shift 4
"$@" --shim-races && echo "{" ".join(CLEAN.values())}"
"""


def set_up(args: Namespace) -> None:
    args.work = folder = Path(args.work, "rehearsal").absolute()
    (plugin := folder / "shim-0.dist-info").mkdir(parents=True, exist_ok=True)
    (plugin / "METADATA").write_text("Name: shim\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text("[ggplug]\nshim = cuda_shim\n")
    paths = (folder, ROOT / "tests/plugins/cuda", os.getenv("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    args.sanitizer = folder / "sanitizer"
    args.sanitizer.write_text(SANITIZER)
    args.sanitizer.chmod(0o755)

    args.cuda, args.k = "shim:0", args.k or list(CASES)
    args.peer_cuda = args.peer_cuda or args.peer_vulkan
    args.peer_cuda_device = args.peer_vulkan_device = "none"
    args.rounds = args.repetitions = 1
    args.n_prompt, args.n_gen, args.n_depth = "8", 2, 40
    for name, dtype in WEIGHTS.items():
        shape = replace(TINY_SHAPES[SHAPES[name].architecture], layers=1)
        if name in VOCABULARIES:
            shape = replace(shape, vocabulary=SHAPES[name].vocabulary, width=32, feed_forward=32)
        made(args, f"{name}-{dtype}", partial(synth, shape, type=dtype))
