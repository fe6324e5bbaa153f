"""Compiles backward for each way in which it is called.

A language model returns its logits beside its loss. Autograd would fill a tensor of that size with
zeros for backward to read. We ask it to leave such gradients unmaterialized, as None, and compile a
backward in which the zeros are a constant, which costs a kernel nothing.

Once a saved-tensor hook has seen the saved tensors, backward no longer overwrites them.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph, GraphModule, Node, Proxy

from torch_fuser._fx.decompose.random import UNIFORM
from torch_fuser._fx.execute.runner import BoxedFunction, boxed
from torch_fuser._fx.graph.buffers import is_written
from torch_fuser._fx.graph.nodes import aten, axis_order, is_dense, is_tensor, value
from torch_fuser._fx.graph.rewrite import inverse
from torch_fuser._fx.training.direct_calls import call_directly
from torch_fuser._fx.training.inner_results import producer_of, warn_if_hooked, watch_results
from torch_fuser._fx.training.saved import InputLayouts


def _tangents(graph: Graph) -> dict[int, Node]:
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    return {index: node for index, node in inputs if node.name.startswith("tangents")}


def has_optional_writes(backward: Graph) -> bool:
    """Whether it makes a write that eager may skip, if the loss leaves out one of the results."""
    inputs = backward.find_nodes(op="placeholder")
    return len(_tangents(backward)) > 1 and any(map(is_written, inputs))


def warn_about_writes() -> None:
    warnings.warn(
        "torch_fuser: a compiled backward makes all its writes, also those that in eager belong "
        "to a result which the loss does not use.",
        stacklevel=1,
    )


def warn_if_redrawn(joint: Graph) -> None:
    """Compiled autograd hands us a reentrant checkpoint's second forward, and does not say whether
    the first one was compiled."""
    is_second = torch._dynamo.compiled_autograd.in_compiled_autograd_region
    if is_second and joint.find_nodes(op="call_function", target=UNIFORM):
        warnings.warn(
            "torch_fuser: compiled autograd compiles the second forward of a reentrant checkpoint. "
            "If the first ran in eager, the second draws other random numbers, and the gradient is "
            "wrong. Use use_reentrant=False.",
            stacklevel=1,
        )


def _after_inputs(graph: Graph) -> Any:
    return graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder"))


def _or_zeros(tangent: torch.Tensor | None, shape: Any, strides: Any, **settings: Any) -> Any:
    if isinstance(tangent, Proxy):  # a cached graph is loaded by tracing its code
        return tangent.tracer.create_proxy(
            "call_function", _or_zeros, (tangent, shape, strides), settings
        )
    return torch.empty_strided(shape, strides, **settings).zero_() if tangent is None else tangent


def accept_unmaterialized(backward: Graph) -> bool:
    """Lets backward take None for a gradient, if it has several and can make any of them up.

    Compiled autograd copies this graph, and never calls what we compile from it.
    """
    tangents = _tangents(backward).values()
    if len(tangents) < 2 or not all(
        is_tensor(node) and type(value(node).numel()) is int and is_dense(value(node))
        for node in tangents
    ):
        return False
    for tangent in tangents:
        example, users = value(tangent), set(tangent.users)
        layout = tangent, list(example.shape), list(example.stride())
        with _after_inputs(backward):
            settings = {"dtype": example.dtype, "device": example.device}
            given = backward.call_function(_or_zeros, layout, settings)
        given.meta["val"] = example
        tangent.replace_all_uses_with(given, users.__contains__)
    return True


def _zeros_like(graph: Graph, tangent: Node) -> Node:
    example, order = value(tangent), axis_order(value(tangent))
    with example.fake_mode:
        in_memory = example.permute(order)
    settings = {"dtype": example.dtype, "device": example.device}
    with _after_inputs(graph):
        stored = graph.call_function(aten.full.default, (list(in_memory.shape), 0), settings)
        zeros = graph.call_function(aten.permute.default, (stored, inverse(order)))
    stored.meta["val"], zeros.meta["val"] = in_memory, example
    return zeros


def optional_gradients(backward: Graph) -> dict[int, Node]:
    """The inputs that may be None, by position."""
    return _tangents(backward) if backward.find_nodes(op="call_function", target=_or_zeros) else {}


def without_gradients(module: GraphModule, missing: tuple[int, ...]) -> GraphModule:
    """A copy of backward for calls in which those inputs are None, and no others."""
    graph = copy.deepcopy(module.graph)
    absent = {_tangents(graph)[index] for index in missing}
    for given in graph.find_nodes(op="call_function", target=_or_zeros):
        (tangent,) = given.all_input_nodes
        source = _zeros_like(graph, tangent) if tangent in absent else tangent
        given.replace_all_uses_with(source)
        graph.erase_node(given)
    return GraphModule(module, graph)


class Backward:
    """The backward of one forward graph."""

    def __init__(
        self,
        compile_module: Callable[[GraphModule], BoxedFunction],
        on_new_variant: Callable[[GraphModule], None],
    ) -> None:
        self._compile, self._on_new_variant = compile_module, on_new_variant
        self.variants: dict[tuple[tuple[int, ...], bool], BoxedFunction] = {}
        self.has_met_hooks = False
        self.waits = False  # for its first call, even if it has only one variant

    def watching_for_hooks(self, forward: BoxedFunction) -> BoxedFunction:
        def run(inputs: list[Any]) -> Any:
            if torch._C._autograd._top_saved_tensors_default_hooks(False):
                self.has_met_hooks = True
            return forward(inputs)

        return boxed(run)

    def _variant(self, module: GraphModule, missing: tuple[int, ...]) -> BoxedFunction:
        key = missing, self.has_met_hooks
        if key not in self.variants:
            variant = without_gradients(module, missing)
            if missing and has_optional_writes(variant.graph):
                warn_about_writes()
            for node in variant.graph.find_nodes(op="placeholder") if self.has_met_hooks else ():
                node.meta["private"] = False
            # It is compiled on its first run, which may be inside a function that Dynamo traces.
            self.variants[key] = torch.compiler.disable(self._compile)(variant)
            self._on_new_variant(module)
        return self.variants[key]

    @staticmethod
    def choosing_variant(
        layouts: InputLayouts,
        optional: list[int],
        run_variant: Callable[[tuple[int, ...], list[Any]], Any],
    ) -> BoxedFunction:
        restore, is_first = layouts.make_restorer(), True

        @torch.compiler.disable
        def run(inputs: list[Any]) -> Any:
            nonlocal is_first
            node = torch._C._current_autograd_node()
            if is_first:
                is_first = False
                call_directly(node)
            warn_if_hooked(node)
            restore(inputs)
            missing = tuple(i for i in optional if inputs[i] is None) if optional else ()
            return run_variant(missing, inputs)

        return boxed(run)

    def compile(self, gm: GraphModule) -> BoxedFunction:
        optional, layouts = list(optional_gradients(gm.graph)), InputLayouts(gm.graph)
        if not (optional or self.waits):
            self._variant(gm, ())
        return self.choosing_variant(
            layouts, optional, lambda missing, inputs: self._variant(gm, missing)(inputs)
        )


def _check_under_compiled_autograd(function: Any) -> None:
    """It never calls our backward, but each time it asks the node's function for a cache key."""
    key_of = function._compiled_autograd_key

    def checked_key(node: Any) -> Any:
        if getattr(node, "_tensors_no_vc_check", ()):  # PyTorch would fail with an IndexError
            raise RuntimeError(
                "torch_fuser: compiled autograd loses a tensor that a compiled autograd.Function "
                "keeps as an attribute of ctx. Use ctx.save_for_backward for it."
            )
        warn_if_hooked(node)
        return key_of(node)

    function._compiled_autograd_key = staticmethod(checked_key)


def configuring_backward(
    forward: Callable[..., Any], unmaterialized: bool, inner: list[int]
) -> Callable[..., Any]:
    """Reaches the autograd node that a call makes, which AOTAutograd gives us no other way to."""
    configured: set[type] = set()

    def call(*inputs: Any) -> Any:
        first_node = torch.autograd._get_sequence_nr()
        results = forward(*inputs)
        tensors = [result for result in results if isinstance(result, torch.Tensor)]
        for node in map(producer_of, tensors):
            if isinstance(node, BackwardCFunction) and node._sequence_nr() >= first_node:
                function = node._forward_cls  # type: ignore[attr-defined]
                function.metadata.bw_donated_idxs = []
                if function not in configured:
                    configured.add(function)
                    _check_under_compiled_autograd(function)
                if unmaterialized and all(type(tensor) is torch.Tensor for tensor in tensors):
                    node.set_materialize_grads(False)
                watch_results(node, [results[index] for index in inner])
                break
        return results

    return call
