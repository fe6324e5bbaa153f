"""Rewrites of products, convolutions and pooling, which stay with PyTorch but can cost less."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from torch_fuser._fx.decompose.windows import pad_axis
from torch_fuser._fx.graph.fusibility import has_wide_products, is_fusible, refusal
from torch_fuser._fx.graph.nodes import (
    HALF_DTYPES,
    argument,
    aten,
    axis_order,
    hint,
    numel,
    readers,
    value,
)
from torch_fuser._fx.graph.rewrite import Rewriter, downcast, upcast
from torch_fuser._fx.optimize.unaligned import ALIGNMENT, IN_PHASES, runs_in_phases
from torch_fuser._options import Options

# Padding copies the operands. That pays only if each of their elements is used many times.
MIN_PADDED_SIDE = 256
# Up to here, storing a 16-bit product in float32 costs the GPU less than it saves the host.
_MOST_WIDE_ELEMENTS = 1 << 20
POOLING_GRADIENTS = (
    aten.max_pool2d_with_indices_backward.default,
    aten.avg_pool2d_backward.default,
    aten._adaptive_avg_pool2d_backward.default,
)


def _product_then_bias(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype not in HALF_DTYPES:
        return torch.mm(a, b) + bias
    # As in cuBLAS, the bias comes before the rounding: it may cancel most of the product.
    return downcast(aten.mm.dtype(a, b, torch.float32) + upcast(bias), a.dtype)


def _can_split_product(node: Node, options: Options) -> bool:
    if not all(is_fusible(reader, options) for reader in readers(node)):
        return False
    result = value(node)
    if result.dtype not in HALF_DTYPES:
        return True
    # Only a GPU has the op with a float32 result, and it has no derivative.
    is_possible = has_wide_products(result.device, options) and not options.keeps_autograd
    return is_possible and numel(result) <= _MOST_WIDE_ELEMENTS


def _can_split_convolution(node: Node, options: Options) -> bool:
    """cuDNN rounds before the bias is added, as we do. A CPU's library does not."""
    return value(node).dtype not in HALF_DTYPES or bool(value(node).is_cuda or options.offline)


def _convolution_then_bias(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
    y = aten.convolution.default(x, weight, None, *rest)
    return y + bias.view(-1, *[1] * (y.dim() - 2))


def _convolution_backward_then_sum(grad: Tensor, *rest: Any) -> Any:
    *rest_but_mask, wanted = rest
    dx, dweight, _ = aten.convolution_backward.default(grad, *rest_but_mask, [*wanted[:2], False])
    return dx, dweight, grad.sum([0, *range(2, grad.dim())])


def split_bias(rewriter: Rewriter, node: Node) -> None:
    """Hands a bias to the fused kernel that runs next anyway.

    cuDNN adds a bias, and sums its gradient, in a pass of its own. cuBLAS does not, but its call
    with a bias costs the host more.
    """
    options = rewriter.options
    function: Any = None
    if node.target is aten.addmm.default and not node.kwargs:
        function = _product_then_bias if _can_split_product(node, options) else None
    elif node.target is aten.convolution.default and node.args[2] is not None:
        function = _convolution_then_bias if _can_split_convolution(node, options) else None
    elif node.target is aten.convolution_backward.default:
        wanted = argument(node, "output_mask")
        function = _convolution_backward_then_sum if wanted[2] and any(wanted[:2]) else None
    if function is not None and not refusal(node, options) and not is_fusible(node, options):
        rewriter.replace(node, rewriter.call(node, function, *node.args))


def split_biases(rewriter: Rewriter) -> None:
    for node in () if rewriter.options.eager_rounding else rewriter.graph.nodes:
        split_bias(rewriter, node)


def _blank(shape: list[Any], order: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=dtype, device=device)


def forget_pooled_inputs(rewriter: Rewriter) -> None:
    """A pooling's backward takes its input only for the layout, so forward need not save it."""
    for node in rewriter.graph.nodes:
        if node.target in POOLING_GRADIENTS:
            x = value(node.args[1])
            if all(isinstance(size, int) for size in x.shape):
                layout = list(x.shape), axis_order(x), x.dtype, x.device
                node.update_arg(1, rewriter.call(node, _blank, *layout))


def _is_column_major(matrix: Tensor) -> bool:
    return bool(hint(matrix.stride(0)) == 1 and hint(matrix.stride(1)) != 1)


def _pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(matrix, (0, columns, 0, rows))


def _padded(rewriter: Rewriter, at: Node, matrix: Any, rows: int, columns: int) -> Any:
    """Pads what lies in memory, so that a matrix and its transpose share one padded copy."""
    if rows == columns == 0:
        return matrix
    if not _is_column_major(value(matrix)):
        return rewriter.call(at, _pad, matrix, rows, columns)
    is_transpose = matrix.target is aten.t.default
    stored = matrix.args[0] if is_transpose else rewriter.call(at, torch.t, matrix)
    return rewriter.call(at, torch.t, rewriter.call(at, _pad, stored, columns, rows))


def _cropped_product(a: Tensor, b: Tensor, bias: Any, rows: int, columns: int) -> Tensor:
    if bias is None:
        product = torch.mm(a, b)
    else:
        for axis, extra in zip(range(-1, -bias.dim() - 1, -1), (columns, rows)):
            bias = pad_axis(bias, axis, [0, 0 if hint(bias.shape[axis]) == 1 else extra])
        product = torch.addmm(bias, a, b)
    product = product[:-rows] if rows else product
    return product[:, :-columns] if columns else product


def pad_products(rewriter: Rewriter) -> None:
    """Pads the sides of a large product to multiples of 8: GPT-2's head has 50,257 columns."""
    products = rewriter.graph.find_nodes(op="call_function", target=aten.mm.default)
    phased = set() if rewriter.options.keeps_autograd else set(filter(runs_in_phases, products))
    for node in () if rewriter.options.eager_rounding else rewriter.graph.nodes:
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        if value(node).dtype not in HALF_DTYPES or refusal(node, rewriter.options):
            continue
        if is_fusible(node, rewriter.options):
            continue
        *bias, a, b = node.args
        sides = (*value(a).shape, value(b).shape[1])
        if min(map(hint, sides)) < MIN_PADDED_SIDE:
            continue
        if node in phased:
            node.meta[IN_PHASES] = True
            continue
        m, k, n = (-side % ALIGNMENT if isinstance(side, int) else 0 for side in sides)
        # Only a side along which some matrix is contiguous needs it.
        m = m if _is_column_major(value(a)) else 0
        k = 0 if _is_column_major(value(a)) and not _is_column_major(value(b)) else k
        if m or k or n:
            a, b = _padded(rewriter, node, a, m, k), _padded(rewriter, node, b, k, n)
            product = rewriter.call(node, _cropped_product, a, b, bias[0] if bias else None, m, n)
            rewriter.replace(node, product)
