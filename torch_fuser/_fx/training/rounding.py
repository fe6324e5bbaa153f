"""Makes forward and backward round the same 16-bit values.

Within one program the compiler decides that. But backward may compute `x * y` again and compare it
with the maximum that forward saved: unless both round the product, or neither, nothing matches.
"""

from collections.abc import Callable, Container

from torch.fx import Graph, Node

from torch_fuser._fx.graph.fusibility import in_table
from torch_fuser._fx.graph.nodes import HALF_DTYPES, is_view, tensors_of
from torch_fuser._options import short_name

_COMPARISONS = frozenset(
    """eq ne lt le gt ge amax amin aminmax max min argmax argmin maximum minimum fmax fmin clamp
    clamp_min clamp_max hardtanh hardtanh_backward threshold threshold_backward relu
    leaky_relu_backward hardsigmoid_backward hardswish_backward sign sgn""".split()  # noqa: SIM905
)


def mark_rounding(
    joint: Graph, recomputed: Container[Node], is_stored: Callable[[Node], bool]
) -> None:
    """Marks what both passes compute, if forward stores it or it reaches a comparison."""
    compared: set[Node] = set()
    for node in reversed(joint.nodes):
        # A library call's operands are stored, so the search ends there.
        if in_table(node.target) or is_view(node):
            if node in compared or short_name(node.target) in _COMPARISONS:
                compared.update(node.all_input_nodes)
            is_half = any(tensor.dtype in HALF_DTYPES for tensor in tensors_of(node))
            if is_half and node in recomputed and not is_view(node):
                is_marked = node.meta.get("rounded", False)
                node.meta["rounded"] = is_marked or node in compared or is_stored(node)
