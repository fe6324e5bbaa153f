"""Upsampling, pooling, narrow scatters and as_strided, which the FX passes turn into table ops."""

import pytest
import torch
import torch.nn.functional as F
from compiling import (
    assert_like_eager,
    compiled,
    random,
    results_and_gradients,
    saved_tensors,
    unfused_ops,
)
from helpers import assert_fused, assert_same_layout

FUSED = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2.0),
    "nearest by sizes": lambda x: F.interpolate(x, size=(18, 8)),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=3.0, mode="nearest-exact"),
    "linear": lambda x: F.interpolate(x.flatten(2), scale_factor=4.0, mode="linear"),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
    "bilinear, uneven": lambda x: F.interpolate(x, scale_factor=(1.7, 1.0), mode="bilinear"),
    "corners": lambda x: F.interpolate(x, size=(13, 29), mode="bilinear", align_corners=True),
    "trilinear": lambda x: F.interpolate(x[None], size=(5, 7, 16), mode="trilinear"),
    "average": lambda x: F.avg_pool2d(x, (3, 2)),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (1, 2)),
    "max": lambda x: x.max(1).values,
    "gather": lambda x: x.gather(-1, x.argmin(-1, keepdim=True)),
    "scatter": lambda x: x.scatter(2, x.argmax(2, keepdim=True), 0.25),
    "as_strided": lambda x: x.contiguous().as_strided((3, 1, 4), (8, 5, 48), 18),
}
# These keep PyTorch's own backward, and not a scatter for each of the elements that they read.
WITH_EAGERS_BACKWARD = {
    "aten.upsample_nearest2d_backward": lambda x: F.interpolate(x, size=(7, 11)),
    "aten.upsample_bilinear2d_backward": lambda x: F.interpolate(x, size=3, mode="bilinear"),
    "aten.upsample_bicubic2d_backward": lambda x: F.interpolate(x, size=9, mode="bicubic"),
}


def image(device, memory_format=torch.contiguous_format):
    x = random(2, 3, 6, 8, device=device, grad=False)
    return x.contiguous(memory_format=memory_format).requires_grad_()


@pytest.mark.parametrize("name", FUSED)
def test_nothing_is_left_to_pytorch(name, device):
    def function(x):
        return FUSED[name](x * 2) + 1

    assert unfused_ops(function, image(device)) == []
    assert_like_eager(function, [image(device)])


@pytest.mark.parametrize("name", ["nearest", "bilinear", "average"])
def test_channels_last(name, device):
    assert_like_eager(lambda x: FUSED[name](x * 2), [image(device, torch.channels_last)])


@pytest.mark.parametrize(
    ("name", "unfused"),
    [
        ("nearest-exact", []),
        ("linear", ["upsample_linear1d_backward"]),
        ("bilinear", ["upsample_bilinear2d_backward"]),
        ("bicubic", ["upsample_bicubic2d_backward"]),
        ("average", ["avg_pool2d", "avg_pool2d_backward"]),
        ("max", []),
    ],
)
def test_symbolic_sizes(name, unfused, device):
    def function(x):
        if name == "bicubic":
            return F.interpolate(x * 2, scale_factor=2.0, mode=name)
        return FUSED[name](x * 2)

    run = compiled(function, dynamic=True)
    for height in (6, 12):
        assert_like_eager(function, [random(2, 3, height, 8, device=device)], run, unfused=unfused)


@pytest.mark.parametrize("op", WITH_EAGERS_BACKWARD)
def test_other_upsamplings_keep_eagers_backward(op, device):
    def function(x):
        return WITH_EAGERS_BACKWARD[op](x * 2)

    assert unfused_ops(function, image(device)) == [op]
    assert_like_eager(
        function,
        [image(device)],
        unfused=[
            "upsample_bicubic2d_backward",
            "upsample_bilinear2d_backward",
            "upsample_nearest2d_backward",
        ],
    )


def test_tracing_leaves_pytorchs_decompositions_as_they_were(device):
    op = torch.ops.aten.upsample_nearest2d.vec
    compiled(FUSED["nearest"])(image(device))
    assert {kernel.__name__ for kernel in op.py_kernels.values()} >= {"_upsample_nearest_vec"}


def test_a_scatter_out_of_range_fails(device):
    if device == "cuda":
        pytest.skip("a failed assertion ends the CUDA context")
    with pytest.raises(IndexError):
        compiled(lambda x, at: x.scatter(1, at, 1.0) * 2)(
            torch.ones(2, 3), torch.tensor([[0], [3]])
        )


MAX_POOLS = [
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": 2},
    {"kernel_size": 3, "stride": 2, "ceil_mode": True},
    {"kernel_size": (3, 2), "stride": 1, "padding": (1, 0)},
    {"kernel_size": (1, 2), "stride": (4, 3), "padding": (0, 1), "ceil_mode": True},
]


@pytest.mark.parametrize("settings", MAX_POOLS, ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_max_pooling_picks_eagers_element(settings, layout, device):
    def function(x):
        return F.max_pool2d(x, **settings)

    values = torch.tensor([-torch.inf] * 4 + [-0.0, 0.0, -1, 1], device=device)
    x = values[torch.randint(8, (2, 8, 7, 10), device=device)]
    x[0, 0, 2, 2:4], x[1, 1] = torch.nan, -torch.inf
    inputs = [x.contiguous(memory_format=layout).requires_grad_()]
    assert unfused_ops(function, *inputs) == []
    with assert_fused():
        result, gradient = results_and_gradients(compiled(function), inputs)
    # On a GPU, eager's channels-last kernel gives a window of -inf the index 0.
    expected = results_and_gradients(function, [x.cpu().requires_grad_()])
    torch.testing.assert_close([result.cpu(), gradient.cpu()], expected, equal_nan=True)
    assert torch.equal(result.cpu().signbit(), expected[0].signbit())
    assert_same_layout(result, function(*inputs))


def test_max_pooling_saves_a_byte_for_each_window(device):
    x = image(device, torch.channels_last)
    saved = saved_tensors(compiled(lambda x: F.max_pool2d(x, 3, 2, 1)), x)
    assert [(tensor.dtype, tensor.numel()) for tensor in saved] == [(torch.uint8, x.numel() // 4)]


@pytest.mark.parametrize(
    "settings", [{"return_indices": True}, {"dilation": 2}, {"kernel_size": 5}], ids=str
)
def test_other_max_pooling_stays_with_pytorch(settings, device):
    def function(x):
        return F.max_pool2d(x * 2, **{"kernel_size": 2, **settings})

    assert "aten.max_pool2d_with_indices" in unfused_ops(function, image(device))
    assert_like_eager(
        function,
        [image(device)],
        unfused=["max_pool2d_with_indices", "max_pool2d_with_indices_backward"],
    )
