"""What differs between systems, tried on the ggplug that is installed beside this Python.

It needs only pytest and the `server` extra: `pytest --noconftest tests/packaging/as_a_user.py`.
test_windows.py runs it under wine, and the GitHub workflow on each system.
"""

import json
import re
import subprocess
import sys
import urllib.request
from datetime import datetime

import numpy as np
import pytest

import ggplug
from ggplug.hub.locate import fetch_safetensors
from support.tiny_model import write_tiny_model

GGPLUG = (sys.executable, "-m", "ggplug")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# No code page of Windows has all of these.
NAME = "Zoë's модели 模型 🦙"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def command(*arguments, stdin=""):
    """The status, stdout and stderr."""
    done = subprocess.run([*GGPLUG, *map(str, arguments)], input=stdin.encode(), **PIPES)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.fixture
def tiny(tmp_path):
    return write_tiny_model(tmp_path / f"{NAME}.gguf")


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    path = tmp_path_factory.mktemp("smol") / f"{NAME}.gguf"
    status, _, errors = command("convert", fetch_safetensors(MODEL), path, "--type", "Q8_0")
    assert status == 0, errors
    return path


def test_a_chat_through_pipes_is_in_utf_8_with_plain_newlines(smol):
    reply = "Ça va, 世界\nok"
    grammar = f"root ::= {json.dumps(reply, ensure_ascii=False)}"
    status, out, errors = command("run", "-m", smol, "--grammar", grammar, stdin="Á?\r\n你好\r\n")
    assert (status, out) == (0, f"{reply}\n" * 2), errors


def test_an_error_spells_the_path(tmp_path):
    status, _, errors = command("inspect", "-m", tmp_path / NAME)
    assert status == 1
    assert NAME in errors


def test_a_reader_that_leaves_is_no_error(tiny):
    with subprocess.Popen([*GGPLUG, "inspect", "-m", tiny], **PIPES) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_the_server_answers(smol):
    request = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0,
        "max_tokens": 16,
    }
    with subprocess.Popen([*GGPLUG, "serve", "-m", smol, "--port", "0"], **PIPES) as server:
        try:
            lines = (re.search(rb"listening on (\S+)", line) for line in server.stderr)
            url = next(filter(None, lines))[1].decode() + "/v1/chat/completions"
            headers = {"Content-Type": "application/json"}
            post = urllib.request.Request(url, json.dumps(request).encode(), headers)
            with urllib.request.urlopen(post, timeout=120) as response:
                assert "Paris" in json.load(response)["choices"][0]["message"]["content"]
        finally:
            server.terminate()


def test_read_and_mapped_weights_agree_and_closing_frees_the_file(tiny):
    logits = []
    for mode in ("none", "mmap", "mmap+mlock"):
        with ggplug.load(tiny, device="cpu", load_mode=mode) as model:
            logits.append(model.logits([1, 2, 3]))
    assert all(np.array_equal(logits[0], others) for others in logits[1:])
    tiny.unlink()


def test_writing_over_a_mapped_model_loses_nothing(tiny):
    with ggplug.load(tiny, device="cpu", load_mode="mmap") as model:
        before = model.logits([1, 2, 3])
        if sys.platform == "win32":
            with pytest.raises(ggplug.ModelError, match="another program may have it open"):
                write_tiny_model(tiny)
        else:
            write_tiny_model(tiny)
        assert np.array_equal(model.logits([1, 2, 3]), before)
    assert list(tiny.parent.iterdir()) == [tiny]


def test_a_template_can_ask_for_a_date_without_zeros(tmp_path):
    template = "{{ strftime_now('%-m %%-d') }} {{ messages[0].content }}"
    metadata = {"tokenizer.chat_template": template}
    with ggplug.load(write_tiny_model(tmp_path / "dated.gguf", metadata)) as model:
        prompt = model.detokenize(model.chat_prompt([{"role": "user", "content": "a"}]))
    assert prompt.strip() == f"{datetime.now().month} %-d a"
