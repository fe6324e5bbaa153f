"""Drives AOTAutograd: traces forward and backward together, rewrites, and partitions."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch.aot_autograd import aot_module_simplified
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_fuser._fx.execute.plans import plan_calls
from torch_fuser._fx.execute.regions import FusedGraph
from torch_fuser._fx.execute.runner import BoxedFunction, boxed, make_runner
from torch_fuser._fx.graph.simplify import remove_identities
from torch_fuser._fx.patches.inlining import inlining_ops
from torch_fuser._fx.patches.upsampling import upsampling_whole
from torch_fuser._fx.pipeline import fuse_graph, rewrite
from torch_fuser._fx.training.partition import partition
from torch_fuser._fx.training.unmaterialized import (
    compile_on_demand,
    may_be_unmaterialized,
    without_zero_gradients,
)
from torch_fuser._library import native
from torch_fuser._options import Options

# Takes a fused graph, the module with its constants, and "inference", "forward" or "backward".
Finisher = Callable[[FusedGraph, GraphModule, str], BoxedFunction]


def compile_graph(fused: FusedGraph, owner: GraphModule, options: Options) -> BoxedFunction:
    plan_calls(fused.graph)  # a failure shows when the region is first called
    return boxed(make_runner(fused.graph, owner, options).run)


class _PassError(Exception):
    """A fault of ours, as opposed to one that PyTorch found in the user's code."""


@contextlib.contextmanager
def _our_work(options: Options) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if native.strict_enabled() or options.offline:
            raise
        native.count_fallback()
        warnings.warn(
            f"torch_fuser failed on a graph, so PyTorch runs its ops. The cause: {error!r}. "
            "TORCH_FUSER_STRICT=1 shows where.",
            stacklevel=2,
        )
        raise _PassError from error


def trace_and_compile(
    module: torch.nn.Module, inputs: Sequence[Any], options: Options, finish: Finisher
) -> Callable[..., Any]:
    # Whether backward gets None in place of gradients that are all zeros.
    skips_zeros = False
    has_subclasses = any(map(is_traceable_wrapper_subclass, inputs))
    can_skip_zeros = not (options.cuda_graphs or options.offline or has_subclasses)

    def compile_module(kind: str, traced: GraphModule) -> BoxedFunction:
        try:
            with _our_work(options):
                if kind == "inference":
                    remove_identities(traced.graph)
                    rewrite(traced, options)
                return finish(fuse_graph(traced, options), traced, kind)
        except _PassError:
            if kind != "backward":
                raise
            # Forward has run already, so it is too late to go back to the original module.
            return boxed(torch.fx.Interpreter(traced).boxed_run)

    # Backward is compiled on its first run, which may be inside a function that Dynamo traces.
    @torch.compiler.disable
    def compile_backward(traced: GraphModule, _: Any) -> BoxedFunction:
        compile_variant = functools.partial(compile_module, "backward")
        return (
            compile_on_demand(traced, compile_variant) if skips_zeros else compile_variant(traced)
        )

    def split(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
        nonlocal skips_zeros
        with _our_work(options):
            remove_identities(joint.graph)
            rewrite(joint, options)
            forward, backward = partition(joint, inputs, options, **settings)
        skips_zeros = can_skip_zeros and may_be_unmaterialized(backward.graph)
        return forward, backward

    # We never write to a saved tensor, so there is no reason to refuse `retain_graph=True`.
    config: Any = torch._functorch.config
    settings = config.patch(
        donated_buffer=False,
        force_non_lazy_backward_lowering=options.offline,
        # A gradient usually has its result's strides. Any other guess costs a copy of it.
        guess_tangent_strides_as_outputs=True,
    )
    try:
        with settings, inlining_ops(), upsampling_whole():
            compiled = aot_module_simplified(
                module,  # type: ignore[arg-type]
                inputs,
                inference_compiler=lambda traced, _: compile_module("inference", traced),
                fw_compiler=lambda traced, _: compile_module("forward", traced),
                bw_compiler=compile_backward,
                partition_fn=split,
                keep_inference_input_mutations=True,
            )
    except _PassError:
        return module.forward
    return without_zero_gradients(compiled) if skips_zeros else compiled
