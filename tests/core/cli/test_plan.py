import json
import re
from dataclasses import replace

import pytest

from ggplug.engine.settings import CACHE_TYPES
from ggplug.tools.synth import SHAPES, TINY_SHAPES, synth

SPLIT = ("-dev", "reference", "-ngl", 2)


def test_the_plan_gives_each_devices_share_and_each_crossing(cli, tiny_model, monkeypatch):
    monkeypatch.setattr("ggplug.graph.Weight.read", None)
    plan = json.loads(cli.ok("plan", "-m", tiny_model, *SPLIT, "-c", 64, "--json"))
    held = {it["name"]: (it["embedding"], it["layers"], it["output"]) for it in plan["devices"]}
    assert held == {"cpu": (True, [0], False), "reference": (False, [1], True)}
    for it in plan["devices"]:
        assert it["state_bytes"] >= 64 * 2 * 32 * 2  # The CPU pads a head to its vectors.
        assert it["total_bytes"] == it["weight_bytes"] + it["state_bytes"] + it["scratch_bytes"]
    (crossing,) = plan["crossings"]
    assert [crossing[it] for it in ("from", "to", "layer")] == ["cpu", "reference", 1]
    assert crossing["bytes_per_token"] == 64 * 4
    assert {"device": "cpu", "op": "norm_glu", "count": 1} in plan["fusions"]
    assert (plan["version"], plan["fallbacks"], plan["streaming"]) == (1, [], None)


def test_the_plan_reads_at_a_glance(cli, tiny_model):
    out = cli.ok("plan", "-m", tiny_model, *SPLIT, "--stream-from", 8)
    assert re.search(r"^cpu +embedding, layer 0 +[\d.]+ KiB", out, re.M)
    assert re.search(r"^crossings +1 × cpu -> reference, 256 B a token, at layer 1$", out, re.M)
    assert re.search(r"^streaming +a step of 8 tokens or more sends .* to reference$", out, re.M)
    assert max(map(len, out.splitlines())) <= 100


def test_a_fallback_has_its_reason(cli, tiny_model, monkeypatch):
    monkeypatch.delattr("ggplug.backend._reference.ReferenceDevice.op_top_k")
    out = cli.ok("plan", "-m", tiny_model, "-dev", "reference")
    assert "1 × top_k on cpu, not reference: it has no top_k op" in out


def test_the_cache_shows_its_padding_and_its_recent_pages(cli, tiny_model):
    def cache(dtype):
        flags = ("-dev", "cpu", "-ctk", dtype, "-ctv", dtype, "-np", 1, "-ub", 32, "--json")
        plan = json.loads(cli.ok("plan", "-m", tiny_model, *flags))
        it = plan["cache"]
        assert plan["devices"][0]["state_bytes"] == 256 * it["bytes_per_token"] + it["recent_bytes"]
        return it["bytes_per_token"] - it["padding_bytes_per_token"], it

    values = 2 * 2 * 32  # layers × heads × (key + value)
    stored, plain = cache("f16")
    assert (stored, plain["recent_bytes"]) == (2 * values, 0)
    stored, coarse = cache("q4_k")
    assert stored == values * 144 // 256
    assert coarse["padding_bytes_per_token"] > 0
    assert coarse["recent_bytes"] == 3 * 32 * plain["bytes_per_token"]


@pytest.mark.parametrize("name", ["llama3.2-1b", "qwen3-8b"])
def test_padding_is_at_most_a_twentieth_of_a_real_models_cache(cli, tmp_path, name):
    one_layer = replace(SHAPES[name], layers=1, feed_forward=256, vocabulary=256)
    synth(one_layer, path := tmp_path / "model.gguf", "Q4_0")
    for dtype in CACHE_TYPES:
        flags = ("-dev", "cpu", "-c", 512, "-ctk", dtype, "-ctv", dtype, "--json")
        cache = json.loads(cli.ok("plan", "-m", path, *flags))["cache"]
        assert cache["padding_bytes_per_token"] <= 0.05 * cache["bytes_per_token"], dtype


