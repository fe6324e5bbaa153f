"""What a trace loses of a module's meaning, and a fused module must keep."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule
from torch.overrides import TorchFunctionMode

from torch_fuser._fx.graph.fusibility import is_fusible
from torch_fuser._fx.graph.nodes import RESHAPES, aten, base_of
from torch_fuser._options import Options


@contextlib.contextmanager
def detaching_no_grad_blocks(module: GraphModule) -> Iterator[None]:
    """A trace does not record the grad mode, so gradients would flow through these blocks."""

    def detach(_block: Any, _args: Any, results: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, results)

    with contextlib.ExitStack() as hooks:
        for part in module.modules():
            for node in part.graph.nodes if isinstance(part, GraphModule) else ():
                if node.op == "call_function" and "wrap_with_set_grad_enabled" in str(node.target):
                    is_enabled, block = node.args[:2]
                    if not is_enabled:
                        hook = part.get_submodule(block.target).register_forward_hook(detach)
                        hooks.enter_context(hook)
        yield


class LstmStates(TorchFunctionMode):
    """PyTorch's decomposition of an LSTM gives the last states an extra axis."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.lstm, aten.lstm.input):
            return result
        output, *states = result
        return output, *(state.squeeze(1) if state.dim() == 4 else state for state in states)


def allow_backward(graph: Graph) -> None:
    """Traced without gradients, attention would not compute the statistic that backward reads."""
    for node in graph.nodes:
        parameters = node.target._schema.arguments if isinstance(node.target, OpOverload) else ()
        for position, parameter in enumerate(parameters):
            if parameter.name == "compute_log_sumexp":
                node.update_arg(position, True)


def accept_any_strides(graph: Graph, options: Options) -> None:
    """A reshape was traced as a view, which it need not be for an input with other strides."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {write.args[0] for write in writes}
    for node in graph.nodes:
        if node.target in RESHAPES:
            base = base_of(node)
            if base not in written and not is_fusible(base, options):
                node.target = aten.reshape.default
