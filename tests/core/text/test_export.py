import json
import shutil

import pytest
import tokenizers

from ggplug.chat.template import CHATML
from ggplug.convert.vocabulary import vocabulary_metadata
from ggplug.errors import ModelError
from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.tokenizer import Tokenizer
from ggplug.tokenizer.vocabulary import TokenType

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
QWEN35 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture
def copy(byte_level_folder, tmp_path):
    return shutil.copytree(byte_level_folder, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def split_by(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def test_ids_equal_those_of_the_folder(folder, tokenizer, mixed_text):
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    # With Llama 2's normalizer, the library finds this added token only after a space.
    text = mixed_text.replace("<think>", "<|im_end|>")
    assert tokenizer.encode(text, special=True) == original.encode(text).ids


@pytest.mark.parametrize("special", [True, False])
def test_llama_cpp_tokenizes_the_export_as_we_do(
    keys, tokenizer, mixed_text, llama_tokenize, special
):
    text = f"{mixed_text}<|im_end|>\n<|im_start|> a"
    options = [] if special else ["--no-parse-special"]
    assert tokenizer.encode(text, special=special) == llama_tokenize(keys, text, *options)


def test_smollm2_equals_its_own_tokenizer(smollm2_folder, mixed_text):
    keys = vocabulary_metadata(smollm2_folder)
    tokenizer = Tokenizer(Metadata(keys))
    assert (keys["tokenizer.ggml.pre"], tokenizer.size, tokenizer.bos) == ("smollm", 49152, None)
    original = tokenizers.Tokenizer.from_file(str(smollm2_folder / "tokenizer.json"))
    for text in ("<|im_start|>user\nHello, 12 llamas!<|im_end|>", mixed_text * 4):
        assert tokenizer.encode(text, special=True) == original.encode(text).ids


def test_tokens_are_typed_and_padded(folder, keys):
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    types = dict(zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True))
    assert len(types) == size
    assert types[f"[PAD{size - 1}]"] == TokenType.UNUSED
    assert types["<|im_start|>"] == TokenType.CONTROL
    assert types["<think>"] == TokenType.USER_DEFINED
    assert len(vocabulary_metadata(folder, size + 3)["tokenizer.ggml.tokens"]) == size + 3


@pytest.mark.parametrize(
    ("steps", "whole_words", "name"),
    [
        ([split_by(QWEN2), BYTES], False, "qwen2"),
        ([split_by(LLAMA3), BYTES], True, "llama-bpe"),
        ([split_by(LLAMA3), BYTES], False, "smaug-bpe"),
        ([split_by(QWEN35), BYTES], False, "qwen35"),
        ([split_by(O200K), BYTES], False, "gpt-4o"),
        ([split_by(O200K) | {"behavior": "Removed", "invert": True}, BYTES], False, "gpt-4o"),
        ([split_by(QWEN2.replace(r"\r\n", "\r\n")), BYTES], False, "qwen2"),
        (
            [{"type": "Digits", "individual_digits": True}, BYTES | {"use_regex": True}],
            False,
            "smollm",
        ),
    ],
)
def test_pre_tokenizer_is_identified(copy, mixed_text, steps, whole_words, name):
    path = copy / "tokenizer.json"
    model = json.loads(path.read_bytes())["model"] | {"ignore_merges": whole_words}
    edit(path, model=model, pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    keys = vocabulary_metadata(copy)
    assert keys["tokenizer.ggml.pre"] == name
    expected = tokenizers.Tokenizer.from_file(str(path)).encode(mixed_text).ids
    assert Tokenizer(Metadata(keys)).encode(mixed_text) == expected


def test_every_end_of_reply_token_is_kept(copy):
    (copy / "generation_config.json").write_text('{"eos_token_id": [2, 6, 300]}')
    assert {2, 6, 300} <= Tokenizer(Metadata(vocabulary_metadata(copy))).stop_tokens


def test_templates_come_from_the_file_or_the_settings(copy):
    assert vocabulary_metadata(copy)["tokenizer.chat_template"] == CHATML
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    edit(copy / "tokenizer_config.json", chat_template=named)
    keys = vocabulary_metadata(copy)
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == ("a", "b")
    (copy / "chat_template.jinja").write_bytes("é\r\n".encode("utf-8-sig"))
    assert vocabulary_metadata(copy)["tokenizer.chat_template"] == "é\n"


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "unknown pre-tokenizer"),
        ("tokenizer.json", {"pre_tokenizer": BYTES}, "unknown pre-tokenizer.*knows llama-bpe"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ("tokenizer.json", {"model": {"type": "WordLevel"}}, "WordLevel"),
        ("tokenizer.json", {"model": {"type": "BPE"}}, "malformed"),
        ("config.json", {"vocab_size": 100}, "vocab_size is 100"),
        ("config.json", {"vocab_size": 2**40}, "over the limit"),
    ],
)
def test_unusable_folders_are_named(copy, file, changes, cause):
    edit(copy / file, **changes)
    with pytest.raises(ModelError, match=cause):
        vocabulary_metadata(copy)


def test_missing_or_cut_tokenizer_file(copy):
    (copy / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ModelError, match="not valid JSON"):
        vocabulary_metadata(copy)
    (copy / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        vocabulary_metadata(copy)


def test_suppressed_tokens_come_from_the_generation_config(copy):
    (copy / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7, 5, 10**12]}))
    assert Tokenizer(Metadata(vocabulary_metadata(copy))).suppressed_tokens == {5, 7}
