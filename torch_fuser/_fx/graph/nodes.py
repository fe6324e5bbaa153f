"""Questions about the nodes of a traced ATen graph, whose `meta["val"]` hold fake tensors."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
HALF_DTYPES = (torch.float16, torch.bfloat16)
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
COSTLY_OPS = ("sin", "cos", "tan")
_LOOKUPS = (aten.embedding, aten.index, aten.index_select, aten.gather)
_LEAST_REPEATS = 8
_SIZE_QUERIES = (
    *(aten.sym_size.int, aten.sym_numel.default),
    *(aten.sym_stride.int, aten.sym_storage_offset.default),
)
_UNKNOWN_SIZE = 1024  # stands for a size that depends on data


def value(node: Any) -> Any:
    """A node's fake result. Anything else stands for itself."""
    return node.meta.get("val") if isinstance(node, Node) else node


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def tensors_of(node: Node) -> list[torch.Tensor]:
    result = value(node)
    if isinstance(result, torch.Tensor):
        return [result]
    items = tree_leaves(result) if isinstance(result, list | tuple | dict) else []
    return [item for item in items if isinstance(item, torch.Tensor)]


def is_tensor(node: Any) -> bool:
    return isinstance(value(node), torch.Tensor)


def hint(size: Any) -> Any:
    """The value of a symbolic number in the call being compiled. Reading it adds no guard."""
    if not isinstance(size, SYMBOLIC):
        return size
    symbolic: Any = size.node
    if symbolic.hint is not None:
        return symbolic.hint
    shapes = symbolic.shape_env
    known = shapes.backed_var_to_val
    guesses = {symbol: known.get(symbol, _UNKNOWN_SIZE) for symbol in symbolic.expr.free_symbols}
    return symbolic.pytype(symbolic.expr.xreplace(guesses))


def numel(tensor: torch.Tensor) -> int:
    return math.prod(map(hint, tensor.shape))


def byte_size(node: Node) -> int:
    return sum(numel(tensor) * tensor.element_size() for tensor in tensors_of(node))


def axis_order(tensor: torch.Tensor) -> list[int]:
    """Axes from the outermost in memory. An axis of size 1 goes inside one of equal stride."""
    keys = [(-hint(step), -hint(size)) for step, size in zip(tensor.stride(), tensor.shape)]
    return sorted(range(len(keys)), key=keys.__getitem__)


def has_order(tensor: torch.Tensor, order: list[int]) -> bool:
    """Whether the elements lie without gaps in that order of axes."""
    sizes, strides, expected = tensor.shape, tensor.stride(), 1
    for axis in reversed(order):
        size = hint(sizes[axis])
        if size > 1 and hint(strides[axis]) != expected:
            return numel(tensor) == 0
        expected *= size
    return True


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and has_order(tensor, axis_order(tensor))


def layout_of(tensor: torch.Tensor) -> str:
    """Equal for tensors whose elements lie alike, whatever values their symbols take."""
    axes = zip(tensor.shape, tensor.stride())
    return str([size if type(size) is int and size == 1 else (size, step) for size, step in axes])


def is_expanded(tensor: torch.Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride()) if tensor.layout == torch.strided else ()
    return any(hint(size) > 1 and hint(step) == 0 for size, step in axes)


def is_view(node: Node) -> bool:
    """Whether the result shares memory with the first operand."""
    if not node.args or not isinstance(node.args[0], Node):
        return False  # autograd takes the conjugate of a plain number, for one
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, OpOverload) and (node.target.is_view or node.target in RESHAPES)


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def readers(node: Node) -> Iterator[Node]:
    """The nodes that read the result, directly or through views. Asking for a size is no read."""
    pending = list(node.users)
    while pending:
        user = pending.pop()
        if is_view(user):
            pending += user.users
        elif not is_size_query(user):
            yield user


def is_size_query(node: Node) -> bool:
    return node.target in _SIZE_QUERIES


def shrinks(node: Node) -> bool:
    """Whether the op, which is no view, reads more elements than it yields."""
    if is_view(node):
        return False
    operands = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    return any(numel(tensor) > numel(tensors_of(node)[0]) for tensor in operands)


def is_lookup(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _LOOKUPS


def repeats_rows(node: Node) -> bool:
    """Whether it is a lookup whose table and indices are far cheaper to keep than its result."""
    sources = [source for source in node.all_input_nodes if is_tensor(source)]
    return is_lookup(node) and _LEAST_REPEATS * sum(map(byte_size, sources)) <= byte_size(node)


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def reads_default_dtype(node: Node) -> bool:
    """Whether the op makes floats of integers, or of nothing, without being told which."""
    if not (isinstance(node.target, OpOverload) and is_tensor(node)):
        return False
    operands = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    return (
        value(node).is_floating_point()
        and node.target.namespace == "aten"
        and not any(tensor.is_floating_point() or tensor.is_complex() for tensor in operands)
        and not any(isinstance(item, torch.dtype) for item in (*node.args, *node.kwargs.values()))
    )


def argument(node: Node, name: str) -> Any:
    """The operand for a parameter of the op's schema, however it was passed."""
    assert isinstance(node.target, OpOverload)
    for position, parameter in enumerate(node.target._schema.arguments):
        if parameter.name == name:
            if position < len(node.args):
                return node.args[position]
            return node.kwargs.get(name, parameter.default_value)
    raise KeyError(f"{node.target} has no parameter {name}")
