import os
import sys

import pytest

import ggplug
from ggplug_cpu._native import lib

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's files")

V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/cpu"
CPUS = "sys/devices/system/cpu"


def usable_cores(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return lib.ggplug_usable_cores(bytes(root))


@pytest.fixture
def allowed():
    cpus = os.sched_getaffinity(0)
    if len(cpus) < 2:
        pytest.skip("a limit shows only with two cores or more")
    return cpus


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {f"{V2}/cpu.max": "50000 100000"}),
        ("0::/", {f"{V2}/cpu.max": "190000 100000"}),
        ("0::/a/b", {f"{V2}/a/cpu.max": "100000 100000", f"{V2}/a/b/cpu.max": "max 100000"}),
        ("0::/a/b", {f"{V2}/a/cpu.max": "900000 100000", f"{V2}/a/b/cpu.max": "100000 100000"}),
        (
            "5:cpuset:/x\n4:cpu,cpuacct:/docker/host-side-name",
            {f"{V1}/cpu.cfs_quota_us": "50000", f"{V1}/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_a_quota_under_two_cores_gives_one_thread(tmp_path, allowed, groups, files):
    assert usable_cores(tmp_path, {"proc/self/cgroup": groups, **files}) == 1


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {f"{V2}/cpu.max": "max 100000"}),
        ("0::/a", {f"{V2}/other/cpu.max": "50000 100000"}),
        ("4:cpu:/", {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100000"}),
    ],
)
def test_no_quota_gives_every_allowed_core(tmp_path, allowed, groups, files):
    assert usable_cores(tmp_path, {"proc/self/cgroup": groups, **files}) == len(allowed)


def test_threads_of_one_core_count_once(tmp_path, allowed):
    siblings = ",".join(map(str, sorted(allowed)))
    name = CPUS + "/cpu{}/topology/thread_siblings_list"
    assert usable_cores(tmp_path, {name.format(cpu): siblings for cpu in allowed}) == 1


@pytest.mark.parametrize(
    ("name", "of_one", "of_the_others", "is_counted"),
    [
        ("cpu_capacity", "1024", "1024", True),
        ("cpu_capacity", "640", "1024", True),  # An efficiency core beside Intel's fast ones.
        ("cpu_capacity", "414", "1024", False),  # A Cortex-A55 beside A76s.
        ("cache/index3/level", "3", "3", True),
        ("cache/index3/level", None, "3", False),  # A low-power core, outside the ring.
    ],
)
def test_only_very_slow_cores_are_left_out(
    tmp_path, allowed, name, of_one, of_the_others, is_counted
):
    values = dict.fromkeys(allowed, of_the_others) | {max(allowed): of_one}
    files = {f"{CPUS}/cpu{cpu}/{name}": value for cpu, value in values.items() if value}
    assert usable_cores(tmp_path, files) == len(allowed) - (not is_counted)


def test_slow_cores_count_where_no_fast_one_is_allowed(tmp_path, allowed):
    files = {f"{CPUS}/cpu{cpu}/cpu_capacity": "300" for cpu in allowed}
    fast = f"{CPUS}/cpu{max(allowed) + 1}"
    files |= {f"{fast}/cpu_capacity": "1024", f"{fast}/cache/index3/level": "3"}
    assert usable_cores(tmp_path, files) == len(allowed)


def test_affinity_is_respected(tmp_path, allowed):
    os.sched_setaffinity(0, {max(allowed)})
    try:
        assert usable_cores(tmp_path, {}) == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_closing_ends_the_threads(tiny_model):
    def threads():
        return set(os.listdir("/proc/self/task"))  # noqa: PTH208

    with ggplug.load(tiny_model, device="cpu", threads=5) as model:
        before = threads()
        model.logits([1, 2, 3])
        workers = threads() - before
    assert len(workers) == 4
    assert len(workers & threads()) <= 1  # The last may be joined and still be listed.


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"threads": -2}, "from 1 to 1024"),
        ({"threads": 10**9}, "from 1 to 1024"),
        ({"threads": 1.5}, "whole number"),
        ({"cpu_devices": 0}, "cpu_devices must be"),
        ({"cpu_isa": "mmx"}, "portable, and not 'mmx'"),
    ],
)
def test_bad_options_are_named(tiny_model, option, message):
    with pytest.raises(ggplug.InputError, match=message):
        ggplug.load(tiny_model, **option)
