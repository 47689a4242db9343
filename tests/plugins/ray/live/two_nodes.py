"""A cluster of two nodes from `ray start`, each with a loopback address of its own."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import pytest
import ray

import ggplug
from ggplug.backend import find_devices
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import Weight
from ggplug_ray import _device, _link
from ggplug_ray._sources import Sources

HEAD, OTHER = "127.0.0.2", "127.0.0.3"
ADDRESS = f"{HEAD}:6379"
TWO = {"device": "ray:0,ray:1", "ray": ADDRESS, "threads": 1, "context": 256}
FLAGS = ["--ray", ADDRESS, "-dev", "ray:0,ray:1", "-t", "1"]
RAY_COMMAND = """
from ray.scripts.scripts import main
from ggplug_ray._start import without_reporting
with without_reporting():
    main()
"""


def ggplug_command(*words, **how):
    command = [sys.executable, "-m", "ggplug", *map(str, words)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **how
    )


@pytest.fixture(scope="module", autouse=True)
def nodes(tmp_path_factory):
    """Each node's folder, which is where its workers are, and its processes."""
    plugins = tmp_path_factory.mktemp("plugins")
    shutil.copy(Path(__file__).with_name("awkward.py"), plugins)
    (info := plugins / "awkward-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: awkward\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[ggplug]\nawkward = awkward\n")

    started = {}
    for host, role in ((HEAD, ["--head", "--port=6379"]), (OTHER, [f"--address={ADDRESS}"])):
        folder, before = tmp_path_factory.mktemp("node"), set(psutil.pids())
        flags = [f"--node-ip-address={host}", "--num-cpus=1", "--object-store-memory=200000000"]
        flags += ["--min-worker-port=0", "--max-worker-port=0", "--disable-usage-stats"]
        subprocess.run(
            [sys.executable, "-c", RAY_COMMAND, "start", *role, *flags],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(plugins), "RAY_worker_niceness": "0"},
            check=True,
        )
        started[host] = folder, [it for it in psutil.process_iter() if it.pid not in before]
    yield started
    ray.shutdown()
    for _, processes in started.values():
        kill(processes)


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for it in (*process.children(recursive=True), process):
                it.kill()


def sent_bytes(model):
    return [it.counters()["ray_sent_weight_bytes"] for it in model._runner.devices.values()]


def give_copy(nodes, host, path, changed=None):
    data = bytearray(Path(path).read_bytes())
    if changed is not None:
        data[changed] ^= 1
    (nodes[host][0] / Path(path).name).write_bytes(data)


def test_each_node_offers_its_device():
    head, other = find_devices("ray:0,ray:1", {"ray": ADDRESS})
    assert HEAD in head.info.description
    assert OTHER in other.info.description
    # Only the driver's own node draws on the driver's memory.
    assert (head.info.memory.is_host, other.info.memory.is_host) == (True, False)


def test_one_worker_reads_its_own_copy_and_one_is_sent_chunks(
    nodes, smollm2, same_logits, caplog, monkeypatch
):
    give_copy(nodes, HEAD, smollm2)
    with monkeypatch.context() as patch:
        patch.delattr(Weight, "read")  # The driver reads no weight.
        model = ggplug.load(smollm2, **TWO, ray_copies=".")
    with model:
        same_logits(model, smollm2)  # 70 tokens are enough to go by the object stores.
        own, sent = sent_bytes(model)
    assert own == 0
    assert 0.4 < sent / Path(smollm2).stat().st_size < 0.7
    (note,) = caplog.messages
    assert note.startswith("ray:1 on ")
    assert f"({OTHER}) has no {Path(smollm2).name}, so {sent:,} bytes are sent" in note


def test_a_copy_is_what_the_worker_reads(nodes, tiny_model, tmp_path, same_logits, monkeypatch):
    """The driver's file goes as soon as the two have been compared."""
    path, choose = Path(shutil.copy(tiny_model, tmp_path / "fleeting.gguf")), Sources.choose
    give_copy(nodes, OTHER, path)
    monkeypatch.setattr(Sources, "choose", lambda *it: (choose(*it), path.unlink()))
    with ggplug.load(path, **TWO | {"device": "ray:1"}, ray_copies=".") as model:
        same_logits(model, tiny_model)


def test_a_copy_that_differs_in_one_bit_is_not_used(nodes, tiny_model, same_logits, caplog):
    weight = read_gguf(tiny_model).weights["output_norm.weight"]
    for host in nodes:
        give_copy(nodes, host, tiny_model, changed=weight.source.offset + 102)
    with ggplug.load(tiny_model, **TWO, ray_copies=".") as model:
        same_logits(model, tiny_model)
        # The first worker's own layers are sound.
        assert [it > 0 for it in sent_bytes(model)] == [False, True]
    assert f"({OTHER}) has a different file at tiny.gguf" in caplog.text


