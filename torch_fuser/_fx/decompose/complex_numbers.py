"""Complex products that are read as pairs of reals, as in a rotary embedding, in real ops."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_fuser._fx.graph.nodes import aten, is_tensor, value
from torch_fuser._fx.graph.rewrite import Rewriter

_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)


def _multiply(a: Tensor, a_sign: int, b: Tensor, b_sign: int) -> Tensor:
    """A sign of -1 conjugates."""
    (p, q), (r, s) = a.unbind(-1), b.unbind(-1)
    q, s = q if a_sign > 0 else -q, s if b_sign > 0 else -s
    return torch.stack([p * r - q * s, p * s + q * r], -1)


def _origin(factor: Node) -> tuple[Node, int]:
    """What the factor is a copy or a conjugate of, and the sign for that."""
    sign = 1
    while factor.target in (*_COPIES, aten._conj.default) and factor.all_input_nodes:
        sign *= -1 if factor.target is aten._conj.default else 1
        factor = factor.all_input_nodes[0]
    return factor, sign


def _is_like(factor: Any, product: Node) -> bool:
    """A real factor would need eager's NaNs, and a lazy conjugate cannot be viewed as reals."""
    if not is_tensor(factor) or value(_origin(factor)[0]).is_conj():
        return False
    given, result = value(factor), value(product)
    return bool(given.dtype == result.dtype and given.device == result.device)


def rewrite_complex_products(rewriter: Rewriter) -> None:
    for node in rewriter.graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        (product,) = node.all_input_nodes
        factors: Any = product.args
        if product.target is not aten.mul.Tensor or len(product.users) > 1:
            continue
        if not all(_is_like(factor, product) for factor in factors):
            continue
        operands = []
        for origin, sign in map(_origin, factors):
            if origin.target is aten.view_as_complex.default:
                operands += [origin.args[0], sign]
            else:
                operands += [rewriter.call(product, torch.view_as_real, origin), sign]
        rewriter.replace(node, rewriter.call(product, _multiply, *operands))
