"""The verdict's account of what runs wholly on a device."""

from ggplug.graph import DType
from ggplug.tools.synth import TINY_ENCODERS, TINY_SHAPES
from ggplug_conformance.reach import reach
from support.reference_devices import ArenaDevice


def test_a_device_with_everything_has_nothing_to_add():
    names = ", ".join(TINY_SHAPES | TINY_ENCODERS)
    assert reach(ArenaDevice()) == f"Runs wholly on the device: {names}, in every type of file"


def test_the_op_that_unlocks_the_most_is_named():
    runs, advice = reach(ArenaDevice(without=["route", "gated_delta"])).splitlines()
    assert "llama" in runs
    assert "qwen3moe" not in runs
    assert advice.startswith("Add route to unlock the most: ")
    assert "qwen3moe" in advice


def test_types_of_file_and_arguments_are_told_apart():
    types = DType.F32, DType.F16, DType.Q8_0
    runs, advice = reach(ArenaDevice(weight_types=types)).splitlines()
    assert runs.endswith(", in F32, F16, Q8_0")
    assert " weights to unlock the most" in advice
    assert "Add attention's sinks to" in reach(ArenaDevice(without=["attention.sinks"]))
    assert reach(ArenaDevice(without=["lookup"])).startswith("No model runs wholly on the device\n")
