"""Command lines as model cards and guides give them for llama.cpp."""

import json
import shlex
import shutil
import ssl
import subprocess
from pathlib import Path
from threading import Thread

import openai
import pytest

from ggplug.cli import options
from ggplug.cli.parser import Parser
from ggplug.server import listener
from support.servers import HELLO, Client, wait_until

LINES = Path(__file__).with_name("commands.txt").read_text().splitlines()


@pytest.fixture
def serve(cli, monkeypatch):
    """Runs `ggplug serve` in this process, for as long as `visit` takes with its client."""
    for name in ("gc.freeze", "gc.set_threshold", "sys.setswitchinterval", "signal.signal"):
        monkeypatch.setattr(name, lambda *_: None)
    run = listener._Server.run

    def serving(words, visit):
        def run_and_visit(server, sockets):
            scheme = "https" if server.config.is_ssl else "http"
            client = Client(listener.url(sockets[0], scheme))
            (thread := Thread(target=run, args=(server, sockets))).start()
            try:
                wait_until(lambda: server.started)
                with client.http:
                    visit(client)
            finally:
                server.should_exit = True
                thread.join()

        monkeypatch.setattr(listener._Server, "run", run_and_visit)
        return cli(*words, "--port", 0)

    return serving


@pytest.mark.parametrize("line", LINES)
def test_a_pasted_command_runs(cli, serve, tiny_model, tmp_path, monkeypatch, line):
    def visit(client):
        if "--embedding" in line:
            (vector,) = client.openai.embeddings.create(model="any", input="Hello").data
            answers.extend(map(str, vector.embedding))
        else:
            answers.append(client.chat(max_tokens=4).choices[0].message.content)

    monkeypatch.chdir(tmp_path)
    Path("json.gbnf").write_text('root ::= "{" [a-z]{3} "}"\n')
    words, answers = [tiny_model if w in ("MODEL", "LARGE") else w for w in shlex.split(line)], []
    done = serve(words, visit) if words[0] == "serve" else cli(*words)
    assert done.status == 0, done.err
    assert "".join([done.out, *answers]).strip()
    assert done.err.count("are ignored") <= 1


def test_flags_without_effect_are_named_in_one_notice(cli, tiny_model):
    flags = "--prio 2 -sm row --color -fa off -ctkd q8_0 --mirostat 0 --no_context_shift --jinja"
    done = cli("run", "-m", tiny_model, *flags.split(), "-p", "a", "-n", 1)
    (notice,) = [line for line in done.err.splitlines() if "ignored" in line]
    assert notice.endswith(": --prio, -sm, --color, -fa, -ctkd, --mirostat, --no-context-shift")


@pytest.mark.parametrize(
    ("flags", "modes"),
    [
        ("", ["auto"]),
        ("-lm none,mmap", ["none", "mmap"]),
        ("-mmp 0,1", ["none", "mmap"]),
        ("--no-mmap", ["none"]),
        ("--mlock", ["mlock"]),
        ("--mlock --mmap", ["mmap+mlock"]),
    ],
)
def test_the_older_flags_choose_a_load_mode(flags, modes):
    options.add_model_arguments(parser := Parser(), sweep=True)
    args = parser.parse_args(["-m", "any", *flags.split()])
    assert [options.settings(each).load_mode for each in options.combinations(args)] == modes


def test_plan_shows_what_is_paged(cli, tiny_model):
    words = ("plan", "-m", tiny_model, "-dev", "cpu")
    assert "paged" not in cli.ok(*words)
    assert " weights paged state " in " ".join(cli.ok(*words, "-lm", "mmap").split())
    assert "must be one of auto, none, mmap" in cli.fails(*words, "--load-mode", "map")


def test_one_error_names_every_bad_flag_with_what_to_use(cli):
    flags = "--mirostat 2 --mlock --nonsense -3 --api-prefix /a --slots --yarn-orig-ctx 8 -mg 1"
    error = cli.fails("serve", "-m", "absent", *flags.split())
    names = [word for word in error.replace(";", "").split() if word.startswith("-")]
    assert names == [
        *("--mirostat", "--temp,", "--top-p", "--min-p)", "--nonsense", "--api-prefix"),
        *("--slots", "--yarn-orig-ctx", "-mg", "-dev)", "--help`"),
    ]


def test_the_servers_flags_are_defaults_that_requests_override(serve, tiny_model, tmp_path):
    def visit(client):
        def text(**more):
            return client.chat(extra=more).choices[0].message.content

        assert (text(), text(max_tokens=2), text(logit_bias={"114": 300})) == ("qqqq", "qq", "rrrr")
        assert text(json_schema={"const": 1}) == "1"
        for key, status in (("b", 200), ("filed", 200), ("# note", 401), ("", 401)):
            assert client.http.get("/props", headers={"x-api-key": key}).status_code == status

    (keys := tmp_path / "keys.txt").write_text("# note\r\nfiled\r\n", encoding="utf-8-sig")
    flags = ["-n", 4, "-l", "113+200", "--regex", "[a-z]*", "--api-key", "key,b"]
    assert serve(["serve", "-m", tiny_model, *flags, "--api-key-file", keys], visit).status == 0


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl for a certificate")
def test_https(cli, serve, tiny_model, tmp_path):
    def visit(client):
        context = ssl.create_default_context(cafile=certificate)
        with openai.DefaultHttpxClient(verify=context, trust_env=False) as http:
            body = {"messages": HELLO, "max_tokens": 2, "stream": True}
            url = f"{client.openai.base_url}chat/completions"
            assert http.post(url, json=body).text.endswith("[DONE]\n\n")

    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], capture_output=True)
    words = ["serve", "-m", tiny_model, "--ssl-key-file", key]
    assert serve([*words, "--ssl-cert-file", certificate], visit).status == 0
    assert "a certificate and its key" in cli.fails(*words)


def test_a_conversation_goes_on_after_its_prompt(cli, tiny_model):
    out = cli.ok("run", "-m", tiny_model, "-cnv", "-p", "a", "-n", 3, stdin=b"b\n")
    assert list(map(len, out.split())) == [3, 3]


def test_bench_takes_ranges_and_a_prompt_with_a_reply(cli, tiny_model):
    flags = ["-p", "2-9*2", "-n", "0", "-pg", "16,4", "-r", "1", "-o", "jsonl"]
    rows = map(json.loads, cli.ok("bench", "-m", tiny_model, *flags).splitlines())
    assert [row["test"] for row in rows] == ["pp2", "pp4", "pp8", "pp16+tg4"]


def test_llama_servers_variables_do_not_leave_it_open(cli, serve, tiny_model, monkeypatch):
    def visit(client):
        assert client.http.get("/props").status_code == 401
        assert client.chat(max_tokens=1).choices

    monkeypatch.setenv("LLAMA_API_KEY", "key")
    assert serve(["serve", "-m", tiny_model], visit).status == 0
    monkeypatch.setenv("LLAMA_ARG_SSL_KEY_FILE", "key.pem")
    assert "LLAMA_ARG_SSL_KEY_FILE" in cli.fails("serve", "-m", tiny_model)
