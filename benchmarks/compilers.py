"""The kernels that zig builds for the wheels, beside GCC's. Needs GCC and ziglang, on Linux."""

import argparse
import json
import platform
import shutil
import sys
from functools import cache, partial
from pathlib import Path

from harness import GGPLUG, Table, in_turns, new_parser, run, run_stages, small_model, synthetic

PLUGIN = Path(__file__).parents[1] / "plugins/cpu"
COMPILERS = {
    "gcc": {"GGPLUG_TARGET": "", "CC": "gcc"},
    "zig": {"GGPLUG_TARGET": f"manylinux_2_28_{platform.machine()}"},
}


@cache
def built(compiler: str, work: Path) -> Path:
    """A folder for PYTHONPATH, with a copy of the plugin as that compiler builds it."""
    package = work / compiler / "ggplug_cpu"
    print(f"building with {compiler}", file=sys.stderr)
    shutil.copytree(PLUGIN / "src/ggplug_cpu", package, dirs_exist_ok=True)
    run(sys.executable, PLUGIN / "hatch_build.py", package, env=COMPILERS[compiler])
    return package.parent


def rates(args: argparse.Namespace, model: Path, folder: Path) -> dict[str, float]:
    tests = ("-p", 256, "-n", 32, "-r", args.repetitions, "-o", "json")
    isa = ("--cpu-isa", args.cpu_isa) if args.cpu_isa else ()
    command = (*GGPLUG, "bench", "-m", model, "-dev", "cpu", "-t", args.threads, *isa, *tests)
    rows = json.loads(run(*command, env={"PYTHONPATH": str(folder)}).stdout)
    return {row["test"]: row["avg_ts"] for row in rows}


def speed(args: argparse.Namespace) -> Table:
    """Tokens/s, the best of the rounds."""
    folders = [built(compiler, args.work) for compiler in COMPILERS]
    yield "model", "test", *COMPILERS, "ratio"
    for model in (small_model(args, "Q8_0"), synthetic(args, "llama3.2-1b", "Q4_K_M")):
        results = in_turns(args.rounds, *(partial(rates, args, model, own) for own in folders))
        for test in results[0][0]:
            gcc, zig = (max(found[test] for found in rounds) for rounds in results)
            yield model.stem, test, f"{gcc:.1f}", f"{zig:.1f}", f"{zig / gcc:.2f}"


if __name__ == "__main__":
    parser = new_parser(__doc__, [speed])
    parser.add_argument("--cpu-isa", help="by default the processor's best")
    run_stages(parser.parse_args())
