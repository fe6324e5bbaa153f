"""Merges the backward matmuls of linear layers that share an input, as queries, keys and values do.

    dx = g1 @ w1 + g2 @ w2          becomes   cat(g) @ cat(w)
    dw1, dw2 = g1.T @ x, g2.T @ x   becomes   the rows of cat(g).T @ x, if they are small

That spares writing and reading each term, and fills the GPU better. It is done where the weights
are cast, as under autocast, so that putting them side by side costs nothing. Not in float16, in
which the sum could overflow where no term does.
"""

from collections import defaultdict
from collections.abc import Hashable
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.fx import Node

from torch_fuser._fx.graph.buffers import has_effects
from torch_fuser._fx.graph.fusibility import is_fusible, refusal
from torch_fuser._fx.graph.nodes import (
    RESHAPES,
    aten,
    base_of,
    has_order,
    is_tensor,
    is_view,
    numel,
    readers,
    value,
)
from torch_fuser._fx.graph.rewrite import CASTS, Rewriter
from torch_fuser._fx.optimize.unaligned import ALIGNMENT
from torch_fuser._options import Options

MATMULS = (aten.mm.default, aten.addmm.default)
_MARKS = ("recompute", "ac_graph_id", "partitioner_tag")
_FILLING = 1 << 21  # elements of a result that gives each multiprocessor a tile
_WIDEST = 16  # times what is saved. Wider gradients, as of logits, had better be made in place.
_MOST_MERGED = 4  # so that few gradients wait for the last


def _is_contiguous(node: Node) -> bool:
    return is_tensor(node) and has_order(value(node), list(range(value(node).dim())))


def _is_cast_weight(weight: Node, options: Options) -> bool:
    """Of one call of one layer."""
    return (
        weight.target in CASTS
        and weight.all_input_nodes[0].op == "placeholder"
        and value(weight).dtype == torch.bfloat16
        and is_fusible(weight, options)
        and _is_contiguous(weight)
        and all(type(size) is int and size and not size % ALIGNMENT for size in value(weight).shape)
        and [reader.target in MATMULS for reader in readers(weight)] == [True, True]
    )


def _passes_on(user: Node, term: Node) -> bool:
    """Whether it keeps each element in its place, and at most adds another to it."""
    if user.target is aten.add.Tensor:
        terms = user.all_input_nodes
        kinds = {str((value(x).dtype, value(x).shape)) for x in terms if _is_contiguous(x)}
        is_plain = len(terms) == 2 and all(map(_is_contiguous, terms)) and not user.kwargs
        return is_plain and len(kinds) == 1
    keeps = user.target in (*RESHAPES, *CASTS) and value(user).device == value(term).device
    return keeps and value(user).dtype in (torch.bfloat16, torch.float32) and _is_contiguous(user)


def _total_of(term: Node) -> Node:
    while len(term.users) == 1 and _passes_on(next(iter(term.users)), term):
        (term,) = term.users
    return term


def _drop_term(term: Node) -> None:
    chain = [term]
    while chain[-1].target is not aten.add.Tensor:
        chain += chain[-1].users
    (other,) = (each for each in chain[-1].all_input_nodes if each is not chain[-2])
    chain[-1].replace_all_uses_with(other)
    for node in reversed(chain):
        term.graph.erase_node(node)


def _width(product: Node) -> int:
    return int(value(product.args[1]).shape[0])


def _is_free_to_place(gradient: Node, options: Options) -> bool:
    """Whether a kernel stores it for matmuls alone, and so can store it anywhere."""
    source = base_of(gradient)
    return is_fusible(source, options) and all(
        reader.target in MATMULS or is_fusible(reader, options) for reader in readers(source)
    )


def _weight_gradient(product: Node) -> Node | None:
    views = (user for user in product.all_input_nodes[0].users if user.target is aten.t.default)
    found = [u for t in views for u in t.users if u.target is aten.mm.default and u.args[0] is t]
    return found[0] if len(found) == 1 else None


def _join_weights(weights: list[Tensor]) -> Tensor:
    return torch.cat([weight.to(torch.bfloat16) for weight in weights])


def _rows(matrix: Tensor, ends: list[int]) -> list[Tensor]:
    return [matrix[start:end] for start, end in pairwise([0, *ends])]


