"""Matmuls whose huge matrix has rows of an odd length, and is a result or a gradient."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, random
from helpers import assert_accurate, assert_fused

import torch_fuser
from torch_fuser._fx.optimize import library_ops, unaligned

BF16 = torch.bfloat16


def head(x, weight):
    return F.linear(x.tanh(), weight)


def operands(device, words=257, tokens=(2, 128)):
    return [random(*shape, 8, device=device, dtype=BF16) for shape in (tokens, (words,))]


@pytest.fixture
def phased(monkeypatch):
    """Makes small matrices count as huge, and collects the length of each that runs in phases."""
    monkeypatch.setattr(unaligned, "LEAST_ELEMENTS", 0)
    monkeypatch.setattr(library_ops, "MIN_PADDED_SIDE", 8)
    lengths, start = [], unaligned._Phases.__init__

    def record(self, length, device):
        lengths.append(length)
        start(self, length, device)

    monkeypatch.setattr(unaligned._Phases, "__init__", record)
    return lengths


@pytest.mark.parametrize("words", range(257, 264))
def test_each_element_is_counted_once(words, phased, device):
    x, weight, huge = (
        torch.randint(-1, 2, shape, device=device).to(BF16)
        for shape in ((24, 8), (words, 8), (25, words))
    )
    for a, b in ((x, weight.t()), (huge[1:], weight), (huge[1:].t(), x)):
        assert torch.equal(unaligned.MM_IN_PHASES(a, b), a @ b)
    assert phased == [words] * 3


def test_a_head_trains_in_phases(phased, device):
    assert_like_eager(head, operands(device), unfused=["matmul"])
    assert phased == [257] * 3


@pytest.mark.parametrize(
    ("function", "tokens", "count"),
    [
        (lambda x, weight: head(x, weight).tanh(), (2, 128), 0),
        (head, (3, 85), 0),
        (head, (2, 32), 1),
    ],
    ids=["kernels pad for free", "no whole phases", "too few rows for backward"],
)
def test_other_heads_are_padded(function, tokens, count, phased, device):
    assert_like_eager(function, operands(device, tokens=tokens), unfused=["matmul"])
    assert len(phased) == count


def test_a_batch_of_gradients(phased, device):
    x, weight = operands(device)
    batch = torch.randn(2, 2, 128, 257, device=device, dtype=BF16)

    def gradients(function, x, weight):
        logits = function(x, weight)
        return torch.autograd.grad(logits, (x, weight), batch.to(logits), is_grads_batched=True)

    with assert_fused(unfused=["matmul"]):
        found = gradients(compiled(head), x, weight)
    exact = gradients(head, x.double(), weight.double())
    assert_accurate(found, gradients(head, x, weight), exact)
    assert len(phased) == 1 + 2 * 2


def test_gpt2s_logits_are_never_copied():
    x, weight = (random(n, 768, device="meta", dtype=BF16) for n in (16384, 50257))
    kernels = torch_fuser.explain(head, x, weight).kernels
    assert max(kernel.bytes_moved for kernel in kernels) <= 3 * x.nbytes
