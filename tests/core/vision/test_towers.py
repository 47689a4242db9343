import json
import pickle
import shutil
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from ggplug.backend import ReferenceDevice
from ggplug.convert.encoding import PLAIN_TYPES
from ggplug.convert.projector import convert_projector, has_tower
from ggplug.errors import InputError, ModelError
from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.metadata import Metadata
from ggplug.graph import DType, Extent, Weight
from ggplug.scheduler.plan import completed, joined, rough_plan
from ggplug.scheduler.program import Program
from ggplug.scheduler.residency import Residency
from ggplug.vision import Grid, open_projector
from support.seeded_towers import (
    FAMILIES,
    image_processor,
    processed,
    saved_model,
    seeded_picture,
)

TOWERS = ["idefics3", "gemma3", "gemma4", "qwen3_vl"]
PICTURE = seeded_picture(70, 41)


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    @cache
    def tower(family, **vision):
        folder = tmp_path_factory.mktemp(family)
        model = saved_model(family, folder, vision=vision)
        convert_projector(folder, folder / "mmproj.gguf", "F32")
        file = read_gguf(folder / "mmproj.gguf")
        return SimpleNamespace(family=family, folder=folder, model=model, file=file)

    return tower


def encoded(file, picture=PICTURE, **bounds):
    projector, devices = open_projector(file, **bounds), {"reference": ReferenceDevice()}
    plan = rough_plan(
        projector.graph, devices, projector.limits, None, projector.branches, Residency()
    )
    with Program(completed(plan, devices), devices) as program:
        rows = projector.encode(
            picture, lambda inputs, branch=None: program.run(inputs, None, branch).result()
        )
    shape = tokens(projector.layout(picture.size)), projector.levels * projector.text_width
    assert (rows.shape, rows.dtype) == (shape, np.float32)
    return rows


def their_rows(tower, picture=PICTURE):
    import torch

    with torch.no_grad():
        output = tower.model.get_image_features(**processed(tower.family, tower.folder, [picture]))
    levels = output.pooler_output, *(getattr(output, "deepstack_features", None) or ())
    return np.hstack([np.vstack([*level]) for level in levels])


def grids(layout):
    return [part for part in layout if isinstance(part, Grid)]


def tokens(layout):
    return sum(rows * columns for rows, columns in grids(layout))


def changed(file, keys=None, weights=None):
    """The file with other metadata or weights. None takes one out."""

    def merged(old, new):
        return {key: value for key, value in {**old, **(new or {})}.items() if value is not None}

    metadata = Metadata(merged(file.metadata, keys))
    return replace(file, metadata=metadata, weights=merged(file.weights, weights))


def edited(tower, folder, file, change):
    shutil.copytree(tower.folder, folder)
    settings = json.loads((folder / file).read_text())
    change(settings)
    (folder / file).write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [(70, 41), (23, 90), (16, 16), (1, 1), (200, 9)], ids=str)
def test_a_tower_agrees_with_transformers(towers, family, size):
    tower, picture = towers(family), seeded_picture(*size)
    np.testing.assert_allclose(encoded(tower.file, picture), their_rows(tower, picture), atol=5e-5)


def test_gemma4_without_bounds_or_standardizing_uses_fused_ops(towers):
    tower = towers("gemma4", use_clipped_linears=False, standardize=False)
    np.testing.assert_allclose(encoded(tower.file), their_rows(tower), atol=5e-5)
    names = {node.op.name for node in open_projector(tower.file).graph.nodes}
    assert {"norm_project", "norm_glu"} <= names
    assert "clamp" not in names


def sizes(count):
    return np.exp(np.random.default_rng(0).uniform(2, 8.5, (count, 2))).astype(int).tolist()


def test_gemma4s_grids_are_the_processors(towers):
    from transformers.models.gemma4.image_processing_pil_gemma4 import (
        get_aspect_ratio_preserving_size,
    )

    projector = open_projector(towers("gemma4").file)
    for width, height in sizes(2000):
        rows, columns = get_aspect_ratio_preserving_size(height, width, 4, 70 * 9, 3)
        assert projector.layout((width, height)) == [
            "<|image>",
            (rows / 12, columns / 12),
            "<image|>",
        ]


