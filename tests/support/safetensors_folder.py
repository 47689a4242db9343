"""Writes tiny model folders as `transformers` would save them, without importing it."""

import json

import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 600,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
}


def tiny_tensors(family="Llama", seed=0):
    """Random float32 tensors that fit `CONFIG`."""
    layer = {
        "input_layernorm.weight": (64,),
        "post_attention_layernorm.weight": (64,),
        "self_attn.q_proj.weight": (128, 64),
        "self_attn.k_proj.weight": (64, 64),
        "self_attn.v_proj.weight": (64, 64),
        "self_attn.o_proj.weight": (64, 128),
        "mlp.gate_proj.weight": (96, 64),
        "mlp.up_proj.weight": (96, 64),
        "mlp.down_proj.weight": (64, 96),
    }
    if family == "Qwen2":
        widths = {"q": 128, "k": 64, "v": 64}
        layer |= {f"self_attn.{name}_proj.bias": (width,) for name, width in widths.items()}
    if family == "Qwen3":
        layer |= {"self_attn.q_norm.weight": (32,), "self_attn.k_norm.weight": (32,)}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {
        "model.embed_tokens.weight": (600, 64),
        "model.norm.weight": (64,),
        "lm_head.weight": (600, 64),
    }
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}


def save_folder(folder, family="Llama", *, tensors=None, shards=1, **settings):
    """`settings` go into config.json. One that is `...` is left out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"architectures": [f"{family}ForCausalLM"], **CONFIG, **settings}
    config = {key: value for key, value in config.items() if value is not ...}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = tiny_tensors(family) if tensors is None else tensors
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    weight_map = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save_file({n: t for n, t in tensors.items() if weight_map[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder
