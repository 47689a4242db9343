"""Tiny `transformers` models that see, with the text sides of `seeded_models`."""

import copy
import io
import json
from base64 import b64encode

import numpy as np

from support.seeded_models import EXPERTS, MODELS, SIZES, rope, seed

# The ids that stand for a picture's rows, and for what comes before and after them.
IMAGE, OPENING, CLOSING = 259, 258, 257
_VIDEO, _AUDIO, _PADDING = 256, 255, 0

_VISION = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
_SIGLIP = _VISION | {"num_hidden_layers": 2, "num_attention_heads": 4, "layer_norm_eps": 0.01}
_QWEN_VISION = _VISION | {
    "depth": 3,
    "num_heads": 4,
    "out_hidden_size": SIZES["hidden_size"],
    "num_position_embeddings": 25,
}
_QWEN_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": _VIDEO,
    "vision_start_token_id": OPENING,
    "vision_end_token_id": CLOSING,
}
_QWEN3_VL_TEXT = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "rope_parameters": rope("default", mrope_section=[6, 5, 5], mrope_interleaved=True),
}
_DEEPSTACK = _QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
# From 4 to 24 tokens, of 8 × 8 pixels each.
_QWEN_PROCESSOR = (
    "qwen2_vl.Qwen2VL",
    _COLOURS | {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 24 * 64}},
)

# A family -> the start of its model's class, its text side, its tower, and its other settings.
FAMILIES = {
    "idefics3": (
        "Idefics3",
        {"model_type": "llama"},
        _SIGLIP | {"image_size": 16},
        {"image_token_id": IMAGE, "scale_factor": 2},
    ),
    "gemma3": (
        "Gemma3",
        MODELS["gemma3"][1] | {"final_logit_softcapping": None},
        _SIGLIP | {"image_size": 32, "vision_use_head": False},
        {
            "mm_tokens_per_image": 16,
            "image_token_index": IMAGE,
            "boi_token_index": OPENING,
            "eoi_token_index": CLOSING,
        },
    ),
    "gemma4": (
        "Gemma4",
        MODELS["gemma4"][1] | {"pad_token_id": _PADDING},
        _VISION
        | {
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "head_dim": 16,
            "rms_norm_eps": 0.01,
            "position_embedding_size": 256,
            "use_clipped_linears": True,
            "standardize": True,
        },
        {
            "image_token_id": IMAGE,
            "video_token_id": _VIDEO,
            "audio_token_id": _AUDIO,
            "boi_token_id": OPENING,
            "eoi_token_id": CLOSING,
        },
    ),
    "qwen3_vl": ("Qwen3VL", _QWEN3_VL_TEXT, _DEEPSTACK, _QWEN_IDS),
    "qwen3_vl_moe": (
        "Qwen3VLMoe",
        _QWEN3_VL_TEXT | EXPERTS | {"num_experts_per_tok": 3},
        _DEEPSTACK,
        _QWEN_IDS,
    ),
    "qwen3_5": ("Qwen3_5", MODELS["qwen35"][1], _QWEN_VISION, _QWEN_IDS),
}
# A family -> its image processor's package and the start of its class, and its settings.
_PROCESSORS = {
    "idefics3": (
        "idefics3.Idefics3",
        _COLOURS | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
    ),
    "gemma3": ("gemma3.Gemma3", _COLOURS | {"size": {"height": 32, "width": 32}}),
    "gemma4": ("gemma4.Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5"), _QWEN_PROCESSOR),
}


def saved_model(family, folder, *, text=None, vision=None):
    """Saves the model and its image processor's settings. `text` and `vision` change its own."""
    import transformers

    name, own_text, own_vision, others = copy.deepcopy(FAMILIES[family])
    kind = getattr(transformers, f"{name}ForConditionalGeneration")
    config = kind.config_class(
        text_config=copy.deepcopy(SIZES) | own_text | (text or {}),
        vision_config=own_vision | (vision or {}),
        **others,
    )
    model = seed(kind(config))
    _temper(model)
    model.save_pretrained(folder)
    _processor(family, _PROCESSORS[family][1]).save_pretrained(folder)
    return model


