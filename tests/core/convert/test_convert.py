import json

import gguf
import numpy as np
import pytest

from ggplug.convert.convert import convert
from ggplug.convert.encoding import PLAIN_TYPES
from ggplug.convert.recipe import read_recipe
from ggplug.engine.sampling import file_defaults
from ggplug.errors import InputError, ModelError
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import DType
from ggplug.models.kit.shape import Shape
from support.llama_programs import llama_bench
from support.safetensors_folder import CONFIG, save_folder, tiny_tensors

FAMILIES = {"Llama": "llama", "Mistral": "llama", "Qwen2": "qwen2", "Qwen3": "qwen3"}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def converted(tmp_path):
    def save_and_convert(family="Llama", type_name="F32", **options):
        convert(save_folder(tmp_path / "model", family, **options), tmp_path / "m.gguf", type_name)
        return read_gguf(tmp_path / "m.gguf")

    return save_and_convert


@pytest.mark.parametrize(("family", "architecture"), FAMILIES.items())
@pytest.mark.parametrize("shards", [1, 3])
def test_tensors_get_llama_cpps_names_and_row_order(converted, family, architecture, shards):
    file, sources = converted(family, shards=shards), tiny_tensors(family)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    assert file.metadata["general.architecture"] == architecture
    assert len(file.weights) == len(sources)
    for name, values in sources.items():
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values[[r // 32 * 32 + r % 2 * 16 + r % 32 // 2 for r in range(len(values))]]
        weight = file.weights[names.get_name(name, (".weight", ".bias"))]
        np.testing.assert_array_equal(weight.floats(), values)


def test_sizes_go_into_the_metadata(converted):
    metadata = converted("Qwen3", rope_theta=1_000_000, head_dim=32).metadata
    assert {k.removeprefix("qwen3."): v for k, v in metadata.items() if "qwen3" in k} == {
        "block_count": 2,
        "context_length": 256,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "vocab_size": 600,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 32,
        "attention.value_length": 32,
        "attention.layer_norm_rms_epsilon": np.float32(1e-5),
        "rope.dimension_count": 32,
        "rope.freq_base": 1e6,
    }
    assert metadata["tokenizer.ggml.model"] == "no_vocab"


@pytest.mark.parametrize("type_name", PLAIN_TYPES)
def test_matrices_take_the_type_and_vectors_stay_f32(converted, type_name):
    weights = converted("Qwen2", type_name.lower()).weights
    # A ternary block of 256 does not fit these rows.
    stored = gguf.GGMLQuantizationType["Q4_0" if type_name.startswith("TQ") else type_name]
    for weight in weights.values():
        assert weight.dtype.name == (stored.name if len(weight.shape) == 2 else "F32")
    expected = gguf.quants.quantize(tiny_tensors("Qwen2")["lm_head.weight"], stored)
    assert weights["output.weight"].read().tobytes() == expected.tobytes()


def test_the_plain_types_are_all_that_the_gguf_package_can_write():
    def writable(dtype):
        try:
            gguf.quants.quantize(np.ones(256, np.float32), gguf.GGMLQuantizationType(dtype.value))
        except (NotImplementedError, ValueError):
            return False
        return True

    assert {dtype.name for dtype in DType if writable(dtype)} == set(PLAIN_TYPES)


def test_f16_and_bf16_sources_are_read_exactly(tmp_path):
    halves = {name: values.astype(np.float16) for name, values in tiny_tensors().items()}
    folder = save_folder(tmp_path / "model", tensors=halves)
    convert(folder, tmp_path / "f16.gguf", "F32")
    up = read_gguf(tmp_path / "f16.gguf").weights["blk.1.ffn_up.weight"]
    np.testing.assert_array_equal(up.floats(), halves[UP])

    # NumPy has no BF16, so the same bits are given that label.
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"F16"', b'"BF16"')
    (folder / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + data[end:]
    )
    convert(folder, tmp_path / "bf16.gguf", "F32")
    up = read_gguf(tmp_path / "bf16.gguf").weights["blk.1.ffn_up.weight"]
    np.testing.assert_array_equal(up.floats().view(np.uint32) >> 16, halves[UP].view(np.uint16))


def test_a_tied_output_is_left_out_unless_it_differs(converted):
    tensors = tiny_tensors()
    assert "output.weight" in converted(tensors=tensors, tie_word_embeddings=True).weights
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    assert "output.weight" not in converted(tensors=tensors, tie_word_embeddings=True).weights
    del tensors["lm_head.weight"]
    assert "output.weight" not in converted(tensors=tensors, tie_word_embeddings=True).weights
    with pytest.raises(ModelError, match="lacks the tensor lm_head"):
        converted(tensors=tensors)


@pytest.mark.parametrize(
    "config",
    [
        {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE},
        {"rope_parameters": {"rope_theta": 5e5, **LLAMA3_ROPE}},
    ],
)
def test_llama3_scaling_becomes_a_tensor_of_factors(converted, config):
    file = converted(**config)
    assert file.metadata["llama.rope.freq_base"] == 5e5
    # The ratio of transformers' plain frequencies to its scaled ones.
    expected = [1] * 8 + [3.292263] + [32] * 7
    np.testing.assert_allclose(file.weights["rope_freqs.weight"].floats(), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "config",
    [
        {"rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    ],
)
def test_linear_scaling_becomes_keys(converted, config):
    metadata = converted(**config).metadata
    keys = ("scaling.type", "scaling.factor", "freq_base")
    assert [metadata[f"llama.rope.{key}"] for key in keys] == ["linear", 4, 1e4]


@pytest.mark.parametrize(
    ("family", "config", "window"),
    [
        ("Mistral", {"sliding_window": 48}, 48),
        ("Mistral", {"sliding_window": None}, None),
        ("Mistral", {}, 4096),
        ("Llama", {"sliding_window": 48}, None),
        ("Qwen2", {"sliding_window": 48, "use_sliding_window": False}, None),
        ("Qwen2", {"sliding_window": 48, "use_sliding_window": True, "max_window_layers": 2}, None),
        ("Qwen3", {"layer_types": ["full_attention"] * 2}, None),
    ],
)
def test_a_window_is_written_where_transformers_would_use_one(converted, family, config, window):
    metadata = converted(family, **config).metadata
    assert metadata.get(f"{FAMILIES[family]}.attention.sliding_window") == window


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("Gemma", {}, "unknown architectures.*GemmaForCausalLM.*LlamaForCausalLM"),
        ("Llama", {"architectures": ...}, "unknown architectures None"),
        ("Llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("Llama", {"attention_bias": True}, "attention_bias"),
        ("Llama", {"mlp_bias": True}, "mlp_bias"),
        ("Llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("Llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("Llama", {"rope_parameters": {"full_attention": {}}}, "RoPE parameters"),
        ("Llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling 'dynamic'"),
        ("Qwen3", {"rope_scaling": {"rope_type": "longrope"}}, "RoPE scaling 'longrope'"),
        ("Qwen2", {"rope_scaling": LLAMA3_ROPE}, "RoPE scaling 'llama3'"),
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 8}, "use_sliding_window"),
        ("Qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ("Qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("Qwen3Moe", {}, "norm_topk_prob = False"),
        ("Qwen3Moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("Qwen3Moe", {"norm_topk_prob": True}, "num_experts must be a positive"),
        ("Qwen3_5", {"linear_key_head_dim": 8, "linear_value_head_dim": 16}, "must equal"),
        ("Qwen3_5", {"text_config": [1]}, "text_config must be an object"),
        ("Gemma3", {"query_pre_attn_scalar": 64}, "query_pre_attn_scalar other than 32"),
        ("Gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("Gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("Gemma3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("Gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("GptOss", {"swiglu_limit": 5}, "swiglu_limit = 5"),
        ("GptOss", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("Phi3", {"rope_scaling": {"type": "su", "long_factor": [1]}}, "list of 16 numbers"),
        ("Llama", {"hidden_size": ...}, "hidden_size must be a positive"),
        ("Llama", {"rope_theta": "big"}, "rope_theta must be a positive number"),
        ("Llama", {"num_hidden_layers": 2**30}, "layers must be from 1 to 4096"),
        ("Llama", {"head_dim": 2**30, "rope_scaling": LLAMA3_ROPE}, "head_size must be from 1"),
        ("Llama", {"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2"),
        ("Llama", {"num_hidden_layers": 1}, r"no place for the tensor model\.layers\.1"),
        ("Llama", {"head_dim": ...}, r"shape \(128, 64\), but config\.json implies \(64, 64\)"),
    ],
)
def test_what_would_come_out_wrong_is_refused_by_name(converted, tmp_path, family, config, message):
    with pytest.raises(ModelError, match=message):
        converted(family, **config)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def recipe(tmp_path, name, config):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [name], **config}))
    return read_recipe(tmp_path / "config.json")


def test_gemma_3s_sparse_and_older_config_gets_transformers_defaults(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    found = recipe(tmp_path, "Gemma3ForConditionalGeneration", {"text_config": text})
    sizes = (34, 2560, 10240, 8, 4, 256, 262_208, True, 131_072, 1e6, 1e-6)
    assert found.shape == Shape("gemma3", *sizes, window=1024, period=6)
    assert (found.settings["rope.scaling.factor"], found.settings["rope.freq_base_swa"]) == (8, 1e4)


def test_gemma_4s_older_config_means_what_its_newer_does(tmp_path):
    name, config = "Gemma4ForCausalLM", CONFIG | {"attention_k_eq_v": True}
    older = recipe(
        tmp_path, name, config | {"global_head_dim": 64, "num_global_key_value_heads": 1}
    )
    newer = {"per_layer_config": {"1": {"head_dim": 64, "num_key_value_heads": 1}}}
    assert older.shape == recipe(tmp_path, name, config | newer).shape
    heads = [(sizes.kv_heads, sizes.head_size) for sizes in (older.shape, older.shape.extra)]
    assert heads == [(2, 32), (1, 64)]


def test_weights_for_multi_token_prediction_are_dropped(converted):
    extra = {"mtp.fc.weight": np.ones((64, 128), np.float32)}
    assert len(converted(tensors=tiny_tensors() | extra).weights) == len(tiny_tensors())


def test_stored_rope_frequencies_of_old_checkpoints_are_dropped(converted):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)}
    assert len(converted(tensors=tiny_tensors() | extra).weights) == len(tiny_tensors())


@pytest.mark.parametrize(
    ("value", "type_name", "message"), [(1e5, "F16", "convert to BF16"), (np.nan, "F32", "damaged")]
)
def test_a_value_that_the_type_cannot_hold_is_refused(converted, value, type_name, message):
    tensors = tiny_tensors()
    tensors[UP][5, 5] = value
    with pytest.raises(ModelError, match=f"{UP} holds .*{message}"):
        converted("Llama", type_name, tensors=tensors)


@pytest.mark.parametrize(
    ("kind", "message"), [("int8", "has the type I8"), ("uint8", "hold floats")]
)
def test_an_integer_tensor_is_refused(converted, kind, message):
    with pytest.raises(ModelError, match=message):
        converted(tensors=tiny_tensors() | {UP: np.zeros((96, 64), kind)})


SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", None, r"config\.json: No such file"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("config.json", lambda data: b"[]", "does not hold a JSON object"),
        (INDEX, None, r"has neither model\.safetensors"),
        (INDEX, lambda data: b"{}", "lacks its weight_map"),
        (INDEX, lambda data: data.replace(b'"model-', b'"../model-'), "not a safetensors file"),
        (SHARD, None, f"{SHARD}: No such file"),
        (SHARD, lambda data: b"", "cut short"),
        (SHARD, lambda data: data[:-1], "cut short"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_damaged_folder_is_named_for_what_it_is(tmp_path, file, damage, message):
    path = save_folder(tmp_path / "model", shards=2) / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(ModelError, match=message):
        convert(path.parent, tmp_path / "m.gguf")


def test_the_output_may_be_in_the_folder_but_not_one_of_its_files(tmp_path):
    folder = save_folder(tmp_path)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for path in before:
        with pytest.raises(InputError, match="one of the input files"):
            convert(folder, path)
    convert(folder, folder / "m.gguf")
    convert(folder, folder / "m.gguf", "F16")
    assert read_gguf(folder / "m.gguf").weights["output.weight"].dtype is DType.F16
    assert {path: path.read_bytes() for path in before} == before


def test_a_type_that_cannot_be_written_gets_the_list(converted):
    with pytest.raises(InputError, match=r"IQ2_XS.*Q8_0.*Q4_K_M"):
        converted(type_name="IQ2_XS")


def test_llama_cpp_runs_every_family_and_type(tmp_path):
    cases = [(family, "Q8_0", {}) for family in FAMILIES]
    cases += [("Llama", type_name, {"rope_scaling": LLAMA3_ROPE}) for type_name in PLAIN_TYPES]
    paths = [tmp_path / f"{index}.gguf" for index in range(len(cases))]
    for path, (family, type_name, config) in zip(paths, cases, strict=True):
        # llama.cpp's qwen2 takes the head size to be the width over the heads.
        tensors = tiny_tensors(family)
        if family == "Qwen2":
            config = {"num_attention_heads": 2}
            tensors = {n: t[:64] if "q_proj" in n else t for n, t in tensors.items()}
            tensors |= {n: t[:, :64].copy() for n, t in tensors.items() if "o_proj" in n}
        convert(save_folder(tmp_path / "model", family, tensors=tensors, **config), path, type_name)
    rows = json.loads(llama_bench(*paths))
    assert {row["model_filename"] for row in rows if row["avg_ts"] > 0} == set(map(str, paths))


def test_the_recommended_sampling_settings_are_kept(tmp_path):
    folder = save_folder(tmp_path / "model")
    settings = {"temperature": 1, "top_k": 20, "top_p": None, "repetition_penalty": 1.25}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    convert(folder, tmp_path / "m.gguf")
    found = file_defaults(read_gguf(tmp_path / "m.gguf").metadata)
    assert found == {"temperature": 1.0, "top_k": 20, "repeat_penalty": 1.25}
