from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ggplug.errors import InputError, ModelError
from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.tokenizer import Tokenizer, has_vocabulary


def changed(keys, **changes):
    return Metadata(dict(keys) | {f"tokenizer.ggml.{key}": value for key, value in changes.items()})


@pytest.mark.parametrize("name", ["deepseek-coder", "falcon", "gpt-2", "llama-spm"])
def test_ids_equal_llama_cpps_test_data(shared_vocabulary, name):
    metadata, cases = shared_vocabulary(name)
    tokenizer = Tokenizer(metadata)
    # The first texts get a model of their own tokens, the later ones the whole vocabulary.
    for text, ids in cases[::-1] + cases:
        assert tokenizer.encode(text, add_bos=False) == ids
        assert tokenizer.decode(ids) == text


def test_sentencepiece_ties_equal_llama_cpp(shared_vocabulary, mixed_text, llama_tokenize):
    metadata, _ = shared_vocabulary("llama-spm")
    text = mixed_text + "x".join(run * n for n in range(70) for run in (" ", "=", "ab"))
    assert Tokenizer(metadata).encode(text) == llama_tokenize(metadata, text)


def test_first_texts_get_the_same_ids_as_later_ones(keys, mixed_text):
    warm = Tokenizer(Metadata(keys))
    warm.encode(mixed_text)
    for start in range(0, 6000, 100):
        text = mixed_text[start : start + 100]
        fresh = Tokenizer(Metadata(keys))
        assert fresh.encode(text) == warm.encode(text)
        assert (fresh._segmenter._whole, warm._segmenter._whole is None) == (None, False)


def test_threads_share_a_tokenizer(keys, tokenizer, mixed_text):
    texts = [mixed_text[start : start + 100] for start in range(0, 6000, 100)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(Tokenizer(Metadata(keys)).encode, texts))
    assert found == [tokenizer.encode(text) for text in texts]


@pytest.mark.parametrize("run", ["a", " ", "\n ", "<think>"])
def test_a_megabyte_without_a_break(tokenizer, run):
    text = run * (2**20 // len(run))
    ids = np.array(tokenizer.encode(text, add_bos=False))
    tokens, counts = np.unique(ids, return_counts=True)
    length = sum(len(tokenizer.piece(t)) * count for t, count in zip(tokens, counts, strict=True))
    assert length == len(text) + (tokenizer.adds_space and run != "<think>")


def test_control_tokens_need_special(tokenizer):
    text, end = "a<|im_end|>", tokenizer.control_tokens["<|im_end|>"]
    plain = tokenizer.encode(text)
    assert end not in plain
    assert tokenizer.decode(plain) == text
    ids = tokenizer.encode(text, add_bos=False, special=True)
    assert (ids[-1], tokenizer.piece(end)) == (end, b"")
    assert (tokenizer.decode(ids), tokenizer.decode(ids, special=True)) == ("a", text)


def test_merges_never_make_a_control_token(keys, tokenizer):
    *_, token = tokenizer.encode("\nworld")
    types = keys["tokenizer.ggml.token_type"].copy()
    types[token] = 3
    tokenizer = Tokenizer(changed(keys, token_type=types))
    for text in ("\nworld", "\nworld" * 5000):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_exactly_one_bos(keys):
    wants, does_not = (Tokenizer(changed(keys, add_bos_token=flag)) for flag in (True, False))
    assert (wants.bos, does_not.bos) == (1, None)
    assert wants.encode("") == [1]
    assert wants.encode("<s>a", special=True).count(1) == 1
    assert 1 not in wants.encode("a", add_bos=False) + does_not.encode("a")


def test_every_end_of_turn_token_stops(tokenizer):
    spelled = {tokenizer.decode([token], special=True) for token in tokenizer.stop_tokens}
    assert spelled == {"</s>", "<|im_end|>", "<|eot_id|>"}


@pytest.mark.parametrize("token", [-1, 10**6, 1.0, "1", None])
def test_bad_ids(tokenizer, token):
    with pytest.raises(InputError, match="not a token id"):
        tokenizer.decode([token])


@pytest.mark.parametrize(("text", "cause"), [("a\ud83d", "surrogate"), (b"a", "not bytes")])
def test_bad_text(tokenizer, text, cause):
    with pytest.raises(InputError, match=cause):
        tokenizer.encode(text)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"merges": ["a"]}, "merge"),
        ({"merges": ["a b c"]}, "merge"),
        ({"merges": ["q z"]}, "merge"),
        ({"merges": np.zeros(3)}, "array of strings"),
        ({"tokens": []}, "0 tokens"),
        ({"tokens": ["a" * 5000]}, "over the limit"),
        ({"token_type": np.ones(3, np.int32)}, "token_type has 3 entries"),
        ({"eos_token_id": 10**6}, "eos_token_id is 1000000"),
        ({"pre": "novel"}, "unknown pre-tokenizer 'novel'.*qwen2"),
        ({"model": "rwkv"}, "unknown tokenizer model 'rwkv'"),
        ({"model": "no_vocab"}, "no vocabulary"),
    ],
)
def test_damaged_vocabularies(byte_level_keys, changes, cause):
    with pytest.raises(ModelError, match=cause):
        Tokenizer(changed(byte_level_keys, **changes))


def test_damaged_sentencepiece(sentencepiece_keys):
    size = len(sentencepiece_keys["tokenizer.ggml.tokens"])
    for changes, cause in [
        ({"scores": np.zeros(size - 1)}, "scores has"),
        ({"scores": np.full(size, np.nan)}, "NaN"),
        ({"token_type": np.full(size, 6)}, "byte token"),
    ]:
        with pytest.raises(ModelError, match=cause):
            Tokenizer(changed(sentencepiece_keys, **changes))


def test_has_vocabulary():
    assert not has_vocabulary(Metadata({}))
    found = [has_vocabulary(changed({}, model=name)) for name in ("none", "no_vocab", "llama")]
    assert found == [False, False, True]


def test_only_a_text_that_is_far_too_long_is_refused_early(byte_level_keys):
    tokenizer, text = Tokenizer(Metadata(byte_level_keys)), "camelCase" * 5000
    ids = tokenizer.encode(text)
    assert len(text) > 6 * len(ids)
    assert tokenizer.encode(text, context=len(ids)) == ids
    with pytest.raises(InputError, match="far more tokens"):
        tokenizer.encode(text, context=len(ids) // 3)


def test_two_tokens_may_have_one_spelling(keys, tokenizer):
    tokens, types = (keys[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    *_, word = plain = tokenizer.encode("Hello\nworld", add_bos=False)
    end, size = tokenizer.control_tokens["<|im_end|>"], len(tokens)
    changes = {
        "tokens": [*tokens, tokens[word], tokens[end]],
        "token_type": np.append(types, [1, 3]),
    }
    twice = Tokenizer(changed(keys, **changes, scores=np.zeros(size + 2)))
    assert twice.decode(twice.encode("Hello\nworld")) == twice.decode(plain) == "Hello\nworld"
    assert twice.piece(size) == twice.piece(word)
    assert twice.stop_tokens == tokenizer.stop_tokens | {size + 1}


def test_ollamas_list_of_ends_stops_a_reply(keys, tokenizer):
    token = tokenizer.control_tokens["[INST]"]
    listed = Tokenizer(changed(keys, eos_token_ids=np.int32([token, -1, 10**6])))
    assert listed.stop_tokens == tokenizer.stop_tokens | {token}
