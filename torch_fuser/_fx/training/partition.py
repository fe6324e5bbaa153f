"""Splits the joint graph into forward and backward, saving the values that cost the least traffic.

A saved value is read once by backward, and written once unless forward stores it anyway. Anything
that fuses can be computed again for nothing. The cheapest choice is a minimum cut.
"""

import functools
import math
import operator
from collections.abc import Callable, Container
from typing import Any

import torch
from torch._functorch import partitioners
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from torch_fuser._fx.graph.buffers import has_effects, is_higher_order
from torch_fuser._fx.graph.fusibility import family_of, is_fusible, is_reduction
from torch_fuser._fx.graph.nodes import (
    COSTLY_OPS,
    SYMBOLIC,
    aten,
    base_of,
    byte_size,
    is_random,
    is_tensor,
    is_view,
    numel,
    readers,
    repeats_rows,
    shrinks,
    tensors_of,
    value,
)
from torch_fuser._fx.graph.rewrite import erase_unused
from torch_fuser._fx.training.min_cut import cheapest_cut
from torch_fuser._fx.training.rounding import mark_rounding
from torch_fuser._fx.training.saved import protect_saved
from torch_fuser._options import Options, short_name

# The cost of saving a byte. The small steps break ties in favour of less memory.
_HELD_BY_CALLER, _STORED_ANYWAY, _STORED_FOR_BACKWARD = 100, 101, 200
_CHECKPOINTED = 10**9
_FEW_OPS = 24
_BROADCAST_FACTOR = 4
# Higher-order ops that are to the partition what any extern kernel is.
_PLAIN_CALLS = (
    *("auto_functionalized", "auto_functionalized_v2", "triton_kernel_wrapper_functional"),
    *("flex_attention", "flex_attention_backward"),
)
_ASSERTIONS = (aten._assert_scalar, aten._assert_async, aten.sym_constrain_range_for_size)


def _ancestors(nodes: Any, boundary: Any = ()) -> dict[Node, None]:
    found: dict[Node, None] = {}
    pending = [node for node in nodes if isinstance(node, Node)]
    while pending:
        node = pending.pop()
        if node not in found:
            found[node] = None
            pending += [] if node in boundary else node.all_input_nodes
    return found


def _is_broadcast(node: Node) -> bool:
    results = [tensor for reader in readers(node) for tensor in tensors_of(reader)]
    return any(numel(result) >= _BROADCAST_FACTOR * numel(value(node)) for result in results)


