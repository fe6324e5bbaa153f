"""Scatters, with what feeds them."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, random, results_and_gradients, saved_tensors
from declining import allow_declined
from helpers import assert_fused

import torch_fuser


def whole_numbers(*shape, device, dtype=torch.float32):
    """Their sums are exact, in any order."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


@pytest.mark.parametrize("width", [1, 3, 6, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_adds_take_the_widest_vector(dtype, width, device):
    def function(base, index, x):
        return base.index_add(0, index, x * 2)

    base, x = (whole_numbers(rows, width, device=device, dtype=dtype) for rows in (7, 40))
    inputs = [base, torch.randint(7, (40,), device=device), x]
    _, adding = torch_fuser.explain(function, *inputs).kernels
    widest = {6: 2, 16: 16 // dtype.itemsize}.get(width)
    assert (f"storeAddVector<{widest}>" if widest else "storeAdd(") in adding.source
    assert_like_eager(function, inputs)


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_atomic_compiles(dtype, gpu):
    def function(base, index, x):
        sums = [base[:, :n].index_add(0, index, x[:, :n]) for n in (1, 2, 4, 8)]
        return sums, base.index_reduce(0, index, x, "prod"), base.index_reduce(0, index, x, "amax")

    base, x = torch.ones(7, 8, dtype=dtype), torch.ones(40, 8, dtype=dtype)
    report = torch_fuser.explain(function, base, torch.zeros(40).long(), x, gpu=gpu)
    assert not report.unfused
    assert all(kernel.registers for kernel in report.kernels)


@pytest.mark.parametrize("includes_base", [False, True])
@pytest.mark.parametrize("how", ["sum", "prod", "mean", "amax", "amin"])
def test_each_reduction_and_its_gradient(how, includes_base, device):
    def function(base, index, x):
        return base.scatter_reduce(1, index, x, how, include_self=includes_base)

    base, x = random(5, 12, device=device), random(5, 14, device=device)
    assert_like_eager(function, [base, torch.randint(12, (5, 14), device=device), x])


@pytest.mark.parametrize("how", ["amax", "amin"])
def test_nan_wins_a_maximum(how, device):
    base = torch.tensor([0, torch.nan, -torch.nan, 1, -torch.inf, torch.inf], device=device)
    x = torch.tensor([-torch.nan, 5, 5, -5, -torch.inf, torch.inf], device=device)
    index = torch.arange(6, device=device)
    assert_like_eager(lambda base, x: base.scatter_reduce(0, index, x, how), [base, x])


def test_scatters_into_one_tensor_keep_their_order(device):
    def function(x, first, second):
        y = x.index_fill(0, first, 7).index_copy(0, second, x[:3].sin())
        return y.index_put((first[:, None], second), x[0, :3].cos())

    first, second = torch.tensor([[1, -2, 3], [3, 4, 0]], device=device)
    inputs = [random(6, 8, device=device), first, second]
    assert_like_eager(function, inputs)
    with torch.no_grad(), assert_fused(launches=4):  # one copy, and the three
        compiled(function)(*inputs)


def test_one_value_under_a_mask_is_a_choice(device):
    def function(x):
        y = x.sin()
        y[x[:, 0] > 0] = x[0, 0].cos()
        return y

    assert_like_eager(function, [random(9, 4, device=device, grad=False)])


def embedding(table, ids):
    return F.embedding(ids % len(table), table, padding_idx=2) * 3


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        embedding,
        lambda x, ids: x[ids].sin(),
        lambda x, ids: x[:, ids],
        lambda x, ids: x.view(5, 4, -1)[ids[:, :1], :, ids[0]],
        lambda x, ids: x.view(2, 5, -1)[:, ids, ids.flip(0)],
    ],
)
def test_the_backward_of_a_lookup_repeats_bit_for_bit(function, dynamic, device):
    inputs = [random(10, 16, device=device), torch.randint(-5, 5, (6, 50), device=device)]
    fused = compiled(function, dynamic=dynamic)
    assert_like_eager(function, inputs, fused, unfused=["sort"] if dynamic else [])
    first, second = (results_and_gradients(fused, inputs) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
def test_deterministic_algorithms_leave_scatters_to_pytorch(device):
    x, index = random(30, 4, device=device, grad=False), torch.randint(5, (30,), device=device)
    (left,) = torch_fuser.explain(lambda x: x.index_add(0, index, x.sin()), x).unfused
    assert left.reason == "use_deterministic_algorithms is on"
    program = (
        "fuser 1\n%x = tensor\n%i = tensor\n%y = aten.index_add.default(%x, 0, %i, %x)\nreturn %y"
    )
    with allow_declined(), assert_fused(launches=0):
        (actual,) = torch.ops.fuser.run(program, [x, index], [])
    assert torch.equal(actual, x.index_add(0, index, x))


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it ends the process, as in eager")
@pytest.mark.parametrize(("rows", "position"), [(4, 4), (4, -5), (1, 1), (4, 2**32)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.index_add(0, i, x[:1]),
        lambda x, i: x.index_put((i,), x[0]),
        lambda x, i: x.index_put((i,), x[0], accumulate=True),
    ],
)
def test_an_index_out_of_range_fails(function, rows, position):
    with pytest.raises(IndexError):
        compiled(function)(torch.ones(rows, 8), torch.tensor([position]))


@pytest.mark.parametrize("right", [False, True])
def test_searches(right, device):
    def function(x, bounds):
        found = torch.searchsorted(bounds, x * 2, right=right)
        return found, torch.bucketize(x, bounds[0], right=right, out_int32=True)

    x, bounds = whole_numbers(3, 40, device=device), whole_numbers(3, 21, device=device)
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_like_eager(function, [x, bounds.sort().values])


def test_a_search_through_a_sorter(device):
    x, bounds = whole_numbers(3, 40, device=device), whole_numbers(3, 21, device=device)
    inputs = [x, bounds, bounds.argsort()]
    assert_like_eager(lambda x, bounds, order: torch.searchsorted(bounds, x, sorter=order), inputs)


def test_grid_sample(device):
    x, grid = random(2, 3, 5, 6, device=device, grad=False), torch.randn(2, 4, 7, 2, device=device)
    assert_like_eager(lambda x, grid: F.grid_sample(x, grid, align_corners=False), [x, grid])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("mode", "is_weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_bags_of_one_size(mode, is_weighted, dynamic, device):
    def function(table, ids, weights):
        weights = weights.exp() if is_weighted else None
        return F.embedding_bag(ids, table, mode=mode, per_sample_weights=weights).tanh()

    ids, weights = (
        torch.randint(9, (6, 5), device=device),
        random(6, 5, device=device, grad=is_weighted),
    )
    inputs = [random(9, 8, device=device), ids, weights]
    assert_like_eager(
        function, inputs, compiled(function, dynamic=dynamic), unfused=["sort"] if dynamic else []
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_to_a_cache_moves_only_what_is_new(dynamic, device):
    def step(cache, position, keys):
        cache.index_copy_(1, position, keys.sin())
        return cache[:, :4].sum(1)

    cache, keys = torch.randn(3, 50, 16, device=device), torch.randn(3, 2, 16, device=device)
    position, expected = torch.tensor([3, 40], device=device), cache.clone()
    writing, _ = torch_fuser.explain(step, cache, position, keys).kernels
    assert writing.bytes_moved == 2 * keys.nbytes + position.nbytes
    with assert_fused(launches=2):
        actual = compiled(step, dynamic=dynamic)(cache, position, keys)
    torch.testing.assert_close((actual, cache), (step(expected, position, keys), expected))


@pytest.mark.parametrize(
    "other", ["aten.sum.default(%x)", "aten.alias.default(%x)", "aten.neg.default(%y)"]
)
def test_a_program_that_scatters_into_its_input_still_reads_the_old_values(other, device):
    lines = ["fuser 1", "%x = written tensor", "%i = tensor", "%s = tensor"]
    lines += ["%y = aten.index_add.default(%x, 0, %i, %s)", f"%z = {other}", "write %x = %y"]
    program = "\n".join([*lines, "return %z", "return %y"])
    x, source = whole_numbers(6, 8, device=device), whole_numbers(9, 8, device=device)
    others, copy = [torch.randint(6, (9,), device=device), source], x.clone()
    with assert_fused():
        actual = torch.ops.fuser.run_(program, [x], others, [])
    expected = torch.ops.fuser._interpret(program, [copy], others, [])
    torch.testing.assert_close((actual, x), (expected, copy), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("position", "is_checked"),
    [
        (lambda ids: ids % 10, False),
        (lambda ids: ids.clamp(0, 9), False),
        (lambda ids: (torch.arange(40, device=ids.device) * 0.24).long(), False),
        (lambda ids: -ids & 7, False),
        (lambda ids: ids.to(torch.uint8).long() // 32, False),
        (lambda ids: torch.cat((ids.to(torch.uint8) >> 5, ids.to(torch.uint8) & 9)).long(), False),
        (lambda ids: torch.cat((ids & 7, ids & 11)), True),
        (lambda ids: (ids.to(torch.uint8) >> 4).long(), True),
        (lambda ids: (ids.to(torch.int8) >> 5).long(), True),  # it could be negative
        (lambda ids: ids.to(torch.uint8).long() >> ids % 8, True),
        (lambda ids: ids & -8, True),
        (lambda ids: ids.clamp(0, 10), True),
        (lambda ids: ids.clamp(max=9), True),
        (lambda ids: ids.float().sqrt().clamp(0, 9).long(), True),  # it could be NaN
        (lambda ids: (ids.to(torch.uint8) % 10 - 1).long() % 11, True),
    ],
)
def test_an_index_that_cannot_be_out_of_range_is_not_checked(position, is_checked, device):
    inputs = [random(10, 8, device=device, grad=False), torch.arange(1, 9, device=device)]
    (kernel,) = torch_fuser.explain(lambda x, ids: x[position(ids)], *inputs).kernels
    assert ("checkIndex" in kernel.source) == is_checked
    assert_like_eager(lambda x, ids: x[position(ids)], inputs)


def test_an_unchecked_index_is_not_followed_into_a_margin(device):
    def function(x):
        rows = x[torch.arange(5, device=x.device) * 2]
        return F.pad(rows, (0, 0, 30, 30), value=1), F.pad(rows.cumsum(0), (0, 0, 9, 9))

    assert_like_eager(function, [random(10, 8, device=device, grad=False)])


def test_a_formula_of_two_tensors_is_stored_before_its_rows_are_gathered_many_times():
    def gathered_buffers(edges):
        x = torch.empty(100_000, 128, device="meta")
        rows = torch.empty(edges, dtype=torch.long, device="meta")
        report = torch_fuser.explain(lambda x, y, rows: (x * y)[rows], x, x.clone(), rows)
        return report.kernels[-1].source.count("const float*")

    assert (gathered_buffers(100_000), gathered_buffers(1_000_000)) == (2, 1)


def test_rows_of_a_small_table_are_looked_up_again_rather_than_saved(device):
    def messages(table, x, weight, rows):
        return (table[rows] * (x @ weight)).sum(1)

    inputs = [random(*shape, device=device) for shape in ((4, 32), (300, 8), (8, 32))]
    inputs.append(torch.randint(4, (300,), device=device))
    saved = saved_tensors(compiled(messages), *inputs)
    assert [tensor.shape for tensor in saved].count((300, 32)) == 1  # the product
    assert_like_eager(messages, inputs, unfused=["matmul"])


def test_an_index_made_from_a_gathered_one_keeps_its_mask(device):
    def function(x, rows):
        return F.pad(x[torch.arange(2, device=device) * 3], (0, 0, 0, 2))[rows] * 2

    x, rows = torch.randn(4, 16, device=device), torch.tensor([3, 1, 2, 0], device=device)
    with assert_fused():
        actual = torch.compile(function, backend="fuser")(x, rows)
    assert torch.equal(actual, function(x, rows))
