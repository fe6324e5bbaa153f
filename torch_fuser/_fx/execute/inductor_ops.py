"""Has Inductor compile `flex_attention`, which PyTorch by itself runs by storing all the scores."""

import functools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext, tracing
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map

from torch_fuser._fx.graph.buffers import is_higher_order
from torch_fuser._fx.graph.nodes import tensors_of, value
from torch_fuser._fx.graph.rewrite import Rewriter, upcast

FLEX_BACKWARD = torch.ops.higher_order.flex_attention_backward


def is_inductors(node: Node) -> bool:
    return is_higher_order(node, "flex_attention", "flex_attention_backward")


def _row_terms(out: Tensor, grad: Tensor, of_logsumexp: Tensor | None) -> tuple[Tensor, Tensor]:
    terms = (upcast(out) * upcast(grad)).sum(-1) * -math.log(2)  # its logarithms are to base 2
    return out.new_zeros(()).expand(
        out.shape
    ), terms if of_logsumexp is None else terms + of_logsumexp


def release_flex_results(rewriter: Rewriter) -> None:
    """Lets go of attention's result before backward allocates its three gradients.

    Backward reads the result only for `sum(result * gradient)` of each row, which enters exactly as
    the gradient of the row's logsumexp does, negated. So we pass it as that, with zeros for the
    result, and the sum joins the kernel that computes the gradient.
    """
    for node in rewriter.graph.find_nodes(op="call_function", target=FLEX_BACKWARD):
        settings = next(item for item in node.args if isinstance(item, dict))
        if settings.get("BACKEND") != "FLASH":  # which takes no such gradient
            zeros, terms = rewriter.call(node, _row_terms, node.args[3], *node.args[5:7])
            node.update_arg(3, zeros)
            node.update_arg(6, terms)


def _used_results(node: Node) -> list[tuple[int, ...]]:
    """The paths into the node's nested results that the graph takes."""
    if not isinstance(value(node), list | tuple):
        return [()]
    return sorted({(user.args[1], *path) for user in node.users for path in _used_results(user)})  # type: ignore[arg-type]


def _alone(call: Node, owner: GraphModule, paths: list[tuple[int, ...]]) -> GraphModule:
    graph, copies = Graph(), {}
    for source in sorted(call.all_input_nodes, key=lambda source: source.op == "get_attr"):
        is_constant = source.op == "get_attr"
        copies[source] = graph.node_copy(source) if is_constant else graph.placeholder(source.name)

    def take(node: Node, index: int) -> Node:
        return graph.call_function(operator.getitem, (node, index))

    copy = graph.node_copy(call, copies.__getitem__)
    graph.output([functools.reduce(take, path, copy) for path in paths])
    return GraphModule(owner, graph)


def _compile(call: Node, owner: GraphModule, inputs: list[Node]) -> Callable[..., Any]:
    paths = _used_results(call)
    mode: Any = tensors_of(call)[0].fake_mode  # type: ignore[attr-defined]
    with tracing(TracingContext(mode)), torch.no_grad(), torch._C._DisableAutocast():
        compiled = torch._inductor.compile(_alone(call, owner, paths), [*map(value, inputs)])  # type: ignore[arg-type]
    shape = tree_map(lambda _: None, value(call))

    def fill(results: dict[Any, Any], part: Any, path: tuple[int, ...]) -> Any:
        if part is None:
            return results.get(path)
        return [fill(results, item, (*path, index)) for index, item in enumerate(part)]

    def run(*values: Any) -> Any:
        return fill(dict(zip(paths, tree_leaves(compiled(*values)))), shape, ())

    return run


def compile_inductor_ops(graph: Graph, owner: GraphModule) -> None:
    for call in filter(is_inductors, graph.nodes):
        inputs = [source for source in call.all_input_nodes if source.op != "get_attr"]
        try:
            run = _compile(call, owner, inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            warnings.warn(
                f"torch_fuser: Inductor cannot compile {call.target}, so it runs unfused and "
                f"stores all its scores. The cause: {str(error).strip().splitlines()[0]}",
                stacklevel=1,
            )
        else:
            call.target, call.args, call.kwargs = run, tuple(inputs), {}
