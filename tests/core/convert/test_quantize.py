"""`quantize`, beside llama-quantize."""

import re
import struct
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import ggplug
from ggplug.convert.convert import convert
from ggplug.convert.encoding import PLAIN_TYPES
from ggplug.convert.quantize import Overrides, plan, quantize
from ggplug.errors import InputError, ModelError, Unavailable
from ggplug.formats.gguf_reader import read_gguf, stored_entries
from ggplug.formats.gguf_writer import PendingWeight, write_gguf
from ggplug.formats.importance import read_importance
from ggplug.graph import DType
from ggplug.models.mixes import MIXES
from ggplug.tools.synth import TINY_SHAPES, Experts, Shape, synth
from support.gguf_bytes import ARRAY, STRING, U16, array, gguf_bytes, key, string, tensor, u32_key
from support.llama_logits import IDS, TEXT, VOCABULARY, llama_logits
from support.llama_programs import run_llama
from support.safetensors_folder import save_folder, tiny_tensors
from support.tiny_model import rewrite

LLAMA = Shape("llama", 17, 256, 256, 4, 4, 64, 260)
MOE = replace(TINY_SHAPES["qwen3moe"], layers=1, experts=Experts(4, 2, 256))
FINER = ("Q2_K", "Q2_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "IQ4_XS")
# A type for each matrix of a model of two layers.
KINDS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up")
TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1")
EACH_TYPE = dict(
    zip((f"blk.{i}.{kind}.weight" for i in (0, 1) for kind in KINDS), TYPES, strict=False)
)


def seeded(path, shape, type_name="F32"):
    synth(shape, path, type_name)
    return rewrite(path, path, VOCABULARY) if type_name == "F32" else path


def measured(source, out, *flags):
    (text := out.with_name("text")).write_text(TEXT * 3)
    run_llama(
        "llama-imatrix", "-m", source, "-f", text, "-o", out, "-c", 64, "-t", 1, "--no-ppl", *flags
    )
    return out


def older_form(path, entries, tail=b""):
    packed = (
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 3, np.size(values))
        + np.asarray(values, "<f4").tobytes()
        for name, values in entries.items()
    )
    path.write_bytes(struct.pack("<i", len(entries)) + b"".join(packed) + tail)
    return path


def their_types(source, type_name, *flags):
    log = run_llama("llama-quantize", "--dry-run", *flags, source, type_name, log=True)
    found = re.findall(r"\] (\S+) +- \[.*type = +(\w+), [^(\n]*(?:\((\w+)\))?", log)
    return {name: (after or before).upper() for name, before, after in found}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return seeded(tmp_path_factory.mktemp("source") / "f32.gguf", replace(LLAMA, layers=2))


@pytest.fixture(scope="module")
def imatrix(source):
    return measured(source, source.with_name("imatrix.gguf"))


@pytest.mark.parametrize(
    ("shape", "names", "has_importance"),
    [
        (LLAMA, MIXES.keys() - {"MXFP4"}, False),
        (LLAMA, ("Q4_0", "Q5_0", "IQ4_XS"), True),
        (replace(LLAMA, layers=8, kv_heads=1, tied_output=True), (*FINER, "TQ2_0"), False),
        (replace(LLAMA, layers=8, width=96, feed_forward=72), (*FINER, "Q5_K_M", "Q6_K"), False),
        (replace(LLAMA, layers=80, feed_forward=32, kv_heads=1), ("Q3_K_S", "Q4_K_M"), False),
        (replace(MOE, layers=2, experts=Experts(8, 2, 256)), (*FINER, "MXFP4_MOE"), False),
        (replace(TINY_SHAPES["qwen35moe"], layers=9), ("Q4_K_M", "Q4_K_S"), False),
        (TINY_SHAPES["gemma4"], ("Q4_K_M", "Q8_0"), False),
    ],
)
def test_each_tensor_gets_llama_quantizes_type(tmp_path, imatrix, shape, names, has_importance):
    file = read_gguf(seeded(tmp_path / "m.gguf", shape, "F16"))
    for name in names:
        flags = ("--imatrix", imatrix) if has_importance or name == "Q2_K_S" else ()
        ours = {job.name: job.dtype.name for job in plan(file, name, Overrides(), bool(flags))}
        assert ours == their_types(file.paths[0], name, *flags), name


