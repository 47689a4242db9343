import json

import numpy as np
import pytest

import ggplug
from support.seeded_towers import asking, seeded_picture
from support.tiny_model import write_adapter

GREEDY = ("--temp", 0, "-n", 8)


def rows(output):
    return np.array([*map(json.loads, output.splitlines())], np.float32)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_embed_takes_prompts_and_a_files_lines(cli, tiny_encoder, tmp_path, encoding):
    (tmp_path / "texts").write_bytes("two\r\nthree\r\n \r\n\r\n".encode(encoding))
    with ggplug.load(tiny_encoder) as model:
        expected = model.embed(["one", "two", "three"])
    output = cli.ok("embed", "-m", tiny_encoder, "-p", "one", "-f", tmp_path / "texts")
    assert np.array_equal(rows(output), expected)


def test_embed_reranks_with_a_query(cli, tiny_reranker):
    with ggplug.load(tiny_reranker) as model:
        expected = model.rerank("q", ["a", "b"])
    words = ("embed", "-m", tiny_reranker, "-p", "a", "-p", "b")
    assert np.array_equal(rows(cli.ok(*words, "--query", "q")), expected)
    assert "--query" in cli.fails(*words)


def test_an_encoder_is_planned_and_checked_but_never_chats(cli, tiny_encoder):
    assert json.loads(cli.ok("plan", "-m", tiny_encoder, "--json"))["context"] == 130
    assert "no node diverges" in cli.ok("diverge", "-m", tiny_encoder, "-dev", "cpu")
    assert "nothing to tune" in cli.ok("tune", "-m", tiny_encoder, "-dev", "cpu")
    for words in (["run", "-p", "a"], ["run"], ["bench"], ["profile"]):
        assert "ggplug embed" in cli.fails(*words, "-m", tiny_encoder)


def test_run_shows_images_with_the_prompt_or_in_a_chat(cli, tiny_vision, tmp_path):
    (picture := seeded_picture(40, 30)).save(path := tmp_path / "a, b.png")
    with ggplug.load(tiny_vision[0], mmproj=tiny_vision[1]) as model:
        ids = model.chat_prompt([asking(picture, "What?")])
    words = ("run", "-m", tiny_vision[0], "--mmproj", tiny_vision[1], *GREEDY)
    done = cli(*words, "--image", path, "-p", "What?")
    assert f"prompt: {len(ids)} tokens" in done.err
    assert cli.ok(*words, stdin=f"/image {path}\nWhat?\n".encode()) == done.out
    assert "No such file" in cli.fails(*words, "--image", "absent.png", "-p", "a")
    assert "--mmproj" in cli.fails("run", "-m", tiny_vision[1], "-p", "a")
    plan = json.loads(cli.ok("plan", *words[1:5], "--json"))
    assert plan["projector"][0]["weight_bytes"] > 0


def test_adapters_take_llama_cpps_flags(cli, tiny_model, tmp_path):
    adapter = write_adapter(tiny_model, tmp_path / "a.gguf")

    def text(*flags):
        return cli.ok("run", "-m", tiny_model, "-p", "Hello", *GREEDY, *flags)

    assert text("--lora", adapter) == text("--lora-scaled", f"{adapter}:1") != text()
    assert text("--lora-scaled", adapter, 0) == text()
    assert "no node diverges" in cli.ok(
        "diverge", "-m", tiny_model, "--lora", adapter, "-p", "Hello"
    )
