import json

import numpy as np
import pytest

from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.gguf_writer import PendingWeight, write_gguf
from ggplug.graph import DType
from ggplug.tools.synth import SHAPES, Shape, synth
from support.safetensors_folder import save_folder
from support.tiny_model import ACCENTS, BOS, TURN_END, tiny_metadata, write_tiny_model

HOSTILE = "\x1b]0;title\x07\x9b2J\r[bold]\u202e"


def test_inspect_shows_metadata_and_tensors(cli, tiny_model):
    lines = [line.split() for line in cli.ok("inspect", "-m", tiny_model).splitlines()]
    assert ["llama.block_count", "2"] in lines
    assert ["blk.1.ffn_down.weight", "F32", "(64,", "96)", "24,576"] in lines
    whole = json.loads(cli.ok("inspect", "-m", tiny_model, "--json"))
    assert whole["metadata"]["tokenizer.ggml.tokens"] == tiny_metadata()["tokenizer.ggml.tokens"]
    first = {"name": "token_embd.weight", "type": "F32", "shape": [260, 64], "bytes": 66_560}
    assert whole["tensors"][0] == first


def test_what_a_file_says_stays_text(cli, tmp_path):
    keys = {HOSTILE + "\n": HOSTILE, "list": [HOSTILE], "odd": float("nan")}
    path = write_tiny_model(tmp_path / "m.gguf", keys, {f"blk.0.{HOSTILE}": [1.0]})
    shown = cli.ok("inspect", "-m", path) + cli.fails("run", "-m", path, "-p", "a")
    assert shown.count(r"\x1b]0;title\x07\x9b2J\r[bold]\u202e") == 5
    assert shown.replace("\n", "").isprintable()
    whole = json.loads(cli.ok("inspect", "-m", path, "--json"), parse_constant=pytest.fail)
    assert whole["metadata"]["list"] == [HOSTILE]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tokenize_keeps_a_files_exact_text_and_needs_no_weights(cli, tmp_path, encoding):
    write_gguf(tmp_path / "vocabulary.gguf", tiny_metadata(), [])
    (tmp_path / "text").write_bytes(" é\r\n\0\\n<|im_end|>\n".encode(encoding))
    command = ("tokenize", "-m", tmp_path / "vocabulary.gguf", "-f", tmp_path / "text", "--ids")
    start = [32, ACCENTS, *b"\r\n\0\\n"]
    assert json.loads(cli.ok(*command)) == [BOS, *start, *b"<|im_end|>\n"]
    assert json.loads(cli.ok(*command, "--no-bos", "--parse-special")) == [*start, TURN_END, 10]


def test_tokenize_shows_pieces(cli, tiny_model):
    lines = cli.ok("tokenize", "-m", tiny_model, "-p", "é\x1bü").split()
    assert lines[2::3] == ["'<s>'", "'é'", r"'\x1b'", r"b'\xc3'", r"b'\xbc'"]


def test_convert_takes_a_type_in_any_case(cli, tmp_path):
    out = tmp_path / "modèle 1.gguf"
    done = cli("convert", save_folder(tmp_path / "source"), out, "--type", "q4_0")
    assert (done.status, done.out, "modèle 1.gguf" in done.err) == (0, "", True)
    assert read_gguf(out).weights["output.weight"].dtype is DType.Q4_0


def test_convert_fetches_a_name_that_is_no_folder(cli, tmp_path, monkeypatch):
    folders = {"owner/model": save_folder(tmp_path / "source")}
    monkeypatch.setattr("ggplug.cli.convert.fetch_safetensors", lambda it, progress: folders[it])
    cli.ok("convert", "owner/model", tmp_path / "out.gguf")
    assert read_gguf(tmp_path / "out.gguf").metadata["general.name"] == "owner/model"
    for name in ("hf.co/owner/model", "owner/model@refs/pr/1"):
        folders[name] = folders["owner/model"]
        cli.ok("convert", name, tmp_path / "out.gguf")
        assert read_gguf(tmp_path / "out.gguf").metadata["general.name"] == "owner/model"
    assert "no such folder" in cli.fails("convert", tmp_path / "absent", tmp_path / "out.gguf")
    assert "cannot convert to" in cli.fails("convert", "a/b", tmp_path / "x", "--type", "IQ1_S")


