"""Integer formulas that ptxas compiles wrongly, but for `opaque` in intrinsics.cuh."""

import pytest
import torch
import torch.nn.functional as F
from disassembly import disassemble
from helpers import assert_fused
from torch.fx.experimental.proxy_tensor import make_fx

import torch_fuser


def greater(a, b):
    return torch.where(a > b, a, b)


def padded_thrice(a, b, c):
    for _ in range(3):
        a = F.pad(a, (0, 2), mode="replicate")
    return a


FORMULAS = {
    "amax": lambda a, b, c: (-a).amax(0),
    "amin": lambda a, b, c: (0 - a).amin(1),
    "maximum": lambda a, b, c: torch.maximum(torch.maximum(-a, -b), c * -1),
    "where": lambda a, b, c: greater(greater(-a, -b), -c),
    "distance": lambda a, b, c: torch.maximum(a.abs(), b.abs()).clamp_min(2),
    "narrowed": lambda a, b, c: (-a.long()).to(a.dtype).amax(0),
    "widened": lambda a, b, c: (-a).long() + b.abs().long() + (-c > 0),
    "indices": padded_thrice,
}


def operands(dtype, device):
    least = torch.iinfo(dtype).min
    values = torch.randint(-100, 100, (3, 8, 4096), dtype=dtype, device=device)
    return list(values.masked_fill(values % 50 == 0, least))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_results_are_eagers(name, dtype, device):
    formula, inputs = FORMULAS[name], operands(dtype, device)
    fused = torch_fuser.fuse(make_fx(formula)(*inputs), inputs)
    with assert_fused():
        assert torch.equal(fused(*inputs), formula(*inputs))


@pytest.mark.parametrize("gpu", ["sm_90", "sm_100"])
def test_no_two_maxima_become_one_instruction(gpu, tmp_path, monkeypatch):
    """This sees the fault without a GPU."""
    monkeypatch.setenv("TORCH_FUSER_CACHE_DIR", str(tmp_path / "cache"))
    for dtype in (torch.int16, torch.int32):
        inputs = [torch.empty(12, 2048, dtype=dtype, device="meta") for _ in range(3)]
        for formula in FORMULAS.values():
            torch_fuser.explain(formula, *inputs, gpu=gpu)
    code = "".join(disassemble(tmp_path / "cache"))
    assert "VIMNMX" in code
    assert "VIMNMX3" not in code
