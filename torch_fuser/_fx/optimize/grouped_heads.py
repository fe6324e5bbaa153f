"""Lets attention read grouped keys and values, where the model repeats them for each query head.

Not every kernel takes `enable_gqa`, and PyTorch would then spell attention out. So the call is
tried both ways on fake tensors, and changed only if it stays with the same fused kernel.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_fuser._fx.graph.nodes import HALF_DTYPES, hint
from torch_fuser._fx.optimize.constants import example_of

_RESHAPES = ("reshape", "view", "flatten")
_READS_ONLY = (
    *(*_RESHAPES, "getitem", "unsqueeze", "expand", "transpose", "contiguous", "size"),
    "repeat_interleave",
)


def _name(node: Node) -> str:
    """That of a tensor's method, or of a function of PyTorch's."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return name if node.target in (getattr(torch, name, None), operator.getitem) else ""


@dataclass
class _Repeat:
    copy: Node
    source: Node
    axis: int
    """That of the heads. If the source has five axes, the next has size 1."""
    times: int

    def heads(self, x: Any, call: Any) -> Any:
        """The source as [batch, heads, length, width], by `call(method, operand, *arguments)`."""
        x = call("select", x, self.axis + 1, 0) if example_of(self.source).dim() == 5 else x
        return x if self.axis == 1 else call("transpose", x, 1, 2)


def _find_repeat(node: Any) -> _Repeat | None:
    """How [batch, heads, length, width] is made from fewer heads, if nothing else reads it."""
    axis = 1
    while len(node.users) == 1 and node.args and isinstance(node.args[0], Node):
        name, source = _name(node), node.args[0]
        new, old = example_of(node), example_of(source)
        if not (isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor) and new.dim() == 4):
            return None
        if name == "repeat_interleave":
            named = dict(zip(("repeats", "dim"), node.args[1:])) | dict(node.kwargs)
            times = example_of(named["repeats"])
            is_of_heads = isinstance(times, int) and named.get("dim") in (axis, axis - 4)
            return _Repeat(node, source, axis, times) if is_of_heads else None
        if name in _RESHAPES and _name(source) == "expand" and len(source.users) == 1:
            if old.dim() != 5 or not isinstance(times := old.shape[axis + 1], int):
                return None
            before, after = list(old.shape), list(old.shape)
            before[axis + 1], after[axis : axis + 2] = 1, [old.shape[axis] * times]
            source = source.all_input_nodes[0]
            shapes = [list(example_of(source).shape), list(new.shape)]
            return (
                _Repeat(node, source, axis, times) if str(shapes) == str([before, after]) else None
            )
        if name == "transpose" and node.args[1:] in ((1, 2), (2, 1)):
            axis = 3 - axis
        elif name != "contiguous":
            return None
        node = source
    return None


def _may_be_written(repeat: _Repeat, call: Node) -> bool:
    """Attention will read the source later than the copy did."""
    source, node = example_of(repeat.source), repeat.copy.next
    is_state = not source.requires_grad or isinstance(source._base, torch.nn.Parameter)
    if example_of(call).requires_grad and (is_state or isinstance(source, torch.nn.Parameter)):
        return True  # through `.data`, before backward
    memory = source.untyped_storage()
    while node is not call:
        given = tree_leaves([*map(example_of, node.all_input_nodes)])
        is_opaque = node.op == "call_module" or any(x is None for x in given)
        is_user = any(
            isinstance(x, torch.Tensor)
            and torch._C._has_storage(x)
            and x.untyped_storage() is memory
            for x in given
        )
        if (is_opaque or is_user) and _name(node) not in _READS_ONLY:
            return True
        node = node.next
    return False


class _Kernels(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[Any, int]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "scaled_dot_product" in op.__name__:
            self.found.append((op, hint(args[1].shape[1])))
        return op(*args, **(kwargs or {}))


def _keeps_its_kernel(call: Node, named: dict[str, Any], repeats: dict[str, _Repeat]) -> bool:
    result = example_of(call)
    if result.is_meta:  # for explain(), as on a GPU
        return named.get("attn_mask") is None and result.dtype in HALF_DTYPES

    def stand_in(node: Node) -> Any:
        x = example_of(node)
        if not isinstance(x, torch.Tensor):
            return x
        dtype = result.dtype if x.is_floating_point() else x.dtype  # as autocast would make it
        made = torch.empty_strided(x.shape, x.stride(), dtype=dtype, device=x.device)
        return made.requires_grad_(x.requires_grad and result.requires_grad)

    def kernels(arguments: dict[str, Any]) -> list[tuple[Any, int]]:
        with _Kernels() as seen:
            F.scaled_dot_product_attention(**arguments)
        return seen.found

    with result.fake_mode, torch._C._DisableAutocast(), torch.enable_grad():
        repeated = tree_map_only(Node, stand_in, named)
        grouped = {
            name: each.heads(stand_in(each.source), lambda m, x, *rest: getattr(x, m)(*rest))
            for name, each in repeats.items()
        }
        before = kernels(repeated)
        try:
            after = kernels(repeated | grouped | {"enable_gqa": True})
        except RuntimeError:  # none of the kernels that are allowed takes it
            return False
    return bool(before) and after == [(before[0][0], hint(grouped["key"].shape[1]))]


def group_heads(call: Node, named: dict[str, Any]) -> None:
    """Changes `named`, the arguments of a call of attention, if it can."""
    key, values = _find_repeat(named["key"]), _find_repeat(named["value"])
    if key is None or values is None or key.times != values.times or key.times < 2:
        return
    heads = {str(example_of(named[name]).shape[1:-2]) for name in ("query", "key", "value")}
    repeats = {"key": key, "value": values}
    if len(heads) > 1 or any(_may_be_written(each, call) for each in repeats.values()):
        return
    if _keeps_its_kernel(call, named, repeats):
        with call.graph.inserting_before(call):
            for name, each in repeats.items():
                named[name] = each.heads(
                    each.source, lambda m, *rest: call.graph.call_method(m, rest)
                )
        named["enable_gqa"] = True
