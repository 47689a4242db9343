"""What the graphs of all architectures share: a step's inputs, its caches and its outputs."""

from dataclasses import dataclass

from ggplug.graph import Builder, DType, Extent, Graph, KVCache, Tensor, ops

PAGE_SIZE = 32
# Enough for the usual top-k settings; beyond it the sampler reads the whole row.
CANDIDATES = 64

TOKENS = Tensor("tokens", DType.I32, Extent.TOKENS)
POSITIONS = Tensor("positions", DType.I32, Extent.TOKENS)
SEQUENCES = Tensor("sequences", DType.I32, Extent.TOKENS)
OUTPUT_ROWS = Tensor("output_rows", DType.I32, Extent.OUTPUTS)


@dataclass(frozen=True)
class CacheSettings:
    """All sequences draw on the same `pages`, and one of them may take them all."""

    pages: int
    key_type: DType
    value_type: DType


@dataclass(frozen=True)
class StepGraph:
    """A model's graph, with the tensors that the engine writes and reads."""

    graph: Graph
    page_table: Tensor
    logits: Tensor
    top_logits: Tensor
    top_ids: Tensor
    log_sum_exp: Tensor


class Step(Builder):
    def __init__(self, settings: CacheSettings) -> None:
        super().__init__()
        self._settings = settings
        self._page_table = Tensor("page_table", DType.I32, Extent.SEQUENCES, (settings.pages,))
        self.addresses = (POSITIONS, SEQUENCES, self._page_table)

    def cache(self, heads: int, key_size: int, value_size: int) -> KVCache:
        """The current layer's cache."""
        it = self._settings
        sizes = (it.pages, PAGE_SIZE, heads, key_size, value_size)
        return KVCache(f"blk.{self.layer}.cache", *sizes, it.key_type, it.value_type)

    def with_reductions(self, logits: Tensor) -> StepGraph:
        top_logits, top_ids = self.add(ops.TopK(logits, min(CANDIDATES, logits.width)))
        outputs = (logits, top_logits, top_ids, self(ops.LogSumExp(logits)))
        return StepGraph(self.finish(*outputs), self._page_table, *outputs)
