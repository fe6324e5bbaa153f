"""Rewrites a graph with plain PyTorch functions, which are traced once for each kind of call."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate, map_arg

from torch_fuser._fx.graph.buffers import has_effects
from torch_fuser._fx.graph.nodes import (
    HALF_DTYPES,
    SYMBOLIC,
    aten,
    axis_order,
    base_of,
    has_order,
    is_dense,
    is_random,
    is_tensor,
    reads_default_dtype,
    value,
)
from torch_fuser._options import Options

Function = Callable[..., Any]
CONVERT = torch.ops.prims.convert_element_type.default
CASTS = (aten._to_copy.default, CONVERT)
# What a new node takes from the one it helps to replace.
_INHERITED = (
    *("stack_trace", "recompute", "ac_graph_id", "partitioner_tag", "seq_nr", "custom"),
    "item",
)
# explain() names a new node after the op that it is part of, unless that op still runs.
_KEPT = (
    *(aten.mm.default, aten.addmm.default),
    *(aten.convolution.default, aten.convolution_backward.default),
)


def upcast(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in the dtype that math on it runs in."""
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def downcast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A cast that, unlike the user's, rounds only if the value is stored or compared."""
    return tensor if tensor.dtype == dtype else CONVERT(tensor, dtype)


def unrounded(operand: Any) -> Any:
    """A statistic that eager keeps in 16 bits, in the float32 that a rewrite computed it in."""
    return operand.meta.get("unrounded", operand) if isinstance(operand, Node) else operand


def shifted(tensor: torch.Tensor, axis: int, distance: int, fill: int) -> torch.Tensor:
    """With each element moved so far along the axis."""
    inner = [0, 0] * (tensor.dim() - 1 - axis % tensor.dim())
    return aten.constant_pad_nd(tensor, [*inner, distance, -distance], fill)


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def copy_in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    if order == sorted(order):
        return tensor.clone(memory_format=torch.contiguous_format)
    copy = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute(inverse(order))


def erase_unused(graph: Graph, keep_random: bool = True) -> None:
    """An unused random op still advances the generator, which the next one sees."""
    for node in reversed(graph.nodes):
        was_checked = node.target is aten._assert_tensor_metadata.default  # while tracing
        is_kept = node.users or has_effects(node) or (keep_random and is_random(node))
        if was_checked or not is_kept:
            graph.erase_node(node)


class Rewriter:
    def __init__(self, graph: Graph, fake_mode: FakeTensorMode, options: Options) -> None:
        self.graph = graph
        self.options = options
        self._fake_mode = fake_mode
        self._traces: dict[Any, Graph] = {}

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        with (
            self._fake_mode,
            enable_python_dispatcher(),
            torch.no_grad(),
            torch._C._DisableAutocast(),
        ):
            yield

    def without_guards(self) -> contextlib.AbstractContextManager[Any]:
        """For making nodes that are right for all sizes, whatever fake tensors ask about them."""
        shapes = self._fake_mode.shape_env
        return shapes.suppress_guards() if shapes else contextlib.nullcontext()

    def call(self, at: Node, function: Function, *args: Any, **kwargs: Any) -> Any:
        """Puts the ops of `function` before the node `at`. Nodes go in, and nodes come out."""
        traced, inputs = self.trace(function, args, kwargs)
        assert not any(map(reads_default_dtype, traced.nodes)), f"{function} must name each dtype"
        return self.insert(at, traced, inputs)

    def call_after(self, at: Node, function: Function, *args: Any) -> Any:
        """The same, but as early after `at` as can be."""
        before = at.next
        while before.op == "placeholder":
            before = before.next
        return self.insert(at, *self.trace(function, args, {}), before)

    def evaluate(self, node: Node, function: Any = None) -> Any:
        """The fake result of the node's op, or of another, on its operands as they are now."""
        args, kwargs = map_arg((node.args, node.kwargs), value)
        function = function or node.target
        with self._faking():
            return function(*args, **kwargs)

    def trace(
        self,
        function: Function,
        args: Any,
        kwargs: Any,
        decompositions: Mapping[Any, Function] | None = None,
    ) -> tuple[Graph, list[Node]]:
        """The function as a graph, and the nodes that its inputs stand for."""
        inputs: list[Node] = []
        map_arg((args, kwargs), inputs.append)
        key = function, repr(map_arg((args, kwargs), _describe))
        if key not in self._traces:

            def flat(*values: Any) -> Any:
                remaining = iter(values)
                real_args, real_kwargs = map_arg((args, kwargs), lambda _: next(remaining))
                return function(*real_args, **real_kwargs)

            with self._faking():
                examples = [_example(value(node)) for node in inputs]
                traced = make_fx(flat, decompositions)(*examples).graph
            erase_unused(traced)
            self._traces[key] = traced
        return self._traces[key], inputs

    def insert(
        self, at: Node, traced: Graph, inputs: list[Node], before: Node | None = None
    ) -> Any:
        inherited = {key: at.meta[key] for key in _INHERITED if key in at.meta}
        if at.target not in _KEPT:
            inherited["origin"] = at.meta.get("origin", (at.name, at.target))
        copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
        with self.graph.inserting_before(before or at):
            for node in traced.nodes:
                if node.op == "call_function":
                    args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
                    copies[node] = self.graph.call_function(node.target, args, kwargs)
                    copies[node].meta = {**inherited, "val": value(node)}
        return map_arg(traced.output_node().args[0], copies.__getitem__)

    def replace(self, old: Node, new: Any) -> None:
        """Gives the readers of `old` the new result, or results, in the old dtype and strides.

        Among several results, None leaves that one to the old node.
        """
        operands = set(map(base_of, old.all_input_nodes))
        if isinstance(new, Node):
            self._replace_one(old, old, new, operands)
        else:
            for user in list(old.users):
                assert user.target is operator.getitem and isinstance(user.args[1], int)
                if new[user.args[1]] is not None:
                    self._replace_one(old, user, new[user.args[1]], operands)
                    self.graph.erase_node(user)
        if not old.users:
            self.graph.erase_node(old)

    def _replace_one(self, at: Node, old: Node, new: Node, operands: set[Node]) -> None:
        wanted = value(old)
        if old.users and is_tensor(old):
            order = axis_order(wanted)
            is_operand = base_of(new) in operands
            if is_operand or (is_dense(wanted) and not has_order(value(new), order)):
                new = self.call(at, copy_in_order, new, order)
            if value(new).dtype != wanted.dtype:
                wide, new = new, self.call(at, downcast, new, wanted.dtype)
                new.meta["unrounded"] = wide
        old.replace_all_uses_with(new)


def _describe(node: Node) -> Any:
    def describe(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.dtype, item.device, item.shape, item.stride()
        return item

    return map_aggregate(value(node), describe)


def _example(item: Any) -> Any:
    """A stand-in that is no other input, so that the trace serves calls whose inputs differ."""
    if isinstance(item, torch.Tensor):
        return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=item.device)
    assert isinstance(item, (*SYMBOLIC, int, float)), item
    return item
