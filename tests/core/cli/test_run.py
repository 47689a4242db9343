import os
import re
import subprocess
import sys

import pytest

import ggplug
from ggplug.hub import cache
from support.reciting_model import write_reciting_model
from support.tiny_model import TURN_END, write_tiny_model

GREEDY = ("-n", 16, "--temp", 0)
TEXT = "Une idée\n\nsur deux lignes"


@pytest.fixture
def run(tiny_model):
    return ("run", "-m", tiny_model)


@pytest.fixture(scope="module")
def model(tiny_model):
    with ggplug.load(tiny_model) as loaded:
        yield loaded


def answer(model, *turns, system=None, **options):
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]
    opening = [] if system is None else [{"role": "system", "content": system}]
    return model.chat(opening + messages, **{"max_tokens": 16, "temperature": 0} | options).read()


def test_a_model_from_the_hub_answers(cli, smollm2_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    done = cli("run", "-hf", name, "-p", question, "--temp", 0, "-n", 8)
    # Whether it then ends its turn is a near tie, which instruction sets settle differently.
    assert done.out.startswith("The capital of France is Paris.")
    assert "device: cpu" in done.err


def test_the_reply_goes_to_stdout_and_the_rest_to_stderr(cli, run, model):
    done = cli(*run, "-p", "Hi", "-sys", "Be brief", *GREEDY)
    assert (done.status, done.out) == (0, answer(model, "Hi", system="Be brief") + "\n")
    assert re.fullmatch(r"device: cpu .*\nprompt: .*; reply: 16 tokens, .* tokens/s.*\n", done.err)


def test_reasoning_goes_to_stderr(cli, tmp_path):
    path, template = tmp_path / "reciting.gguf", tmp_path / "chat.jinja"
    write_reciting_model(path, {"only": "Hm, well.</think>\n\nYes indeed."})
    template.write_text("{{ messages[0].content }}<think>")
    done = cli("run", "-m", path, "-p", "Hi", "--chat-template-file", template, *GREEDY)
    assert (done.out, "Hm, well.\n" in done.err) == ("Yes indeed.\n", True)


@pytest.mark.parametrize("prompt", ["-x", "--", "-p", "--help", "- a list", "=", "a=b", "", r"a\n"])
def test_any_text_is_a_prompt(cli, run, model, prompt):
    expected = answer(model, prompt) + "\n"
    assert cli.ok(*run, "-p", prompt, *GREEDY) == expected
    assert cli.ok(*run, f"--prompt={prompt}", *GREEDY) == expected


def test_raw_continues_the_text(cli, run, model):
    for flags, prompt in [(("--no-parse-special",), "<|im_end|>"), ((), [256, TURN_END])]:
        expected = model.complete(prompt, max_tokens=16, temperature=0).read()
        assert cli.ok(*run, "--raw", "-p", "<|im_end|>", *flags, *GREEDY) == expected + "\n"


@pytest.mark.parametrize(
    ("flag", "name", "value"),
    [
        ("--temp", "temperature", 3.0),
        ("--top-k", "top_k", 2),
        ("--top-p", "top_p", 0.4),
        ("--min-p", "min_p", 0.7),
        ("--repeat-penalty", "repeat_penalty", 3.0),
        ("--presence-penalty", "presence_penalty", -2.0),
        ("-s", "seed", 2),
    ],
)
def test_each_sampling_flag_reaches_its_sampler(cli, run, model, flag, name, value):
    usual = {"temperature": 0.8, "seed": 1, "max_tokens": 40}
    expected = answer(model, "Hi", **usual | {name: value})
    assert expected != answer(model, "Hi", **usual)
    assert cli.ok(*run, "-p", "Hi", "-n", 40, "-s", 1, flag, value) == expected + "\n"


def test_stop_strings_add_up(cli, run, model):
    whole = answer(model, "Hi")
    out = cli.ok(*run, "-p", "Hi", *GREEDY, "--stop", whole[4:8], "--stop", "-")
    assert out == whole[: whole.index(whole[4:8])] + "\n"


def test_a_command_pasted_from_llama_cpp_works(cli, run):
    pasted = "-c 0 -n -1 -s -1 -ngl all -fa on --jinja -t 1 -b 2048 -ctk F16 -ctv F32 --top-k -1"
    pasted += " --no-mmap -st --no-display-prompt -dev none"
    first, second = (cli(*run, "--raw", "-p", "Hi", *pasted.split()) for _ in range(2))
    assert len(first.out) == 256 - 3 + 1
    assert "the context (-c) is full" in first.err
    assert first.out != second.out


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_files_are_read_as_people_save_them(cli, run, model, tmp_path, mark, encoding, newline):
    template = "{% if greet %}\né\n{% endif %}\n{{ messages[0].content }}"
    for name, text in {"prompt": TEXT, "template": template}.items():
        (tmp_path / name).write_bytes(f"{mark}{text}\n".replace("\n", newline).encode(encoding))
    files = ("-f", tmp_path / "prompt", "--chat-template-file", tmp_path / "template")
    done = cli(*run, *files, "--chat-template-kwargs", '{"greet": true}', *GREEDY)
    expected = model.complete(f"é\n{TEXT}", max_tokens=16, temperature=0)
    assert done.out == expected.read() + "\n"
    assert f"prompt: {expected.prompt_tokens} tokens" in done.err


@pytest.mark.parametrize("flag", ["-f", "--chat-template-file"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-32"])
def test_a_file_in_another_encoding_gets_a_message(cli, run, tmp_path, flag, encoding):
    (tmp_path / "old.txt").write_bytes(TEXT.encode(encoding))
    assert re.search(r"old.txt .*save it as UTF-8", cli.fails(*run, flag, tmp_path / "old.txt"))


@pytest.mark.parametrize("flag", ["-f", "--chat-template-file"])
def test_an_empty_file_is_not_answered(cli, run, tmp_path, flag):
    (tmp_path / "blank.txt").write_bytes(b"\xef\xbb\xbf\r\n")
    assert "blank.txt is empty" in cli.fails(*run, flag, tmp_path / "blank.txt")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-f absent.txt", "absent.txt: No such file"),
        ("-p", "-p needs a value"),
        ("-p two words", "unrecognized arguments: words"),
        ("-p a -mx 0", "unknown flag -mx"),
        ("-p a --tem 0", "unknown flag --tem"),
        ("-p a -n ten", "invalid int value: 'ten'"),
        ("-p a -n -3", "-n must be"),
        ("-p a --top-p 2", "top_p must be"),
        ("-p a -c 8", "no room for a reply in a context of 8"),
        ("-p a -b 0", "batch size"),
        ("-p a -ub 0", "micro-batch size"),
        ("-p a -ctk q9", "f32, f16"),
        ("-p a --chat-template-kwargs {x}", "not JSON"),
        ("-p a --chat-template-kwargs [1]", "a JSON object"),
        ("-p \udcff", "not valid Unicode"),
        ("--raw", "--raw needs a text"),
        ("--raw -p a -sys b", "no chat template"),
        ("-p a --parse-special", "needs --raw"),
    ],
    ids=ascii,
)
def test_a_mistake_gets_one_message(cli, run, flags, message):
    assert message in cli.fails(*run, *flags.split())


def test_a_chat_remembers_and_keeps_its_cache(cli, run, model):
    done = cli(*run, *GREEDY, stdin="\ufeffHi\r\n\nAnd?\n/clear\nAnd?\n/exit\nunread".encode())
    first = answer(model, "Hi")
    assert done.out.split() == [first, answer(model, "Hi", first, "And?"), answer(model, "And?")]
    counts = re.findall(r"prompt: (\d+) tokens \((\d+) cached", done.err)
    assert int(counts[1][1]) == int(counts[0][0]) + 15


def test_a_full_context_costs_only_the_oldest_turns(cli, run, model):
    done = cli(*run, *GREEDY, "-sys", "S", "-c", 128, stdin=b"one\ntwo\nthree\n")
    replies = done.out.split()
    assert replies[2] == answer(model, "two", replies[1], "three", system="S")
    assert (done.status, done.err.count("forgets 1 earlier turn")) == (0, 1)


@pytest.mark.parametrize(("line", "message"), [(b"x" * 300, "no room"), (b"\xff", "Unicode")])
def test_a_refused_line_loses_nothing(cli, run, model, line, message):
    done = cli(*run, *GREEDY, stdin=b"Hi\n" + line + b"\nAnd?\n")
    first, second = done.out.split()
    assert second == answer(model, "Hi", first, "And?")
    assert (done.status, done.err.count(message)) == (1, 1)


def test_a_wrong_command_is_named_and_never_sent(cli, run, model):
    lines = ["/regen", "/hlep", "/read", "/clear all", "/Help ", "/etc/x?", " /bye", "/bye", "Hi"]
    done = cli(*run, *GREEDY, stdin="\n".join(lines).encode())
    first = answer(model, "/etc/x?")
    assert (done.status, done.out.split()) == (1, [first, answer(model, "/etc/x?", first, " /bye")])
    for message in ("no question", "unknown command /hlep", "a file name", "nothing more"):
        assert message in done.err
    assert "/read FILE   adds" in done.err


def test_regen_replaces_the_last_reply_and_takes_the_next_seed(cli, run, model):
    done = cli(*run, "-n", 16, "--temp", 1, "-s", 7, stdin=b"Hi\n/regen\nAnd?\n")
    first, second = (answer(model, "Hi", temperature=1, seed=seed) for seed in (7, 8))
    third = answer(model, "Hi", second, "And?", temperature=1, seed=7)
    assert (done.out.split(), first != second) == ([first, second, third], True)


def test_regen_after_a_refusal_leaves_the_earlier_reply_alone(cli, run):
    done = cli(*run, *GREEDY, stdin=b"Hi\n" + b"x" * 300 + b"\n/regen\n/clear\n/regen\n")
    assert (len(done.out.split()), done.err.count("no room")) == (1, 2)
    assert "no question" in done.err


@pytest.mark.parametrize(
    "spelling", ["{}/Al's notes", '"{}/Al\'s notes" ', r"~/Al\'s\ notes", r"'{}/Al'\''s notes'"]
)
def test_read_adds_a_file_to_one_question(cli, run, model, tmp_path, monkeypatch, spelling):
    if "\\" in spelling and os.name != "posix":
        pytest.skip("a backslash is a separator here")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "Al's notes").write_bytes("é\r\nb\r\n".encode("utf-16"))
    done = cli(*run, *GREEDY, stdin=f"/read {spelling.format(tmp_path)}\nSo?\nAnd?\n".encode())
    first = answer(model, asked := "File Al's notes:\n\né\nb\n\nSo?")
    assert done.out.split() == [first, answer(model, asked, first, "And?")]


