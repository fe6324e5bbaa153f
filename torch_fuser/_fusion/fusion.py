"""The fusion itself: its inputs and outputs, scheduling many tensors at once, and running it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_fuser._fusion.ids import Id, IdGraph
from torch_fuser._fusion.tensor import Tensor, dtype_name
from torch_fuser._library import native

_VECTOR_BYTES = 16


class _Input(NamedTuple):
    """What the kernel assumes about a tensor."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int

    @staticmethod
    def of(tensor: torch.Tensor) -> _Input:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"an input must be a torch.Tensor, not a {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            raise ValueError("an input cannot be sparse, nested or lazily negated")
        address = tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
        sizes = tuple(tensor.shape)
        strides = tuple(
            stride if size > 1 and 0 not in sizes else 0
            for size, stride in zip(sizes, tensor.stride())
        )
        return _Input(tensor.dtype, sizes, strides, math.gcd(int(address), _VECTOR_BYTES))

    def check(self, position: int, tensor: torch.Tensor) -> None:
        given = _Input.of(tensor)
        given = given._replace(alignment=min(given.alignment, self.alignment))
        for field, declared, found in zip(self._fields, self, given):
            if declared != found:
                raise ValueError(
                    f"run: input {position} was declared with the {field} {declared}, not {found}"
                )


class Fusion:
    """One kernel, defined op by op and scheduled by hand.

    >>> fusion = Fusion()
    >>> y = fusion.output(fusion.input(x).sin())
    >>> y.split(0, 128).parallelize(0, "block_x").parallelize(1, "thread_x")
    >>> fusion.schedule_loop_domains_like(y)
    >>> fusion.inline_most()
    >>> (result,) = fusion.run(x)

    A schedule that is not valid raises a ValueError, at the latest in `source` or `run`.
    """

    def __init__(self) -> None:
        self._native = native.HandFusion()
        self._tensors: dict[Any, Tensor] = {}
        self._inputs: list[_Input] = []
        self._outputs: list[tuple[tuple[int, ...], torch.dtype]] = []
        self._kernels: dict[torch.device, Any] = {}

    # ---- Defining

    def input(self, example: torch.Tensor) -> Tensor:
        """An input with the example's dtype, sizes, strides and alignment. It may be on "meta"."""
        spec = _Input.of(example)
        tensor = self._edit().input(dtype_name(spec.dtype), *spec[1:])
        self._inputs.append(spec)
        return self._wrap(tensor)

    def output(self, value: Tensor) -> Tensor:
        """Makes `value` a contiguous result, and returns the store: a copy with its own loops."""
        store = self._wrap(self._edit().output(self._own(value, Tensor)))
        self._outputs.append((store.shape, store.dtype))
        return store

    def cat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        if not [self._own(tensor, Tensor) for tensor in tensors]:
            raise ValueError("cat: there are no tensors")
        dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
        parts = [tensor.to(dtype)._native for tensor in tensors]
        return self._wrap(self._native.cat(parts, tensors[0]._axis("cat", dim)))

    # ---- Scheduling

    @property
    def tensors(self) -> list[Tensor]:
        """All that the outputs need to be computed, producers first. Inputs are not among them."""
        return [self._wrap(tensor) for tensor in self._native.tensors() if tensor.has_loops()]

    def schedule_loop_domains_like(
        self,
        reference: Tensor | Sequence[Id],
        tensors: Sequence[Tensor] | None = None,
        *,
        update_loop_domain_only: bool = False,
        graph: IdGraph | None = None,
    ) -> None:
        """Gives `tensors`, or all, the reference's loops and their parallel types.

        With `update_loop_domain_only`, each starts from its present loops, not from its shape.
        `graph` says which axes are the same, and defaults to the exact one.
        """
        loops = reference.loop if isinstance(reference, Tensor) else reference
        ids = [self._own(each, Id) for each in loops]
        kinds = [each.parallel() for each in ids]
        tensors = self.tensors if tensors is None else tensors
        natives = [self._own(tensor, Tensor) for tensor in tensors]
        given = None if graph is None else self._own(graph, IdGraph)
        self._edit().schedule_like(natives, ids, update_loop_domain_only, given)
        for axis, kind in enumerate(kinds):
            for tensor in tensors if kind != "serial" else ():
                tensor.parallelize(axis, kind)

    def inline_most(self) -> None:
        """Inlines every tensor as far as it can go."""
        self._edit().inline_most()

    # ---- Looking

    def graph(self, kind: str = "exact") -> IdGraph:
        """The exact, almost_exact, almost_exact_split, broadcast, permissive or loop graph."""
        return IdGraph(self, self._native.graph(kind))

    def promotion(self) -> str:
        """A line for each loop: the IDs that share it, and the one whose extent it has."""
        return self._native.promotion()

    def source(self) -> str:
        """The kernel in CUDA."""
        return self._native.source()

    def __repr__(self) -> str:
        return self._native.text()

    # ---- Running

    def run(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The outputs: computed on the inputs' GPU, or in the emulator for CPU tensors."""
        if not self._outputs:
            raise ValueError("run: the fusion has no output")
        if len(inputs) != len(self._inputs):
            raise ValueError(f"run: the fusion takes {len(self._inputs)} inputs, not {len(inputs)}")
        for position, (declared, tensor) in enumerate(zip(self._inputs, inputs)):
            declared.check(position, tensor)
        device = inputs[0].device
        if device.type not in ("cpu", "cuda") or any(x.device != device for x in inputs):
            devices = ", ".join(str(tensor.device) for tensor in inputs)
            raise ValueError(f"run: the inputs must be on one GPU or on the CPU, not on {devices}")

        results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._outputs]
        if device.type == "cpu":
            self._launch(device, inputs, results, 0)
        else:
            with torch.cuda.device(device):
                self._launch(device, inputs, results, torch.cuda.current_stream().cuda_stream)
        return tuple(results)

    def _launch(
        self,
        device: torch.device,
        inputs: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        stream: int,
    ) -> None:
        if not any(result.numel() for result in results):
            return
        if device not in self._kernels:
            gpu = device.index if device.type == "cuda" else None
            self._kernels[device] = self._native.compile(gpu)
        pointers = [[tensor.data_ptr() for tensor in tensors] for tensors in (inputs, results)]
        self._kernels[device].run(*pointers, stream)

    def _edit(self) -> Any:
        """Everything that may change the kernel comes through here."""
        self._kernels.clear()
        return self._native

    def _wrap(self, tensor: Any) -> Tensor:
        if tensor not in self._tensors:
            self._tensors[tensor] = Tensor(self, tensor)
        return self._tensors[tensor]

    def _own(self, part: Any, kind: type) -> Any:
        """The native object behind a tensor, an ID or a graph, which must be this fusion's."""
        if not isinstance(part, kind):
            found = f"{type(part).__module__}.{type(part).__name__}"
            raise TypeError(f"expected a fusion's {kind.__name__}, not a {found}")
        if part._fusion is not self:  # type: ignore[attr-defined]
            raise ValueError(f"{getattr(part, 'name', 'the graph')} belongs to another fusion")
        return part._native  # type: ignore[attr-defined]
