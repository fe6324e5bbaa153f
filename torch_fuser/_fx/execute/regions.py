"""Hands a graph to the region finder, and rebuilds it around calls of fuser::run."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from torch_fuser._fx.decompose.random import UNIFORM
from torch_fuser._fx.execute.mutation import WRITTEN_TO, read_written_tensors
from torch_fuser._fx.graph.buffers import has_effects, is_written
from torch_fuser._fx.graph.fusibility import (
    DTYPES,
    LARGE_PRODUCT,
    STARTS_SPAN,
    in_table,
    is_reduction,
    library_refusal,
    refusal,
)
from torch_fuser._fx.graph.nodes import (
    COSTLY_OPS,
    aten,
    axis_order,
    is_random,
    is_tensor,
    is_view,
    readers,
    repeats_rows,
    shrinks,
    tensors_of,
    value,
)
from torch_fuser._library import native
from torch_fuser._options import Options, short_name

RUN, RUN_IN_PLACE = torch.ops.fuser.run.default, torch.ops.fuser.run_.default
RUN_EACH = torch.ops.fuser._run_each.default
_UNUSED = -1
_ZERO_PADDING = (aten.slice_backward.default, aten.select_backward.default)
_CHEAP_DEPTH = 32  # bounds how much of a long chain each region repeats
_SCALAR_OPS: dict[Any, str] = {
    **{getattr(operator, n): n for n in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg")},
    torch.sym_min: "min",
    torch.sym_max: "max",
    torch.sym_float: "float",
}
_KINDS = (
    (bool | torch.SymBool, "bool"),
    (int | torch.SymInt, "int"),
    (float | torch.SymFloat, "float"),
)


@dataclass
class _Value:
    """OpGraph::Value in csrc/program/regions.h."""

    kind: str | None = None
    dtype: str | None = None
    order: list[int] | None = None
    dynamic: bool = False
    dynamic_axes: list[int] = field(default_factory=list)


@dataclass
class _Op:
    """OpGraph::Node. An operand is a literal, a list, ("value", position) or ("dtype", name)."""

    op: str
    operands: list[Any]
    keywords: list[tuple[str, Any]]
    results: list[int]
    device: str
    refusal: str
    barrier: bool
    aliases: bool
    cheap: bool
    rounded: bool
    leads: bool
    starts_span: bool


@dataclass
class FusedGraph:
    """Each call of a program has, in meta["sources"], the node behind each of its statements."""

    graph: Graph
    unfused: list[tuple[Node, str]]


def _torch_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _describe_value(item: Any, sizes_will_change: bool) -> _Value:
    if not isinstance(item, torch.Tensor):
        kind = next((name for types, name in _KINDS if isinstance(item, types)), None)
        return _Value(kind, dynamic=isinstance(item, torch.SymInt))
    if item.dtype not in DTYPES or item.layout != torch.strided or item.is_nested:
        return _Value()
    dynamic_axes = [axis for axis, size in enumerate(item.shape) if not isinstance(size, int)]
    dynamic_axes = dynamic_axes if sizes_will_change else []
    return _Value("tensor", _torch_name(item.dtype), axis_order(item), False, dynamic_axes)


def has_several_results(node: Node) -> bool:
    """Whether the node yields a tuple or list that is only ever taken apart."""
    return isinstance(value(node), list | tuple) and all(
        user.target is operator.getitem and isinstance(user.args[1], int) for user in node.users
    )


def _cheap_nodes(graph: Graph) -> set[Node]:
    """What is better computed where it is read than stored: masks, padding, recomputed values."""
    depths: dict[Node, int] = {}
    from_nothing: set[Node] = set()
    for node in graph.nodes:
        if not (in_table(node.target) and is_tensor(node)) or is_reduction(node) or shrinks(node):
            continue
        sources = [source for source in node.all_input_nodes if is_tensor(source)]
        depth = max((depths.get(source, 0) for source in sources), default=0) + (not is_view(node))
        if depth > _CHEAP_DEPTH or short_name(node.target) in COSTLY_OPS:
            continue
        if node.target is UNIFORM or from_nothing.issuperset(sources):
            from_nothing.add(node)
        is_light = node in from_nothing or node.target in _ZERO_PADDING or repeats_rows(node)
        if is_light or node.meta.get("recomputed"):
            depths[node] = depth
    return set(depths)


class _Builder:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.options, self.cheap = options, _cheap_nodes(graph)
        self.values: list[_Value] = []
        self.examples: list[Any] = []
        self.numbers: dict[Node, int] = {}
        self.constants: dict[int, int] = {}
        self.nodes: list[Node] = []
        self.ops: list[_Op] = []
        for node in graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self.numbers[node] = self._add_value(value(node))
            elif node.op != "output" and node not in self.numbers:
                self.nodes.append(node)
                self.ops.append(self._describe_op(node))

    def _add_value(self, example: Any) -> int:
        self.values.append(_describe_value(example, self.options.expect_new_sizes))
        self.examples.append(example)
        return len(self.values) - 1

    def _add_results(self, node: Node) -> list[int]:
        if node.target is aten.copy_.default and not node.users:
            return []
        if not has_several_results(node):
            self.numbers[node] = self._add_value(value(node))
            return [self.numbers[node]]
        results = [_UNUSED] * len(value(node))
        for user in node.users:
            index: Any = user.args[1]
            if results[index] == _UNUSED:
                results[index] = self._add_value(value(user))
            self.numbers[user] = results[index]
        return results

    def _operand(self, item: Any) -> Any:
        if isinstance(item, Node):
            return "value", self.numbers[item]
        if isinstance(item, list | tuple):
            return [self._operand(element) for element in item]
        if isinstance(item, torch.dtype) and item in DTYPES:
            return "dtype", _torch_name(item)
        if isinstance(item, torch.device | torch.layout | torch.memory_format):
            return _torch_name(item)
        if isinstance(item, int) and not -(2**63) <= item < 2**63:
            raise TypeError(f"{item} needs more than 64 bits")
        if item is None or isinstance(item, bool | int | float | str):
            return item
        raise TypeError(f"a program cannot hold {item!r}")

    def _describe_op(self, node: Node) -> _Op:
        results = tensors_of(node)
        is_op = isinstance(node.target, OpOverload)
        name = str(node.target) if is_op else getattr(node.target, "__name__", str(node.target))
        if node.target in _SCALAR_OPS and not results:
            name = f"scalar.{_SCALAR_OPS[node.target]}"
        reason = refusal(node, self.options) or library_refusal(node)
        is_write = node.target is aten.copy_.default and not node.users
        is_read = "empty" in name and any(in_table(reader.target) for reader in readers(node))
        if "empty" in name and (is_written(node) or not is_read):
            reason = reason or "it only allocates"
        try:
            operands = [self._operand(item) for item in node.args]
            keywords = [(key, self._operand(item)) for key, item in node.kwargs.items()]
        except TypeError as error:
            operands, keywords = self._operand(node.all_input_nodes), []
            reason = reason or str(error)
        if node.target is UNIFORM and len(operands) == 3 and isinstance(operands[2], int):
            # As an input, the stream leaves every layer with the same program.
            number = self._add_value(operands[2])
            self.values[number].dynamic = True
            self.constants[number], operands[2] = operands[2], ("value", number)
        is_kept = has_effects(node) or (is_random(node) and not node.users)
        return _Op(
            op=name,
            operands=operands,
            keywords=keywords,
            results=self._add_results(node),
            device=str(results[0].device) if results else "",
            refusal=reason,
            barrier=is_kept and not (is_write and not reason),
            aliases=is_view(node) and bool(reason or not in_table(node.target)),
            cheap=node in self.cheap,
            rounded=node.meta.get("rounded", False),
            leads=LARGE_PRODUCT in node.meta,
            starts_span=STARTS_SPAN in node.meta,
        )


def fuse_regions(graph: Graph, options: Options, for_any_rank: bool = False) -> FusedGraph:
    builder = _Builder(graph, options)
    for described in builder.values if for_any_rank else ():
        described.order, described.dynamic_axes = None, []
    output = graph.output_node()
    needed = [builder.numbers[node] for node in output.all_input_nodes]
    regions, steps, unfused = native.find_regions(
        builder.values, builder.ops, needed, options.eager_rounding
    )
    stored = {number for region in regions for number in region[-2]}
    copied = [n for n in builder.nodes if WRITTEN_TO in n.meta and builder.numbers[n] in stored]
    if copied:
        read_written_tensors(copied)
        return fuse_regions(graph, options)
    fused = Graph()
    made: dict[int, Any] = dict(builder.constants)

    def copy(node: Node) -> Node:
        return fused.node_copy(node, lambda source: made[builder.numbers[source]])

    def unpack(call: Node, results: list[int]) -> None:
        for index, number in enumerate(results):
            if number != _UNUSED:
                made[number] = fused.call_function(operator.getitem, (call, index))
                made[number].meta["val"] = builder.examples[number]

    for node in (*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")):
        made[builder.numbers[node]] = copy(node)
    for node_index, region_index in steps:
        if region_index < 0:
            node, results = builder.nodes[node_index], builder.ops[node_index].results
            call = copy(node)
            if node.target in (RUN, RUN_IN_PLACE):  # the graph was fused before
                call.meta["sources"] = [node] * len(operands_of(node)[0].splitlines())
            if has_several_results(node):
                unpack(call, results)
            elif results:
                made[results[0]] = call
            continue
        program, *inputs, outputs, sources = regions[region_index]
        written, tensors, scalars = ([made[number] for number in group] for group in inputs)
        if written:
            call = fused.call_function(RUN_IN_PLACE, (program, written, tensors, scalars))
        else:
            call = fused.call_function(RUN, (program, tensors, scalars))
        call.meta["val"] = [builder.examples[number] for number in outputs]
        call.meta["sources"] = [builder.nodes[index] for index in sources]
        unpack(call, outputs)
    copy(output)
    left = [(builder.nodes[index], reason) for index, reason in unfused]
    return FusedGraph(fused, [each for each in left if each[0].target is not RUN_EACH])


def program_calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target in (RUN, RUN_IN_PLACE, RUN_EACH)]


def operands_of(call: Node) -> tuple[Any, Any, Any, Any]:
    """The program, written tensors, other tensors and scalars of a call of a program."""
    program, *written, tensors, scalars = call.args
    return program, written[0] if written else [], tensors, scalars
