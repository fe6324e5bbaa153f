"""Bags of embeddings that all have one size, as those of a 2-D input do, are a lookup and a sum."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import argument, aten, numel, value
from torch_fuser._fx.graph.rewrite import Rewriter, upcast

_BAGS = (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
_SUM, _MEAN = 0, 1


def _pool(table: Tensor, index: Tensor, weights: Any, size: int, mode: int) -> Tensor:
    rows = upcast(torch.embedding(table, index.view(-1, size)))
    rows = rows if weights is None else rows * weights.reshape(-1, size, 1)
    return rows.mean(1) if mode == _MEAN else rows.sum(1)


def _table_gradient(
    grad: Tensor, index: Tensor, weights: Any, size: int, mode: int, rows: int
) -> Tensor:
    each = (grad / size if mode == _MEAN else grad)[:, None].expand(-1, size, -1)
    each = each if weights is None else each * weights.reshape(-1, size, 1)
    return aten.embedding_dense_backward(each, index.view(-1, size), rows, -1, False)


def _weights_gradient(grad: Tensor, table: Tensor, index: Tensor, size: int) -> Tensor:
    rows = torch.embedding(table, index.view(-1, size))
    return (upcast(rows) * grad[:, None]).sum(2).flatten()


def _bag_size(node: Node) -> Any:
    """None unless the offsets are a range over all the indices, and each of them counts."""
    offsets, index = argument(node, "offsets"), value(argument(node, "indices"))
    if offsets.target is not aten.arange.start_step or len(offsets.args) != 3 or not numel(index):
        return None
    start, end, size = offsets.args
    is_plain = (
        start == 0
        and index.dim() == 1
        and statically_known_true(value(end) == index.numel())
        and statically_known_true(index.numel() % value(size) == 0)
        and argument(node, "mode") in (_SUM, _MEAN)
        and argument(node, "padding_idx") < 0
        and not any(
            argument(node, flag) for flag in ("scale_grad_by_freq", "sparse", "include_last_offset")
        )
    )
    return size if is_plain else None


def rewrite_bags(rewriter: Rewriter) -> None:
    for node in rewriter.graph.nodes:
        size = (
            _bag_size(node)
            if node.target in _BAGS and not refusal(node, rewriter.options)
            else None
        )
        if size is None:
            continue
        table, index, weights, mode = (
            argument(node, name) for name in ("weight", "indices", "per_sample_weights", "mode")
        )
        for call in dict.fromkeys(
            call for result in node.users if result.args[1] for call in result.users
        ):
            if call.target is aten._embedding_bag_backward.default:
                operands = call.args[0], index, weights, size, mode, argument(call, "num_weights")
                rewriter.replace(call, rewriter.call(call, _table_gradient, *operands))
            elif call.target is aten._embedding_bag_per_sample_weights_backward.default:
                rewriter.replace(
                    call, rewriter.call(call, _weights_gradient, call.args[0], table, index, size)
                )
        rewriter.replace(
            node, [rewriter.call(node, _pool, table, index, weights, size, mode), None, None, None]
        )
