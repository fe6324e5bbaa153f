"""Linear layers that share an input under autocast: which of their backward matmuls are merged."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled
from helpers import DEVICE
from torch.utils.checkpoint import checkpoint

import torch_fuser

BF16 = torch.bfloat16


def autocast(function, dtype=BF16):
    return torch.autocast(DEVICE, dtype)(function)


def siblings(x, *weights):
    return [F.linear(x.tanh(), weight).tanh() for weight in weights]


def operands(*widths, k=32, rows=(2, 20), dtype=torch.float32):
    x = torch.randn(*rows, k, device=DEVICE, dtype=dtype)
    weights = (torch.randn(n, k, device=DEVICE) / k**0.5 for n in widths)
    return [each.requires_grad_() for each in (x, *weights)]


def shared(x, *weights):
    x = x.tanh()
    return [F.linear(x, weight).tanh() for weight in weights]


def backward_matmuls(function, inputs, **options):
    report = torch_fuser.explain(function, *inputs, options={"large_matmuls": False} | options)
    return sum(each.phase == "backward" and each.op == "aten.mm" for each in report.unfused)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_three_small_layers_take_two_matmuls(dtype):
    function, inputs = autocast(shared), operands(32, 16, 16, dtype=dtype)
    assert backward_matmuls(function, inputs) == 2
    assert_like_eager(function, inputs, unfused=["matmul"])


def test_each_gradient_has_memory_of_its_own():
    x, *weights = operands(32, 16, 16)
    sum(y.sum() for y in compiled(autocast(shared))(x, *weights)).backward()
    assert [w.grad.untyped_storage().nbytes() for w in weights] == [w.nbytes for w in weights]


def test_large_weights_keep_a_matmul_each_for_their_gradients():
    assert backward_matmuls(autocast(shared), operands(4096, 4096, k=1024)) == 3


def test_a_gated_mlp_keeps_its_epilogues():
    def mlp(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down.t())

    inputs = operands(4096, 4096, 4096, k=1024, rows=(8192,))
    inputs[3] = inputs[3].detach().t().contiguous().t().requires_grad_()
    report = torch_fuser.explain(autocast(mlp), *inputs, gpu="sm_90")
    activations = [k for k in report.kernels if {"aten.silu", "aten.silu_backward"} & set(k.ops)]
    assert [k.scheduler for k in activations] == ["matmul"] * 2
    assert sum(each.phase == "backward" for each in report.unfused) == 4


def attention(x, *weights):
    heads = (F.linear(x, w).unflatten(-1, (2, -1)).transpose(1, 2) for w in weights)
    return F.scaled_dot_product_attention(*heads)


def chained(x, first, second):
    return F.linear(F.linear(x, first).tanh() + x, second)


@pytest.mark.parametrize(
    ("function", "widths", "options"),
    [
        (autocast(shared, torch.float16), (32, 16), {}),
        (autocast(shared), (32, 16), {"eager_rounding": True}),
        (shared, (32, 16), {}),  # the weights would have to be copied
        (autocast(attention), (32, 32, 32), {}),  # and here the gradients
        (autocast(shared), (32, 12), {}),
        (autocast(shared), (1024, 16), {}),
        (autocast(siblings), (32, 16), {}),
        (autocast(chained), (32, 32), {}),
    ],
)
def test_what_is_not_merged(function, widths, options):
    assert backward_matmuls(function, operands(*widths), **options) == 2 * len(widths)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("trains", [False, True])
def test_a_sum_of_products_in_forward(steps, trains):
    @autocast
    def recurrent(x, of_input, of_state):
        state = x.cos()
        for _ in range(steps):
            state = (x.sin() @ of_input + state @ of_state).tanh()
        return state

    inputs = [each.requires_grad_(trains) for each in operands(32, 32, rows=(72,))]
    assert_like_eager(recurrent, inputs, unfused=["matmul"])


ENDS = [
    lambda ys, x: [y.tanh() for y in ys],
    lambda ys, x: [ys[0], *(y.sin() for y in ys[1:])],
    lambda ys, x: [F.silu(ys[0])[..., :8] * ys[1][..., :8] + sum(y.mean() for y in ys), x * 2],
    lambda ys, x: [(ys[0].tanh().mT @ y.tanh()).tanh() for y in ys[1:]],
    lambda ys, x: [torch.cat(ys, -1).float().softmax(-1)],
    lambda ys, x: [F.linear(y.tanh(), y.tanh().flatten(0, -2)) for y in ys],
    lambda ys, x: [sum(y[..., :8] for y in ys).tanh()],
]


@pytest.mark.parametrize("seed", range(6))
def test_random_layers(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    widths = rng.choices([8, 16, 32, 40], k=rng.randint(2, 5))
    rows = rng.choice([(40,), (2, 20), (24, 1)])
    x, *weights = operands(*widths, rows=rows, dtype=rng.choice([torch.float32, BF16]))
    weights = [weight.requires_grad_(rng.random() < 0.8) for weight in weights]
    biases = [torch.randn(n, device=DEVICE).requires_grad_() for n in widths]
    biases = biases if rng.random() < 0.4 else []
    end, is_checkpointed, adds_first = rng.choice(ENDS), rng.random() < 0.3, rng.random() < 0.2

    def layers(x, *parameters):
        x, ys = x.sin(), []
        for index, weight in enumerate(parameters[: len(widths)]):
            ys.append(F.linear(x, weight, parameters[len(widths) + index] if biases else None))
            x = x + ys[0][..., :1].tanh() if adds_first and index == 0 else x
        return end(ys, x)

    @autocast
    def function(*inputs):
        return (
            checkpoint(layers, *inputs, use_reentrant=False) if is_checkpointed else layers(*inputs)
        )

    if rng.random() < 0.3:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    assert_like_eager(function, [x, *weights, *biases], unfused=["matmul"])
