"""A fused module through torch.export.save, and into another process."""

import io

import pytest
import torch
from helpers import assert_fused, run_python
from torch.export import Dim, export
from torch.fx import symbolic_trace

import torch_fuser


class Block(torch.nn.Module):
    """One program takes no scalars, and the other an integer and a float."""

    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.LayerNorm(8), torch.nn.Linear(8, 8)

    def forward(self, x):
        y = self.linear(self.norm(x)).tanh()
        return {"y": y * x.size(0) ** -0.5 + x.size(0) ** 3}


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file).module()


LOADER = """
import sys, torch, torch_fuser
module = torch.export.load(sys.argv[1]).module()
x, expected = torch.load(sys.argv[2])
torch.testing.assert_close(module(x), expected)
now = torch_fuser.stats()
print(now.launches, now.fallbacks, now.declined)
"""


def test_another_process_runs_it_with_other_sizes(device, tmp_path):
    model, x = Block().to(device), torch.randn(3, 2, 8, device=device)
    fused = torch_fuser.fuse(symbolic_trace(model), [x])
    program = export(fused, (x,), dynamic_shapes=[{0: Dim.DYNAMIC}])
    calls = program.graph.find_nodes(
        op="call_function", target=torch.ops.fuser._run_exported.default
    )
    assert {"".join(sorted(set(call.args[3]))) for call in calls} == {"", "fi"}
    torch.export.save(program, tmp_path / "block.pt2")
    other = torch.randn(5, 2, 8, device=device)
    with assert_fused(2, unfused=["matmul"]):
        torch.testing.assert_close(fused(other), model(other))
    torch.save((other, model(other)), tmp_path / "data.pt")
    printed = run_python("-c", LOADER, tmp_path / "block.pt2", tmp_path / "data.pt")
    assert printed.split() == ["2", "0", "0"]


@pytest.mark.parametrize("strict", [False, True])
def test_gradients_after_loading(device, strict):
    model, x = Block().to(device), torch.randn(3, 2, 8, device=device)
    loaded = reloaded(export(torch_fuser.fuse(symbolic_trace(model), [x]), (x,), strict=strict))
    with assert_fused(unfused=["matmul"]):
        loaded(x)["y"].sum().backward()
    model(x)["y"].sum().backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(loaded.get_parameter(name).grad, parameter.grad)


@pytest.mark.parametrize("nested", [False, True])
def test_it_is_exported_in_the_mode_that_it_is_in(device, nested):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout()).to(device)
    x = torch.randn(3, 8, device=device)
    fused = torch_fuser.fuse(symbolic_trace(model), [x]).eval()
    root = torch.nn.Sequential(fused) if nested else fused
    with pytest.raises(RuntimeError, match="Call it once in this mode before exporting it"):
        export(root, (x,))
    fused(x)
    loaded = reloaded(export(root, (x,)))
    with assert_fused(1, unfused=["randint"]), torch.no_grad():
        torch.testing.assert_close(loaded(x), model.eval()(x))


def test_writes_and_their_check_for_overlaps(device):
    def accumulate(total, x):
        total.add_(x.sin())
        return total * x

    total, x = torch.randn(2, 6, device=device)
    fused = torch_fuser.fuse(symbolic_trace(accumulate), [total, x])
    loaded = reloaded(export(fused, (total.clone(), x.clone())))
    ours, theirs = total.clone(), total.clone()
    with assert_fused(1):
        torch.testing.assert_close(loaded(ours, x), accumulate(theirs, x))
    torch.testing.assert_close(ours, theirs)
    with pytest.raises(AssertionError, match="must be another tensor"):
        loaded(ours, ours)
