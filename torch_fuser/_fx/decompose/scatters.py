"""A scatter of one element to each row is a choice, and needs no pass over memory of its own.

That is the backward of `max(dim)`, and of picking each token's log-probability with `gather`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import aten, numel, value
from torch_fuser._fx.graph.rewrite import Rewriter

_ADDS = {aten.scatter.src: False, aten.scatter.value: False, aten.scatter_add.default: True}


def _choose(base: Tensor, axis: int, index: Tensor, source: Any, adds: bool) -> Tensor:
    positions = torch.arange(base.shape[axis], device=base.device)
    positions = positions.view(-1, *[1] * (base.dim() - axis - 1)).expand(base.shape)
    is_target = positions == positions.gather(axis, index)  # which fails if it is out of range
    if not isinstance(source, Tensor):
        return base.masked_fill(is_target, source)
    return torch.where(is_target, base + source if adds else source, base)


def _has_one_to_a_row(node: Node) -> bool:
    base, axis, *parts = map(value, node.args)
    if base.dim() == 0 or not numel(base):
        return False
    row = [1 if position == axis % base.dim() else size for position, size in enumerate(base.shape)]
    return all(
        part.dim() == len(row)
        and all(statically_known_true(size == wanted) for size, wanted in zip(part.shape, row))
        for part in parts
        if isinstance(part, Tensor)
    )


def rewrite_scatters(rewriter: Rewriter) -> None:
    for node in rewriter.graph.nodes:
        if node.target in _ADDS and not refusal(node, rewriter.options) and _has_one_to_a_row(node):
            base, axis, index, source = node.args
            operands = base, axis % value(base).dim(), index, source
            rewriter.replace(node, rewriter.call(node, _choose, *operands, _ADDS[node.target]))
