"""Reductions over a few elements, such as a point's coordinates, and divisions by a row's value."""

import re

import pytest
import torch
from compiling import assert_like_eager, compiled, random
from helpers import assert_fused

import torch_fuser


def kernels_of(function, *shapes, dtype=torch.float32, grad=False):
    inputs = [torch.empty(s, dtype=dtype, device="meta", requires_grad=grad) for s in shapes]
    return torch_fuser.explain(function, *inputs, gpu="sm_90").kernels


def distances(a, b):
    return (a[:, None] - b).square().sum(-1).sqrt()


def small_products(a, b):
    return (a[..., None] * b[:, None]).sum(-2)


def bounds(x):
    return x.amin(-1), x.amax(-1), x.prod(-1), (x > 0).all(-1), (x > 0).sum(-1)


def normalize(x):
    return x / x.norm(dim=-1, keepdim=True)


@pytest.mark.parametrize("width", [2, 3, 4])
def test_a_few_coordinates_are_reduced_by_a_pointwise_kernel(width, device):
    for function, shapes in [
        (distances, [(40, width), (64, width)]),
        (small_products, [(50, width, width)] * 2),
        (bounds, [(300, width)]),
    ]:
        assert [kernel.scheduler for kernel in kernels_of(function, *shapes)] == ["pointwise"]
        inputs = [random(*shape, device=device, grad=function is not bounds) for shape in shapes]
        assert_like_eager(function, inputs)


@pytest.mark.parametrize("width", [3, 4, 5, 6])
def test_one_thread_normalizes_a_short_row(width, device):
    (kernel,) = kernels_of(normalize, (1 << 22, width))
    assert kernel.scheduler == "normalization" and "GroupReduce" not in kernel.source
    assert_like_eager(normalize, [random(5000, width, device=device)])


def test_rows_that_move_little_go_into_larger_blocks():
    def threads(function, *shapes):
        (kernel,) = kernels_of(function, *shapes)
        return int(re.search(r"FUSER_KERNEL\((\d+)", kernel.source)[1])

    assert threads(distances, (4096, 32), (4096, 32)) > threads(normalize, (1 << 20, 64))


def test_the_backward_of_distances_reads_its_large_tensors_in_vectors():
    kernels = kernels_of(distances, (2048, 3), (2048, 3), grad=True)
    large = [kernel for kernel in kernels[1:] if kernel.bytes_moved > 1e7]
    assert large and all("loadVector<4>" in kernel.source for kernel in large)


def test_interleaved_slices_both_count_as_traffic():
    (kernel,) = kernels_of(lambda x: x[:, ::2] * x[:, 1::2], (1024, 1024))
    assert kernel.bytes_moved == 1024 * (1024 + 512) * 4


def test_dividing_by_a_rows_value_is_correctly_rounded(device):
    (kernel,) = kernels_of(torch.div, (512, 512), (512, 1))
    assert "divideByShared" in kernel.source

    special = torch.tensor([0.0, -0.0, 1.0, 3.0, 1e-42, 2e38, torch.inf, -torch.inf, torch.nan])
    magnitudes = 10 ** (60 * torch.rand(512 - len(special)) - 30)
    numbers = torch.cat([special, torch.randn(magnitudes.shape) * magnitudes]).to(device)
    dividends, divisors = numbers.repeat(512, 1), numbers[:, None]
    with assert_fused(1):
        actual = compiled(lambda a, b: a / b)(dividends, divisors)
    eager = dividends / divisors
    tiny = (eager.abs() < 2**-100) & (dividends != 0)
    torch.testing.assert_close(actual[~tiny], eager[~tiny], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(actual[tiny], eager[tiny], rtol=2**-22, atol=2**-148)
    assert torch.equal(actual.signbit() | eager.isnan(), eager.signbit() | eager.isnan())
