import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from ggplug.errors import InputError, ModelError
from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.gguf_writer import PendingWeight, write_gguf
from ggplug.graph import DType

METADATA = {"general.architecture": "llama"}


def weight(*chunks, size=6, name="w"):
    return PendingWeight(name, DType.F32, (size,), (np.asarray(c, np.float32) for c in chunks))


@pytest.fixture
def out(tmp_path):
    path = tmp_path / "out.gguf"
    path.write_bytes(b"earlier")
    return path


def assert_untouched(out):
    assert list(out.parent.iterdir()) == [out]
    assert out.read_bytes() == b"earlier"


def test_the_gguf_package_reads_what_is_written(out):
    values = {"text": "é", "flag": True, "count": 3, "scale": 0.5, "words": ["a", "b"]}
    arrays = {"kinds": np.array([-1, 2], np.int32), "scores": np.array([0.25], np.float32)}
    weights = [weight([0, 1], [2, 3, 4, 5]), weight([7], size=1, name="after padding")]
    write_gguf(out, METADATA | values | arrays, weights)

    reader = gguf.GGUFReader(out)
    assert {key: reader.fields[key].contents() for key in values} == values
    assert reader.fields["count"].types == [gguf.GGUFValueType.UINT32]
    for key, array in arrays.items():
        assert reader.fields[key].contents() == array.tolist()
        assert reader.fields[key].types[1].name == array.dtype.name.upper()
    assert [tensor.data.tolist() for tensor in reader.tensors] == [[0, 1, 2, 3, 4, 5], [7]]
    assert list(out.parent.iterdir()) == [out]


def test_ctrl_c_leaves_the_earlier_file_and_nothing_else(out):
    def interrupted():
        yield np.zeros(3, np.float32)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_gguf(out, METADATA, [PendingWeight("w", DType.F32, (6,), interrupted())])
    assert_untouched(out)


@pytest.mark.parametrize("room", [10, 60, 20_000], ids=["counts", "metadata", "data"])
def test_running_out_of_room_leaves_the_earlier_file_and_nothing_else(out, room):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ModelError, match=r"cannot write .*out\.gguf: File too large"):
            write_gguf(out, METADATA, [weight(np.zeros(10_000), size=10_000)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_untouched(out)


def test_too_few_bytes_for_a_weight_are_refused(out):
    with pytest.raises(ModelError, match="w needs 24 bytes, but gave 8"):
        write_gguf(out, METADATA, [weight([1, 2])])
    assert_untouched(out)


def test_two_writers_at_once_leave_one_whole_file(out):
    halfway = threading.Barrier(2, timeout=30)

    def write(value):
        def chunks():
            yield np.full(5000, value, np.float32)
            halfway.wait()
            yield np.full(5000, value, np.float32)

        write_gguf(out, METADATA, [PendingWeight("w", DType.F32, (10_000,), chunks())])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [1, 2]))
    assert set(read_gguf(out).weights["w"].floats()) in ({1}, {2})
    assert list(out.parent.iterdir()) == [out]


def test_an_input_is_never_the_output_even_through_a_link(out):
    link = out.with_name("link.gguf")
    link.symlink_to(out)
    for path in (out, link):
        with pytest.raises(InputError, match="one of the input files"):
            write_gguf(path, METADATA, [], inputs=[out])
    assert out.read_bytes() == b"earlier"


def test_an_output_that_cannot_be_a_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        write_gguf(tmp_path, METADATA, [])
    with pytest.raises(ModelError, match="No such file or directory"):
        write_gguf(tmp_path / "absent" / "out.gguf", METADATA, [])


def test_progress_goes_to_stderr_only_when_asked_for(tmp_path, capsys):
    write_gguf(tmp_path / "quiet.gguf", METADATA, [weight(range(6))])
    assert capsys.readouterr() == ("", "")
    write_gguf(tmp_path / "[red].gguf", METADATA, [weight(range(6))], progress=True)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert "[red].gguf" in stderr
    assert "24/24 bytes" in stderr
