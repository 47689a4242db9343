"""What the plugin knows of a GPU."""

from dataclasses import dataclass, replace

from ggplug.backend import DeviceInfo, DeviceKind, Memory, host_memory

# For what no plan counts: kernels, graphs, cuBLAS and the buffer that uploads pass through.
RESERVE_BYTES = 512 << 20


@dataclass(frozen=True)
class Card:
    """`architecture` is the compute capability as a number: 90 for 9.0."""

    ordinal: int
    name: str
    architecture: int
    multiprocessors: int
    shared_bytes: int
    l2_bytes: int
    total_bytes: int
    free_bytes: int
    driver_version: int
    is_integrated: bool = False

    @property
    def can_overlap(self) -> bool:
        """Whether graphs can hold programmatic dependent launches."""
        return self.architecture >= 90 and self.driver_version >= 12030

    @property
    def has_wgmma(self) -> bool:
        return self.architecture == 90

    def info(self) -> DeviceInfo:
        # On a card that shares the RAM, CUDA counts the system's file cache as taken.
        memory = host_memory() if self.is_integrated else Memory(self.total_bytes, self.free_bytes)
        memory = replace(memory, free=max(memory.free - RESERVE_BYTES, 0))
        return DeviceInfo(f"{self.name}, sm_{self.architecture}", DeviceKind.GPU, memory)
