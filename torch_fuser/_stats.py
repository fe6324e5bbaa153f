"""What the fuser has done in this process."""

from dataclasses import dataclass

from torch_fuser._library import native


@dataclass(frozen=True)
class Stats:
    """Counts since the process started."""

    launches: int
    """Fused kernels launched."""
    compiles: int
    """Kernels compiled."""
    disk_hits: int
    """Kernels that the disk cache supplied instead."""
    fallbacks: int
    """Regions that run op by op because the compiler failed on them."""
    declined: int = 0
    """Calls of a region that ran op by op because kernels cannot take them."""


def stats() -> Stats:
    """Returns the counts as they are now."""
    return Stats(*native.stats())
