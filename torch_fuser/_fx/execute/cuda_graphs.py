"""mode="reduce-overhead": replays compiled graphs through PyTorch's CUDA graph trees.

The trees let forward, backward and the graphs around a graph break share one memory pool.
"""

import warnings
from typing import Any

import torch
from torch._inductor import cudagraph_trees
from torch._inductor.cudagraph_utils import get_placeholder_info
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.fx import GraphModule

from torch_fuser._fx.execute.runner import BoxedFunction, boxed
from torch_fuser._fx.graph.buffers import is_higher_order, is_written
from torch_fuser._fx.graph.nodes import hint, is_tensor, tensors_of, value

_SYNCHRONIZING = "called a synchronizing CUDA operation"  # PyTorch's warning


def _obstacle(module: GraphModule, devices: set[torch.device]) -> str:
    """Why the graph cannot be captured, as far as its ops tell."""
    if len(devices) > 1:
        return f"it has tensors on {' and '.join(sorted(map(str, devices)))}"
    for node in module.graph.nodes:
        if is_higher_order(node, "cond", "while_loop", "while_loop_stack_output"):
            return f"{node.target} reads its condition on the host"
    node = get_first_incompatible_cudagraph_node(module)
    return f"{node.target} waits for the GPU, or is marked as unsafe to capture" if node else ""


def _say_skipped(kind: str, reason: str) -> None:
    torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] += 1
    warnings.warn(f"torch_fuser runs {kind} without a CUDA graph: {reason}", stacklevel=1)


def _run_and_listen(run: BoxedFunction, inputs: list[Any]) -> tuple[Any, bool]:
    """The results, and whether the host waited for the GPU. A custom op need not declare that."""
    mode = torch._C._cuda_get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _SYNCHRONIZING)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch._C._cuda_set_sync_debug_mode(max(mode, 1))
        try:
            results = run(inputs)
        finally:
            torch._C._cuda_set_sync_debug_mode(mode)
    others = [each for each in caught if _SYNCHRONIZING not in str(each.message)]
    for each in others:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    return results, len(others) < len(caught)


class _Replay:
    """One graph. It is captured once it has run without waiting for the GPU.

    The first run may wait only to tune a kernel, so it takes a second to give up.
    """

    def __init__(self, run: BoxedFunction, module: GraphModule, kind: str, device: int) -> None:
        self._run, self._kind = run, kind
        self._waits, self._is_proven = 0, False
        inputs = module.graph.find_nodes(op="placeholder")
        if kind == "backward":
            # Saved tensors lie in the pool, or are parameters, or were copied to fixed buffers.
            static = [i for i, n in enumerate(inputs) if is_tensor(n) and "tangents" not in n.name]
        else:
            context: Any = torch._guards.TracingContext.try_get()
            static = context.fw_metadata.static_input_indices if context else []
        results: Any = module.graph.output_node().args[0]
        self.replay = cudagraph_trees.cudagraphify_impl(
            self.run_directly,
            [hint(value(node)) for node in inputs],
            static,
            device_index=device,
            is_backward=kind == "backward",
            is_inference=kind == "inference",
            stack_traces=[getattr(result, "stack_trace", None) for result in results],
            placeholders=tuple(get_placeholder_info(module.graph)),
            mutated_input_idxs=tuple(i for i, node in enumerate(inputs) if is_written(node)),
        )

    def may_replay(self) -> bool:
        return self._is_proven or not self._waits

    def run_directly(self, values: list[Any]) -> Any:
        # The trees track each tensor's memory, so no result may take over an input's.
        if self._is_proven or self._waits > 1:
            results = self._run(list(values))
        else:
            results, has_waited = _run_and_listen(self._run, list(values))
            self._is_proven, self._waits = not has_waited, self._waits + has_waited
            if self._waits > 1:
                _say_skipped(self._kind, "one of its ops makes the host wait for the GPU")
        values.clear()
        return results


class CudaGraphs:
    """For one Dynamo graph. Its backward is replayed only if its forward was."""

    def __init__(self) -> None:
        self._device: int | None = None
        self._has_replayed_forward = False

    def wrap(self, run: BoxedFunction, module: GraphModule, kind: str) -> BoxedFunction:
        devices = {tensor.device for node in module.graph.nodes for tensor in tensors_of(node)}
        gpus = [device.index for device in devices if device.type == "cuda"]
        if not gpus or (kind == "backward" and self._device is None):
            return run
        if obstacle := _obstacle(module, devices):
            _say_skipped(kind, obstacle)
        graph = None if obstacle else _Replay(run, module, kind, gpus[0])
        if kind == "backward":
            return boxed(lambda inputs: self._backward(run, graph, inputs))
        if graph is None:
            return run
        self._device = gpus[0]
        return boxed(lambda inputs: self._forward(graph, inputs))

    def _forward(self, graph: _Replay, inputs: list[Any]) -> Any:
        self._has_replayed_forward = graph.may_replay()
        return (graph.replay if graph.may_replay() else graph.run_directly)(inputs)

    def _backward(self, run: BoxedFunction, graph: _Replay | None, inputs: list[Any]) -> Any:
        if graph and self._has_replayed_forward and graph.may_replay():
            return graph.replay(inputs)
        assert self._device is not None
        manager = cudagraph_trees.get_manager(self._device, create_if_none_exists=False)
        if manager is not None and self._has_replayed_forward:
            manager.set_to_running_backward()  # or it would wait for this backward for ever
        return graph.run_directly(inputs) if graph else run(list(inputs))
