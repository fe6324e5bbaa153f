"""Decides which losses run in chunks, so that their logits never exist whole.

| The loss is       | Forward, for each chunk            | Backward                              |
| one number        | logits, loss, and both gradients   | multiplies those by the loss's own    |
| anything else     | logits and loss                    | logits again, and both gradients      |

The second way takes four matmuls instead of three, so it waits for larger logits.
"""

import contextlib
import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch._functorch.partitioners import must_recompute
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint, has_free_unbacked_symbols

from torch_fuser._fx.chunks.emit import Emitter
from torch_fuser._fx.chunks.head import Head, Loop, plan_loop
from torch_fuser._fx.chunks.rows import PRODUCTS, NotByRowsError, shape_of
from torch_fuser._fx.chunks.scale import find_scales, from_tangents
from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import byte_size, hint, numel, value
from torch_fuser._fx.graph.rewrite import Rewriter, upcast
from torch_fuser._fx.training.rounding import mark_rounding

LEAST_COLUMNS = 16384  # and several times the layer's inputs, which no hidden layer has
_LEAST_WIDENING = 4
# A chunk has at least about so many rows and bytes. With fewer, its matmuls would not fill a GPU,
# and would wait for the sum of the weight's gradient to be read and written.
CHUNK_ROWS, CHUNK_BYTES = 2048, 2**29
LONGER = 2  # times those rows, where the gradient takes no memory beside the logits
LEAST_BYTES, LEAST_BYTES_TO_RECOMPUTE = 2 * 10**9, 8 * 10**9  # of logits
_MOST_CHUNKS = 64
_LEAST_GAIN = 1.5  # how many times less memory the chunks must need

RETURNED = "the graph returns them, so they cannot be computed in chunks"
NEEDS_FOURTH_PRODUCT = "in chunks, backward would have to compute them again"


def _is_head(node: Node) -> bool:
    if node.target not in PRODUCTS or has_free_unbacked_symbols(value(node)):
        return False
    columns, inputs = hint(value(node).shape[1]), hint(value(node.args[-1]).shape[0])
    return bool(columns >= max(LEAST_COLUMNS, _LEAST_WIDENING * inputs) and numel(value(node)))


def _holds(condition: Any) -> bool:
    """Guards the answer, unless the caller has declared a range of sizes, which forbids that."""
    if isinstance(condition, torch.SymBool):
        for fake in condition.node.shape_env.tracked_fakes or ():
            constraints = getattr(fake.symbolic_context, "constraint_sizes", None) or ()
            if any(isinstance(each, StrictMinMaxConstraint) for each in constraints):
                return bool(hint(condition))
    return bool(condition)