class _Chooser:
    def __init__(self, graph: Graph, forward_count: int, options: Options) -> None:
        output = graph.output_node()
        results = torch.utils._pytree.arg_tree_leaves(*output.args)
        self.graph, self.gradients = graph, results[forward_count:]
        writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
        self.returned = {base_of(n) for n in results[:forward_count] if isinstance(n, Node)}
        self.forward = _ancestors([*results[:forward_count], *writes])
        self.fusible = {node for node in graph.nodes if is_fusible(node, options)}
        self.backward: set[Node] = set()
        self.costly: set[Node] = set()
        # How many library calls come before a value, on the longest path. -1 is no data at all.
        self.depth: dict[Node, int] = {}
        for node in graph.nodes:
            sources = node.all_input_nodes
            if partitioners._is_tangent(node) or any(s in self.backward for s in sources):
                self.backward.add(node)
            depth = max((self.depth[source] for source in sources), default=-1)
            is_call = node not in self.fusible and not is_view(node)
            is_call = is_call and node.target is not operator.getitem
            if not tensors_of(node) or (is_random(node) and not sources):
                depth, is_call = -1, False
            self.depth[node] = depth + is_call
            if short_name(node.target) in COSTLY_OPS or any(s in self.costly for s in sources):
                self.costly.update([node] if node in self.fusible else [])
        self.matched = self._matched_reductions()

    def _matched_reductions(self) -> set[Node]:
        """Forward's sums and scans on which a test for equality in backward depends.

        That is how backward finds where a maximum was. Another kernel may add in another order, and
        then no element would match.
        """
        tests = self.graph.find_nodes(op="call_function", target=aten.eq.Tensor)
        ends = {
            n for n in self.graph.nodes if is_reduction(n) or not (n in self.fusible or is_view(n))
        }
        sources = _ancestors([test for test in tests if test not in self.forward], ends)
        return {
            node
            for node in sources
            if is_reduction(node)
            and node in self.forward
            and any(x.is_floating_point() for x in tensors_of(node))
        }

    def saved_values(self) -> list[Node]:
        in_backward, gradients = _ancestors(self.gradients), set(self.gradients)
        needed = [
            node
            for node in self.graph.nodes
            if node in in_backward
            and node not in self.backward
            and (node in gradients or any(user in self.backward for user in node.users))
        ]
        fixed = {node for node in in_backward if not self._can_recompute(node)}
        candidates = _ancestors(needed, fixed)
        costs = {node: self._cost(node) for node in self.graph.nodes if node in candidates}
        # A factory has no producers, yet backward can make it again.
        for node in list(costs):
            if node not in fixed and not any(source in costs for source in node.all_input_nodes):
                del costs[node]

        def producers(node: Node) -> list[Node]:
            return [] if node in fixed else [s for s in node.all_input_nodes if s in costs]

        cut = cheapest_cut(costs, producers, [node for node in needed if node in costs])
        saved: list[Node] = []
        for node in cut:
            while is_view(node):  # backward takes the view again, from its base and its sizes
                node, *sizes = node.all_input_nodes
                saved += sizes
            saved.append(node)
        return list(dict.fromkeys(saved))

    def spare_reads(self, saved: list[Node]) -> list[Node]:
        """Has fused readers compute a saved value again, if it comes from just one other.

        In conv(relu(batch_norm(x))), both x and the activation are saved. The kernel for the
        gradients of relu and batch_norm reads x anyway, and so need not read the activation.
        """
        known = dict.fromkeys(saved)
        for node in saved:
            users = [user for user in node.users if user in self.backward and user in self.fusible]
            users = [user for user in users if not is_view(user)]
            leaves = self._leaves(node, known) if users else []
            large = [leaf for leaf in leaves if 4 * byte_size(leaf) >= byte_size(node)]
            if len(large) == 1 and large[0] in known and byte_size(large[0]) <= byte_size(node):
                with self.graph.inserting_after(node):
                    again = self.graph.node_copy(node)
                again.meta["rounded"] = True
                for user in users:
                    user.replace_input_with(node, again)
                known.update(dict.fromkeys(leaves))
        return list(known)

    def _leaves(self, node: Node, saved: Container[Node]) -> list[Node]:
        """The saved values and inputs from which a few pointwise ops give the node, if they do."""
        leaves, inner = [], [node]
        for current in inner:
            if len(inner) > _FEW_OPS or current not in self.fusible:
                return []
            if not is_tensor(current) or is_reduction(current) or shrinks(current):
                return []
            for source in current.all_input_nodes:
                if source in saved or source.op == "placeholder":
                    leaves.append(source)
                elif source not in inner:
                    inner.append(source)
        return list(dict.fromkeys(leaves))

    def is_stored(self, node: Node) -> bool:
        """Whether forward writes the value to memory even if it is not saved."""
        return (
            node not in self.fusible
            or node in self.returned
            or any(r in self.forward and r not in self.fusible for r in readers(node))
            or self._outlives_a_library_call(node)
        )

    def _outlives_a_library_call(self, node: Node) -> bool:
        """A residual stream does. Computing it again would read every earlier layer's share."""
        depth, size = self.depth[node], byte_size(node)
        if depth < 0 or repeats_rows(node):
            return False
        return any(
            reader in self.forward and self.depth[reader] > depth and byte_size(reader) <= 2 * size
            for reader in readers(node)
            if reader in self.fusible
        )

    def _can_recompute(self, node: Node) -> bool:
        if node.op != "call_function":
            return node.op == "get_attr"
        if node in self.matched or (
            node.target is operator.getitem and node.args[0] in self.matched
        ):
            return False
        if node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE and is_tensor(node):
            return False
        if is_view(node) or node not in self.forward:
            return not (is_random(node) and node.meta.get("partitioner_tag") != "is_backward")
        if isinstance(value(node), SYMBOLIC) or partitioners.must_recompute(node):
            return True
        if node.target is operator.getitem:
            return self._can_recompute(node.all_input_nodes[0])
        if node not in self.fusible or family_of(node.target) in ("scatter", "sort"):
            return False
        if node in self.costly and is_tensor(node) and _is_broadcast(node):
            return False  # RoPE's tables, which a kernel would compute again for every head
        if self.depth[node] < 0:
            return True
        feeds_library = any(
            reader in self.backward and reader not in self.fusible and reader.op != "output"
            for reader in readers(node)
        )
        return not (shrinks(node) or feeds_library or self._outlives_a_library_call(node))

    def _cost(self, node: Node) -> float:
        if isinstance(value(node), torch.SymInt):
            return 1
        if not is_tensor(node):
            return 1 if node.op == "placeholder" else math.inf
        base = base_of(node)
        if base.op == "placeholder" and not base.meta.get("volatile"):
            rate = _HELD_BY_CALLER
        elif base is not node:
            return math.inf
        elif node.op == "placeholder":
            rate = _STORED_FOR_BACKWARD  # it is copied
        elif partitioners.must_recompute(node):
            rate = _CHECKPOINTED
        elif node in self.returned:
            rate = _HELD_BY_CALLER
        else:
            rate = _STORED_ANYWAY if self.is_stored(node) else _STORED_FOR_BACKWARD
        return 2 + rate * min(byte_size(node), byte_size(base))


