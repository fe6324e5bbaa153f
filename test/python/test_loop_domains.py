"""Loop domains that are set, inlining, and the split-split rule: structure first, then values."""

import pytest
import torch
from by_hand import Trial, extents, loops_map


@pytest.fixture
def f(device):
    return Trial(device)


def transforms(tensor, kind=""):
    return sum(" -> " in line and kind in line for line in repr(tensor).splitlines())


# ---- Setting and inlining


def test_a_domain_that_misses_or_repeats_an_axis_is_refused(f):
    y = f.random(6, 4).sin()
    f.output(y)
    rows, columns = y.logical
    outer, inner = y.split(0, 2).loop[:2]
    for domain, complaint in [
        ([rows], f"misses .*{columns.name}"),
        ([outer, columns], f"misses .*{inner.name}"),
        ([rows, rows, columns], f"repeats .*{rows.name}"),
        ([rows, outer, inner, columns], "repeats"),
        ([rows, f.tensors[-1].logical[1]], "is not an axis of T1"),
    ]:
        with pytest.raises(ValueError, match=rf"set_loop_domain\(T1\).*{complaint}"):
            y.set_loop_domain(domain)
    y.set_loop_domain([inner, columns, outer])
    f.check(torch.sin)


def test_a_slice_cannot_loop_over_its_source(f):
    y = f.random(8)[2:]
    with pytest.raises(ValueError, match="does not cover"):
        y.set_loop_domain(y.root)


def test_a_transpose_limits_inlining(f):
    def formula(x):
        return x.sin().cos().transpose(1, 2).exp().tan()

    f.output(formula(f.random(2, 3, 4)))
    f.inline_most()
    assert [tensor.inline_position for tensor in f.tensors[:4]] == [3, 1, 3, 3]
    results = f.run(*f.examples)
    torch.testing.assert_close(results[0], formula(*f.examples), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("kind", "position"), [("serial", 3), ("unroll", 2)])
def test_a_loop_domain_may_undo_a_reshape(f, kind, position):
    a = f.random(3, 20).sin()
    view = a.reshape(3, 4, 5)
    f.output(view.cos())
    view.set_loop_domain(view.root)
    f.schedule_loop_domains_like(view)
    for tensor in f.tensors:
        assert extents(tensor.loop) == [3, 20]
        tensor.split(-1, 4)
    view.parallelize(-1, kind)
    f.inline_most()
    assert a.inline_position == position
    f.check(lambda x: x.sin().reshape(3, 4, 5).cos())


def test_a_producer_may_have_its_consumers_axis_as_an_extra_id(f):
    a = f.random(7).sin()
    wide = a[:, None]
    out = f.output(wide + f.random(7, 11))
    for tensor in (a, wide):
        tensor.set_loop_domain([tensor.logical[0], tensor.extra_id(out.logical[1])])
    for tensor in f.tensors:
        tensor.merge(0, 1).split(0, 32)
    assert loops_map(f.graph(), out, *f.tensors)
    a.inline_at(2)
    f.inline_most()
    assert a.inline_position == 2
    out.parallelize(0, "block_x").parallelize(1, "thread_x")
    f.check(lambda a, b: a.sin()[:, None] + b)


def test_ids_that_descend_only_from_an_extra_one_are_in_the_graphs(f):
    a = f.random(7).sin()
    out = f.output(a[:, None] + f.random(7, 12)).split(1, 4)
    a.set_loop_domain([a.logical[0], a.extra_id(out.logical[1])]).split(1, 4)
    assert loops_map(f.graph(), a, out)
    f.check(lambda a, b: a.sin()[:, None] + b)


def test_inlining_stops_at_a_reduced_axis(f):
    total = f.random(4, 6).sum(1, keepdim=True)
    f.output(total)
    f.inline_most()
    assert total.inline_position == 1
    with pytest.raises(ValueError, match=r"inline_at\(T1, 2\): axis 1, r.*reduced"):
        total.inline_at(2)
    f.check(lambda x: x.sum(1, keepdim=True))


@pytest.mark.parametrize("kind", ["vectorize", "unroll"])
def test_inlining_stops_at_a_vectorized_or_unrolled_axis(f, kind):
    a = f.random(6, 4).clone().parallelize(1, kind)
    f.output(a.sin())
    f.inline_most()
    assert a.inline_position == 1
    assert ("loadVector<4>" in f.source()) == (kind == "vectorize")
    with pytest.raises(ValueError, match=r"inline_at\(T1, 2\): axis 1.*vectorized or unrolled"):
        a.inline_at(2)
    f.check(torch.sin)


def test_inlining_stops_at_an_axis_that_persists_across_a_reduction(f):
    e = f.random(4, 6).exp()
    f.output(e / e.sum(1, keepdim=True))
    f.inline_most()
    assert e.inline_position == 1
    with pytest.raises(ValueError, match=r"inline_at\(T1, 2\): axis 1.*must persist"):
        e.inline_at(2)
    f.check(lambda x: x.softmax(1))


def test_missing_transforms_are_replayed_forward_and_backward(f):
    before = f.random(6, 10).sin()
    view = before.reshape(4, 15)
    after = view.cos()
    f.output(after)
    f.schedule_loop_domains_like(before.split(1, 4))
    assert loops_map(f.graph(), *f.tensors)
    assert transforms(view) == 3  # it reuses the two of its reshape
    assert transforms(after) == 3
    f.inline_most()
    assert [tensor.inline_position for tensor in (before, view, after)] == [3, 3, 3]
    f.check(lambda x: x.sin().reshape(4, 15).cos())


