"""A missing loader, a missing driver and a software adapter are told apart, quickly and quietly."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ggplug

LAVAPIPE = next(Path(os.getenv("LAVAPIPE", "/usr"), "share/vulkan/icd.d").glob("lvp_icd*"), None)
NO_LOADER = "import ggplug_vulkan._loader as it; it.LIBRARY = 'libabsent.so.1'"
REPORT = """
import json, sys
from ggplug.backend import Unavailable
from ggplug.backend.discovery import Catalog, discover

catalog = Catalog(discover(), {})
catalog.select("cpu"), catalog.fallbacks()
asked = "ggplug_vulkan._adapters" in sys.modules
found = {"asked_for_cpu": asked, "auto": catalog.select("auto")[0].name}
try:
    found["named"] = catalog.select("vulkan")[0].info.description
except Unavailable as problem:
    found["named"] = str(problem)
print(json.dumps(found | {"imported_wgpu": "wgpu" in sys.modules}))
"""
needs_lavapipe = pytest.mark.skipif(not LAVAPIPE, reason="needs mesa-vulkan-drivers")


def run(script, driver):
    """What a script prints on a machine with one driver, no CUDA and no desktop."""
    env = {name: it for name, it in os.environ.items() if name != "XDG_RUNTIME_DIR"}
    env |= {"VK_ICD_FILENAMES": str(driver), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    ("setup", "driver", "words"),
    [
        (NO_LOADER, LAVAPIPE, ["loader, libabsent.so.1, is missing", "Install libvulkan1"]),
        pytest.param(
            "",
            "absent.json",
            ["no driver offers a device", "Install mesa-vulkan-drivers"],
            marks=needs_lavapipe,
        ),
        pytest.param(
            "", LAVAPIPE, ["llvmpipe", "in software", "mesa-vulkan-drivers"], marks=needs_lavapipe
        ),
    ],
    ids=["no loader", "no driver", "software"],
)
def test_each_lack_has_its_remedy_and_auto_takes_the_cpu(setup, driver, words):
    found = json.loads(run(setup + REPORT, driver))
    named = found.pop("named")
    assert [it for it in words if it not in named] == []
    assert found == {"asked_for_cpu": False, "auto": "cpu", "imported_wgpu": False}


def test_opengl_never_stands_in_for_a_missing_driver():
    script = "from ggplug_wgpu import Api, adapters; print(adapters(Api.VULKAN))"
    assert run(script, "absent.json") == "[]\n"


@needs_lavapipe
def test_naming_a_software_adapter_works_and_needs_no_close(tiny_model):
    complete = "print(*model.complete('abc', max_tokens=4, temperature=0), sep='')"
    load = f"import ggplug; model = ggplug.load({str(tiny_model)!r}, device='vulkan:0')"
    with ggplug.load(tiny_model, device="cpu") as model:
        expected = "".join(model.complete("abc", max_tokens=4, temperature=0))
    assert run(f"{load}; {complete}", LAVAPIPE) == f"{expected}\n"
