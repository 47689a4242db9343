"""Bad input, limits, clients that leave, and a device that fails."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import ggplug
from ggplug.server.body import MAX_BODY_BYTES
from ggplug.server.protocols.openai_completions import Completion
from support.servers import HELLO, Gate, wait_until

GREEDY = {"temperature": 0, "max_tokens": 12}
TOOL = {"type": "function", "function": {"name": "look"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def schema(**keywords):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": keywords}}}


def assert_error(response, status, cause):
    error = response.json()["error"]
    assert (response.status_code, error.keys()) == (status, {"message", "type", "param", "code"})
    assert cause in error["message"]


BAD_BODIES = [
    ({"prompt": [-1]}, "from 0 to 259, not -1"),
    ({"prompt": [[1], [260]]}, "from 0 to 259, not 260"),
    ({"prompt": [1.5]}, "a token id"),
    ({"prompt": ["a", {}]}, "a token id"),
    ({"prompt": []}, "empty"),
    ({"prompt": "\ud800"}, "Unicode"),
    ({"prompt": ["a"] * 17}, "16 prompts at most"),
    ({"prompt": "a", "suffix": "b"}, "cannot fill in a middle"),
    ({"prompt": "a", "logprobs": 21}, "from 0 to 20"),
    ({"messages": None}, "messages: Field required"),
    ({"messages": []}, "messages must be a list"),
    ({"messages": [{"role": "im_end", "content": "a"}]}, "one of system, developer"),
    ({"messages": [{"role": ["user"], "content": "a"}]}, "one of system, developer"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "cannot take images"),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "a call in message 1"),
    ({"messages": HELLO * 16_385}, "at most 16384"),
    ({"messages": [{"role": "user", "content": "a " * 500_000}]}, "far more tokens"),
    ({"prompt": "a " * 500_000}, "1,000,000 characters, which make far more tokens"),
    ({"messages": [{"role": "user", "content": "a " * 10**6}]}, "the limit is 1,048,576"),
    ({"prompt": "a " * 10**6}, "2,000,000 characters, and the limit is 1,048,576"),
    ({"n": 17}, "16 prompts at most"),
    ({"mirostat": 2}, "mirostat is not supported"),
    ({"samplers": ["temperature", "top_k"]}, "always apply in the order"),
    ({"grammar": "root ::= a"}, "no rule named a"),
    ({"dry_sequence_breakers": [1]}, "dry_sequence_breakers"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"top_p": 10**400}, "top_p"),
    ({"max_tokens": -2}, "max_tokens"),
    ({"stop": ["a"] * 65}, "at most 64"),
    ({"logit_bias": {"260": 1}}, "from 0 to 259"),
    ({"logit_bias": [1]}, "logit_bias"),
    ({"logit_bias": {"1": "a"}}, "logit_bias"),
    ({"stop": [1]}, "stop.0: Input should be a valid string"),
    ({"max_tokens": 1.5}, "max_tokens"),
    ({"tools": [1]}, "a tool must be"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"reasoning_effort": "<a>"}, "must be a word"),
    ({"chat_template_kwargs": {"messages": []}}, "may not be named"),
    ({"response_format": {"type": "json_schema"}}, "needs json_schema.schema"),
    (schema(type="thing"), "thing"),
    (schema(type="array", uniqueItems=True), "uniqueItems"),
    (schema(type="string", pattern="("), "cannot be enforced"),
    (schema(type="integer", minimum=2, maximum=1), "cannot be enforced"),
    (schema(**{"$ref": "#/$defs/absent"}), "absent"),
    ({"tools": [TOOL]}, "no way of calling tools"),
    ({"tools": [TOOL, TOOL]}, "same name"),
    ({"tools": [{"function": {"name": 'a"b'}}]}, "letters, digits"),
    ({"tool_choice": "required"}, "no tools"),
    ({"tool_choice": TOOL}, "not among the tools"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_bad_bodies_get_400_with_the_cause_while_another_request_goes_on(own_server, model, stream):
    server = own_server()
    gate = Gate(server.model)
    other = server.complete("a", stream=True, **GREEDY)
    for body, cause in BAD_BODIES:
        path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        data = json.dumps({"messages": HELLO, "stream": stream} | body)
        assert_error(server.http.post(path, content=data), 400, cause)
    gate.let()
    assert "".join(it.choices[0].text for it in other) == model.complete("a", **GREEDY).read()
    assert (gate.steps, server.model.status()) == (12, ggplug.Status(0, 0, 0, 8, None))


@pytest.mark.parametrize(
    ("data", "status", "cause"),
    [
        (b"", 400, "not JSON"),
        (b'{"prompt": "\xff"}', 400, "not JSON"),
        (b"[]", 400, "a JSON object"),
        (b'{"a": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "nested 64 deep"),
        (b"[" * 10**5, 400, "nested 64 deep"),
        (b"[" + b"[]," * 10**6, 400, "131,072 arrays and objects"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "8,388,608 bytes"),
        ([b" " * MAX_BODY_BYTES, b" "], 413, "8,388,608 bytes"),
    ],
    ids=["empty", "not UTF-8", "a list", "deep", "very deep", "wide", "large", "large in chunks"],
)
def test_bodies_that_are_not_read(server, data, status, cause):
    assert_error(server.http.post("/v1/completions", content=data), status, cause)


def test_checking_a_long_body_holds_up_no_other_request(server, monkeypatch):
    parse, answers = Completion.parse, []

    def parse_beside_another(data):
        answers.append(server.http.get("/health").status_code)
        return parse(data)

    monkeypatch.setattr(Completion, "parse", parse_beside_another)
    server.complete("a", {"metadata": [[]] * 20_000}, max_tokens=0)
    assert answers == [200]


def test_wrong_routes_get_errors_of_the_same_shape(server):
    assert_error(server.http.post("/v1/moderations"), 404, "POST /v1/moderations")
    assert_error(server.http.post("/chat"), 404, ", /v1/chat/completions, ")
    assert_error(server.http.get("/v1/completions"), 405, "GET /v1/completions")


def test_the_key_guards_all_but_health(own_server):
    server = own_server(api_keys=["secret"])
    with pytest.raises(openai.AuthenticationError):
        server.chat()
    for path in ("/v1/models", "/v1/models/tiny", "/metrics"):
        assert_error(server.http.get(path), 401, "API key")
    odd = {"Authorization": "Bearer é".encode()}
    assert_error(server.http.post("/v1/completions", headers=odd), 401, "API key")
    assert server.http.get("/health").json() == {"status": "ok"}
    assert server.http.head("/health").status_code == 200
    server.openai.api_key = "secret"
    assert server.chat(**GREEDY).usage.completion_tokens == 12


def test_a_full_queue_gives_429_until_there_is_room(own_server):
    server = own_server(max_replies=2)
    gate = Gate(server.model)
    streams = [server.chat(stream=True, **GREEDY) for _ in range(2)]
    with pytest.raises(openai.RateLimitError, match="full, at 2 replies"):
        server.chat()
    gate.let()
    assert [list(it)[-1].choices[0].finish_reason for it in streams] == ["length"] * 2
    assert len(server.complete(["a", "b"], **GREEDY).choices) == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [2, 6], ids=["in prefill", "in decode"])
def test_a_client_that_leaves_frees_its_pages_within_a_step(own_server, steps, stream):
    server = own_server()
    gate, status = Gate(server.model), server.model.status
    gate.let(steps - 1)
    with server.send({"prompt": [97] * 100, "stream": stream}):
        wait_until(lambda: gate.steps == steps)
        assert status().pages_in_use == min(steps, 4)
    wait_until(lambda: status() == ggplug.Status(0, 0, 0, 8, None))
    gate.let()
    server.complete("b", max_tokens=1)
    assert gate.steps == steps + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_queue_costs_no_step(own_server, stream):
    server = own_server()
    gate, status = Gate(server.model), server.model.status
    first = server.complete("a", stream=True, **GREEDY)
    wait_until(lambda: gate.steps)
    with server.send({"prompt": "b", "stream": stream}):
        wait_until(lambda: status().waiting)
    wait_until(lambda: not status().waiting)
    gate.let()
    assert (len(list(first)), gate.steps, status().pages_in_use) == (13, 12, 0)


def test_a_client_that_leaves_in_the_middle_of_its_body_is_no_fault(own_server, caplog):
    server = own_server()
    server.send({"prompt": "a"}, missing=3).close()
    wait_until(lambda: server.metric('ggplug_errors_total{status="400"}'))
    assert not caplog.records


def test_a_lost_device_fails_its_requests_and_turns_health_red(own_server):
    def lose(*_):
        raise ggplug.DeviceLost("the card fell off the bus")

    server = own_server()
    server.model._runner.program.run = lose
    gate = Gate(server.model)
    with ThreadPoolExecutor(1) as pool:
        streamed, whole = server.chat(stream=True), pool.submit(server.chat)
        wait_until(lambda: gate.steps and server.model.status().waiting)
        assert server.http.get("/health").status_code == 200
        gate.let()
        with pytest.raises(openai.APIError, match="fell off"):
            list(streamed)
        assert (whole.exception().status_code, whole.exception().code) == (503, "device_lost")
    assert_error(server.http.get("/health"), 503, "fell off")
    assert_error(server.http.post("/v1/completions", json={"prompt": "a"}), 503, "fell off")


def test_a_fault_of_ours_is_a_500_that_gives_nothing_away(own_server, monkeypatch):
    server = own_server()
    with monkeypatch.context() as patch:
        patch.setattr(server.model._runner.program, "run", lambda *_: {}["private"])
        response = server.http.post("/v1/completions", json={"prompt": "a"})
    assert_error(response, 500, "its log has the cause")
    assert "private" not in response.text
    assert server.chat(**GREEDY).choices[0].finish_reason == "length"
