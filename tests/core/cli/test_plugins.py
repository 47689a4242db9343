import json
import sys

import pytest

from ggplug.cli import BUILT_IN

BACKEND = """
from ggplug.backend import *
from ggplug.backend._reference import ReferenceDevice

class Card(Backend):
    name = {name!r}
    interface_versions = ({version},)
    options = {options}

    def devices(self, options):
        {problem}
        return [DeviceInfo(repr(options), DeviceKind.SOFTWARE, host_memory())]

    def open(self, index, options):
        device = ReferenceDevice()
        del device.ops["glu"]
        return device

@hookimpl
def ggplug_backend():
    return Card()
"""
COMMAND = '''"""Greets someone."""
def add_arguments(parser):
    parser.add_argument("--who")
def main(args):
    print("Hello", args.who)
    return 3
'''


@pytest.fixture
def backend(install):
    def make(name, version=1, options="()", problem="pass"):
        source = BACKEND.format(name=name, version=version, options=options, problem=problem)
        install("ggplug", name, source)

    return make


@pytest.fixture
def run(tiny_model):
    return ("run", "-m", tiny_model, "-p", "Hi", "-n", 2)


def test_each_unusable_device_has_its_own_error_and_the_others_work(cli, run, install, backend):
    backend("driverless", problem="raise Unavailable('there is no driver', 'Install one.')")
    backend("future", version=99)
    install("ggplug", "broken", "raise ImportError('libcard.so is missing')")
    reasons = {
        "driverless": "there is no driver. Install one.",
        "future": "speaks interface versions [99]",
        "broken": "libcard.so is missing",
    }
    listing = cli.ok("devices")
    plugins = {it["name"]: it for it in json.loads(cli.ok("devices", "--json"))}
    for name, reason in reasons.items():
        assert reason in cli.fails(*run, "-dev", name)
        assert reason in listing
        assert reason in f"{plugins[name]['reason']}. {plugins[name]['remedy']}"
        assert plugins[name]["devices"] == []
    assert "no installed plugin provides" in cli.fails(*run, "-dev", "absent")
    assert "no device 'cpu:7'" in cli.fails(*run, "-dev", "cpu:7")
    assert plugins["cpu"]["devices"][0]["total_bytes"] > 0
    assert "device: cpu" in cli(*run).err


def test_auto_skips_a_software_device_and_naming_it_works(cli, run, backend):
    backend("soft")
    assert "soft" not in cli(*run).err
    done = cli(*run, "-dev", "soft")
    assert "device: soft:0" in done.err
    assert "note: soft:0 does not run all of this model" in done.err


def test_a_plugins_flags_reach_it_and_a_clash_breaks_nothing(cli, run, backend):
    options = """(
        Option("lanes", ("-p", "--lanes"), int, "100% of them"),
        Option("device", ("-dev", "no dash"), str, ""),
        Option("turbo", ("--turbo",), bool, ""),
    )"""
    backend("card", options=options)
    done = cli(*run, "-dev", "card", "--lanes", 3, "--plugin-device", "x", "--turbo")
    assert done.status == 0
    assert "card:0 ({'lanes': 3, 'device': 'x', 'turbo': True})" in done.err
    assert "card:0 ({})" in cli(*run, "-dev", "card").err
    assert "100% of them" in cli.ok("run", "--help")


def test_another_distribution_adds_a_command_that_loads_on_demand(cli, install):
    install("ggplug.commands", "say-hello", COMMAND)
    cli.ok("devices")
    assert "installed_say_hello" not in sys.modules
    assert cli("say-hello", "--who", "-you") == (3, "Hello -you\n", "")
    assert "Greets someone." in cli.ok("--help")
    assert "say-hello" in cli.fails("say-goodbye")


def test_help_groups_the_commands_and_keeps_long_names_apart(cli, install):
    install("ggplug.commands", "say-hello-at-great-length", COMMAND)
    sections = cli.ok("--help").split("\n\n")
    assert sections[2].startswith("use a model:\n  run  ")
    assert sections[-2].startswith("from other packages:\n")
    assert "\n  say-hello-at-great-length  Greets someone." in sections[-2]


def test_a_broken_or_usurping_command_harms_no_other(cli, install):
    install("ggplug.commands", "faulty", "import absent_module")
    install("ggplug.commands", "devices", COMMAND)
    assert "reinstall installed_faulty" in cli.fails("faulty")
    assert "absent_module" in cli.ok("--help")
    assert "reference" in cli.ok("devices")


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_command_has_help(cli, name):
    assert name in cli.ok()
    assert cli.ok(name, "-h").startswith(f"usage: ggplug {name}")


def test_version(cli):
    from importlib.metadata import version

    assert cli.ok("--version") == f"ggplug {version('ggplug-core')}\n"
