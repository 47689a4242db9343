"""Times speculation on the CPU, against plain decoding and beside llama-server.

The servers take turns at each prompt, and each gets it once. A rate is that of the tokens after the
first, as the client sees them.
"""

import argparse
import itertools
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from urllib.request import Request, urlopen

import ggplug
from ggplug.backend import Precision
from ggplug.engine.driver import Driver
from ggplug.engine.generation import Generation
from ggplug.engine.kv_cache import CacheKey
from ggplug.engine.kv_cache import Sequence as Tokens
from ggplug.engine.runner import Runner
from ggplug.engine.sampling import Sampler, Sampling
from ggplug.engine.scoring import score
from ggplug.engine.speculation.drafter import Draft, Guess
from ggplug.engine.speculation.models import PredictionHead
from ggplug.engine.speculation.speculator import Speculator
from ggplug.graph import Extent, ops
from harness import (
    GGPLUG,
    Failed,
    Table,
    in_turns,
    large_model,
    new_parser,
    peer_program,
    run_stages,
    small_model,
    synthetic,
)

PROMPTS = Path(__file__).with_name("prompts.jsonl")
PEER_SETTINGS = {
    "plain": (),
    "its default": ("--spec-default",),
    "ngram-simple": (
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        3,
        "--spec-ngram-simple-size-m",
        8,
    ),
    "draft": ("--spec-type", "draft-simple", "--spec-draft-n-max", 8, "--spec-draft-p-min", 0.75),
}
TOPICS = ("the sea", "a city", "bread", "music", "winter", "bees", "a bridge", "the moon")
PROSE = (
    "Write a short story about",
    "Write an essay on",
    "Explain the history of",
    "Tell a child about",
)
DEPTH = 32


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    first: float
    last: float


@contextmanager
def server(args: argparse.Namespace, *words: object) -> Iterator[str]:
    """The address of a server that is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(word) for word in (*words, "-t", args.threads, "--port", port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        try:
            while True:
                if child.poll() is not None:
                    raise Failed(f"{' '.join(command)} did not start")
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            child.terminate()


def ask(address: str, prompt: str, **fields: object) -> Answer:
    fields |= {"messages": [{"role": "user", "content": prompt}], "stream": True}
    fields |= {"stream_options": {"include_usage": True}, "cache_prompt": False}
    request = Request(
        f"{address}/v1/chat/completions",
        json.dumps(fields).encode(),
        {"Content-Type": "application/json"},
    )
    with urlopen(request) as response:
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    events = [(at, json.loads(line[6:])) for at, line in lines]
    pieces = [
        (at, piece)
        for at, event in events
        for choice in event["choices"]
        if (piece := choice["delta"].get("content"))
    ]
    text = "".join(piece for _, piece in pieces)
    return Answer(text, events[-1][1]["usage"]["completion_tokens"], pieces[0][0], events[-1][0])


def kinds(args: argparse.Namespace) -> Table:
    """Tokens per second for each kind of prompt, and the gain over ggplug's plain decoding."""
    prompts = [json.loads(line) for line in PROMPTS.read_text("utf-8").splitlines()]
    names = list(dict.fromkeys(prompt["kind"] for prompt in prompts))
    model, draft = (
        ("-m", args.model or large_model(args), "-c", 2048, "-np", 1),
        ("-md", small_model(args, "Q8_0")),
    )
    own = (*GGPLUG, "serve", *model, "-dev", "cpu")
    commands = {"plain": (*own, "--spec-type", "none"), "default": own, "draft": (*own, *draft)}
    for name, flags in PEER_SETTINGS.items() if args.peer else ():
        peer = (peer_program(args, "llama-server"), *model, "-ngl", 0, "-fa", "on", *flags)
        commands[f"llama.cpp, {name}"] = (*peer, *(draft if name == "draft" else ()))

    yield "temperature", "engine", *names, "replies as its plain ones"
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(server(args, *words)) for name, words in commands.items()
        }
        for temperature in args.temperatures:
            fields = {"temperature": temperature, "seed": 1, "max_tokens": args.n_gen}
            # The peer is held against us at temperature 0 alone.
            answers = {
                name: list[Answer]() for name in servers if not temperature or "llama" not in name
            }
            for number, prompt in enumerate(prompts):
                for name in list(answers)[:: -1 if number % 2 else 1]:
                    answers[name].append(ask(servers[name], prompt["prompt"], **fields))

            def rate(found: Sequence[Answer], kind: str) -> float:
                own = [
                    answer
                    for answer, prompt in zip(found, prompts, strict=True)
                    if prompt["kind"] == kind
                ]
                return sum(answer.tokens - 1 for answer in own) / sum(
                    answer.last - answer.first for answer in own
                )

            for name, found in answers.items():
                plain = answers["llama.cpp, plain" if "llama" in name else "plain"]
                same = sum(one.text == other.text for one, other in zip(found, plain, strict=True))
                rates = ((rate(found, kind), rate(answers["plain"], kind)) for kind in names)
                cells = (f"{own:.1f} ({own / base:.2f}×)" for own, base in rates)
                yield f"{temperature:g}", name, *cells, f"{same} of {len(prompts)}"


