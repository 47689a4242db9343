"""The choice of a runtime, the limits that both hold kernels to, and Dawn's cache."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ggplug.backend import DeviceError, InputError, Unavailable
from ggplug.graph import DType, Extent, Tensor, ops
from ggplug_vulkan import ggplug_backend
from ggplug_wgpu import Api, Feature, Runtime, adapters
from ggplug_wgpu._kernels import Signature
from ggplug_wgpu.runtimes.blob_cache import BlobCache
from plugins.wgpu.fixtures import both_runtimes, error_share, on_dawn, on_the_strictest, results
from support.operands import floats

X = np.arange(24, dtype=np.float32).reshape(3, 8)


def doubles(device):
    (y,) = results(device, ops.Scale(floats(8), 2.0), {floats(8): X})
    return np.array_equal(y, 2 * X)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vulkan_features": "f16,matrices"}, r"needs Dawn.*ggplug\[dawn\].*--vulkan-runtime dawn"),
        ({"vulkan_runtime": "dusk"}, "must be wgpu or dawn, not 'dusk'"),
    ],
)
def test_a_wrong_choice_is_explained(adapter, options, words):
    with pytest.raises(InputError, match=words):
        ggplug_backend().devices(options)


def test_a_missing_dawn_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wgpudawn._lib", None)
    with pytest.raises(Unavailable, match=r"Install ggplug\[dawn\]"):
        adapters(Api.VULKAN, Runtime.DAWN)


@both_runtimes
def test_the_option_chooses_the_runtime(adapter, runtime, monkeypatch):
    monkeypatch.setattr("ggplug_vulkan._adapters.open_device", lambda adapter, settings: adapter)
    assert ggplug_backend().open(0, {"vulkan_runtime": runtime.upper()}).runtime is runtime
    assert ggplug_backend().open(0, {}).runtime is Runtime.WGPU


def test_wgpu_has_no_matrices(gpu):
    assert gpu().settings.features == set(Feature) - {Feature.MATRICES}


@both_runtimes
@pytest.mark.parametrize(("buffers", "vectors", "fits"), [(10, 4, 1), (11, 4, 0), (10, 5, 0)])
def test_a_kernel_beyond_metals_limits_is_refused(gpu, buffers, vectors, fits):
    """So every kernel that any test builds is within them."""
    source = "struct Params {\n" + "".join(f"  v{i}: vec4u,\n" for i in range(vectors)) + "}"
    for i in range(buffers):
        source += f"@group(0) @binding({i}) var<storage, read_write> b{i}: u32;"
    source += "var<immediate> p: Params; @compute @workgroup_size(1) fn main() { b0 = p.v0.x; }"
    signature, native = Signature(source), gpu()._queue.gpu
    try:
        native.pipeline(source, native.layout(signature.accesses), signature.params.nbytes)
    except DeviceError:
        assert not fits
    else:
        assert fits


@on_the_strictest
def test_a_tensor_that_is_named_twice_is_bound_once(gpu):
    x, spans = np.cos(X), np.int32([[0, 3]] * 3)
    op = ops.SpanAttention(
        *[floats(8)] * 3, Tensor("spans", DType.I32, Extent.TOKENS, (2,)), 8, 0.5
    )
    (y,) = results(gpu(features=frozenset()), op, {floats(8): x, op.spans: spans})
    np.testing.assert_allclose(y, op.reference(x, x, x, spans, 8, 0.5), atol=1e-5)


@on_the_strictest
@pytest.mark.parametrize(
    "case",
    [
        "selective_scan/f32/size=20,head_size=45,crowd=11",
        "rope_kv_write/f16+f16/size=100,past=0+31+70+5,new=9+3+1+0,interleaved=true,norms=qk",
    ],
)
def test_vectors_in_different_buffers_are_joined(gpu, monkeypatch, case):
    monkeypatch.setattr("ggplug_wgpu._upload.BUFFER_BYTES", 256)
    device = gpu()
    assert error_share(device, case) <= 1
    assert any("copy" in kernel.files for kernel in device._queue._pipelines)


@on_dawn
def test_dawn_compiles_a_kernel_once_and_mends_its_cache(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path)
    stored, store = [], BlobCache.store
    monkeypatch.setattr(BlobCache, "store", lambda *given: stored.append(1) or store(*given))

    def compiled():
        stored.clear()
        assert doubles(gpu())
        return len(stored)

    assert (count := compiled()) > 2
    assert compiled() == 0
    first, second, third, *_ = files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) == count
    third.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-1])
    second.write_bytes(b"")
    assert compiled() == 3
    assert compiled() == 0


@on_dawn
def test_dawn_needs_no_writable_cache(gpu, tmp_path, monkeypatch, capfd):
    (tmp_path / "file").touch()
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "file")
    assert doubles(gpu())
    assert "Exception" not in capfd.readouterr().err


def test_no_reader_sees_a_part_of_what_others_store(tmp_path):
    values = [bytes([i]) * 2**18 for i in range(4)]

    def share(value):
        cache = BlobCache(tmp_path)
        return [cache.store(b"%d" % key, value) or cache.load(b"%d" % key) for key in range(16)]

    with ThreadPoolExecutor(len(values)) as pool:
        assert {found for loads in pool.map(share, values) for found in loads} <= set(values)
    assert len(list(tmp_path.iterdir())) == 16