class _Budget:
    """Memory, in rows of the logits."""

    def __init__(self, head: Head, is_asked_for: bool) -> None:
        self.rows, columns = shape_of(head.product)
        self._is_asked_for = is_asked_for
        self._row_bytes = hint(columns) * value(head.product).element_size()
        self._chunk = max(CHUNK_ROWS, CHUNK_BYTES // self._row_bytes)
        # The weight's gradient, which is the only product to yield whole columns.
        sums = [n for n in head.exits if n.target in PRODUCTS and self._sums_rows(n)]
        whole = sum(map(byte_size, sums)) / self._row_bytes
        summed = sum(max(byte_size(n), 4 * numel(value(n))) for n in sums) / self._row_bytes
        chunked = 2 * self._chunk + summed  # a chunk's logits, and their gradient
        self._least = math.ceil(chunked * (1 if is_asked_for else _LEAST_GAIN) - whole)

    def _sums_rows(self, product: Node) -> bool:
        return str(value(product.args[-1]).shape[0]) == str(self.rows)

    def least_rows(self, least_bytes: int) -> int:
        return max(self._least, 0 if self._is_asked_for else least_bytes // self._row_bytes)

    def count(self, loops: list[Loop]) -> int:
        """Symbolic rows get another number of chunks when they have doubled or halved."""
        chunk = self._chunk * (LONGER if all(loop.needs_one_tensor for loop in loops) else 1)
        count = min(math.ceil(hint(self.rows) / chunk), _MOST_CHUNKS)
        _holds(self.rows >= count * chunk // 2)
        if count < _MOST_CHUNKS:
            _holds(self.rows <= 2 * count * chunk)
        return int(count)


def _scaled(gradient: Tensor, scale: Tensor) -> Tensor:
    return upcast(gradient) * scale


def _round_alike(rewriter: Rewriter, loops: list[Loop]) -> None:
    counts = Counter(node for loop in loops for span in loop.spans for node in span)
    mark_rounding(rewriter.graph, {node for node in counts if counts[node] > 1}, lambda _: False)


def _in_one_loop(rewriter: Rewriter, head: Head, backward: set[Node], budget: _Budget) -> Any:
    for scale, scaled in find_scales(head.exits & backward, backward):
        with contextlib.suppress(NotByRowsError):
            loop = plan_loop(head, head.exits, backward, scale)
            _round_alike(rewriter, [loop])
            emitter, count = Emitter(rewriter, loop, in_backward=False), budget.count([loop])
            with rewriter.without_guards():
                emitter.take_as_one(scale, scaled)
                results = emitter.emit(count)
            for node in sorted(head.exits & backward):
                results[node] = rewriter.call(node, _scaled, results[node], scale)
            return results
    return None


def _in_own_loops(rewriter: Rewriter, loops: list[Loop], budget: _Budget) -> dict[Node, Any]:
    _round_alike(rewriter, loops)
    results: dict[Node, Any] = {}
    count = budget.count(loops)
    with rewriter.without_guards():
        for position, loop in enumerate(loops):
            results |= Emitter(rewriter, loop, in_backward=position > 0).emit(count)
    return results


def _chunk(rewriter: Rewriter, head: Head) -> dict[Node, Any]:
    """What is to take the place of each exit. Nothing, if the logits are too small."""
    budget = _Budget(head, is_asked_for=bool(rewriter.options.chunk_losses))
    is_large = budget.rows >= budget.least_rows(LEAST_BYTES)
    if head.is_returned and hint(is_large):
        raise NotByRowsError(RETURNED)
    if head.is_returned or not _holds(is_large):
        return {}
    backward = from_tangents(head.product)
    forward_exits, backward_exits = head.exits - backward, head.exits & backward
    # A checkpoint asks for as little as can be between forward and backward, at any cost in time.
    is_recomputed = must_recompute(head.product)
    is_dearer = backward_exits and not is_recomputed
    if is_dearer and (results := _in_one_loop(rewriter, head, backward, budget)):
        return dict(results)
    loops = [plan_loop(head, exits, backward) for exits in (forward_exits, backward_exits) if exits]
    if is_dearer and not _holds(budget.rows >= budget.least_rows(LEAST_BYTES_TO_RECOMPUTE)):
        raise NotByRowsError(NEEDS_FOURTH_PRODUCT)
    return _in_own_loops(rewriter, loops, budget)


def chunk_losses(rewriter: Rewriter) -> None:
    """Leaves on a product that stays whole the reason, as meta["whole_because"], for explain()."""
    options = rewriter.options
    is_off = options.eager_rounding if options.chunk_losses is None else not options.chunk_losses
    if is_off or options.keeps_autograd:
        return
    seen: set[Node] = set()
    for product in list(filter(_is_head, rewriter.graph.nodes)):
        if product in seen or refusal(product, options):
            continue
        head = Head(product)
        seen |= head.products | head.exits
        if not head.has_loss() or product in from_tangents(product):
            continue
        try:
            results = _chunk(rewriter, head)
        except NotByRowsError as error:
            product.meta["whole_because"] = str(error)
        else:
            for node, result in results.items():
                rewriter.replace(node, result)
