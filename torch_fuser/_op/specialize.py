"""Compiles the function of a @torch_fuser.op for each kind of call."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_fuser._fx.autograd import Compilation, compile_graph
from torch_fuser._fx.execute.plans import plan_calls
from torch_fuser._fx.execute.runner import make_runner
from torch_fuser._fx.graph.buffers import is_written
from torch_fuser._fx.pipeline import fuse_graph, rewrite
from torch_fuser._fx.trace import (
    errors_unlogged,
    fake_like,
    new_fake_mode,
    trace,
    with_symbols_if_possible,
)
from torch_fuser._library import native
from torch_fuser._options import Options

Function = Callable[..., Sequence[Any]]
Compiler = Callable[[Function, list[Any], FakeTensorMode, Options], Any]
_MAX_KINDS = 256
_TRACING = threading.Lock()  # FX patches classes while it traces


def compile_inference(
    function: Function, fakes: list[Any], mode: FakeTensorMode, options: Options
) -> Any:
    """A GraphRunner that takes all the op's arguments."""
    tensors = [fake if isinstance(fake, torch.Tensor) else None for fake in fakes]

    def of_tensors(*values: Any) -> Any:
        return list(function(*(f if v is None else v for v, f in zip(values, fakes))))

    module = trace(of_tensors, tensors, mode)
    if any(map(is_written, module.graph.find_nodes(op="placeholder"))):
        raise RuntimeError("a @torch_fuser.op must not write to its arguments")
    rewrite(module, options)
    graph = fuse_graph(module, options).graph
    plan_calls(graph)
    return make_runner(graph, module, options)


def compile_training(
    function: Function, fakes: list[Any], mode: FakeTensorMode, options: Options
) -> Any:
    """A differentiable function that takes the op's tensors."""

    class Call(torch.nn.Module):
        def forward(self, *values: torch.Tensor) -> Any:
            rest = iter(values)
            return function(*(next(rest) if isinstance(f, torch.Tensor) else f for f in fakes))

    def finish(fused: Any, owner: Any, _: str) -> Any:
        return compile_graph(fused, owner, options)

    tensors = [fake for fake in fakes if isinstance(fake, torch.Tensor)]
    with tracing(TracingContext(mode)):
        return Compilation(tensors, options, finish).run(Call()) or Call()


@dataclass
class _Variant:
    holds: Callable[[list[int]], bool]  # of the sizes and strides of all the tensors
    compiled: Any


def _extents(args: Sequence[Any]) -> list[Any]:
    tensors = (arg for arg in args if isinstance(arg, torch.Tensor))
    return [extent for tensor in tensors for extent in (*tensor.shape, *tensor.stride())]


def _kind(arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return arg.dtype, arg.device, arg.dim(), arg.requires_grad
    return repr(arg)


class Specializations:
    """The first call of a kind is compiled for its sizes, and later ones for symbolic sizes."""

    def __init__(self, function: Function, compiler: Compiler, options: Options) -> None:
        self._function, self._compiler, self._options = function, compiler, options
        self._variants: dict[Any, list[_Variant]] = {}

    def find(self, *args: Any) -> Any:
        kind = native.emulation_enabled(), torch.get_default_dtype(), *map(_kind, args)
        extents = _extents(args)
        for variant in self._variants.get(kind, ()):
            if variant.holds(extents):
                return variant.compiled
        # Without a GPU, the first thread to trace lends the process a stand-in for CUDA's device
        # guard, which dies with that thread. So it must not be the one below.
        torch._C._ensureCUDADeviceGuardSet()
        # A new thread has none of the dispatcher's state, which we are in the middle of.
        with _TRACING, errors_unlogged(), ThreadPoolExecutor(1) as thread:
            attempt = functools.partial(self._compile, args)
            if kind in self._variants:
                variant = thread.submit(with_symbols_if_possible, attempt).result()
            else:
                variant = thread.submit(attempt, False).result()
            if len(self._variants) >= _MAX_KINDS:
                self._variants.clear()
            self._variants.setdefault(kind, []).append(variant)
        return variant.compiled

    def _compile(self, args: Sequence[Any], symbolic: bool) -> _Variant:
        mode = new_fake_mode()
        needs_gradients = self._compiler is compile_training
        fakes = [
            fake_like(mode, arg, f"arg{index}", symbolic).requires_grad_(
                needs_gradients and arg.requires_grad
            )
            if isinstance(arg, torch.Tensor)
            else arg
            for index, arg in enumerate(args)
        ]
        # The caller may be autograd's thread for this GPU, which cannot help while it waits for us.
        with torch.autograd.set_multithreading_enabled(False):
            compiled = self._compiler(self._function, fakes, mode, self._options)
        if not symbolic:
            return _Variant(_extents(args).__eq__, compiled)
        shapes: Any = mode.shape_env
        guards = shapes.produce_guards_expression(_extents(fakes), ignore_static=False) or "True"
        code = compile(guards, "<guards>", "eval")
        return _Variant(lambda extents: shapes.evaluate_guards_expression(code, extents), compiled)
