"""Scatters that repeat bit for bit: an accumulating `index_put`, and `embedding`'s backward.

As in eager, the indices are sorted. A scan then sums each run of equal ones, and only the last
element of a run adds its sum to the result.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import argument, aten, is_tensor, layout_of, numel, value
from torch_fuser._fx.graph.rewrite import Rewriter, downcast, inverse, shifted, upcast

# For the pairs (sum, whether a run starts within it).
_SUM_OF_RUN = (
    "fuser 1; %a = tensor; %p = tensor; %b = tensor; %q = tensor; %both = aten.add.Tensor(%a, %b); "
    "%sum = aten.where.self(%q, %b, %both); %starts = aten.bitwise_or.Tensor(%p, %q); "
    "return %sum; return %starts"
)
_MOST_ROWS = 2**30


def _add_rows(base: Tensor, index: Tensor, rows: Tensor, skipped: int = -1) -> Tensor:
    """`base.index_add(0, index, rows)`, but for the row `skipped`."""
    if not base.is_floating_point():
        return base.index_add(0, index, rows)
    # Sorting half the bits takes half the time. An index that is out of range stays so.
    is_short = statically_known_true(base.shape[0] < 2**15)
    keys = index.clamp(-1, base.shape[0]).to(torch.int16 if is_short else torch.int32)
    keys, order = keys.sort(stable=True)
    column = [-1, *[1] * (rows.dim() - 1)]
    starts, ends = ((keys != shifted(keys, 0, step, -2)).view(column) for step in (1, -1))
    terms = [upcast(rows.index_select(0, order)), starts.expand(rows.shape)]
    sums, _ = torch.ops.fuser.associative_scan(terms, 0, _SUM_OF_RUN)
    ends = ends if skipped < 0 else ends & (keys != skipped).view(column)
    return base.index_add(0, keys.int(), downcast(sums.masked_fill(~ends, -0.0), base.dtype))


def _embedding_backward(
    grad: Tensor, index: Tensor, rows: int, padding: int, base: Tensor | None = None
) -> Tensor:
    width = grad.shape[-1]
    base = grad.new_zeros(rows, width) if base is None else base
    return _add_rows(base, index.flatten(), grad.reshape(-1, width), padding)


def _other_gradient(gradient: Node) -> Node | None:
    """What a table's gradient is only added to, as a tied head's is."""
    users = list(gradient.users)
    if len(users) != 1 or users[0].target is not aten.add.Tensor or users[0].kwargs:
        return None
    terms = users[0].all_input_nodes
    kinds = {(x.dtype, x.device, layout_of(x)) for x in map(value, terms) if isinstance(x, Tensor)}
    if len(terms) != 2 or len(kinds) != 1 or not all(map(is_tensor, terms)):
        return None
    return terms[terms[0] is gradient]


def _rewrite_embedding(rewriter: Rewriter, node: Node, operands: list[Any]) -> None:
    if (other := _other_gradient(node)) is None:
        return rewriter.replace(node, rewriter.call(node, _embedding_backward, *operands))
    (total,) = node.users
    rewriter.replace(total, rewriter.call(total, _embedding_backward, *operands, other))
    rewriter.graph.erase_node(node)


def _accumulate(base: Tensor, indices: list[Any], values: Tensor) -> Tensor:
    """The indexed axes move to the front, and become one."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    row: Any = 0
    is_inside: Any = True
    for axis in axes:
        index, size = indices[axis].long(), base.shape[axis]
        is_inside = (index >= -size) & (index < size) & is_inside
        row = torch.where(index < 0, index + size, index) + row * size
    rows = torch.where(is_inside, row, -1)
    order = [*axes, *(axis for axis in range(base.dim()) if axis not in axes)]
    moved = base.permute(order)
    rest = moved.shape[len(axes) :]
    # The block of the indices' axes takes their place if they are neighbours, and else comes first.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    shape = (*rest[:first], *rows.shape, *rest[first:])
    values = values.view(values.shape[max(values.dim() - len(shape), 0) :]).expand(shape)
    block = range(first, first + rows.dim())
    values = values.movedim(tuple(block), tuple(range(rows.dim()))).reshape(-1, *rest)
    sums = _add_rows(moved.reshape(-1, *rest), rows.flatten(), values)
    return sums.view(moved.shape).permute(inverse(order))


def _is_plain(node: Node, rewriter: Rewriter) -> bool:
    tensors = [x for x in map(value, [node, *node.all_input_nodes]) if isinstance(x, Tensor)]
    return (
        not refusal(node, rewriter.options)
        and not torch.are_deterministic_algorithms_enabled()
        and all(numel(x) and x.device == tensors[0].device for x in tensors)
        and not any(map(has_free_unbacked_symbols, tensors))
    )


def _has_few_rows(sizes: list[Any]) -> bool:
    return bool(math.prod(sizes) < _MOST_ROWS)


def _can_accumulate(node: Node) -> bool:
    base, indices = value(node.args[0]), [*map(value, argument(node, "indices"))]
    used = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    is_in_place = any(user.target is aten.copy_.default for user in node.users)
    return (
        argument(node, "accumulate")
        and not is_in_place
        and all(index.dtype in (torch.int32, torch.int64) for _, index in used)
        and _has_few_rows([base.shape[axis] for axis, _ in used])
    )


def rewrite_sorted_sums(rewriter: Rewriter) -> None:
    for node in rewriter.graph.nodes:
        is_put = node.target is aten.index_put.default
        if node.target is aten.embedding_dense_backward.default and _is_plain(node, rewriter):
            *operands, scales_by_frequency = node.args
            if not scales_by_frequency and _has_few_rows([value(operands[2])]):
                _rewrite_embedding(rewriter, node, operands)
        elif is_put and _is_plain(node, rewriter) and _can_accumulate(node):
            rewriter.replace(node, rewriter.call(node, _accumulate, *node.args[:3]))
