"""Spares backward the gradients of results that the loss does not use.

A language model returns its logits beside its loss. Autograd would fill a tensor of that size with
zeros for backward to read. We ask it for None instead, and compile a backward in which the zeros
are a constant, which costs a kernel nothing.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph, GraphModule, Node

from torch_fuser._fx.execute.runner import BoxedFunction, boxed
from torch_fuser._fx.graph.nodes import aten, axis_order, is_dense, is_tensor, value
from torch_fuser._fx.graph.rewrite import inverse


def _tangents(graph: Graph) -> dict[int, Node]:
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    return {index: node for index, node in inputs if node.name.startswith("tangents")}


def may_be_unmaterialized(backward: Graph) -> bool:
    """Whether backward takes several gradients, and could make any of them up."""
    tangents = _tangents(backward).values()
    return len(tangents) > 1 and all(
        is_tensor(node) and type(value(node).numel()) is int and is_dense(value(node))
        for node in tangents
    )


def _replace_by_zeros(graph: Graph, tangent: Node) -> None:
    example, order = value(tangent), axis_order(value(tangent))
    with example.fake_mode:
        in_memory = example.permute(order)
    settings = {"dtype": example.dtype, "device": example.device}
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        stored = graph.call_function(aten.full.default, (list(in_memory.shape), 0), settings)
        zeros = graph.call_function(aten.permute.default, (stored, inverse(order)))
    stored.meta["val"], zeros.meta["val"] = in_memory, example
    tangent.replace_all_uses_with(zeros)


def compile_on_demand(
    backward: GraphModule, compile_module: Callable[[GraphModule], BoxedFunction]
) -> BoxedFunction:
    """Compiles backward once for each set of unmaterialized gradients that it meets."""
    positions = list(_tangents(backward.graph))
    variants: dict[tuple[int, ...], BoxedFunction] = {}

    @torch.compiler.disable
    def run(inputs: list[Any]) -> Any:
        missing = tuple(index for index in positions if inputs[index] is None)
        if missing not in variants:
            graph = copy.deepcopy(backward.graph)
            for index in missing:
                _replace_by_zeros(graph, _tangents(graph)[index])
            variants[missing] = compile_module(GraphModule(backward, graph))
        return variants[missing](inputs)

    return boxed(run)


def without_zero_gradients(forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        first_node = torch.autograd._get_sequence_nr()
        results = forward(*inputs)
        tensors = [result for result in results if isinstance(result, torch.Tensor)]
        # Compiled autograd traces the original backward, which needs every gradient.
        if not torch._dynamo.config.compiled_autograd and all(
            type(t) is torch.Tensor for t in tensors
        ):
            for node in (tensor.grad_fn for tensor in tensors):
                if isinstance(node, BackwardCFunction) and node._sequence_nr() >= first_node:
                    node.set_materialize_grads(False)
                    break
        return results

    return call
