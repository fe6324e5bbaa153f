"""Cases of the ID model whose answers are known: first the structure, then the kernel's values."""

import re

import pytest
import torch
import torch.nn.functional as F
from by_hand import Trial, extents, loops_map

GRAPHS = ["exact", "almost_exact", "almost_exact_split", "broadcast", "permissive"]


@pytest.fixture
def f(device):
    return Trial(device)


def graphs_that_map(f, a, b):
    return [kind for kind in GRAPHS if f.graph(kind).mapped(a, b)]


def promoted_extent(f, axis):
    """The extent of the loop that the ID runs in."""
    return int(re.search(rf"\b{axis.name}\b[^}}]*}} runs over \w+{{(\d+)}}", f.promotion())[1])


def for_loops(f):
    return [int(bound) for bound in re.findall(r"for \(Index \w+ = 0; \w+ < (\d+)", f.source())]


# ---- Terms


def test_a_reshape_splits_the_outermost_part_off_first(f):
    y = f.random(60).reshape(3, 4, 5)
    assert re.findall(r"outer split by (\d+)", repr(y)) == ["3", "4"]
    assert (extents(y.root), extents(y.logical)) == ([60], [3, 4, 5])
    f.output(y)
    f.check(lambda x: x.reshape(3, 4, 5))


def test_an_expanded_broadcast_is_real_to_reshapes_reductions_and_stores(f):
    wide = f.random(3, 1).expand(3, 4)
    for value in (wide, wide.reshape(12), wide.sum(1)):
        f.output(value)
    assert wide.logical[1].name.startswith("i")
    f.check(lambda x: (x.expand(3, 4), x.expand(3, 4).reshape(12), x.expand(3, 4).sum(1)))


# ---- Graphs


def test_which_graphs_map_what(f):
    a, b = f.random(5, 1).clone(), f.random(5, 4)
    c = a + b
    out = f.output(c)
    assert graphs_that_map(f, a.logical[0], c.logical[0]) == GRAPHS
    assert graphs_that_map(f, a.logical[1], c.logical[1]) == ["broadcast", "permissive"]
    a.merge(0, 1)
    assert {"almost_exact", "permissive"} <= set(graphs_that_map(f, a.loop[0], a.logical[0]))
    assert not f.graph("exact").mapped(a.loop[0], a.logical[0])
    assert not f.graph("broadcast").mapped(a.loop[0], a.logical[0])
    out.split(1, 1)
    assert f.graph("almost_exact").mapped(out.loop[1], out.logical[1])
    assert not f.graph("exact").mapped(out.loop[1], out.logical[1])
    f.check(lambda a, b: a + b)


def test_the_loop_graph_has_only_what_is_inlined(f):
    a = f.random(6, 4).sin()
    out = f.output(a)
    for tensor in (a, out):
        tensor.split(0, 2)
    a.inline_at(1)
    loop = f.graph("loop")
    assert [loop.mapped(x, y) for x, y in zip(a.loop, out.loop)] == [True, False, False]
    assert not loop.mapped(a.logical[0], out.logical[0])
    f.check(torch.sin)


def test_mappings_spread_forward_through_equal_transforms_only(f):
    x = f.random(12)
    a, b, c, d = (f.output(x) for _ in range(4))
    a.split(0, 4), b.split(0, 4), c.split(0, 3), d.split(0, 3, outer=True)
    assert loops_map(f.graph(), a, b)
    assert extents(a.loop) == extents(d.loop)  # equal extents prove nothing
    assert not any(f.graph().mapped(a.loop[i], t.loop[i]) for t in (c, d) for i in (0, 1))
    f.check(lambda x: (x,) * 4)


@pytest.mark.parametrize(("size", "mapped"), [(7, False), (8, True)])
def test_backward_a_split_needs_equal_inputs(f, size, mapped):
    a, b = f.output(f.random(size)).split(0, 4), f.output(f.random(8)).split(0, 4)
    graph = f.graph()
    for pair in zip(a.loop, b.loop):
        graph.map(*pair)
    assert graph.mapped(a.logical[0], b.logical[0]) == mapped
    f.check(lambda a, b: (a, b))


