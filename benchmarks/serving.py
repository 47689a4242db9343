"""Times `ggplug serve` over HTTP, beside llama-batched-bench, on the CPU.

Our figures include HTTP, sampling, text and this client. The peer's are its model's steps alone,
with its better setting of repacking. Each figure is the median of the rounds.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import median, quantiles
from typing import Any

from ggplug.server.body import MAX_BODY_BYTES, MAX_CONTAINERS, MAX_VALUES
from ggplug.tokenizer.tokenizer import MAX_CHARACTERS_PER_POSITION
from harness import GGPLUG, Table, in_turns, new_parser, peer, run_stages, small_model

PREFIX_TOKENS, SUFFIX_TOKENS = 2000, 16
RUDE_CLIENTS, RUDE_CONTEXT = 3, 131_072
# Ordinary tokens in any vocabulary. No two prompts start alike, so none is cached by chance.
TOKEN_IDS = range(1000, 30000)

random = Random(0)


@dataclass(frozen=True)
class Stream:
    """When a request was sent, and when each of its pieces of text came."""

    sent: float
    arrivals: list[float]
    usage: dict[str, Any]

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent


def model_of(args: argparse.Namespace) -> Path:
    return Path(args.model or small_model(args, "Q8_0"))


@contextmanager
def serving(args: argparse.Namespace, sequences: int, context: int) -> Iterator[int]:
    """The port of a server that has answered once."""
    flags = ("-dev", "cpu", "-t", args.threads, "-np", sequences, "-c", context, "--port", 0)
    command = [*GGPLUG, "serve", "-m", str(model_of(args)), "--spec-type", "none", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            said = ""
            while not (line := server.stderr.readline()).startswith("listening on "):
                said += line or sys.exit(f"the server did not start:\n{said}")
            port = int(line.rpartition(":")[2])
            together(port, [prompt_of(args.n_prompt)], 8)
            yield port
        finally:
            server.terminate()


def prompt_of(length: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=length)


async def stream(port: int, prompt: list[int], tokens: int) -> Stream:
    """This client shares the cores with the server, so it parses nothing until the end."""
    options = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    body = json.dumps({"prompt": prompt, "max_tokens": tokens, "seed": prompt[0], **options})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    sent, received = time.perf_counter(), []
    writer.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
    while data := await reader.read(1 << 16):
        received.append((time.perf_counter(), data))
    writer.close()
    lines = b"".join(data for _, data in received).splitlines()
    if b"data: [DONE]" not in lines:
        sys.exit(f"a request failed: {lines[-5:]}")
    usage = json.loads([line for line in lines if line.startswith(b"data: {")][-1][6:])["usage"]
    arrivals = [at for at, data in received for _ in range(data.count(b'"finish_reason": null'))]
    return Stream(sent, arrivals or [received[-1][0]], usage)


def together(port: int, prompts: Sequence[list[int]], tokens: int) -> list[Stream]:
    async def all_at_once() -> list[Stream]:
        return await asyncio.gather(*(stream(port, prompt, tokens) for prompt in prompts))

    return asyncio.run(all_at_once())


def our_figures(args: argparse.Namespace, port: int, count: int) -> list[float]:
    """Tokens per second overall and in decode, then both latencies' medians and tails in ms."""
    done = together(port, [prompt_of(args.n_prompt) for _ in range(count)], args.n_gen)
    seconds = max(stream.arrivals[-1] for stream in done) - min(stream.sent for stream in done)
    # From the last first token to the first last token, all streams decode and none has a prompt.
    start, end = (
        max(stream.arrivals[0] for stream in done),
        min(stream.arrivals[-1] for stream in done),
    )
    decoded = sum(start < at <= end for stream in done for at in stream.arrivals)
    figures = [
        sum(stream.usage["completion_tokens"] for stream in done) / seconds,
        decoded / (end - start),
    ]
    gaps = [later - earlier for stream in done for earlier, later in pairwise(stream.arrivals)]
    for times in ([stream.first_token for stream in done], gaps):
        tail = quantiles(times, n=100, method="inclusive")[-1] if times[1:] else times[0]
        figures += [1000 * median(times), 1000 * tail]
    return figures


def peer_figures(args: argparse.Namespace, context: int, repack: str) -> list[list[float]]:
    """For each count: the same two rates, the time for all prompts, and the mean step."""
    counts = ",".join(map(str, args.streams))
    flags = ("-npp", args.n_prompt, "-ntg", args.n_gen, "-npl", counts, "-c", context, repack)
    done = peer(args, "llama-batched-bench", model_of(args), *flags, "--output-format", "jsonl")
    return [
        [
            row["pl"] * row["tg"] / row["t"],
            row["speed_tg"],
            1e3 * row["t_pp"],
            1e3 * row["t_tg"] / row["tg"],
        ]
        for row in map(json.loads, done.stdout.strip().splitlines())
    ]


