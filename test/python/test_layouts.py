"""Images stay channels-last between convolutions, and the caller sees eager's strides."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, random, results_and_gradients
from helpers import assert_fused, assert_same_layout
from torch.utils.checkpoint import checkpoint

import torch_fuser
from torch_fuser._fx.graph.nodes import has_order
from torch_fuser._fx.optimize import layouts

CHANNELS_LAST = torch.channels_last


def conv(x, weight):
    return F.conv2d(x, weight, padding=1)


def residual(x, weight):
    y = F.batch_norm(conv(x, weight), None, None, training=True).relu()
    return (conv(y, weight) + x).relu()


def group_norms(x, weight):
    return conv(F.silu(F.group_norm(conv(x, weight), 2)), weight).mean((2, 3))


def pools_and_skips(x, weight):
    y = conv(x, weight)
    coarse = F.interpolate(conv(F.max_pool2d(y, 2), weight), scale_factor=2.0)
    return conv(torch.cat((y[:, :4], coarse[:, 4:]), 1), weight)


def reshapes_and_library_calls(x, weight):
    y = conv(conv(x, weight), weight * 0.5)
    rows = y.flatten(2).transpose(1, 2)
    return y.flatten(1) @ x.flatten(1).t(), rows @ weight[:, :, 0, 0], y.cumsum(2), y.reshape(-1)


def results_that_share_memory(x, weight):
    y = conv(conv(x, weight).tanh(), weight)
    return y, y[:, 2:], y.chunk(2, 1)[1].as_strided((3, 5), (1, 2))


def checkpointed(x, weight):
    return checkpoint(residual, conv(x, weight), weight, use_reentrant=False)


CASES = [
    *(residual, group_norms, pools_and_skips, reshapes_and_library_calls),
    *(results_that_share_memory, checkpointed),
]


def image_and_weight(device, dtype, layout=torch.contiguous_format, batch=2):
    tensors = random(batch, 8, 4, 6, device=device), random(8, 8, 3, 3, device=device) / 8
    return [t.detach().to(dtype, memory_format=layout).requires_grad_() for t in tensors]


@pytest.fixture
def converted_inputs(monkeypatch):
    """For each convolution of the rewritten graph, whether its images are channels-last."""
    found = []
    run = layouts._Converter.run

    def record(converter):
        run(converter)
        for node in converter._convolutions:
            images = [image.meta["val"] for image in layouts._operands(node)[0]]
            found.append(all(has_order(image, [0, 2, 3, 1]) for image in images))

    monkeypatch.setattr(layouts._Converter, "run", record)
    return found


@pytest.mark.parametrize("function", CASES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=["nchw", "nhwc"])
def test_results_and_gradients_are_eagers(function, layout, device, converted_inputs, monkeypatch):
    monkeypatch.setattr(layouts, "HALF_DTYPES", (torch.float64,))  # for a tight comparison
    inputs = image_and_weight(device, torch.float64, layout)
    with assert_fused(unfused=["convolution", "cumsum", "matmul"]):
        actual = results_and_gradients(compiled(function), inputs)
    expected = results_and_gradients(function, inputs)
    torch.testing.assert_close(actual, expected)
    assert_same_layout(actual[:-2], expected[:-2])
    assert converted_inputs and all(converted_inputs)


def test_16_bit_convolutions_are_turned_for_any_batch(device, converted_inputs):
    fused = compiled(group_norms, dynamic=True)
    for batch in (5, 7):
        assert_like_eager(
            group_norms,
            image_and_weight(device, torch.bfloat16, batch=batch),
            fused,
            unfused=["convolution"],
        )
    assert converted_inputs == [True] * 4


def test_float32_and_lone_convolutions_are_left_alone(device, converted_inputs):
    with assert_fused(unfused=["convolution"]):
        compiled(residual)(*image_and_weight(device, torch.float32))
        compiled(lambda x, w: conv(x, w).relu())(*image_and_weight(device, torch.bfloat16))
    assert not converted_inputs


@pytest.mark.parametrize("axes", [(0, 2, 3), (1,), (2, 3)])
def test_a_reduction_over_two_orders_turns_one_first(axes):
    def weighted(x, y):
        return (x * y).sum(axes)

    x = torch.empty(32, 64, 56, 56, dtype=torch.bfloat16, device="meta")
    kernels = torch_fuser.explain(weighted, x, x.to(memory_format=CHANNELS_LAST)).kernels
    assert kernels[0].scheduler == "transpose" and "reduction" in kernels[1].scheduler
