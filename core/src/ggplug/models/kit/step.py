"""What the graphs of all architectures share: a step's inputs, its state and its outputs."""

from dataclasses import dataclass
from math import inf

from ggplug.graph import Builder, DType, Extent, Graph, RecurrentState, Tensor, ops

PAGE_SIZE = 32
# Enough for the usual top-k settings; beyond it the sampler reads the whole row.
CANDIDATES = 64

TOKENS = Tensor("tokens", DType.I32, Extent.TOKENS)
POSITIONS = Tensor("positions", DType.I32, Extent.TOKENS)
SEQUENCES = Tensor("sequences", DType.I32, Extent.TOKENS)
# POSITIONS in a sequence of more than `StepGraph.short_length` tokens, and 0 in any other.
LONG_POSITIONS = Tensor("long_positions", DType.I32, Extent.TOKENS)
OUTPUT_ROWS = Tensor("output_rows", DType.I32, Extent.OUTPUTS)
# POSITIONS and SEQUENCES at OUTPUT_ROWS.
OUTPUT_POSITIONS = Tensor("output_positions", DType.I32, Extent.OUTPUTS)
OUTPUT_SEQUENCES = Tensor("output_sequences", DType.I32, Extent.OUTPUTS)
SLOT_TABLE = Tensor("slot_table", DType.I32, Extent.SEQUENCES, (2,))


@dataclass(frozen=True)
class CacheSettings:
    """All sequences draw on the same `pages`, and one of them may take them all.

    State that does not grow with the context is sized for `sequences` at once, and for steps of
    `micro_batch` tokens.
    """

    pages: int
    key_type: DType
    value_type: DType
    sequences: int = 2**16
    micro_batch: int = 512


@dataclass(frozen=True)
class Pool:
    """Pages that one table hands out, for every cache that the table addresses.

    The token at position p needs the pages from that of position p − `reach` to its own, or all of
    its sequence's pages if `reach` is None.
    """

    table: Tensor
    pages: int
    reach: int | None = None


@dataclass(frozen=True)
class StepGraph:
    """A model's graph, with the tensors that the engine writes and reads.

    The first of `pools` keeps every position. `slots` is 0 without recurrent state. The other
    pools and the slots have room for `sequences` at once. A sequence of more than `short_length`
    tokens has other keys at every position.
    """

    graph: Graph
    pools: tuple[Pool, ...]
    slots: int
    sequences: int
    logits: Tensor
    top_logits: Tensor
    top_ids: Tensor
    log_sum_exp: Tensor
    short_length: float = inf

    @property
    def page_table(self) -> Tensor:
        return self.pools[0].table


class Step(Builder):
    def __init__(self, settings: CacheSettings) -> None:
        super().__init__()
        self.settings = settings
        self._pools: dict[int | None, Pool] = {}
        self._slots = 0
        self.short_length: float = inf
        self.pool(None)

    def pool(self, reach: int | None) -> Pool:
        """The pool for caches whose tokens look back `reach` positions."""
        settings = self.settings
        pages, name = settings.pages, "page_table"
        if reach is not None:
            # A sequence's window, which may start and end inside a page, and its snapshot's.
            each = 2 * -(-reach // PAGE_SIZE) + 2
            pages, name = (
                settings.sequences * each + -(-settings.micro_batch // PAGE_SIZE),
                f"{name}.{reach}",
            )
            if pages >= settings.pages:
                return self._pools[None]
        table = Tensor(name, DType.I32, Extent.SEQUENCES, (settings.pages,))
        return self._pools.setdefault(reach, Pool(table, pages, reach))

    def state(self, name: str, size: int) -> RecurrentState:
        """Recurrent state for the current layer: a slot for each sequence, and a snapshot."""
        self._slots = 2 * min(self.settings.sequences, self.settings.pages)
        return RecurrentState(f"blk.{self.layer}.{name}", self._slots, size)

    def with_reductions(self, logits: Tensor) -> StepGraph:
        top_logits, top_ids = self.add(ops.TopK(logits, min(CANDIDATES, logits.width)))
        outputs = (logits, top_logits, top_ids, self(ops.LogSumExp(logits)))
        state = tuple(self._pools.values()), self._slots, self.settings.sequences
        return StepGraph(self.finish(*outputs), *state, *outputs, self.short_length)
