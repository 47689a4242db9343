"""Chats with images agree with transformers and llama.cpp, and share only what is the same."""

import json
from functools import cache

import pytest
from PIL import Image, ImageDraw

import ggplug
from ggplug.engine.tower import Tower
from ggplug.vision.pictures import read_picture
from support.llama_programs import llama_server
from support.seeded_towers import (
    FAMILIES,
    IMAGE,
    asking,
    chat_files,
    data_url,
    processed,
    seeded_picture,
    token_types,
)

FIRST, SECOND = seeded_picture(70, 41), seeded_picture(23, 50, seed=1)
CHAT = [asking("Here is one, ", FIRST, " and here is another: ", SECOND, " How do they differ?")]
# The seeded models must not write the marks of images, or of sound.
GREEDY = {"temperature": 0, "max_tokens": 6, "logit_bias": dict.fromkeys(range(254, 260), -100)}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "gemma4-large": ("gemma4", {"use_bidirectional_attention": "vision"}),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @cache
    def make(name):
        family, text = VARIANTS[name]
        return chat_files(family, tmp_path_factory.mktemp(name), text=text)

    return make


def load(files, name, **settings):
    _, path, projector = files(name)
    exact = {"device": "cpu", "cache_type_k": "f32", "cache_type_v": "f32", "context": 1024}
    return ggplug.load(path, **{"mmproj": projector} | exact | settings)


def scored(model, messages=CHAT, **options):
    reply = model.chat(messages, logprobs=0, **GREEDY | options)
    reply.read()
    return reply, [logprob.value for logprob in reply.logprobs]


@pytest.mark.parametrize("name", VARIANTS)
def test_seeded_models_match(files, name, host_device):
    import torch

    (theirs, path, _), family = files(name), VARIANTS[name][0]
    for micro_batch in (512, 7):
        with load(files, name, device=host_device, micro_batch=micro_batch) as model:
            reply, values = scored(model)
            prompt = model.chat_prompt(CHAT)
            assert reply.prompt == prompt
        # Gemma 3's placeholder is its opening mark, and not the id of its rows.
        rows = reply._generation.sequence.tokens[:-1]
        ids = [IMAGE if token < 0 else token for token in rows]
        pixels = processed(family, path.parent, [FIRST, SECOND])
        with torch.no_grad():
            logits = theirs(torch.tensor([ids]), **pixels, **token_types(family, ids)).logits[0]
        expected = logits[len(prompt) - 1 :].log_softmax(1)[range(len(values)), reply.tokens]
        assert values == pytest.approx(expected.tolist(), abs=2e-3)


# For Gemma 4's images, conda-forge's llama.cpp differs from transformers.
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"])
def test_llama_cpp_agrees_on_the_converted_files(name, tmp_path, monkeypatch):
    """Neither the picture nor Qwen's table of positions is resized, since the filters differ."""
    vision = {"num_position_embeddings": 64} if "qwen" in name else {}
    _, path, projector = made = chat_files(name, tmp_path, vision=vision)
    picture = seeded_picture(32, 32)
    with load(lambda _: made, name) as model:
        reply, values = scored(model, [asking("See: ", picture, " What?")], max_tokens=1)
    monkeypatch.setenv("LLAMA_MEDIA_MARKER", "<picture>")
    gap = "\n\n" * (name == "gemma3")
    prompt = {
        "prompt_string": f"user: See: {gap}<picture>{gap} What?;assistant: ",
        "multimodal_data": [data_url(picture).partition(",")[2]],
    }
    bounds = ("--image-min-tokens", 16, "--image-max-tokens", 16, "--no-warmup")
    exact = ("-ctk", "f32", "-ctv", "f32", "-c", 512)
    with llama_server("-m", path, "--mmproj", projector, *bounds, *exact) as post:
        answer = post("/completion", prompt=prompt, n_predict=1, n_probs=5, grammar='root ::= "a"')
    theirs = answer["completion_probabilities"][0]["top_logprobs"]
    expected = next(own["logprob"] for own in theirs if own["id"] == reply.tokens[0])
    assert values[0] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "qwen3_vl"])
def test_only_the_same_image_shares_pages_and_none_is_encoded_twice(files, name, monkeypatch):
    encodings, encoded = [], Tower._encoded
    monkeypatch.setattr(Tower, "_encoded", lambda *own: encodings.append(own) or encoded(*own))
    other = FIRST.copy()
    other.putpixel((69, 40), (255, 255, 255))
    one, two = ([asking(picture, "A long question. " * 12)] for picture in (FIRST, other))
    with load(files, name) as model:
        fresh = scored(model, two)[1]
    with load(files, name) as model:
        scored(model, one)
        second, values = scored(model, two)
        assert values == fresh
        assert second.cached_tokens <= len("user: \n\n") + 1
        turns = [*one, {"role": "assistant", "content": "Yes"}, asking("Why?")]
        assert scored(model, turns)[0].cached_tokens >= 192
        assert len(encodings) == 3
        assert scored(model, one, cache_salt="another client")[0].cached_tokens == 0
        assert len(encodings) == 4


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_replies_with_images_are_the_same_together_and_with_drafts(files, name):
    chats = [CHAT, [asking("No image. " * 5)], [asking("ab", SECOND, "ab", SECOND, "ab")]]
    options = GREEDY | {"max_tokens": 24, "repeat_penalty": 1.1, "dry_multiplier": 0.5}
    with load(files, name, speculation="none") as model:
        alone = [model.chat(chat, **options).read() for chat in chats]
    with load(
        files, name, micro_batch=20, speculation="ngram,draft", draft=files(name)[1]
    ) as model:
        replies = [model.chat(chat, **options) for chat in chats]
        assert [reply.read() for reply in replies] == alone


