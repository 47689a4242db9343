"""Times what core spends on a step of a C backend, with the scaffold's kernels left out.

Needs a C compiler. Each figure is the median of the rounds.
"""

import argparse
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from ggplug.backend._c_device import LibraryBackend
from ggplug.backend.discovery import Catalog, Plugin
from ggplug.engine.batch import Chunk, row_inputs
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.tools.new_backend import new_backend
from harness import Table, in_turns, new_parser, run_stages, small_model

STEPS = 5000


def idle_scaffold(folder: str) -> LibraryBackend:
    """It still walks the nodes, and copies the inputs and outputs."""
    project, library = new_backend("idle", folder, "c"), Path(folder, "library.so")
    source = project / "native/backend.c"
    source.write_text(source.read_text().replace("if (rows) ", "if (rows < 0) "))
    flags = ("-O2", "-shared", "-fPIC", "-I", project / "include", "-lm", "-o", library)
    subprocess.run(["cc", *project.glob("native/*.c"), *flags], check=True)
    return LibraryBackend("idle", library)


def step(args: argparse.Namespace) -> Table:
    """Microseconds from a decoding step's arrays to its results."""
    with tempfile.TemporaryDirectory() as folder:
        catalog = Catalog([Plugin("idle", "", idle_scaffold(folder))], {})
        file = read_gguf(small_model(args, "Q8_0"))
        with start_runner(file, Settings(device="idle"), catalog) as runner:
            sequence, graph = runner.start([1]), runner.step
            runner.cache.give_pages(sequence, 1, ())
            inputs = row_inputs(graph, [Chunk(sequence, 0, 1, 1)])
            wanted = {graph.top_ids, graph.top_logits, graph.log_sum_exp}
            run = partial(runner.program.run, inputs, wanted)

            def microseconds() -> float:
                started = time.perf_counter()
                for _ in range(STEPS):
                    np.asarray(run().result()[graph.top_ids])
                return (time.perf_counter() - started) / STEPS * 1e6

            (times,) = in_turns(args.rounds, microseconds)
            yield "model", "nodes", "µs a step"
            yield "SmolLM2-135M Q8_0", str(len(runner.program.plan.placed)), f"{median(times):.0f}"


if __name__ == "__main__":
    run_stages(new_parser(__doc__, [step]).parse_args())
