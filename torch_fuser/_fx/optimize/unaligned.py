"""Matmuls with one huge matrix whose rows have an odd length, where padding it would take a copy.

That is a head's logits if the graph returns them, and their gradient if it is given. cuBLAS is fast
only if each row starts at a multiple of 16 bytes. But every eighth row starts alike, and a little
further on it is aligned. So the rows form up to eight *phases*, each an aligned matrix over its own
*window* of the columns, and one batched matmul takes them all. Another takes the columns at the
two ends.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fuser._fx.graph.buffers import is_kept
from torch_fuser._fx.graph.nodes import aten, base_of, hint, numel, readers, value

IN_PHASES = "in_phases"  # in the meta of an mm that runs as MM_IN_PHASES
LEAST_ELEMENTS = 1 << 27  # whose copy takes longer than the small kernels for the ends
ALIGNMENT = 8  # elements of 16 bits; tensor cores want rows that start at multiples of 16 bytes
_END = 64  # columns, which hold all that lies outside any window
# Each phase adds to the whole of a weight's gradient, which must cost less than the copy.
_ROWS_PER_PHASE_AND_COLUMN = 2


def _count_phases(length: int) -> int:
    return ALIGNMENT // math.gcd(length, ALIGNMENT)


class _Phases:
    """Those of a matrix with rows of that length."""

    def __init__(self, length: int, device: torch.device) -> None:
        self.count, self.shift = _count_phases(length), -length % ALIGNMENT
        self.width = (length - (self.count - 1) * self.shift) // ALIGNMENT * ALIGNMENT
        self.ends = torch.arange(-_END, _END, device=device) % length

    def rows(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(0, (-1, self.count)).transpose(0, 1)

    def windows(self, huge: Tensor) -> Tensor:
        rows, length = huge.shape
        strides = length + self.shift, self.count * length, 1
        return huge.as_strided((self.count, rows // self.count, self.width), strides)

    def weights(self, weight: Tensor) -> Tensor:
        """The rows of the weight that meet each window's columns."""
        strides = self.shift * weight.stride(0), *weight.stride()
        return weight.as_strided((self.count, self.width, weight.shape[1]), strides)

    def outside(self, huge: Tensor) -> Tensor:
        """Its ends, with zeros for what a window has."""
        starts = torch.arange(self.count, device=huge.device)[:, None] * self.shift
        is_inside = (self.ends >= starts) & (self.ends < starts + self.width)
        ends = huge.index_select(1, self.ends).unflatten(0, (-1, self.count))
        return ends.masked_fill_(is_inside, 0).flatten(0, 1)


def _into_huge(x: Tensor, transposed_weight: Tensor) -> Tensor:
    weight = transposed_weight.t()
    phases, huge = _Phases(len(weight), x.device), x.new_empty(len(x), len(weight))
    torch.bmm(phases.rows(x), phases.weights(weight).mT, out=phases.windows(huge))
    return huge.index_copy_(1, phases.ends, x @ weight.index_select(0, phases.ends).t())


def _along_rows(huge: Tensor, weight: Tensor) -> Tensor:
    phases = _Phases(len(weight), huge.device)
    result = phases.outside(huge) @ weight.index_select(0, phases.ends)
    phases.rows(result).baddbmm_(phases.windows(huge), phases.weights(weight))
    return result


def _along_columns(transposed: Tensor, x: Tensor) -> Tensor:
    huge, phases = transposed.t(), _Phases(len(transposed), x.device)
    total = x.new_zeros(len(transposed), x.shape[1], dtype=torch.float32)
    total.index_copy_(0, phases.ends, (phases.outside(huge).t() @ x).float())
    for phase, (window, rows) in enumerate(zip(phases.windows(huge), phases.rows(x))):
        part = total.narrow(0, phase * phases.shift, phases.width)
        if x.is_cuda:
            torch.addmm(part, window.t(), rows, torch.float32, out=part)
        else:
            part.addmm_(window.t().float(), rows.float())
    return total


def _choose(a: Tensor, b: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
    (m, k), n = a.shape, b.shape[1]
    ways = [  # each with the sides of its huge matrix, the third side, and what must be row-major
        (_into_huge, m, n, k, a, b.t()),
        (_along_rows, m, k, n, a, b),
        (_along_columns, k, m, n, a.t(), b),
    ]
    for function, rows, length, depth, *matrices in ways:
        if isinstance(length, int) and isinstance(depth, int) and depth % ALIGNMENT == 0:
            is_odd = length % ALIGNMENT and length > max(depth, 2 * _END)
            is_whole = statically_known_true(rows % _count_phases(length) == 0)
            if is_odd and is_whole and all(each.is_contiguous() for each in matrices):
                return function
    return None


def _mm_in_phases(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    """A saved-tensor hook may have changed the strides since the graph was traced."""
    function = _choose(a, b) or torch.mm
    with torch._C._DisableAutocast():
        return function(a, b).to(out_dtype or a.dtype)


_library = torch.library.Library("fuser", "FRAGMENT")
_library.define("_mm_in_phases(Tensor a, Tensor b, ScalarType? out_dtype=None) -> Tensor")
_library.impl("_mm_in_phases", torch.compiler.disable(_mm_in_phases), "CompositeExplicitAutograd")
MM_IN_PHASES = torch.ops.fuser._mm_in_phases.default


def _reads_well(node: Node) -> bool:
    way, (depth, width) = _choose(*map(value, node.args)), value(node.args[1]).shape
    if way is not _along_columns:
        return way is _along_rows
    return bool(hint(depth) >= _ROWS_PER_PHASE_AND_COLUMN * _count_phases(len(value(node))) * width)


def runs_in_phases(product: Node) -> bool:
    way = _choose(*map(value, product.args))
    if way is _into_huge:
        return numel(value(product)) >= LEAST_ELEMENTS and is_kept(product)
    huge = base_of(product.all_input_nodes[0])
    if not way or huge.op != "placeholder" or numel(value(huge)) < LEAST_ELEMENTS:
        return False
    # Once one matmul needs a padded copy, the others may as well read that.
    return all(_reads_well(each) for each in readers(huge) if each.target is aten.mm.default)
