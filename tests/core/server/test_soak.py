import gc
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from random import Random

import psutil
import pytest

import ggplug
from support.servers import wait_until

REQUESTS, ROUNDS, CLIENTS, VARIANTS = 2000, 4, 12, 150
KINDS = ["whole", "streamed", "chat", "schema", "leaves", "bad"]
SCHEMA = {"type": "string", "maxLength": 9}


def question(variant):
    """Prompts that share starts of many lengths, and that together outgrow the cache."""
    random = Random(variant)
    start = "".join(Random(variant % 3).choices("abcdefgh ", k=random.randrange(120)))
    return f"{start}{variant}", {"seed": variant, "max_tokens": random.randrange(12, 40)}


@pytest.mark.slow
def test_mixed_requests_are_neither_lost_nor_crossed_and_leave_nothing(
    own_server, model, tiny_model
):
    loaded = ggplug.load(tiny_model, device="cpu", threads=1, context=384, sequences=8)
    server = own_server(loaded, max_replies=64)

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
        if kind == "bad":
            bad = [{"prompt": [prompt, [-1]]}, {"prompt": prompt * 400}, {"prompt": prompt, "n": 2}]
            data = json.dumps(bad[variant % 3])[: -1 if variant % 4 == 0 else None]
            assert server.http.post("/v1/completions", content=data).status_code == 400
            return None
        wanted = {"response_format": {"type": "json_object", "schema": SCHEMA}}
        extra = wanted if kind == "schema" else None
        return server.complete(prompt, extra, **options).choices[0].text

    random, resident, answered = Random(0), [], Counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(ROUNDS):
            kinds = random.choices(KINDS, k=REQUESTS // ROUNDS)
            variants = random.choices(range(VARIANTS), k=len(kinds))
            texts = list(pool.map(ask, kinds, variants))
            for kind, variant, text in zip(kinds, variants, texts, strict=True):
                assert text == (alone(kind, variant) if kind in KINDS[:4] else None)
                answered[kind in KINDS[:4]] += 1
            wait_until(lambda: loaded.status() == ggplug.Status(0, 0, 0, 12, None))
            gc.collect()
            resident.append((psutil.Process().memory_info().rss, len(gc.get_objects())))

    print(f"answered {answered[True]}; resident bytes and objects after each round: {resident}")
    assert answered[True] > REQUESTS // 2
    assert server.metric('ggplug_replies_total{finish_reason="unfinished"}') > 100
    assert len(server.complete(["a"] * 64, max_tokens=1).choices) == 64
    assert server.complete([97] * 383).choices[0].finish_reason == "length"
    (first_bytes, first_objects), (last_bytes, last_objects) = resident[1], resident[-1]
    assert last_bytes - first_bytes < 4 << 20
    assert last_objects - first_objects < REQUESTS // 2
