import random
import struct
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import pytest

from ggplug.errors import Error, ModelError
from ggplug.formats import gguf_reader
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import DType
from ggplug.tools.synth import Shape, synth
from support.gguf_bytes import (
    ARRAY,
    BOOL,
    F32,
    STRING,
    U32,
    array,
    gguf_bytes,
    key,
    string,
    tensor,
    u32_key,
)
from support.llama_programs import run_llama

VOCABULARIES = Path(__file__).parents[4] / "shared/data/vocab"
HUGE = 2**63
MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
BLOCKS = bytes(range(68))


def small_file(version=3, alignment=32, padded=False):
    keys = [
        key("general.architecture", STRING, string("llama")),
        u32_key("general.alignment", alignment),
        key("scale", F32, struct.pack("<f", 0.5)),
        key("flag", BOOL, b"\1"),
        key("words", ARRAY, array(STRING, 3, string("é") + string("") + string("🙂"))),
        key("ids", ARRAY, array(U32, 2, struct.pack("<2I", 7, 9))),
        key("nested", ARRAY, array(ARRAY, 1, array(STRING, 1, string("deep")))),
    ]
    tensors = [tensor("matrix", (2, 3)), tensor("blocks", (2, 32), DType.Q8_0.value, alignment)]
    data = MATRIX.tobytes().ljust(alignment, b"\0") + BLOCKS + bytes(padded * (-68 % alignment))
    return gguf_bytes(keys, tensors, data, version=version, alignment=alignment)


@pytest.fixture
def read(tmp_path):
    def read_bytes(data):
        path = tmp_path / "mon modèle été.gguf"
        path.write_bytes(data)
        return read_gguf(path)

    return read_bytes


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [32, 64])
@pytest.mark.parametrize("padded", [False, True])
def test_reads_metadata_and_weights(read, version, alignment, padded):
    file = read(small_file(version, alignment, padded))
    metadata = dict(file.metadata)
    assert metadata.pop("ids").tolist() == [7, 9]
    assert metadata == {
        "general.architecture": "llama",
        "general.alignment": alignment,
        "scale": 0.5,
        "flag": True,
        "words": ["é", "", "🙂"],
        "nested": [["deep"]],
    }
    assert file.version == version
    np.testing.assert_array_equal(file.weights["matrix"].floats(), MATRIX)
    assert file.weights["blocks"].dtype is DType.Q8_0
    assert file.weights["blocks"].read().tobytes() == BLOCKS


