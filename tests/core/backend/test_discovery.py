"""Plugins here are real modules with real entry points, in a temporary folder."""

import sys
from importlib.metadata import distributions

import pytest

from ggplug import InputError, Unavailable
from ggplug.backend.discovery import Catalog, declared_options, discover

PLUGIN = """
from ggplug.backend import *

def found(*kinds):
    return [DeviceInfo("a test device", DeviceKind(kind), Memory(8, 4)) for kind in kinds]

class Made(Backend):
    name = {name!r}
    interface_versions = {versions}
    options = {options}

    def devices(self, options):
        {devices}

    def open(self, index, options):
        {open}

@hookimpl
def ggplug_backend():
    return Made()
"""
THREADS = '[Option("threads", ("-t",), int, "How many.")]'
NO_DRIVER = 'raise Unavailable("there is no driver", "Install one.")'


def source(name, *kinds, versions="(1,)", options="()", devices=None, open="return index, options"):
    devices = devices or f"return found(*{kinds})"
    return PLUGIN.format(name=name, versions=versions, options=options, devices=devices, open=open)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Takes each distribution's source by its name, and discovers those plugins in order."""

    def install(**sources):
        points = []
        for name, text in sources.items():
            info = tmp_path / name / f"{name}-1.0.dist-info"
            info.mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
            (info / "entry_points.txt").write_text(f"[ggplug]\n{name} = made_{name}\n")
            (info.parent / f"made_{name}.py").write_text(text)
            monkeypatch.syspath_prepend(info.parent)
            (distribution,) = distributions(path=[str(info.parent)])
            points += distribution.entry_points
        return discover(points)

    yield install
    for module in [name for name in sys.modules if name.startswith("made_")]:
        del sys.modules[module]


def selected(plugins, names, **options):
    return [choice.name for choice in Catalog(plugins, options).select(names)]


def test_the_reference_is_found_through_its_entry_point():
    (choice,) = Catalog(discover(), {}).select("reference")
    assert (choice.name, choice.open().allocated()) == ("reference", 0)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("raise OSError('libfoo.so is missing')", "OSError: libfoo.so is missing"),
        ("import a_library_that_is_absent", "No module named 'a_library_that_is_absent'"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("def broken(:", "SyntaxError"),
        ("", "no ggplug_backend hook"),
        (source("bad").replace("return Made()", "return Made"), "returns a Backend"),
        (source("bad").replace("name = 'bad'", ""), "AttributeError.*name"),
        (source(None), "name must be"),
        (source("bad:0"), "name must be"),
        (source("GOOD"), "name must be"),
        (source("auto"), "name must be"),
        (source("bad", options="['threads']"), "options must be"),
        (source("bad", versions="(2, 3)"), r"versions \[2, 3\].*speaks 1.*Upgrade.*bad 1.0"),
        (source("bad", devices=NO_DRIVER), "there is no driver. Install one."),
        (source("bad", devices="raise KeyError(7)"), "failed to list its devices: KeyError: 7"),
        (source("bad", devices="raise DeviceLost('it fell off')"), "it fell off"),
        (source("bad", devices="return ['gpu']"), "failed to list its devices"),
        (source("bad"), "found no device"),
    ],
    ids=lambda it: "" if "\n" in it else it[:30],
)
def test_a_broken_plugin_is_reported_and_the_others_work(installed, text, reason):
    plugins = installed(bad=text, good=source("good", "gpu"))
    assert selected(plugins, "auto") == selected(plugins, "good") == ["good:0"]
    with pytest.raises(Unavailable, match=reason) as raised:
        selected(plugins, "bad")
    assert raised.value.remedy


def test_a_backend_may_speak_several_versions(installed):
    assert selected(installed(new=source("new", "gpu", versions="(1, 2)")), "new") == ["new:0"]


def test_duplicate_names_are_reported_and_the_first_is_used(installed):
    plugins = installed(one=source("same", "gpu"), two=source("same", "gpu", "gpu"))
    assert "one 1.0 and two 1.0 both provide" in str(plugins[1].problem)
    assert Catalog(plugins, {}).select("same")[0].backend is plugins[0].backend


def test_a_broken_plugin_does_not_hide_a_working_one_of_its_name(installed):
    plugins = installed(old=source("same", versions="(0,)"), new=source("same", "gpu"))
    assert selected(plugins, "same") == ["same:0"]


def test_a_missing_plugin_is_an_error_and_never_a_quiet_cpu_run(installed):
    plugins = installed(cpu=source("cpu", "cpu"))
    for names in ("cuda", "cpu,cuda:0"):
        with pytest.raises(Unavailable, match=r"no installed plugin.*'cuda.*installed: cpu"):
            selected(plugins, names)


def test_devices_are_named_by_a_list_in_any_letter_case(installed):
    plugins = installed(cpu=source("cpu", "cpu"), card=source("card", "gpu", "gpu"))
    assert selected(plugins, "CARD:1, card,cpu:0,card:0") == ["card:1", "card:0", "cpu"]


@pytest.mark.parametrize("name", ["card:2", "card:-1", "card:x"])
def test_a_wrong_index_lists_the_right_ones(installed, name):
    with pytest.raises(Unavailable, match="Choose one of: card:0, card:1"):
        selected(installed(card=source("card", "gpu", "gpu")), name)


@pytest.mark.parametrize(
    ("kinds", "best"),
    [
        (["software", "cpu", "gpu"], "p2:0"),
        (["software", "remote", "cpu"], "p2"),
        (["software", "remote"], "reference"),
        ([], "reference"),
    ],
)
def test_auto_takes_a_gpu_then_a_cpu_and_skips_software(installed, kinds, best):
    plugins = installed(**{f"p{i}": source(f"p{i}", kind) for i, kind in enumerate(kinds)})
    assert selected(plugins, "auto") == [best]


def test_a_software_device_works_when_it_is_named(installed):
    assert selected(installed(soft=source("soft", "software")), "soft") == ["soft:0"]


def test_the_fallbacks_are_a_cpu_and_then_the_reference(installed):
    plugins = installed(card=source("card", "gpu"), host=source("host", "cpu"))
    assert [it.name for it in Catalog(plugins, {}).fallbacks()] == ["host", "reference"]


def test_a_backend_gets_only_its_own_options_and_only_those_given(installed):
    plugins = installed(a=source("a", "cpu", options=THREADS), b=source("b", "gpu", "gpu"))
    assert [option.flags for option in declared_options(plugins)] == [("-t",)]
    opened = [it.open() for it in Catalog(plugins, {"threads": 3}).select("a,b:1")]
    assert opened == [(0, {"threads": 3}), (1, {})]
    assert Catalog(plugins, {"threads": None}).select("a")[0].open() == (0, {})


def test_an_unknown_option_is_named_with_the_known_ones(installed):
    with pytest.raises(InputError, match=r"'thread'.*: threads"):
        Catalog(installed(a=source("a", "cpu", options=THREADS)), {"thread": 3})


def test_a_plugins_verdict_on_an_option_reaches_the_user(installed):
    refusal = "raise InputError('threads must be positive')"
    plugins = installed(a=source("a", options=THREADS, devices=refusal))
    with pytest.raises(InputError, match="threads must be positive"):
        selected(plugins, "auto", threads=0)


def test_a_failure_to_open_is_our_error(installed):
    plugins = installed(a=source("a", "gpu", open="raise RuntimeError('busy')"))
    with pytest.raises(Unavailable, match="a:0 failed to open: RuntimeError: busy"):
        Catalog(plugins, {}).select("a")[0].open()
