"""Compiles the CUDA kernels with NVRTC for each architecture, and checks the result.

It fails on a spill, a warning, a call into the driver, or a wgmma product that is serialized or
loses its operands.

The modules are those that the plugin's own lowering asks for. Each architecture takes a different
sample, Hopper all the common ones too, and Blackwell one of each file. --full takes them all. An
argument such as sm_90 leaves out the other architectures.
"""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from cuda_shim import ARCHITECTURES, card
from machine_code import disassemble, overwritten_operands

from ggplug.graph import Builder, DType, Extent, FileRange, KVCache, Tensor, Weight, ops
from ggplug.graph._rounding import CACHE_TYPES
from ggplug.models.kit.cache import COARSE_TYPES
from ggplug_cuda._driver import compile_cubin
from ggplug_cuda._kernels import macro_options, module_sources, sources
from ggplug_cuda._layout import PLANE_BYTES
from ggplug_cuda._lowering import lower
from ggplug_cuda._merging import merged_launches
from ggplug_cuda._scope import Scope
from ggplug_cuda._settings import Settings
from ggplug_cuda._steps import Launch, module

HEAD_SIZES = (128, 64, 96, 256, 512)
COMMON_TYPES = ("Q4_K", "Q6_K", "Q8_0", "F16")
WIDTH = 4096
# An architecture takes one in this many of the common modules, and of the rest.
SAMPLING = {True: 6, False: 18}


def floats(width):
    return Tensor("x", DType.F32, Extent.TOKENS, (width,))


def weight(dtype, *shape):
    return Weight("w", dtype, shape, FileRange("", 0))


def sample_ops():
    x, ids = floats(2048), Tensor("ids", DType.I32, Extent.TOKENS)
    choices = Tensor("choices", DType.I32, Extent.TOKENS, (2,))
    norm = weight(DType.F32, WIDTH)
    for dtype in PLANE_BYTES:
        yield ops.Lookup(weight(dtype, WIDTH, x.width), ids)
        yield ops.Matmul(x, weight(dtype, WIDTH, x.width))
        yield ops.Matmul(floats(WIDTH), weight(dtype, WIDTH, WIDTH))
        yield ops.NormGlu(floats(WIDTH), norm, 1e-5, *[weight(dtype, WIDTH, WIDTH)] * 2)
        yield ops.ExpertMatmul(x, weight(dtype, 8, WIDTH, x.width), choices)
    for pair in ("Q4_K Q6_K", "Q5_K Q6_K", "Q5_0 Q8_0", "IQ2_XS Q4_K"):
        siblings = tuple(weight(DType[it], WIDTH, WIDTH) for it in pair.split())
        yield ops.NormProject(floats(WIDTH), norm, 1e-5, siblings)
    table = Tensor("table", DType.I32, Extent.SEQUENCES, (64,))
    for size in HEAD_SIZES:
        cache = KVCache("cache", 64, 32, 2, size, size)
        yield ops.Attention(cache, floats(8 * size), ids, ids, table, 1.0)
        yield ops.KVWrite(cache, floats(2 * size), floats(2 * size), ids, ids, table)
    latent = KVCache("cache", 64, 32, 1, 64, 512)
    yield ops.Attention(latent, floats(20 * 64), ids, ids, table, 1.0, value_q=floats(20 * 512))
    spans = Tensor("spans", DType.I32, Extent.TOKENS, (2,))
    yield ops.SpanAttention(x, x, x, spans, 32, 1.0)
    recent = KVCache("recent", 64, 32, 2, 128, 128)
    for dtype, size in product(CACHE_TYPES, (128, 256)):
        cache = KVCache("cache", 64, 32, 2, size, size, dtype, dtype)
        extras = {"recent": recent, "recent_table": table} if size == 128 else {}
        yield ops.Attention(cache, floats(8 * size), ids, ids, table, 1.0, **extras)


