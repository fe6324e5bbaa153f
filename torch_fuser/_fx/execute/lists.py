"""Replaces the items that do the same, whatever their sizes, by one call of fuser::_run_each.

Its program is that of the first item. `list_items.py` says what an item is.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from torch_fuser._fx.execute.list_items import Stage, find_stages, is_total, is_vector
from torch_fuser._fx.execute.regions import RUN_EACH, fuse_regions, operands_of, program_calls
from torch_fuser._fx.graph.buffers import accesses, aliases
from torch_fuser._fx.graph.nodes import aten, is_tensor, layout_of, value
from torch_fuser._fx.graph.rewrite import Rewriter
from torch_fuser._library import native
from torch_fuser._options import Options, short_name

_FEWEST_ITEMS = 4  # a shorter list is better off with kernels that know its sizes
_COPY = aten.copy_.default


def _map_floats(node: Node, function: Callable[[float], Any]) -> Any:
    """The node's operands, with the floats replaced that a kernel can take as arguments."""
    is_fixed = is_total(node) or short_name(node.target) == "pow"
    return map_aggregate(
        (node.args, node.kwargs), lambda x: function(x) if type(x) is float and not is_fixed else x
    )


def _can_write(write: Node, nodes: list[Node], earlier: set[Node]) -> bool:
    """Whether the item can make this copy, since all others who need the old value have run."""
    destination, source = write.all_input_nodes[0], write.args[1]
    if destination.op != "placeholder" or layout_of(value(destination)) != layout_of(value(source)):
        return False
    views = set(aliases(destination)) - {destination}
    return (
        value(destination).device == value(source).device
        and all(views.isdisjoint(node.all_input_nodes) for node in nodes)
        and all(
            other is write or other.op == "output" or other in earlier or other in nodes
            for other in accesses(destination)
        )
    )


class _Item:
    def __init__(self, nodes: list[Node], earlier: set[Node]) -> None:
        self.nodes = nodes
        copies = (u for n in nodes for u in n.users if u.target is _COPY and u.args[0] is not n)
        self.writes = [write for write in copies if _can_write(write, nodes, earlier)]
        inside = {*nodes, *self.writes}
        sources = (s for node in (*nodes, *self.writes) for s in node.all_input_nodes)
        self.inputs = [source for source in dict.fromkeys(sources) if source not in inside]
        self.results = [node for node in nodes if not inside.issuperset(node.users)]
        self.floats: list[float] = []
        for node in nodes:
            _map_floats(node, self.floats.append)

    def has_one_length(self) -> bool:
        vectors = filter(is_vector, (*self.nodes, *self.inputs))
        return len({layout_of(value(node)) for node in vectors}) <= 1

    def form(self) -> str:
        """Equal for the items that one program serves."""
        values = (*self.inputs, *self.nodes)
        names = {node: f"%{index}" for index, node in enumerate(values)}
        kinds = [
            (value(n).dtype, value(n).device, is_vector(n)) if is_tensor(n) else float
            for n in values
        ]
        calls = [
            (node.target, _map_floats(node, type), node.meta.get("rounded", False))
            for node in (*self.nodes, *self.writes)
        ]
        parts: Any = [calls, self.results]
        return repr((kinds, map_arg(parts, names.__getitem__)))


class _Program:
    """What a group of items runs, and how each of them is an argument of it."""

    def __init__(self, items: list[_Item], options: Options) -> None:
        first, graph = items[0], Graph()
        columns = zip(*(item.floats for item in items))
        self._varying = [i for i, floats in enumerate(columns) if len(set(map(repr, floats))) > 1]
        examples = [*map(value, first.inputs), *(first.floats[i] for i in self._varying)]
        inputs = [graph.placeholder(f"input{index}") for index in range(len(examples))]
        for node, example in zip(inputs, examples):
            node.meta["val"] = example
        copies = dict(zip(first.inputs, inputs))
        lifted = dict(zip(self._varying, inputs[len(first.inputs) :]))
        floats = (lifted.get(index, number) for index, number in enumerate(first.floats))
        for node in (*first.nodes, *first.writes):
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.args, copy.kwargs = _map_floats(copy, lambda _: next(floats))
        graph.output([copies[node] for node in first.results])
        fused = fuse_regions(graph, options, for_any_rank=True)
        calls = program_calls(fused.graph)
        self.is_whole = len(calls) == 1 and not fused.unfused
        if self.is_whole:
            positions = {n: i for i, n in enumerate(fused.graph.find_nodes(op="placeholder"))}
            originals = {copy: node for node, copy in copies.items()}
            self.text, *groups = operands_of(calls[0])
            self._groups = [[positions[node] for node in group] for group in groups]
            self.sources = [originals[node] for node in calls[0].meta["sources"]]
            returned: Any = fused.graph.output_node().args[0]
            self.is_whole = [n.args[1:] for n in returned] == [(i,) for i in range(len(returned))]

    def operands(self, items: list[_Item], current: dict[Node, Node]) -> Iterator[list[Any]]:
        """The written tensors of all items, then the other tensors, and then the scalars."""
        rows = [
            [*(current.get(n, n) for n in item.inputs), *(item.floats[i] for i in self._varying)]
            for item in items
        ]
        return ([row[index] for row in rows for index in group] for group in self._groups)


