"""What the graphs of all architectures share: a step's inputs, its state and its outputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from ggplug.errors import ModelError
from ggplug.graph import (
    Builder,
    Counts,
    DType,
    Extent,
    Graph,
    Op,
    RecurrentState,
    SampleRule,
    Tensor,
    ops,
)

if TYPE_CHECKING:
    from ggplug.models.kit.adapters import Adapters
    from ggplug.models.kit.cache import LayerCache

PAGE_SIZE = 32
MICRO_BATCH = 512
# A row of logits is as large as a hundred rows of activations, so a step gives only this many.
MAX_OUTPUT_ROWS = 128
# Enough for the usual top-k settings; beyond it the sampler reads the whole row. The sample op
# takes no more.
CANDIDATES = 64
# Pools for windows have one page to spare for each sequence. It must hold the longest draft, the
# token before that, and the 8 tokens that a draft model may catch up on in the same step.
MAX_DRAFT = 23

TOKENS = Tensor("tokens", DType.I32, Extent.TOKENS)
# 1 in a row that is a token, and 0 in one that is given as an embedding.
IS_TOKEN = Tensor("is_token", DType.F32, Extent.TOKENS, (1,))
# A row's address in the cache: its sequence, and its place in that.
POSITIONS = Tensor("positions", DType.I32, Extent.TOKENS)
SEQUENCES = Tensor("sequences", DType.I32, Extent.TOKENS)
# For graphs in which RoPE does not go by the address.
ROPE_POSITIONS = Tensor("rope_positions", DType.I32, Extent.TOKENS)
# In a model that sees, RoPE's time, row and column, and how far a row of an image reads ahead.
AXIAL_POSITIONS = Tensor("axial_positions", DType.I32, Extent.TOKENS, (3,))
LAST_POSITIONS = Tensor("last_positions", DType.I32, Extent.TOKENS)
# POSITIONS in a sequence of more than `StepGraph.short_length` tokens, and 0 in any other.
LONG_POSITIONS = Tensor("long_positions", DType.I32, Extent.TOKENS)
OUTPUT_ROWS = Tensor("output_rows", DType.I32, Extent.OUTPUTS)
# POSITIONS and SEQUENCES at OUTPUT_ROWS.
OUTPUT_POSITIONS = Tensor("output_positions", DType.I32, Extent.OUTPUTS)
OUTPUT_SEQUENCES = Tensor("output_sequences", DType.I32, Extent.OUTPUTS)
SAMPLE_RULES = Tensor("sample_rules", DType.I32, Extent.OUTPUTS, (len(SampleRule._fields),))
SLOT_TABLE = Tensor("slot_table", DType.I32, Extent.SEQUENCES, (2,))
TOKEN_SLOTS = Tensor("token_slots", DType.I32, Extent.TOKENS)
# In an encoder: 1 in the second text of a pair and else 0, and the rows of each whole input.
SEGMENTS = Tensor("segments", DType.I32, Extent.TOKENS)
TEXT_SPANS = Tensor("text_spans", DType.I32, Extent.OUTPUTS, (2,))


@dataclass(frozen=True)
class StepSettings:
    """All sequences draw on the same `pages`, and one of them may take them all.

    State that does not grow with the context is sized for `sequences` at once, and for steps of
    `micro_batch` tokens.
    """

    pages: int
    key_type: DType
    value_type: DType
    sequences: int = 2**16
    micro_batch: int = MICRO_BATCH
    draft_slots: int = 0
    """How many drafted tokens of one step a recurrent model can go back over."""
    most_outputs: int = MAX_OUTPUT_ROWS
    most_sequences: int = MAX_OUTPUT_ROWS
    """In one step."""
    samples: bool = False
    """Whether the graph also draws a token from each row of logits."""


class Pool(NamedTuple):
    """Pages that one table hands out, for every cache that the table addresses.

    The token at position p needs the pages from that of position p − `reach` to its own, or all of
    its sequence's pages if `reach` is None.
    """

    table: Tensor
    pages: int
    reach: int | None = None


class Reach(NamedTuple):
    """How many tokens of its own text a token of an encoder reads, before it and after it."""

    back: int
    ahead: int

    @property
    def spans(self) -> Tensor:
        return Tensor(f"spans.{self.back}.{self.ahead}", DType.I32, Extent.TOKENS, (2,))


class Strength(NamedTuple):
    """An input that has, for each row, `factor` times its sequence's scale for an adapter."""

    adapter: int
    factor: float
    rows: Extent

    @property
    def tensor(self) -> Tensor:
        return Tensor(f"lora.{self.adapter}.{self.factor}.{self.rows}", DType.F32, self.rows, (1,))


class NamedGraph(NamedTuple):
    """A graph, with its outputs by name. An input's name is that of its tensor."""

    graph: Graph
    outputs: dict[str, Tensor]

    def input(self, name: str) -> Tensor:
        return next(tensor for tensor in self.graph.inputs if tensor.name == name)


