"""The memory that a compiled call would add, found from its fake tensors.

The runner lets go of each value after the last step that reads it. A result that overwrites
an operand adds nothing. Kernels' workspaces are not counted.
"""

import operator
import re
from unittest import mock

import torch_fuser
from benchmarks.snapshot import describe_tensor
from torch_fuser._fx.execute.regions import RUN
from torch_fuser._fx.graph.buffers import is_private, written_operands
from torch_fuser._fx.graph.nodes import base_of, byte_size, is_view, readers, value
from torch_fuser._inspect import explain
from torch_fuser._library import native


def _overwritten(call):
    """For each result that takes the memory of an operand, that operand."""
    if call.target is not RUN:
        return {}
    program, tensors, scalars = call.args
    described = [describe_tensor(value(tensor)) for tensor in tensors]
    plan = native.describe_plan(program, described, [*map(value, scalars)], "sm_90")
    pairs = re.findall(r"result (\d+): .* may overwrite input (\d+)", plan)
    return {int(i): tensors[int(j)] for i, j in pairs if is_private(tensors[int(j)])}


def _peak(graph, held):
    """`held` names the inputs that this graph may free."""
    owners, born, last = {}, {}, {}
    overwritten = {node: _overwritten(node) for node in graph.nodes}
    for step, node in enumerate(graph.nodes):
        last.update((owners[source], step) for source in node.all_input_nodes)
        is_list = isinstance(node.meta.get("val"), list | tuple)
        if is_view(node) or (written_operands(node) and not is_list):
            owners[node] = owners[node.args[0]]
            continue
        owners[node] = node
        if node.target is operator.getitem:
            operand = overwritten[node.args[0]].get(node.args[1])
            if operand and all(user <= node.args[0] for user in readers(base_of(operand))):
                owners[node] = owners[operand]
                continue
            born[node] = born[node.args[0]]
        elif node.op != "placeholder" or node.name in held:
            born[node] = 0 if node.op == "placeholder" else step
    sizes = {n: byte_size(n) for n in born if not isinstance(n.meta.get("val"), list | tuple)}
    return max(
        sum(size for n, size in sizes.items() if born[n] <= step <= last.get(n, born[n]))
        for step in range(len(graph.nodes))
    )


def explain_with_peak(function, *inputs, **settings):
    """The report, and the most bytes that forward and backward hold beside the caller's."""
    graphs, fuse = [], explain._Phase

    def record(fused, *rest):
        graphs.append(fused.graph)
        return fuse(fused, *rest)

    with mock.patch.object(explain, "_Phase", record):
        report = torch_fuser.explain(function, *inputs, **settings)
    peak = _peak(graphs[0], ())
    for backward in graphs[1:]:
        names = [node.name for node in backward.find_nodes(op="placeholder")]
        saved = [name for name in names if not name.startswith(("primals", "tangents"))]
        peak = max(peak, _peak(backward, saved))
    return report, peak
