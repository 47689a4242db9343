"""Backends that are shared libraries, and the header of block formats."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from ggplug import DeviceLost, OutOfMemory
from ggplug.api.load import load_parts
from ggplug.api.model import Model
from ggplug.backend import (
    BLOCK_TYPES,
    CODEBOOK_TYPES,
    INCLUDE_FOLDER,
    Unavailable,
    _c_structs,
    codebook,
)
from ggplug.backend._c_device import LibraryBackend
from ggplug.backend.discovery import Catalog, Plugin
from ggplug.engine.settings import Settings
from ggplug.formats.random_blocks import random_rows
from ggplug.graph import DType, Op, Weight, ops, rounded
from support.c_backends import built_scaffold, compiler

HEADER, BACKEND = "include/ggplug.h", "native/backend.c"


def loaded(model, library, device="chip"):
    catalog = Catalog([Plugin("chip", "", LibraryBackend("chip", library))], {})
    settings = Settings(device=device, context=64, cache_type_k="f32", cache_type_v="f32")
    return Model(*load_parts(model, None, settings, catalog, progress=False))


def test_the_scaffold_runs_a_whole_model(tiny_model, tmp_path):
    library = built_scaffold(tmp_path)
    with loaded(tiny_model, library) as model, loaded(tiny_model, library, "auto") as reference:
        assert (model.devices, reference.devices) == (("chip:0",), ("reference",))
        np.testing.assert_allclose(model.logits(range(40)), reference.logits(range(40)), atol=1e-4)


def test_a_library_for_a_later_version_is_refused_with_the_reason(tmp_path):
    later = (HEADER, "GGPLUG_VERSION 1", "GGPLUG_VERSION 2")
    with pytest.raises(Unavailable, match=r"for version 2 of the C interface, .* speaks 1"):
        LibraryBackend("chip", built_scaffold(tmp_path, changes=[later])).devices({})


def test_a_table_is_read_only_as_far_as_its_size(tmp_path):
    shorter = (BACKEND, "= sizeof table,", "= sizeof table - sizeof table.workspace,")
    backend = LibraryBackend("chip", built_scaffold(tmp_path, changes=[shorter]))
    assert backend.devices({})[0].description == "chip in plain C"
    assert not backend._table.workspace


def test_structs_may_have_grown_in_a_later_header(tiny_model, tmp_path):
    grown = [
        (HEADER, f"\n}} {name};", f"\n    int64_t later[3];\n}} {name};")
        for name in ("ggplug_table", "ggplug_claim")
    ]
    with loaded(tiny_model, built_scaffold(tmp_path, changes=grown)) as model:
        assert model.devices == ("chip:0",)
        assert model.complete("ab", max_tokens=3).read().isalpha()


def test_a_librarys_statuses_become_errors_with_its_message(tiny_model, tmp_path_factory):
    def failing(before, status):
        failure = f'if (message) return failed(GGPLUG_{status}, message, "the fan fell off");\n'
        changes = [(BACKEND, before, failure + before)]
        return built_scaffold(tmp_path_factory.mktemp("c"), changes=changes)

    with pytest.raises(OutOfMemory, match="the fan fell off"):
        loaded(tiny_model, failing("*buffer = malloc", "OUT_OF_MEMORY"))
    model = loaded(tiny_model, failing("const ggplug_part *part = program", "DEVICE_LOST"))
    with model, pytest.raises(DeviceLost, match="the fan fell off"):
        model.logits([1])


def test_what_is_no_library_is_unavailable(tmp_path):
    (tmp_path / "library.so").write_text("text")
    with pytest.raises(Unavailable, match="the library of chip cannot be loaded"):
        LibraryBackend("chip", tmp_path / "library.so").devices({})


def test_pythons_structs_have_the_headers_layouts(tmp_path):
    names = ("View", "Cache", "Claim", "Node", "Part", "Step", "Table")
    structs = {name.lower(): getattr(_c_structs, name) for name in names}
    structs["device_info"] = _c_structs.DeviceInfo
    for op in (getattr(ops, name) for name in ops.__all__):
        assert issubclass(op, Op)
        structs[op.name] = _c_structs.arguments_struct(op)
    lines = ["#include <stddef.h>", '#include "ggplug.h"']
    for name, struct in structs.items():
        lines.append(f"static_assert(sizeof(ggplug_{name}) == {ctypes.sizeof(struct)});")
        lines += [
            f"static_assert(offsetof(ggplug_{name}, {field}) == {getattr(struct, field).offset});"
            for field, _ in struct._fields_
        ]
    source = "\n".join([*lines, '#include "ggplug_blocks.h"'])
    command = [*compiler(), "-xc++", "-std=c++17", "-fsyntax-only", "-I", INCLUDE_FOLDER, "-"]
    subprocess.run(command, input=source, text=True, check=True)


BLOCKS = """
#include "ggplug_blocks.h"
EXPORT void decode(int type, ggplug_bytes row, int width, GGPLUG_GLOBAL float *y) {
    float run[GGPLUG_RUN];
    for (int first = 0; first < width; first += GGPLUG_RUN) {
        ggplug_decode(type, row, width, first, run);
        for (int i = 0; i < GGPLUG_RUN; i++) y[first + i] = run[i];
    }
}
EXPORT void decode_coded(int type, ggplug_bytes book, ggplug_bytes row, GGPLUG_GLOBAL float *y) {
    float run[GGPLUG_RUN];
    for (int first = 0; first < 2048; first += GGPLUG_RUN) {
        ggplug_decode_coded(type, book, row, first, run);
        for (int i = 0; i < GGPLUG_RUN; i++) y[first + i] = run[i];
    }
}
EXPORT void store(int type, GGPLUG_GLOBAL unsigned char *row, int width, GGPLUG_GLOBAL float *x) {
    for (int i = 0; i < width; i++) ggplug_store(type, row, i, x[i]);
}
"""


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    path = tmp_path_factory.mktemp("blocks") / "blocks.so"
    command = [*compiler(), "-DEXPORT=", "-xc", "-shared", "-fPIC", "-I", INCLUDE_FOLDER, "-"]
    subprocess.run([*command, "-o", path], input=BLOCKS, text=True, check=True)
    return ctypes.CDLL(path)


@pytest.mark.parametrize("dtype", [*BLOCK_TYPES, *CODEBOOK_TYPES], ids=lambda dtype: dtype.name)
def test_the_header_decodes_what_gguf_does(blocks, dtype):
    data = random_rows(dtype, (1, 2048), np.random.default_rng(0), 1.0)
    values = np.empty(2048, np.float32)
    if dtype in CODEBOOK_TYPES:
        blocks.decode_coded(dtype.value, codebook(dtype).ctypes, data.ctypes, values.ctypes)
    else:
        blocks.decode(dtype.value, data.ctypes, 2048, values.ctypes)
    expected = Weight("", dtype, (2048,), data.tobytes()).floats()
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16], ids=lambda dtype: dtype.name)
def test_the_header_rounds_as_a_cache_does(blocks, dtype):
    """Every half, and the ties between neighbours."""
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.concatenate([halves, -(halves + np.roll(halves, 1)) / 2])
    row, back = np.empty(2 * len(x), np.uint8), np.empty_like(x)
    blocks.store(dtype.value, row.ctypes, len(x), x.ctypes)
    blocks.decode(dtype.value, row.ctypes, len(x), back.ctypes)
    np.testing.assert_array_equal(back, rounded(dtype, x.reshape(-1, 1, 32)).ravel())


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
@pytest.mark.parametrize(
    "flags",
    [
        "-xcl -cl-std=CL1.2 -DEXPORT=__kernel",
        "-xcuda -nocudainc -nocudalib --cuda-device-only -D__CUDACC__ -Wno-unknown-cuda-version "
        "-D__device__=__attribute__((device)) -DEXPORT=__attribute__((global))",
    ],
)
def test_the_header_compiles_for_gpus(flags):
    command = ["clang", *flags.split(), "-Wall", "-Werror", "-fsyntax-only", "-I", INCLUDE_FOLDER]
    subprocess.run([*command, "-"], input=BLOCKS, text=True, check=True)
