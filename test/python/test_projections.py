"""Small linear layers of one input in inference: which of them become one matmul."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled
from helpers import DEVICE, assert_fused
from peak_memory import explain_with_peak

import torch_fuser

BF16 = torch.bfloat16


def operands(*widths, k=32, rows=80, dtype=BF16, device=DEVICE):
    shapes = [(2, rows // 2, k), *((n, k) for n in widths), *((n,) for n in widths)]
    return [torch.randn(shape, dtype=dtype, device=device) / 4 for shape in shapes]


def linears(x, *parameters):
    half = len(parameters) // 2
    return [F.linear(x, *pair) for pair in zip(parameters[:half], parameters[half:])]


def unbiased(x, *parameters):
    return [F.linear(x, weight).tanh() for weight in parameters[:3]]


def activated(*inputs):
    return [y.relu() for y in linears(*inputs)]


def attention(*inputs):
    heads = (y.unflatten(-1, (-1, 8)).transpose(1, 2) for y in linears(*inputs))
    return F.scaled_dot_product_attention(*heads, enable_gqa=True)


def mixed_layouts(x, q, k, v, *_):
    return x @ q, F.linear(x, k), x @ v[:, :40]


def matmuls(function, inputs, **options):
    report = torch_fuser.explain(function, *inputs, options=options)
    return sum(each.op in ("aten.mm", "aten.addmm") for each in report.unfused)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(linears, BF16), (unbiased, BF16), (activated, torch.float16), (activated, torch.float32)],
)
def test_three_layers_take_one_matmul(function, dtype):
    inputs = operands(64, 40, 48, dtype=dtype)
    assert matmuls(function, inputs) == 1
    assert_like_eager(function, inputs, unfused=["matmul"])


def test_attention_gets_its_operands_in_their_own_layouts():
    inputs = operands(80, 40, 40)
    assert matmuls(attention, inputs) == 1
    assert_like_eager(attention, inputs, unfused=["matmul", "attention"])


def test_weights_of_unlike_layouts():
    inputs = operands(48, 40, 48, k=48)
    assert matmuls(mixed_layouts, inputs) == 1
    assert_like_eager(mixed_layouts, inputs, unfused=["matmul"])


def test_under_autocast():
    function, inputs = (
        torch.autocast(DEVICE, BF16)(linears),
        operands(40, 40, 40, dtype=torch.float32),
    )
    assert matmuls(function, inputs) == 1
    assert_like_eager(function, inputs, unfused=["matmul"])


def test_each_result_has_memory_of_its_own_and_follows_the_weights():
    inputs, fused = operands(64, 48, 40), compiled(linears)
    for _ in range(2):
        with assert_fused(unfused=["matmul"]):
            results = fused(*inputs)
        assert [y.untyped_storage().nbytes() for y in results] == [y.nbytes for y in results]
        torch.testing.assert_close(results, linears(*inputs), atol=0.01, rtol=0.01)
        inputs[2].data.neg_()


def test_a_weight_that_changes_between_two_layers_is_not_joined():
    def function(x, q, k, v, *_):
        first = F.linear(x, q)
        return first, F.linear(x, k.mul_(first.mean())), F.linear(x, v)

    assert matmuls(function, operands(40, 40, 40)) == 3


@pytest.mark.parametrize(
    ("widths", "sizes", "options"),
    [
        ((64, 64), {}, {}),
        ((64, 64, 63), {}, {}),
        ((2048, 512, 512), {"k": 2048}, {}),
        ((768, 768, 768), {"k": 768, "rows": 1024}, {}),
        ((64, 64, 64), {}, {"eager_rounding": True}),
        ((64, 64, 64), {}, {"exclude": ["addmm"]}),
    ],
)
def test_layers_stay_apart_where_that_is_cheaper_or_asked_for(widths, sizes, options):
    assert matmuls(linears, operands(*widths, **sizes, device="meta"), **options) == len(widths)


def test_few_layers_hold_their_joined_weights_at_once():
    """A copy moves up by at most six calls, to share a launch."""
    layers = [operands(512, 512, 512, k=512, device="meta") for _ in range(12)]

    def model(x, layers):
        for _, *parameters in layers:
            q, k, v = linears(x, *parameters)
            x = F.layer_norm(q * k + v, [512])
        return x

    report, peak = explain_with_peak(model, layers[0][0], layers)
    assert len(report.unfused) == 12
    assert peak < 7 * sum(weight.nbytes for weight in layers[0][1:4])
