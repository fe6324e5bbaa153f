"""Turns a graph into steps that C++ runs. Only what the dispatcher cannot call stays in Python."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from torch_fuser._fx.execute.check import run_and_check
from torch_fuser._fx.execute.regions import (
    RUN,
    RUN_EACH,
    RUN_IN_PLACE,
    has_several_results,
    operands_of,
)
from torch_fuser._fx.graph.buffers import has_effects, is_private, strides_are_seen
from torch_fuser._fx.graph.nodes import (
    RESHAPES,
    SYMBOLIC,
    aten,
    axis_order,
    is_dense,
    is_tensor,
    is_view,
    value,
)
from torch_fuser._fx.optimize.unaligned import IN_PHASES, MM_IN_PHASES
from torch_fuser._library import native
from torch_fuser._options import Options

BoxedFunction = Callable[[list[Any]], Any]
_NO_SLOT = -1
# These change only sizes, strides and the offset, by rules that ignore the offset.
_LAYOUT_VIEWS = (
    *(*RESHAPES, aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.slice.Tensor, aten.select.int),
)
_INTEGER_OPS = {
    operator.add: "aten::add",
    operator.sub: "aten::sub",
    operator.mul: "aten::mul",
    operator.floordiv: "aten::floordiv",
    operator.mod: "aten::remainder",
}


def strides_matter(node: Node) -> bool:
    """Whether somebody sees them, or a view relies on them."""
    return strides_are_seen(node) or any(
        user.target in RESHAPES or (is_view(user) and strides_matter(user)) for user in node.users
    )


def _donated(call: Node) -> list[bool] | None:
    """Which tensors a fused call may overwrite, if it turns out to hold their last reference."""
    return [*map(is_private, operands_of(call)[2])] if call.target in (RUN, RUN_IN_PLACE) else None


def _is_fixed_view(node: Node) -> bool:
    sources = node.all_input_nodes
    is_of_one_input = len(sources) == 1 and sources[0].op != "get_attr"
    return node.target in _LAYOUT_VIEWS and is_of_one_input and bool(node.users)


def _is_plain(node: Node) -> bool:
    return isinstance(value(node), (torch.Tensor, int, float, *SYMBOLIC))


def _operator_name(node: Node) -> tuple[str, str] | None:
    if node.target in _INTEGER_OPS:
        is_integer = all(type(value(item)) in (int, torch.SymInt) for item in node.args)
        return (_INTEGER_OPS[node.target], "int") if is_integer else None
    if isinstance(node.target, OpOverload) and all(map(_is_plain, node.all_input_nodes)):
        schema = (MM_IN_PHASES if IN_PHASES in node.meta else node.target)._schema
        is_flat = len(schema.returns) < 2 or not any("List" in str(r.type) for r in schema.returns)
        if is_flat and (_is_plain(node) or has_several_results(node) or not node.users):
            return schema.name, schema.overload_name
    return None


class _Steps:
    def __init__(self, graph: Graph, owner: GraphModule, options: Options) -> None:
        inputs = graph.find_nodes(op="placeholder")
        self.check = options.check
        self.operands: dict[Node, Any] = {n: native.Slot(i) for i, n in enumerate(inputs)}
        self.input_count = self.slot_count = len(inputs)
        self.steps = []
        for node in graph.nodes:
            if node.op == "get_attr":
                self.operands[node] = operator.attrgetter(node.target)(owner)
            elif node.op == "call_function" and node not in self.operands:
                self.steps.append(self._step(node))

    def encode(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self.encode(element) for element in item]
        return self.operands[item] if isinstance(item, Node) else item

    def _result(self, call: Node, names: list[Node]) -> tuple[int, list[int] | None]:
        """A slot for one result of a call, which all of `names` stand for."""
        if not any(name.users for name in names):
            return _NO_SLOT, None
        self.operands.update(dict.fromkeys(names, native.Slot(self.slot_count)))
        self.slot_count += 1
        order, example = None, value(names[0])
        is_fresh = is_tensor(names[0]) and (
            call.target is RUN_EACH or not (is_view(call) or has_effects(call))
        )
        if is_fresh and any(map(strides_matter, names)) and is_dense(example):
            order = axis_order(example)
        return self.slot_count - 1, order

    def _step(self, node: Node) -> Any:
        groups = [[node]]
        if has_several_results(node):
            groups = [[] for _ in value(node)]
            for user in node.users:
                index: Any = user.args[1]
                groups[index].append(user)
                self.operands[user] = None
        results = [self._result(node, group) for group in groups] if node.users else []
        target: Any = node.target
        if getattr(target, "_boxed_call", False):
            return target, self.encode(node.args), results
        if self.check and target in (RUN, RUN_IN_PLACE, RUN_EACH):
            target = functools.partial(run_and_check, target)
        elif name := _operator_name(node):
            keywords = {key: self.encode(item) for key, item in node.kwargs.items()}
            operands = self.encode(node.args), keywords
            step = *name, *operands, results, _is_fixed_view(node), _donated(node)
            try:
                native.Step.of_operator(*step)
                return step
            except (RuntimeError, TypeError, ValueError):
                pass  # an operand that only Python's own binding of the op can convert
        sources = [source for source in node.all_input_nodes if source.op != "get_attr"]
        stand_ins = {n: self.operands[n] for n in node.all_input_nodes if n.op == "get_attr"}
        stand_ins |= {source: native.Slot(index) for index, source in enumerate(sources)}
        template = map_arg((node.args, node.kwargs), stand_ins.__getitem__)
        function = _PythonCall(target, template, has_several_results(node))
        return function, self.encode(sources), results


@dataclass
class _PythonCall:
    target: Any
    template: Any  # the arguments and keywords, with a Slot for each of the values
    has_several_results: bool

    @torch._disable_dynamo  # an op may run inside a function that Dynamo is watching
    def __call__(self, values: list[Any]) -> Any:
        def fill(item: Any) -> Any:
            return values[item.number] if type(item) is native.Slot else item

        args, kwargs = map_aggregate(self.template, fill)
        result = self.target(*args, **kwargs)
        return result if self.has_several_results else (result,)


@dataclass
class Steps:
    input_count: int
    steps: list[tuple[Any, ...]]  # the arguments of Step.of_python or Step.of_operator
    outputs: list[Any]

    def make_runner(self, donates: bool = True) -> Any:
        """The result's `run` takes a list of inputs, and empties it."""
        steps = [
            native.Step.of_python(*step)
            if callable(step[0])
            else native.Step.of_operator(*step[:-1], step[-1] if donates else None)
            for step in self.steps
        ]
        return native.GraphRunner(self.input_count, steps, self.outputs)


def list_steps(graph: Graph, owner: GraphModule, options: Options) -> Steps:
    """`owner` holds the constants."""
    built = _Steps(graph, owner, options)
    return Steps(built.input_count, built.steps, built.encode(graph.output_node().args[0]))


def make_runner(graph: Graph, owner: GraphModule, options: Options) -> Any:
    return list_steps(graph, owner, options).make_runner()


def boxed(function: BoxedFunction) -> BoxedFunction:
    """Tells AOTAutograd to pass one list, to which it keeps no other reference."""
    marked: Any = functools.partial(function)
    marked._boxed_call = True
    return marked
