"""Follows the rows of a matmul's result through the ops around it.

    logits = mm(hidden, weight)     [B * S, V]        rows on axis 0
    x = view(logits, [B, S, V])     [B, S, V]         on axes 0 and 1
    x = slice(x, 1, 0, -1)          [B, S - 1, V]     the same, less those that the slice dropped
    x = transpose(x, 1, 2)          [B, V, S - 1]     on axes 0 and 2

An op gives each axis of its operands and its result a label, as `einsum` does. The label is None
where the op works along that axis, as a softmax does, and rows must never lie there.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fuser._fx.graph.fusibility import family_of
from torch_fuser._fx.graph.nodes import RESHAPES, argument, aten, hint, is_tensor, tensors_of, value
from torch_fuser._options import short_name

PRODUCTS = (aten.mm.default, aten.addmm.default)
_SLICES = (aten.slice.Tensor, aten.slice_backward.default)
_REGROUPINGS = (
    *(*RESHAPES, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
FILLS = ("full", "zeros", "ones", "new_full", "new_zeros", "new_ones")
_OF_ALL = (aten.sum.default, aten.mean.default, aten.max.default, aten.min.default)
_ALONG_AN_AXIS = (
    *("gather", "scatter", "scatter_add", "cat", "slice", "slice_backward", "slice_scatter"),
    *("split", "split_with_sizes"),
)
Labels = Sequence[int | None]


class NotByRowsError(Exception):
    """Says why the logits must exist whole."""


def needs_all_rows(node: Node) -> NotByRowsError:
    _, target = node.meta.get("origin", (node.name, node.target))
    return NotByRowsError(f"{short_name(target)} does not take them row by row")


@dataclass(frozen=True)
class Cut:
    """A slice that drops some of the rows."""

    description: str
    before: list[Any] = field(compare=False)
    """The sizes of the row axes."""
    after: list[Any] = field(compare=False)
    bounds: tuple[Any, ...] = field(compare=False)
    """Which of those axes it slices, and then the start, the end and the step."""


@dataclass(frozen=True)
class Rows:
    axes: tuple[int, ...]
    """From the one that changes most slowly. None has size 1."""
    cuts: tuple[Cut, ...] = ()


def shape_of(node: Node) -> list[Any]:
    return list(tensors_of(node)[0].shape)


def only_regroups(node: Node) -> bool:
    """Whether the op keeps all elements in their order."""
    if node.target in _SLICES:
        return str(shape_of(node)) == str(shape_of(node.all_input_nodes[0]))
    return node.target in _REGROUPINGS


def reduced_axes(node: Node) -> list[int] | None:
    """None unless the op is a plain reduction."""
    if family_of(node.target) != "reduction":
        return None
    rank = value(node.args[0]).dim()
    if not _has_parameter(node, "dim"):
        return list(range(rank)) if node.target in _OF_ALL else None
    axes = argument(node, "dim")
    axes = [axes] if isinstance(axes, int) else axes or range(rank)
    return [axis % max(rank, 1) for axis in axes]


def _has_parameter(node: Any, name: str) -> bool:
    return any(parameter.name == name for parameter in node.target._schema.arguments)


def _broadcasts(node: Node) -> bool:
    name = short_name(node.target)
    is_elementwise = family_of(node.target) in ("pointwise", "activation", "cast")
    is_like = name in ("full_like", "zeros_like", "ones_like")
    return (is_elementwise and name != "glu") or is_like or node.target is aten.expand.default


def _labels(node: Node) -> tuple[Labels, dict[Node, Labels]]:
    """Those of the result, and of each operand whose elements are read."""
    operands = [source for source in node.all_input_nodes if tensors_of(source)]
    name, family = short_name(node.target), family_of(node.target)
    plain = range(len(shape_of(node)))

    def without(blocked: Iterable[int], rank: int) -> Labels:
        return [None if axis in blocked else axis for axis in range(rank)]

    def aligned(source: Any) -> Labels:
        return plain[len(plain) - len(shape_of(source)) :]

    if node.target in PRODUCTS and len(operands) == len(node.args):
        *bias, left, right = operands
        return [0, 1], {left: [0, 2], right: [2, 1], **{each: aligned(each) for each in bias}}
    if node.target is operator.getitem or _broadcasts(node):
        return plain, {source: aligned(source) for source in operands}
    if name in FILLS:
        return plain, {}
    if node.target in (aten.t.default, aten.transpose.int, aten.permute.default):
        return _permutation(node), {operands[0]: plain}
    if (axes := reduced_axes(node)) is not None:
        rank = len(shape_of(operands[0]))
        labels = without(axes, rank)
        kept = labels if rank == len(plain) else [each for each in labels if each is not None]
        return kept, {operands[0]: range(rank)}
    if node.target is aten.constant_pad_nd.default:
        widths = argument(node, "pad")
        labels = without([plain[-1 - i // 2] for i, w in enumerate(widths) if w != 0], len(plain))
        return labels, {operands[0]: labels}
    if node.target in (aten.select.int, aten.select_backward.default):
        rank = max(len(plain), len(shape_of(operands[0])))
        whole = without([argument(node, "dim") % rank], rank)
        part = [each for each in whole if each is not None]
        return (part, {operands[0]: whole}) if name == "select" else (whole, {operands[0]: part})
    is_along = name in _ALONG_AN_AXIS or family in ("softmax", "scan", "sort")
    has_one_rank = all(len(shape_of(source)) == len(plain) for source in operands)
    if is_along and has_one_rank and plain and _has_parameter(node, "dim"):
        labels = without([argument(node, "dim") % len(plain)], len(plain))
        return labels, dict.fromkeys(operands, labels)
    raise needs_all_rows(node)


def _permutation(node: Any) -> list[int]:
    order = list(range(value(node).dim()))
    if node.target is aten.permute.default:
        return [order[axis] for axis in node.args[1]]
    first, second = node.args[1:] or (0, -1)
    order[first], order[second] = order[second], order[first]
    return order


def _regrouped(node: Node, rows: Rows, old: list[Any], new: list[Any]) -> Rows:
    """Pairs up the shortest runs of axes that hold as many elements in both shapes."""
    left, right = ([i for i, size in enumerate(shape) if hint(size) != 1] for shape in (old, new))
    runs: dict[int, tuple[list[int], list[int]]] = {}
    while left and right:
        olds, news = [left.pop(0)], [right.pop(0)]
        while True:
            given, made = math.prod(old[i] for i in olds), math.prod(new[i] for i in news)
            if hint(given) == hint(made):
                break
            run, rest = (olds, left) if hint(given) < hint(made) else (news, right)
            run.append(rest.pop(0))
        if not statically_known_true(given == made):
            raise needs_all_rows(node)
        runs[olds[0]] = olds, news
    axes: list[int] = []
    pending = list(rows.axes)
    while pending:
        olds, news = runs.get(pending[0], ([], []))
        if not olds or pending[: len(olds)] != olds:
            raise needs_all_rows(node)
        axes, pending = axes + news, pending[len(olds) :]
    return Rows(tuple(axes), rows.cuts)


def cut_of(node: Node, rows: Rows) -> Cut | None:
    """If the node is a slice along a row axis, or the backward of one."""
    if node.target not in _SLICES or only_regroups(node):
        return None
    axis = argument(node, "dim") % value(node).dim()
    if axis not in rows.axes:
        return None
    whole, part = _whole_and_part(node)
    before, after = ([shape_of(each)[i] for i in rows.axes] for each in (whole, part))
    start, end, step = (argument(node, name) for name in ("start", "end", "step"))
    bounds = rows.axes.index(axis), start or 0, 2**63 - 1 if end is None else end, step
    return Cut(str([before, after, value(bounds[1]), step]), before, after, bounds)


def _whole_and_part(node: Node) -> tuple[Node, Node]:
    source = node.all_input_nodes[0]
    return (source, node) if node.target is aten.slice.Tensor else (node, source)


@dataclass(frozen=True)
class Use:
    """Where an op finds the rows in one of its values, which it may broadcast along some axes."""

    axes: tuple[int | None, ...]
    sizes: list[Any] = field(compare=False)
    cuts: tuple[Cut, ...]


def follow(node: Node, known: Node, rows: Rows) -> dict[Node, Use]:
    """Given the rows of the node or of an operand, those of all of them that have any.

    The node itself is missing if it reduces over the rows.
    """

    def use(item: Node, found: Rows) -> Use:
        return Use(found.axes, [shape_of(item)[axis] for axis in found.axes], found.cuts)

    if not tensors_of(node):
        raise needs_all_rows(node)
    if only_regroups(node):
        other = node.all_input_nodes[0] if known is node else node
        found = _regrouped(node, rows, shape_of(known), shape_of(other))
        return {known: use(known, rows), other: use(other, found)}
    if cut := cut_of(node, rows):
        whole, part = _whole_and_part(node)
        if known is part and rows.cuts[-1:] != (cut,):
            raise needs_all_rows(node)
        cuts = rows.cuts[:-1] if known is part else rows.cuts
        return {
            whole: Use(rows.axes, cut.before, cuts),
            part: Use(rows.axes, cut.after, (*cuts, cut)),
        }
    result, operands = _labels(node)
    labelled = {node: result, **operands}
    if known not in labelled:
        return {}
    wanted, sizes = [labelled[known][axis] for axis in rows.axes], use(known, rows).sizes
    if None in wanted:
        raise needs_all_rows(node)
    if not set(wanted) <= set(result):
        del labelled[node]
    may_broadcast = _broadcasts(node) or node.target is aten.addmm.default
    uses = {}
    for item, labels in labelled.items():
        axes: list[int | None] = []
        for label, size in zip(wanted, sizes):
            axis = labels.index(label) if label in labels else None
            if axis is not None and not statically_known_true(shape_of(item)[axis] == size):
                if not (may_broadcast and is_tensor(item) and hint(shape_of(item)[axis]) == 1):
                    raise needs_all_rows(node)
                axis = None
            axes.append(axis)
        if any(axis is not None for axis in axes):
            uses[item] = Use(tuple(axes), sizes, rows.cuts)
    return uses
