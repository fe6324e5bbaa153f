"""Warns about a hook on a result that the graph itself uses, such as the logits beside a loss.

To autograd a compiled graph is one node. So the hook, or `retain_grad`, sees only the gradient that
comes from outside, where in eager it would see the graph's own share too. It is added after the
graph was compiled, which is too late to cut the graph there.
"""

import warnings
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from torch_fuser._fx.graph.nodes import aten, is_size_query, is_tensor, value


def find_inner_results(joint: Graph, returned: int) -> list[int]:
    """The positions of the caller's results from which another of them is computed."""
    output = joint.output_node()
    results = {
        description.idx: node
        for node, description in zip(
            tree_leaves(output.args)[:returned], output.meta.get("desc", ())
        )
        if hasattr(description, "idx") and is_tensor(node) and value(node).is_floating_point()
    }
    feeding: set[Node] = set()
    ends = set(results.values())
    for node in reversed(joint.nodes):
        passes_gradient = node.target is not aten.detach.default and not is_size_query(node)
        if passes_gradient and (node in feeding or node in ends):
            feeding.update(node.all_input_nodes)
    return [index for index, node in results.items() if node in feeding]


def producer_of(result: torch.Tensor) -> Any:
    """AOTAutograd takes results that share memory as views of one of the node's."""
    return (result if result._base is None else result._base).grad_fn


def watch_results(node: Any, results: Sequence[Any]) -> None:
    """`node` is the autograd node of a call. A hook outlives its tensor, so we hold the hooks."""
    node.watched = []
    for result in results:
        if producer_of(result) is node and result.grad_fn is not None:
            result._backward_hooks = OrderedDict()
            result.grad_fn._register_hook_dict(result)
            node.watched.append((weakref.ref(result), result._backward_hooks))


def warn_if_hooked(node: Any) -> None:
    """For the start of that autograd node's backward."""
    for result, hooks in getattr(node, "watched", ()):
        if hooks or getattr(result(), "retains_grad", False):
            warnings.warn(
                "torch_fuser: a hook or retain_grad on a result of a compiled graph misses the "
                "gradient from that graph's own use of it. To see all of it, put "
                "torch._dynamo.graph_break() after the line that computes the result.",
                stacklevel=1,
            )