@pytest.mark.parametrize(("shape", "mapped"), [((3, 2), False), ((2, 3), True)])
def test_backward_a_merge_needs_one_equal_pair(f, shape, mapped):
    a, b = f.random(2, 3), f.random(*shape)
    f.output(a.reshape(6) + b.reshape(6))
    assert [f.graph().mapped(*pair) for pair in zip(a.logical, b.logical)] == [mapped] * 2
    f.inline_most()
    f.check(lambda a, b: a.reshape(6) + b.reshape(6))


@pytest.mark.parametrize(("swizzle", "mapped"), [("swizzle", False), ("swizzle2d", True)])
def test_only_a_swizzle_of_loops_maps_its_inputs_with_its_outputs(f, swizzle, mapped):
    a = f.random(5, 4).sin()
    out = getattr(f.output(a), swizzle)(0, 1)
    assert f.graph().mapped(out.loop[1], out.logical[1]) == mapped
    f.check(torch.sin)
    f.schedule_loop_domains_like(out)
    f.inline_most()
    assert "swizzle" in repr(a)
    assert a.inline_position == 2
    f.check(torch.sin)


def test_a_self_mapped_tensor_is_not_inlined(f):
    y = f.random(4, 4).sin()
    f.output(y + y.transpose(0, 1))
    assert f.graph().mapped(*y.logical)
    f.inline_most()
    assert y.inline_position == 0
    f.check(lambda x: x.sin() + x.sin().t())


def test_groups_definitions_and_uses_print_in_a_stable_form(f):
    f.output(f.random(8)).split(0, 4)
    assert repr(f.graph()) == (
        "g0 = {i0 i1}\n    into split by 4: g0 -> g2, g3\n"
        "g2 = {i2}\n    from split by 4: g0 -> g2, g3\n"
        "g3 = {i3}\n    from split by 4: g0 -> g2, g3\n"
    )
    f.check(lambda x: x)


def test_padded_broadcasts_keep_two_groups(f):
    y = f.random(1, 1).pad([1, 1, 1, 1])
    f.output(y)
    assert graphs_that_map(f, *y.logical) == []
    f.inline_most()
    f.check(lambda x: F.pad(x, [1, 1, 1, 1]))


@pytest.mark.parametrize("joined", [False, True])
def test_two_slices_share_only_what_neither_touches(f, joined):
    x = f.random(4, 10)
    a, b = x[:, :5], x[:, 5:]
    for value in [a + b] if joined else [a, b]:
        f.output(value)
    assert [f.graph().mapped(*pair) for pair in zip(a.logical, b.logical)] == [True, joined]
    f.inline_most()
    f.check(lambda x: x[:, :5] + x[:, 5:] if joined else (x[:, :5], x[:, 5:]))


def test_a_loop_group_has_one_parallel_type(f):
    a = f.random(32).sin()
    out = f.output(a)
    a.inline_at(1).parallelize(0, "thread_x")
    assert f.promotion() == "{i1 i2} runs over i1{32}@thread_x\n"
    assert for_loops(f) == []
    f.check(torch.sin)
    out.parallelize(0, "block_x")
    with pytest.raises(ValueError, match=r"two parallel types: axis 0 of T1.*axis 0 of T2"):
        f.source()


# ---- Loop promotion


def broadcast_sum(f):
    a = f.random(6, 1).clone()
    c = a + f.random(6, 10)
    return a, c, f.output(c)


def test_with_nothing_inlined_each_id_is_its_own_promotion(f):
    broadcast_sum(f)
    assert all(re.match(r"{(\w+)} runs over \1{", line) for line in f.promotion().splitlines())
    f.check(torch.add)


def test_a_fully_inlined_broadcast_is_promoted_to_the_axis_that_it_meets(f):
    a, _, _ = broadcast_sum(f)
    f.inline_most()
    assert promoted_extent(f, a.loop[1]) == 10
    assert for_loops(f) == [6, 10]
    f.check(torch.add)


@pytest.mark.parametrize("position", [1, 2, 3])
def test_promotion_reaches_what_is_only_partly_inlined(f, position):
    a, c, out = broadcast_sum(f)
    for tensor in (a, c, out):
        tensor.merge(0, 1).split(0, 4).split(0, 2, outer=True)
    c.inline_at(position), a.inline_at(position)
    assert extents(a.loop) == [2, 1, 4]
    assert [promoted_extent(f, axis) for axis in a.loop] == [2, 8, 4]
    f.check(torch.add)


