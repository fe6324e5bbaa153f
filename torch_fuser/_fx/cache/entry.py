"""The cache's entry for one of Dynamo's graphs: it is looked up, or filled in while compiling.

An inference graph is written at once. A training graph is written after its first backward, since
only that shows which gradients are None, and again whenever backward gets another variant.
"""

import contextlib
import copy
import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import AOTAutogradCacheInfo
from torch._guards import TracingContext
from torch.fx import GraphModule

from torch_fuser import _stats
from torch_fuser._fx.cache import aot_hooks, key, pickling
from torch_fuser._fx.cache.aot_hooks import Compiled
from torch_fuser._fx.cache.key import Uncacheable, require
from torch_fuser._fx.cache.stored import Findings, StoredBackward, StoredForward, StoredGraph
from torch_fuser._fx.execute.recipe import Recipe, recipe_of
from torch_fuser._fx.execute.runner import BoxedFunction
from torch_fuser._fx.execute.versions import SharedCounters
from torch_fuser._fx.graph.nodes import value
from torch_fuser._fx.training.backward import Backward, optional_gradients
from torch_fuser._fx.training.saved import InputLayouts
from torch_fuser._library import native
from torch_fuser._options import Options

_LOG = logging.getLogger("torch_fuser.cache")


class CacheEntry:
    """Once anything shows that the graph cannot be stored, every method does nothing."""

    def __init__(self, backward: Backward, findings: Findings) -> None:
        self.findings = findings
        self._backward = backward
        self._is_open = False
        self._parts: list[str] = []
        self._key = ""
        self._config: Any = None  # AOTAutograd's, while it traces
        self._has_aliases = False
        self._aot_entry = b""
        self._forward: StoredForward | None = None
        self._stored_backward: StoredBackward | None = None

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """A fault of the cache is no reason for a compile to fail."""
        try:
            yield
        except Exception as error:
            _LOG.info("a graph is not cached, since %s", error)
            self._is_open = False
            if self._config is not None:
                self._config.cache_info = None
            if native.strict_enabled() and not isinstance(error, Uncacheable):
                raise

    def give_up(self, reason: str) -> None:
        with self._attempt():
            require(not self._is_open, reason)

    def open(self, module: GraphModule, options: Options) -> None:
        """Before any setting is changed for tracing."""
        with self._attempt():
            require(aot_hooks.is_enabled(), "the cache is off, or this PyTorch is not supported")
            self._parts = [key.describe_settings(options), key.describe_graph(module)]
            self._parts += [key.describe_devices(module), key.describe_build()]
            self._is_open = True

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        try:
            with aot_hooks.using(self) if self._is_open else contextlib.nullcontext():
                yield
        finally:
            self._config = None

    def look_up(self, inputs: Sequence[Any], config: Any) -> Callable[..., Any] | None:
        with self._attempt():
            parts = (*self._parts, key.describe_inputs(inputs), str(config.static_input_indices))
            self._key = "graph " + hashlib.sha256(repr(parts).encode()).hexdigest()
            if compiled := self._load(inputs, config):
                self._is_open = False
                _stats.count_graph_hit()
                return compiled
            tensors = [item for item in inputs if isinstance(item, torch.Tensor)]
            self._has_aliases = len({x.untyped_storage()._cdata for x in tensors}) < len(tensors)
            symbols = [item for item in inputs if isinstance(item, torch.SymInt)]
            self._config = config
            config.cache_info = AOTAutogradCacheInfo(self._key, time.time_ns(), symbols)
            # So that it hands over its entry now. Our backward still waits for its first call.
            config.force_non_lazy_backward_lowering = True
            self._backward.waits = not symbols  # guards can be added only while Dynamo traces
        return None

    def _load(self, inputs: Sequence[Any], config: Any) -> Callable[..., Any] | None:
        if (content := native.read_cache(self._key)) is None:
            return None
        try:
            stored: StoredGraph = pickling.loads(content)
            entry, forward = pickling.loads(stored.aot_entry), stored.forward.build()
            if stored.backward:
                forward = self._backward.watching_for_hooks(forward)
                entry.compiled_bw.result = Compiled(stored.backward.build(self._backward))
            entry.compiled_fw.result = Compiled(forward)
            # Last, since it adds the entry's guards to Dynamo's.
            compiled: Callable[..., Any] = entry.wrap_post_compile(inputs, config, {})
        except Exception as error:
            _LOG.info("a graph's entry cannot be loaded: %r", error)
            return None
        vars(self.findings).update(vars(stored.findings))
        return compiled

    def keep_forward(
        self, run: BoxedFunction, recipe: Recipe | None, counters: SharedCounters
    ) -> BoxedFunction:
        """Returns what AOTAutograd is to be given for `run`."""
        if self._is_open:
            with self._attempt():
                # AOTAutograd would have Dynamo guard how such inputs overlap.
                is_written = any(self.findings.written)
                require(not (self._has_aliases and is_written), "it writes, and has aliased inputs")
                metadata: Any = TracingContext.get().fw_metadata
                require(not metadata.tokens, "it has ordered side effects")
                self._forward = StoredForward(_required(recipe), counters)
                pickling.dumps(self._forward)  # to know before AOTAutograd makes its entry
        return Compiled(run) if self._is_open else run

    def keep_backward(self, run: BoxedFunction, module: GraphModule) -> BoxedFunction:
        if not self._is_open:
            return run
        gradients = {at: value(node) for at, node in optional_gradients(module.graph).items()}
        optional = {at: (x.shape, x.stride(), x.dtype, x.device) for at, x in gradients.items()}
        self._stored_backward = StoredBackward(InputLayouts(module.graph), optional, {})
        return Compiled(run)

    def keep_entry(self, entry: Any) -> None:
        with self._attempt():
            shapes: Any = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
            integers = self._config.cache_info.forward_symints
            symbols = {symbol for x in integers for symbol in x.node._expr.free_symbols}
            is_covered = all(guard.expr.free_symbols <= symbols for guard in shapes.guards)
            require(is_covered and not shapes.num_deferred_runtime_asserts, "it has other guards")
            entry = copy.copy(entry)
            # PyTorch leaves out the guards on a symbol that has turned out to equal another.
            entry.guards_expr = shapes.produce_guards_expression(integers, guards=shapes.guards)
            entry.aot_joint_graph_str = entry.aot_forward_graph_str = None
            entry.aot_backward_graph_str = entry.sanitized_aot_config = None
            self._aot_entry = pickling.dumps(entry)
        self.write()

    def write(self, full_backward: Callable[[], Recipe] | None = None) -> None:
        """Writes the entry if it is complete. `full_backward` makes the variant that lacks none."""
        if not (self._is_open and self._aot_entry and self._forward):
            return
        with self._attempt():
            if stored := self._stored_backward:
                for (missing, has_met_hooks), run in self._backward.variants.items():
                    if not has_met_hooks:
                        stored.variants[missing] = _required(recipe_of(run))
                if not stored.variants:
                    return
                if () not in stored.variants:
                    assert full_backward is not None
                    stored.variants[()] = full_backward()
            graph = StoredGraph(self._aot_entry, self.findings, self._forward, stored)
            native.write_cache(self._key, pickling.dumps(graph))


def _required(recipe: Recipe | None) -> Recipe:
    if recipe is None:
        raise Uncacheable("a pass has failed on it")
    return recipe
