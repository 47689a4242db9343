"""What is particular to the vocabularies of Gemma, gpt-oss and Phi-3."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from ggplug.chat.template import ChatTemplate
from ggplug.convert.vocabulary import vocabulary_metadata
from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.tokenizer import Tokenizer

GEMMA = {
    "gemma3_text": ("llama", ["<start_of_turn>", "<end_of_turn>"]),
    "gemma4_text": ("gemma4", ["<|turn>", "<turn|>", "<|channel>", "<channel|>"]),
}
GPT_OSS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]


@pytest.fixture
def family(tmp_path):
    """Gives a copy of a folder some control tokens, and returns its keys and its own tokenizer."""

    def make(source, model_type, controls, *, eos=None, **stages):
        folder = shutil.copytree(source, tmp_path / model_type)
        own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        own.add_special_tokens(controls)
        for name, stage in stages.items():
            setattr(own, name, stage)
        own.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text(json.dumps({"text_config": {"model_type": model_type}}))
        settings = {"bos_token": "<s>", "eos_token": eos or "<|im_end|>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return vocabulary_metadata(folder), own

    return make


@pytest.fixture(params=GEMMA)
def gemma(request, family, sentencepiece_folder):
    kind, controls = GEMMA[request.param]
    keys, own = family(
        sentencepiece_folder,
        request.param,
        controls,
        normalizer=normalizers.Replace(" ", "▁"),
        pre_tokenizer=pre_tokenizers.Split(" ", "merged_with_previous"),
    )
    assert keys["tokenizer.ggml.model"] == kind
    return keys, own, controls


def stops(tokenizer):
    return {tokenizer.decode([token], special=True) for token in tokenizer.stop_tokens}


def test_gemma_equals_its_own_tokenizer(gemma, mixed_text):
    keys, own, controls = gemma
    for text in ("Hello  wörld\n", f"{'a '.join(controls)}\n{mixed_text}"):
        tokenizer = Tokenizer(Metadata(keys))
        ids = tokenizer.encode(text, special=True)
        assert ids == own.encode(text).ids
        assert tokenizer.decode(ids[1:], special=True) == text


def test_gemma_equals_llama_cpp(gemma, mixed_text, llama_tokenize):
    keys, _, controls = gemma
    # llama.cpp cuts Gemma 4's text at newlines, which none of the real tokens cross, but these do.
    text = "a ".join(controls) + mixed_text.replace("\n", "")
    assert Tokenizer(Metadata(keys)).encode(text, special=True) == llama_tokenize(keys, text)


def test_gemmas_turn_ends_but_not_on_an_html_tag(gemma):
    keys, _, controls = gemma
    assert stops(Tokenizer(Metadata(keys))) == {controls[1], "<|im_end|>", "<|eot_id|>"}


def test_gemma4_follows_its_merges_and_always_has_a_bos(sentencepiece_keys):
    types = sentencepiece_keys["tokenizer.ggml.token_type"]
    keys = sentencepiece_keys | {
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": [*sentencepiece_keys["tokenizer.ggml.tokens"][:-1], "eh"],
        "tokenizer.ggml.token_type": np.append(types[:-1], 1),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.merges": ["e h"],
    }
    tokenizer = Tokenizer(Metadata(keys))
    pieces = [tokenizer.piece(token, special=True) for token in tokenizer.encode("theh")]
    assert pieces == [b"<s>", b"t", b"h", b"eh"]


def test_gpt_oss_goes_on_after_its_reasoning(family, byte_level_folder):
    keys, own = family(byte_level_folder, "gpt_oss", GPT_OSS, eos="<|return|>")
    keys["tokenizer.ggml.eot_token_id"] = own.token_to_id("<|end|>")
    assert stops(Tokenizer(Metadata(keys))) & set(GPT_OSS) == {"<|return|>", "<|call|>"}


@pytest.mark.parametrize(
    ("reply", "controls"),
    [
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", GPT_OSS),
        ("<|channel>thought\nHm.<channel|>Yes", GEMMA["gemma4_text"][1]),
    ],
)
def test_markup_shows_in_a_reply_and_stays_text_in_a_message(
    family, byte_level_folder, reply, controls
):
    keys, own = family(byte_level_folder, "any", controls)
    tokenizer = Tokenizer(Metadata(keys))
    assert tokenizer.decode(own.encode(reply).ids) == reply
    chat = ChatTemplate(tokenizer, "{{ messages[0].content }}")
    ids = chat.encode([{"role": "user", "content": reply}])
    assert tokenizer.decode(ids) == reply
    assert not set(ids) & set(map(own.token_to_id, controls))


@pytest.fixture
def phi3(family, sentencepiece_folder):
    controls = [AddedToken(text, rstrip=True) for text in ("<|user|>", "<|end|>")]
    return family(sentencepiece_folder, "phi3", [*controls, "<|endoftext|>"])


def test_phi3_strips_whitespace_as_its_own_tokenizer_does(phi3):
    keys, own = phi3
    text = "<|user|>\n Hello \n<|end|>\n<|user|>\t<|endoftext|>\nthe"
    tokenizer = Tokenizer(Metadata(keys | {"general.architecture": "phi3"}))
    assert tokenizer.encode(text, special=True) == own.encode(text).ids
    assert Tokenizer(Metadata(keys)).encode(text, special=True) != own.encode(text).ids
    assert "<|end|>" in stops(tokenizer)
    assert tokenizer.decode([own.token_to_id("<|end|>")]) == ""


def test_phi3_strips_whitespace_as_llama_cpp_does(phi3, llama_tokenize):
    keys = phi3[0] | {"general.name": "Phi-3.5 Mini"}
    text = "<|user|>\n a <|end|>\r\n<think> \u00a0b</s> c<s> d<unk> e<|endoftext|> f<|end|> "
    assert Tokenizer(Metadata(keys)).encode(text, special=True) == llama_tokenize(keys, text)


def test_ollamas_gemma_4_vocabulary_is_gemma_4s(sentencepiece_keys, mixed_text):
    merges = ["▁ ▁"]
    keys = sentencepiece_keys | {"tokenizer.ggml.pre": "gemma4", "tokenizer.ggml.merges": merges}
    keys["tokenizer.ggml.add_bos_token"] = False
    proper = Tokenizer(Metadata(keys | {"tokenizer.ggml.model": "gemma4"})).encode(mixed_text)
    assert Tokenizer(Metadata(keys)).encode(mixed_text) == proper
    assert Tokenizer(Metadata(sentencepiece_keys)).encode(mixed_text) != proper


@pytest.mark.parametrize("pre", ["", "default", None])
def test_llama_3_is_known_without_the_name_of_its_pre_tokenizer(byte_level_keys, mixed_text, pre):
    tokens = [
        it.replace("<|eot_id|>", "<other>") for it in byte_level_keys["tokenizer.ggml.tokens"]
    ]
    tokens += [*(f"[PAD{i}]" for i in range(len(tokens), 128_009)), "<|eot_id|>"]
    keys = byte_level_keys | {"tokenizer.ggml.tokens": tokens}
    for key in ("pre", "token_type", "add_bos_token"):
        del keys[f"tokenizer.ggml.{key}"]
    proper = Tokenizer(Metadata(keys | {"tokenizer.ggml.pre": "llama-bpe"})).encode(mixed_text)
    keys |= {} if pre is None else {"tokenizer.ggml.pre": pre}
    assert Tokenizer(Metadata(keys)).encode(mixed_text) == proper
    assert proper[0] == keys["tokenizer.ggml.bos_token_id"]
