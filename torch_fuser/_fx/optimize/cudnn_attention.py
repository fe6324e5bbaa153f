"""Keeps the backward of cuDNN's attention from running a plan that was made for other strides.

PyTorch 2.11 caches those plans by the layouts of the query, key and value, but not by that of the
incoming gradient, which a plan also fixes. Eager and a compiled graph may each give a call its own,
and whichever comes second gets a wrong result. So ours always lies in one order, and our calls have
cache entries to themselves: the key holds the bits of `dropout_p`, which we change by too little to
matter.
"""

import math

from torch_fuser._fx.graph.nodes import aten, has_order, value
from torch_fuser._fx.graph.rewrite import Rewriter, copy_in_order

CUDNN_BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default
_TOKENS_THEN_HEADS = [0, 2, 1, 3]  # as the projection after attention gives it


def isolate_cudnn_plans(rewriter: Rewriter) -> None:
    position = [parameter.name for parameter in CUDNN_BACKWARD._schema.arguments].index("dropout_p")
    for node in rewriter.graph.find_nodes(op="call_function", target=CUDNN_BACKWARD):
        grad, chance = node.args[0], node.args[position]
        if not has_order(value(grad), _TOKENS_THEN_HEADS):
            node.update_arg(0, rewriter.call(node, copy_in_order, grad, _TOKENS_THEN_HEADS))
        node.update_arg(position, math.nextafter(chance, 1) if chance else -0.0)
