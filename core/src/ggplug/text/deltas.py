"""The pieces that a reply comes in."""

from ggplug._frozen import frozen


@frozen
class Logprob:
    """A token's log-probability under the model, before any sampler, bias or grammar."""

    token: int
    piece: bytes
    value: float
    likeliest: tuple["Logprob", ...] = ()


@frozen
class Delta:
    """More text, more reasoning, the start of a call to `tool`, or more of its JSON `arguments`."""

    text: str = ""
    reasoning: str = ""
    tool: str = ""
    arguments: str = ""
    logprob: Logprob | None = None
