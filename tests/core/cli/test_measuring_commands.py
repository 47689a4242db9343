import csv
import json
import re
import shutil

import pytest

from ggplug.backend._reference import ReferenceDevice

TEXT = "Le café est prêt.\nThe quick brown fox jumps over the lazy dog.\n" * 3


@pytest.fixture
def bench(tiny_model, monkeypatch):
    monkeypatch.setattr(ReferenceDevice, "read_bandwidth", lambda self: 2e9)
    return ("bench", "-m", tiny_model, "-dev", "reference", "-r", 2)


def test_bench_sweeps_comma_lists(cli, bench):
    flags = "-p 4 -p 8 -n 2 -d 0,40 -ub 4,64 -b 16 -ctk f16,F32 -o json"
    rows = json.loads(cli.ok(*bench, *flags.split()))
    keys = ("n_ubatch", "type_k", "n_depth", "n_prompt", "n_gen")
    assert [tuple(row[key] for key in keys) for row in rows] == [
        (micro_batch, dtype, depth, *lengths)
        for micro_batch in (4, 16)
        for dtype in ("f16", "f32")
        for depth in (0, 40)
        for lengths in ((4, 0), (8, 0), (0, 2))
    ]
    assert all(row["avg_ts"] == pytest.approx(sum(row["samples_ts"]) / 2) for row in rows)
    assert (rows[2]["device_gb_s"], rows[2]["kv_bytes"]) == (2, 32 * 256)


def test_bench_sweeps_a_plugins_option(cli, tiny_model, monkeypatch):
    monkeypatch.setattr("ggplug_cpu._device.SWEEP_BYTES", 2**20)
    out = cli.ok("bench", "-m", tiny_model, "-t", "1,2", "-p", 0, "-n", 2, "-np", 3, "-o", "csv")
    rows = list(csv.DictReader(out.splitlines()))
    assert [(row["threads"], row["test"]) for row in rows] == [("1", "tg2 x3"), ("2", "tg2 x3")]
    assert all(float(row["device_gb_s"]) > 0 for row in rows)


def test_bench_gives_a_markdown_table(cli, bench, tiny_model, tmp_path):
    odd = shutil.copy(tiny_model, tmp_path / "a|b,c.gguf")
    lines = cli.ok(*bench, "-m", odd, "-p", 4, "-n", 2).splitlines()
    assert [len(re.findall(r"(?<!\\)\|", line)) for line in lines] == [10] * 6
    assert re.search(r"a\\\|b,c.gguf .* tg2 .* ± .* ms .* MB .* of 2.0 \(\d+%\)", lines[-1])


SWITCHED = """
from ggplug.backend import Option, hookimpl
from ggplug.backend._reference import ReferenceBackend

class Switched(ReferenceBackend):
    name = "switched"
    options = (Option("replay", ("--replay",), bool, "replays steps"),)

    def open(self, index, options):
        device = super().open(index, options)
        device.counters = lambda: {"replays": 7} if options["replay"] else {}
        return device

ggplug_backend = hookimpl(lambda: Switched())
"""


def test_bench_sweeps_a_switch_and_shows_the_devices_counters(cli, bench, install):
    install("ggplug", "switched", SWITCHED)
    command = (*bench, "-p", 0, "-n", 2)
    command = [it if it != "reference" else "switched" for it in command]
    rows = list(csv.DictReader(cli.ok(*command, "--replay", "0,1", "-o", "csv").splitlines()))
    assert [(it["replay"], it["switched replays"]) for it in rows] == [("False", ""), ("True", "7")]
    assert all(0 < float(it["token_ms_p50"]) <= float(it["token_ms_max"]) for it in rows)
    head, _, on, off = cli.ok(*command, "--replay", "--no-replay").splitlines()
    assert head.endswith("| switched replays |")
    assert re.search(r"True .*\| 7 +\|$", on)
    assert re.search(r"False .*\| +\|$", off)


def test_bench_sweeps_the_placement(cli, bench):
    rows = json.loads(cli.ok(*bench, "-p", 0, "-n", 2, "-ngl", "2,all", "-o", "json"))
    assert [(it["n_gpu_layers"], it["devices"], it["device_gb_s"]) for it in rows] == [
        (2, "reference/cpu", None),
        ("all", "reference", 2),
    ]


def test_a_sweep_that_fails_keeps_its_rows(cli, bench):
    done = cli(*bench, "-p", 0, "-n", 2, "-ctv", "f16,q9", "-o", "json")
    assert (done.status, len(json.loads(done.out))) == (1, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-p 0 -n 0", "nothing to measure"),
        ("-p 4,x", "invalid int value"),
        ("-d -1", "depth"),
        ("-np 0", "sequences"),
        ("-r 0", "repetitions"),
        ("-o xml", "invalid choice"),
        ("-p 64 -c 32", "context"),
        (f"-p {2**40}", "context"),
        (f"-p {2**40} -c 32", "context"),
    ],
)
def test_bench_names_a_mistake(cli, bench, flags, message):
    assert message in cli.fails(*bench, *flags.split())


@pytest.fixture
def perplexity(tiny_model, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode())
    return ("perplexity", "-m", tiny_model, "-f", tmp_path / "text", "-c", 32)


def test_perplexity_ends_with_llama_cpps_line_however_the_text_was_saved(cli, perplexity, tmp_path):
    plain = cli(*perplexity, "--chunks", 3)
    assert re.fullmatch(r"Final estimate: PPL = \d+\.\d{4} \+/- \d+\.\d{5}\n", plain.out)
    assert "[3/3]" in plain.err
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    assert cli.ok(*perplexity, "--chunks", 3) == plain.out


def test_a_model_does_not_diverge_from_itself(cli, perplexity, tiny_model, tmp_path):
    base = ("--kl-divergence-base", tmp_path / "base")
    last_line = cli.ok(*perplexity, *base)
    out = cli.ok("perplexity", "-m", tiny_model, *base, "--kl-divergence")
    assert out.endswith(last_line)
    assert re.search(r"PPL\(Q\)/PPL\(base\): +1.000000 ", out)
    assert re.search(r"Mean KLD: +0.00000", out)
    assert "made with -c 32" in cli.fails(*perplexity, *base, "--kl-divergence", "-c", 64)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-c 128", "192 tokens, and a context of 128 needs 256"),
        ("-c 2", "context (-c) must be"),
        ("--chunks 0", "--chunks must be"),
        ("--kl-divergence", "needs --kl-divergence-base"),
    ],
)
def test_perplexity_names_a_mistake(cli, perplexity, flags, message):
    assert message in cli.fails(*perplexity, *flags.split())
