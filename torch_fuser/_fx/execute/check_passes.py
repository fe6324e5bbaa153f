"""The option "check": runs a graph as it stood after each pass, and names the first wrong one."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import clone_preserve_strides
from torch.fx import Graph, GraphModule, Interpreter
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_fuser._fake import interpret
from torch_fuser._fx.execute.check import describe_fault, epsilon_of
from torch_fuser._fx.execute.regions import RUN, RUN_EACH, RUN_IN_PLACE
from torch_fuser._fx.graph.buffers import has_effects, written_operands
from torch_fuser._options import Options

Function = Callable[[Sequence[Any]], Any]


class _OpByOp(Interpreter):
    """The kernels have a check of their own."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return (interpret if target in (RUN, RUN_IN_PLACE, RUN_EACH) else target)(*args, **kwargs)


def snapshot(owner: GraphModule, graph: Graph) -> Function:
    frozen = copy.deepcopy(graph)
    return lambda inputs: _OpByOp(owner, graph=frozen).run(*inputs, enable_io_processing=False)


def copies_of(inputs: Sequence[Any]) -> list[Any]:
    return tree_map_only(Tensor, lambda x: clone_preserve_strides(x.detach()), list(inputs))


def outcome(function: Function, inputs: Sequence[Any]) -> list[Any]:
    """The results, and then the inputs as they are afterwards. The generators do not move."""
    inputs = copies_of(inputs)
    gpus = {x.device.index for x in inputs if isinstance(x, Tensor) and x.is_cuda}
    with torch.random.fork_rng(gpus), torch.no_grad():
        return [*tree_leaves(function(inputs)), *inputs]


def _nudged(x: Tensor, epsilon: float) -> Tensor:
    """Moves each element by about a rounding. PyTorch cannot if it is expanded, or float8."""
    if x.is_floating_point() and x.element_size() > 1 and 0 not in x.stride():
        x.mul_(1 + epsilon * torch.arange(x.numel(), device=x.device).sin().sign().view(x.shape))
    return x


@dataclass
class _Stage:
    name: str
    run: Function
    redraws: bool = False


class History:
    """One graph's stages. It keeps none unless the option is on."""

    def __init__(self, module: GraphModule, options: Options) -> None:
        self._module = module
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        # A collective or a print must not run twice. An assertion may.
        has_others = any(
            has_effects(node) and not written_operands(node) and "assert" not in str(node.target)
            for node in (calls if options.check else ())
        )
        self.is_kept = options.check and not has_others
        self._stages: list[_Stage] = []
        self.record("tracing", module.graph)

    def record(self, name: str, graph: Graph, redraws: bool = False) -> None:
        if self.is_kept:
            self.record_function(name, snapshot(self._module, graph), redraws)

    def record_function(self, name: str, run: Function, redraws: bool = False) -> None:
        self._stages.append(_Stage(name, run, redraws))

    def check(self, inputs: Sequence[Any]) -> None:
        """Raises if some pass has changed the graph's outcome for these inputs."""
        start = max((i for i, stage in enumerate(self._stages) if stage.redraws), default=0)
        stages = self._stages[start:]
        if len(stages) < 2:
            return
        expected = outcome(stages[0].run, inputs)
        epsilon = epsilon_of(expected)
        nudged: list[Any] = []

        def fault_of(stage: _Stage) -> str:
            found = outcome(stage.run, inputs)
            for index, (got, wanted) in enumerate(zip(found, expected, strict=True)):
                if not isinstance(wanted, Tensor) or not describe_fault(got, wanted, epsilon):
                    continue
                if not nudged:  # a sum that cancels, or a tie, moves as much by rounding alone
                    moved = tree_map_only(Tensor, lambda x: _nudged(x, epsilon), copies_of(inputs))
                    nudged.extend(outcome(stages[0].run, moved))
                if fault := describe_fault(got, wanted, epsilon, nudged[index]):
                    results = len(found) - len(inputs)
                    which = f"result {index}" if index < results else f"input {index - results}"
                    return f"after the pass {stage.name}, {which} of the graph {fault}"
            return ""

        if fault_of(stages[-1]):
            raise RuntimeError(f"torch_fuser: {next(filter(None, map(fault_of, stages[1:])))}")
