"""A card that gets a feature wrong loses it, once, with a notice."""

from contextlib import closing

import pytest

from ggplug.backend import DeviceError, DeviceLost
from ggplug_cuda import _self_test
from ggplug_cuda._self_test import open_tested, verdict_path
from ggplug_cuda._settings import Feature, Settings
from plugins.cuda.cuda_shim import ShimGpu, card, check
from plugins.cuda.test_paths import first_case

pytestmark = pytest.mark.slow


class Faulty(ShimGpu):
    """Drops the launches that `is_dropped` picks."""

    def __init__(self, is_dropped=lambda **launch: False, **changes):
        super().__init__(card(multiprocessors=32, **changes))
        self.is_dropped = is_dropped

    def launcher(self, function, shape, parameters, stream, *, overlap):
        if self.is_dropped(name=function[0], shared=shape[2], overlap=overlap):
            return lambda: None
        return super().launcher(function, shape, parameters, stream, overlap=overlap)


@pytest.fixture(autouse=True)
def own_verdicts(shim, monkeypatch, tmp_path):
    monkeypatch.setattr(_self_test, "cache_folder", lambda: tmp_path)


def lost_features(gpu, **options):
    settings = Settings.parse(options)
    with closing(open_tested(gpu, settings)) as device:
        return settings.features - device.settings.features


def test_it_reaches_every_path_once_for_a_card_and_driver(caplog):
    assert not lost_features(gpu := Faulty())
    products = {"matvec", "f16_tile", "int8_tile", "cublasLtMatmul", "group_by_expert"}
    assert gpu.launched >= products | {"attention_f32", "attention_decode", "attention_prefill"}
    caplog.clear()
    assert not lost_features(gpu := Faulty())
    assert not gpu.launched
    assert not caplog.records
    assert verdict_path(Faulty(driver_version=13010)) != verdict_path(gpu)
    assert verdict_path(Faulty(name="another")) != verdict_path(gpu)


def test_wrong_features_give_way_to_plainer_ones(caplog):
    def is_dropped(name, shared, overlap):
        is_wgmma = name == "f16_tile" and shared > 4 * (16 * 256 + 16) and wgmma
        return name in ("int8_tile", "attention_decode", "attention_prefill") or overlap or is_wgmma

    wgmma, gpu = True, Faulty(is_dropped)
    gpu.replay = lambda graph, stream: None
    gpu.multiplier = lambda product, stream: lambda: None
    # Nothing is merged into attention in f32.
    assert lost_features(gpu) == set(Feature) - {Feature.F16_TILES, Feature.MERGING}
    assert "gives wrong results with wgmma and int8_tiles and blas" in caplog.text
    wgmma = False  # Tiles of 32 tokens are still used, without it.
    with closing(open_tested(gpu, Settings())) as device:
        for case in ("matmul/q4_k/n=131", "matmul/f32/n=131", "attention/f16+f16/size=64,group"):
            check(device, first_case(case).build)


def test_a_wrong_merged_launch_gives_way_to_separate_ones():
    gpu = Faulty()
    launcher = gpu.launcher

    def without_keys(function, shape, parameters, *rest, **options):
        if function[0] == "attention_decode" and parameters[2:]:
            write = bytearray(parameters[2])
            write[48:56] = write[80:88]  # The source of the keys becomes that of the values.
            parameters = [*parameters[:2], bytes(write)]
        return launcher(function, shape, parameters, *rest, **options)

    gpu.launcher = without_keys
    assert lost_features(gpu) == {Feature.MERGING}


def test_a_feature_that_stops_the_card_is_left_out_at_the_next_start():
    def stop(name, **_):
        if name == "f16_tile":
            raise DeviceLost("it stopped")

    with pytest.raises(DeviceLost, match="next start will do without f16_tiles"):
        lost_features(Faulty(stop))
    assert lost_features(gpu := Faulty(stop)) == {Feature.F16_TILES}
    assert "attention_prefill" in gpu.launched


@pytest.mark.parametrize("kernel", ["matvec", "attention_f32"])
def test_a_card_whose_plain_kernels_are_wrong_is_refused(kernel):
    gpu = Faulty(lambda name, **_: name == kernel)
    with pytest.raises(DeviceError, match=r"even with the plainest kernels.*-dev cpu"):
        lost_features(gpu)
    assert not verdict_path(gpu).exists()
