"""A server of the models in a folder, which `ggplug serve`'s own flags set up."""

import asyncio
import gc
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ggplug.cli import options, serve
from ggplug.cli.parser import Parser
from ggplug.cli.served_models import served_models
from ggplug.engine.startup import Settings, plan_model
from ggplug.formats.gguf_reader import read_gguf
from ggplug.scheduler.pool import DevicePool
from ggplug.server.models import Models, Offer
from ggplug.server.protocols.exchange import Exchange
from support.capped_backends import machine
from support.safetensors_folder import save_folder
from support.servers import HELLO, PATIENCE, Gate, serving_models, wait_until
from support.tiny_model import only, write_adapter, write_tiny_model


@pytest.fixture(scope="module")
def letters(tmp_path_factory, tiny_encoder, tiny_reranker):
    """Each of the models a, b and c writes only its own name."""
    folder = tmp_path_factory.mktemp("letters")
    for name in "abc":
        write_tiny_model(folder / f"{name}.gguf", tensors=only(ord(name)))
    for path in (tiny_encoder, tiny_reranker):
        shutil.copy(path, folder)
    write_adapter(folder / "a.gguf", folder / "adapter.gguf")
    (folder / "broken.gguf").write_bytes((folder / "a.gguf").read_bytes()[:9000])
    return folder


@pytest.fixture
def start(letters):
    with ExitStack() as stack:

        def started(*words, source=("--models-dir", letters), device="cpu", **settings):
            serve.add_arguments(parser := Parser())
            usual = ["-dev", device, "-t", 1, "-ub", 32, "--spec-type", "none"]
            models = served_models(parser.parse_args(map(str, [*source, *usual, *words])))
            return stack.enter_context(serving_models(models, **settings))

        yield started


def post(server, name, path="/v1/completions", **body):
    return server.http.post(path, json={"model": name, "prompt": "x", "max_tokens": 3} | body)


def text(server, name, **body):
    return post(server, name, **body).json()["choices"][0]["text"]


def statuses(server):
    cards = server.http.get("/v1/models").json()["data"]
    return {card["id"]: card["status"]["value"] for card in cards}


def loaded(server):
    return [name for name, status in statuses(server).items() if status == "loaded"]


def held(server, name):
    """Loads the model, and holds its steps from then on."""
    assert post(server, name, "/models/load").json() == {"success": True}
    return Gate(server.models.find(name).served.model)


def test_a_request_loads_its_model_and_the_least_recently_used_makes_room(start):
    server = start("--models-max", 2)
    assert statuses(server) == dict.fromkeys(
        ["a", "b", "broken", "c", "encoder", "reranker"], "unloaded"
    )
    assert [text(server, name) for name in "aba"] == ["aaa", "bbb", "aaa"]
    tokenizer = weakref.ref(server.models.find("b").served.model._tokenizer)
    assert server.http.get("/props?model=b").json()["model_alias"] == "b"  # This is no use of it.
    assert (text(server, "c"), loaded(server)) == ("ccc", ["a", "c"])
    gc.collect()
    assert tokenizer() is None
    assert post(server, "a", "/models/unload").json() == {"success": True}
    assert loaded(server) == ["c"]