def test_qwens_grids_are_the_processors_where_those_keep_to_the_bounds(towers):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    projector = open_projector(towers("qwen3_vl").file, min_tokens=64, max_tokens=4096)
    for width, height in sizes(2000):
        if 1 / 200 <= width / height <= 200:
            rows, columns = smart_resize(height, width, 8, 64 * 64, 4096 * 64)
            assert projector.layout((width, height)) == [(rows / 8, columns / 8)]


def test_idefics3s_text_is_the_processors(towers):
    from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

    tower = towers("idefics3")
    projector, images = open_projector(tower.file), image_processor("idefics3", tower.folder)
    processor = SimpleNamespace(
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        image_token="<image>",
        image_seq_len=4,
    )
    for size in [(70, 41), (41, 70), (9, 9), (300, 2), (48, 17), (17, 48), (96, 33), (65, 96)]:
        batch = images([[seeded_picture(*size)]], return_row_col_info=True)
        ours = (part if isinstance(part, str) else "<image>" * 4 for part in projector.layout(size))
        assert "".join(ours) == Idefics3Processor.replace_image_token(processor, batch, 0)


@pytest.mark.parametrize("family", TOWERS)
@pytest.mark.parametrize("size", [(1, 1), (4000, 1), (1, 4000)], ids=str)
@pytest.mark.parametrize("bounds", [{}, {"max_tokens": 1}, {"min_tokens": 7, "max_tokens": 7}])
def test_a_sliver_stays_within_the_limits(towers, family, size, bounds):
    file = towers(family).file
    assert np.isfinite(encoded(file, seeded_picture(*size), **bounds)).all()
    projector = open_projector(file, **bounds)
    assert all(
        0 < tokens([grid]) <= projector.most_tokens for grid in grids(projector.layout(size))
    )
    assert projector.limits[Extent.OUTPUTS] == projector.most_tokens


@pytest.mark.parametrize(
    ("family", "bounds", "expected"),
    [
        ("idefics3", {}, 40),
        ("idefics3", {"max_tokens": 39}, 20),
        ("idefics3", {"max_tokens": 19}, 4),
        ("gemma3", {"max_tokens": 4}, 16),
        ("gemma4", {}, 64),
        ("gemma4", {"max_tokens": 140}, 121),
        ("gemma4", {"min_tokens": 100}, 100),
        ("qwen3_vl", {}, 16),
        ("qwen3_vl", {"max_tokens": 2}, 1),
        ("qwen3_vl", {"max_tokens": 100}, 64),
        ("qwen3_vl", {"min_tokens": 100}, 100),
    ],
)
def test_the_bounds_set_a_pictures_tokens(towers, family, bounds, expected):
    assert tokens(open_projector(towers(family).file, **bounds).layout((64, 64))) == expected


@pytest.mark.parametrize(
    "bounds", [{"max_tokens": 0}, {"min_tokens": 10**6}, {"min_tokens": 9, "max_tokens": 8}]
)
def test_impossible_bounds_are_refused(towers, bounds):
    with pytest.raises(InputError, match="tokens"):
        open_projector(towers("qwen3_vl").file, **bounds)


@pytest.mark.parametrize("family", TOWERS)
def test_the_graphs_suit_the_scheduler(towers, family):
    projector = open_projector(towers(family).file)
    whole = joined(projector.graph, projector.branches)
    assert len({node.name for node in whole.nodes}) == len(whole.nodes)
    assert None not in {node.layer for node in whole.nodes}
    assert pickle.loads(pickle.dumps(whole)) == whole
    for name, branch in projector.branches.items():
        assert all(node.name.startswith(f"{name}.") for node in branch.nodes)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_opening_reads_no_weight(towers, family, monkeypatch):
    file = towers(family).file
    monkeypatch.delattr(Weight, "read")
    open_projector(file)


@pytest.mark.parametrize("family", TOWERS)
@pytest.mark.parametrize(("kind", "error"), [("F16", 0.003), ("BF16", 0.02), ("Q8_0", 0.05)])
def test_smaller_types_stay_close(towers, family, kind, error, tmp_path):
    tower = towers(family)
    convert_projector(tower.folder, tmp_path / "mmproj.gguf", kind)
    file, exact = read_gguf(tmp_path / "mmproj.gguf"), encoded(tower.file)
    assert file.weights["v.blk.0.ffn_up.weight"].dtype.name == kind
    assert file.weights["v.position_embd.weight"].dtype is DType.F32
    assert np.linalg.norm(encoded(file) - exact) < error * np.linalg.norm(exact)


