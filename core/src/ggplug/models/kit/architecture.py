"""The one record that tells ggplug all that it knows of an architecture."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ggplug.formats.metadata import Metadata
from ggplug.graph import Array, Tensor
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.config import Config, ConfigRules
from ggplug.models.kit.layout import TensorShapes
from ggplug.models.kit.rope_config import SCALINGS, Scaling
from ggplug.models.kit.shape import Shape
from ggplug.models.kit.spelling import Spelling
from ggplug.models.kit.step import Step
from ggplug.models.kit.tensors import Source, Tensors, Wanted, read_tensor

Keys = Mapping[str, Any]
"""Metadata, by keys that lack the architecture's prefix."""


def _nothing(*_: object) -> dict[str, Any]:
    return {}


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """How a `transformers` checkpoint becomes a GGUF file, where that differs from Qwen 2's."""

    classes: Mapping[str, ConfigRules]
    """By the class's name, less its ending, such as ForCausalLM or Model."""
    is_for: Callable[[Config], bool] = lambda config: True
    """Chooses among architectures that share a class."""
    respell: Callable[[Config], Config] = _nothing
    """The values of config.json's usual keys, where it has others in their place."""
    rename: Callable[[str], str] = str
    """The same for the checkpoint's tensors, whose layers are to be `layers.N`."""
    sizes: Callable[[Config], Mapping[str, Any]] = _nothing
    """Fields of `Shape` that config.json's usual keys do not give."""
    keys: Callable[[Shape, Config], Keys] = _nothing
    """Settings that no `Shape` holds. It raises `ModelError` for one that would be lost."""
    rope_scalings: Mapping[str, Scaling] = field(default_factory=lambda: SCALINGS)
    """By `rope_type`."""
    names: Mapping[str, str] = field(default_factory=dict)
    """A module's or a tensor's name in GGUF -> in transformers."""
    read: Callable[[Tensors, Wanted], Source] = read_tensor
    """Finds a tensor, and puts it in GGUF's order."""
    reorder: Callable[[Checkpoint, str, Array, Array], tuple[Array, Array]] | None = None
    """Does to an adapter's A and B what `read` does to the module's matrix. A `read` of the
    family's own needs it, for adapters in PEFT's format. Where one matrix of the checkpoint gives
    several, B has the rows of them all, and this picks the module's."""
    is_unread: Callable[[Shape, str], bool] = lambda shape, name: False
    """Whether transformers itself never reads the checkpoint's tensor of that name."""


@dataclass(frozen=True, kw_only=True)
class Head:
    """A prediction head: it guesses the token after the next from a model's hidden state."""

    of: str
    """The architecture of the models that it serves."""
    graph: Callable[[Checkpoint, Checkpoint, Step], None]
    """Takes the model, the head and the model's finished step. It names the step's `hidden`, and
    adds the branch `head`, which has `hidden` as an input and as an output, and logits."""
    tensors: Callable[[Shape], TensorShapes] = _nothing
    """Those that a model's own file has for it, with `Shape.head`."""
    marker: str | None = None
    """A tensor that shows that a `transformers` checkpoint has them."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Loading, `convert`, `synth` and the conformance suite all read this."""

    graph: Callable[[Checkpoint, Step], Tensor] | None
    """Adds one step's ops, and returns the logits. None if such a file holds only a head."""
    tiny: Shape
    """A model for tests, with every feature. It also gives the architecture its name."""
    layer_tensors: Callable[[Shape, int], TensorShapes]
    """A layer's tensors, less `blk.N.`."""
    model_tensors: Callable[[Shape], TensorShapes] = _nothing
    """Those outside the layers, other than the embedding, the output and its norm."""
    keys: Callable[[Shape], Keys] = _nothing
    """What a file of that shape has beside the usual keys, or in their place."""
    defaults: Callable[[Metadata], Keys] = _nothing
    """The values of keys that a file lacks, or has under an older spelling."""
    spellings: Sequence[Spelling] = ()
    """How other programs write such a file."""
    optional_sizes: Collection[str] = ()
    """Fields of `Shape` that may be None or not. Any other is None if it is so in `tiny`."""
    seeded_scale: Callable[[Shape, str], float | None] = lambda shape, tensor: None
    """The size of a tensor's random values, where the usual one gives useless activations."""
    conversion: Conversion | None = None
    head: Head | None = None
    """The prediction head that such a file may hold."""
    is_encoder: bool = False
    """Whether it only ever gives vectors or scores. Its graph then ends in `pool`."""
    caveat: Callable[[Checkpoint], str | None] = lambda model: None
    """What the user is told of a file that loads, but does not give its model's own results."""
    has_final_norm: bool = True
    image_token: str | None = None
    """A token that only the vocabularies of its models that can see have."""
    models: str = ""
    """The published models that have it, for the table in docs/models.md."""
    features: str = ""
    """What sets it apart, for the same table."""

    @property
    def name(self) -> str:
        """As in a file's `general.architecture`."""
        return self.tiny.architecture
