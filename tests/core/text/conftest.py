"""Small trained vocabularies of both kinds, as Hugging Face folders, and llama.cpp as an oracle."""

import json
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from ggplug.chat.template import CHATML
from ggplug.convert.vocabulary import vocabulary_metadata
from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.gguf_writer import write_gguf
from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.tokenizer import Tokenizer

SHARED = Path(__file__).parents[4] / "shared/data/vocab"
CONTROLS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "[INST]"]
FRAGMENTS = [
    *(
        "the",
        "Hello",
        "world",
        "camelCase",
        "HTTP",
        "it's",
        "WE'LL",
        "I'd",
        "naïve",
        "нещо",
        "想在",
    ),
    *("1", "23", "4567", "3.14", "½", "!", "...", "==", "/", "<", ">", "(x)", "`", "$", "_", "'"),
    *(" ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n", "\u00a0"),
    *("cafe\u0301", "हिन्दी", "すし", "。", "\n/"),
]


def random_text(seed, fragments, extra=()):
    return "".join(random.Random(seed).choices([*FRAGMENTS, *extra], k=fragments))


@pytest.fixture(scope="session")
def mixed_text():
    """Text with characters that the small vocabularies have no tokens for."""
    return random_text(1, 4000, ["🦙", "Ω", "😶\u200d🌫️", " " * 37, "<think>"])


def save_folder(folder, tokenizer):
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"vocab_size": tokenizer.get_vocab_size() + 5}))
    return folder


@pytest.fixture(scope="session")
def byte_level_folder(tmp_path_factory):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    # Merges learned across words make every cut of a pre-tokenizer show in the ids.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator((random_text(seed, 6) for seed in range(4000)), trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return save_folder(tmp_path_factory.mktemp("byte-level"), tokenizer)


@pytest.fixture(scope="session")
def sentencepiece_folder(tmp_path_factory):
    trained = tokenizers.Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=700, show_progress=False)
    corpus = (random_text(seed, 6).replace(" ", "▁") for seed in range(4000))
    trained.train_from_iterator(corpus, trainer)
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    tokens = [*CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    ids = {token: id_ for id_, token in enumerate(tokens)}
    # As in Llama 2's tokenizer.json: every way to make a piece, in the order of the pieces.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return save_folder(tmp_path_factory.mktemp("sentencepiece"), tokenizer)


@pytest.fixture(scope="session")
def byte_level_keys(byte_level_folder):
    return vocabulary_metadata(byte_level_folder)


@pytest.fixture(scope="session")
def sentencepiece_keys(sentencepiece_folder):
    return vocabulary_metadata(sentencepiece_folder)


@pytest.fixture(scope="session", params=["byte_level", "sentencepiece"])
def folder(request):
    return request.getfixturevalue(f"{request.param}_folder")


@pytest.fixture(scope="session")
def keys(folder):
    return vocabulary_metadata(folder)


@pytest.fixture(scope="session")
def tokenizer(keys):
    return Tokenizer(Metadata(keys))


@pytest.fixture(scope="session")
def shared_vocabulary():
    """Gives a vocabulary's metadata, and its texts with their expected ids."""
    if not SHARED.is_dir():
        pytest.skip("../shared/data/vocab is absent")

    def read(name):
        path = SHARED / f"ggml-vocab-{name}.gguf"
        texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
        ids = [
            list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()
        ]
        return read_gguf(path).metadata, list(zip(texts[: len(ids)], ids, strict=True))

    return read


@pytest.fixture
def llama_tokenize(tmp_path):
    program = shutil.which("llama-tokenize")
    if program is None:
        pytest.skip("llama-tokenize is not on PATH")

    def tokenize(keys, text, *options):
        path = tmp_path / "vocabulary.gguf"
        vocabulary = {
            key: keys[key] for key in keys if key.startswith(("tokenizer.", "general.name"))
        }
        write_gguf(path, {"general.architecture": "llama", **vocabulary}, [])
        command = [program, "-m", path, "--stdin", "--ids", "--no-escape", *options]
        done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        if re.search(rb"unknown (pre-tokenizer type|tokenizer): ", done.stderr):
            pytest.skip("this llama-tokenize is older than the pre-tokenizer")
        assert done.returncode == 0, done.stderr[-2000:]
        return json.loads(done.stdout)

    return tokenize


@pytest.fixture
def no_trials(monkeypatch):
    """These tests' grammars are cheap, and a process for each would be most of their time."""
    monkeypatch.setattr("ggplug.chat.grammar.trial.survives", lambda source: True)
