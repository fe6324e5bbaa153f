"""The recorded derivative of each op in the table. `--slow` checks OpInfo samples of them all."""

import itertools

import pytest
import torch
from declining import allow_declined, expect_declined
from helpers import DEVICE, assert_fused
from op_calls import Call
from torch.utils._pytree import tree_map_only

import torch_fuser

aten = torch.ops.aten


def derivatives(results, leaves, twice):
    roots = [result for result in results if result is not None and result.requires_grad]
    if not roots:
        return []
    seeds = [torch.arange(x.numel()).cos().view(x.shape).to(x).requires_grad_(twice) for x in roots]
    found = torch.autograd.grad(roots, leaves, seeds, allow_unused=True, create_graph=twice)
    return [*found, *derivatives(found, leaves + seeds, twice=False)] if twice else found


def as_leaves(call):
    def leaf(tensor):
        if not tensor.is_floating_point():
            return tensor.clone()
        return tensor.detach().double().clone().requires_grad_()

    return Call(call.op, *tree_map_only(torch.Tensor, leaf, (call.args, call.kwargs)))


def both_ways(call, twice=False):
    """Functions that give the derivatives of the call as a program, and in eager."""
    leaves = [tensor for tensor in call.tensors if tensor.requires_grad]
    return (
        lambda: derivatives(call.run([x is not None for x in call.eager()]), leaves, twice),
        lambda: derivatives(call.eager(), leaves, twice),
    )


def special_calls(device):
    """Their backward calls an op that the table lacks, or writes in place."""

    def randn(*shape):
        return torch.randn(shape, device=device)

    x, image = randn(4, 6), randn(2, 4, 4, 6)
    rows, pixels = (torch.randint(4, size, device=device) for size in ((4, 1), (2, 4, 6)))
    return {
        aten.chunk.default: (x, 4, 1),
        aten.split_with_sizes.default: (x, [1, 3]),
        aten.unbind.int: (x,),
        aten.glu.default: (x,),
        aten.log_sigmoid.default: (x,),
        aten.softshrink.default: (x,),
        aten._prelu_kernel.default: (x, randn(6)),
        aten.logit.default: (x, 0.1),
        aten.max.dim: (x, 0),
        aten.gather.default: (x, 1, rows),
        aten.cross_entropy_loss.default: (image, pixels),
        aten.adaptive_avg_pool2d.default: (image, [2, 2]),
        aten.linalg_vector_norm.default: (x, 3, [1]),
        aten.maximum.default: (x.round(), x.flip(0).round()),
        aten.std.dim: (x, [1]),
    }


@pytest.mark.parametrize("op", list(special_calls("meta")), ids=str)
def test_ops_whose_backward_needs_rewriting(op, device):
    call = as_leaves(Call(op, special_calls(device)[op], {}))
    fused, eager = both_ways(call)
    with assert_fused(), expect_declined(0):
        torch.testing.assert_close(fused(), eager())


def test_group_norm_twice(device):
    x, weight = torch.randn(2, 4, 3, device=device), torch.randn(4, device=device)
    call = as_leaves(Call(aten.group_norm.default, (x, 2, weight), {}))
    fused, eager = both_ways(call, twice=True)
    with assert_fused(), expect_declined(0):
        torch.testing.assert_close(fused(), eager())


# Their backward scatters, or calls a function that kernels lack.
LEFT_TO_PYTORCH = {"embedding", "gather", "index", "index_select", "pad", "prod", "polygamma"}
LEFT_TO_PYTORCH |= {"adaptive_avg_pool1d", "adaptive_avg_pool2d"}


def opinfo_calls():
    """A few differentiable calls of each op."""
    from test_opinfo import OPS, calls_of

    seen = {}
    for op in OPS:
        if not op.supports_autograd or torch.float64 not in op.supported_dtypes(DEVICE):
            continue
        samples = list(op.sample_inputs(DEVICE, torch.float64, requires_grad=True))
        for sample in samples[:: len(samples) // 3 + 1]:
            for call in map(as_leaves, calls_of(op, sample)):
                is_plain = not call.updated and "empty" not in call.name
                is_plain &= call.op not in (aten.dropout.default, aten.one_hot.default)
                has_rows = all(t.numel() for t in call.tensors) and any(
                    t.dim() for t in call.tensors
                )
                if (
                    is_plain
                    and has_rows
                    and next(seen.setdefault(call.name, itertools.count())) < 3
                ):
                    yield call


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_op():
    declined, checked = set(), set()
    for call in opinfo_calls():
        fused, eager = both_ways(call)
        try:
            expected = eager()
        except RuntimeError:  # an operand has no derivative
            continue
        if not expected:
            continue
        before = torch_fuser.stats().declined
        with allow_declined():
            torch.testing.assert_close(fused(), expected, equal_nan=True, msg=str(call))
        checked.add(call.name)
        if torch_fuser.stats().declined > before:
            declined.add(call.name.split(".")[1])
    assert len(checked) > 150 and declined <= LEFT_TO_PYTORCH
