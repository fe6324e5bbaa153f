"""The mean and variance of norms, where a rounded mean would be scaled up into a large error."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled
from helpers import assert_fused
from torch.testing import assert_close


def levels(*shape, device):
    return 1000 * torch.randn(shape, device=device)


# With the shape of the values that are repeated, and the input's.
NORMS = {
    "layer": (lambda x: F.layer_norm(x, x.shape[-1:]), (16, 1), (16, 4190)),
    "short layer": (lambda x: F.layer_norm(x, x.shape[-1:]), (64, 1), (64, 3)),
    "wide layer": (lambda x: F.layer_norm(x, x.shape[-1:]), (2, 1), (2, 20001)),
    "group": (lambda x: F.group_norm(x, 1), (8, 1, 1), (8, 3, 37)),
    "instance": (F.instance_norm, (4, 3, 1), (4, 3, 111)),
    "batch": (lambda x: F.batch_norm(x, None, None, training=True), (1, 16), (111, 16)),
    "deviation": (lambda x: x.std(-1), (16, 1), (16, 333)),
}


@pytest.mark.parametrize("name", NORMS)
def test_equal_elements_give_exactly_zero(name, device):
    function, distinct, shape = NORMS[name]
    x = levels(*distinct, device=device).expand(shape).contiguous()
    with assert_fused(launches=1):
        assert not compiled(function)(x).any()


@pytest.mark.parametrize(
    "statement",
    [
        "aten.layer_norm.default(%x, [3, 37])",
        "aten.group_norm.default(%x, 1)",
        "aten.instance_norm.default(%x, None, None, None, None, True, 0.1, 1e-05, False)",
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_so_do_the_norms_of_programs(statement, dtype, device):
    # In bfloat16 the product is not rounded, so it has as many bits as a float32.
    program = f"fuser 1\n%in = tensor\n%x = aten.mul.Tensor(%in, 0.7)\n%y = {statement}\nreturn %y"
    x = levels(8, 1, 1, device=device).repeat(1, 3, 37).to(dtype)
    with assert_fused(launches=1):
        assert not torch.ops.fuser.run(program, [x], [])[0].any()


def test_an_outlier_or_a_large_mean_costs_no_accuracy(device):
    x = torch.randn(4, 1000, device=device)
    x[0, 0], x[1, -1] = 1e6, -1e6
    x[2] += 1e4
    assert_like_eager(lambda x: torch.var_mean(x, -1), [x])
    assert_like_eager(lambda x: F.layer_norm(x, [1000]), [x])


def test_infinities_nans_and_overflow(device):
    x = torch.randn(4, 100, device=device)
    x[0, 0], x[1, -1], x[2, 50] = torch.inf, -torch.inf, torch.nan
    x[3] *= 1e30
    with assert_fused():
        variance, mean = compiled(lambda x: torch.var_mean(x, -1))(x)
    assert_close(mean, x.mean(-1), equal_nan=True)
    assert variance[:3].isnan().all() and variance[3] == torch.inf
