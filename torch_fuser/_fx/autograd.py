"""Drives AOTAutograd: traces forward and backward together, rewrites, and partitions."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import _is_tangent
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_fuser._fx.cache.entry import CacheEntry
from torch_fuser._fx.cache.stored import Findings
from torch_fuser._fx.execute.check_passes import History, copies_of
from torch_fuser._fx.execute.recipe import Recipe, recipe_of
from torch_fuser._fx.execute.regions import FusedGraph
from torch_fuser._fx.execute.runner import BoxedFunction, boxed
from torch_fuser._fx.execute.versions import find_shared_counters
from torch_fuser._fx.graph.contract import ContractError
from torch_fuser._fx.graph.nodes import is_expanded, tensors_of
from torch_fuser._fx.patches.dispatch import our_formulas
from torch_fuser._fx.patches.inlining import inlining_ops
from torch_fuser._fx.pipeline import fuse_graph, rewrite
from torch_fuser._fx.training.backward import (
    Backward,
    accept_unmaterialized,
    configuring_backward,
    has_optional_writes,
    warn_about_writes,
    warn_if_redrawn,
    without_gradients,
)
from torch_fuser._fx.training.check_partition import check_partition
from torch_fuser._fx.training.inner_results import find_inner_results
from torch_fuser._fx.training.partition import partition
from torch_fuser._fx.training.saved import mark_volatile_inputs
from torch_fuser._library import native
from torch_fuser._options import Options
from torch_fuser._progress import showing_progress

# Takes a fused graph, the module with its constants, and "inference", "forward" or "backward".
Finisher = Callable[[FusedGraph, GraphModule, str], BoxedFunction]


def compile_graph(
    fused: FusedGraph,
    owner: GraphModule,
    options: Options,
    meanwhile: Callable[[], object] = lambda: None,
) -> BoxedFunction:
    return Recipe.of_graph(fused.graph, owner, options).build(meanwhile=meanwhile)


class _PassError(Exception):
    """A fault of ours, as opposed to one that PyTorch found in the user's code."""


class _ExpandedResultError(Exception):
    """Its gradient cannot have its strides, so the graph is traced again without that guess."""


@contextlib.contextmanager
def _our_work(options: Options) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if native.strict_enabled() or options.offline or isinstance(error, ContractError):
            raise
        native.count_fallback()
        warnings.warn(
            f"torch_fuser failed on a graph, so PyTorch runs its ops. The cause: {error!r}. "
            "TORCH_FUSER_STRICT=1 shows where.",
            stacklevel=2,
        )
        raise _PassError from error


def _checking(run: BoxedFunction, checks: list[Callable[[Any], None]]) -> BoxedFunction:
    def call(inputs: list[Any]) -> Any:
        before = copies_of(inputs)
        results = run(inputs)  # which raises first if a kernel is wrong
        with torch._C._DisableAutocast():
            for check in checks:
                check(before)
        return results

    return boxed(call)


def _settings(options: Options, guesses_strides: bool) -> Any:
    config: Any = torch._functorch.config
    # Backward belongs outside autocast. Traced inside, it would reach a float32 island's matmuls.
    is_default = config.backward_pass_autocast == "same_as_forward"
    return config.patch(
        backward_pass_autocast="off" if is_default else config.backward_pass_autocast,
        cse=False,  # merge_duplicates has merged what may be
        donated_buffer=False,  # we overwrite a saved tensor only if nothing else holds it
        force_non_lazy_backward_lowering=bool(options.offline),
        # A gradient usually has its result's strides. Any other guess costs a copy of it.
        guess_tangent_strides_as_outputs=guesses_strides,
    )


