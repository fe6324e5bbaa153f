"""What an entry holds of ours, and the functions that a later process makes of it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_fuser._fx.execute.recipe import Recipe
from torch_fuser._fx.execute.runner import BoxedFunction
from torch_fuser._fx.execute.versions import SharedCounters
from torch_fuser._fx.training.backward import Backward
from torch_fuser._fx.training.saved import InputLayouts


@dataclass
class Findings:
    """What tracing has found out, and the wrappers around the compiled graph need."""

    written: list[bool]
    """Which inputs the graph writes to."""
    unmaterialized: bool = False
    stashes: bool = False
    inner_results: list[int] = field(default_factory=list)


@dataclass
class StoredForward:
    recipe: Recipe
    counters: SharedCounters

    def build(self) -> BoxedFunction:
        return self.counters.around(self.recipe.build())


@dataclass
class StoredBackward:
    layouts: InputLayouts
    optional: dict[int, tuple[Any, ...]]
    """The sizes, strides, dtype and device of each gradient that may be None, by position."""
    variants: dict[tuple[int, ...], Recipe]
    """By the gradients that are None. That for none is always there."""

    def build(self, backward: Backward) -> BoxedFunction:
        built: dict[tuple[Any, ...], BoxedFunction] = {}

        def run(missing: tuple[int, ...], inputs: list[Any]) -> Any:
            if missing not in self.variants:  # the graph is gone, so no variant can be added
                for position in missing:
                    inputs[position] = _zeros(*self.optional[position])
                missing = ()
            key = missing, backward.has_met_hooks
            if key not in built:
                built[key] = self.variants[missing].build(donates=not backward.has_met_hooks)
            return built[key](inputs)

        return backward.choosing_variant(self.layouts, list(self.optional), run)


def _zeros(sizes: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device).zero_()


@dataclass
class StoredGraph:
    aot_entry: bytes
    """Pickled as soon as it was made, since calls change its metadata."""
    findings: Findings
    forward: StoredForward
    backward: StoredBackward | None