def test_a_chats_images_are_kept_however_large_and_others_make_room(files, monkeypatch):
    monkeypatch.setattr("ggplug.engine.tower.KEPT_BYTES", 1)
    encodings, encoded = [], Tower._encoded
    monkeypatch.setattr(Tower, "_encoded", lambda *own: encodings.append(own) or encoded(*own))
    with load(files, "gemma3") as model:
        for chat, count in ((CHAT, 2), (CHAT, 2), ([asking(FIRST)], 2), (CHAT, 3)):
            scored(model, chat)
            assert len(encodings) == count


@pytest.mark.parametrize(("room", "decodings"), [(10**6, 2), (70 * 41, 3)])
def test_a_picture_is_decoded_once_while_there_is_room(files, monkeypatch, room, decodings):
    read = []
    monkeypatch.setattr("ggplug.engine.tower.WAITING_PIXELS", room)
    monkeypatch.setattr(
        "ggplug.engine.tower.read_picture", lambda own: read.append(own) or read_picture(own)
    )
    with load(files, "gemma3") as model:
        scored(model, [asking(FIRST, SECOND, FIRST)])
        assert model._runner.tower._waiting_pixels == 0
    assert sum(isinstance(source, bytes) for source in read) == decodings


def test_logits_processors_see_ids_of_the_vocabulary(files):
    seen = []
    with load(files, "qwen3_vl") as model:
        scored(model, logits_processors=[lambda ids, logits: seen.append(ids) or logits])
        assert seen[0].tolist() == model.chat_prompt(CHAT)


def test_python_takes_paths_bytes_and_pillow_images(files, tmp_path):
    FIRST.save(path := tmp_path / "a.png")
    with load(files, "gemma3") as model:
        expected = scored(model, [asking(FIRST)])[1]
        for given in (path, path.read_bytes(), FIRST):
            message = {"role": "user", "content": [{"type": "image", "image": given}]}
            assert scored(model, [message])[1] == expected


def test_a_template_that_knows_no_images_gets_them_in_place(files):
    plain = "{% for m in messages %}{{ m.role + ': ' + m.content }};{% endfor %}assistant: "
    with load(files, "qwen3_vl") as model:
        message = asking(FIRST)
        assert model.chat_prompt([message], chat_template=plain) == model.chat_prompt([message])


def test_a_users_text_cannot_make_a_place_for_an_image(files):
    with load(files, "qwen3_vl") as model:
        plain, spelled = (model.chat_prompt([asking(own, FIRST)]) for own in ("", "<|image_pad|>"))
        assert spelled.count(IMAGE) == plain.count(IMAGE)


def test_the_tower_loads_at_the_first_image(files):
    with load(files, "gemma3") as model:
        assert model.abilities == ("chat", "images")
        scored(model, [asking("Only text")])
        assert model._loaded.tower._program is None
        scored(model)
        assert model._loaded.tower._program


def test_what_cannot_see_says_why(files):
    with load(files, "gemma3", mmproj=False) as model, pytest.raises(ValueError, match="--mmproj"):
        model.chat(CHAT)
    with load(files, "gemma3", context=32) as model, pytest.raises(ValueError, match="32 tokens"):
        model.chat(CHAT)
    with pytest.raises(ggplug.ModelError, match=r"3 × 64 values for a token.*takes 1 × 64"):
        load(files, "gemma3", mmproj=files("qwen3_vl")[2])


def drawn(colour, shape):
    picture = Image.new("RGB", (400, 300), "white")
    getattr(ImageDraw.Draw(picture), shape)((100, 50, 300, 250), fill=colour)
    return picture


@pytest.mark.slow
def test_smolvlm_writes_what_transformers_does(tmp_path):
    import torch
    import transformers
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    from ggplug.convert.convert import convert
    from ggplug.convert.projector import convert_projector
    from ggplug.hub.locate import fetch_safetensors

    folder = fetch_safetensors("HuggingFaceTB/SmolVLM-256M-Instruct")
    convert(folder, tmp_path / "m.gguf", "F32")
    convert_projector(folder, tmp_path / "mmproj.gguf", "F32")
    theirs = transformers.Idefics3ForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    exact = {"device": "cpu", "cache_type_k": "f32", "cache_type_v": "f32", "context": 1024}
    # One picture is cut into two tiles beside the whole, and the other is not cut.
    for picture, tiles in (
        (drawn("red", "ellipse").resize((400, 200)), 2),
        (drawn("blue", "rectangle"), 1),
    ):
        images = Idefics3ImageProcessorPil.from_pretrained(
            folder, size={"longest_edge": 512 * tiles}, do_image_splitting=tiles > 1
        )
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=64)
        question = {"type": "text", "text": "Describe this image."}
        template = (folder / "chat_template.json").read_text()
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": [{"type": "image"}, question]}],
            chat_template=json.loads(template)["chat_template"],
            add_generation_prompt=True,
            tokenize=False,
        )
        inputs = processor(text=text, images=[picture], return_tensors="pt")
        (ids,) = theirs.generate(**inputs, max_new_tokens=16, do_sample=False).tolist()
        most = 192 if tiles > 1 else 64
        with ggplug.load(
            tmp_path / "m.gguf", mmproj=tmp_path / "mmproj.gguf", image_max_tokens=most, **exact
        ) as model:
            reply = model.chat([asking(picture, question["text"])], temperature=0, max_tokens=16)
            assert len(reply.read().split()) > 4
        assert reply.prompt + reply.tokens == ids
