"""Unusual forms of what the FX passes rewrite, forward and backward, against eager."""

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
from helpers import assert_fused
from torch.utils.checkpoint import checkpoint

BF16 = torch.bfloat16
TARGET = torch.tensor([1, 0, 4, -100])


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid()


def writes_to_an_intermediate(x, gain):
    y = x * 2
    y[:, 1] = 3
    y[1:].mul_(gain[1:])
    return y.relu_()


def log_probabilities_with_three_readers(x, target):
    scores = x.log_softmax(-1)
    return F.nll_loss(scores, target) + F.nll_loss(scores, target.flip(0)), scores


def two_checkpoints(x, weight):
    x = checkpoint(lambda a: (a @ weight).softmax(-1), x, use_reentrant=False)
    return checkpoint(lambda a: F.layer_norm(a @ weight, (4,)).relu(), x, use_reentrant=False)


def recurrence(x, weight):
    for _ in range(5):
        x = torch.tanh(x @ weight + x)
    return x


def foreach(a, b):
    pair = [a, b]
    return [
        *torch._foreach_norm(pair),
        *torch._foreach_maximum(pair, 0.5),
        *torch._foreach_mul(pair, [2.0, 3.0]),
        *torch._foreach_pow(2.0, pair),
        *torch._foreach_add(pair, [b, a], alpha=2),
    ]


# An input is a tensor, a shape, or a shape and then a dtype.
CASES = {
    "instance_norm": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), (2, 4, 5), (4,), (4,)),
    "group_norm_2d": (lambda x, w: F.group_norm(x, 2, w), (3, 8), (8,)),
    "group_norm_channels_last": (lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2), (2, 5, 3, 4)),
    "batch_norm_plain": (lambda x: F.batch_norm(x, None, None, training=True), (6, 4, 3)),
    "layer_norm_of_everything": (lambda x, w: F.layer_norm(x, (3, 4), w), (3, 4), (3, 4)),
    "layer_norm_permuted": (lambda x: F.layer_norm(x.permute(0, 2, 1), (8,)), (2, 8, 5, BF16)),
    "rms_norm": (lambda x, w: torch.ops.aten._fused_rms_norm(x, [8], w, 1e-5)[0], (3, 8), (8,)),
    "nll_loss": (F.nll_loss, (4, 5), TARGET),
    "nll_loss_across_rows": (lambda x, t: F.nll_loss(x.log_softmax(0), t), (4, 5), TARGET),
    "nll_loss_shared": (log_probabilities_with_three_readers, (4, 5), TARGET),
    "cross_entropy_soft": (lambda x, t: F.cross_entropy(x, t.softmax(-1)), (4, 5), (4, 5)),
    "cross_entropy_16_bit": (F.cross_entropy, (4, 5, BF16), TARGET),
    "cross_entropy_transposed": (
        lambda x, t: F.cross_entropy(x.transpose(1, 2), t.view(2, 2), label_smoothing=0.1),
        (2, 2, 5),
        TARGET,
    ),
    "custom_function": (lambda x: RoundThrough.apply(x * 2) * x, (5,)),
    "writes": (writes_to_an_intermediate, (3, 4), (3, 4)),
    "aliases": (lambda x, y: (x, x.t(), y * 2, y * 2, (y * 2).view(-1)), (3, 4), (3, 4)),
    "constants": (lambda x: x * x.new_tensor([1.0, 2, 3]) + torch.tensor(2.0), (3,)),
    "pooling": (lambda x: F.avg_pool2d(F.max_pool2d(x.relu(), 3, 2, 1), 2), (2, 3, 8, 8)),
    "as_strided": (lambda x: (x * 2).as_strided((2, 2), (1, 3), 1).exp(), (3, 4)),
    "complex": (lambda x: torch.view_as_real(torch.view_as_complex(x * 2) * 1j).sin(), (3, 2)),
    "checkpoints": (two_checkpoints, (3, 4), (4, 4)),
    "recurrence": (recurrence, (3, 4), (4, 4)),
    "foreach": (foreach, torch.linspace(-1, 1, 6), torch.linspace(2, 0, 6)),
}


UNFUSED = {
    "writes": ["lift_fresh_copy"],
    "constants": ["lift_fresh_copy"],
    "complex": ["conj", "mul"],
    "checkpoints": ["matmul"],
    "recurrence": ["matmul"],
}


def make_input(spec, device):
    if isinstance(spec, torch.Tensor):
        return spec.to(device)
    *shape, dtype = spec if isinstance(spec[-1], torch.dtype) else (*spec, torch.float32)
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, dynamic, device):
    if (name, device, torch.__version__[:5]) == ("group_norm_channels_last", "cpu", "2.14."):
        pytest.xfail("this PyTorch traces it with other strides than its CPU kernel gives")
    function, *specs = CASES[name]
    inputs = [make_input(spec, device) for spec in specs]
    assert_like_eager(
        function, inputs, compiled(function, dynamic=dynamic), unfused=UNFUSED.get(name, ())
    )


def test_the_users_cast_before_a_loss_rounds(device):
    def loss(x, target):
        return F.nll_loss(x.log_softmax(-1).bfloat16().float(), target, reduction="none")

    result = compiled(loss)(torch.randn(4, 5, device=device), TARGET.to(device))
    assert torch.equal(result, result.bfloat16().float())


@pytest.mark.parametrize("classes", [50, 20000])
def test_cross_entropy_is_accurate_far_from_zero(classes, device):
    logits = (torch.randn(6, classes, device=device) - 1000).requires_grad_()
    assert_like_eager(F.cross_entropy, [logits, torch.arange(6, device=device)])


def test_an_idle_dropout_makes_forward_save_no_more(device):
    def attend(scores, values):
        return F.dropout((scores @ values.t()).softmax(-1), 0.0) @ values

    inputs = [torch.randn(rows, 4, device=device, requires_grad=True) for rows in (16, 32)]
    assert [t.numel() for t in saved_tensors(compiled(attend), *inputs)].count(16 * 32) == 1
    assert_like_eager(attend, inputs, unfused=["matmul"])


@pytest.mark.parametrize("inverse", [False, True])
def test_a_complex_rotary_embedding_is_one_kernel_each_way(inverse, device):
    def rope(x, turns):
        pairs = torch.view_as_complex(x.to(turns.real.dtype).unflatten(-1, (-1, 2)))
        turned = pairs * (turns[:, None].conj() if inverse else turns[:, None])
        return torch.view_as_real(turned).flatten(-2).to(x.dtype)

    x = random(2, 5, 3, 16, device=device, dtype=BF16)
    turns = torch.randn(5, 8, device=device, dtype=torch.complex64)
    assert unfused_ops(rope, x, turns) == []
    assert_like_eager(rope, [x, turns], unfused=["clone", "mul"])
    with assert_fused(launches=2, unfused=["clone", "mul"]):
        results_and_gradients(compiled(rope), [x, turns])
    assert_like_eager(lambda x, turns: rope(x, turns.conj()), [x, turns], unfused=["clone", "mul"])


@pytest.mark.parametrize("size", [3, 300])
def test_eye(size, device):
    def function(x):
        return x * torch.eye(size, device=device) - torch.eye(size, 1, device=device).long()

    x = random(size, size, device=device)
    assert unfused_ops(function, x) == []
    assert_like_eager(function, [x])