def test_a_long_step_is_not_taken_for_a_death(tiny_model, monkeypatch):
    """Neither in the worker that computes, nor in the one that waits for it."""
    options = TWO | {"device": "ray:0,ray:2", "ray_device": "awkward:0,awkward:1"}
    with ggplug.load(tiny_model, **options) as model:
        monkeypatch.setattr(_link, "POLL_SECONDS", 0.3)
        assert model.logits([1, 2]).shape == (2, 260)


def test_a_failure_names_the_node_where_it_began(tiny_model):
    options = TWO | {"device": "ray:3,ray:0", "ray_device": "awkward:0,awkward:1"}
    message = rf"^on \S+ \({OTHER}\): ZeroDivisionError: the fan stopped$"
    with (
        ggplug.load(tiny_model, **options) as model,
        pytest.raises(ggplug.DeviceError, match=message),
    ):
        model.logits([1, 2])


def test_serve(tiny_model):
    with ggplug.load(tiny_model, device="cpu") as model:
        expected = "".join(model.complete("abc", max_tokens=8, temperature=0))
    body = json.dumps({"model": "tiny", "prompt": "abc", "max_tokens": 8, "temperature": 0})
    url, headers = "http://127.0.0.1:8080/v1/completions", {"Content-Type": "application/json"}
    with ggplug_command("serve", "-m", tiny_model, *FLAGS, "--port", 8080) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, server.stderr.read()
                with suppress(OSError):
                    reply = build_opener(ProxyHandler({})).open(
                        Request(url, body.encode(), headers)
                    )
                    break
                time.sleep(0.2)
            assert json.load(reply)["choices"][0]["text"] == expected
        finally:
            server.terminate()
        assert OTHER in server.communicate(timeout=60)[1]


def test_a_wrong_token_and_a_wrong_port_are_named(tiny_model):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unused.getsockname()[1]}"
        for address, token, cause in (
            (closed, os.environ["RAY_AUTH_TOKEN"], "Connection refused"),
            (ADDRESS, "mistyped", "token"),
        ):
            words = ("plan", "-m", tiny_model, "-dev", "ray", "--ray", address)
            process = ggplug_command(*words, env=os.environ | {"RAY_AUTH_TOKEN": token})
            out, err = process.communicate(timeout=120)
            assert (process.returncode, out) == (1, "")
            assert err.splitlines()[-1].startswith(
                f"error: cannot join the Ray cluster at {address}"
            )
            assert cause in err
            assert "Traceback" not in err


def lose_mid_reply(model, harm, host):
    reply = iter(model.complete("abc", max_tokens=200, temperature=0))
    assert next(reply)
    harm()
    with pytest.raises(ggplug.DeviceLost, match=rf"lost the Ray worker on \S+ \({host}\)") as loss:
        "".join(reply)
    with pytest.raises(ggplug.DeviceLost):
        model.logits([1])
    return str(loss.value)


@pytest.mark.parametrize(("device", "host"), [("ray:0", HEAD), ("ray:1", OTHER)])
def test_a_worker_is_killed_mid_reply(tiny_model, device, host, process_of, same_logits, capfd):
    with ggplug.load(tiny_model, **TWO) as model:
        assert "it died" in lose_mid_reply(
            model, process_of(model._runner.devices[device]).kill, host
        )
    with ggplug.load(tiny_model, **TWO) as model:
        same_logits(model, tiny_model)
    assert capfd.readouterr() == ("", "")


def test_a_worker_falls_silent_mid_reply(tiny_model, process_of):
    """As when its machine loses power, no connection is closed."""
    with ggplug.load(tiny_model, **TWO) as model:
        worker = process_of(model._runner.devices["ray:0"])
        assert "has not answered" in lose_mid_reply(model, worker.suspend, HEAD)
    kill([worker])


def test_a_node_is_killed_with_activations_that_are_still_needed(smollm2, nodes, monkeypatch):
    """They are in its object store, and its own run has already succeeded."""
    run, tickets = _device._Executable.run, []

    def run_after_the_loss(*arguments):
        if tickets:
            tickets[0].result()
            kill(nodes[OTHER][1])
        tickets.append(run(*arguments))
        return tickets[-1]

    monkeypatch.setattr(_device._Executable, "run", run_after_the_loss)
    with (
        ggplug.load(smollm2, **TWO | {"device": "ray:1,ray:0"}) as model,
        pytest.raises(ggplug.DeviceLost, match=rf"\({OTHER}\): it died"),
    ):
        model.logits(range(100), last_only=True)
