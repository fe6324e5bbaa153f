"""Has Inductor compile `flex_attention`, which PyTorch by itself runs by storing all the scores."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_map_only

from torch_fuser._fx.execute.runner import BoxedFunction, boxed
from torch_fuser._fx.graph.buffers import is_higher_order
from torch_fuser._fx.graph.nodes import aten, value
from torch_fuser._fx.graph.rewrite import CONVERT, Rewriter
from torch_fuser._library import native

_FLEX_BACKWARD = torch.ops.higher_order.flex_attention_backward
_ALSO_POINTWISE = (CONVERT, aten._to_copy.default, aten.expand.default)


def is_inductors(node: Node) -> bool:
    return is_higher_order(node, "flex_attention", "flex_attention_backward")


def leave_flex_gradients(rewriter: Rewriter) -> None:
    """Marks the pointwise ops that compute nothing but the gradient of flex_attention's result.

    Its backward starts with a pass over that gradient, which they join.
    """
    for call in filter(is_inductors, rewriter.graph.nodes):
        pending: list[Any] = [call.args[5]] if call.target is _FLEX_BACKWARD else []
        for node in pending:
            is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
            is_only_for_it = all(user is call or user.meta.get("inductors") for user in node.users)
            if is_only_for_it and (is_pointwise or node.target in _ALSO_POINTWISE):
                node.meta = node.meta | {"inductors": True}
                pending += node.all_input_nodes


def _used_results(node: Node) -> list[Node]:
    """The getitems that take tensors out of the node's nested results."""
    if not isinstance(value(node), list | tuple):
        return [node]
    return [result for user in node.users for result in _used_results(user)]


def _with_marked_sources(call: Node) -> list[Node]:
    """The last comes first."""
    found = [call]
    for node in found:
        found += [s for s in node.all_input_nodes if s.meta.get("inductors") and s not in found]
    return sorted(found, reverse=True)


def _alone(call: Node, owner: GraphModule) -> tuple[GraphModule, list[Node]]:
    """A module that makes only this call, and the nodes that its inputs stand for."""
    inner = _with_marked_sources(call)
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


def _aligning(run: BoxedFunction) -> BoxedFunction:
    """Inductor's own check is in Python, and takes a third of a microsecond for each input."""
    from torch._inductor.utils import ALIGNMENT, clone_preserve_strides

    def call(inputs: list[Any]) -> Any:
        for position in native.find_misaligned(inputs, ALIGNMENT):
            inputs[position] = clone_preserve_strides(inputs[position])
        return run(inputs)

    return call


def _compile(module: GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """The module writes to nothing and needs no gradient, so AOTAutograd's wrapper is left out."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    compiled: list[Any] = []

    def keep(graph: GraphModule, inputs: list[Any], **settings: Any) -> Any:
        # Inductor takes the alignment of static inputs on trust.
        settings["static_input_idxs"] = list(range(len(inputs)))
        compiled.append(compile_fx_inner(graph, inputs, **settings))
        return compiled[0]

    mode: Any = detect_fake_mode(examples)
    with mode:  # no two inputs may be one tensor, or AOTAutograd would merge them
        examples = tree_map_only(Tensor, Tensor.detach, examples)
    config: Any = torch._functorch.config
    uncached = config.patch(enable_autograd_cache=False)  # Inductor's own cache still serves
    with tracing(TracingContext(mode)), uncached, torch.no_grad(), torch._C._DisableAutocast():
        # Dynamo's guards, the runner and InputLayouts have seen to the strides.
        compile_fx(module, examples, keep, config_patches={"size_asserts": False})
    return boxed(_aligning(compiled[0].current_callable))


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
            flat = graph.create_node("call_function", run, tuple(inputs), name="inductor")
        flat.meta["val"] = [*map(value, results)]
        for index, result in enumerate(results):
            result.args = flat, index
        for node in (*call.users, *_with_marked_sources(call)):
            graph.erase_node(node)