def _sink_recomputation(backward: Graph) -> None:
    """Moves what backward computes again to just before its first use, to keep its life short."""
    order = {node: position for position, node in enumerate(backward.nodes)}
    placed = set(backward.find_nodes(op="placeholder"))
    of_gradients = set(filter(partitioners._is_tangent, placed))
    for node in order:
        if node.op == "placeholder":
            continue
        stays = has_effects(node) or node.meta.get("partitioner_tag") == "must_be_in_backward"
        if stays or any(source in of_gradients for source in node.all_input_nodes):
            of_gradients.add(node)
            missing = [n for n in _ancestors(node.all_input_nodes, placed) if n not in placed]
            for source in sorted(missing, key=order.__getitem__):
                node.prepend(source)
                source.meta = {**source.meta, "recomputed": True}
            placed.update(missing, [node])


def _is_assertion(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _ASSERTIONS


def _is_ordinary(graph: Graph) -> bool:
    """False for collectives, effect tokens, hooks and the like, which have rules of their own."""
    for node in graph.nodes:
        if node.op == "placeholder":
            is_data = isinstance(value(node), (torch.Tensor, int, *SYMBOLIC))
            if "token" in node.name or not (is_data or value(node) is None):
                return False
        elif node.target is aten.copy_.default:
            if node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward"):
                return False
        elif node.op == "call_function":
            is_nested = isinstance(node.target, torch._ops.HigherOrderOperator)
            if is_nested and not is_higher_order(node, *_PLAIN_CALLS):
                return False
            if has_effects(node) and not _is_assertion(node):
                return False
    return True


def _saved_within_budget(
    graph: Graph, stock_backward: Graph, forward: Container[Node]
) -> list[Node]:
    """What PyTorch's partitioner saves, and the random values that it would draw a second time."""
    names = {node.name for node in stock_backward.find_nodes(op="placeholder")}
    saved = [n for n in graph.nodes if n.name in names and not partitioners._is_tangent(n)]
    for node in graph.nodes:
        if node in forward and is_random(node) and not partitioners.must_recompute(node):
            saved += [node] if is_tensor(node) else filter(is_tensor, node.users)
    return list(dict.fromkeys(saved))


def _partition_ordinary(
    joint: GraphModule, options: Options, count: int, stock: Callable[[], Any]
) -> tuple[GraphModule, GraphModule]:
    graph = joint.graph
    has_budget = torch._functorch.config.activation_memory_budget < 1
    stock_backward = stock()[1].graph if has_budget else None
    partitioners.cleanup_recompute_tags(joint, is_default_partition=False)
    chooser = _Chooser(graph, count, options)
    if stock_backward is None:
        saved = chooser.spare_reads(chooser.saved_values())
    else:
        saved = _saved_within_budget(graph, stock_backward, chooser.forward)
    recomputed = (_ancestors(chooser.gradients, set(saved)).keys() & chooser.forward) - set(saved)
    mark_rounding(graph, recomputed, chooser.is_stored)
    sizes = [node for node in saved if not is_tensor(node)]
    forward, backward = partitioners._extract_fwd_bwd_modules(
        joint, list(filter(is_tensor, saved)), sizes, num_fwd_outputs=count
    )
    for node in backward.graph.nodes:  # forward's assertions have held already
        if _is_assertion(node) and node.meta.get("partitioner_tag") != "is_backward":
            backward.graph.erase_node(node)
    erase_unused(backward.graph, keep_random=False)
    if any(map(is_random, recomputed)):
        forward, backward = partitioners.functionalize_rng_ops(joint, forward, backward, len(sizes))
    _sink_recomputation(backward.graph)
    return forward, backward


def partition(
    joint: GraphModule, inputs: Any, options: Options, **settings: Any
) -> tuple[GraphModule, GraphModule]:
    graph, count = joint.graph, settings["num_fwd_outputs"]
    stock = functools.partial(
        partitioners.min_cut_rematerialization_partition, joint, inputs, **settings
    )
    if _is_ordinary(graph):
        forward, backward = _partition_ordinary(joint, options, count, stock)
    else:
        mark_rounding(graph, set(graph.nodes), lambda _: False)
        # Under a memory budget it would have backward draw other random numbers than forward did.
        budget = {"activation_memory_budget": 1.0} if any(map(is_random, graph.nodes)) else {}
        with torch._functorch.config.patch(budget):
            forward, backward = stock()
    protect_saved(forward.graph, backward.graph, count)
    return forward, backward