def test_every_protocol_goes_by_the_model_and_counts_outlast_it(start):
    server = start("--models-max", 1, api_keys=["key", "other"])
    assert post(server, "a").status_code == post(server, "a", "/models/load").status_code == 401
    server.http.headers["x-api-key"] = "key"
    assert loaded(server) == []
    first = server.openai.responses.create(model="a", input="Hi", max_output_tokens=3)
    second = {"input": "Hi", "previous_response_id": first.id, "prompt": None}
    answer = post(server, "b", "/v1/responses", **second).json()
    assert (first.output_text, answer["output"][0]["content"][0]["text"]) == ("aaa", "bbb")
    assert answer["usage"]["input_tokens"] > 2 * first.usage.input_tokens
    theirs = {"json": second | {"model": "b"}, "headers": {"x-api-key": "other"}}
    assert server.http.post("/v1/responses", **theirs).status_code == 400
    answer = post(server, "c", "/v1/messages", messages=HELLO).json()
    assert (answer["model"], answer["content"][0]["text"]) == ("c", "ccc")
    assert post(server, "a", "/completion").json()["content"] == "aaa"
    assert len(server.openai.embeddings.create(model="encoder", input="a").data[0].embedding) == 64
    assert post(server, "reranker", "/v1/rerank", query="a", documents=["b"]).json()["results"]
    tokens = [post(server, name, "/tokenize", content="a").json() for name in ("a", "encoder")]
    assert tokens == [{"tokens": [97]}, {"tokens": [68]}]
    assert server.http.get("/lora-adapters?model=b").json() == []

    assert server.metric('ggplug_completion_tokens_total{model="a"}') == 6
    assert server.metric('ggplug_model_loads{model="a"}') == 3
    assert "\nggplug_completion_tokens_total 3.0\n" in server.http.get("/metrics?model=c").text
    assert loaded(server) == ["b"]


def test_the_list_tells_encoders_before_they_are_loaded(start):
    cards = start().http.get("/v1/models").json()["data"]
    encoders = [own for own in cards if own["architecture"]["output_modalities"] != ["text"]]
    assert [card["id"] for card in encoders] == ["encoder", "reranker"]


def test_only_a_listed_model_can_be_named(start, letters, tiny_model):
    server = start()
    for name in (str(tiny_model), str(letters / "a.gguf"), "../a", "a.gguf", "adapter", "o/m:Q8_0"):
        answers = post(server, name), server.http.get("/props", params={"model": name})
        assert {answer.json()["error"]["code"] for answer in answers} == {"model_not_found"}
    assert {post(server, name).status_code for name in (None, "", ["a"], 1)} == {400}
    assert post(server, "d", "/v1/messages", messages=HELLO).json()["type"] == "error"
    assert loaded(server) == []


def test_autoload_can_be_turned_off_for_a_request_or_for_the_server(start):
    server, manual = start(), start("--no-models-autoload")
    for answer in (server.http.get("/props?model=a&autoload=false"), post(manual, "a")):
        assert (answer.status_code, answer.json()["error"]["code"]) == (400, "model_not_loaded")
    assert loaded(server) == loaded(manual) == []
    assert server.http.get("/props").json()["role"] == "router"
    assert server.http.get("/props?model=a").json()["total_slots"] == 8
    assert post(manual, "b", "/v1/completions?autoload=true").status_code == 200
    assert (text(manual, "b"), loaded(server)) == ("bbb", ["a"])


def test_a_reply_is_never_cut_and_a_busy_model_cannot_starve_another(start):
    server = start("--models-max", 1)
    gate = held(server, "a")
    with ThreadPoolExecutor(5) as pool:
        asked = [pool.submit(text, server, "a", max_tokens=40)]
        wait_until(lambda: gate.steps)
        asked += [pool.submit(text, server, "b")]
        wait_until(lambda: server.models._making_room)
        asked += [pool.submit(text, server, name) for name in "ab"]
        failing = pool.submit(post, server, "broken")
        wait_until(lambda: sum(len(own.waiters) for own in server.models.listed.values()) == 4)
        assert [statuses(server)[name] for name in "abc"] == ["loaded", "loading", "unloaded"]
        gate.let()
        assert [each.result() for each in asked] == ["a" * 40, "bbb", "aaa", "bbb"]
    assert failing.result().status_code == 500
    assert [server.models.find(name).loads for name in "ab"] == [2, 1]