def _copied_rows_of_product(a: Tensor, b: Tensor, ends: list[int]) -> list[Tensor]:
    return [part.clone() for part in _rows(a @ b, ends)]


def _sum_of(product: Node, options: Options) -> Hashable:
    """Equal for the products that one matmul can stand for. None if it must stay."""
    weight = product.all_input_nodes[-1]
    if refusal(product, options) or is_fusible(product, options):
        return None
    if not (product.users and _is_cast_weight(weight, options)):
        return None
    marks = (node.meta.get(key) for node in (product, weight) for key in _MARKS)
    return _total_of(product), str(value(product).shape), *marks


def _pays(products: list[Node], options: Options) -> bool:
    """Each term that goes saves as many bytes as a copy of so many columns costs."""
    copied = (each for each in products if not _is_free_to_place(each.all_input_nodes[0], options))
    saved = (len(products) - 1) * value(products[0]).shape[1]
    is_felt = sum(map(_width, products)) <= _WIDEST * saved
    return bool(is_felt and sum(map(_width, copied)) <= saved)


def _waiting(products: list[Node], gradients: list[Node]) -> list[Node] | None:
    """The weights' gradients, and what follows them, that must wait for the last product.

    None if more than views and casts would have to.
    """
    node, found = min(gradients + products), dict[Node, None]()
    while node is not products[-1]:
        follows = any(source in found for source in node.all_input_nodes)
        if has_effects(node) or (follows and not (is_view(node) or node.target in CASTS)):
            return None
        if follows or node in gradients:
            found[node] = None
        node = node.next
    is_needed = any(source in found for source in products[-1].all_input_nodes)
    return None if is_needed or {*gradients} & {*products} else list(found)


def _place_weights(rewriter: Rewriter, casts: list[Node], ends: list[int]) -> Node:
    whole: Node = rewriter.call(min(casts), _join_weights, [each.args[0] for each in casts])
    for cast, rows in zip(casts, rewriter.call(min(casts), _rows, whole, ends)):
        cast.replace_all_uses_with(rows)
    return whole


def _read_joined(
    rewriter: Rewriter, joined: Node, gradients: list[Node | None], ends: list[int]
) -> None:
    """So that the gradients of the layers' results are stored only once."""
    found = [*filter(None, gradients)]
    first = min(found)
    transposed, x = rewriter.call(first, torch.t, joined), first.args[1]
    if all(each and each.args[1] is x and numel(value(each)) < _FILLING for each in gradients):
        results = rewriter.call(first, _copied_rows_of_product, transposed, x, ends)
        for each, result in zip(found, results):
            each.replace_all_uses_with(result)
        return
    for gradient, rows in zip(gradients, rewriter.call(first, _rows, transposed, ends)):
        if gradient:
            gradient.update_arg(0, rows)


def _merge(rewriter: Rewriter, products: list[Node]) -> None:
    last, gradients = products[-1], [*map(_weight_gradient, products)]
    if (waiting := _waiting(products, [*filter(None, gradients)])) is None:
        return
    ends = list(accumulate(map(_width, products)))
    weight = _place_weights(rewriter, [each.all_input_nodes[-1] for each in products], ends)
    joined = rewriter.call(last, torch.cat, [each.args[0] for each in products], 1)
    for node in waiting:
        last.prepend(node)
    if any(gradients):
        _read_joined(rewriter, joined, gradients, ends)
    last.replace_all_uses_with(rewriter.call(last, torch.mm, joined, weight))
    rewriter.graph.erase_node(last)
    for product in products[:-1]:
        _drop_term(product)


def merge_backward_matmuls(rewriter: Rewriter) -> None:
    options, terms = rewriter.options, defaultdict(list)
    if options.eager_rounding or options.keeps_autograd:
        return
    for node in rewriter.graph.find_nodes(op="call_function", target=aten.mm.default):
        terms[_sum_of(node, options)].append(node)
    terms.pop(None, None)
    for candidates in terms.values():
        # An earlier merge may have taken a weight or a product.
        products = sorted(each for each in candidates if _sum_of(each, options))
        if 1 < len(products) <= _MOST_MERGED and _pays(products, options):
            _merge(rewriter, products)