@pytest.mark.parametrize("is_weighed", [False, True])
def test_each_type_is_as_close_as_llama_quantizes_and_llama_cpp_runs_it(
    tmp_path, source, imatrix, is_weighed
):
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    importance = read_importance(imatrix) if is_weighed else None
    chosen = [(re.compile(name), DType[own]) for name, own in EACH_TYPE.items()]
    quantize(
        read_gguf(source),
        ours,
        "Q8_0",
        importance=importance,
        overrides=Overrides(tensor_types=chosen),
    )
    flags = [word for pair in EACH_TYPE.items() for word in ("--tensor-type", "=".join(pair))]
    flags += ["--imatrix", imatrix] * is_weighed
    run_llama("llama-quantize", *flags, source, theirs, "Q8_0", 1)

    exact, *written = (read_gguf(path).weights for path in (source, ours, theirs))
    for name, type_name in EACH_TYPE.items():
        assert [weights[name].dtype.name for weights in written] == [type_name] * 2
        columns = importance.of(name, 256) if importance else 1
        own, other = (
            ((each[name].floats() - exact[name].floats()) ** 2 * columns).sum() for each in written
        )
        assert own < 1.03 * other, type_name
    expected = llama_logits(ours)
    with ggplug.load(ours, device="cpu") as model:
        assert (model.logits(IDS) - expected).std() < 0.03 * expected.std()


def test_both_forms_of_importance_say_the_same(tmp_path, source, imatrix):
    older = read_importance(measured(source, tmp_path / "imatrix.dat", "--output-format", "dat"))
    newer = read_importance(imatrix)
    assert older.sums.keys() == newer.sums.keys() >= EACH_TYPE.keys()
    for name in newer.sums:
        np.testing.assert_allclose(older.of(name, 256), newer.of(name, 256), rtol=1e-5)
    for importance in (older, newer):
        quantize(read_gguf(source), tmp_path / "m.gguf", "Q2_K_S", importance=importance)
        metadata = read_gguf(tmp_path / "m.gguf").metadata
        assert metadata["quantize.imatrix.chunks_count"] == 4
        assert metadata["quantize.imatrix.dataset"].endswith("text")


def test_each_expert_has_its_own_importance_whatever_the_threads(tmp_path, monkeypatch):
    monkeypatch.setattr("ggplug.convert.encoding._PIECE_VALUES", 100 * 256)
    file, name = read_gguf(seeded(tmp_path / "m.gguf", MOE)), "blk.0.ffn_down_exps.weight"
    sums = np.eye(4, 256) + 1e-6
    sums[3] = 0  # No token reached this expert.
    importance = read_importance(older_form(tmp_path / "i.dat", {name: sums}))
    for threads in (1, 3):
        quantize(
            file, tmp_path / f"{threads}.gguf", "Q3_K_S", importance=importance, threads=threads
        )
    assert (tmp_path / "1.gguf").read_bytes() == (tmp_path / "3.gguf").read_bytes()
    misses = read_gguf(tmp_path / "1.gguf").weights[name].floats() - file.weights[name].floats()
    typical = np.median(abs(misses), axis=1)
    exact = np.argwhere(typical < np.median(typical) / 10)
    assert exact.tolist() == [[0, 0], [1, 1], [2, 2]]
    assert typical[3].max() < 2 * np.median(typical)


def test_shards_give_the_same_file_as_the_whole(tmp_path, source):
    run_llama("llama-gguf-split", "--split-max-tensors", 8, source, tmp_path / "p")
    quantize(read_gguf(tmp_path / "p-00002-of-00003.gguf"), tmp_path / "a.gguf", "Q4_K_M")
    quantize(read_gguf(source), tmp_path / "b.gguf", "q4_k")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    assert read_gguf(tmp_path / "a.gguf").metadata["general.file_type"] == 15
    with pytest.raises(InputError, match="one of the input files"):
        quantize(
            read_gguf(tmp_path / "p-00001-of-00003.gguf"),
            tmp_path / "p-00003-of-00003.gguf",
            "Q8_0",
        )


def test_metadata_is_copied_bit_for_bit_for_any_architecture(tmp_path):
    keys = {
        "general.architecture": (STRING, string("unheard")),
        "unheard.block_count": (U16, b"\1\0"),
        "stray": (ARRAY, array(STRING, 1, string(b"\xff"))),
        "nested": (ARRAY, array(ARRAY, 1, array(U16, 0))),
    }
    entries = {name: key(name, *value) for name, value in keys.items()}
    values = np.linspace(-1, 1, 512, dtype=np.float32)
    header = [*entries.values(), u32_key("general.alignment", 256)]
    tensors = [tensor("blk.0.w.weight", (2, 256))]
    (tmp_path / "m.gguf").write_bytes(gguf_bytes(header, tensors, values.tobytes(), alignment=256))
    quantize(read_gguf(tmp_path / "m.gguf"), tmp_path / "q.gguf", "Q6_K")
    file = read_gguf(tmp_path / "q.gguf")
    assert entries.items() < stored_entries(file).items()
    np.testing.assert_allclose(file.weights["blk.0.w.weight"].floats().ravel(), values, atol=0.02)


