"""WordPiece and Unigram vocabularies, and the frames of every kind."""

import base64
import json
import random
import shutil

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors

from ggplug.convert.vocabulary import vocabulary_metadata
from ggplug.errors import InputError, ModelError
from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.tokenizer import Tokenizer
from ggplug.tokenizer.vocabulary import TokenType

WORDS = ["The", "the", "Hello", "unhappy", "café", "naïve", "Привет", "中文", "don't", "3.14"]
ODDITIES = [
    *("cafe\u0301", "İ", "ΟΔΟΣ", "한국", "हिन्दी", "🦙", "😶\u200d🌫️", "ﬁ", "##", "a▁", "a" * 101),
    *" \t\n\r\0\x01\x7f\x85\xa0\xad\u200b\u2028\u3000\ufeff\ufffd",
]
TEXTS = [
    "".join(random.Random(seed).choices([*WORDS, *ODDITIES, *" " * 10], k=seed % 12))
    for seed in range(200)
]
PLAIN = "The unhappy café  don't\tПривет 中文 🦙🦙 3.14 ﬁ Hello\n"
BERT_CONTROLS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTA_CONTROLS = ["<s>", "<pad>", "</s>", "<unk>"]
LETTERS = sorted({*"".join(WORDS), *"".join(WORDS).lower(), *"#<>/[]sfiοδ▁"})
STEMS = ["The", "the", "Hell", "hell", "un", "happy", "caf", "cafe", "При", "вет"]


def charsmap(replacements):
    """SentencePiece's table, with a block of 256 units for each node's children."""
    units, text = [256 << 10, *[0] * 511], b""
    for source, target in replacements.items():
        node = 0
        for byte in source.encode():
            node ^= (units[node] >> 10) ^ byte
            if not units[node]:
                units[node] = (node ^ len(units)) << 10 | byte
                units += [0] * 256
        units[node] |= 0x100
        units[node ^ (units[node] >> 10)] = 1 << 31 | len(text)
        text += target.encode() + b"\0"
    return np.array([4 * len(units), *units], "<u4").tobytes() + text


CHARSMAP = charsmap({"ﬁ": "fi", "\t": " ", "\n": " ", "\x01": "", "e\u0301": "é"})


def bert(lowercase=True, more=(), **options):
    pieces = [*LETTERS, *STEMS]
    tokens = [*BERT_CONTROLS, *pieces, *(f"##{piece}" for piece in pieces), *more]
    ids = {token: id_ for id_, token in enumerate(tokens)}
    original = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    original.add_special_tokens(BERT_CONTROLS)
    original.normalizer = normalizers.BertNormalizer(lowercase=lowercase, **options)
    original.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    original.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return original


def xlm_roberta(joins_spaces=True, scheme="always"):
    pieces = [*LETTERS, *STEMS, *(f"▁{stem}" for stem in STEMS)]
    scored = [(piece, -random.Random(piece).randrange(256, 4096) / 256) for piece in pieces]
    controls = [(control, 0.0) for control in ROBERTA_CONTROLS]
    original = tokenizers.Tokenizer(models.Unigram([*controls, *scored], 3, False))
    original.add_special_tokens(ROBERTA_CONTROLS)
    original.normalizer = normalizers.Precompiled(CHARSMAP)
    cuts = [pre_tokenizers.WhitespaceSplit()] if joins_spaces else []
    original.pre_tokenizer = pre_tokenizers.Sequence([*cuts, pre_tokenizers.Metaspace("▁", scheme)])
    original.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    return original


def byte_level(processor):
    tokens = [*ROBERTA_CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "he"]
    ids = {token: id_ for id_, token in enumerate(tokens)}
    original = tokenizers.Tokenizer(models.BPE(ids, [("h", "e")]))
    original.add_special_tokens(ROBERTA_CONTROLS)
    original.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    original.post_processor = processor
    return original


def roberta():
    return byte_level(processors.RobertaProcessing(("</s>", 2), ("<s>", 0)))


def templated(single, pair):
    controls = [(control, id_) for id_, control in enumerate(ROBERTA_CONTROLS)]
    return byte_level(processors.TemplateProcessing(single, pair, controls))


def with_added(original):
    original.add_tokens(["app", "Привет"])
    return original


@pytest.fixture
def convert(tmp_path):
    def keys(original, size=None, **settings):
        original.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        return vocabulary_metadata(tmp_path, size)

    return keys


def load(keys, **changes):
    """A change to None removes the key."""
    changed = keys | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Tokenizer(Metadata({key: value for key, value in changed.items() if value is not None}))


def own_ids(original, texts):
    return [original.encode(text, add_special_tokens=False).ids for text in texts]


