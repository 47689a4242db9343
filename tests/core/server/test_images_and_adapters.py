"""Images in all three protocols, and each request's choice of adapters."""

import io
import socket
from base64 import b64encode

import anthropic
import openai
import pytest
from PIL import Image

import ggplug
from support.seeded_towers import asking, data_url, seeded_picture
from support.servers import serving
from support.tiny_model import write_adapter

PICTURES = seeded_picture(70, 41), seeded_picture(30, 30, seed=1)
URLS = [*map(data_url, PICTURES)]


@pytest.fixture(scope="module")
def seeing(tiny_vision):
    with serving(ggplug.load(tiny_vision[0], mmproj=tiny_vision[1], device="cpu")) as client:
        yield client


def test_the_three_protocols_show_the_model_the_same(seeing):
    message, greedy = asking(*PICTURES, "What?"), {"model": "any", "temperature": 0}
    reply = seeing.model.chat([message], temperature=0, max_tokens=6)
    expected = reply.read(), reply.prompt_tokens
    assert seeing.model.chat([asking("What?")], temperature=0, max_tokens=6).read() != reply.text

    chat = seeing.chat([message], temperature=0, max_tokens=6)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == expected

    parts = [{"type": "input_image", "image_url": url} for url in URLS]
    given = [{"role": "user", "content": [*parts, {"type": "input_text", "text": "What?"}]}]
    response = seeing.openai.responses.create(input=given, max_output_tokens=6, **greedy)
    assert (response.output_text, response.usage.input_tokens) == expected

    source = {"type": "base64", "media_type": "image/png"}
    blocks = [{"type": "image", "source": source | {"data": url.split(",")[1]}} for url in URLS]
    given = [{"role": "user", "content": [*blocks, {"type": "text", "text": "What?"}]}]
    with anthropic.Anthropic(base_url=str(seeing.http.base_url), api_key="key") as client:
        body = {"model": "any", "messages": given}
        answer = client.messages.create(max_tokens=6, extra_body={"temperature": 0}, **body)
        assert (
            answer.content[0].text,
            client.messages.count_tokens(**body).input_tokens,
        ) == expected
    assert seeing.http.get("/props").json()["modalities"]["vision"]


def huge():
    Image.new("1", (20_000, 20_000)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"


def test_nothing_is_fetched_or_opened_and_a_bad_image_gets_400(seeing, tmp_path):
    PICTURES[0].save(path := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for url, cause in (
            (f"http://127.0.0.1:{bait.getsockname()[1]}/a.png", "no URL is fetched"),
            (path.as_uri(), "no URL is fetched"),
            (str(path), "no URL is fetched"),
            (URLS[0][:2000], "damaged|cut short|truncated"),
            ("data:image/png;base64,AAAA", "image 2"),
            (huge(), "pixels"),
        ):
            message = asking(PICTURES[0])
            message["content"].append({"type": "image_url", "image_url": {"url": url}})
            with pytest.raises(openai.BadRequestError, match=cause):
                seeing.chat([message])
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_request_or_a_client_chooses_its_adapters(own_server, tiny_model, tmp_path):
    adapters = [write_adapter(tiny_model, tmp_path / f"{seed}.gguf", seed) for seed in (0, 1)]
    server = own_server(ggplug.load(tiny_model, lora=adapters), api_keys=("key", "other"))

    def text(key="key", **fields):
        body = {"prompt": "Hello", "temperature": 0, "max_tokens": 12, **fields}
        answer = server.http.post("/v1/completions", json=body, headers={"x-api-key": key})
        return answer.json()["choices"][0]["text"] if answer.is_success else answer.status_code

    both, second = (
        server.model.complete("Hello", temperature=0, max_tokens=12, lora=lora).read()
        for lora in (None, {1: 0.5})
    )
    chosen, headers = [{"id": 1, "scale": 0.5}], {"x-api-key": "key"}
    assert (text(), text(lora=chosen), text(lora=[{"id": 2, "scale": 1}])) == (both, second, 400)
    assert both != second
    server.http.post("/lora-adapters", json=chosen, headers=headers).raise_for_status()
    assert (text(), text("other")) == (second, both)
    listed = server.http.get("/lora-adapters", headers=headers).json()
    assert [(own["path"], own["scale"]) for own in listed] == [("0.gguf", 0), ("1.gguf", 0.5)]