def test_only_a_few_rows_are_in_memory(tmp_path):
    file = read_gguf(
        seeded(
            tmp_path / "m.gguf",
            replace(LLAMA, layers=1, vocabulary=1 << 16, tied_output=True),
            "F16",
        )
    )
    tracemalloc.start()
    try:
        quantize(file, tmp_path / "q.gguf", "Q8_0", threads=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < file.weights["token_embd.weight"].nbytes / 4


@pytest.mark.parametrize("name", ["Q3_K_L", "IQ4_XS"])
def test_convert_writes_what_quantize_would(tmp_path, name):
    rng = np.random.default_rng(0)
    tensors = {
        own: rng.standard_normal([256 if n == 96 else n for n in values.shape], np.float32)
        for own, values in tiny_tensors().items()
    }
    folder = save_folder(tmp_path / "model", tensors=tensors, intermediate_size=256)
    sums = {"blk.1.ffn_down.weight": rng.exponential(size=256)}
    importance = read_importance(older_form(tmp_path / "i.dat", sums))
    convert(folder, tmp_path / "direct.gguf", name, importance=importance)
    convert(folder, tmp_path / "f32.gguf", "F32")
    quantize(read_gguf(tmp_path / "f32.gguf"), tmp_path / "q.gguf", name, importance=importance)
    direct, stepwise = (read_gguf(tmp_path / own) for own in ("direct.gguf", "q.gguf"))
    assert stored_entries(direct) == stored_entries(stepwise)
    assert direct.weights["blk.1.ffn_down.weight"].dtype.name not in PLAIN_TYPES
    for own, weight in direct.weights.items():
        np.testing.assert_array_equal(weight.read(), stepwise.weights[own].read())


def test_without_a_plugin_only_the_plain_types_are_written(tmp_path, source, monkeypatch):
    quantize(read_gguf(source), tmp_path / "native.gguf", "Q8_0")
    monkeypatch.setattr("ggplug.convert.encoding.discover", list)
    quantize(read_gguf(source), tmp_path / "plain.gguf", "Q8_0")
    assert (tmp_path / "plain.gguf").read_bytes() == (tmp_path / "native.gguf").read_bytes()
    with pytest.raises(Unavailable, match=r"no installed plugin writes Q6_K.*ggplug-cpu"):
        quantize(read_gguf(source), tmp_path / "m.gguf", "Q6_K")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (
            {"blk.0.attn_q.weight": np.ones(128)},
            "128 values for blk.0.attn_q.weight, which needs 256",
        ),
        ({"blk.1.ffn_up.weight": np.full(256, np.nan)}, "damaged: blk.1.ffn_up.weight"),
        ({"blk.9.attn_q.weight": np.ones(256)}, "names no tensor of this model"),
    ],
)
def test_a_wrong_importance_matrix_leaves_the_output_as_it_was(tmp_path, source, entries, message):
    importance = read_importance(older_form(tmp_path / "i.dat", entries))
    (out := tmp_path / "m.gguf").write_text("earlier")
    with pytest.raises(ModelError, match=message):
        quantize(read_gguf(source), out, "Q4_K_M", importance=importance)
    assert (out.read_text(), len([*tmp_path.iterdir()])) == ("earlier", 2)


def test_what_is_no_importance_matrix_is_refused(tmp_path, source):
    whole = older_form(path := tmp_path / "i.dat", {"a": np.ones(4)}).read_bytes()
    for data in (b"Some text of a kind", *(whole[:size] for size in range(len(whole)))):
        path.write_bytes(data)
        with pytest.raises(ModelError, match="not an importance matrix, or is cut short"):
            read_importance(path)
    with pytest.raises(ModelError, match="a GGUF file, but not an importance matrix"):
        read_importance(source)


def test_a_damaged_weight_is_named_and_nothing_is_left(tmp_path, source):
    weight, data = read_gguf(source).weights["blk.1.ffn_up.weight"], bytearray(source.read_bytes())
    struct.pack_into("<f", data, weight.source.offset + 4000, np.nan)
    (path := tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(ModelError, match=r"blk\.1\.ffn_up\.weight holds nan"):
        quantize(read_gguf(path), tmp_path / "q.gguf", "Q4_K_M")
    assert [*tmp_path.iterdir()] == [path]


def test_the_scale_of_an_fp8_matrix_is_multiplied_in(tmp_path):
    codes = np.random.default_rng(0).integers(0, 127, (4, 256), np.uint8)
    weights = [
        PendingWeight("blk.0.w.weight", DType.F8_E4M3, codes.shape, [codes]),
        PendingWeight("blk.0.w.scale", DType.F32, (1,), [np.float32([0.25])]),
    ]
    write_gguf(tmp_path / "m.gguf", {"general.architecture": "a", "a.block_count": 1}, weights)
    file = read_gguf(tmp_path / "m.gguf")
    quantize(file, tmp_path / "q.gguf", "F16")
    (written,) = read_gguf(tmp_path / "q.gguf").weights.values()
    np.testing.assert_array_equal(written.floats(), file.weights["blk.0.w.weight"].floats() / 4)
