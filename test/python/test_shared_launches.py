"""Short pointwise kernels that do not wait for each other are parts of one launch."""

import pytest
import torch
from compiling import assert_like_eager, compiled, random
from helpers import assert_fused

import torch_fuser


def each(*tensors):
    return [x.sin() * (index + 2) for index, x in enumerate(tensors)]


def launches(function, *inputs):
    return len(torch_fuser.explain(function, *inputs).kernels)


def test_unlike_sizes_dtypes_and_blocks(device):
    kinds = [
        ((), torch.float64),
        ((5,), torch.float16),
        ((33, 70), torch.float32),
        ((3, 999), torch.bfloat16),
    ]
    inputs = [random(*shape, device=device, dtype=dtype, grad=False) for shape, dtype in kinds]
    fused = compiled(each)
    assert_like_eager(each, inputs, fused)
    with assert_fused(launches=1):
        fused(*inputs)


def test_symbolic_sizes(device):
    fused = compiled(each, dynamic=True)
    for sizes in ((3, 2000), (1500, 7), (640, 641)):
        inputs = [random(size, device=device, grad=False) for size in sizes]
        assert_like_eager(each, inputs, fused)
        with assert_fused(launches=1):
            fused(*inputs)


@pytest.mark.parametrize(
    ("sizes", "expected"), [((1 << 22, 1 << 20), 1), ((1 << 26, 1 << 20), 2), (range(2, 15), 3)]
)
def test_long_kernels_stay_alone_and_few_share_a_launch(sizes, expected):
    assert launches(each, *(torch.empty(size, device="meta") for size in sizes)) == expected


def test_a_write_waits_for_the_other_readers(device):
    def function(x, y):
        old = x[:7].flip(0) * y
        x.mul_(3)
        return old

    x, y = random(3000, device=device, grad=False), random(7, device=device, grad=False)
    same = x.clone()
    with assert_fused(launches=2):
        actual = compiled(function)(x, y)
    torch.testing.assert_close((actual, x), (function(same, y), same))


def test_no_part_overwrites_what_another_reads(device):
    def function(x):
        product = x @ x
        return product.flip(0)[:50, :30] + 1, product.tanh(), product.t()[:9].cos()

    assert_like_eager(function, [random(64, 64, device=device, grad=False)], unfused=["matmul"])
