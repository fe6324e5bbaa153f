"""Choices by size between our kernels and PyTorch's."""

from typing import Any

from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import (
    StrictMinMaxConstraint,
    guard_or_false,
    statically_known_true,
)

from torch_fuser._fx.graph.nodes import hint


def _has_promised_ranges() -> bool:
    """Dynamo raises if a guard narrows the range that `mark_dynamic` was given."""
    tracing = TracingContext.try_get()
    contexts = tracing.tensor_to_context.values() if tracing else ()
    limits = (limit for each in contexts for limit in getattr(each, "constraint_sizes", ()))
    return any(isinstance(limit, StrictMinMaxConstraint) for limit in limits)


def stays_within(size: Any, limit: int) -> bool:
    """Whether it is at most that in every call of the graph. Only a yes leaves a guard."""
    if statically_known_true(size <= limit):
        return True
    return hint(size) <= limit and not _has_promised_ranges() and guard_or_false(size <= limit)
