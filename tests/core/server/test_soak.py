import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from random import Random

import pytest

from ggplug.server.body import MAX_BODY_BYTES, MAX_CONTAINERS, MAX_VALUES
from support.servers import PATIENCE, serve_command, wait_until
from support.tiny_model import only, write_tiny_model

REQUESTS, ROUNDS, CLIENTS, VARIANTS = 2000, 4, 12, 150
SWITCHING_REQUESTS, SWITCHING_LOG = 800, {"device:", "loaded", "unloaded"}
KINDS = ["whole", "streamed", "chat", "schema", "leaves", "bad"]
# One request in a hundred is of each of these.
RUDE = ["never reads", "half", "largest"]
LARGEST = [
    {"prompt": " " * (MAX_BODY_BYTES - 20)},
    {"prompt": "a", "max_tokens": 0, "x": [[]] * (MAX_CONTAINERS - 9)},
    {"prompt": "a", "max_tokens": 0, "x": [0.5] * (MAX_VALUES - 9)},
]
GAUGES = ["replies_running", "replies_waiting", "pages_in_use"]
SCHEMA = {"type": "string", "maxLength": 9}


def question(variant):
    """Prompts that share starts of many lengths, and that together outgrow the cache."""
    random = Random(variant)
    start = "".join(Random(variant % 3).choices("abcdefgh ", k=random.randrange(120)))
    return f"{start}{variant}", {"seed": variant, "max_tokens": random.randrange(12, 40)}


@pytest.fixture(autouse=True)
def exact_memory(monkeypatch):
    # Otherwise glibc keeps some freed megabytes for each thread, from when it first needs them.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    # Python's own arenas creep up for minutes towards the 25 MB that the largest body takes.
    monkeypatch.setenv("PYTHONMALLOC", "malloc")


@pytest.fixture
def server(tiny_model):
    words = ("-m", tiny_model, "-dev", "cpu", "-t", 1, "-c", 384, "-np", 8, "--max-queue", 56)
    with serve_command(*words, "--timeout", 2) as (process, client):
        yield client
        process.terminate()
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")


@pytest.mark.slow
def test_mixed_requests_are_neither_lost_nor_crossed_and_leave_nothing(server, model):
    @cache
    def alone(kind, variant):
        prompt, options = question(variant)
        if kind == "chat":
            return model.chat([{"role": "user", "content": prompt}], **options).read()
        schema = SCHEMA if kind == "schema" else None
        return model.complete(prompt, json_schema=schema, **options).read()

    def ask(kind, variant):
        prompt, options = question(variant)
        if kind == "chat":
            messages = [{"role": "user", "content": prompt}]
            return server.chat(messages, **options).choices[0].message.content
        if kind == "streamed":
            chunks = server.complete(prompt, stream=True, **options)
            return "".join(it.choices[0].text for it in chunks)
        if kind == "leaves":
            body = {"prompt": prompt, "stream": variant % 2 == 0}
            with server.send(body, missing=variant % 5 == 0) as connection:
                for _ in range(variant % 3 if body["stream"] and variant % 5 else 0):
                    connection.recv(1000)
            return None
        if kind == "never reads":
            stalled.append(server.send_and_never_read({"prompt": prompt, "logprobs": 20}))
            return None
        if kind == "half":
            stalled.append(server.send({"prompt": prompt}, missing=1))
            return None
        if kind == "largest":
            status = server.http.post("/v1/completions", json=LARGEST[variant % 3]).status_code
            assert status == (200 if variant % 3 else 400)
            return None
        if kind == "bad":
            bad = [{"prompt": [prompt, [-1]]}, {"prompt": prompt * 400}, {"prompt": prompt, "n": 0}]
            data = json.dumps(bad[variant % 3])[: -1 if variant % 4 == 0 else None]
            assert server.http.post("/v1/completions", content=data).status_code == 400
            return None
        wanted = {"response_format": {"type": "json_object", "schema": SCHEMA}}
        extra = wanted if kind == "schema" else None
        return server.complete(prompt, extra, **options).choices[0].text

    random, resident, answered, stalled = Random(0), [], Counter(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(ROUNDS):
            kinds = random.choices(
                KINDS + RUDE, [16] * len(KINDS) + [1] * len(RUDE), k=REQUESTS // ROUNDS
            )
            variants = random.choices(range(VARIANTS), k=len(kinds))
            texts = list(pool.map(ask, kinds, variants))
            for kind, variant, text in zip(kinds, variants, texts, strict=True):
                assert text == (alone(kind, variant) if kind in KINDS[:4] else None)
                answered[kind in KINDS[:4]] += 1
                answered["400"] += kind in ("bad", "half")
            wait_until(lambda: not any(server.metric(f"ggplug_{it}") for it in GAUGES))
            wait_until(
                lambda: server.metric('ggplug_errors_total{status="400"}') >= answered["400"]
            )
            resident.append(server.metric("process_resident_memory_bytes"))

    print(f"{answered[True]} answered; resident bytes after each round: {resident}")
    assert answered[True] > REQUESTS // 2
    assert server.metric('ggplug_replies_total{finish_reason="unfinished"}') > 100
    # Neither a place in the queue nor a page has gone missing.
    assert len(server.complete(["a"] * 64, max_tokens=1).choices) == 64
    assert server.complete([97] * 383).choices[0].finish_reason == "length"
    for connection in stalled:
        connection.close()
    assert 0 < resident[-1] < resident[1] * 1.03


@pytest.mark.slow
def test_switching_among_three_models_loses_no_request_and_no_memory(tmp_path):
    def ask(name, kind, length):
        body = {"model": name, "prompt": "x", "max_tokens": length}
        if kind == "leaves":
            server.send(body | {"stream": True}).close()
            return name * length
        answer = server.http.post("/v1/completions", json=body | {"stream": kind == "streamed"})
        parts = answer.text.split("data: ")[1:-1] if kind == "streamed" else [answer.text]
        return "".join(json.loads(part)["choices"][0]["text"] for part in parts)

    def total(metric):
        return sum(server.metric(f'ggplug_{metric}{{model="{name}"}}') for name in "abc")

    for name in "abc":  # Each writes only its own name.
        write_tiny_model(tmp_path / f"{name}.gguf", tensors=only(ord(name)))
    words = ("--models-dir", tmp_path, "--models-max", 2, "-dev", "cpu", "-t", 1)
    random, resident = Random(0), []
    with ThreadPoolExecutor(CLIENTS + 1) as pool, serve_command(*words) as (process, server):
        log = pool.submit(process.stderr.read)
        for _ in range(ROUNDS):
            names = random.choices("abc", k=(count := SWITCHING_REQUESTS // ROUNDS))
            kinds = random.choices(["whole", "streamed", "leaves"], [5, 5, 1], k=count)
            lengths = random.choices(range(1, 20), k=count)
            texts = list(pool.map(ask, names, kinds, lengths))
            assert texts == [name * length for name, length in zip(names, lengths, strict=True)]
            wait_until(lambda: not any(map(total, GAUGES)))
            assert total("model_loaded") <= 2
            resident.append(server.metric("process_resident_memory_bytes"))
        loads = total("model_loads")
        process.terminate()
        assert process.wait(PATIENCE) == 0
    print(f"{loads:.0f} loads; resident bytes after each round: {resident}")
    assert loads > SWITCHING_REQUESTS // 20
    assert {line.split()[0] for line in log.result().splitlines()} <= SWITCHING_LOG
    assert 0 < resident[-1] < resident[1] * 1.03
