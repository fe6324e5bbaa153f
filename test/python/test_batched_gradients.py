"""Programs and compiled graphs on tensors that wrap others: batches, lazy zeros and negations."""

import pytest
import torch
from compiling import compiled
from declining import expect_declined
from helpers import assert_fused

from torch_fuser._library import native

run = torch.ops.fuser.run
SCALE = """fuser 1
    %x = tensor
    %w = tensor
    %y = aten.mul.Tensor(%x, %w)
    %total = aten.sum.dim_IntList(%y, [0])
    return %y float64 order(1, 0)
    return %total"""


def scale(x, w):
    return (x * w).double(), (x * w).sum(0)


def fused_scale(x, w):
    return tuple(run(SCALE, [x, w], []))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_older_vmap_runs_kernels_on_each_example(device):
    def nested(fn):
        vmap = torch._vmap_internals._vmap
        return vmap(vmap(fn, in_dims=(None, 0)), in_dims=(1, None))

    x, w = torch.randn(4, 2, 8, device=device), torch.randn(3, 8, device=device)
    with assert_fused(), expect_declined(0):
        found = nested(fused_scale)(x, w)
    torch.testing.assert_close(found, nested(scale)(x, w))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_each_example_is_written_to_by_itself(device):
    program = (
        "fuser 1\n%x = written tensor\n%y = tensor\n%z = aten.add.Tensor(%x, %y)\nwrite %x = %z"
    )

    def add(x, y):
        torch.ops.fuser.run_(program, [x], [y], [])
        return x

    x, y = torch.randn(2, 8, 3, device=device)
    expected = x + y
    with assert_fused(3), expect_declined(0):
        torch._vmap_internals._vmap(add, in_dims=1)(x, y)
    assert torch.equal(x, expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_batch_is_viewed_whatever_its_strides(device):
    program = """fuser 1
        %calls = written tensor
        %x = tensor
        %y = aten.neg.default(%x)
        %flat = aten.view.default(%y, [-1])
        %more = aten.add.Scalar(%calls, 1)
        write %calls = %more
        return %flat"""

    def flatten(x):
        return torch.ops.fuser.run_(program, [calls], [x], [])[0]

    x, calls = torch.randn(4, 3, 8, device=device), torch.zeros((), device=device)
    with expect_declined(1):
        found = torch._vmap_internals._vmap(flatten, in_dims=1)(x)
    assert torch.equal(found, -x.transpose(0, 1).flatten(1)) and calls == 1


def test_vmap_is_counted_and_gives_the_order_asked_for(device):
    x, w = torch.randn(3, 4, 8, device=device), torch.randn(8, device=device)
    with expect_declined(1):
        found = torch.vmap(fused_scale, (0, None))(x, w)
    torch.testing.assert_close(found, torch.vmap(scale, (0, None))(x, w))
    assert found[0].stride() == (32, 1, 4)


@pytest.mark.parametrize(
    "wrap",
    [torch._neg_view, lambda x: torch._efficientzerotensor(x.shape, device=x.device)],
    ids=["negated", "zero"],
)
def test_lazy_tensors_are_read_as_their_values(wrap, device):
    x, w = wrap(torch.randn(4, 8, device=device)), torch.randn(8, device=device)
    with assert_fused():
        found = fused_scale(x, w)
    torch.testing.assert_close(found, scale(x.clone(), w))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("vmap", [torch.vmap, torch._vmap_internals._vmap], ids=["new", "older"])
def test_a_graph_lays_out_and_views_a_batch(vmap, device):
    def step(name, source, *operands, order=None):
        results, is_view = [(source + 1, order)], name != "neg"
        operands = [native.Slot(source), *operands]
        return native.Step.of_operator(f"aten::{name}", "", operands, {}, results, is_view)

    steps = [step("neg", 0, order=[1, 0]), step("t", 1), step("view", 2, [-1])]
    runner = native.GraphRunner(1, steps, [native.Slot(3)])
    x = torch.randn(3, 4, 8, device=device)
    for _ in range(2):
        assert torch.equal(vmap(lambda row: runner.run([row])[0])(x), -x.mT.flatten(1))
        assert torch.equal(runner.run([x[0]])[0], -x[0].t().flatten())


def layer(x, w):
    y = (x.sin() * x).softmax(0).t().reshape(2, 2, 3)
    return (y.flatten(0, 1) @ w).tanh()


def batches_of_gradients(fn, inputs, how):
    y = fn(*inputs)
    seeds = torch.eye(y.numel(), device=y.device).view(-1, *y.shape)

    def gradients(seed, **settings):
        return torch.autograd.grad(y, inputs, seed, retain_graph=True, **settings)

    plain = gradients(seeds[0])  # what a graph learns from this call must not serve the batch
    if how == "negated":
        return plain, gradients(torch._neg_view(seeds[1])), gradients(seeds[2])
    return plain, gradients(seeds, is_grads_batched=True), gradients(seeds[2])


@pytest.mark.parametrize("how", ["is_grads_batched", "negated"])
def test_backward_of_a_compiled_function(how, device):
    inputs = [torch.randn(size, device=device, requires_grad=True) for size in ((3, 4), (3, 2))]
    with assert_fused(unfused=["matmul"]):
        found = batches_of_gradients(compiled(layer), inputs, how)
    torch.testing.assert_close(found, batches_of_gradients(layer, inputs, how))


def test_vectorized_jacobian(device):
    def fn(x):
        return (x.sin() * x).softmax(0)

    x = torch.randn(4, device=device)
    with assert_fused(), expect_declined(0):
        found = torch.autograd.functional.jacobian(compiled(fn), x, vectorize=True)
    torch.testing.assert_close(found, torch.autograd.functional.jacobian(fn, x))