def test_two_broadcasts_are_promoted_to_a_loop_that_neither_has(f):
    a, b = f.random(5, 1).clone(), f.random(1, 7).clone()
    f.output(a * b)
    for tensor in f.tensors:
        tensor.merge(0, 1).split(0, 8).parallelize(0, "block_x").parallelize(1, "thread_x")
    f.inline_most()
    assert [promoted_extent(f, tensor.loop[0]) for tensor in (a, b)] == [5, 5]
    f.check(torch.mul)


def test_a_producer_without_the_broadcast_axis_is_forwarded(f):
    a = f.random(6).sin()
    f.output(a[:, None] + f.random(6, 10))
    for tensor in f.tensors:
        if tensor is not a:
            tensor.merge(0, 1)
        tensor.split(0, 8)
    f.inline_most()
    assert a.inline_position == 2
    assert promoted_extent(f, a.loop[0]) == 8
    f.check(lambda a, b: a.sin()[:, None] + b)


def test_a_group_made_only_of_broadcasts_is_not_promoted(f):
    a, c, out = broadcast_sum(f)
    for tensor in (a, c, out):
        tensor.split(1, 1, outer=True).reorder(1, 0, 2)
    c.inline_at(2), a.inline_at(2)
    last = a.loop[2].name
    assert last.startswith("b") and f"{{{last}}} runs over {last}{{1}}" in f.promotion()
    assert for_loops(f) == [6, 10, 10]  # the rows, the sum and the store: none for the copy
    f.check(torch.add)


def test_a_loop_of_extent_one_has_index_zero_and_no_for(f):
    f.output(f.random(1, 8)).split(1, 8).split(0, 4)
    assert for_loops(f) == [8]
    f.check(lambda x: x)


# ---- Indices and predicates


def test_a_flat_kernel_has_no_division_left(f):
    out = f.output(f.random(3, 5, 7).sin())
    out.merge(0, 1).merge(0, 1).split(0, 32).parallelize(0, "block_x").parallelize(1, "thread_x")
    f.schedule_loop_domains_like(out)
    f.inline_most()
    assert not re.search(r"[/%]", f.source())
    f.check(torch.sin)


@pytest.mark.parametrize("cached", [False, True])
def test_rotate_half_makes_a_cycle_that_indices_do_not_follow(f, cached):
    x = f.random(4, 16)
    out = f.output(x + f.cat([-x[:, 8:], x[:, :8]], 1))
    assert f.graph().mapped(x.logical[1], out.logical[1])
    if cached:
        x.cache("shared")
    for tensor in f.tensors:
        tensor.parallelize(0, "block_x")
    out.parallelize(1, "thread_x")
    f.inline_most()
    f.check(lambda x: x + torch.cat([-x[:, 8:], x[:, :8]], 1))


def test_a_split_that_does_not_divide_visits_no_element_twice(f):
    total = f.random(3, 6).sum(keepdim=True)
    f.output(total)
    total.split(1, 4).merge(0, 1).merge(0, 1)
    assert extents(total.loop) == [24]
    assert re.search(r"< 6\b", f.source())
    f.check(lambda x: x.sum((0, 1), keepdim=True))


def test_unswitch_chooses_a_body_without_predicates(f):
    out = f.output(f.random(100).sin())
    out.split(0, 8).split(0, 1).parallelize(0, "thread_x").parallelize(1, "unswitch")
    f.schedule_loop_domains_like(out)
    f.inline_most()
    whole, partial = f.source().split("} else {")
    assert whole.count("if (") == 1 and "?" not in whole
    assert "if (" in partial
    f.check(torch.sin)


def test_an_unswitch_predicate_does_not_test_only_the_last_iteration(f):
    """Rows of 6 are padded to 8, so the last of the tile [5, 10) is inside, but 6 and 7 are not."""
    total = f.random(5, 6).sum(keepdim=True)
    f.output(total)
    total.split(1, 4).merge(1, 2).merge(0, 1).split(0, 5).parallelize(1, "unswitch")
    assert extents(total.loop) == [8, 5]
    f.check(lambda x: x.sum((0, 1), keepdim=True))