@pytest.mark.parametrize("kind", PLAIN_TYPES)
def test_rows_that_fit_no_block_fall_back(towers, kind, tmp_path):
    convert_projector(towers("gemma3", intermediate_size=72).folder, tmp_path / "a.gguf", kind)
    file = read_gguf(tmp_path / "a.gguf")
    assert file.weights["v.blk.0.ffn_down.weight"].dtype.block_size == 1
    assert np.isfinite(encoded(file)).all()


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_older_files_have_swapped_names_and_no_feed_forward_length(towers, family):
    file = towers(family).file
    swapped = {
        name.replace(one, other): weight
        for one, other in (("ffn_up", "ffn_down"), ("ffn_down", "ffn_up"))
        for name, weight in file.weights.items()
        if one in name
    }
    older = changed(file, {"clip.vision.feed_forward_length": 0}, swapped)
    np.testing.assert_array_equal(encoded(older), encoded(file))


@pytest.mark.parametrize(
    ("family", "keys", "expected"),
    [
        ("idefics3", ["preproc_image_size"], 17 * 4),
        ("gemma3", ["projector.scale_factor"], 4),
        ("gemma4", ["projector.scale_factor", "image_max_pixels"], 256),
        ("qwen3_vl", ["image_min_pixels", "image_max_pixels"], 4096),
    ],
)
def test_keys_that_published_files_lack_have_defaults(towers, family, keys, expected):
    file = changed(towers(family).file, {f"clip.vision.{key}": None for key in keys})
    assert tokens(open_projector(file).layout((1024, 1024))) == expected


def test_an_audio_tower_beside_it_is_ignored(towers):
    file = towers("gemma4").file
    names = "a.blk.0.attn_q.weight", "mm.a.input_projection.weight"
    both = changed(
        file,
        {"clip.has_audio_encoder": True, "clip.audio.projector_type": "gemma4a"},
        {name: Weight.from_floats(name, np.ones((4, 4))) for name in names},
    )
    np.testing.assert_array_equal(encoded(both), encoded(file))


def test_gemma3s_transposed_projection_can_be_cut_and_quantized(towers):
    import gguf

    file, name = towers("gemma3").file, "mm.input_projection.weight"
    blocks = gguf.quants.quantize(file.weights[name].floats(), gguf.GGMLQuantizationType.Q8_0)
    quantized = replace(file.weights[name], dtype=DType.Q8_0, source=blocks.tobytes())
    for stored in (file.weights[name], quantized):
        (turned,) = open_projector(changed(file, None, {name: stored})).graph.nodes[-1].op.weights
        part = turned.cut("a", 8, 40).cut("b", 3, 9)
        np.testing.assert_array_equal(part.floats(), stored.floats().T[11:17])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "llama"}, "not a projector.*llama"),
        ({"clip.projector_type": "pixtral"}, "unknown projector type 'pixtral'.*idefics3"),
        ({"clip.has_vision_encoder": None, "clip.has_audio_encoder": True}, "only an audio tower"),
        ({"clip.has_vision_encoder": False}, "no vision tower"),
        ({"clip.use_silu": True}, "use_silu"),
        ({"clip.vision.block_count": 2**30}, "lacks the tensor v.blk.2"),
        ({"clip.vision.attention.head_count": 5}, "do not divide"),
        ({"clip.vision.attention.layer_norm_epsilon": float("nan")}, "epsilon"),
        ({"clip.vision.image_size": 20}, "does not divide"),
        ({"clip.vision.image_size": 32}, "v.position_embd.weight has shape"),
        ({"clip.vision.image_std": np.zeros(3)}, "image_std holds a zero"),
        ({"clip.vision.image_mean": np.zeros(2)}, "three finite numbers"),
        ({"clip.vision.image_resize_algo": "box"}, "image_resize_algo"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(towers, keys, cause):
    with pytest.raises(ModelError, match=f"mmproj.gguf: .*{cause}"):
        open_projector(changed(towers("idefics3").file, keys))


@pytest.mark.parametrize("family", TOWERS)
def test_any_bad_key_gives_a_projector_or_a_model_error(towers, family):
    file = towers(family).file
    for key in (key for key in file.metadata if key.startswith("clip.")):
        for value in (None, 0, 1, 3, -1, 2**30, 2**63, "text", 0.5):
            try:
                projector = open_projector(changed(file, {key: value}))
            except ModelError:
                continue
            assert 0 < tokens(projector.layout((640, 480))) < 2**20


@pytest.mark.parametrize("family", TOWERS)
def test_a_missing_or_misshapen_tensor_is_refused(towers, family):
    file = towers(family).file
    for name, weight in file.weights.items():
        if not name.startswith(("v.blk.1", "v.blk.2")):
            with pytest.raises(ModelError):
                open_projector(changed(file, None, {name: replace(weight, shape=(7, 7))}))
            if not name.endswith(("_min", "_max")):
                with pytest.raises(ModelError):
                    open_projector(changed(file, None, {name: None}))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("v.blk.0.ls1.weight", 1, "no place"),
        ("v.blk.0.attn_q.input_min", np.nan, "not a number"),
        ("v.blk.0.attn_q.input_min", 99, "above its maximum"),
    ],
)
def test_a_stray_tensor_or_a_damaged_bound_is_refused(towers, name, value, cause):
    with pytest.raises(ModelError, match=cause):
        open_projector(
            changed(towers("gemma4").file, None, {name: Weight.from_floats(name, [value])})
        )