@pytest.mark.parametrize(
    ("flags", "experts"),
    [
        ("--cpu-moe", [0, 1]),
        ("--n-cpu-moe 1", [0]),
        (r"-ot blk\.1\..*_exps=CPU -ot never{1,2}=cpu,nor=cpu", [1]),
    ],
)
def test_llama_cpps_flags_move_experts(cli, tmp_path, flags, experts):
    synth(TINY_SHAPES["qwen3moe"], path := tmp_path / "mixture.gguf", "Q8_0")
    plan = json.loads(cli.ok("plan", "-m", path, "-dev", "reference", "--json", *flags.split()))
    cpu = next(it for it in plan["devices"] if it["name"] == "cpu")
    assert (cpu["layers"], cpu["experts"]) == ([], experts)


def test_latent_attentions_stacks_are_not_experts(cli, tmp_path):
    synth(TINY_SHAPES["deepseek2"], path := tmp_path / "latent.gguf", "Q8_0")
    plan = json.loads(cli.ok("plan", "-m", path, "-dev", "reference", "--json", "--cpu-moe"))
    cpu = next(it for it in plan["devices"] if it["name"] == "cpu")
    assert (cpu["layers"], cpu["experts"]) == ([], [1])  # Layer 0 is dense.


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        (["-dev", "cpu", "--cpu-moe"], "no experts"),
        (["-dev", "cpu", "--n-cpu-moe", 1], "no experts"),
        (["-dev", "reference", "-ngl", 1, "-ub", 8, "--stream-from", 9], "at most 8 tokens"),
        (["-dev", "reference", "-ngl", 1, "-ub", 8, "--stream-from", 8], None),
        (["-dev", "cpu", "-ngl", 99, "--n-cpu-moe", 0], None),
        (["-dev", "reference", "-ot", "ffn_up = cpu, ffn_down=cpu"], None),
    ],
)
def test_a_flag_with_no_effect_gets_a_notice(cli, tiny_model, flags, notice):
    said = cli("plan", "-m", tiny_model, *flags).err
    assert notice in said if notice else not said


def test_two_cpu_devices_give_the_text_of_one(cli, tiny_model):
    run = ("run", "-m", tiny_model, "-p", "Hello there", "-n", 8, "--temp", 0, "-ub", 4)
    done = cli(*run, "--cpu-devices", 2, "-dev", "cpu:0,cpu:1", "-ts", "1,2")
    assert "cpu:1" in done.err
    assert done.out == cli.ok(*run, "-dev", "cpu", "-ngl", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-ngl some", "a whole number, all or auto, not 'some'"),
        ("-ts 1,x", "a number for each device"),
        ("-ts 1,1", "2 proportions"),
        ("-ot exps", "PATTERN=DEVICE"),
        ("-ot exps=npu", "no installed plugin"),
        ("-ot (=cpu", "not valid"),
        ("-np 0", "sequences"),
        (f"-c {2**30} -ctk f32", "it would fit with -c 256"),
    ],
)
def test_plan_names_a_mistake(cli, tiny_model, flags, message):
    assert message in cli.fails("plan", "-m", tiny_model, "-dev", "cpu", *flags.split())


@pytest.mark.parametrize(("flags", "step"), [("", 64), ("-b 2048", 64), ("-ub 512", None)])
def test_the_plan_says_how_a_pipeline_cuts_a_prompt(cli, tiny_model, flags, step):
    two = ("--cpu-devices", 2, "-dev", "cpu:0,cpu:1", "-ts", "1,2", "-c", 128)
    command = ("plan", "-m", tiny_model, *two, *flags.split())
    expected = step and {"prompt_tokens": 128, "step_tokens": step}
    assert json.loads(cli.ok(*command, "--json"))["pipeline"] == expected
    assert ("a prompt of 128 tokens goes in steps of 64" in cli.ok(*command)) == bool(step)
