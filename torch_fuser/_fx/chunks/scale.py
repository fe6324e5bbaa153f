"""Finds out whether forward can compute a loss's gradients, all but one factor.

For `loss = cross_entropy(logits).exp()`, backward starts with `scale = tangent * loss`, and the
rest is linear in that number. So forward can take it to be 1, and backward only multiplies. A
custom backward that clips its gradient is not linear, and a loss for each row has no such number.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch.partitioners import _is_tangent
from torch.fx import Node

from torch_fuser._fx.chunks.head import reachable
from torch_fuser._fx.graph.nodes import argument, is_float8, is_tensor, is_view, value
from torch_fuser._options import short_name

# For each op, the operands that must all be linear or zero. No other may depend on the scale.
_FIRST_ONLY = """clone to_copy convert_element_type neg sum mean gather slice_backward
    select_backward tanh_backward sigmoid_backward silu_backward gelu_backward softplus_backward
    threshold_backward hardtanh_backward softmax_backward_data log_softmax_backward_data"""
_LINEAR_IN = {
    **dict.fromkeys(_FIRST_ONLY.split(), (0,)),
    **dict.fromkeys(("add", "sub", "slice_scatter"), (0, 1)),
    **dict.fromkeys(("masked_fill", "constant_pad_nd"), (0, 2)),
    **dict.fromkeys(("scatter", "scatter_add"), (0, 3)),
    "where": (1, 2),
}


def _is_zero(item: Any) -> bool:
    if not isinstance(item, Node):
        return bool(item == 0)
    name = short_name(item.target)
    if is_view(item) or name in ("clone", "to_copy", "convert_element_type"):
        return _is_zero(item.args[0])
    if name in ("scalar_tensor", "full", "new_full", "full_like"):
        return _is_zero(argument(item, "s" if name == "scalar_tensor" else "fill_value"))
    return name in ("zeros", "new_zeros", "zeros_like")


def _is_linear(node: Node, scaled: set[Node]) -> bool:
    """Given that its operands in `scaled` are."""
    if not is_tensor(node) or not value(node).is_floating_point() or is_float8(value(node).dtype):
        return False
    name, positions = short_name(node.target), []
    for position, operand in enumerate(node.args):
        positions += [position] if isinstance(operand, Node) and operand in scaled else []
    if _is_zero(node) or (is_view(node) and value(node).dtype == value(node.args[0]).dtype):
        return True
    if name in ("mul", "mm"):
        return len(positions) == 1
    if name == "div":
        return positions == [0] and not node.kwargs
    terms = _LINEAR_IN.get(name, ())
    rest_are_zero = all(i in positions or _is_zero(node.args[i]) for i in terms if node.args[i:])
    return bool(positions) and set(positions) <= set(terms) and rest_are_zero


def from_tangents(node: Node) -> set[Node]:
    """The nodes of its graph that only backward can compute."""
    tangents = filter(_is_tangent, node.graph.find_nodes(op="placeholder"))
    return reachable(tangents, lambda each: each.users)


def find_scales(gradients: set[Node], backward: set[Node]) -> Iterator[tuple[Node, set[Node]]]:
    """Each number that the gradients are linear in, with the nodes from it to them."""

    def leading_to_gradients(start: Node | None) -> set[Node]:
        return reachable(
            gradients, lambda n: () if n is start else backward.intersection(n.all_input_nodes)
        )

    for scale in sorted(leading_to_gradients(None)):
        if is_tensor(scale) and value(scale).dim() == 0 and value(scale).is_floating_point():
            scaled = leading_to_gradients(scale)
            # In float16, gradients underflow unless the loss scale is applied first.
            if all(
                node is scale or (_is_linear(node, scaled) and value(node).dtype != torch.float16)
                for node in scaled
            ):
                yield scale, scaled
