"""Sorts and selections with their neighbours."""

import pytest
import torch
from compiling import assert_like_eager, compiled, random
from helpers import assert_fused

import torch_fuser

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int8, torch.bool)


def with_special_values(rows, width, dtype, device):
    values = torch.tensor([0.0, -0.0, 1, -1, 2.5, -7, torch.inf, -torch.inf, torch.nan, -torch.nan])
    if not dtype.is_floating_point:
        values = torch.tensor([0, 1, -1, 127, -128, 2**31 - 1, -(2**31)])
    return values[torch.randint(len(values), (rows, width))].to(device, dtype)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_sort_is_stable_and_keeps_signs_of_zero(dtype, descending, device):
    x = with_special_values(5, 50, dtype, device)
    with assert_fused(launches=1):
        values, positions = compiled(lambda x: x.sort(stable=True, descending=descending))(x)
    expected = x.cpu().sort(stable=True, descending=descending)
    assert torch.equal(positions.cpu(), expected.indices)
    torch.testing.assert_close(values.cpu(), expected.values, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(values[values == 0].signbit(), x.gather(1, positions)[values == 0].signbit())


@pytest.mark.parametrize("width", [2, 9, 256, 1000, 4096])
def test_each_width(width, device):
    x = random(3, width, device=device, grad=False)
    with assert_fused(launches=1):
        actual = compiled(lambda x: (x * 2).argsort(stable=True))(x)
    assert torch.equal(actual, x.argsort(stable=True))


@pytest.mark.parametrize(
    ("width", "k"), [(20, 1), (128, 8), (300, 50), (2000, 256), (700, 600), (9000, 50)]
)
@pytest.mark.parametrize("rows", [2, pytest.param(3000, marks=pytest.mark.gpu)])
def test_top_k(rows, width, k, device):
    x = torch.stack([torch.randperm(width, device=device) for _ in range(rows)]).float()
    assert_like_eager(lambda x: (x - 99).topk(k), [x])


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
def test_wide_elements_are_fused_only_without_their_positions(dtype, device):
    x = with_special_values(4, 40, dtype, device)
    assert_like_eager(lambda x: x.sort(0).values.topk(7).values, [x])
    (left,) = torch_fuser.explain(lambda x: x.argsort(), x).unfused
    assert left.reason == "kernels give the positions of elements of up to 32 bits"


def test_a_long_sort_stays_with_pytorch(device):
    (left,) = torch_fuser.explain(lambda x: x.exp().sort(), torch.ones(2, 5000)).unfused
    assert left.reason == "PyTorch's own kernels are faster for so long a sort"


@pytest.mark.parametrize("dynamic", [False, True])
def test_routing_tokens_trains_without_a_scatter(dynamic, device):
    def route(logits):
        gates, experts = logits.softmax(-1).topk(4)
        return gates / gates.sum(-1, keepdim=True), experts, logits.kthvalue(3).values

    x = random(10, 24, device=device)
    assert not any("scatter" in kernel.name for kernel in torch_fuser.explain(route, x).kernels)
    assert_like_eager(route, [x], compiled(route, dynamic=dynamic))