def test_every_number_type_reads_as_the_gguf_package_wrote_it(tmp_path):
    values = {"BOOL": True, "FLOAT32": -1.5, "FLOAT64": 0.1}
    for bits in (8, 16, 32, 64):
        values |= {f"INT{bits}": -(2 ** (bits - 1)), f"UINT{bits}": 2**bits - 1}
    writer = gguf.GGUFWriter(tmp_path / "numbers.gguf", "llama")
    for name, value in values.items():
        writer.add_key_value(name, value, gguf.GGUFValueType[name])
        writer.add_key_value(f"{name}s", [value] * 2, ARRAY, gguf.GGUFValueType[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    metadata = read_gguf(tmp_path / "numbers.gguf").metadata
    for name, value in values.items():
        assert (metadata[name], metadata[f"{name}s"].tolist()) == (value, [value] * 2)


def test_any_mix_of_types_and_extra_tensors_loads(read):
    tensors = [tensor(t.name, (256,), t.value, 2048 * i) for i, t in enumerate(DType)]
    tensors += [tensor("v.patch", (2, 2, 2, 2), 0, 2048 * len(DType))]
    tensors += [tensor("v.scalar", (), 0, 2048 * len(DType) + 64)]
    weights = read(gguf_bytes([], tensors, bytes(2048 * len(tensors)))).weights
    for dtype in DType:
        assert weights[dtype.name].nbytes == 256 // dtype.block_size * dtype.block_bytes
    assert (weights["v.patch"].shape, weights["v.scalar"].shape) == ((2, 2, 2, 2), (1,))


def test_weights_outlive_a_change_of_directory(tmp_path, monkeypatch):
    (tmp_path / "model.gguf").write_bytes(small_file())
    monkeypatch.chdir(tmp_path)
    file = read_gguf("model.gguf")
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_array_equal(file.weights["matrix"].floats(), MATRIX)


def test_a_token_that_is_not_utf8_keeps_its_place(read):
    tokens = array(STRING, 3, string(b"\xff") + string("a") + string(b"\xc3"))
    assert read(gguf_bytes([key("tokens", ARRAY, tokens)])).metadata["tokens"] == ["�", "a", "�"]


@pytest.mark.parametrize(
    "odd",
    [b"", b"a\0", bytes(9), b"\1" + bytes(7) + b"a", b"\xc3", b"a" * 256, b"a" * 257, b"a" * 70000],
    ids=len,
)
def test_long_arrays_keep_every_kind_of_string(read, odd):
    words = [f"{number}é".encode() * (number % 9 + 1) for number in range(6000)]
    for index in (0, 700, 701, 3000, 5999):
        words[index] = odd
    packed = array(STRING, len(words), b"".join(map(string, words)))
    found = read(gguf_bytes([key("a", ARRAY, packed), key("b", ARRAY, packed)])).metadata
    assert found["a"] == found["b"] == [word.decode(errors="replace") for word in words]


@pytest.mark.skipif(not VOCABULARIES.is_dir(), reason="../shared/data/vocab is absent")
def test_a_vocabulary_only_file_loads():
    file = read_gguf(VOCABULARIES / "ggml-vocab-llama-spm.gguf")
    tokens = file.metadata.strings("tokenizer.ggml.tokens")
    assert (len(tokens), tokens[1], tokens[15043]) == (32_000, "<s>", "▁Hello")
    assert not file.weights


def one_key(kind, payload):
    return gguf_bytes([key("k", kind, payload)])


def with_tensors(*tensors):
    return gguf_bytes([], tensors, bytes(256))


REFUSED = [
    (b"", "empty"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
    (b"\n<!DOCTYPE html><html></html>", "HTML page"),
    (b"tjgg\3\0\0\0", "old ggjt format"),
    (struct.pack("<Q", 0x3C) + b'{"__metadata__":{}}', "safetensors file; give the folder"),
    (b"PK\3\4 and so on", "not a GGUF file"),
    (gguf_bytes(version=0), "version 0"),
    (gguf_bytes(version=1), "version 1"),
    (gguf_bytes(version=4), "version 4"),
    (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
    (b"GGUF" + struct.pack("<IQQ", 3, HUGE, 0), "tensors; the limit"),
    (b"GGUF" + struct.pack("<IQQ", 3, 0, HUGE), "metadata keys; the limit"),
    (gguf_bytes([u32_key("k" * 1025, 0)]), "1,025 bytes; the limit"),
    (one_key(STRING, struct.pack("<Q", HUGE)), "bytes; the limit"),
    (one_key(ARRAY, array(STRING, 2, struct.pack("<QQ", HUGE, 0))), "bytes; the limit"),
    (one_key(ARRAY, array(STRING, HUGE)), "strings; the limit"),
    (one_key(ARRAY, array(ARRAY, HUGE)), "nested arrays; the limit"),
    (one_key(ARRAY, array(U32, HUGE)), "header is longer than the limit"),
    (one_key(ARRAY, array(ARRAY, 1) * 5000), "nested deeper"),
    (one_key(13, b"\0"), "value has the unknown type 13"),
    (one_key(ARRAY, array(13, 0)), "value has the unknown type 13"),
    (gguf_bytes([u32_key("k", 1), u32_key("k", 2)]), "key 'k' appears twice"),
    (gguf_bytes([u32_key("general.alignment", 0)]), "alignment 0"),
    (gguf_bytes([u32_key("general.alignment", 48)]), "alignment 48"),
    (gguf_bytes([u32_key("general.alignment", 2**31)]), "alignment 2147483648"),
    (gguf_bytes([key("general.alignment", STRING, string("32"))]), "must be an integer"),
    (with_tensors(tensor("t", (2**32, 2**32))), r"shape \(4294967296, 4294967296\)"),
    (with_tensors(tensor("t", (HUGE, 0))), "empty shape"),
    (with_tensors(tensor("t", (1,) * 5)), "rank 5"),
    (with_tensors(tensor("t", (8,), offset=2**64 - 32)), "cut short or damaged"),
    (with_tensors(tensor("t", (8,), offset=4)), "not aligned"),
    (with_tensors(tensor("b", (8,), offset=32), tensor("a", (9,))), "'a' and 'b' overlap"),
    (with_tensors(tensor("t", (8,)), tensor("t", (8,), offset=32)), "'t' appears twice"),
    (with_tensors(tensor("t", (2, 48), DType.Q8_0.value)), "not a multiple of Q8_0's block"),
    (with_tensors(tensor("t", (32,), 99)), "unknown type 99; the known types are F32, F16"),
]


@pytest.mark.parametrize(("data", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_bad_file_is_named_for_what_it_is(read, data, message):
    with pytest.raises(ModelError, match=f"été.gguf: .*{message}"):
        read(data)


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_STRING_BYTES", 99), ("MAX_HEADER_BYTES", 400), ("MAX_STRINGS", 5)]
)
def test_limits_hold_within_and_across_string_arrays(read, monkeypatch, limit, value):
    words = array(STRING, 3, string("a" * 100) * 3)
    data = gguf_bytes([key("first", ARRAY, words), key("second", ARRAY, words)])
    assert read(data).metadata["second"] == ["a" * 100] * 3
    monkeypatch.setattr(gguf_reader, limit, value)
    with pytest.raises(ModelError, match=f"limit (is|of) {value}"):
        read(data)


def test_a_file_cut_at_any_byte_is_refused(read):
    data = small_file()
    for length in range(1, len(data)):
        with pytest.raises(ModelError, match="cut short"):
            read(data[:length])


def test_a_missing_file_and_a_folder_are_told_apart(tmp_path):
    with pytest.raises(ModelError, match=r"absent\.gguf: no such file"):
        read_gguf(tmp_path / "absent.gguf")
    with pytest.raises(ModelError, match="is a folder"):
        read_gguf(tmp_path)


def test_a_mutated_file_loads_within_its_bounds_or_raises_our_error(read):
    rng, loaded = random.Random(0), 0
    edges = [struct.pack("<Q", n) for n in (0, 1, 5, 9, 2**31, 2**32, HUGE, 2**64 - 1)]
    for _ in range(3000):
        data = bytearray(small_file(padded=True))
        for _ in range(rng.randint(1, 3)):
            patch = rng.choice([rng.randbytes(1), rng.choice(edges), rng.choice(edges)[:4]])
            start = rng.randrange(len(data))
            data[start : start + rng.choice([len(patch)] * 4 + [0, 9])] = patch
        try:
            weights = read(data).weights.values()
        except Error:
            continue
        loaded += 1
        spans = sorted((w.source.offset, w.source.offset + w.read().size) for w in weights)
        assert all(end <= start for (_, end), (start, _) in pairwise([*spans, (len(data), 0)]))
    assert 300 < loaded < 2700


def shard(number, name=None, count=3, total=3):
    keys = [u32_key("split.no", number), u32_key("split.count", count)]
    keys += [u32_key("split.tensors.count", total), u32_key("origin", number)]
    return gguf_bytes(keys, [tensor(name or f"t{number}", (1,))], struct.pack("<f", number))


@pytest.fixture
def shards(tmp_path):
    """Links to files with other names, as in the Hugging Face cache."""
    paths = [tmp_path / f"a [b]-{number + 1:05}-of-00003.gguf" for number in range(3)]
    for number, path in enumerate(paths):
        (tmp_path / f"blob{number}").write_bytes(shard(number))
        path.symlink_to(f"blob{number}")
    return paths


@pytest.mark.parametrize("opened", range(3))
def test_any_shard_opens_the_whole_model(shards, opened):
    file = read_gguf(shards[opened])
    assert (file.paths, file.metadata["origin"]) == (tuple(shards), 0)
    assert {n: w.floats().item() for n, w in file.weights.items()} == {"t0": 0, "t1": 1, "t2": 2}


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(ModelError, match=r"lacks 1 of the 3 shards: a \[b\]-00002-of-00003\.gguf"):
        read_gguf(shards[2])


def test_a_renamed_shard_gets_the_naming_rule(shards):
    with pytest.raises(ModelError, match=r"name them NAME-00001-of-00003\.gguf"):
        read_gguf(shards[0].resolve())


@pytest.mark.parametrize(
    ("index", "data", "message"),
    [
        (1, shard(2), "is not shard 2 of 3"),
        (1, shard(1, count=4), "is not shard 2 of 3"),
        (1, shard(1, name="t0"), "repeats an earlier shard's tensor 't0'"),
        (0, shard(0, total=4), "declares 4 tensors"),
        (2, shard(2)[:-1], r"00003-of-00003\.gguf: the file is cut short"),
    ],
    ids=["swapped", "foreign", "repeated", "incomplete", "cut"],
)
def test_shards_that_do_not_fit_together_are_refused(shards, index, data, message):
    shards[index].write_bytes(data)
    with pytest.raises(ModelError, match=message):
        read_gguf(shards[0])


def test_what_llama_cpp_splits_equals_the_whole(tmp_path):
    synth(Shape("qwen2", 2, 64, 96, 4, 2, 16, 100), tmp_path / "whole.gguf", "Q8_0")
    run_llama(
        "llama-gguf-split", "--split-max-tensors", 10, tmp_path / "whole.gguf", tmp_path / "p"
    )
    whole, split = read_gguf(tmp_path / "whole.gguf"), read_gguf(tmp_path / "p-00002-of-00003.gguf")
    assert dict(whole.metadata).items() <= dict(split.metadata).items()
    assert whole.weights.keys() == split.weights.keys()
    for name, weight in whole.weights.items():
        np.testing.assert_array_equal(split.weights[name].floats(), weight.floats())