def test_a_slow_reader_gets_all_of_a_reply_whose_model_has_left(start, monkeypatch):
    server, deltas = start("--models-max", 1), Exchange.deltas
    entry = server.models.find("a")

    async def late(self, reply):
        while self.served.name == "a" and not server.models.find("b").served:
            await asyncio.sleep(0.002)
        async for delta in deltas(self, reply):
            yield delta

    monkeypatch.setattr(Exchange, "deltas", late)
    with ThreadPoolExecutor(2) as pool:
        whole = pool.submit(text, server, "a", echo=True, logprobs=1)
        streamed = pool.submit(post, server, "a", "/completion", stream=True)
        wait_until(lambda: len(entry.holds) == 2)
        assert (text(server, "b"), whole.result()) == ("bbb", "xaaa")
    assert '"tokens_predicted": 3' in streamed.result().text


def test_without_autoload_a_request_cannot_bring_back_a_model_that_is_leaving(start):
    server = start("--no-models-autoload")
    gate = held(server, "a")
    with ThreadPoolExecutor(3) as pool:
        running = pool.submit(text, server, "a")
        wait_until(lambda: gate.steps)
        unloading = pool.submit(post, server, "a", "/models/unload")
        wait_until(lambda: server.models.find("a").unloaded)
        late = pool.submit(post, server, "a")
        wait_until(lambda: late.done() or server.models.find("a").waiters)
        gate.let()
        assert (running.result(), unloading.result().status_code) == ("aaa", 200)
    assert (late.result().status_code, loaded(server)) == (400, [])


def test_requests_that_come_during_a_listing_share_the_next(monkeypatch):
    listings, arrived, find = [], [], Models.find

    def offers():
        listings.append(None)
        wait_until(lambda: len(listings) != 2 or len(arrived) == 6)
        return []

    monkeypatch.setattr(Models, "find", lambda *given: arrived.append(None) or find(*given))
    with serving_models(Models(offers)) as server, ThreadPoolExecutor(6) as pool:
        assert {*pool.map(lambda name: post(server, name).status_code, "uvwxyz")} == {404}
    assert len(listings) <= 3


def test_closing_does_not_wait_out_a_long_load(monkeypatch):
    began, may_end, has_ended = (threading.Event() for _ in range(3))

    def convert():
        began.set()
        may_end.wait(PATIENCE)
        has_ended.set()

    monkeypatch.setattr("ggplug.server.models._CLOSING_SECONDS", 0.01)
    with Models(lambda: [Offer("a", ExitStack, check=convert)]) as models:
        models.hold(models.find("a"))
        began.wait(PATIENCE)
    assert not has_ended.is_set()
    may_end.set()


def test_those_who_wait_for_a_model_are_bounded_and_may_leave(start):
    server = start("--models-max", 1, max_replies=2)
    gate = held(server, "a")
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(text, server, "a")
        wait_until(lambda: gate.steps)
        with server.send({"model": "b", "prompt": "x"}):
            wait_until(lambda: statuses(server)["b"] == "loading")
            assert post(server, "c").status_code == 429
        wait_until(lambda: statuses(server)["b"] == "unloaded")
        unloading = pool.submit(post, server, "a", "/models/unload")
        wait_until(lambda: server.models.find("a").unloaded)
        gate.let()
        assert (running.result(), unloading.result().status_code) == ("aaa", 200)
    assert (loaded(server), server.models.find("b").loads) == ([], 0)


def test_a_failed_load_is_explained_and_unloads_nothing(start, letters):
    server = start("--models-max", 1)
    assert text(server, "a") == "aaa"
    error = post(server, "broken").json()["error"]
    assert error["code"] == "model_load_failed"
    assert error["message"].startswith("broken failed to load: broken.gguf: the file is cut short")
    status = server.http.get("/v1/models/broken").json()["status"]
    assert (status, loaded(server)) == ({"value": "unloaded", "failed": True}, ["a"])


