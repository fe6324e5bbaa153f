"""erfinv, erfcx, GELU, the Bessel functions and the polygamma functions, over their domains."""

import math

import pytest
import torch
from compiling import assert_like_eager
from helpers import assert_fused

NAMES = ["erfinv", "special_erfcx", "i0", "special_i0e", "special_i1", "special_i1e", "digamma"]


def points(name, device):
    def spaced(*arguments):
        return torch.linspace(*arguments, dtype=torch.float64, device=device)

    ends = torch.tensor([0, 1, 2, 1e30, math.inf, math.nan], dtype=torch.float64, device=device)
    if name == "erfinv":
        sizes = [spaced(0, 1, 500), 1 - 10 ** spaced(-15, -1, 99), 10 ** spaced(-30, -1, 99)]
    else:
        sizes = [spaced(0.01, 85, 997), 10 ** spaced(-20, 1, 99), 10 ** spaced(3, 20, 99)]
    return torch.cat([sign * size for size in (*sizes, ends) for sign in (1, -1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_each_element(name, dtype, device):
    """The rule's norm would see only the largest of results that span 70 decades."""
    x, op = points(name, device).to(dtype), getattr(torch.ops.aten, name)
    program = f"fuser 1\n%x = tensor\n%y = aten.{name}.default(%x)\nreturn %y"
    with assert_fused(1):
        (actual,) = torch.ops.fuser.run(program, [x], [])
    eager, exact = op(x), op(x.double())
    finite = eager.isfinite()
    torch.testing.assert_close(actual[~finite], eager[~finite], equal_nan=True)
    # Digamma has zeros, and in float64 the reference is itself inexact at these two's ends.
    size = exact.abs() + (4 if name == "digamma" else torch.finfo(dtype).tiny)
    is_loose = dtype == torch.float64 and name in ("erfinv", "special_erfcx", "digamma")
    allowed = 2 * (eager - exact).abs() + (2048 if is_loose else 16) * torch.finfo(dtype).eps * size
    if name == "erfinv" and dtype == torch.float64:
        finite &= x.abs() < 0.999
    wrong = finite & ~((actual - exact).abs() <= allowed)
    assert not wrong.any(), f"at {x[wrong][:4]}: {actual[wrong][:4]} for {exact[wrong][:4]}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*NAMES, "lgamma"])
def test_forward_and_backward_fuse(name, dtype, device):
    if dtype == torch.bfloat16 and name in ("special_erfcx", "special_i1", "special_i1e"):
        pytest.skip("eager lacks it, or its backward, in 16 bits")
    x = (torch.rand(5, 40, device=device) * 1.8 - 0.9).to(dtype).requires_grad_()
    assert_like_eager(lambda x: getattr(torch.ops.aten, name)(x) * 2, [x])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("order", [2, 3, 4, 9, 20])
def test_higher_orders_of_polygamma(order, dtype, device):
    x = points("polygamma", device).to(dtype)
    # Below zero, the terms of an odd power cancel, and eager takes a step for each unit.
    x = x[(x > (-100 if order % 2 else -0.4)) & (x < 1e3) | x.isnan() | (x == -1)]
    program = f"fuser 1\n%x = tensor\n%y = aten.polygamma.default({order}, %x)\nreturn %y"
    with assert_fused(1):
        (actual,) = torch.ops.fuser.run(program, [x], [])
    exact, eps = torch.polygamma(order, x.double()), torch.finfo(dtype).eps
    is_normal = ~(exact.abs() < 1e-10)  # or a term would be subnormal
    expected = exact.to(dtype)[is_normal]
    torch.testing.assert_close(actual[is_normal], expected, rtol=64 * eps, atol=0, equal_nan=True)


def test_polygamma_trains_fused(device):
    x = (torch.rand(5, 40, device=device) + 0.5).requires_grad_()
    assert_like_eager(lambda x: torch.polygamma(1, x) + torch.polygamma(2, x), [x])


def test_gelu_of_every_bfloat16(device):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(torch.bfloat16)
    program = "fuser 1\n%x = tensor\n%y = aten.gelu.default(%x)\nreturn %y"
    with assert_fused(launches=1):
        (actual,) = torch.ops.fuser.run(program, [x], [])
    exact = x.double() * torch.special.erfc(-x.double() / math.sqrt(2)) / 2
    # Half a unit in the last place, and a fortieth.
    torch.testing.assert_close(actual.double(), exact, rtol=2**-8 + 1e-4, atol=1e-7, equal_nan=True)
