"""torch_fuser.fuse."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_accurate, assert_fused, run_python
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

import torch_fuser


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(16, 24), torch.nn.LayerNorm(24)
        self.register_buffer("scale", torch.rand(24))

    def forward(self, x):
        y = F.gelu(self.linear(x))
        y += 1
        return {"normalized": self.norm(y) * self.scale, "mean": y.sum(0) / x.size(0)}


TRACERS = {
    "symbolic_trace": lambda module, x: symbolic_trace(module),
    "make_fx": lambda module, x: make_fx(module)(x),
    "export": lambda module, x: torch.export.export(module, (x,)),
    "export_module": lambda module, x: torch.export.export(module, (x,)).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
@torch.no_grad()
def test_every_tracer(tracer, device):
    module, x = Block().to(device), torch.randn(5, 16, device=device)
    fused = torch_fuser.fuse(TRACERS[tracer](module, x), [x])
    assert "torch.ops.fuser.run" in fused.code
    assert "torch.ops.aten.gelu" not in fused.code
    with assert_fused():
        torch.testing.assert_close(fused(x), module(x))


@torch.no_grad()
def test_other_sizes_work_and_broken_assumptions_raise(device):
    module = Block().to(device)
    fused = torch_fuser.fuse(symbolic_trace(module), [torch.randn(5, 16, device=device)])
    x = torch.randn(9, 16, device=device)
    with assert_fused():
        torch.testing.assert_close(fused(x), module(x))
    with pytest.raises(AssertionError, match=r"needs x to be torch\.float32"):
        fused(x.double())
    with pytest.raises(AssertionError, match="needs size 1 of x to be 16"):
        fused(x[:, :8])


def test_gradients_reach_the_shared_parameters(device):
    module, x = Block().to(device).bfloat16(), torch.randn(5, 16, device=device).bfloat16()
    fused = torch_fuser.fuse(symbolic_trace(module), [x])

    def gradients(run, x):
        run.zero_grad()
        run(x)["normalized"].sum().backward()
        return [p.grad for p in (module if run is fused else run).parameters()]

    exact = gradients(copy.deepcopy(module).double(), x.double())
    assert_accurate(gradients(fused, x), gradients(module, x), exact)


def test_writes_to_inputs(device):
    def update(weight, gradient):
        weight.sub_(gradient.tanh() * 0.5)
        return weight.sum()

    weight, gradient = torch.randn(2, 40, device=device).unbind()
    expected = weight.clone()
    fused = torch_fuser.fuse(symbolic_trace(update), [weight, gradient])
    assert "torch.ops.fuser.run_" in fused.code
    with assert_fused():
        actual = fused(weight, gradient)
    torch.testing.assert_close((actual, weight), (update(expected, gradient), expected))


def test_runs_in_another_process(device, tmp_path):
    module, x = Block().to(device), torch.randn(5, 16, device=device)
    torch.save((torch_fuser.fuse(symbolic_trace(module), [x]), x, module(x)), tmp_path / "saved.pt")
    script = """
import sys, torch, torch_fuser
fused, x, expected = torch.load(sys.argv[1], weights_only=False)
with torch.no_grad():
    torch.testing.assert_close(fused(x), expected)
print(torch_fuser.stats().launches)
"""
    assert int(run_python("-c", script, tmp_path / "saved.pt")) > 0


def test_a_plain_module_is_refused():
    with pytest.raises(TypeError, match="Trace it first"):
        torch_fuser.fuse(Block(), [torch.randn(5, 16)])
