"""@torch_fuser.op, and the ready ops."""

import pytest
import torch
import torch.nn.functional as F
import workloads
from compiling import assert_like_eager, random, results_and_gradients
from helpers import assert_fused
from torch.jit._script import script

import torch_fuser
from torch_fuser import ops


def plain(x: torch.Tensor, bias: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    return F.gelu(x + bias) * scale / x.shape[0]


fused = torch_fuser.op(plain)


@torch_fuser.op
def noisy(x: torch.Tensor) -> torch.Tensor:
    return F.dropout(x, 0.5)


def inputs(device, rows=5, **settings):
    return [random(rows, 24, device=device, **settings), random(24, device=device, **settings)]


def test_is_an_operator():
    assert fused is torch.ops.fuser.plain
    assert torch._C._dispatch_has_kernel_for_dispatch_key("fuser::plain", "CUDA")


@pytest.mark.parametrize("grad", [False, True])
def test_any_shapes_and_dtypes(grad, device):
    for rows in (5, 7, 9, 1):
        assert_like_eager(plain, inputs(device, rows, grad=grad), fused)
    assert_like_eager(plain, [*inputs(device, dtype=torch.bfloat16, grad=grad), 0.5], fused)


def test_opcheck(device):
    results = torch.library.opcheck(fused.default, (*inputs(device), 2.0))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "fuser"])
def test_under_torch_compile(backend, device):
    run = torch.compile(lambda x, bias: fused(x, bias) * 2, backend=backend, fullgraph=True)
    assert_like_eager(lambda x, bias: plain(x, bias) * 2, inputs(device), run)


def test_fuses_with_its_neighbours(device):
    assert (
        len(torch_fuser.explain(lambda *t: fused(*t).sin(), *inputs(device, grad=False)).kernels)
        == 1
    )


def test_in_torchscript(device):
    def call(x, bias):
        return torch.ops.fuser.plain(x, bias)

    assert_like_eager(plain, inputs(device), script(call))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_backward_of_a_random_op_uses_forwards_numbers(backend, device):
    x = torch.ones(200, device=device, requires_grad=True)
    y = (torch.compile(lambda x: noisy(x), backend=backend) if backend else noisy)(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_results_are_fresh(device):
    @torch_fuser.op
    def same(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return x, x.t()

    x = random(3, 4, device=device, grad=False)
    first, second = same(x)
    assert len({tensor.data_ptr() for tensor in (x, first, second)}) == 3
    assert torch.equal(second, x.t())


def test_bad_functions_are_refused(device):
    def untyped(x):
        return x

    def run(x: torch.Tensor) -> torch.Tensor:
        return x

    def writes(x: torch.Tensor) -> torch.Tensor:
        return x.add_(1)

    with pytest.raises(ValueError, match="type annotation"):
        torch_fuser.op(untyped)
    with pytest.raises(ValueError, match="is taken"):
        torch_fuser.op(run)
    with pytest.raises(RuntimeError, match="must not write"):
        torch_fuser.op(writes)(torch.ones(3, device=device))


def test_a_new_definition_replaces_the_old(device):
    for factor in (2, 3):

        @torch_fuser.op
        def scaled(x: torch.Tensor, factor: int = factor) -> torch.Tensor:
            return x * factor + 1

        with assert_fused():
            assert torch.ops.fuser.scaled(torch.ones(4, device=device)).tolist() == [factor + 1] * 4


ROWS, ROW = (5, 32), (32,)
READY = {
    "rms_norm": (workloads.rms_norm, [ROWS, ROW]),
    "add_rms_norm": (workloads.add_rms_norm, [ROWS, ROWS, ROW]),
    "layer_norm": (workloads.layer_norm, [ROWS, ROW, ROW]),
    "swiglu": (workloads.swiglu, [ROWS]),
    "rope": (
        lambda x, cos, sin: x * cos + workloads.rotate_half(x) * sin,
        [(2, *ROWS), ROWS, ROWS],
    ),
    "softmax": (workloads.softmax, [ROWS]),
}


@pytest.mark.parametrize("name", READY)
def test_ready_op(name, device):
    reference, shapes = READY[name]
    tensors = [random(*shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    assert_like_eager(reference, tensors, getattr(torch.ops.fuser, name))


def test_ready_cross_entropy(device):
    tensors = [random(*ROWS, device=device, dtype=torch.bfloat16), torch.arange(5, device=device)]
    with assert_fused():
        actual = results_and_gradients(ops.cross_entropy, tensors)
    torch.testing.assert_close(actual, results_and_gradients(workloads.cross_entropy, tensors))
