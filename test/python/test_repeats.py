"""Repeats under torch.compile: one kernel, and eager's values. See also repeats_test.cpp."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_fused

import torch_fuser


def swap_halves(x):
    return torch.cat([x[..., 64:], x[..., :64]], -1)


def grouped_query(x):
    return (x[:, None].expand(8, 4, 128).reshape(32, 128) * 2).sin()


CASES = {
    "rows": lambda x: x.repeat(2, 1).sin(),
    "rows_then_slice": lambda x: x.repeat(2, 1)[:, 8:72].sin(),
    "rows_then_swap": lambda x: swap_halves(x.repeat(2, 1)).sin(),
    "rows_then_pad": lambda x: F.pad(x.repeat(2, 1), [3, -5], value=2).sin(),
    "columns_then_slice": lambda x: x.repeat(1, 2).sin()[:, 8:200].cos(),
    "broadcast_then_real": lambda x: ((x[0, :8].repeat(2) + x[1, :1]).sin() + x[2, :16]).cos(),
    "both_axes": lambda x: x.repeat(2, 3).sin(),
    "equal_repeats": lambda x: (x.repeat(2, 1) * x.cos().repeat(2, 1)).sin(),
    "tiled_and_interleaved": lambda x: (x.repeat(2, 1) * x.repeat_interleave(2, 0)).sin(),
    "cat_with_itself": lambda x: torch.cat([x, x], 1).sin(),
    "stack_with_itself": lambda x: torch.stack([x, x], -1).sin(),
    "also_an_output": lambda x: (y := x.repeat(2, 1).sin(), y.cos()),
    "grouped_query": grouped_query,
    "then_a_reduction": lambda x: x.repeat(1, 2).sin().softmax(1),
    "then_a_reduction_of_each_copy": lambda x: x.repeat(4, 1).sin().sum(1),
    "then_another_operand": lambda x: x[:2].repeat(4, 1).sin() * x,
}


@pytest.mark.parametrize("name", CASES)
def test_a_repeat_is_one_kernel(name, device):
    x = torch.randn(8, 128, device=device)
    with assert_fused(1):
        result = torch.compile(CASES[name], backend="fuser")(x)
    torch.testing.assert_close(result, CASES[name](x))


def test_a_repeat_of_changing_sizes(device):
    compiled = torch.compile(CASES["equal_repeats"], backend="fuser", dynamic=True)
    for shape in [(8, 128), (5, 24)]:
        x = torch.randn(shape, device=device)
        with assert_fused(1):
            torch.testing.assert_close(compiled(x), CASES["equal_repeats"](x))


def test_each_copy_draws_its_own_random_numbers(device):
    x = torch.ones(8, 128, device=device)
    with assert_fused(unfused=["randint"]):
        result = torch.compile(lambda x: F.dropout(x.repeat(2, 1)), backend="fuser")(x)
    assert not torch.equal(result[:8], result[8:])


def kernels_of(function, shape):
    x = torch.empty(shape, device="meta", dtype=torch.bfloat16)
    return torch_fuser.explain(function, x).kernels


def test_a_cat_with_itself_is_computed_once():
    (kernel,) = kernels_of(lambda x: torch.cat([x, x], 1).sin(), (8, 128))
    assert kernel.source.count(" sin(") == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.repeat(1, 2).cos() * 0.5 + 1,
        lambda x: x.repeat(4, 1).sin().sum(1),
        lambda x: x.softmax(1).repeat(2, 1).sin(),
    ],
)
def test_moving_a_repeat_does_not_cut_a_large_fusion(function):
    assert len(kernels_of(function, (8192, 1024))) == 1
