"""What earlier versions saved still loads, and computes the same.

Each folder of `saved/` was written by one version, and never changes. To add this version's:

    python test/python/test_saved.py test/python/saved/<version>
"""

import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_fused
from torch import nn
from torch.jit._script import script
from torch.jit._serialization import load
from torch.testing import assert_close

import torch_fuser

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(params=sorted((Path(__file__).parent / "saved").iterdir()), ids=lambda p: p.name)
def saved(request):
    return request.param


def test_a_program_with_writes_and_scalars(saved, device):
    program = (saved / "writes.txt").read_text()
    cache, keys = torch.zeros(2, 9, 8, device=device), torch.randn(2, 3, 8, device=device)
    expected = torch.zeros_like(cache)
    for start, scale in ((0, 0.5), (4, -3.0)):
        with assert_fused():
            (total,) = torch.ops.fuser.run_(program, [cache], [keys], [start, scale, True])
        expected[:, start : start + 3] = keys * scale
        assert_close((cache, total), (expected, (keys * scale).sum(-1, keepdim=True)))


def test_a_program_with_dynamic_axes(saved, device):
    program = (saved / "dynamic.txt").read_text()
    weight = torch.randn(16, device=device, dtype=torch.bfloat16)
    for batch, length in ((2, 5), (3, 7)):
        x = torch.randn(batch, length, 16, device=device, dtype=torch.bfloat16)
        with assert_fused():
            (y,) = torch.ops.fuser.run(program, [x, weight], [])
        expected = F.gelu(F.layer_norm(x, [16], weight), approximate="tanh").flatten(0, 1)
        assert_close(y, expected, atol=0.02, rtol=0.02)
        assert y.stride() == (1, batch * length)


def draw(folder, device):
    x, seed = torch.arange(12.0, device=device), torch.tensor([1234], device=device)
    return torch.ops.fuser.run((folder / "random.txt").read_text(), [x, seed], [])


def test_a_random_program_draws_the_same_numbers(saved, device):
    with assert_fused():
        drawn = draw(saved, device)
    assert_close(drawn, torch.load(saved / "drawn.pt", map_location=device), atol=0, rtol=0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(F.silu(self.linear(x)) + x)


class Named(nn.Module):
    def forward(self, x):
        return OrderedDict(shares=x.softmax(-1), rest=[x.sin() + 1, x.amax(0)])


@pytest.mark.parametrize("name", ["module.pt", "containers.pt"])
@torch.no_grad()
def test_a_fused_module(saved, name, device):
    fused, x, expected = torch.load(saved / name, map_location=device, weights_only=False)
    with assert_fused():
        actual = fused(x)
    assert type(actual) is type(expected)
    assert_close(actual, expected)


def test_a_torchscript_module(saved, device):
    x, total = torch.randn(4, 8, device=device), torch.ones(4, 8, device=device)
    module = load(saved / "script.pt", map_location=device)
    with assert_fused():
        y = module(x, total, 2.0)
    assert_close((y, total), (torch.add(x, x.tanh(), alpha=2), y + 1))


PROGRAMS = {
    "writes.txt": """fuser 1
%cache = written tensor
%keys = tensor
%start = int dynamic
%scale = float
%keep = bool
%length = aten.sym_size.int(%keys, 1)
%end = scalar.add(%start, %length)
%slot = aten.slice.Tensor(%cache, 1, %start, %end)
%scaled = aten.mul.Tensor(%keys, %scale)
%total = aten.sum.dim_IntList(%scaled, [-1], keepdim=%keep)
write %slot = %scaled
return %total
""",
    "dynamic.txt": """fuser 1
rounding eager
%x = tensor dynamic(0, 1)
%weight = tensor
%normed, _, _ = aten.native_layer_norm.default(%x, [16], %weight, None, 1e-05)
%y = rounded aten.gelu.default(%normed, approximate="tanh")
%rows = aten.reshape.default(%y, [-1, 16])
return %rows bfloat16 order(1, 0)
""",
    "random.txt": """fuser 1
%x = tensor
%seed = tensor
%noise = fuser.uniform.default(%seed, [3, 5], stream=1)
%dropped, %mask = fuser.dropout.default(%x, %seed, 0.5)
return %noise
return %dropped
return %mask
""",
}
ADD = "fuser 1\n%x = tensor\n%a = float\n%t = aten.tanh.default(%x)\n"
ADD += "%y = aten.add.Tensor(%x, %t, alpha=%a)\nreturn %y\n"
ACCUMULATE = "fuser 1\n%t = written tensor\n%y = tensor\n"
ACCUMULATE += "%s = aten.add.Tensor(%t, %y)\nwrite %t = %s\nreturn %y\n"


@torch.no_grad()
def save(folder):
    folder.mkdir()
    for name, text in PROGRAMS.items():
        (folder / name).write_text(text)
    torch.save(draw(folder, "cpu"), folder / "drawn.pt")
    x, block = torch.randn(4, 8), Block()
    fused = torch_fuser.fuse(torch.fx.symbolic_trace(block), [x])
    torch.save((fused, x, block(x)), folder / "module.pt")
    fused = torch_fuser.fuse(torch.export.export(Named(), (x,)), [x])
    torch.save((fused, x, Named()(x)), folder / "containers.pt")
    scripted = script(nn.Module())
    scripted.define(f"""
def forward(self, x: Tensor, total: Tensor, alpha: float):
    scalars: List[number] = [alpha]
    none: List[number] = []
    y = torch.ops.fuser.run({ADD!r}, [x], scalars)[0]
    return torch.ops.fuser.run_({ACCUMULATE!r}, [total], [y], none)[0]
""")
    scripted.save(folder / "script.pt")


if __name__ == "__main__":
    save(Path(sys.argv[1]))
