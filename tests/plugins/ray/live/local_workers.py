"""`--ray local:N`."""

import ipaddress
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray

import ggplug
from ggplug.backend import find_devices
from ggplug.cli import main
from ggplug_ray._device import _Executable

TWO = {"device": "ray:0,ray:1", "ray": "local:2", "threads": 1}
FLAGS = ["--ray", "local:2", "-dev", "ray:0,ray:1", "-t", "1"]
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def model(smollm2):
    # Ray must outlive the thread that started it.
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(ggplug.load, smollm2, **TWO, context=256, micro_batch=64)
    with loading.result() as model:
        yield model


def counters(model):
    return [it.counters() for it in model._runner.devices.values()]


def command(capsys, *words):
    status, (out, err) = main([str(it) for it in words]), capsys.readouterr()
    assert status == 0, err
    return out


def test_smollm2_over_two_workers_equals_one_cpu(model, smollm2, same_logits):
    assert model.devices == ("ray:0", "ray:1")
    same_logits(model, smollm2)  # A full micro-batch, and one that is small enough for a bundle
    assert "Paris" in "".join(model.chat(CHAT, max_tokens=12, temperature=0))


def test_a_step_is_one_call_a_device_and_a_prompts_activations_pass_the_driver_by(model):
    before = counters(model)
    logits = model.logits(range(1000, 1192), last_only=True)
    first, last = (
        {name: new[name] - old[name] for name in new}
        for old, new in zip(before, counters(model), strict=True)
    )
    assert first["ray_calls"] == last["ray_calls"] == 3 + 1  # The one more is for the counters.
    assert first["ray_fetched_bytes"] == 0
    assert logits.nbytes <= last["ray_fetched_bytes"] < logits.nbytes + 100


def test_the_first_worker_goes_on_while_the_second_is_held_up(model, monkeypatch, process_of):
    """With the second worker stopped, the first still finishes a second micro-batch."""
    first, second = model._runner.devices.values()
    worker, run, tickets = process_of(second), _Executable.run, []

    def watched(executable, *arguments):
        ticket = run(executable, *arguments)
        if executable.device is first:
            tickets.append(ticket)
            if len(tickets) == 2:
                ticket.result()
                worker.resume()
        return ticket

    monkeypatch.setattr(_Executable, "run", watched)
    worker.suspend()
    model.logits(range(2000, 2192), last_only=True)
    assert len(tickets) == 3


def test_it_binds_only_loopback_and_tries_to_reach_nothing(model):
    listening = [it for it in psutil.net_connections() if it.status in ("LISTEN", "NONE")]
    assert len(listening) >= 5  # Ray's store and node, the driver, and two workers
    for it in listening:
        assert ipaddress.ip_address(it.laddr.ip.removeprefix("::ffff:")).is_loopback

    # The kernel counts each try at an address that this namespace has no route to.
    names, values = (it.split() for it in Path("/proc/net/snmp").read_text().splitlines()[:2])
    assert values[names.index("OutNoRoutes")] == "0"
    logs = Path(os.environ["RAY_TMPDIR"], "ray/session_latest/logs")
    assert (logs / "raylet.out").exists()
    assert not [*logs.glob("dashboard.*"), *logs.glob("monitor.*")]


def test_plan_follows_the_split(smollm2, capsys):
    plan = json.loads(command(capsys, "plan", "-m", smollm2, *FLAGS, "-ts", "1,2", "--json"))
    assert [len(it["layers"]) for it in plan["devices"]] == [11, 19]
    assert [(it["from"], it["to"]) for it in plan["crossings"]] == [("ray:0", "ray:1")]
    assert plan["context"] == 8192
    assert not plan["fallbacks"]


def test_workers_here_are_fitted_to_this_machines_memory(tiny_model):
    too_long = psutil.virtual_memory().total // 256
    with pytest.raises(ggplug.OutOfMemory, match=r"on ray:0 and ray:1.* would fit with -c"):
        ggplug.load(tiny_model, **TWO, gpu_layers="all", tensor_split=(1, 2), context=too_long)


def test_profile_times_the_ops_on_each_worker(tiny_model, capsys):
    out = command(
        capsys, "profile", "-m", tiny_model, *FLAGS, "-ts", "1,2", "-p", 8, "-n", 0, "--json"
    )
    (test,) = json.loads(out)["tests"]
    rows = [it for it in test["ops"] if it["op"] == "attention"]
    assert sorted(it["device"] for it in rows) == ["ray:0", "ray:1"]
    assert all(it["ms"] > 0 and it["share_of_peak"] > 0 for it in rows)


def test_any_plugin_can_be_wrapped():
    (found,) = find_devices("ray", {"ray": "local:1", "ray_device": "reference"})
    assert found.info.description.startswith("reference on ")
    with pytest.raises(ggplug.Unavailable, match=r"on .*127.0.0.1.*no installed plugin provides"):
        find_devices("ray", {"ray": "local:1", "ray_device": "abacus"})
    with pytest.raises(ggplug.InputError, match=r"on .*127.0.0.1.*threads"):
        find_devices("ray", {"ray": "local:1", "threads": -3})


def test_a_process_is_in_one_cluster(model):
    assert len(find_devices("ray:0", {"ray": "auto"})) == 1
    with pytest.raises(ggplug.InputError, match="already in the Ray cluster"):
        find_devices("ray", {"ray": "127.0.0.1:9"})


def test_after_a_shutdown_no_new_ray_starts(model):
    ray.shutdown()
    with pytest.raises(ggplug.DeviceLost, match="Ray was shut down"):
        model.logits([5])
    model.close()
    assert not ray.is_initialized()


def test_a_script_that_never_closes_ends_silently_and_leaves_nothing(tiny_model):
    script = f"import ggplug; m = ggplug.load({str(tiny_model)!r}, **{TWO}); print(m.devices)"
    before = set(psutil.pids())
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "('ray:0', 'ray:1')\n", "")
    left = [it for it in psutil.process_iter() if it.pid not in before]
    assert not psutil.wait_procs(left, timeout=30)[1]
