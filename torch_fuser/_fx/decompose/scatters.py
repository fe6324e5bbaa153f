"""A scatter of a few elements to each row is a choice, and needs no pass over memory of its own.

That is the backward of `max(dim)`, of `topk`, and of picking each token's log-probability with
`gather`. So is the store of one value wherever a mask holds.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import argument, aten, numel, value
from torch_fuser._fx.graph.rewrite import Rewriter

_ADDS = {aten.scatter.src: False, aten.scatter.value: False, aten.scatter_add.default: True}
_MOST_TO_A_ROW = 8


def _choose(base: Tensor, axis: int, index: Tensor, source: Any, adds: bool) -> Tensor:
    is_short = statically_known_true(base.shape[axis] < 2**31)
    dtype = torch.int32 if is_short else torch.int64
    positions = torch.arange(base.shape[axis], dtype=dtype, device=base.device)
    positions = positions.view(-1, *[1] * (base.dim() - axis - 1)).expand(base.shape)
    targets = positions.gather(axis, index)  # which fails if one is out of range
    for each in range(index.shape[axis]):
        is_target = positions == targets.narrow(axis, each, 1)
        if isinstance(source, Tensor):
            element = source.narrow(axis, each, 1)
            base = torch.where(is_target, base + element if adds else element, base)
        else:
            base = base.masked_fill(is_target, source)
    return base


def _has_few_to_a_row(node: Node) -> bool:
    base, axis, index, source = map(value, node.args)
    if base.dim() == 0 or not numel(base) or index.dim() != base.dim():
        return False
    row = list(base.shape)
    row[axis] = index.shape[axis]
    if not (isinstance(row[axis], int) and 1 <= row[axis] <= _MOST_TO_A_ROW):
        return False
    return all(
        part.dim() == len(row)
        and all(statically_known_true(size == wanted) for size, wanted in zip(part.shape, row))
        for part in (index, source)
        if isinstance(part, Tensor)
    )


def _fill(base: Tensor, mask: Tensor, filler: Tensor) -> Tensor:
    return torch.where(mask.view(*mask.shape, *[1] * (base.dim() - mask.dim())), filler, base)


def _fills_under_a_mask(node: Node) -> bool:
    masks, filler = [*map(value, argument(node, "indices"))], value(node.args[2])
    return (
        len(masks) == 1
        and masks[0].dtype == torch.bool
        and filler.dim() == 0
        and not argument(node, "accumulate")
    )


def rewrite_scatters(rewriter: Rewriter) -> None:
    for node in rewriter.graph.nodes:
        is_put = node.target is aten.index_put.default
        if not (is_put or node.target in _ADDS) or refusal(node, rewriter.options):
            continue
        if not is_put and _has_few_to_a_row(node):
            base, axis, index, source = node.args
            operands = base, axis % value(base).dim(), index, source
            rewriter.replace(node, rewriter.call(node, _choose, *operands, _ADDS[node.target]))
        elif is_put and _fills_under_a_mask(node):
            base, (mask,), filler = node.args[:3]
            rewriter.replace(node, rewriter.call(node, _fill, base, mask, filler))