def crowd(args: argparse.Namespace) -> Table:
    """Streams of prose from SmolLM2-135M: tokens per second in all, as the median of the rounds."""
    prompts = [f"{task} {topic}." for task in PROSE for topic in TOPICS]
    own = (*GGPLUG, "serve", "-m", small_model(args, "Q8_0"), "-dev", "cpu", "-np", len(prompts))

    def rate(address: str, count: int) -> float:
        one = partial(ask, address, seed=1, max_tokens=args.n_gen // 2)
        with ThreadPoolExecutor(count) as threads:
            answers = list(threads.map(one, prompts[:count]))
        seconds = max(answer.last for answer in answers) - min(answer.first for answer in answers)
        return sum(answer.tokens for answer in answers) / seconds

    yield "streams", "plain", "default", "ratio", "by round"
    with server(args, *own, "--spec-type", "none") as plain, server(args, *own) as default:
        for count in (8, 32):
            rates = in_turns(
                args.rounds, *(partial(rate, each, count) for each in (plain, default))
            )
            ratios = [after / before for before, after in zip(*rates, strict=True)]
            cells = (f"{median(each):.1f}" for each in rates)
            yield (
                str(count),
                *cells,
                f"{median(ratios):.3f}",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
            )


class ArrangedHead(PredictionHead):
    """Does all of a head's work. A seeded head is never right, so its guesses are replaced."""

    text: Sequence[int] = ()
    # Exactly three in four, since so few guesses at random would stray far from that.
    are_wrong = (
        wrong for turn in itertools.count() for wrong in Random(turn).sample((0, 0, 0, 1), 4)
    )

    def guess(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        super().guess(drafts)
        tokens = (self.text[len(draft.text)] ^ next(self.are_wrong) for draft in drafts)
        return [Guess(token, 0.75, 0) for token in tokens]


def head(args: argparse.Namespace) -> Table:
    """A prediction head on `qwen3.5-9b` in Q4_K_M, with three in four of its guesses made right."""
    path = synthetic(args, "qwen3.5-9b", "Q4_K_M")
    load = partial(ggplug.load, path, device="cpu", threads=args.threads, context=512)
    with load(speculation="none") as plain, load(speculation="mtp") as headed:
        drafter = ArrangedHead(headed._runner)
        drivers = (
            Driver(plain._runner),
            Driver(headed._runner, Speculator(headed._runner, [drafter])),
        )

        def generated(driver: Driver) -> Generation:
            sampler = Sampler(Sampling(temperature=0), driver._runner.step)
            generation = Generation(
                Tokens([1, 2, 3], key=CacheKey(object())), sampler, args.n_gen // 3
            )
            driver.submit(generation)
            driver.run_until(lambda: generation.is_over)
            drafter.text = drafter.text or generation.sequence.tokens
            if generation.error or generation.sequence.tokens != drafter.text:
                raise Failed(f"the replies differ: {generation.error}")
            return generation

        rounds = in_turns(args.rounds, *(partial(generated, driver) for driver in drivers))
    before, after = (
        median((len(own.tokens) - 1) / own.generation_seconds for own in each) for each in rounds
    )
    counts = (
        sum(getattr(own, name) for own in rounds[1])
        for name in ("accepted_tokens", "drafted_tokens")
    )
    yield "plain", "with the head", "ratio", "accepted"
    yield f"{before:.2f}", f"{after:.2f}", f"{after / before:.2f}", "{} of {}".format(*counts)


def rows(args: argparse.Namespace) -> Table:
    """The ceiling: a step's time by its rows, and the gain if every drafted token were right."""
    counts = (1, 2, 4, 8, 16)
    yield "rows", *(str(count) for count in counts), "at the int8 peak"
    for path in (args.model or large_model(args), synthetic(args, "qwen3.5-9b", "Q4_K_M")):
        with ggplug.load(
            path, device="cpu", threads=args.threads, context=1024, speculation="none"
        ) as model:
            runner = model._runner
            sequence = runner.start(range(DEPTH))
            score(runner, {sequence: 1}, ())

            def seconds(count: int, runner: Runner = runner, sequence: Tokens = sequence) -> float:
                sequence.tokens += range(count)
                started = time.perf_counter()
                score(runner, {sequence: count}, [runner.step.top_ids])
                return time.perf_counter() - started

            times = list(map(median, in_turns(args.rounds, *(partial(seconds, n) for n in counts))))
            pieces = (piece.op for node in runner.step.graph.nodes for piece in node.primitives())
            one = {Extent.TOKENS: 1, Extent.OUTPUTS: 1}
            work = sum(op.work({}, one).operations for op in pieces if isinstance(op, ops.Matmul))
            least = work / (runner.devices["cpu"].peak_rate(Precision.INT8) or 1)
        cells = (
            f"{1e3 * own:.0f} ms ({n * times[0] / own:.2f}×)"
            for n, own in zip(counts, times, strict=True)
        )
        yield path.stem, *cells, f"{1e3 * least:.0f} ms a row ({times[0] / least:.2f}×)"


def main() -> None:
    parser = new_parser(__doc__, (kinds, crowd, head, rows))
    add = parser.add_argument
    add("-m", "--model", type=Path, help="in place of SmolLM2-1.7B Q4_K_M")
    add("-n", "--n-gen", type=int, default=192, help="the most tokens in a reply")
    add("--temperatures", type=float, nargs="+", default=(0, 0.8), metavar="T")
    run_stages(parser.parse_args())


if __name__ == "__main__":
    main()
