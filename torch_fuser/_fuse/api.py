"""The public function, apart from its work, whose modules take seconds to import."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch


def fuse(
    graph_module: "torch.fx.GraphModule | torch.export.ExportedProgram",
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
) -> torch.fx.GraphModule:
    """Returns a module in which calls of `torch.ops.fuser.run` replace the ops that fuse.

    An exported program's keyword arguments come last in `example_inputs`, in the order of the
    export. The result shares the original's parameters and buffers, and can be saved with
    `torch.save`, or exported and saved with `torch.export.save`.
    """
    from torch_fuser._fuse.fuse import fuse

    return fuse(graph_module, example_inputs, options)