def streams(args: argparse.Namespace) -> Table:
    """Streams that start together: generated tokens per second in all, and latencies in ms."""
    context = max(args.streams) * (args.n_prompt + args.n_gen)
    with serving(args, max(args.streams), context) as port:
        results = in_turns(
            args.rounds,
            lambda: [our_figures(args, port, count) for count in args.streams],
            *(partial(peer_figures, args, context, f"--{setting}") for setting in args.repack),
        )
    yield (
        *("streams", "engine", "overall", "in decode"),
        *("first token", "99th percentile", "between tokens", "99th percentile"),
    )
    for index, count in enumerate(args.streams):
        own, *peers = (
            [median(column) for column in zip(*(figures[index] for figures in rounds), strict=True)]
            for rounds in results
        )
        overall, decode, first, between = max(peers)
        ratios = (
            f"{rate:.0f} ({rate / other:.2f}×)"
            for rate, other in ((own[0], overall), (own[1], decode))
        )
        yield str(count), "ggplug", *ratios, *(f"{figure:.1f}" for figure in own[2:])
        yield (
            "",
            "llama.cpp",
            f"{overall:.0f}",
            f"{decode:.0f}",
            f"{first:.1f}",
            "",
            f"{between:.1f}",
            "",
        )


def prefix(args: argparse.Namespace) -> Table:
    """Milliseconds to the first token after a new 2,000-token prefix, and after a repeated one."""
    yield "new", "repeated", "cached tokens", "ratio"
    pairs = []
    with serving(args, 4, 4 * PREFIX_TOKENS) as port:
        for _ in range(args.rounds):
            shared = prompt_of(PREFIX_TOKENS)
            pairs.append([together(port, [shared + prompt_of(SUFFIX_TOKENS)], 4)[0] for _ in "12"])
    new, repeated = (1000 * median(pair[i].first_token for pair in pairs) for i in (0, 1))
    cached = min(stream.usage["prompt_tokens_details"]["cached_tokens"] for _, stream in pairs)
    yield f"{new:.0f}", f"{repeated:.1f}", str(cached), f"{new / repeated:.1f}"


def rude_bodies() -> dict[str, dict[str, Any]]:
    """Each is within the limit on a body's size, or of as many values as a body may have."""
    size, chat = MAX_BODY_BYTES - 1000, [{"role": "user", "content": "Hi"}]
    most = MAX_CHARACTERS_PER_POSITION * RUDE_CONTEXT
    patterns = {"allOf": [{"type": "string", "pattern": f"a{i}"} for i in range(30)]}
    return {
        "8 MB of spaces": {"prompt": " " * size},
        "the most spaces that are encoded": {"prompt": " " * most, "max_tokens": 0},
        "780,000 CJK characters": {
            "prompt": "".join(chr(0x4E00 + i % 9000) for i in range(780_000))
        },
        "the same in a chat": {"messages": [{"role": "user", "content": "<漢" * 390_000}]},
        "8 MB of []": {"prompt": "a", "x": [[]] * (size // 3)},
        "the most arrays": {"prompt": "a", "x": [[]] * (MAX_CONTAINERS - 9), "max_tokens": 0},
        "the most numbers": {"prompt": "a", "x": [0.12345] * (MAX_VALUES - 9), "max_tokens": 0},
        "the most ids": {"prompt": [1000] * (MAX_VALUES - 9)},
        "the most keys": {
            "prompt": "a",
            "logit_bias": dict.fromkeys(range(MAX_VALUES // 2 - 9), 1),
        },
        "the most messages": {"messages": chat * 16_384, "max_tokens": 0},
        "a schema that compiles for hours": {
            "prompt": "a",
            "response_format": {"type": "json_object", "schema": patterns},
        },
    }


def rude(args: argparse.Namespace) -> Table:
    """One stream's longest gap between tokens in ms, over all rounds, while others misbehave."""

    async def send(port: int, path: str, body: bytes, sent: int | None, reads: bool) -> str:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(head.encode() + body[:sent])
        status = (
            (await reader.readline()).split()[1].decode() if reads else await asyncio.sleep(2, "")
        )
        writer.close()
        return status

    async def beside(port: int, *request: Any) -> tuple[str, float]:
        others = asyncio.gather(*(send(port, *request) for _ in range(RUDE_CLIENTS)))
        gaps = []
        while not others.done():
            own = await stream(port, prompt_of(4), args.n_gen)
            gaps += [later - earlier for earlier, later in pairwise([own.sent, *own.arrivals])]
        return "/".join(sorted(set(await others))), max(gaps)

    flood = {"prompt": ["a"] * 2, "max_tokens": 2000, "logprobs": 20, "stream": True}
    kinds = [("never read", flood, None, False), ("half a request", flood, -1, False)]
    kinds += [(name, body, None, True) for name, body in rude_bodies().items()]
    yield f"{RUDE_CLIENTS} clients send", "status", "longest gap"
    with serving(args, 8, RUDE_CONTEXT) as port:
        for name, body, *manner in kinds:
            path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
            data = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
            found = [asyncio.run(beside(port, path, data, *manner)) for _ in range(args.rounds)]
            yield name, found[0][0], f"{1000 * max(gap for _, gap in found):.0f}"


def main() -> None:
    parser = new_parser(__doc__, (streams, prefix, rude))
    add, settings = parser.add_argument, ("repack", "no-repack")
    add("-m", "--model", type=Path, help="in place of SmolLM2-135M Q8_0")
    add("--streams", type=int, nargs="+", default=(1, 4, 8, 32), metavar="N")
    add(
        "--repack", nargs="+", choices=settings, default=settings, help="the peer's settings to try"
    )
    add("-p", "--n-prompt", type=int, default=128)
    add("-n", "--n-gen", type=int, default=128)
    run_stages(parser.parse_args())


if __name__ == "__main__":
    main()