def decoding_layers():
    """A cache write with its attention, and whether models often have those."""
    ids = Tensor("ids", DType.I32, Extent.TOKENS)
    place = (ids, ids, Tensor("table", DType.I32, Extent.SEQUENCES, (64,)))
    for dtype, size in product(CACHE_TYPES, HEAD_SIZES[:4]):
        g, x, mix = Builder(), floats(2 * size), min(size & -size, 128) * (dtype.block_size > 1)
        cache, extras = KVCache("cache", 64, 32, 2, size, size, dtype, dtype), {}
        if dtype in COARSE_TYPES:
            extras = {"recent": KVCache("recent", 64, 32, 2, size, size), "recent_table": place[2]}
        turn = (weight(DType.F32, size // 2), False)
        q = g(ops.RopeKVWrite(cache, floats(8 * size), x, x, *place, *turn, **extras))
        y = g(ops.Attention(cache, q, *place, 1.0, **extras))
        if mix:
            g(ops.Hadamard(y, mix))
        yield g.nodes, dtype.name in COMMON_TYPES and size == 128


def modules(architecture):
    """Those that models use most, and the rest."""
    found = {}
    precisions = ("", "matmul=f16,expert_matmul=f16")
    for op, tokens, precision in product(sample_ops(), (1, 4, 16, 32, 64, 128, 256), precisions):
        g, settings = Builder(), Settings.parse({"cuda_precision": precision})
        g.add(op)
        capacity = dict.fromkeys(Extent, tokens) | {Extent.SEQUENCES: 1}
        scope = Scope(card(architecture), settings, {}, capacity)
        for step in lower(g.nodes[0], scope):
            if isinstance(step, Launch):
                macros = dict(step.module.macros)
                kind = macros.get("FORMAT", macros.get("KEYS", "F16"))
                is_common = kind in COMMON_TYPES and macros.get("KEY_RUNS", 4) == 4
                found.setdefault(step.module, is_common and not precision)
    scope = Scope(card(architecture), Settings(), {}, dict.fromkeys(Extent, 1))
    for nodes, is_common in decoding_layers():
        for _, launch in merged_launches(nodes, scope):
            found.setdefault(launch.module, is_common)
    for name in ("gated_delta", "selective_scan"):
        found |= {module(name, KEY_SIZE=it): it == 128 for it in (128, 256)}
    # A tuning plan can choose it where no default does.
    found.setdefault(module("int8_tiles", FORMAT="Q4_K"), True)
    specialised = {it.file for it in found if it.macros}
    plain = (it for it in sources() if it.endswith(".cu") and it not in specialised)
    return found | {module(it.removesuffix(".cu")): True for it in plain}


def problems(job):
    architecture, it = job
    options = [*macro_options(it), "--ptxas-options=-v"]
    cubin, log = compile_cubin(module_sources(it), it.file, options, architecture)
    usage = re.findall(r"properties for (\w+)\n.*?(\d+) bytes stack frame", log)
    assert usage, log
    # A stack frame is spills, or an array that did not stay in registers.
    found = [f"{name} keeps {size} bytes in local memory" for name, size in usage if int(size)]
    # That wgmma's products cannot overlap is reported as information, and not as a warning.
    found += re.findall(r".*(?:warning|Performance Loss).*", log)
    # The driver keeps gigabytes of the card for such a call, which no plan knows of.
    found += {f"calls {name.decode()}" for name in re.findall(rb"__cuda_syscall\w*", cubin)}
    if dict(it.macros).get("WGMMA"):
        found += [f"{line} under wgmma" for line in overwritten_operands(disassemble(cubin))]
    return [f"sm_{architecture} {it.file} {' '.join(macro_options(it))}: {line}" for line in found]


def sample(architecture, turn, full):
    found = modules(architecture)
    each_file = {it.file: it for it in reversed(found)}.values() if architecture >= 120 else ()
    for index, (it, is_common) in enumerate(found.items()):
        is_due = (is_common and architecture == 90) or index % SAMPLING[is_common] == turn
        if full or is_due or it in each_file:
            yield architecture, it


def main(full, only):
    jobs = [
        job
        for turn, architecture in enumerate(ARCHITECTURES)
        if not only or f"sm_{architecture}" in only
        for job in sample(architecture, turn, full)
    ]
    assert jobs
    with ThreadPoolExecutor(2) as pool:
        found = [line for lines in pool.map(problems, jobs) for line in lines]
    print(*found, f"{len(jobs)} modules compiled, {len(found)} problems", sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main("--full" in sys.argv, set(sys.argv[1:]) - {"--full"}))