def _is_only_stacked(node: Node, item: _Item) -> bool:
    others = (user for user in node.users if user not in item.nodes and user not in item.writes)
    return not is_vector(node) and all(user.target is aten.stack.default for user in others)


def _join(vectors: list[torch.Tensor], runs: list[tuple[int, int] | None]) -> torch.Tensor:
    return torch.cat([x[None] if run is None else x[slice(*run)] for x, run in zip(vectors, runs)])


class _Batcher:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter, self._graph = rewriter, rewriter.graph
        self._current: dict[Node, Node] = {}  # what stands for an item's result now
        self._in_vectors: dict[Node, tuple[Node, int]] = {}  # the same for those that are stacked

    def add_call(self, program: _Program, items: list[_Item]) -> None:
        columns = list(zip(*(item.results for item in items)))
        stacked = [all(map(_is_only_stacked, column, items)) for column in columns]
        operands = program.text, *program.operands(items, self._current)
        call = self._graph.call_function(
            RUN_EACH, operands, {"items": len(items), "stacked": stacked}
        )
        call.meta["val"], call.meta["sources"] = [], program.sources

        def take(example: torch.Tensor) -> Node:
            result = self._graph.call_function(operator.getitem, (call, len(value(call))))
            result.meta["val"] = example
            value(call).append(example)
            return result

        for column, is_stacked in zip(columns, stacked):
            if is_stacked:
                with value(column[0]).fake_mode:
                    vector = take(value(column[0]).new_empty(len(items)))
                self._in_vectors |= {node: (vector, index) for index, node in enumerate(column)}
            else:
                self._current |= {node: take(value(node)) for node in column}

    def _read_vectors(self, stack: Node) -> None:
        """Turns a stack of a list's results into a cat of slices, of which there is usually one."""
        operands: Any = stack.args[0]
        places = [self._in_vectors.get(node, (node, None)) for node in operands]
        sources, runs = [], []

        def run_of(entry: tuple[int, Any]) -> Any:
            position, (source, index) = entry
            return position if index is None else (source, index - position)

        for _, entries in groupby(enumerate(places), run_of):
            (source, start), *rest = (place for _, place in entries)
            sources.append(source)
            runs.append(None if start is None else (start, start + 1 + len(rest)))
        stack.replace_all_uses_with(self._rewriter.call(stack, _join, sources, runs))
        self._graph.erase_node(stack)

    def remove(self, items: list[_Item]) -> None:
        for item in items:
            for write in item.writes:
                write.replace_all_uses_with(write.all_input_nodes[0])
                self._graph.erase_node(write)
        for node, result in self._current.items():
            node.replace_all_uses_with(result)
        readers = (user for node in self._in_vectors for user in node.users)
        for stack in dict.fromkeys(user for user in readers if user.target is aten.stack.default):
            self._read_vectors(stack)
        for node in reversed([node for item in items for node in item.nodes]):
            self._graph.erase_node(node)


def _group(stage: Stage, earlier: set[Node], options: Options) -> list[tuple[_Program, Any]]:
    by_form = defaultdict(list)
    for item in (_Item(nodes, earlier) for nodes in stage.items):
        if item.has_one_length():
            by_form[item.form()].append(item)
    groups = [(_Program(g, options), g) for g in by_form.values() if len(g) >= _FEWEST_ITEMS]
    return [(program, items) for program, items in groups if program.is_whole]


def batch_lists(rewriter: Rewriter) -> None:
    graph, options = rewriter.graph, rewriter.options
    has_lists = any(node.meta.get("item", ("", 0))[1] + 1 >= _FEWEST_ITEMS for node in graph.nodes)
    if options.keeps_autograd or not has_lists or not native.optimization_enabled("lists"):
        return
    stages, groups, earlier = find_stages(graph, options), [], set[Node]()
    for stage in stages:
        earlier.update(stage.others)
        groups.append(_group(stage, earlier, options))
        earlier.update(*stage.items)
    if not any(groups):
        return
    batcher, output = _Batcher(rewriter), graph.output_node()
    for stage, its_groups in zip(stages, groups):
        for node in (*stage.others, *(node for nodes in stage.items for node in nodes)):
            if node is not output:
                output.prepend(node)
        with graph.inserting_before(output):
            for program, items in its_groups:
                batcher.add_call(program, items)
    batcher.remove([item for its_groups in groups for _, items in its_groups for item in items])
