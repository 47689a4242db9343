import json
import os
import signal
import socket
import sys

import pytest

from support.servers import PATIENCE, serve_command


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigterm_finishes_running_and_waiting_requests(tiny_model, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ greeting }}{{ messages[0].content }}")
    words = ["-m", tiny_model, "-np", 1, "--max-queue", 1, "-c", 4096, "-t", 1, "--api-key", "key"]
    words += ["-a", "alias", "--chat-template-file", template]
    with serve_command(*words, "--chat-template-kwargs", '{"greeting": "Hi"}') as (process, client):
        assert client.http.get("/v1/models").status_code == 401
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        streams = [client.chat(max_tokens=it, **usage) for it in (2000, 10)]
        process.terminate()
        ends = [list(it)[-1] for it in streams]
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
    counts = [(it.model, it.usage.prompt_tokens, it.usage.completion_tokens) for it in ends]
    assert counts == [("alias", 8, 2000), ("alias", 8, 10)]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_says_that_it_waits_and_a_second_leaves_quietly(tiny_model):
    with (
        serve_command("-m", tiny_model, "-dev", "cpu", "-t", 1) as (process, client),
        client.send({"prompt": "a"}, missing=1),
    ):
        client.chat(max_tokens=1)
        process.send_signal(signal.SIGINT)
        assert "finishing the open requests" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE), process.stderr.read()) == (130, "")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("-np", 0), "-np"),
        (("--max-queue", -1), "--max-queue"),
        (("--api-key", ""), "not empty"),
        (("--port", 70000), "choose another --host or --port"),
    ],
)
def test_wrong_flags_are_named(cli, tiny_model, words, cause):
    assert cause in cli.fails("serve", "-m", tiny_model, *words)


def test_a_port_in_use_is_found_before_the_model_is_read(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in cli.fails("serve", "-m", "absent", "--port", taken.getsockname()[1])


def test_a_broken_template_stops_the_start(cli, tiny_model, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{% if %}")
    words = ("serve", "-m", tiny_model, "--port", 0, "--chat-template-file", template)
    assert "template" in cli.fails(*words)


@pytest.mark.parametrize("words", [("serve",), ("run", "-p", "Hi", "--json-schema", "{}")])
def test_the_missing_extra_is_named_before_the_model_is_read(cli, monkeypatch, words):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    monkeypatch.delitem(sys.modules, "ggplug.chat.grammar.matcher", raising=False)
    assert "ggplug[server]" in cli.fails(*words, "-m", "absent")


def test_run_holds_its_reply_to_a_schema(cli, tiny_model):
    schema = json.dumps({"enum": [{"a": 1}, [2]]})
    assert json.loads(cli.ok("run", "-m", tiny_model, "-p", "Hi", "-j", schema)) in ({"a": 1}, [2])
