import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import numpy as np
import pytest

from ggplug.errors import ModelError
from ggplug.formats.random_blocks import RANDOM_TYPES
from ggplug.formats.reencode import fold_scales, original, reencodings
from ggplug.graph import DType, FileRange, Weight

# Type -> its target, and the squared error allowed as a share of the squared values. Random blocks
# are harder than real ones, whose neighbouring scales are alike.
TARGETS = {
    DType.Q1_0: (DType.Q2_K, 0.0005),
    DType.Q2_0: (DType.Q2_K, 0.0005),
    DType.F8_E4M3: (DType.Q8_0, 5e-5),
    DType.TQ1_0: (DType.Q2_K, 0),
    DType.TQ2_0: (DType.Q2_K, 0),
    DType.IQ1_S: (DType.Q2_K, 0.003),
    DType.IQ1_M: (DType.Q2_K, 0.02),
    DType.IQ2_XXS: (DType.Q4_K, 0.001),
    DType.IQ2_XS: (DType.Q6_K, 0.0005),
    DType.IQ2_S: (DType.Q6_K, 0.0005),
    DType.IQ3_XXS: (DType.Q4_K, 0.001),
    DType.IQ3_S: (DType.Q4_K, 0.0003),
    DType.NVFP4: (DType.Q6_K, 0.0001),
}
every_type = pytest.mark.parametrize("dtype", TARGETS, ids=lambda dtype: dtype.name)


def random_weight(dtype, shape=(64, 1024), scale=0.001, name="w.weight"):
    rng, count = np.random.default_rng(0), np.prod(shape) // dtype.block_size
    blocks = rng.integers(0, 256, (count, dtype.block_bytes), np.uint8)
    halves = (rng.uniform(0.5, 1.5, (count, 1)) * scale).astype(np.float16)
    if dtype in (DType.TQ1_0, DType.TQ2_0):
        values = rng.integers(-1, 2, (count, 256)) * halves.astype(np.float32)
        # Groups with one sign, or none, must be exact too.
        values[:, :16], values[:, 16:32] = 0, abs(values[:, 16:32])
        blocks = gguf.quants.quantize(values, gguf.GGMLQuantizationType(dtype.value))
    elif dtype is DType.F8_E4M3:
        blocks[blocks & 0x7F == 0x7F] = 0  # NaN
    elif dtype is DType.NVFP4:
        blocks[:, :4] = rng.integers(0x60, 0x7F, (count, 4))
    elif dtype is DType.IQ1_M:
        words = blocks.view(np.uint16)[:, -4:]
        nibbles = halves.view(np.uint16) >> np.array([0, 4, 8, 12], np.uint16)
        words[:] = words & 0x0FFF | nibbles << 12
    else:
        blocks[:, :2] = halves.view(np.uint8)
    return Weight(name, dtype, shape, blocks.tobytes())


def error(found, expected):
    return np.square(found - expected, dtype=float).sum() / np.square(expected, dtype=float).sum()


def test_every_type_that_gguf_reads_is_native_or_reencoded():
    for dtype in DType:
        weight = Weight("w", dtype, (1, 256), bytes(dtype.nbytes(256)))
        assert bool(reencodings(weight)) == (dtype in TARGETS)
        if dtype not in (*TARGETS, *RANDOM_TYPES):
            with pytest.raises(ModelError, match=f"w has the type {dtype.name}, which ggplug can"):
                weight.floats()


@every_type
def test_values_are_those_that_gguf_reads(dtype):
    weight, (target, allowed) = random_weight(dtype), TARGETS[dtype]
    limits = {target: allowed, DType.Q8_0: 5e-5, DType.F16: 1e-7, DType.F32: 0}
    candidates = reencodings(weight)
    assert [candidate.dtype for candidate in candidates] == list(limits)
    for candidate in candidates:
        assert (candidate.name, original(candidate)) == (weight.name, weight)
        assert error(candidate.floats(), weight.floats()) <= limits[candidate.dtype]


@every_type
def test_zeros_stay_zeros(dtype):
    weight = Weight("w", dtype, (2, 256), bytes(dtype.nbytes(512)))
    assert not reencodings(weight)[0].floats().any()


@pytest.mark.parametrize("dtype", [DType.TQ2_0, DType.IQ1_S, DType.IQ2_XXS, DType.IQ3_S])
def test_scales_among_the_smallest_f16_numbers(dtype):
    weight = random_weight(dtype, scale=2e-6)
    assert error(reencodings(weight)[0].floats(), weight.floats()) <= 4 * TARGETS[dtype][1]


def test_a_damaged_scale_is_not_hidden():
    weight = random_weight(DType.IQ3_S, (1, 256), scale=np.nan)
    for candidate in reencodings(weight):
        assert np.isnan(candidate.floats()).all()


