import gguf
import numpy as np
import pytest

from ggplug import InputError, ModelError
from ggplug.graph import DType, Extent, FileRange, KVArrays, KVCache, Tensor, Weight

VALUES = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)


def test_the_type_table_is_the_gguf_packages():
    theirs = {it.name: (it.value, *sizes) for it, sizes in gguf.GGML_QUANT_SIZES.items()}
    # These two only ever hold activations, so no file has them.
    del theirs["Q8_1"], theirs["Q8_K"]
    theirs = {"Q2_0": (42, 64, 18), "F8_E4M3": (43, 1, 1)} | theirs  # Newer than its release.
    assert {it.name: (it.value, it.block_size, it.block_bytes) for it in DType} == theirs


def test_type_names_take_any_letter_case():
    assert DType.parse("q4_k") is DType.parse("Q4_k") is DType.Q4_K


def test_an_unknown_type_is_named_with_the_known_ones():
    with pytest.raises(InputError, match=r"'q9'.*Q4_0"):
        DType.parse("q9")


def test_a_tensors_size_follows_its_own_extent():
    table = Tensor("table", DType.I32, Extent.SEQUENCES, (7,))
    counts = {Extent.TOKENS: 100, Extent.SEQUENCES: 3}
    assert (table.shape(counts), table.nbytes(counts)) == ((3, 7), 84)
    assert table.numpy_dtype == np.int32


@pytest.fixture
def stored(tmp_path):
    """A Q8_0 weight that starts 13 bytes into a file, and its bytes."""
    blocks = gguf.quants.quantize(VALUES, gguf.GGMLQuantizationType.Q8_0)
    path = tmp_path / "wéight file"
    path.write_bytes(bytes(13) + blocks.tobytes())
    return Weight("w", DType.Q8_0, VALUES.shape, FileRange(str(path), 13)), blocks


@pytest.mark.parametrize(("start", "stop"), [(0, None), (1, 3), (4, 99), (2, 2), (3, 2)])
def test_rows_are_read_like_a_slice(stored, start, stop):
    on_disk, blocks = stored
    in_memory = Weight("w", DType.Q8_0, VALUES.shape, blocks.tobytes())
    for weight in (on_disk, in_memory):
        assert np.array_equal(weight.read(start, stop), blocks[start:stop])
        assert np.array_equal(weight.cut("part", start, stop).read(), blocks[start:stop])


def test_rows_are_read_into_a_buffer(stored):
    on_disk, blocks = stored
    for weight in (on_disk, Weight("w", DType.Q8_0, VALUES.shape, blocks.tobytes())):
        buffer = np.full(blocks.size, 7, np.uint8)
        rows = weight.read(1, 3, into=buffer)
        assert np.shares_memory(rows, buffer)
        assert np.array_equal(rows, blocks[1:3])
        assert buffer.tobytes() == blocks[1:3].tobytes().ljust(blocks.size, b"\7")


def test_floats_are_the_values_that_were_stored(stored):
    weight, blocks = stored
    assert weight.nbytes == blocks.nbytes
    np.testing.assert_allclose(weight.floats(), VALUES, atol=np.abs(VALUES).max() / 127)
    assert np.array_equal(Weight.from_floats("w", VALUES[0]).floats(), VALUES[0])


def test_a_file_that_shrank_is_named(stored, tmp_path):
    weight, _ = stored
    (tmp_path / "wéight file").write_bytes(bytes(100))
    with pytest.raises(ModelError, match="wéight file was cut short"):
        weight.read()


def test_a_file_that_vanished_is_named(stored, tmp_path):
    weight, _ = stored
    (tmp_path / "wéight file").unlink()
    with pytest.raises(ModelError, match=r"wéight file.*No such file"):
        weight.read()


def test_cache_arrays_have_the_caches_own_shapes_and_types():
    arrays = KVArrays.zeros(KVCache("cache", 3, 4, 2, 8, 6, DType.F16, DType.F32))
    assert (arrays.keys.shape, arrays.keys.dtype) == ((3, 4, 2, 8), np.float16)
    assert (arrays.values.shape, arrays.values.dtype) == ((3, 4, 2, 6), np.float32)