def test_open_bounds_convert(towers, tmp_path):
    import torch

    model = saved_model("gemma4", tmp_path)
    for name, values in model.state_dict().items():
        if name.endswith(("input_max", "output_max")):
            values.fill_(torch.inf)
    model.save_pretrained(tmp_path)
    convert_projector(tmp_path, tmp_path / "mmproj.gguf", "F32")
    theirs = their_rows(SimpleNamespace(family="gemma4", folder=tmp_path, model=model))
    np.testing.assert_allclose(encoded(read_gguf(tmp_path / "mmproj.gguf")), theirs, atol=5e-5)


def test_config_json_tells_whether_there_is_a_tower(towers):
    for family in FAMILIES:
        assert has_tower(json.loads((towers(family).folder / "config.json").read_text()))
    assert not has_tower({"model_type": "gemma4", "vision_config": None})
    assert not has_tower({"model_type": "llava", "vision_config": {}})
    assert not has_tower({"model_type": ["gemma3"], "vision_config": {}})


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gemma3", {"resample": 3}), ("idefics3", {"size": {"longest_edge": 40}})],
)
def test_the_processors_settings_carry_over(towers, family, settings, tmp_path):
    tower = towers(family)
    folder = edited(
        tower, tmp_path / "a", "preprocessor_config.json", lambda own: own.update(settings)
    )
    theirs = their_rows(SimpleNamespace(family=family, folder=folder, model=tower.model))

    # Newer versions of transformers save them inside the whole processor's file.
    own = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": own}))
    (folder / "preprocessor_config.json").unlink()
    convert_projector(folder, tmp_path / "a.gguf", "F32")
    np.testing.assert_allclose(encoded(read_gguf(tmp_path / "a.gguf")), theirs, atol=5e-5)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gemma3", {"hidden_act": "relu"}, "hidden_act"),
        ("gemma3", {"hidden_size": 32}, "config.json implies"),
        ("idefics3", {"num_hidden_layers": 3}, "lacks the tensor"),
        ("idefics3", {"patch_size": "4"}, "patch_size"),
        ("gemma4", {"rope_parameters": {"rope_theta": 5.0}}, "rope_theta"),
        ("qwen3_vl", {"deepstack_visual_indexes": [0]}, "no layer for"),
        ("qwen3_vl", {"depth": 2**30}, "depth is"),
    ],
)
def test_a_tower_that_would_change_is_not_converted(towers, family, settings, cause, tmp_path):
    folder = edited(
        towers(family),
        tmp_path / "a",
        "config.json",
        lambda own: own["vision_config"].update(settings),
    )
    with pytest.raises(ModelError, match=cause):
        convert_projector(folder, tmp_path / "a.gguf")
    assert not (tmp_path / "a.gguf").exists()


def test_conversion_needs_the_processors_file(towers, tmp_path):
    folder = shutil.copytree(towers("gemma3").folder, tmp_path / "a")
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(ModelError, match=r"neither preprocessor_config\.json"):
        convert_projector(folder, tmp_path / "a.gguf")
