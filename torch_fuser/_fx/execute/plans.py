"""Compiles all the programs of a graph at once, from their fake inputs.

Otherwise the first call would compile them one after another, as it reaches them.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.utils._python_dispatch import _disable_current_modes

from torch_fuser._fx.execute.regions import operands_of, program_calls
from torch_fuser._fx.graph.nodes import hint, tensors_of, value
from torch_fuser._library import native
from torch_fuser._progress import showing_progress

# What TORCH_LOGS=output_code turns on. Only a logger below one of PyTorch's own gets its handler.
_CODE_LOG = torch._logging.getArtifactLogger("torch._inductor.torch_fuser", "output_code")


def _describe(node: Node, device: torch.device) -> tuple[Any, ...]:
    tensor = value(node)
    sizes, strides = tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride()))
    return tensor.dtype, sizes, strides, hint(tensor.storage_offset()), tensor.device != device


def _stand_in(dtype: torch.dtype, sizes: Any, strides: Any, offset: int, on_host: bool) -> Any:
    if on_host:
        return torch.ones(sizes, dtype=dtype, device="cpu")
    extent = offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(sizes, strides))
    return torch.empty(extent, dtype=dtype, device="meta").as_strided(sizes, strides, offset)


class Signature(NamedTuple):
    """All that a call's plan depends on."""

    program: str
    tensors: tuple[Any, ...]  # each as `_stand_in` takes it
    written: tuple[int, ...]  # positions among those
    read: tuple[int, ...]
    scalars: tuple[Any, ...]
    device: torch.device
    items: int | None  # of a list


def signature_of(call: Node) -> Signature:
    program, written, read, scalars = operands_of(call)
    device = (tensors_of(call) or tensors_of(written[0]))[0].device
    positions = {node: i for i, node in enumerate(dict.fromkeys([*written, *read]))}
    tensors = tuple(_describe(node, device) for node in positions)
    written, read = (tuple(map(positions.__getitem__, group)) for group in (written, read))
    # An integer literal is a stream of random numbers, whose value changes no kernel.
    numbers = tuple(2 if type(item) is int else hint(value(item)) for item in scalars)
    items: Any = call.kwargs.get("items")
    return Signature(program, tensors, written, read, numbers, device, items)


def plan_calls(graph: Graph, offline_device: str | None = None) -> dict[Node, Any]:
    """For each call of a program, the reports of its kernels or the error that stopped them."""
    signatures = {call: signature_of(call) for call in program_calls(graph)}
    plans = plan_signatures(signatures.values(), offline_device)
    return {call: plans[signature] for call, signature in signatures.items()}


def plan_signatures(
    signatures: Iterable[Signature],
    offline_device: str | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> dict[Signature, Any]:
    """Planning needs no Python, so this thread has time for `meanwhile`."""
    distinct = list(dict.fromkeys(signatures))

    def plan(signature: Signature) -> Any:
        program, described, *groups, scalars, device, items = signature
        with unset_fake_temporarily(), _disable_current_modes():
            tensors = [_stand_in(*tensor) for tensor in described]
        operands = ([tensors[position] for position in group] for group in groups)
        ordinal = device.index if device.type == "cuda" else None
        try:
            return native.plan_call(program, *operands, scalars, ordinal, offline_device, items)
        except (RuntimeError, ValueError) as error:
            return error

    cores = len(os.sched_getaffinity(0))
    with showing_progress("generating code"), ThreadPoolExecutor(cores, "torch_fuser") as pool:
        try:
            pending = pool.map(plan, distinct)
            meanwhile()
            plans = dict(zip(distinct, pending))
        finally:
            pool.shutdown(cancel_futures=True)  # after Ctrl-C, start no more
    for kernels in () if offline_device else plans.values():
        for kernel in kernels if isinstance(kernels, list) else ():
            _CODE_LOG.debug("torch_fuser's kernel %s:\n%s", kernel["name"], kernel["source"])
    return plans
