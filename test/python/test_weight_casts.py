"""What autocast adds to a training step: a cast of each weight, and one of each gradient."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, random
from helpers import DEVICE, assert_fused
from torch.utils.checkpoint import checkpoint

import torch_fuser
from torch_fuser._fx.execute import weight_casts

BF16 = torch.bfloat16


def autocast(function, dtype=BF16):
    def wrapped(*inputs):
        with torch.autocast(DEVICE, dtype):
            return function(*inputs)

    return wrapped


def layers(x, *weights):
    for weight in weights:
        x = F.linear(x, weight).tanh()
    return x


def tied(ids, table):
    return F.linear(F.embedding(ids, table, padding_idx=2).tanh(), table).tanh()


def operands(device, widths=(8, 24, 16, 40, 8, 16)):
    weights = [random(n, k, device=device, grad=False) / 4 for k, n in pairwise(widths)]
    return [torch.randn(40, widths[0], device=device), *(w.requires_grad_() for w in weights)]


def lone_casts(function, inputs, phase, **options):
    report = torch_fuser.explain(function, *inputs, options=options)
    return [k for k in report.kernels if k.phase == phase and set(k.ops) == {"aten._to_copy"}]


@pytest.fixture
def wide_products(monkeypatch):
    """Gives the CPU the matmul that a GPU has."""
    monkeypatch.setattr(weight_casts, "has_wide_products", lambda *_: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
        yield


@pytest.mark.usefixtures("wide_products")
def test_one_kernel_casts_every_weight_and_none_their_gradients(device):
    function, inputs = autocast(layers), operands(device)
    assert [len(lone_casts(function, inputs, phase)) for phase in ("forward", "backward")] == [1, 0]
    assert_like_eager(function, inputs, unfused=["matmul"])


@pytest.mark.usefixtures("wide_products")
def test_backward_casts_them_again_from_any_strides(device):
    function = autocast(lambda *inputs: checkpoint(layers, *inputs, use_reentrant=False))
    fused = compiled(function)

    def transposing(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
            return fused(*inputs)

    assert_like_eager(function, operands(device), transposing, unfused=["matmul"])


@pytest.mark.usefixtures("wide_products")
def test_a_batch_of_gradients(device):
    ids, table = torch.randint(5, (6,), device=device), random(40, 32, device=device)
    batch = torch.randn(3, 6, 40, device=device, dtype=BF16)
    with assert_fused(unfused=["matmul"]):
        logits = compiled(autocast(tied))(ids, table)
        (together,) = torch.autograd.grad(logits, table, batch, True, is_grads_batched=True)
        apart = [torch.autograd.grad(logits, table, each, True)[0] for each in batch]
    torch.testing.assert_close(together, torch.stack(apart))


def test_gradients_still_round_where_that_can_be_seen(device):
    inputs = operands(device)
    assert len(lone_casts(autocast(layers, torch.float16), inputs, "backward")) == 5
    assert len(lone_casts(autocast(layers), inputs, "backward", eager_rounding=True)) == 5


def test_large_weights_are_no_list_if_nothing_keeps_their_copies():
    def function(x, *weights):
        return layers(x, *(weight.to(BF16) for weight in weights))

    x, weights = torch.empty(64, 1024, dtype=BF16), [torch.empty(1024, 1024) for _ in range(5)]
    names = {kernel.name for kernel in lone_casts(function, [x, *weights], "forward")}
    assert names == {"fuser_copy"}


def test_a_matmul_that_fused_ops_read_stays_narrow():
    x = torch.empty(512, 512, device="meta", dtype=BF16)
    (kernel,) = torch_fuser.explain(lambda x: (x @ x).float().sum(-1), x).kernels
    assert kernel.bytes_moved == 512 * (2 * 512 + 4)


@pytest.mark.usefixtures("wide_products")
@pytest.mark.parametrize("function", [tied, autocast(tied)], ids=["plain", "autocast"])
def test_an_embedding_adds_its_rows_to_a_tied_heads_gradient(function, device):
    inputs = [torch.randint(5, (6,), device=device), random(2000, 32, device=device)]
    kernels = [k for k in torch_fuser.explain(function, *inputs).kernels if k.phase == "backward"]
    assert max(kernel.bytes_moved for kernel in kernels) < inputs[1].nbytes
    assert_like_eager(function, inputs, unfused=["matmul"])


def test_two_lookups_in_one_table(device):
    def function(ids, table):
        return F.embedding(ids, table) * F.embedding(ids.flip(0), table) + table[:6]

    inputs = [torch.randint(9, (6,), device=device), random(9, 8, device=device)]
    assert_like_eager(function, inputs)


def test_a_scatter_leaves_a_matmul_that_is_read_again_as_it_was(device):
    def function(x, index, rows):
        product, other = x @ x.t(), x.t() @ x
        return product.index_add(0, index, rows), product.sum(0), other.index_add(0, index, other)

    x, rows = (random(40, 40, device=device, grad=False) for _ in range(2))
    assert_like_eager(function, [x, torch.randperm(40, device=device), rows], unfused=["matmul"])


def test_what_follows_a_scatter_into_a_matmul_sees_it(device):
    def function(x, index, rows):
        y = (x @ x.t()).index_add(0, index, rows).index_add(0, index.flip(0), rows.tanh())
        return y, (y @ x).sin()

    x, rows = (random(40, 40, device=device) for _ in range(2))
    assert_like_eager(function, [x, torch.randperm(40, device=device), rows], unfused=["matmul"])
