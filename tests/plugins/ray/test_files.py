"""How weights reach a worker, as far as that needs no cluster."""

import hashlib
import pickle
import shutil

import numpy as np
import pytest

from ggplug.formats.reencode import reencodings
from ggplug.graph import DType, FileRange, Weight
from ggplug_ray import _files
from ggplug_ray._files import Sent, by_file, digests, pack, stamp

DATA = np.random.default_rng(0).integers(0, 60, 20_000, np.uint8).tobytes()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "CHUNK_BYTES", 1000)
    (tmp_path / "model").write_bytes(DATA)
    return str(tmp_path / "model")


def test_digests_cover_just_their_spans(path):
    spans = [(7, 2500), (0, 0), (19_000, 5000)]
    expected = [hashlib.sha256(DATA[start : start + size]).digest() for start, size in spans]
    assert digests(path, spans) == expected
    assert digests(path + ".missing", spans) is None


def test_a_copy_has_another_stamp_and_a_link_has_the_same(path, tmp_path):
    (tmp_path / "link").symlink_to(path)
    assert stamp(str(tmp_path / "link")) == stamp(path)
    assert stamp(shutil.copy2(path, path + ".copy")) != stamp(path)
    assert stamp(path + ".missing") is None


@pytest.mark.parametrize(("width", "most_rows"), [(60, 4), (300, 1)])
def test_a_sent_weight_comes_in_chunks(path, width, most_rows):
    weight, sizes = Weight("w", DType.F32, (15, width), FileRange(path, 32)), []

    def fetch(stored, start, stop):
        sizes.append(stop - start)
        return stored.read(start, stop)

    sent = Weight("w", DType.F32, weight.shape, Sent.of(weight, fetch))
    assert np.array_equal(sent.read(), weight.read())
    assert (max(sizes), sum(sizes)) == (most_rows, 15)
    assert np.array_equal(sent.cut("part", 3, 12).read(2, 8), weight.read(5, 11))


def test_sources_are_swapped_inside_a_reencoded_weight(path):
    stored = Weight("w", DType.TQ2_0, (4, 256), FileRange(path, 64))
    computed, inline = reencodings(stored)[0], Weight.from_floats("v", [1, 2])
    assert by_file([computed, inline]) == {path: {stored: (64, stored.nbytes)}}

    expected, moved = computed.read(), shutil.move(path, path + ".moved")
    sent = Sent.of(Weight("w", stored.dtype, stored.shape, FileRange(moved, 64)), Weight.read)
    for source in (FileRange(moved, 64), sent):
        theirs, again = (pickle.loads(pack([computed, inline], {stored: source})) for _ in "12")
        assert np.array_equal(theirs[0].read(), expected)
        assert theirs[1] == inline
        assert set(theirs) == set(again)  # `compile` must find what `load` was given.