def test_what_synth_writes_is_benched_but_takes_no_text(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "small", Shape("llama", 1, 256, 256, 4, 2, 64, 512))
    path = tmp_path / "small.gguf"
    assert cli.ok("synth", "small", path, "--type", "q4_k_m") == ""
    assert "| tg2 " in cli.ok("bench", "-m", path, "-p", 0, "-n", 2, "-dev", "reference")
    assert "no vocabulary" in cli.fails("run", "-m", path, "-p", "a")


@pytest.mark.parametrize("command", ["run -p a", "inspect", "tokenize -p a", "bench"])
def test_a_missing_or_wrong_model_is_named(cli, tmp_path, command):
    assert "-m/--model -hf/-hfr/--hf-repo is required" in cli.fails(*command.split())
    assert "absent.gguf: no such file" in cli.fails(
        *command.split(), "-m", tmp_path / "absent.gguf"
    )
    (tmp_path / "page.gguf").write_text("<!doctype html>")
    assert "HTML page" in cli.fails(*command.split(), "-m", tmp_path / "page.gguf")


def test_quantize_takes_llama_quantizes_flags(cli, tmp_path):
    synth(Shape("llama", 1, 256, 256, 4, 2, 64, 512), source := tmp_path / "f16.gguf", "F16")
    out = tmp_path / "out.gguf"

    def types(*words):
        cli.ok("quantize", *words)
        weights = read_gguf(out).weights
        names = ("token_embd", "blk.0.attn_v", "blk.0.ffn_up", "output")
        return " ".join(weights[f"{name}.weight"].dtype.name for name in names)

    listed = cli.ok("quantize", "--dry-run", source, out, "q4_k_m").splitlines()
    assert (listed[-1].split()[:2], out.exists()) == (["output.weight", "Q6_K"], False)
    assert types(source, out, "Q4_K_M", 2) == "Q4_K Q6_K Q4_K Q6_K"
    assert types("--pure", "--leave-output-tensor", source, out, "Q4_K_M") == "Q4_K Q4_K Q4_K F16"
    flags = ("--token-embedding-type", "q8_0", "--output-tensor-type", "bf16")
    named = ("--tensor-type", "_up=q5_k", "--tensor-type", "ffn=iq4_xs")
    assert types(*flags, *named, source, out, "Q2_K", "-t", 1) == "Q8_0 Q3_K Q5_K BF16"
    out.replace(source)
    assert "--allow-requantize" in cli.fails("quantize", source, out, "Q6_K")
    assert types("--allow-requantize", source, out, "Q6_K") == "Q6_K Q6_K Q6_K Q6_K"


def test_quantize_weighs_only_the_tensors_that_are_included(cli, tiny_model, tmp_path):
    names = "blk.0.attn_q.weight", "blk.0.ffn_up.weight"
    sums = [np.geomspace(1e-3, 1, 64, dtype=np.float32)]
    entries = [PendingWeight(f"{name}.in_sum2", DType.F32, (1, 64), sums) for name in names]
    write_gguf(imatrix := tmp_path / "imatrix.gguf", {"general.architecture": ""}, entries)

    def written(*flags):
        cli.ok("quantize", *flags, tiny_model, tmp_path / "out.gguf", "Q4_1")
        return [read_gguf(tmp_path / "out.gguf").weights[name].read().tobytes() for name in names]

    plain, weighed = written(), written("--imatrix", imatrix)
    assert not {*plain} & {*weighed}
    assert written("--imatrix", imatrix, "--include-weights", "attn") == [weighed[0], plain[1]]
    assert written("--imatrix", imatrix, "--exclude-weights", "attn") == [plain[0], weighed[1]]
    assert "not a language model" in cli.fails("quantize", imatrix, tmp_path / "out.gguf", "Q4_1")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("IQ2_XS", "cannot convert to 'IQ2_XS'; the types are"),
        ("Q2_K_S", "give --imatrix"),
        ("Q8_0 --imatrix absent", "absent: no such file"),
        ("Q8_0 --include-weights attn", "need --imatrix"),
        ("Q8_0 --tensor-type q4_0", "takes REGEX=TYPE"),
        ("Q8_0 --tensor-type (=q4_0", "not a valid pattern"),
        ("Q8_0 --tensor-type atn_v=q4_0", "atn_v matches no matrix"),
        ("Q8_0 --output-tensor-type i8", "no installed plugin writes I8"),
        ("Q8_0 -t -3", "threads must be from 1"),
    ],
)
def test_quantize_names_a_wrong_argument(cli, tiny_model, tmp_path, words, message):
    assert message in cli.fails("quantize", tiny_model, tmp_path / "out.gguf", *words.split())
    assert not [*tmp_path.iterdir()]
