"""Clients that stop sending or reading, and bodies that are costly to read."""

import json
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import psutil
import pytest

from ggplug.chat.grammar import trial
from ggplug.server import body
from support.servers import PATIENCE, serve_command, wait_until

# Several megabytes of events, which is more than the system's buffers hold.
FLOOD = {"prompt": ["a"] * 16, "max_tokens": 250, "logprobs": 20}


def is_connected(connection):
    """As the server's side sees it."""
    own = connection.getsockname()
    return any(it.raddr == own and it.status == "ESTABLISHED" for it in psutil.net_connections())


def test_replies_that_are_never_read_give_up_their_places(own_server):
    server = own_server(sequences=4)
    with server.send_and_never_read(FLOOD) as connection:
        wait_until(lambda: server.model.status().running)
        wait_until(lambda: server.model.status().running + server.model.status().waiting == 0)
        assert len(server.complete(["b"] * 16, max_tokens=1).choices) == 16
        assert is_connected(connection)


def test_a_client_that_stops_reading_is_dropped(own_server):
    server = own_server(sequences=4, max_replies=64, timeout=0.3)
    with server.send_and_never_read(FLOOD | {"prompt": ["a"] * 64}) as connection:
        wait_until(lambda: not is_connected(connection))
        wait_until(lambda: server.metric("ggplug_prompt_tokens_total"))


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"POST /v1/compl",
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
    ],
)
def test_half_a_request_is_dropped(own_server, sent):
    address = own_server(timeout=0.2).http.base_url
    with socket.create_connection((address.host, address.port), PATIENCE) as connection:
        connection.sendall(sent)
        assert connection.recv(100) == b""


def test_a_slow_reply_and_an_idle_connection_are_not_dropped(own_server):
    server = own_server(timeout=0.2)
    run = server.model._runner.program.run
    server.model._runner.program.run = lambda *arguments: time.sleep(0.5) or run(*arguments)
    with server.send({"prompt": "a", "max_tokens": 1}) as connection:
        assert connection.recv(10_000).startswith(b"HTTP/1.1 200")
        time.sleep(0.5)
        assert is_connected(connection)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigterm_does_not_wait_for_stalled_clients(tiny_model):
    with ExitStack() as owned:
        words = ("-m", tiny_model, "-t", 1, "--timeout", 600)
        process, server = owned.enter_context(serve_command(*words))
        owned.enter_context(server.send({"prompt": "a"}, missing=3))
        owned.enter_context(server.send_and_never_read(FLOOD | {"prompt": ["a"] * 64}))
        server.chat(max_tokens=1)
        process.terminate()
        assert (process.wait(2 * PATIENCE), process.stderr.read()) == (0, "")


@pytest.mark.parametrize("item", ["[]", "{}", "1", '""'])
def test_a_body_of_too_many_values_is_refused_before_it_is_parsed(server, monkeypatch, item):
    monkeypatch.setattr(body.json, "loads", lambda *_, **__: pytest.fail("it was parsed"))
    data = '{"prompt": "a", "x": [' + ",".join([item] * 2_000_000) + "]}"
    response = server.http.post("/v1/completions", content=data)
    assert response.status_code == 400
    assert "600,000 keys and values at most" in response.text


def test_brackets_inside_strings_are_not_values(server):
    data = json.dumps({"prompt": "a", "max_tokens": 1, "x": ['\\"[],' * 10**6 + "\\", "{"]})
    assert server.http.post("/v1/completions", content=data).status_code == 200


def test_large_bodies_in_hand_are_bounded_and_small_ones_still_pass(own_server, monkeypatch):
    monkeypatch.setattr(body, "MAX_HELD_BYTES", 600_000)
    bodies = body.Bodies()
    monkeypatch.setattr("ggplug.server.app.Bodies", lambda most: bodies)
    server, large = own_server(), {"prompt": "a", "max_tokens": 1, "x": " " * 500_000}
    with server.send(large, missing=1):
        wait_until(lambda: bodies._held > 500_000)
        assert server.http.post("/v1/completions", json=large).status_code == 429
        assert server.complete("a", max_tokens=1).choices
    wait_until(lambda: server.http.post("/v1/completions", json=large).status_code == 200)


def test_requests_that_wait_for_a_grammars_trial_hold_up_no_other(own_server, monkeypatch):
    server, waiting, tried = own_server(max_replies=64), threading.Event(), []
    monkeypatch.setattr(
        trial, "survives", lambda source: tried.append(source) or not waiting.wait(PATIENCE)
    )
    schema = {"type": "json_object", "schema": {"const": "never passes its trial"}}
    ask = partial(server.http.post, "/v1/completions")
    with ThreadPoolExecutor(40) as pool:
        slow = [
            pool.submit(ask, json={"prompt": "a", "response_format": schema}) for _ in range(40)
        ]
        wait_until(lambda: len(tried) == 2)
        assert ask(json={"prompt": "a", "max_tokens": 1}).status_code == 200
        assert not any(request.done() for request in slow)
        waiting.set()
    assert ({request.result().status_code for request in slow}, len(tried)) == ({400}, 2)


def test_an_offer_of_http_2_is_declined_and_the_body_is_read(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMA"}
    for prompt in ("a", "b" * 100):
        body = {"prompt": prompt, "max_tokens": 1}
        answer = server.http.post("/v1/completions", json=body, headers=offer).json()
        assert answer["usage"]["prompt_tokens"] == 1 + len(prompt)
