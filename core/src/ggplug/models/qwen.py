"""Qwen 2 and 3: Llama's decoder, with RoPE pairs half a head apart."""

from ggplug.graph import Tensor
from ggplug.models.checkpoint import Checkpoint
from ggplug.models.llama import Variant, decoder
from ggplug.models.step import Step


def qwen2(model: Checkpoint, g: Step) -> Tensor:
    """Has biases on Q, K and V, which the decoder applies wherever a file has them."""
    return decoder(model, g, Variant(interleaved_rope=False))


def qwen3(model: Checkpoint, g: Step) -> Tensor:
    """Normalizes each head of Q and K before RoPE."""
    return decoder(model, g, Variant(interleaved_rope=False, head_norms=True))