def test_update_loop_domain_only_keeps_what_is_scheduled(f):
    a = f.random(6, 8).sin()
    out = f.output(a.sum(1, keepdim=True))
    a.split(1, 4).parallelize(2, "unroll")
    kept = a.loop[1:]
    f.schedule_loop_domains_like(out.split(0, 4).loop[:2], [a], update_loop_domain_only=True)
    assert extents(a.loop) == [2, 4, 2, 4]
    assert a.loop[2:] == kept
    f.check(lambda x: x.sin().sum(1, keepdim=True))


# ---- The split-split rule


def follow(f, reference, graph):
    f.schedule_loop_domains_like(reference, update_loop_domain_only=True, graph=graph)
    assert loops_map(f.graph("almost_exact_split"), reference, *f.tensors)
    f.inline_most()
    assert all(tensor.inline_position == len(reference.loop) for tensor in f.tensors[:-1])


@pytest.mark.parametrize("case", [1, 2, 3])
def test_a_reshape_needs_no_split_that_equals_its_own(f, case):
    x = f.random(60)
    copy = x.clone()
    view = copy.reshape(3, 4, 5)
    out = f.output(view)
    x.split(0, 5).split(0, 4)
    if case >= 2:
        x.merge(1, 2)
    if case == 3:
        copy.split(0, 5)
    follow(f, x, f.graph("almost_exact_split"))
    assert (transforms(view, "split"), transforms(out, "split")) == (2, 0)
    assert transforms(copy, "split") <= 2
    f.check(lambda x: x.reshape(3, 4, 5))


def graph_with(f, pairs, by_hand):
    if not by_hand:
        graph = f.graph("almost_exact_split")
        assert all(graph.mapped(*pair) for pair in pairs)
        return graph
    exact = f.graph()
    graph = exact.copy()
    for pair in pairs:
        graph.map(*pair)
    assert not any(exact.mapped(*pair) for pair in pairs[1:])
    return graph


@pytest.mark.parametrize("by_hand", [True, False])
def test_merging_then_splitting_equals_splitting(f, by_hand):
    x = f.random(6, 5)
    view = x.clone().reshape(30)
    f.output(view.clone())
    x.split(0, 2, outer=True)
    view.split(0, 2, outer=True).split(1, 3, outer=True)
    follow(f, x, graph_with(f, list(zip(x.loop, view.loop)), by_hand))
    assert transforms(view, "split") == 2
    f.check(lambda x: x.reshape(30))


@pytest.mark.parametrize("by_hand", [True, False])
def test_a_reshape_and_its_undoing_cancel(f, by_hand):
    x = f.random(60)
    view = x.reshape(6, 10)
    flat = view.clone().reshape(60)
    f.output(flat)
    x.split(0, 2, outer=True).split(1, 3, outer=True)
    view.split(0, 2, outer=True)
    pairs = [*zip(x.loop, view.loop), (x.logical[0], flat.logical[0])]
    follow(f, x, graph_with(f, pairs, by_hand))
    assert transforms(view, "split") == 2
    f.check(lambda x: x)


def two_schedules(f, shape, first, second):
    """Which loops of two schedules of one tensor the rules map."""
    a = f.random(*shape).sin()
    out = f.output(a)
    first(a), second(out)
    assert extents(a.loop) == extents(out.loop)
    graph = f.graph("almost_exact_split")
    mapped = list(map(graph.mapped, a.loop, out.loop))
    f.inline_most()
    assert a.inline_position == [*mapped, False].index(False)
    f.check(torch.sin)
    return mapped


@pytest.mark.parametrize("size", [60, 47, 7])
def test_inner_factors_need_not_divide(f, size):
    mapped = two_schedules(
        f, [size], lambda t: t.split(0, 20).split(1, 5), lambda t: t.split(0, 5).split(0, 4)
    )
    assert all(mapped)


def test_an_outer_split_takes_part_only_if_it_divides(f):
    x = f.random(4)
    a = f.output(x).split(0, 4).split(1, 2)
    b = f.output(x).split(0, 3, outer=True).split(0, 2)
    c = f.output(x).split(0, 2, outer=True).split(0, 2)
    assert [extents(t.loop) for t in (a, b, c)] == [[1, 2, 2], [2, 2, 2], [1, 2, 2]]
    graph = f.graph("almost_exact_split")
    assert not any(map(graph.mapped, a.loop, b.loop))
    assert loops_map(graph, a, c)
    f.check(lambda x: (x,) * 3)


def test_equal_extents_from_unequal_splits_are_not_mapped(f):
    mapped = two_schedules(
        f, [6], lambda t: t.split(0, 3).split(1, 2), lambda t: t.split(0, 2).split(0, 2)
    )
    assert not any(mapped)


def test_a_split_that_divides_and_its_merge_cancel(f):
    assert all(two_schedules(f, [12], lambda t: t.split(0, 4).merge(0, 1), lambda t: t))


@pytest.mark.parametrize(
    ("shape", "first", "second"),
    [
        ([5, 6], lambda t: t.merge(0, 1).split(0, 2), lambda t: t.split(1, 2).merge(0, 1)),
        (
            [6, 5],
            lambda t: t.merge(0, 1).split(0, 2, outer=True),
            lambda t: t.split(0, 2, outer=True).merge(1, 2),
        ),
    ],
)
def test_a_merge_and_a_split_commute_if_the_factor_divides(f, shape, first, second):
    assert all(two_schedules(f, shape, first, second))


def test_a_merge_and_a_split_do_not_commute_otherwise(f):
    a = f.random(6, 5).sin().merge(0, 1).split(0, 2)
    out = f.output(a).split(1, 2).merge(0, 1)
    assert not any(map(f.graph("almost_exact_split").mapped, a.loop, out.loop))
    f.inline_most()
    f.check(torch.sin)
