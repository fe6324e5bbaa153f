"""Average pooling, unfold and padding from the borders, which the FX passes turn into table ops."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, random, results_and_gradients, unfused_ops
from helpers import assert_fused

import torch_fuser

FUSED = {
    "overlapping": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "padding not counted": lambda x: F.avg_pool2d(x, (3, 5), 1, (1, 2), count_include_pad=False),
    "strided": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "overhanging": lambda x: F.avg_pool2d(x, 3, (2, 3), (0, 1), ceil_mode=True),
    "gaps": lambda x: F.avg_pool2d(x, (1, 2), (4, 3), divisor_override=3),
    "a row left over": lambda x: F.avg_pool2d(x, 2),
    "one axis": lambda x: F.avg_pool1d(x[0], 7, 2, 3, True, False),
    "three axes": lambda x: F.avg_pool3d(x, (2, 3, 2), (1, 2, 1), (1, 1, 0), False, False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (3, 7)),
    "adaptive along one axis": lambda x: F.adaptive_avg_pool2d(x, (7, 4)),
    "adaptive in three": lambda x: F.adaptive_avg_pool3d(x, (2, 1, 6)),
    "unfold": lambda x: x.unfold(-1, 5, 2),
    "unfold with gaps": lambda x: x.unfold(2, 2, 3),
    "reflect": lambda x: F.pad(x, (2, 9, 0, 3), mode="reflect"),
    "reflect in three": lambda x: F.pad(x, (1, 1, 1, 0, 2, 1), mode="reflect"),
    "replicate": lambda x: F.pad(x, (1, 12, 3, 0), mode="replicate"),
    "replicate in one": lambda x: F.pad(x[0], (2, 1), mode="replicate"),
}


@pytest.mark.parametrize("name", FUSED)
def test_nothing_is_left_to_pytorch(name, device):
    def function(x):
        return FUSED[name](x * 2) + 1

    x = random(2, 3, 7, 10, device=device)
    assert unfused_ops(function, x) == []
    assert_like_eager(function, [x])


@pytest.mark.parametrize("name", ["a row left over", "adaptive"])
def test_channels_last_in_16_bits(name, device):
    x = random(2, 8, 7, 10, device=device, dtype=torch.bfloat16, grad=False)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_like_eager(lambda x: FUSED[name](x * 2), [x])


def test_padded_channels_last_pooling_has_the_gradient_of_row_major_pooling(device):
    """Eager's CUDA kernel for it forgets the padding."""
    x = random(2, 8, 7, 10, device=device)
    turned = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    with assert_fused():
        actual = results_and_gradients(compiled(FUSED["overlapping"]), [turned])
    torch.testing.assert_close(actual, results_and_gradients(FUSED["overlapping"], [x]))


@pytest.mark.parametrize(
    ("name", "unfused"),
    [
        ("strided", ["avg_pool2d", "avg_pool2d_backward"]),
        ("adaptive", ["adaptive_avg_pool2d", "adaptive_avg_pool2d_backward"]),
        ("unfold", ["unfold_backward"]),
        ("reflect", []),
        ("replicate", []),
    ],
)
def test_symbolic_sizes(name, unfused, device):
    run = compiled(lambda x: FUSED[name](x * 2), dynamic=True)
    for shape in ((2, 3, 7, 10), (4, 3, 9, 13)):
        assert_like_eager(
            lambda x: FUSED[name](x * 2), [random(*shape, device=device)], run, unfused=unfused
        )


@pytest.mark.parametrize("name", ["strided", "gaps", "adaptive"])
def test_an_infinity_reaches_only_its_own_windows(name, device):
    def function(x):
        return FUSED[name](x).square()

    x = random(1, 2, 7, 10, device=device, grad=False)
    x[0, 0, 4, 4], x[0, 1, 6, 9] = torch.inf, torch.nan
    with assert_fused():
        actual = results_and_gradients(compiled(function), [x.requires_grad_()])
    torch.testing.assert_close(actual, results_and_gradients(function, [x]), equal_nan=True)


def test_a_wide_window_stays_with_pytorch(device):
    def function(x):
        return F.avg_pool2d(x * 2, 13, 1)

    x = random(1, 2, 14, 15, device=device)
    assert "aten.avg_pool2d" in unfused_ops(function, x)
    assert_like_eager(function, [x], unfused=["avg_pool2d", "avg_pool2d_backward"])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("widths", [(1, 1, 1, 1), (0, 3, 5, 2), (2, 1)], ids=str)
def test_circular_padding_loads_each_element_once(widths, dynamic, device):
    def function(x):
        return F.pad(x.sin(), widths, mode="circular")

    x = random(2, 5, 6, device=device)
    forward = torch_fuser.explain(function, x).kernels[0]
    assert forward.source.count("load") == 1
    assert_like_eager(function, [x], compiled(function, dynamic=dynamic))
