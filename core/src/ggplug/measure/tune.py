"""Has a device measure its choices of kernel for the nodes that it would be given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggplug.backend.discovery import Catalog
from ggplug.engine.fitting import step_graph
from ggplug.engine.settings import Settings
from ggplug.formats.metadata import Metadata
from ggplug.graph import DType, Weight
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.layout import model_metadata, stored_type, tensor_shapes
from ggplug.scheduler.fit import USEFUL_CONTEXT
from ggplug.scheduler.machine import Machine
from ggplug.scheduler.place import place
from ggplug.scheduler.pool import DevicePool
from ggplug.tools.synth import Shape, wanted_types

COMMON_TYPE = "Q4_K_M"


def tune(
    models: Sequence[Checkpoint],
    settings: Settings,
    catalog: Catalog,
    report: Callable[[str], None],
) -> Iterator[tuple[str, Path | None]]:
    """Each device, with the file that it wrote. A model need not fit on it."""
    graphs = [
        step_graph(model, settings, settings.context or min(model.context, USEFUL_CONTEXT)).graph
        for model in models
    ]
    for name in (choice.name for choice in catalog.select(settings.device)):
        with DevicePool(catalog) as pool:
            devices = Machine(pool, name).devices([name])
            placed = (each for graph in graphs for each in place(graph, devices))
            yield (
                name,
                devices[name].tune([each.node for each in placed if each.device == name], report),
            )


def fileless_model(shape: Shape) -> Checkpoint:
    """A model of that shape in the most common type, whose weights are constants."""
    weights, types = {}, wanted_types(COMMON_TYPE, shape)
    for tensor, size in tensor_shapes(shape).items():
        dtype = stored_type(types[tensor], tensor, size)
        # Some vectors are divisors, and blocks of zeros are valid in every type.
        block = np.float32(1).tobytes() if dtype is DType.F32 else bytes(dtype.block_bytes)
        weights[tensor] = Weight(
            tensor, dtype, size, _Repeated(block, size[-1] // dtype.block_size)
        )
    metadata = Metadata(model_metadata(shape, "", COMMON_TYPE))
    return Checkpoint(shape.architecture, metadata, weights)


@dataclass(frozen=True)
class _Repeated:
    block: bytes
    blocks_in_row: int

    def read(self, rows: range) -> NDArray[np.uint8]:
        return np.tile(np.frombuffer(self.block, np.uint8), (len(rows), self.blocks_in_row))

    def cut(self, name: str, rows: range) -> "_Repeated":
        return self