def test_rows_that_256_does_not_divide():
    weight = random_weight(DType.NVFP4, (3, 576))
    assert [it.dtype for it in reencodings(weight)] == [DType.Q8_0, DType.F16, DType.F32]
    assert error(reencodings(weight)[0].floats(), weight.floats()) < 5e-5


def test_pieces_on_many_threads_add_up_to_the_whole():
    weight = reencodings(random_weight(DType.IQ2_XS, (3, 100, 1024)))[0]
    with ThreadPoolExecutor(4) as pool:
        pieces = list(pool.map(lambda row: weight.read(row, row + 7), range(0, 310, 7)))
    assert np.array_equal(np.vstack(pieces), weight.read())


def test_a_reencoded_weight_is_a_value_that_reads_nothing_until_asked(tmp_path):
    absent = Weight("w", DType.IQ1_S, (8, 256), FileRange(str(tmp_path / "absent"), 0))
    best, second, *_ = reencodings(absent)
    assert len({best, pickle.loads(pickle.dumps(best)), reencodings(absent)[0], second}) == 2
    assert reencodings(best) == reencodings(absent)
    with pytest.raises(ModelError, match="cannot read w in"):
        best.read()


def test_the_whole_is_never_held_as_floats():
    weight = reencodings(random_weight(DType.IQ1_S, (1024, 4096)))[0]
    weight.read(0, 1)
    tracemalloc.start()
    weight.read()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < DType.F32.nbytes(1024 * 4096) / 3


@pytest.mark.parametrize(
    ("shape", "scales"),
    [((64, 1024), [3e-5]), ((3, 100, 1024), [3e-5]), ((3, 100, 1024), [1e-5, 2e-4, 3e-5])],
)
def test_scales_are_folded_into_every_candidate(shape, scales):
    weight = random_weight(DType.NVFP4, shape)
    beside = {name: Weight.from_floats(name, scales) for name in ("w.scale", "w.input_scale")}
    (folded,) = fold_scales({"w.weight": weight} | beside).values()
    expected = (weight.floats().reshape(len(scales), -1).T * scales).T.reshape(shape)
    for candidate in (folded, *reencodings(folded)):
        assert error(candidate.floats(), expected) < 1e-4
        assert original(candidate) == weight


def test_a_cut_keeps_its_scale():
    weights = {"w.weight": random_weight(DType.NVFP4), "w.scale": Weight.from_floats("s", [1e-4])}
    folded = fold_scales(weights)["w.weight"]
    part = reencodings(folded.cut("part", 5, 9))[0]
    assert (part.name, part.shape) == ("part", (4, 1024))
    assert np.array_equal(part.read(), folded.read(5, 9))


def test_other_scales_are_left_or_refused():
    weight, scale = random_weight(DType.NVFP4), Weight.from_floats("w.scale", [1, 2])
    native = {"w.weight": replace(weight, dtype=DType.Q4_0), "w.scale": scale}
    assert fold_scales(native) == native
    with pytest.raises(ModelError, match=r"w\.scale has shape \(2,\)"):
        fold_scales({"w.weight": weight, "w.scale": scale})


def test_the_values_of_the_types_that_gguf_lacks():
    half = np.float16(0.5).tobytes()
    q1 = Weight("w", DType.Q1_0, (128,), half + bytes([0b110, *[0] * 14, 0x80])).floats()
    assert (np.flatnonzero(q1 > 0).tolist(), set(q1.tolist())) == ([1, 2, 127], {-0.5, 0.5})
    q2 = Weight("w", DType.Q2_0, (64,), half + bytes([0b11100100, *[0b01010101] * 15])).floats()
    assert q2.tolist() == [-0.5, 0, 0.5, 1, *[0] * 60]
    torch = pytest.importorskip("torch")
    expected = torch.arange(256).byte().view(torch.float8_e4m3fn).float().numpy()
    f8 = Weight("w", DType.F8_E4M3, (256,), bytes(range(256)))
    np.testing.assert_array_equal(f8.floats(), expected)


def test_a_cut_of_scaled_experts_keeps_each_ones_scale():
    blocks = gguf.quants.quantize(np.ones((12, 256), np.float32), gguf.GGMLQuantizationType.TQ2_0)
    weights = {
        "a.weight": Weight("a.weight", DType.TQ2_0, (3, 4, 256), blocks.tobytes()),
        "a.scale": Weight.from_floats("a.scale", [1, 2, 4]),
    }
    cut = fold_scales(weights)["a.weight"].cut("", 2, 11).cut("", 1, 8)
    assert cut.floats()[:, 0] == pytest.approx([1, 2, 2, 2, 2, 4, 4], rel=1e-2)