@pytest.mark.parametrize(
    ("line", "data", "message"),
    [
        ("/read absent", b"", "No such file"),
        ("/read -", b"", "No such file"),
        ("/read a\0", b"", "NUL"),
        ("/read .", b"", "not a file"),
        ("/read huge", b"", "larger than 64.0 MiB"),
        ("/read file", b"\xe9", "save it as UTF-8"),
        ("/read file", b"x" * 300, "no room"),
        ("/image file", b"x", "cannot take images"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_refused_file_is_left_out(cli, run, model, tmp_path, monkeypatch, line, data, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_bytes(data)
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(2**26 + 1)
    done = cli(*run, *GREEDY, stdin=f"{line}\nHi\n".encode())
    assert (done.status, done.out.split()) == (1, [answer(model, "Hi")])
    assert message in done.err


@pytest.fixture
def prompts(monkeypatch):
    """The ids that each reply was asked to follow."""
    seen, reply = [], ggplug.Model._reply

    def noted(self, prompt, *arguments, **options):
        seen.append(list(prompt))
        return reply(self, prompt, *arguments, **options)

    monkeypatch.setattr(ggplug.Model, "_reply", noted)
    return seen


def test_the_prompt_and_files_are_joined_and_a_dash_is_stdin(cli, tiny_model, tmp_path, prompts):
    (notes := tmp_path / "notes.txt").write_text("One.\n")
    words = ("run", "-m", tiny_model, "--raw", "-n", 1, "-p", "Summarize:")
    cli.ok(*words, "-f", notes, "-f", "-", stdin=b"Two \\n.\n")
    assert bytes(prompts[0][1:]) == b"Summarize:\n\nOne.\n\nTwo \\n."


def test_stdin_is_left_unread_with_a_notice(tiny_model):
    line = 'echo kept | { "$0" -m ggplug run -m "$1" -dev cpu -p Hi -n 0; cat; }'
    done = subprocess.run(
        ["sh", "-c", line, sys.executable, tiny_model], capture_output=True, text=True
    )
    assert done.stdout == "\nkept\n"
    assert "add -f -" in done.stderr


def test_a_raw_prompt_has_escapes_and_control_tokens(cli, tiny_model, prompts):
    text = r"<|im_end|>\n\xc3\xa9\q"
    for flags in (["--raw"], ["--raw", "--no-escape", "--no-parse-special"], []):
        cli.ok("run", "-m", tiny_model, "-n", 1, "-p", text, *flags)
    assert prompts[0] == [256, 258, 10, 259, *b"\\q"]
    assert bytes(prompts[1][1:]) == text.encode()
    assert text.encode() in bytes(it for it in prompts[2] if it < 256)


def test_the_files_sampling_settings_are_below_the_flags(cli, tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", {"general.sampling.top_k": 1})
    words = ("run", "-m", path, "-p", "Hi", "-n", 20, "-s")
    assert len({cli.ok(*words, seed) for seed in range(3)}) == 1
    assert len({cli.ok(*words, seed, "--top-k", 40) for seed in range(3)}) == 3


def test_a_repeated_flag_is_never_dropped_in_silence(cli, tiny_model):
    assert "-m was given twice" in cli.fails("serve", "-m", "a", "-m", "b")
    assert "-p was given twice" in cli.fails("run", "-m", tiny_model, "-p", "a", "-p", "b")
    done = cli("run", "-m", tiny_model, "-p", "a", "-n", 1, "-n", 2)
    assert (len(done.out), "its last value counts" in done.err) == (3, True)


def test_a_draft_model_takes_llama_cpps_flags_and_changes_no_text(cli, run, tiny_model):
    prompt = (*run, "-p", "Hi", "-n", 60, "--temp", 0)
    flags = (
        "-md",
        tiny_model,
        "-ngld",
        99,
        "--draft-max",
        16,
        "--draft-min",
        5,
        "--spec-draft-p-min",
        0.1,
    )
    plain, drafted = cli(*prompt, "--spec-type", "none"), cli(*prompt, *flags)
    assert (drafted.status, drafted.out) == (0, plain.out)
    assert re.search(r"drafts: \d+ of \d+ right", drafted.err)
    assert "drafts" not in plain.err
    assert "have no effect" in cli(*prompt, *flags, "--spec-type", "ngram").err
    assert "draft model" in cli.ok("plan", "-m", tiny_model, "-md", tiny_model)
    assert "-md" in cli.fails("bench", "-m", tiny_model, "-md", tiny_model)