ORIGINALS = {
    "uncased": bert,
    "cased": lambda: bert(False),
    "with accents": lambda: bert(strip_accents=False),
    "with Chinese words": lambda: bert(handle_chinese_chars=False),
    "with added tokens": lambda: with_added(bert()),
    "unigram": xlm_roberta,
    "unigram with added tokens": lambda: with_added(xlm_roberta()),
    "unigram with every space": lambda: xlm_roberta(False),
    "unigram with no first space": lambda: xlm_roberta(False, "never"),
    "roberta": roberta,
}


@pytest.mark.parametrize("name", ORIGINALS)
def test_ids_equal_the_originals(convert, name):
    original = ORIGINALS[name]()
    keys = convert(original, original.get_vocab_size() + 3)
    tokenizer = load(keys)
    assert tokenizer.encode_texts(TEXTS * 3) == own_ids(original, TEXTS) * 3
    assert tokenizer.encode(PLAIN) == original.encode(PLAIN).ids
    start, between, end = tokenizer.frame
    first, second = tokenizer.encode_texts(["the", "café"])
    assert [*start, *first, *between, *second, *end] == original.encode("the", "café").ids


@pytest.mark.parametrize("name", ORIGINALS)
def test_a_part_of_the_vocabulary_gives_the_same_ids(convert, name):
    original = ORIGINALS[name]()
    keys = convert(original)
    for text in [*WORDS, PLAIN, *TEXTS[:24]]:
        tokenizer = load(keys)
        tokenizer._segmenter._lookups_left = 10**9
        assert tokenizer.encode_texts([text]) == own_ids(original, [text])
        assert tokenizer._segmenter._whole is None


@pytest.mark.parametrize("build", [bert, xlm_roberta, roberta])
def test_llama_cpp_agrees(convert, llama_tokenize, build):
    original = build()
    keys = convert(original, original.get_vocab_size() + 3)
    assert llama_tokenize(keys, PLAIN) == load(keys).encode(PLAIN)


@pytest.mark.parametrize(
    ("build", "text", "plain"),
    [(bert, "[CLS] unhappy[SEP]", "unhappy"), (xlm_roberta, "<s> unhappy</s>", "unhappy")],
)
def test_control_tokens_stay_text_unless_asked_for(convert, build, text, plain):
    tokenizer = load(convert(build()))
    start, _, end = tokenizer.frame
    assert not {*start, *end} & {*tokenizer.encode_texts([text])[0]}
    ids = tokenizer.encode(plain)
    assert tokenizer.encode(text, special=True) == ids
    assert tokenizer.encode(plain, add_bos=False) == ids[1:-1]
    assert (tokenizer.decode(ids), tokenizer.decode(ids, special=True)) == (plain, text)


@pytest.mark.parametrize("texts", ["text", None, [b"bytes"], ["fine", 3], ["\ud800"]])
def test_only_a_list_of_valid_strings_is_encoded(convert, texts):
    with pytest.raises(InputError):
        load(convert(bert())).encode_texts(texts)


def test_texts_are_encoded_as_prompts_are(tokenizer):
    for texts in ([], ["", " a", "the world", "<s>"], ["", "a<think> b", "<think>", "c"]):
        assert tokenizer.encode_texts(texts) == [
            tokenizer.encode(text, add_bos=False) for text in texts
        ]


@pytest.mark.parametrize(
    ("single", "pair", "frame", "stops"),
    [
        ("$A", "$A $B", ((), (), ()), {2}),
        ("<s> $A", "<s> $A <s> $B", ((0,), (), ()), {2}),
        ("<s> $A </s>", "<s> $A </s> <s> $B </s>", ((0,), (2,), (2,)), {2}),
        ("$A <pad>", "$A $B <pad>", ((), (1,), (1,)), {1, 2}),
    ],
)
def test_the_post_processor_gives_the_frame(convert, single, pair, frame, stops):
    tokenizer = load(convert(templated(single, pair), bos_token="<s>", eos_token="</s>"))
    assert (tokenizer.frame, tokenizer.stop_tokens) == (frame, stops)
    assert tokenizer.encode("") == list(frame[0])


def test_a_chat_template_keeps_its_eos(convert):
    original = templated("$A <pad>", "$A $B <pad>")
    keys = convert(original, eos_token="</s>", chat_template="{{ eos_token }}")
    assert load(keys).spelling("eos") == "</s>"


@pytest.mark.parametrize("build", [bert, xlm_roberta])
def test_older_files_need_no_flags(convert, build):
    keys = convert(build())
    flags = dict.fromkeys(["add_bos_token", "add_eos_token", "add_sep_token"])
    assert load(keys, **flags).frame == load(keys).frame