def test_a_failed_load_shows_no_folder(start, letters, tmp_path, monkeypatch):
    alone = shutil.copy(letters / "a.gguf", tmp_path / "a.gguf")
    server = start("--sleep-idle-seconds", 0.01, source=("-m", alone))
    wait_until(lambda: statuses(server) == {"a": "sleeping"})
    alone.unlink()
    assert post(server, "a").json()["error"]["message"] == "a failed to load: the log has the cause"

    (tmp_path / "models").mkdir()
    save_folder(tmp_path / "models/weights")
    (tmp_path / "cache").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shown = post(start(source=("--models-dir", tmp_path / "models")), "weights")
    message = shown.json()["error"]["message"]
    assert "Not a directory" in message
    assert str(tmp_path) not in message


def test_memory_makes_room_too_but_not_for_a_model_that_cannot_fit(start, letters, monkeypatch):
    settings = Settings(micro_batch=32, sequences=8, speculation="none")
    with DevicePool(machine()) as pool:
        plan = plan_model(read_gguf(letters / "a.gguf"), settings, pool).fit.plan
    size = plan.shares["host"].nbytes
    monkeypatch.setattr(options, "catalog", lambda _: machine(host=size * 5 // 2))
    server = start("--models-max", 0, device="host")
    assert [text(server, name) for name in "abac"] == ["aaa", "bbb", "aaa", "ccc"]
    assert loaded(server) == ["a", "c"]
    assert server.models.find("c").served.model.context == 256

    wide = {f"blk.0.ffn_{name}.weight": [[0] * 64] * 2**13 for name in ("up", "gate")}
    wide["blk.0.ffn_down.weight"] = [[0] * 2**13] * 64
    lengths = {"llama.feed_forward_length": 2**13, "llama.block_count": 1}
    second = dict.fromkeys(name for name in read_gguf(letters / "a.gguf").weights if ".1." in name)
    large = write_tiny_model(letters / "large.gguf", lengths, wide | second)
    try:
        assert "the model needs" in post(server, "large").json()["error"]["message"]
    finally:
        large.unlink()
    assert loaded(server) == ["a", "c"]


def test_files_that_come_change_and_go_are_noticed(start, letters, tmp_path):
    server = start(source=("--models-dir", tmp_path))
    assert statuses(server) == {}
    for name in "ab":
        shutil.copy(letters / f"{name}.gguf", tmp_path / "new")
        (tmp_path / "new").replace(tmp_path / "m.gguf")
        assert (list(statuses(server)), text(server, "m")) == (["m"], name * 3)
    post(server, "m", "/models/unload")
    (tmp_path / "m").mkdir()
    moved = (tmp_path / "m.gguf").replace(tmp_path / "m/moved.gguf")
    assert text(server, "m") == "bbb"
    entry = server.models.find("m")
    moved.unlink()
    assert (statuses(server), post(server, "m").status_code) == ({}, 404)
    wait_until(lambda: not entry.served)


def test_a_projector_goes_with_its_model(start, tiny_vision, tmp_path):
    (folder := tmp_path / "seeing").mkdir()
    for source, name in zip(tiny_vision, ("m-Q8_0.gguf", "mmproj-F16.gguf"), strict=True):
        shutil.copy(source, folder / name)
    server = start(source=("--models-dir", tmp_path))
    (card,) = server.http.get("/v1/models").json()["data"]
    assert card["architecture"]["input_modalities"] == ["text", "image"]
    assert server.http.get("/props?model=seeing").json()["modalities"]["vision"]


@pytest.mark.parametrize("is_alone", [True, False])
def test_an_idle_model_sleeps_until_a_request_needs_it(start, letters, is_alone):
    source = ("-m", letters / "a.gguf") if is_alone else ("--models-dir", letters)
    server = start("--sleep-idle-seconds", 0.05, "--no-models-autoload", source=source)
    if not is_alone:
        post(server, "a", "/models/load")
    wait_until(lambda: server.http.get("/props?model=a").json()["is_sleeping"])
    for path in ("/health", "/metrics"):
        assert server.http.get(path).status_code == 200
    assert (statuses(server)["a"], server.models.find("a").loads) == ("sleeping", 1)
    assert text(server, "any" if is_alone else "a") == "aaa"
