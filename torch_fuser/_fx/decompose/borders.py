"""Reflected and replicated padding as the table's `pad`, and their backward as slices.

PyTorch's decompositions index with tensors, which costs 64-bit arithmetic and a check of the bounds
for each element. Its backward kernels add atomically, so they do not repeat bit for bit.
"""

from collections.abc import Sequence

from torch import Tensor

from torch_fuser._fx.decompose.windows import pad_axis
from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import aten, numel, value
from torch_fuser._fx.graph.rewrite import Rewriter, downcast, upcast

_MODES = {
    getattr(aten, f"{name}_pad{rank}d{direction}").default: mode
    for name, mode in (("reflection", "reflect"), ("replication", "replicate"))
    for rank in (1, 2, 3)
    for direction in ("", "_backward")
}


def _fold_margins(grad: Tensor, widths: Sequence[int], mode: str) -> Tensor:
    """Each margin is added to the elements that it was copied from."""
    result, edge = upcast(grad), int(mode == "reflect")  # a reflection leaves the edge out
    for step, (before, after) in enumerate(zip(widths[::2], widths[1::2])):
        axis = -1 - step
        size = result.shape[axis] - before - after
        first, result, last = result.split([before, size, after], axis)
        for margin, width, side in ((first, before, 1), (last, after, -1)):
            if width:
                folded = margin.flip(axis) if edge else margin.sum(axis, keepdim=True)
                around = [edge, size - edge - folded.shape[axis]][::side]
                result = result + pad_axis(folded, axis, around)
    return downcast(result, grad.dtype)


def rewrite_borders(rewriter: Rewriter) -> None:
    for node in rewriter.graph.nodes:
        if node.target not in _MODES:
            continue
        source, widths, mode = node.args[0], node.args[-1], _MODES[node.target]
        is_plain = all(type(width) is int and width >= 0 for width in widths)
        if not is_plain or refusal(node, rewriter.options) or not numel(value(source)):
            continue
        if "backward" in str(node.target):
            rewriter.replace(node, rewriter.call(node, _fold_margins, source, list(widths), mode))
        else:
            node.meta.setdefault("origin", (node.name, node.target))
            node.target, node.args = aten.pad.default, (source, widths, mode)