@pytest.mark.parametrize(
    "changes",
    [
        {"cls_token_id": 2, "bos_token_id": 0, "eos_token_id": 2, "add_bos_token": False},
        dict.fromkeys(["bos_token_id", "seperator_token_id", "unknown_token_id", "token_type"]),
        {"seperator_token_id": None, "separator_token_id": 3, "add_sep_token": True},
    ],
)
def test_older_bert_files_name_their_tokens_in_other_ways(convert, changes):
    original = bert()
    tokenizer = load(convert(original), **changes)
    assert tokenizer.frame == ((2,), (3,), (3,))
    assert tokenizer.encode(PLAIN) == original.encode(PLAIN).ids


def test_case_is_told_from_the_tokens_where_no_key_gives_it(convert):
    absent = dict.fromkeys(["normalizer.lowercase", "normalizer.strip_accents"])
    keys = convert(bert(False))
    assert load(keys, **absent).encode(PLAIN) == bert(False).encode(PLAIN).ids
    tokens = keys["tokenizer.ggml.tokens"]
    uncased = [text if text == text.lower() or "[" in text else "" for text in tokens]
    assert load(keys, tokens=uncased, **absent).encode(PLAIN) == bert().encode(PLAIN).ids


def test_the_last_of_a_repeated_token_counts_and_fillers_never_match(convert):
    keys = convert(bert())
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    tokenizer = load(
        keys,
        tokens=[*tokens, "▁the", "▁[PAD9]"],
        token_type=np.append(types, [TokenType.NORMAL, TokenType.USER_DEFINED]),
    )
    the, filler = tokenizer.encode_texts(["the", "[PAD9]"])
    assert (the, len(tokens) + 1 in filler) == ([len(tokens)], False)


def test_conversion_repeats_no_token(convert):
    tokens = convert(bert(more=["##▁the", "##"]))["tokenizer.ggml.tokens"]
    assert len(set(tokens) - {""}) == len(tokens)
    assert tokens.index("▁the") == bert().token_to_id("the")


@pytest.mark.parametrize("lowercase", [True, False])
def test_a_bare_word_list_converts(tmp_path, lowercase):
    original = bert(lowercase)
    original.model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lowercase}))
    tokenizer = load(vocabulary_metadata(tmp_path))
    assert [*map(tokenizer.encode, TEXTS)] == [original.encode(text).ids for text in TEXTS]


def test_the_settings_overrule_the_normalizer_as_in_transformers(convert):
    tokenizer = load(convert(bert(), do_lower_case=False))
    assert tokenizer.encode(PLAIN) == bert(False).encode(PLAIN).ids


def test_a_processors_chat_template_converts(byte_level_folder, tmp_path):
    shutil.copy(byte_level_folder / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert vocabulary_metadata(tmp_path)["tokenizer.chat_template"] == "{{ messages }}"


@pytest.mark.parametrize("build", [bert, xlm_roberta])
def test_an_unknown_normalizer_is_refused(convert, build):
    original = build()
    original.normalizer = normalizers.NFKD()
    with pytest.raises(ModelError, match="NFKD"):
        convert(original)


@pytest.mark.parametrize(
    ("build", "changes", "message"),
    [
        (bert, {"normalizer.lowercase": 1}, "true or false"),
        (bert, {"bos_token_id": 9999}, "only"),
        (bert, {"tokens": [*"abcde"], "token_type": None, "bos_token_id": None}, r"no \[CLS\]"),
        (xlm_roberta, {"unknown_token_id": None, "token_type": None}, "unknown characters"),
        (xlm_roberta, {"scores": np.zeros(3)}, "3 entries"),
        (xlm_roberta, {"precompiled_charsmap": "text"}, "array of numbers"),
    ],
)
def test_damaged_metadata_is_refused(convert, build, changes, message):
    with pytest.raises(ModelError, match=message):
        load(convert(build()), **changes)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CHARSMAP[:2], "no room"),
        (CHARSMAP[:100], "no room"),
        (bytes(8), "no room"),
        (CHARSMAP[:4] + b"\0\0\0\x7f" + CHARSMAP[8:], "outside its trie"),
        (CHARSMAP[:-4], "outside its replacements"),
        (CHARSMAP + b"\xff", "not UTF-8"),
        (charsmap({"a": "b" * 65}), "more than 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_charsmap_is_refused(convert, data, message):
    with pytest.raises(ModelError, match=message):
        load(convert(xlm_roberta()), precompiled_charsmap=np.frombuffer(data, np.uint8))


def test_ollamas_charsmap_is_in_base64(convert):
    keys = convert(xlm_roberta())
    spelled = load(keys, precompiled_charsmap=list(base64.b64encode(CHARSMAP).decode()))
    bare = load(keys, precompiled_charsmap=None)
    assert spelled.encode("ﬁ") == load(keys).encode("ﬁ") != bare.encode("ﬁ")
