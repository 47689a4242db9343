import json

import pytest

from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.gguf_writer import write_gguf
from ggplug.graph import DType
from ggplug.tools.synth import SHAPES, Shape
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
    assert "no such folder" in cli.fails("convert", tmp_path / "absent", tmp_path / "out.gguf")
    assert "cannot convert to" in cli.fails("convert", "a/b", tmp_path / "x", "--type", "Q4_K")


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
