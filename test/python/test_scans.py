"""Scans with their neighbours. As in test_schedulers.py, the emulated device is a tiny one."""

import re

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, random, results_and_gradients, saved_tensors
from helpers import assert_fused
from product_fuzzing import emulating
from test_schedulers import MORE, ON_GPU, check, kernels_of, tiny_device  # noqa: F401
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch.utils.checkpoint import checkpoint

import torch_fuser


def decay(x):
    return (-F.softplus(x) / x.shape[-1]).cumsum(-1).exp()


@pytest.mark.parametrize("width", [2, 7, 8, 33, 192, 515])
def test_a_scan_and_its_backward_are_one_kernel_each(width, device):
    x = random(70 if width < 100 else 6, width, device=device)
    forward, backward = check(decay, [x], ["scan", "scan"])
    assert ("reverse_scan" in forward, "reverse_scan" in backward) == (False, True)


def test_a_long_row_is_carried_through_a_cluster(device):
    x = random(8 if ON_GPU else 2, 30_000 if ON_GPU else 2500, device=device, grad=False)
    (source,) = check(
        lambda x: x / x.flip(1).exp().cumsum(1).flip(1) - x.amax(1, True), [x], ["scan"]
    )
    assert "clusterArrive" in source
    assert "reverse_scan" in source


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(40_001,), (3001, 8)], ids=str)
def test_a_lone_long_scan_goes_by_pieces(shape, reverse, device):
    def function(x):
        return x.flip(0).cummax(0).values.flip(0) if reverse else x.cumsum(0)

    x = torch.randint(-9, 9, (shape[0] * MORE + 1, *shape[1:]), device=device)
    native_name = None if ON_GPU else "sm_90"
    large = x if ON_GPU else x.to("meta").repeat(256, *[1] * (x.dim() - 1))
    assert len(torch_fuser.explain(function, large, gpu=native_name).kernels) == 3
    assert_like_eager(function, [x])


@pytest.mark.parametrize("shape", [(3, 40, 8), (200, 9, 4), (2, 300, 33)], ids=str)
def test_columns(shape, device):
    x = random(*shape, device=device, grad=False)
    check(lambda x: x.sin().cumsum(1) * x, [x], ["outer scan"])


@pytest.mark.parametrize(("scan", "sharers"), [(torch.cumsum, 4), (torch.logcumsumexp, 1)])
def test_of_many_columns_only_cheap_ones_are_shared(scan, sharers, device):
    def function(x):
        return scan(x, 1)

    with emulating("sm_90"):
        assert_like_eager(function, [random(1100, 37, 128, device=device, grad=False)])
    (kernel,) = torch_fuser.explain(function, torch.empty(2048, 128, 128, device="meta")).kernels
    assert re.search(r"ThreadGroup<\d+, (\d+),", kernel.source)[1] == str(sharers)


def test_scans_and_reductions_of_a_row_share_a_kernel(device):
    def nucleus(x):
        chances = x.softmax(-1)
        kept = chances * (F.pad(chances.cumsum(-1), (1, -1)) < 0.7)
        return kept / kept.sum(-1, keepdim=True)

    check(nucleus, [random(9, 200, device=device, grad=False)], ["scan"])


def test_a_result_that_is_needed_in_another_order_is_stored(device):
    x = random(8, 64, device=device, grad=False)
    _, second = kernels_of(function := lambda x: x.cumsum(1)[:, 1:] * 2, [x])
    assert second.cuts == ["a scan's or a sort's result is needed in another order"]
    assert_like_eager(function, [x])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_backward_of_cumprod_is_right_at_zeros(axis, dynamic, device):
    x = torch.rand(24, 40, device=device) + 0.5
    x[3, 0] = x[0, 5] = x[7, 9] = x[7, 20] = x[11, 9] = x[-1, -1] = 0

    def function(x):
        return x.cumprod(axis)

    assert_like_eager(function, [x.requires_grad_()], compiled(function, dynamic=dynamic))


@pytest.mark.parametrize("op", [torch.cummax, torch.cummin, torch.logcumsumexp])
@pytest.mark.parametrize("axis", [0, 1])
def test_ties_nans_and_infinities(op, axis, device):
    x = torch.randint(3, (40, 40), device=device).float()
    x[:4, :20] = x[:20, :4] = -torch.inf
    x[9, 9] = x[9, 30] = x[30, 9] = torch.nan
    x[15, 15] = x[15, 25] = x[25, 15] = torch.inf
    with assert_fused(launches=1):
        actual = compiled(lambda x: op(x, axis))(x)
    torch.testing.assert_close(actual, op(x, axis), equal_nan=True)


@pytest.mark.parametrize("op", [torch.cummax, torch.logcumsumexp])
def test_gradients(op, device):
    x = random(5, 50, device=device)
    with assert_fused():
        actual = results_and_gradients(compiled(lambda x: op(x, 1)), [x])
    expected = results_and_gradients(lambda x: op(x, 1), [x])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def linear_recurrence(a, b, c, d):
    return [a * c, c * b + d]


def restarting_maximum(a, p, b, q):
    return [torch.where(q, b, torch.maximum(a, b)), p | q]


def step_by_step(combine, inputs):
    states = [[x[0] for x in inputs]]
    for step in range(1, len(inputs[0])):
        states.append(combine(*states[-1], *(x[step] for x in inputs)))
    return [torch.stack(column) for column in zip(*states)]


@pytest.mark.parametrize("combine", [linear_recurrence, restarting_maximum])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_users_own_function(combine, order, device):
    def prepare(x, y):
        other = y > 1 if combine is restarting_maximum else y
        return [x.sigmoid().permute(order), other.permute(order)]

    def function(x, y):
        return [it * 2 for it in associative_scan_op(combine, prepare(x, y), ())]

    x, y = torch.randn(2, 45, 70, device=device)
    with assert_fused():
        actual = compiled(function)(x, y)
    torch.testing.assert_close(actual, [it * 2 for it in step_by_step(combine, prepare(x, y))])


def test_the_op_outside_kernels(device):
    x = torch.randint(9, (3, 37), device=device)
    adding = "fuser 1; %a = tensor; %b = tensor; %c = aten.add.Tensor(%a, %b); return %c"
    assert torch.equal(torch.ops.fuser.associative_scan([x], 1, adding)[0], x.cumsum(1))
    with pytest.raises(RuntimeError, match="must take two tensors for each of the 2 inputs"):
        torch.ops.fuser.associative_scan([x, x], 1, adding)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", ["logcumsumexp", "cumsum", "softmax"])
def test_backward_looks_for_a_maximum_in_the_very_values_of_forward(name, checkpointed, device):
    def ordered(x):
        return getattr(x.exp(), name)(-1) * 2

    def function(x):
        y = checkpoint(ordered, x, use_reentrant=False) if checkpointed else ordered(x)
        return x - y.amax(-1, keepdim=True)

    x = random(40, 16, device=device)
    assert sum(saved.shape == x.shape for saved in saved_tensors(compiled(function), x)) == 2
    assert_like_eager(function, [x])
