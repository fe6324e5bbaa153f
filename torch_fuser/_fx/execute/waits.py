"""Delays the wait for each collective, so that the work after it hides the transfer.

Eager waits when a result is first used, but a trace waits at once:

    total = all_reduce(x)        total = all_reduce(x)
    total = wait(total)          y = mm(a, b)
    y = mm(a, b)                 total = wait(total)
    z = total + y                z = total + y

No kernel spans a wait, so one moves only to a place where a kernel ends anyway.
"""

from torch.fx import Node

from torch_fuser._fx.graph.buffers import (
    accesses,
    has_effects,
    is_collective,
    is_wait,
    written_operands,
)
from torch_fuser._fx.graph.fusibility import is_fusible
from torch_fuser._fx.graph.nodes import is_view, tensors_of
from torch_fuser._fx.graph.rewrite import Rewriter
from torch_fuser._options import Options

# A collective holds its operand until its wait, such as a whole gradient that is being sharded.
_MOST_IN_FLIGHT = 4


def _is_extern_kernel(node: Node, options: Options) -> bool:
    is_work = node.op == "call_function" and bool(tensors_of(node)) and not is_view(node)
    return is_work and not is_fusible(node, options)


def _delay(wait: Node, options: Options) -> None:
    readers = set(accesses(wait))  # also those that name the collective, and not its wait
    carried = [wait]  # and the views of its result
    node, in_flight = wait.next, 1
    place, moved = node, 0
    while True:
        if node.op == "output" or has_effects(node) or _is_extern_kernel(node.prev, options):
            place, moved = node, len(carried)
        in_flight += is_collective(node)
        # A write may be to the operand, which the collective is still reading.
        is_other_effect = has_effects(node) and not (is_collective(node) or is_wait(node))
        if node.op == "output" or node in readers or is_other_effect or written_operands(node):
            break
        if in_flight > _MOST_IN_FLIGHT:
            break
        if any(source in carried for source in node.all_input_nodes):
            if not is_view(node):
                break
            carried.append(node)
        node = node.next
    for each in carried[:moved]:
        place.prepend(each)


def delay_waits(rewriter: Rewriter) -> None:
    # The last one first: a result that the user waits for has the trace's wait before that one.
    for wait in reversed([node for node in rewriter.graph.nodes if is_wait(node)]):
        _delay(wait, rewriter.options)