class Compilation:
    """One module's way through AOTAutograd. `findings` then says what it does."""

    def __init__(self, inputs: Sequence[Any], options: Options, finish: Finisher) -> None:
        self._inputs, self._options, self._finish = inputs, options, finish
        self._has_subclasses = any(map(is_traceable_wrapper_subclass, inputs))
        self._backward = Backward(self._compile_backward, self._store_variants)
        self._checks: list[Callable[[Any], None]] = []
        self._returned: int | None = None  # how many of forward's results are not merely saved
        self.findings = Findings(written=[False] * len(inputs))
        self._cache = CacheEntry(self._backward, self.findings)

    def run_cached(self, module: GraphModule) -> Callable[..., Any] | None:
        """As `run`, through the cache on disk. `finish` must do no more than `compile_graph`."""
        self._cache.open(module, self._options)
        return self.run(module)

    def run(self, module: torch.nn.Module) -> Callable[..., Any] | None:
        """None if a pass failed."""
        try:
            try:
                compiled = self._trace(module, guesses_strides=True)
            except _ExpandedResultError:
                compiled = self._trace(module, guesses_strides=False)
        except _PassError:
            return None
        finally:
            self._inputs = ()
        found = self.findings
        if found.unmaterialized or self._has_subclasses or found.inner_results or found.stashes:
            return configuring_backward(compiled, found.unmaterialized, found.inner_results)
        return compiled

    def _trace(self, module: Any, guesses_strides: bool) -> Callable[..., Any]:
        with (
            showing_progress("compiling a graph"),
            _settings(self._options, guesses_strides),
            inlining_ops(),
            our_formulas(),
            self._cache.tracing(),
        ):
            return aot_module_simplified(
                module,
                self._inputs,
                inference_compiler=self._compile_forward,
                fw_compiler=self._compile_forward,
                bw_compiler=self._take_backward,
                partition_fn=self._partition,
                keep_inference_input_mutations=True,
            )

    def _partition(self, joint: GraphModule, inputs: Any, **settings: Any) -> Any:
        tangents = filter(_is_tangent, joint.graph.find_nodes(op="placeholder"))
        if any(is_expanded(tensor) for node in tangents for tensor in tensors_of(node)):
            raise _ExpandedResultError
        options, self._returned = self._options, settings["num_fwd_outputs"]
        with _our_work(options):
            mark_volatile_inputs(joint.graph, settings.get("static_lifetime_input_indices") or [])
            self.findings.inner_results = find_inner_results(
                joint.graph, settings["num_fwd_outputs"]
            )
            history = rewrite(joint, options)
            forward, backward = partition(joint, inputs, options, **settings)
            self._checks += check_partition(joint, forward, backward, self._returned, history)
        warn_if_redrawn(joint.graph)
        self.findings.stashes = any(
            n.meta.get("saved_tensor_with_no_vc_check") for n in joint.graph.nodes
        )
        if writes := has_optional_writes(backward.graph):
            self._cache.give_up("its backward may have to warn of its writes")
        if not (options.cuda_graphs or options.offline or self._has_subclasses):
            self.findings.unmaterialized = accept_unmaterialized(backward.graph)
        if writes and not (self.findings.unmaterialized or options.offline):
            warn_about_writes()  # since backward will not see which gradients are missing
        return forward, backward

    def _adjust_metadata(self) -> None:
        metadata: Any = TracingContext.get().fw_metadata
        # It would refuse `retain_graph=True`, and give a returned view a new version counter.
        metadata.bw_donated_idxs, metadata.num_unsafe_view_outputs = [], 0
        for tangent in metadata.subclass_tangent_meta or ():
            layout = getattr(tangent, "memory_format", None)
            if layout and layout.stride is not None:
                layout.stride = mock.ANY  # InputLayouts copies instead, and can for a batch too
        written = [info.mutates_data or info.mutates_metadata for info in metadata.input_info]
        # AOTAutograd may have merged or unpacked inputs.
        is_same = len(written) == len(self.findings.written) and not self._has_subclasses
        self.findings.written = written if is_same else [any(written)] * len(self.findings.written)

    def _compile_forward(self, gm: GraphModule, example_inputs: Any) -> BoxedFunction:
        options, is_inference = self._options, self._returned is None
        self._adjust_metadata()
        with _our_work(options):
            history = (
                rewrite(gm, replace(options, is_inference=True))
                if is_inference
                else History(gm, options)
            )
            fused = fuse_graph(gm, options, history)
            run = self._finish(fused, gm, "inference" if is_inference else "forward")
            recipe, counters = recipe_of(run), find_shared_counters(gm.graph, self._returned)
        run = counters.around(run)
        run = run if is_inference else self._backward.watching_for_hooks(run)
        run = _checking(run, [*self._checks, history.check]) if history.is_kept else run
        return self._cache.keep_forward(run, recipe, counters)

    def _take_backward(self, gm: GraphModule, example_inputs: Any) -> BoxedFunction:
        return self._cache.keep_backward(self._backward.compile(gm), gm)

    def _store_variants(self, backward: GraphModule) -> None:
        def full_recipe() -> Recipe:
            full = without_gradients(backward, ())
            return Recipe.of_graph(fuse_graph(full, self._options).graph, full, self._options)

        self._cache.write(full_recipe)

    def _compile_backward(self, traced: GraphModule) -> BoxedFunction:
        try:
            with showing_progress("compiling backward"), _our_work(self._options):
                history = History(traced, self._options)
                run = self._finish(fuse_graph(traced, self._options, history), traced, "backward")
        except _PassError:
            # Forward has run already, so it is too late to go back to the original module.
            return boxed(torch.fx.Interpreter(traced).boxed_run)
        return _checking(run, [history.check]) if history.is_kept else run