class StepGraph(NamedTuple):
    """A model's graphs, and the state that they share.

    The first of `pools` keeps every position. `slots` is 0 without recurrent state. The other
    pools and the slots have room for `settings.sequences` at once. A sequence of more than
    `short_length` tokens has other keys at every position. An encoder has a `pooling` and
    `reaches`, and no state.
    """

    main: NamedGraph
    others: dict[str, NamedGraph]
    settings: StepSettings
    pools: tuple[Pool, ...]
    slots: int
    short_length: float = inf
    pooling: str | None = None
    reaches: tuple[Reach, ...] = ()
    strengths: tuple[Strength, ...] = ()
    scales: tuple[float, ...] = ()
    """Of its adapters, for a sequence that has none of its own."""
    embeddings: Tensor | None = None
    """The input for the rows of images, in a model that sees."""

    @property
    def graph(self) -> Graph:
        return self.main.graph

    @property
    def branches(self) -> dict[str, Graph]:
        return {name: other.graph for name, other in self.others.items()}

    @property
    def limits(self) -> Counts:
        settings, tokens = self.settings, self.settings.micro_batch
        return {
            Extent.TOKENS: tokens,
            Extent.OUTPUTS: min(tokens, settings.most_outputs),
            Extent.SEQUENCES: min(tokens, settings.most_sequences),
        }

    @property
    def sequences(self) -> int:
        return self.settings.sequences

    @property
    def page_table(self) -> Tensor:
        return self.pools[0].table

    @property
    def logits(self) -> Tensor:
        return self.main.outputs["logits"]

    @property
    def top_logits(self) -> Tensor:
        return self.main.outputs["top_logits"]

    @property
    def top_ids(self) -> Tensor:
        return self.main.outputs["top_ids"]

    @property
    def log_sum_exp(self) -> Tensor:
        return self.main.outputs["log_sum_exp"]

    @property
    def sampled(self) -> Tensor:
        return self.main.outputs["sampled"]


@dataclass
class _Shared:
    pools: dict[int | None, Pool] = field(default_factory=dict)
    slots: int = 0
    branches: dict[str, Step] = field(default_factory=dict)


class Step(Builder):
    """Builds one of a model's graphs. Add to `outputs` what the engine may ask for by name."""

    def __init__(
        self, settings: StepSettings, prefix: str = "", shared: _Shared | None = None
    ) -> None:
        super().__init__(prefix)
        self.settings = settings
        self.outputs: dict[str, Tensor] = {}
        self.short_length: float = inf
        self.residual: Tensor | None = None
        """What the last layer gave, once `unembed` has taken it."""
        self.caches: list[LayerCache] = []
        self.pooling: str | None = None
        """With one, this is an encoder: it reads whole texts at once, and keeps nothing."""
        self.is_causal = True
        self.reaches: dict[Reach, None] = {}
        self.adapters: Adapters | None = None
        self.embeddings: Tensor | None = None
        self._shared = shared or _Shared()
        self.pool(None)

    def add(self, op: Op) -> tuple[Tensor, ...]:
        return self.adapters.add(self, super().add, op) if self.adapters else super().add(op)

    def branch(self, name: str) -> Step:
        """A further graph over the same weights and state, which is run on its own."""
        self._shared.branches[name] = Step(self.settings, f"{name}.", self._shared)
        return self._shared.branches[name]

    def input(self, name: str, width: int) -> Tensor:
        """A row of floats for each token, which the engine gives by that name."""
        return Tensor(name, DType.F32, Extent.TOKENS, (width,))

    def pool(self, reach: int | None) -> Pool:
        """The pool for caches whose tokens look back `reach` positions."""
        settings, pools = self.settings, self._shared.pools
        pages, name = settings.pages, "page_table"
        if reach is not None:
            # A sequence's window, which may start and end inside a page, and its snapshot's.
            each = 2 * pages_for(reach) + 2
            pages = settings.sequences * each + pages_for(settings.micro_batch)
            name = f"{name}.{reach}"
            if pages >= settings.pages:
                return pools[None]
        table = Tensor(name, DType.I32, Extent.SEQUENCES, (settings.pages,))
        return pools.setdefault(reach, Pool(table, pages, reach))

    def spans(self, window: int | None = None) -> Tensor:
        """The rows that each token of an encoder attends to. A window may lie to both sides."""
        size = window or 2**31
        reach = Reach(size - 1, 0) if self.is_causal else Reach(size // 2, size // 2)
        self.reaches[reach] = None
        return reach.spans

    def state_name(self, name: str) -> str:
        return name if self.layer is None else f"blk.{self.layer}.{name}"

    def state(self, name: str, size: int) -> RecurrentState:
        """Recurrent state for the current layer: a slot for each sequence, and a snapshot."""
        if self.pooling:
            raise ModelError("a model with recurrent layers cannot give embeddings")
        settings = self.settings
        self._shared.slots = 2 * min(settings.sequences, settings.pages) + settings.draft_slots
        return RecurrentState(self.state_name(name), self._shared.slots, size)

    @property
    def slot_addresses(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The last arguments of an op with recurrent state."""
        return POSITIONS, SEQUENCES, SLOT_TABLE, TOKEN_SLOTS if self.settings.draft_slots else None

    def output_logits(self, logits: Tensor, candidates: int = CANDIDATES) -> None:
        """Names the logits, and what a sampler needs of them, so that few values leave a device."""
        top_logits, top_ids = self.add(ops.TopK(logits, min(candidates, logits.width)))
        self.outputs |= {"logits": logits, "top_logits": top_logits, "top_ids": top_ids}
        self.outputs["log_sum_exp"] = self(ops.LogSumExp(logits))

    def output_sample(self) -> None:
        candidates = self.outputs["top_logits"], self.outputs["top_ids"]
        self.outputs["sampled"] = self(ops.Sample(*candidates, SAMPLE_RULES))

    def graphs(self) -> StepGraph:
        shared = self._shared
        others = {name: branch._named() for name, branch in shared.branches.items()}
        return StepGraph(
            self._named(),
            others,
            self.settings,
            tuple(shared.pools.values()),
            shared.slots,
            self.short_length,
            self.pooling,
            tuple(self.reaches),
            strengths=tuple(self.adapters.strengths) if self.adapters else (),
            scales=self.adapters.scales if self.adapters else (),
            embeddings=self.embeddings,
        )

    def _named(self) -> NamedGraph:
        return NamedGraph(self.finish(*self.outputs.values()), self.outputs)


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


def page_start(position: int) -> int:
    return position - position % PAGE_SIZE