def processed(family, folder, pictures):
    """The arguments of the model's `forward` that hold these PIL pictures, all of one prompt.

    The Gemmas and the Qwens also want to be told which tokens are a picture's: see `token_types`.
    """
    batch = image_processor(family, folder)([list(pictures)], return_tensors="pt")
    return {
        key: value
        for key, value in batch.items()
        if key not in ("num_crops", "num_soft_tokens_per_image")
    }


def token_types(family, ids):
    """The argument of `forward` that marks the pictures' rows among a prompt's ids."""
    import torch

    key = {"idefics3": None, "gemma3": "token_type_ids"}.get(family, "mm_token_type_ids")
    return {key: (torch.tensor([ids]) == IMAGE).long()} if key else {}


def image_processor(family, folder):
    return _processor(family, json.loads((folder / "preprocessor_config.json").read_text()))


def seeded_picture(width, height, seed=0):
    """Noise over smooth colours, so that both the filter and the order of patches matter."""
    from PIL import Image

    generator = np.random.default_rng(seed)
    coarse = Image.fromarray(generator.integers(0, 200, (4, 4, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + generator.integers(0, 56, smooth.shape, np.uint8))


def _processor(family, settings):
    """The one written for Pillow, since the default needs torchvision."""
    from importlib import import_module

    package, name = _PROCESSORS[family][0].split(".")
    module = import_module(f"transformers.models.{package}.image_processing_pil_{package}")
    return getattr(module, f"{name}ImageProcessorPil")(**copy.deepcopy(settings))


def _temper(model):
    """Bounds that some values reach, and tokens of about the size of the text's embeddings."""
    for index, (name, values) in enumerate(model.state_dict().items()):
        if name.endswith(("_min", "_max")):
            values.fill_((-1 if name.endswith("_min") else 1) * (1.5 + index % 7 / 4))
        elif name.endswith("std_scale"):
            values.uniform_(0.5, 1.5, generator=_generator())
        elif name.endswith("std_bias"):
            values.mul_(20)
        elif ("merger" in name and "linear_fc" in name) or "connector" in name:
            values.mul_(0.25)


def _generator():
    import torch

    return torch.Generator().manual_seed(1)


# A family -> the spellings of CLOSING, OPENING and IMAGE, and what its template writes for one.
_QWEN_MARKS = ("<|vision_end|>", "<|vision_start|>", "<|image_pad|>")
_MARKS = {
    "idefics3": (("<global-img>", "<fake_token_around_image>", "<image>"), "<image>"),
    "gemma3": (("<end_of_image>", "<start_of_image>", "<image_soft_token>"), "<start_of_image>"),
    "gemma4": (("<image|>", "<|image>", "<|image|>"), "<|image|>"),
}


def chat_files(family, folder, **changes):
    """Gives the model, its F32 file with a template and bytes as tokens, and its projector."""
    from ggplug.convert.convert import convert
    from ggplug.convert.projector import convert_projector
    from support.llama_logits import VOCABULARY
    from support.tiny_model import rewrite

    model = saved_model(family, folder, **changes)
    convert(folder, folder / "plain.gguf", "F32")
    convert_projector(folder, folder / "mmproj.gguf", "F32")
    marks, written = _MARKS.get(family, (_QWEN_MARKS, "".join(_QWEN_MARKS[i] for i in (1, 2, 0))))
    tokens = [*VOCABULARY["tokenizer.ggml.tokens"][:254], "Ã©", "</s>", "<s>", *marks]
    keys = VOCABULARY | {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.array([1] * 255 + [3] * 5, np.int32),
        "tokenizer.ggml.eos_token_id": 255,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": (
            "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}"
            "{% else %}{% for part in m.content %}"
            f"{{{{ part.text if part.type == 'text' else '{written}' }}}}"
            "{% endfor %}{% endif %};{% endfor %}assistant: "
        ),
    }
    return (
        model,
        rewrite(folder / "plain.gguf", folder / "model.gguf", keys),
        folder / "mmproj.gguf",
    )


def data_url(picture, kind="PNG"):
    file = io.BytesIO()
    picture.save(file, kind)
    return f"data:image/{kind.lower()};base64,{b64encode(file.getvalue()).decode()}"


def asking(*parts):
    """A user's message of texts and PIL pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}
