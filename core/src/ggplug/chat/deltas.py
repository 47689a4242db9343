"""The pieces that a reply comes in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before any sampler, bias or grammar."""

    token: int
    piece: bytes
    value: float
    likeliest: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Delta:
    """More text, more reasoning, the start of a call to `tool`, or more of its JSON `arguments`."""

    text: str = ""
    reasoning: str = ""
    tool: str = ""
    arguments: str = ""
    logprob: Logprob | None = None
    call_id: str = ""
    """Comes with `tool`."""
