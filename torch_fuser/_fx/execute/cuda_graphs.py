"""mode="reduce-overhead": replays compiled graphs through PyTorch's CUDA graph trees.

The trees let forward, backward and the graphs around a graph break share one memory pool.
"""

from typing import Any

import torch
from torch._inductor import cudagraph_trees
from torch._inductor.cudagraph_utils import get_placeholder_info
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.fx import GraphModule

from torch_fuser._fx.execute.runner import BoxedFunction, boxed
from torch_fuser._fx.graph.nodes import base_of, has_effects, hint, is_tensor, tensors_of, value


def _capturable_device(module: GraphModule) -> int | None:
    """The one GPU that all the graph's work is on, unless something makes the host wait for it."""
    devices = {tensor.device for node in module.graph.nodes for tensor in tensors_of(node)}
    if len(devices) != 1 or (device := devices.pop()).type != "cuda":
        return None
    return None if get_first_incompatible_cudagraph_node(module) else int(device.index)


def _written_inputs(module: GraphModule) -> tuple[int, ...]:
    writes = [node for node in module.graph.nodes if node.op == "call_function" and node.args]
    written = {base_of(n.all_input_nodes[0]) for n in writes if has_effects(n) and is_tensor(n)}
    inputs = module.graph.find_nodes(op="placeholder")
    return tuple(index for index, node in enumerate(inputs) if node in written)


class CudaGraphs:
    """For one Dynamo graph. Its backward is captured only if its forward was."""

    def __init__(self) -> None:
        self._device: int | None = None

    def wrap(self, run: BoxedFunction, module: GraphModule, kind: str) -> BoxedFunction:
        device = _capturable_device(module)
        inputs = module.graph.find_nodes(op="placeholder")
        if kind != "backward":
            self._device = device
            context: Any = torch._guards.TracingContext.try_get()
            static = context.fw_metadata.static_input_indices if context else []
        else:
            # Saved tensors lie in the pool, or are parameters, or were copied to fixed buffers.
            static = [i for i, n in enumerate(inputs) if is_tensor(n) and "tangents" not in n.name]
        if self._device is None:
            return run
        if device is None:
            return self._uncaptured_backward(run, self._device)
        results: Any = module.graph.output_node().args[0]

        def run_keeping_inputs(values: list[Any]) -> Any:
            # The trees track each tensor's memory, so no result may take over an input's.
            results = run(list(values))
            values.clear()
            return results

        replay = cudagraph_trees.cudagraphify_impl(
            run_keeping_inputs,
            [hint(value(node)) for node in inputs],
            static,
            device_index=device,
            is_backward=kind == "backward",
            is_inference=kind == "inference",
            stack_traces=[getattr(result, "stack_trace", None) for result in results],
            placeholders=tuple(get_placeholder_info(module.graph)),
            mutated_input_idxs=_written_inputs(module),
        )
        return boxed(replay)

    @staticmethod
    def _uncaptured_backward(run: BoxedFunction, device: int) -> BoxedFunction:
        def backward(inputs: list[Any]) -> Any:
            manager = cudagraph_trees.get_manager(device, create_if_none_exists=False)
            if manager is not None:
                manager.set_to_running_backward()  # or it would wait for this backward for ever
            return run(inputs)

        return boxed(backward)
