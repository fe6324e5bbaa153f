"""The module that `fuse` returns.

Saved modules name `load` by its name and module, so those and its parameters must stay.
"""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from torch_fuser._exporting import SavableCalls

# What a trace fixes: training mode, and autocast's dtype for each device type that has it on.
Mode = tuple[bool, tuple[tuple[str, torch.dtype], ...]]
_DEVICE_TYPES = ("cpu", "cuda")


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    if not torch._C._is_any_autocast_enabled():
        return ()
    enabled = [kind for kind in _DEVICE_TYPES if torch.is_autocast_enabled(kind)]
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in enabled)


def _savable(forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with SavableCalls():
            return forward(*args, **kwargs)

    return call


class FusedModule(GraphModule):
    """Its graph is for the mode that it was fused in. Another mode gets a graph of its own."""

    _mode: Mode
    _others: dict[Mode, GraphModule]
    _follows_training: bool
    _fuse_for: Callable[[Mode], GraphModule] | None = None  # a loaded module cannot trace

    @property
    def graph(self) -> Graph:
        """torch.export interprets the graph of a GraphModule, so it gets one that calls forward."""
        if not torch.compiler.is_exporting():
            return self._graph
        graph = Graph()
        inputs = [graph.node_copy(node) for node in self._graph.find_nodes(op="placeholder")]
        graph.output(graph.call_function(lambda *args: self.forward(*args), tuple(inputs)))
        return graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        GraphModule.graph.fset(self, graph)  # type: ignore[attr-defined]

    def recompile(self) -> Any:
        code = super().recompile()
        traced = type(self).forward

        @functools.wraps(traced)
        def forward(self: FusedModule, *args: Any, **kwargs: Any) -> Any:
            training = self.training if self._follows_training else self._mode[0]
            mode = training, autocast_state()
            run = traced if mode == self._mode else self._forward_for(mode, traced)
            if torch.compiler.is_exporting():
                run = _savable(run)
            if not mode[1]:
                return run(self, *args, **kwargs)
            # The graph has autocast's casts, and none where the model had turned it off.
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                return run(self, *args, **kwargs)

        type(self).forward = forward
        return code

    def _add(self, mode: Mode, other: GraphModule) -> None:
        """Its code will run on this module, so that the two share their parameters."""
        for name in {node.target for node in other.graph.find_nodes(op="get_attr")}:
            if "." not in name and not hasattr(self, name):
                self.register_buffer(name, getattr(other, name), persistent=False)
        self._others[mode] = other

    @torch._disable_dynamo
    def _forward_for(self, mode: Mode, own: Callable[..., Any]) -> Callable[..., Any]:
        if mode not in self._others and self._fuse_for:
            if torch.compiler.is_exporting():  # which would make the new graph's constants fake
                raise RuntimeError(
                    f"This fused module has no graph yet for training={mode[0]} and this state of "
                    "autocast. Call it once in this mode before exporting it."
                )
            self._add(mode, self._fuse_for(mode))
        if mode in self._others:
            return type(self._others[mode]).forward
        if mode[1] == self._mode[1]:
            raise RuntimeError(
                f"This fused module was saved with no graph for training={mode[0]}. Call "
                "torch_fuser.fuse on the model in that mode."
            )
        warnings.warn(
            "This fused module was saved with no graph for this state of autocast, so it runs in "
            "the dtypes that it was fused with. Call it so once before saving it.",
            stacklevel=1,
        )
        return own if mode[0] == self._mode[0] else self._forward_for((mode[0], self._mode[1]), own)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes a tied weight under any one of its names, and ignores entries for constants."""
        for path, part in self.named_modules(prefix=prefix.rstrip(".")):
            for name in part._non_persistent_buffers_set:
                state.pop(f"{path}.{name}".lstrip("."), None)
        tensors = self.state_dict(prefix=prefix, keep_vars=True)
        given = {id(tensor): state[name] for name, tensor in tensors.items() if name in state}
        state.update(
            {n: given[id(t)] for n, t in tensors.items() if n not in state and id(t) in given}
        )
        super()._load_from_state_dict(state, prefix, *rest)

    def _parts(self) -> tuple[Any, ...]:
        hidden = [name for name, _ in self.named_buffers() if name not in self.state_dict()]
        plain = GraphModule(self, copy.deepcopy(self.graph))
        tensors = dict(
            [
                *self.named_parameters(remove_duplicate=False),
                *self.named_buffers(remove_duplicate=False),
            ]
        )
        settings = self._mode, self.training, self._follows_training
        return plain, tensors, hidden, *settings, self._others

    def __reduce__(self) -> tuple[Any, ...]:
        other = not self._mode[0], self._mode[1]
        if self._follows_training and self._fuse_for and other not in self._others:
            with contextlib.suppress(Exception):  # batch norm cannot train on one sample, for one
                self._add(other, self._fuse_for(other))
        return load, self._parts()

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedModule":
        twin = load(*copy.deepcopy(self._parts(), memo))
        twin._fuse_for = self._fuse_for
        return twin


def load(
    plain: GraphModule,
    tensors: dict[str, torch.Tensor],
    hidden: list[str],
    mode: Mode,
    training: bool,
    follows_training: bool,
    others: dict[Mode, GraphModule],
) -> FusedModule:
    """`tensors` are all the parameters and buffers, and a state dict omits the `hidden` ones."""
    module = FusedModule(plain, plain.graph, "GraphModule")
    module._mode, module._follows_training, module._others = mode, follows_training, others
    for path, tensor in tensors.items():
        owner: torch.nn.Module = module
        *parents, name = path.split(".")
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, torch.nn.Module())
            owner = owner.get_submodule(parent)
        if isinstance(tensor, torch.nn.Parameter):
            owner.register_parameter(name, tensor)
        else:
            owner.register_buffer(name, tensor, persistent=path not in hidden)
    return module.train(training)
