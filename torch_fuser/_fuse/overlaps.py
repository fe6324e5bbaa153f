"""Refuses a call of a fused module whose inputs overlap where that would change the result.

In eager a read sees the writes before it. In a fused graph, each input is a buffer of its own.
"""

import torch
from torch.fx import Graph, Node

from torch_fuser._fx.graph.buffers import accesses, aliases, written_operands
from torch_fuser._fx.graph.nodes import aten, is_tensor

# For each input, the position of its first write and that of its last use. -1 is none.
Timeline = list[tuple[int, int]]


def timeline(graph: Graph, is_functional: bool) -> Timeline:
    """A functional graph writes at its end, so a write's place is where its value is computed."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    found = []
    for node in graph.find_nodes(op="placeholder"):
        shared, users = set(aliases(node)), accesses(node) if is_tensor(node) else []
        writes = {user for user in users if not shared.isdisjoint(written_operands(user))}

        def place(user: Node) -> int:
            is_late = is_functional and user.target is aten.copy_.default
            return position[user.all_input_nodes[-1] if is_late else user]

        uses = [place(user) for user in users if user.op != "output"]
        found.append((min(map(place, writes), default=-1), max(uses, default=-1)))
    return found


def assert_apart(graph: Graph, inputs: list[Node], timelines: list[Timeline]) -> None:
    """The timelines are those of the original order and of ours."""
    involved = set()
    for times in timelines:
        writes = sorted((write, index) for index, (write, _) in enumerate(times) if write >= 0)
        uses = sorted(((use, index) for index, (_, use) in enumerate(times)), reverse=True)
        for index, (write, use) in enumerate(times):
            precedes = write >= 0 and any(at > write and other != index for at, other in uses[:2])
            if precedes or any(at < use and other != index for at, other in writes[:2]):
                involved.add(index)
    if involved:
        order = sorted(involved)
        numbers = [number for index in order for times in timelines for number in times[index]]
        names = " ".join(inputs[index].name for index in order)
        operands = [inputs[index] for index in order], numbers, names
        graph.call_function(torch.ops.fuser._assert_apart.default, operands)
