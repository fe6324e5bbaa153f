"""Has Inductor compile `flex_attention`, which PyTorch by itself runs by storing all the scores."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_map_only

from torch_fuser._fx.graph.buffers import is_higher_order
from torch_fuser._fx.graph.nodes import value
from torch_fuser._fx.graph.rewrite import Rewriter, upcast

FLEX_BACKWARD = torch.ops.higher_order.flex_attention_backward


def is_inductors(node: Node) -> bool:
    return is_higher_order(node, "flex_attention", "flex_attention_backward")


def _row_terms(out: Tensor, grad: Tensor, of_logsumexp: Tensor | None) -> Tensor:
    terms = (upcast(out) * upcast(grad)).sum(-1) * -math.log(2)  # its logarithms are to base 2
    return terms if of_logsumexp is None else terms + of_logsumexp


def _zeros_like(grad: Tensor) -> Tensor:
    return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)


def release_flex_results(rewriter: Rewriter) -> None:
    """Lets go of attention's result before backward allocates its three gradients.

    Backward reads the result only for `sum(result * gradient)` of each row, which enters exactly as
    the gradient of the row's logsumexp does, negated. So we pass it as that, with zeros for the
    result, and the sum joins the kernel that computes the gradient.
    """
    for node in rewriter.graph.find_nodes(op="call_function", target=FLEX_BACKWARD):
        settings = next(item for item in node.args if isinstance(item, dict))
        if settings.get("BACKEND") != "FLASH":  # which takes no such gradient
            node.update_arg(6, rewriter.call(node, _row_terms, node.args[3], *node.args[5:7]))
            zeros = rewriter.call(node, _zeros_like, node.args[5])
            zeros.meta["inductors"] = True  # which folds them into its kernel
            node.update_arg(3, zeros)


def _used_results(node: Node) -> list[Node]:
    """The getitems that take tensors out of the node's nested results."""
    if not isinstance(value(node), list | tuple):
        return [node]
    return [result for user in node.users for result in _used_results(user)]


def _alone(call: Node, owner: GraphModule) -> tuple[GraphModule, list[Node]]:
    """A module that makes only this call, and the nodes that its inputs stand for."""
    inner = [call, *(source for source in call.all_input_nodes if source.meta.get("inductors"))]
    sources = {source: None for node in inner for source in node.all_input_nodes}
    inputs = [node for node in sources if node not in inner and node.op != "get_attr"]
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}

    def copy(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    graph.output([*map(copy, _used_results(call))])
    return GraphModule(owner, graph), inputs


def _compile(module: GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """The module writes to nothing and needs no gradient, so AOTAutograd's wrapper is left out."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    compiled = []

    def keep(*args: Any, **kwargs: Any) -> Any:
        compiled.append(compile_fx_inner(*args, **kwargs))
        return compiled[0]

    mode: Any = detect_fake_mode(examples)
    with mode:  # no two inputs may be one tensor, or AOTAutograd would merge them
        examples = tree_map_only(Tensor, Tensor.detach, examples)
    config: Any = torch._functorch.config
    uncached = config.patch(enable_autograd_cache=False)  # Inductor's own cache still serves
    with tracing(TracingContext(mode)), uncached, torch.no_grad(), torch._C._DisableAutocast():
        compile_fx(module, examples, inner_compile=keep)
    return lambda *values: compiled[0](list(values))


def compile_inductor_ops(graph: Graph, owner: GraphModule) -> None:
    for call in filter(is_inductors, graph.nodes):
        module, inputs = _alone(call, owner)
        try:
            run = _compile(module, [*map(value, inputs)])
        except torch._dynamo.exc.TorchDynamoException as error:
            warnings.warn(
                f"torch_fuser: Inductor cannot compile {call.target}, so it runs unfused and "
                f"stores all its scores. The cause: {str(error).strip().splitlines()[0]}",
                stacklevel=1,
            )
            continue
        results = _used_results(call)
        with graph.inserting_before(call):
            flat = graph.call_function(run, tuple(inputs))
        flat.meta["val"] = [*map(value, results)]
        for index, result in enumerate(results):
            result.args = flat, index
        zeros = [source for source in call.all_input_nodes if source.meta.get("inductors")]
        for node in (*call.users, call, *zeros):
            graph.erase_node(node)
