"""Lets the statistics of a softmax be the epilogue of a matmul whose columns were padded.

An epilogue has all the columns of its tiles. So the slice that drops the padding moves behind the
pointwise ops, where it becomes a mask:

    amax(f(product[:, :n]))   becomes   amax(where(column < n, f(product), -inf))

Then exp(x - max(x)) is 0 in the padding, and its sum needs no mask of its own.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torch_fuser._fx.execute.epilogues import POINTWISE, reduces_rows, sums_exponentials
from torch_fuser._fx.graph.fusibility import family_of, is_fusible
from torch_fuser._fx.graph.nodes import RESHAPES, aten, base_of, is_lookup, is_tensor, value
from torch_fuser._fx.graph.rewrite import Rewriter
from torch_fuser._options import Options

_MOST_PADDING = 256  # columns


def _masked(x: Tensor, columns: int) -> Tensor:
    is_padding = torch.arange(x.shape[-1], dtype=torch.int32, device=x.device) >= columns
    return x.masked_fill(is_padding, -math.inf)


def _cropped(x: Tensor, columns: int) -> Tensor:
    return x[..., :columns]


def _has_columns(node: Node, count: int) -> bool:
    return str(value(node).shape[-1:]) == str(torch.Size([count]))


def _ignores_minus_infinity(node: Node) -> bool:
    is_maximum = node.target in (aten.amax.default, aten.logsumexp.default)
    return is_maximum and reduces_rows(node) and value(node.args[0]).is_floating_point()


def _follow(crop: Node, options: Options) -> tuple[list[Node], list[Node]]:
    """The ops that keep the slice's columns, and their readers, if all of them can be padded."""
    columns, wide, readers = value(crop).shape[-1], [crop], []
    for node in crop.graph.nodes:
        sources = [source for source in node.all_input_nodes if is_tensor(source)]
        if node.op == "output" and all(base_of(n) is base_of(crop) for n in sources if n in wide):
            continue
        if not any(source in wide for source in sources):
            continue
        if not (is_tensor(node) and is_fusible(node, options)):
            return [], []
        others = [n for n in sources if n not in wide and value(n).dim()]
        keeps_places = node.target in RESHAPES or family_of(node.target) in POINTWISE
        is_sum = node.target is aten.sum.dim_IntList and sources[0].target is aten.exp.default
        if keeps_places and _has_columns(node, columns) and all(_has_columns(n, 1) for n in others):
            wide.append(node)
        elif (
            _ignores_minus_infinity(node)
            or (is_sum and sums_exponentials(sources[0].all_input_nodes[0]))
            or (is_lookup(node) and [n for n in sources if n in wide] == [node.args[0]])
        ):
            readers.append(node)
        else:
            return [], []
    return wide, readers


def _move(rewriter: Rewriter, wide: list[Node], readers: list[Node]) -> None:
    columns, padded = value(wide[0]).shape[-1], {wide[0]: wide[0].all_input_nodes[0]}
    masked: dict[Node, Node] = {}
    need_mask = {*filter(_ignores_minus_infinity, readers), *filter(sums_exponentials, wide)}
    for node in sorted(wide[1:] + readers):
        x = node.all_input_nodes[0]
        operands = padded
        if node in need_mask:
            masked[x] = masked.get(x) or rewriter.call(node, _masked, padded[x], columns)
            operands = masked
        elif is_lookup(node):
            operands = {x: rewriter.call(node, _cropped, padded[x], columns)}
        if node in readers:
            node.replace_input_with(x, operands[x])
            continue
        new = {source: operands.get(source, source) for source in node.all_input_nodes}
        arguments: Any = map_arg((node.args, node.kwargs), new.__getitem__)
        args, kwargs = arguments
        if node.target in RESHAPES:
            args = args[0], [*args[1][:-1], value(args[0]).shape[-1]]
        with rewriter.graph.inserting_before(node):
            padded[node] = rewriter.graph.create_node(node.op, node.target, args, kwargs)
        padded[node].meta = {**node.meta, "val": rewriter.evaluate(padded[node])}
    for node in reversed(wide):
        if not node.users:
            rewriter.graph.erase_node(node)


def _drops_padding(node: Node) -> bool:
    if node.target is not aten.slice.Tensor or node.args[1:3] != (1, 0) or node.args[4:]:
        return False
    kept, columns = (value(each).shape[1] for each in (node, node.args[0]))
    return isinstance(kept, int) and kept > 1 and columns - kept < _MOST_PADDING


def reduce_padded_rows(rewriter: Rewriter, product: Node) -> None:
    for crop in [*filter(_drops_padding, product.users)]:
        wide, readers = _follow(crop, rewriter.options)
        if any(map(_ignores_minus_infinity, readers)):
            _move(rewriter, wide, readers)
