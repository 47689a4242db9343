"""Seeded models that speak, and ways to make them draft."""

from dataclasses import replace
from random import Random

import numpy as np

from ggplug.engine.driver import Driver
from ggplug.engine.speculation.costs import StepCosts
from ggplug.engine.speculation.drafter import Drafter, Guess
from ggplug.engine.speculation.speculator import Speculator
from ggplug.models.registry import find_architecture
from ggplug.tools.synth import TINY_SHAPES, synth
from support.tiny_model import rewrite, tiny_metadata

# They end just before, at and after a page's edge, and repeat themselves.
PROMPTS = [(Random(n).choices(range(97, 123), k=9) * 9)[:n] for n in (29, 64, 7)]


def speaking(folder, architecture, seed=0, **changes):
    """A tiny model in F32 with the tiny vocabulary."""
    shape = replace(find_architecture(architecture).tiny, **changes)
    path = folder / f"{architecture}-{seed}-{len(list(folder.iterdir()))}.gguf"
    synth(shape, path, "F32", seed=seed)
    words = {key: value for key, value in tiny_metadata().items() if key.startswith("tokenizer.")}
    return rewrite(path, path.with_name(f"speaking-{path.name}"), words)


def small(folder, architecture, seed=0, **changes):
    experts = TINY_SHAPES[architecture].experts
    sizes = {
        "width": 64,
        "feed_forward": 64,
        "experts": experts and replace(experts, feed_forward=32),
    }
    return speaking(folder, architecture, seed, **sizes | changes)


class Guesser(Drafter):
    """Knows the `texts`, and is sure of itself, but often guesses at random."""

    def __init__(self, texts, right=0.75):
        self.texts, self.right, self.random = texts, right, Random(0)

    def guess(self, drafts):
        return [Guess(self.token(it.text), 0.99, object()) for it in drafts]

    def token(self, text):
        known = (it[len(text)] for it in self.texts if it[: len(text)] == text != it)
        wrong = self.random.randrange(260)
        return next(known, wrong) if self.random.random() < self.right else wrong


def eager(model, drafters=None):
    """Has the model draft as if rows and drafters cost almost nothing, whatever the clock says."""
    runner = model._runner
    speculator = Speculator(runner, drafters)
    speculator.timed = lambda *_: None
    speculator._costs = StepCosts(runner.step.graph, 128, 64)
    speculator._costs.by_rows = [1 + rows / 1000 for rows in range(129)]
    for drafter in speculator.drafters:
        drafter.cost = min(drafter.cost, 1e-6)
    model._driver = Driver(runner, speculator)
    return speculator


def outcomes(model, prompts=PROMPTS, *, together=True, **options):
    """All that each reply says, and then the counts of drafted and of accepted tokens."""

    def start(prompt):
        defaults = {"max_tokens": 45, "seed": len(prompt), "logprobs": 2, "ignore_eos": True}
        return model.complete(prompt, **defaults | options)

    replies = list(map(start, prompts)) if together else []
    found = []
    for index, prompt in enumerate(prompts):
        replies += [] if together else [start(prompt)]
        reply = replies[index]
        found.append((reply.read(), reply.tokens, reply.logprobs, reply.finish_reason))
    drafted, accepted = np.sum([(it.drafted_tokens, it.accepted_tokens) for it in replies], axis=0)
    return found, drafted, accepted


def texts_of(found, prompts=PROMPTS):
    return [prompt + tokens for prompt, (_, tokens, *_) in zip(prompts, found, strict=True)]
