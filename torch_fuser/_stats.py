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
    graph_hits: int = 0
    """Graphs that the disk cache supplied, so that AOTAutograd and the passes did not run."""


_graph_hits = 0


def count_graph_hit() -> None:
    """Dynamo compiles one graph at a time, so this needs no lock."""
    global _graph_hits
    _graph_hits += 1


def stats() -> Stats:
    """Returns the counts as they are now."""
    counts = *native.stats(), _graph_hits
    return Stats(*counts)
