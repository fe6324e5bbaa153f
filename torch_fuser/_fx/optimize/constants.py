"""Computes a value of Dynamo's graph that depends on no input.

That graph is not functional yet, and its calls have no schemas. So a call that is given one of the
value's ingredients is run on fake tensors, to see which ATen ops it makes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_fuser._fx.graph.buffers import replaces_data, written_arguments
from torch_fuser._fx.optimize.bodies import Bodies, body_of, parameters_of

_PURE_MODULES = ("torch", "_operator", "torch.functional", "torch.nn.functional", "torch._C._nn")


class _NotConstantError(Exception):
    pass


def example_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _tensors(values: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _call(node: Node, values: dict[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    function: Any = node.target
    if node.op == "call_method":
        function, args = getattr(args[0], function), args[1:]
    return function(*args, **kwargs)


class _OnlyPureOps(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if op.namespace != "aten" or is_random or "empty" in op.__name__:
            raise _NotConstantError
        kwargs = dict(kwargs or {})
        if kwargs.get("device") == torch.device("meta"):  # for explain()
            kwargs["device"] = torch.device("cpu")
        return op(*args, **kwargs)


class _OnlyReads(TorchDispatchMode):
    """Raises at an op that writes to one of the tensors, or makes it another's `.data`."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._storages = {tensor.untyped_storage() for tensor in tensors}

    def watches(self, values: Any) -> bool:
        return any(tensor.untyped_storage() in self._storages for tensor in _tensors(values))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_plain = isinstance(op, OpOverload) and not replaces_data(op)
        if self.watches(written_arguments(op, args, kwargs or {}) if is_plain else (args, kwargs)):
            raise _NotConstantError
        return op(*args, **(kwargs or {}))


def _require_read_only(user: Node, watched: set[Node]) -> bool:
    """Returns whether the call's result shares the memory of a watched operand."""

    def stand_in(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    examples = {source: example_of(source) for source in user.all_input_nodes}
    if user.op == "call_module" or any(example is None for example in examples.values()):
        raise _NotConstantError  # it runs code that the graph does not show
    mode = _tensors([examples[source] for source in watched & examples.keys()])[0].fake_mode
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols():
        values = tree_map_only(torch.Tensor, stand_in, examples)
        with _OnlyReads(_tensors([values[source] for source in watched & values.keys()])) as reads:
            return bool(reads.watches(_call(user, values)))


def _require_unwritten(module: GraphModule, ingredients: set[Node], watched: set[Node]) -> bool:
    """Only the ingredients themselves may write to an ingredient, as `full(...).triu_(1)` does.

    Returns whether a result of the graph shares the memory of one.
    """
    for node in module.graph.nodes:
        if (body := body_of(node)) is not None:
            watched |= {
                name for name, given in parameters_of(node, body).items() if given in watched
            }
            if _require_unwritten(body, ingredients, watched):
                watched.add(node)
            continue
        is_known = node.op == "output" or node.target is F.scaled_dot_product_attention
        is_user = not (is_known or node in ingredients or watched.isdisjoint(node.all_input_nodes))
        if is_user and _require_read_only(node, watched):
            watched.add(node)
    return not watched.isdisjoint(module.graph.output_node().all_input_nodes)


def evaluate_constant(node: Node, bodies: Bodies) -> torch.Tensor | None:
    """The node's values, or None unless they are the same in every call and for every reader."""
    ingredients, pending = set(), [node]
    while pending:
        current = pending.pop()
        if current not in ingredients:
            ingredients.add(current)
            if (source := bodies.source(current)) is not current:
                pending.append(source)
                continue
            is_torch = getattr(current.target, "__module__", None) in _PURE_MODULES
            if not (current.op == "call_method" or (current.op == "call_function" and is_torch)):
                return None
            pending += current.all_input_nodes
    values: dict[Node, Any] = {}
    try:
        with unset_fake_temporarily():
            watched = {each for each in ingredients if _tensors(example_of(each))}
            _require_unwritten(bodies.modules[0], ingredients, watched)
            with _OnlyPureOps():
                for current in (n for module in bodies.modules for n in module.graph.nodes):
                    if current in ingredients:
                        source = bodies.source(current)
                        values[current] = (
                            _call(current, values) if source is current else values[source]
                        )
    except Exception:
        return None  # the real run raises the error, if there is one
    result: torch.Tensor = values[node]
    return result if result.dtype == example_of(node).dtype else None
