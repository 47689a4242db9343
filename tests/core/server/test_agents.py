"""The official clients of the protocols that agents use, each through a loop of two turns."""

import asyncio
import json
from contextlib import contextmanager

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

import ggplug
from ggplug.server.served import Served
from support.call_templates import TEMPLATES
from support.reciting_model import write_reciting_model
from support.servers import PATIENCE, serving

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
SCRIPTS = {
    "call": f"<think>\nA tool knows.\n</think>\n\nLet me look.\n{CALL}",
    "answer": "It is snowing there.",
    "json": '{"days": 2}',
    "patch": '<tool_call>\n{"name": "patch", "arguments": {"input": "+ a"}}\n</tool_call>\n',
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
QUESTION = "How is the weather in Zürich? I would like to know before I leave the house."


class Days(BaseModel):
    days: int


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its model calls the tool, and answers once it has the result. `prompts` has what it saw."""
    path = tmp_path_factory.mktemp("agents") / "reciting.gguf"
    biases = write_reciting_model(path, SCRIPTS)
    model, prompts = ggplug.load(path, threads=1, speculation="none"), []

    def choose_script(ids, logits):
        text = model.detokenize(ids, special=True)
        if text.endswith(("<|im_start|>assistant\n", "assistant\n<think></think>")):
            prompts.append(text)
            last = text.split("<|im_start|>")[-2]
            script = "answer" if "Snow" in last else next((s for s in SCRIPTS if s in last), "call")
            logits[list(biases[script])] += 20
        return logits

    defaults = {"temperature": 0, "logits_processors": [choose_script]}
    served = Served("tiny", model, {"chat_template": TEMPLATES["qwen"]}, defaults)
    with serving(model, served=served, api_keys=["key", "other"]) as client:
        client.prompts = prompts
        yield client


@contextmanager
def claude(server, key="key"):
    http = anthropic.DefaultHttpxClient(trust_env=False, timeout=PATIENCE)
    address = str(server.http.base_url)
    with anthropic.Anthropic(base_url=address, api_key=key, max_retries=0, http_client=http) as own:
        yield own.messages


def assert_second_prompt(server):
    turn = f"<|im_start|>assistant\nLet me look.{CALL}<|im_end|><|im_start|>tool\nSnow<|im_end|>"
    assert server.prompts[-1] == server.prompts[-2].replace("<|im_start|>assistant\n", turn) + (
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_client(server, streams):
    def ask(**more):
        if not streams:
            return client.create(max_tokens=99, messages=messages, **options, **more)
        with client.stream(max_tokens=99, messages=messages, **options, **more) as stream:
            return stream.get_final_message()

    messages = [{"role": "user", "content": QUESTION}]
    system = [
        {"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be kind")
    ]
    options = {
        "model": "any",
        "system": system,
        "tools": [{"name": "weather", "input_schema": CITY}],
    }
    with claude(server) as client:
        first = ask(thinking={"type": "enabled", "budget_tokens": 50})
        thought, text, call = first.content
        assert (thought.thinking, text.text) == ("A tool knows.", "Let me look.")
        assert (call.name, call.input, first.stop_reason) == (
            "weather",
            {"city": "Zürich"},
            "tool_use",
        )
        counted = client.count_tokens(messages=messages, **options).input_tokens
        assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Snow"}
        messages += [{"role": "assistant", "content": first.content}]
        messages += [{"role": "user", "content": [result]}]
        second = ask(stop_sequences=[" there"])
    assert (second.content[0].text, second.stop_reason) == ("It is snowing", "stop_sequence")
    assert second.stop_sequence == " there"
    assert second.usage.cache_read_input_tokens > counted - 32
    assert_second_prompt(server)
    assert "system\nBe kind<" in server.prompts[-1]


def test_anthropics_structured_output_and_errors(server):
    options = {"model": "any", "max_tokens": 99, "messages": [{"role": "user", "content": "json"}]}
    with claude(server) as client:
        assert client.parse(output_format=Days, **options).parsed_output == Days(days=2)
        image = {"type": "image", "source": {"type": "url", "url": "x"}}
        for content, cause in (([image], "cannot take images"), ("a" * 5000, "prompt is too long")):
            with pytest.raises(anthropic.BadRequestError, match=cause) as raised:
                client.create(**options | {"messages": [{"role": "user", "content": content}]})
            assert raised.value.body["type"] == "error"
        result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
        options |= {"system": "x-anthropic-billing-header: 1\nBe kind"}
        client.create(**options | {"messages": [{"role": "user", "content": [result]}]})
        assert "system\nBe kind<|im_end|><|im_start|>tool\n[The result has" in server.prompts[-1]
    with claude(server, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as raised:
        client.create(**options)
    assert raised.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("streams", [False, True])
def test_openais_responses(server, streams, is_stored):
    def ask(**more):
        if not streams:
            return server.openai.responses.create(**options, **more)
        with server.openai.responses.stream(**options, **more) as stream:
            events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            return stream.get_final_response()

    tools = [{"type": "function", "name": "weather", "parameters": CITY}, {"type": "web_search"}]
    options = {"model": "any", "instructions": "Be kind", "tools": tools, "store": is_stored}
    first = ask(input=QUESTION)
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == ("A tool knows.", "Let me look.")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Zürich"})
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}]
    chained = {"input": result, "previous_response_id": first.id}
    whole = {"input": [{"role": "user", "content": QUESTION}, *first.output, *result]}
    second = ask(**chained if is_stored else whole)
    assert (second.output_text, second.status) == (SCRIPTS["answer"], "completed")
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32
    assert_second_prompt(server)
    asking = server.openai.with_options(api_key="other") if is_stored else server.openai
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        asking.responses.create(model="any", **chained)


@pytest.mark.parametrize("question", [QUESTION, "patch"])
def test_responses_and_their_events_have_the_clients_types(server, question):
    tools = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]
    body = {"input": question, "tools": [*tools, {"type": "custom", "name": "patch"}]}
    options = {"headers": {"x-api-key": "key"}}
    whole = Response.model_validate(server.http.post("/responses", json=body, **options).json())
    lines = server.http.post(
        "/responses", json=body | {"stream": True}, **options
    ).text.splitlines()
    events = [TypeAdapter(ResponseStreamEvent).validate_json(line[6:]) for line in lines[1::3][-9:]]
    assert [item.type for item in events[-1].response.output] == [
        item.type for item in whole.output
    ]
    assert question != "patch" or whole.output[0].input == "+ a"


def test_responses_that_are_structured_cut_short_or_refused(server):
    responses = server.openai.responses
    assert responses.parse(model="any", input="json", text_format=Days).output_parsed.days == 2
    cut = responses.create(model="any", input="answer", max_output_tokens=1)
    assert (cut.status, cut.output[0].status) == ("incomplete", "incomplete")
    assert responses.input_tokens.count(input="answer").input_tokens == cut.usage.input_tokens
    for name, value in (("conversation", "c"), ("background", True), ("input", [{"id": "a"}])):
        with pytest.raises(openai.BadRequestError, match="not supported") as raised:
            responses.create(model="any", **{"input": "a", name: value})
        assert raised.value.param == name


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk_with_its_defaults(server, streams):
    import agents

    @agents.function_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        asked.append(city)
        return "Snow"

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=server.openai.base_url, api_key="key", http_client=http
        ) as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            agents.set_tracing_disabled(True)  # Traces would go to OpenAI.
            agent = agents.Agent("Guide", instructions="Be kind", tools=[weather])
            if not streams:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in result.stream_events():
                pass
            return result

    asked = []
    assert (asyncio.run(run()).final_output, asked) == (SCRIPTS["answer"], ["Zürich"])
