"""Writes out a planned loop, one chunk after another.

A value keeps its rank in a chunk, so that each op keeps its arguments: with rows on axes 0 and 1,
[B, S, V] becomes [1, chunk, V]. A chunk always has all its rows. Those that a slice drops are
computed from zeros, and dropped when the results are put together.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from torch_fuser._fx.chunks.accumulate import ADD_PRODUCT
from torch_fuser._fx.chunks.head import Loop, reachable
from torch_fuser._fx.chunks.rows import (
    FILLS,
    PRODUCTS,
    Cut,
    NotByRowsError,
    Rows,
    Use,
    cut_of,
    needs_all_rows,
    only_regroups,
    reduced_axes,
    shape_of,
)
from torch_fuser._fx.graph.buffers import has_effects, is_written
from torch_fuser._fx.graph.fusibility import STARTS_SPAN, in_table
from torch_fuser._fx.graph.nodes import (
    HALF_DTYPES,
    aten,
    has_order,
    hint,
    is_random,
    is_tensor,
    tensors_of,
    value,
)
from torch_fuser._fx.graph.rewrite import Rewriter, inverse
from torch_fuser._fx.graph.sizes import Sizes
from torch_fuser._options import short_name

_ALIGNMENT = 16  # rows, so that each chunk of any operand starts at a multiple of 16 bytes
_COPIED = ("stack_trace", "seq_nr", "custom", "origin", "rounded")
_IN_TWO_STEPS = {
    "sum": aten.sum.dim_IntList,
    "mean": aten.mean.dim,
    **dict.fromkeys(("amax", "max"), aten.amax.default),
    **dict.fromkeys(("amin", "min"), aten.amin.default),
}
_SHAPE_POSITIONS = {
    **{name: int(name.startswith("new_")) for name in FILLS},
    **dict.fromkeys(("expand", "slice_backward", "select_backward"), 1),
}


def _rows_first(use: Use, rank: int) -> list[int]:
    axes = [axis for axis in use.axes if axis is not None]
    return axes + [axis for axis in range(rank) if axis not in axes]


def _wide_dtype(node: Node) -> torch.dtype:
    dtype: torch.dtype = value(node).dtype
    return torch.float32 if dtype in HALF_DTYPES else dtype


class Emitter:
    """It only adds nodes and moves pure ones, so it may give up at any point."""

    def __init__(self, rewriter: Rewriter, loop: Loop, in_backward: bool) -> None:
        self._rewriter, self._loop, self._in_backward = rewriter, loop, in_backward
        self._graph, self._sizes = rewriter.graph, Sizes(rewriter.graph)
        self._start = self._model = loop.exits[0]  # new nodes are named after the model
        self._total = shape_of(loop.head.product)[0]
        self._scaled: set[Node] = set()
        self._outer: dict[Node, Node] = {}
        self._tables: dict[tuple[Node, Use], Node] = {}
        self._bounds: tuple[Any, Any, Any] = 0, 0, 0  # the chunk's start, end and length
        self._slices: dict[tuple[Node, Use], Node] = {}
        self._inner: dict[Any, Node] = {}
        self._starts_span = False

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(arg, Node) for arg in args) and target.__module__ == "_operator":
            return target(*args)
        node = self._graph.call_function(target, args, kwargs)
        node.meta = {key: self._model.meta[key] for key in _COPIED if key in self._model.meta}
        node.meta["rounded"] = node.meta.get("rounded", False) and target is self._model.target
        if target not in PRODUCTS and self._model.target not in PRODUCTS:
            node.meta.setdefault("origin", (self._model.name, self._model.target))
        node.meta["partitioner_tag"] = "is_backward" if self._in_backward else "is_forward"
        node.meta["val"] = self._rewriter.evaluate(node)
        if self._starts_span:
            self._pinned(node).meta[STARTS_SPAN], self._starts_span = True, False
        return node

    def _shape(self, sizes: Sequence[Any]) -> list[Any]:
        try:
            return [
                self._sizes.build(size.node.expr) if isinstance(size, torch.SymInt) else size
                for size in sizes
            ]
        except KeyError as error:
            raise NotByRowsError(
                "one of their symbolic sizes is no sum or product of others"
            ) from error

    def _reshape(self, x: Node, sizes: Sequence[Any]) -> Any:
        is_same = str(shape_of(x)) == str([*map(value, sizes)])
        return x if is_same else self._call(aten.reshape.default, x, self._shape(sizes))

    def _permute(self, x: Node, order: list[int]) -> Any:
        return x if order == sorted(order) else self._call(aten.permute.default, x, order)

    # What the loop reads.

    def _from_outside(self, node: Node) -> Node:
        """The node, moved before the loop if it came later."""
        if node in self._scaled and node not in self._outer:
            args, kwargs = map_arg((node.args, node.kwargs), self._from_outside)
            self._outer[node] = self._call(node.target, *args, **kwargs)
        if node in self._outer:
            return self._outer[node]
        late = reachable([node], lambda n: n.all_input_nodes if n > self._start else ())
        for each in sorted(n for n in late if n > self._start):
            if has_effects(each) or is_random(each):
                raise NotByRowsError("their loss waits for a random op or a side effect")
            self._start.prepend(each)
        if tensors_of(node) and is_written(node):
            raise NotByRowsError("the graph writes to a tensor that their loss reads")
        return node

    def take_as_one(self, scale: Node, scaled: set[Node]) -> None:
        """Has the loop read, for each of `scaled`, what it would be if the scale were 1."""
        self._scaled = scaled
        with self._graph.inserting_before(self._start):
            settings = {"dtype": value(scale).dtype, "device": value(scale).device}
            self._outer[scale] = self._call(aten.full.default, [], 1, **settings)

    def _with_dropped_rows(self, table: Node, cuts: Sequence[Cut]) -> Node:
        rest = shape_of(table)[1:]
        for cut in reversed(cuts):
            part, whole = self._reshape(table, cut.after + rest), self._shape(cut.before + rest)
            bounds: Any = map_arg(cut.bounds, self._from_outside)
            table = self._call(aten.slice_backward.default, part, whole, *bounds)
        return self._reshape(table, [self._total, *rest])

    def _table(self, node: Node, use: Use) -> Node:
        """An operand from outside as [rows, ...], with a row for each row of the logits."""
        shape, order = shape_of(node), _rows_first(use, value(node).dim())
        rest = [shape[axis] for axis in order if axis not in use.axes]
        is_view = not use.cuts and None not in use.axes
        is_view = is_view and (len(use.axes) == 1 or has_order(value(node), order))
        is_wide = self._loop.head.is_large(node) and self._model.target not in PRODUCTS
        if is_wide and not is_view:
            raise NotByRowsError("another tensor of their size would have to be copied")
        table = self._permute(self._from_outside(node), order)
        if None in use.axes:
            leading = [1 if axis is None else shape[axis] for axis in use.axes]
            table = self._reshape(table, leading + rest)
            table = self._call(aten.expand.default, table, self._shape(use.sizes + rest))
        if not (len(use.axes) == 1 or has_order(value(table), list(range(value(table).dim())))):
            table = self._call(aten.clone.default, table, memory_format=torch.contiguous_format)
        table = self._reshape(table, [math.prod(use.sizes), *rest])
        return self._with_dropped_rows(table, use.cuts)

    def _kept_rows(self, use: Use) -> Node:
        """A table that is False for the rows that the cuts drop."""
        settings = {"dtype": torch.bool, "device": value(self._loop.head.product).device}
        kept = self._call(aten.full.default, self._shape([math.prod(use.sizes)]), True, **settings)
        return self._with_dropped_rows(kept, use.cuts)

    def _prepare(self, node: Node, uses: dict[Node, Use]) -> None:
        self._model = node
        for source in node.all_input_nodes:
            if source in self._loop.body:
                continue
            if source not in uses:
                self._from_outside(source)
            elif (source, uses[source]) not in self._tables:
                self._tables[source, uses[source]] = self._table(source, uses[source])
        if self._restores_rows(node):
            self._tables[node, uses[node]] = self._kept_rows(uses[node.all_input_nodes[0]])

    # One chunk.

    def _cut(self, node: Node) -> Cut | None:
        use: Any = self._loop.body[node].get(node)
        return use and cut_of(node, Rows(use.axes))

    def _restores_rows(self, node: Node) -> bool:
        return node.target is aten.slice_backward.default and bool(self._cut(node))

    def _chunk_shape(self, shape: list[Any], use: Use) -> list[Any]:
        sizes = [1 if axis in use.axes else size for axis, size in enumerate(shape)]
        sizes[use.axes[-1] or 0] = self._bounds[2]
        return sizes

    def _rows_of(self, key: tuple[Node, Use], shape: list[Any], use: Use) -> Any:
        piece = self._slices[key]
        order, sizes = _rows_first(use, len(shape)), self._chunk_shape(shape, use)
        return self._permute(self._reshape(piece, [sizes[i] for i in order]), inverse(order))

    def _constant(self, node: Node) -> Node:
        """Each chunk makes its own `arange`, which its kernel would otherwise have to load."""
        if node not in self._inner:
            sources = reachable([node], lambda n: filter(tensors_of, n.all_input_nodes))
            if not all(in_table(n.target) and is_tensor(n) and not is_random(n) for n in sources):
                self._inner[node] = self._from_outside(node)
            else:
                args, kwargs = map_arg((node.args, node.kwargs), self._constant)
                self._inner[node] = self._call(node.target, *args, **kwargs)
        return self._inner[node]

    def _operand(self, node: Node, source: Node) -> Node:
        uses = self._loop.body[node]
        if source in self._loop.body:
            return self._inner[source]
        if source not in uses:
            return self._constant(source)
        key = source, uses[source]
        if key not in self._inner:
            shape, use = shape_of(source), uses[source]
            if None in use.axes:  # so the op broadcasts it
                shape, use = [1] * (len(shape_of(node)) - len(shape)) + shape, uses[node]
            self._inner[key] = self._rows_of(key, shape, use)
        return self._inner[key]

    def _compute(self, node: Node) -> Any:
        use = self._loop.body[node][node]
        args: Any = map_arg(node.args, lambda each: self._operand(node, each))
        kwargs = map_arg(node.kwargs, lambda each: self._operand(node, each))
        shape, name = shape_of(node), short_name(node.target)
        if only_regroups(node):
            return self._reshape(args[0], self._chunk_shape(shape, use))
        if self._restores_rows(node):
            kept = self._rows_of((node, use), [1] * len(shape), use)
            settings = {"dtype": value(node).dtype, "device": value(node).device}
            zero = self._call(aten.full.default, [], 0, **settings)
            return self._call(aten.where.self, kept, args[0], zero)
        if self._cut(node):
            return args[0]
        if (position := _SHAPE_POSITIONS.get(name)) is not None:
            sizes = self._shape(self._chunk_shape(shape, use))
            args = *args[:position], sizes, *args[position + 1 :]
        result = self._call(node.target, *args, **kwargs)
        return self._pinned(result) if node in self._loop.head.products else result

    def _pinned(self, node: Node) -> Node:
        """It needs no gradient, so the partition would be free to move it."""
        if self._in_backward:
            node.meta["partitioner_tag"] = "must_be_in_backward"
        return node

    def _within_rows(self, node: Node) -> list[int]:
        """The axes besides the rows' that a reduction over the rows reduces."""
        source = node.all_input_nodes[0]
        rows, shape = self._loop.body[node][source].axes, shape_of(source)
        return [i for i in reduced_axes(node) or () if i not in rows and hint(shape[i]) > 1]

    def _reduce(self, node: Node, x: Node, axes: list[int]) -> Any:
        name = short_name(node.target)
        if name not in _IN_TWO_STEPS or not is_tensor(node):
            raise needs_all_rows(node)
        settings = {"dtype": _wide_dtype(node)} if name in ("sum", "mean") else {}
        return self._call(_IN_TWO_STEPS[name], x, axes, True, **settings)

    def _add_rows(self, node: Node, total: Node | None) -> Any:
        source = node.all_input_nodes[0]
        use, axes = self._loop.body[node][source], reduced_axes(node) or []
        if use.cuts:
            raise needs_all_rows(node)
        if node.target is aten.mm.default:  # the gradient of the weight
            operands = [self._operand(node, each) for each in node.all_input_nodes]
            return self._call(ADD_PRODUCT, total, *operands)
        if short_name(node.target) != "sum" or not set(use.axes) <= set(axes):
            raise needs_all_rows(node)
        part = self._reduce(node, self._operand(node, source), axes)
        return self._call(aten.add.Tensor, total, part) if total else part

    def _chunk(self, pieces: dict[Node, list[Any]], totals: dict[Node, Node]) -> None:
        # Before the span, or each chunk's program would hold its bounds and be compiled anew.
        self._inner = {}
        self._slices = {
            key: self._pinned(self._call(aten.slice.Tensor, table, 0, *self._bounds[:2]))
            for key, table in self._tables.items()
        }
        for span in self._loop.spans:
            # Or the kernels of several chunks would be merged, and all their logits kept for that.
            self._starts_span = True
            self._inner = {key: each for key, each in self._inner.items() if key in self._loop.body}
            self._span(span, pieces, totals)

    def _span(
        self, span: list[Node], pieces: dict[Node, list[Any]], totals: dict[Node, Node]
    ) -> None:
        for node in span:
            self._model = node
            if node in self._loop.body[node]:
                self._inner[node] = self._compute(node)
            elif axes := self._within_rows(node):
                self._inner[node] = self._reduce(node, self._inner[node.all_input_nodes[0]], axes)
            else:
                totals[node] = self._add_rows(node, totals.get(node))
            if node in self._loop.exits and node not in totals:
                pieces.setdefault(node, []).append(self._taken_apart(self._inner[node]))

    def _taken_apart(self, node: Node) -> Any:
        if is_tensor(node):
            return node
        return [self._call(operator.getitem, node, i) for i in range(len(value(node)))]

    # What the loop yields.

    def _saved(self, node: Node) -> Node:
        """Or the partition would take it to be cheap to compute again."""
        if not self._in_backward:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return node

    def _join(self, pieces: list[Node], use: Use) -> Any:
        shape, order = shape_of(pieces[0]), _rows_first(use, value(pieces[0]).dim())
        rest = [shape[axis] for axis in order if axis not in use.axes]
        whole = self._saved(self._call(aten.cat.default, pieces, use.axes[-1]))
        if self._loop.head.is_large(whole) and self._model.target not in PRODUCTS:
            raise needs_all_rows(self._model)
        whole = self._permute(whole, order)
        for cut in use.cuts:
            bounds: Any = map_arg(cut.bounds, self._from_outside)
            whole = self._call(aten.slice.Tensor, self._reshape(whole, cut.before + rest), *bounds)
            whole = self._call(aten.clone.default, whole, memory_format=torch.contiguous_format)
        return self._permute(self._reshape(whole, use.sizes + rest), inverse(order))

    def _finish(self, node: Node, pieces: list[Any]) -> Any:
        uses = self._loop.body[node]
        if node not in uses:
            rows = self._join(pieces, uses[node.all_input_nodes[0]])
            return self._reshape(self._reduce(node, rows, reduced_axes(node) or []), shape_of(node))
        if is_tensor(node):
            return self._join(pieces, uses[node])
        return [self._join(list(each), uses[node]) for each in zip(*pieces)]

    def emit(self, count: int) -> dict[Node, Any]:
        """Returns what is to take the place of each exit."""
        pieces: dict[Node, list[Any]] = {}
        totals: dict[Node, Node] = {}
        with self._graph.inserting_before(self._start):
            for node, uses in self._loop.body.items():
                self._prepare(node, uses)
            (total,) = self._shape([self._total])
            length = self._call(operator.floordiv, total, count * _ALIGNMENT)
            length, start = self._call(operator.mul, length, _ALIGNMENT), 0
            for number in range(1, count):
                end = self._call(operator.mul, length, number)
                self._bounds, start = (start, end, length), end
                self._chunk(pieces, totals)
            self._bounds = start, total, self._call(operator.sub, total, start)
            self._chunk(pieces, totals)
            results = {}
            for node in self._loop.exits:
                self._model = node
                if node in totals:
                    results[node] = self._reshape(self._saved(totals[node]), shape_of(node))
                else:
                    results[node] = self._finish(node, pieces[node])
        return results
