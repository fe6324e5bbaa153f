"""Casts to and from float8, and the ops that move it, bit for bit against eager."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from bitwise import assert_fuses_exactly, assert_same_bits, every_code
from compiling import compiled, results_and_gradients
from declining import allow_declined
from helpers import assert_fused

import torch_fuser

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FLOAT8 = [E4M3, E5M2, E8M0]
each_float8 = pytest.mark.parametrize("dtype", FLOAT8, ids=str)


def casts(x, dtypes):
    """As one program, which is quicker to compile than a graph."""
    names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    lines = [f"%{name} = aten._to_copy.default(%x, dtype={name})" for name in names]
    lines += [f"return %{name}" for name in names]
    with assert_fused(1):
        return torch.ops.fuser.run("\n".join(["fuser 1", "%x = tensor", *lines]), [x], [])


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, *FLOAT8], ids=str)
@pytest.mark.parametrize("step", [1, 3], ids=["vectors", "scalars"])
def test_a_cast_of_every_code(source, step, device):
    x = every_code(source, device).repeat(step)[::step]
    if source in FLOAT8:  # eager's sign for the cast of such a NaN depends on the device
        x = every_code(source, device)[~every_code(source, device).float().isnan()]
        x = x.repeat(step)[::step]
    assert_same_bits(casts(x, FLOAT8), [x.to(dtype, copy=True) for dtype in FLOAT8])


@each_float8
def test_float32_at_and_beside_every_code_and_every_tie(dtype, device):
    codes = every_code(dtype, device).double()
    codes = codes[codes.isfinite()].abs().unique()
    ends = codes[-1] * codes.new_tensor([8 / 7, 15 / 14, 2])  # the next code, if there were one
    ties = torch.cat([(codes[1:] + codes[:-1]) / 2, (codes[-1] + ends) / 2])
    others = codes.new_tensor([0, 1e-45, 2**-128, 3.4e38, math.inf, math.nan])
    bits = torch.cat([codes, ends, ties, others]).float().view(torch.int32)
    bits = torch.cat([bits - 1, bits, bits + 1])
    drawn = torch.randint(2**31, (4096,), device=device, dtype=torch.int32)
    x = torch.cat([bits, drawn, bits | -(2**31), drawn | -(2**31)]).view(torch.float32)
    assert_same_bits(casts(x, [dtype]), [x.to(dtype)])


@each_float8
@pytest.mark.parametrize("step", [1, 3], ids=["vectors", "scalars"])
def test_every_code_widens(dtype, step, device):
    x = every_code(dtype, device).repeat(step)[::step]
    wider = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for got, want in zip(casts(x, wider), (x.to(each) for each in wider)):
        assert torch.equal(got.isnan(), want.isnan())
        assert_same_bits(got[~want.isnan()], want[~want.isnan()])


@pytest.mark.parametrize("source", [torch.float64, torch.int64, torch.uint8, torch.bool], ids=str)
def test_a_cast_of_other_dtypes(source, device):
    x = (torch.arange(1000, device=device, dtype=torch.float64) * 0.73).to(source)
    assert_same_bits(casts(x, FLOAT8), [x.to(dtype) for dtype in FLOAT8])


@each_float8
def test_a_cast_rounds_though_nothing_stores_it(dtype, device):
    def function(x):
        converted = torch.ops.prims.convert_element_type(x * 3, dtype)
        return x - x.to(dtype).float(), converted.float() + 1

    assert_fuses_exactly(function, torch.randn(7, 33, device=device), launches=1)


@each_float8
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_movement_keeps_every_code(dtype, dynamic, device):
    if device == "cuda" and dtype == torch.float8_e8m0fnu:
        pytest.skip("eager has no cat of this dtype on a GPU")

    def function(x, rows, mask):
        return (
            x.t().contiguous(),
            torch.cat([x[:, 3:], x], 1),
            torch.stack([x, x[:1].expand_as(x)], -1),
            F.pad(x, (1, 2, 0, 1), value=2.0),
            x[rows],
            x.index_select(1, rows),
            torch.where(mask, x, torch.full_like(x, 0.3)),
            x.repeat(2, 1),
        )

    x = every_code(dtype, device).repeat(6).view(32, 48)
    rows = torch.randint(32, (40,), device=device)
    assert_fuses_exactly(
        function, x, rows, torch.rand(32, 48, device=device) < 0.5, dynamic=dynamic
    )


def test_a_gather(device):
    x, index = every_code(E4M3, device).view(8, 32), torch.randint(32, (8, 5), device=device)
    with assert_fused(1):
        actual = compiled(lambda x, index: x.gather(1, index))(x, index)
    assert_same_bits(actual, x.view(torch.uint8).gather(1, index).view(E4M3))


def test_a_zero_of_e8m0_is_its_least_code(device):
    program = """fuser 1
        %x = tensor
        %spread = aten.slice_backward.default(%x, [12], 0, 2, 10, 1)
        %wide = aten._to_copy.default(%spread, dtype=float32)
        return %wide"""
    x = torch.ones(8, device=device).to(E8M0)
    with assert_fused(1):
        (actual,) = torch.ops.fuser.run(program, [x], [])
    assert actual.tolist() == [2**-127] * 2 + [1] * 8 + [2**-127] * 2


def test_a_write_to_a_cache(device):
    def function(cache, keys, scale):
        cache[:, 2:5] = (keys.float() * scale).to(cache.dtype)

    keys, scale = torch.randn(2, 3, 16, device=device), torch.tensor(9.0, device=device)
    actual, eager = (torch.zeros(2, 8, 16, device=device, dtype=E4M3) for _ in range(2))
    with assert_fused():
        compiled(function)(actual, keys, scale)
    function(eager, keys, scale)
    assert_same_bits(actual, eager)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_gradients_are_rounded_to_float8_too(dynamic, device):
    def function(x, scale):
        return (x * scale).to(E4M3).t().float() * 3, (x * 2).to(E5M2).float() * x

    inputs = torch.randn(9, 40, device=device, requires_grad=True), torch.rand(9, 1, device=device)
    with assert_fused():
        actual = results_and_gradients(compiled(function, dynamic=dynamic), inputs)
    torch.testing.assert_close(actual, results_and_gradients(function, inputs))


def test_backward_reads_a_saved_float8(device):
    def function(x, weight, scale):
        return x * (weight.float() * scale)

    x = torch.randn(9, 40, device=device, requires_grad=True)
    inputs = x, torch.randn(9, 40, device=device).to(E4M3), torch.rand(9, 1, device=device)
    with assert_fused(2):
        actual = results_and_gradients(compiled(function), inputs)
    assert_same_bits(actual, results_and_gradients(function, inputs))


@pytest.mark.parametrize(
    "statement",
    [
        "aten.add.Tensor(%x, %x)",
        "aten.mul.Tensor(%x, %wide)",
        "aten.exp.default(%x)",
        "aten.sum.default(%x)",
        "aten.sum.default(%wide, dtype=float8_e4m3fn)",
        "aten.cat.default([%x, %wide])",
        "aten.where.self(%mask, %x, %wide)",
        "aten.arange.default(4, dtype=float8_e5m2)",
        "aten.full_like.default(%x, 1000.0)",
        "aten.full_like.default(%x, inf)",
        "aten.full_like.default(%x, 0.0, dtype=float8_e8m0fnu)",
    ],
)
def test_what_eager_refuses_is_refused(statement, device):
    program = f"fuser 1\n%x = tensor\n%wide = tensor\n%mask = tensor\n%y = {statement}\nreturn %y"
    wide = torch.ones(4, device=device)
    inputs = {"x": wide.to(E4M3), "wide": wide, "mask": wide > 0}
    try:
        expected = eval(statement.replace("%", ""), vars(torch) | {"aten": torch.ops.aten} | inputs)
    except RuntimeError as error:
        start = str(error)[:20].partition("_cpu")[0]  # a factory runs there
        with pytest.raises(RuntimeError, match=re.escape(start)), allow_declined():
            torch.ops.fuser.run(program, [*inputs.values()], [])
    else:
        assert device == "cuda"  # where eager takes a few more
        with allow_declined():
            assert_same_bits(torch.ops.fuser.run(program, [*inputs.values()], []), [expected])


def test_a_choice_among_float8_is_not_rounded_again(device):
    """ptxas crashed on a kernel that did."""

    def function(x, y, mask):
        chosen = torch.where(mask, x, torch.where(mask.flip(0), y, x.flip(0)))
        return chosen, chosen.half(), chosen.view(torch.uint8) + 1

    x = torch.arange(256, device=device).to(torch.uint8).view(E4M3)
    inputs = x, x.view(torch.uint8).roll(3).view(E4M3), torch.rand(256, device=device) < 0.5
    (kernel,) = torch_fuser.explain(function, *inputs).kernels
    assert "roundTo<Float8" not in kernel.source
    with assert_fused(1):
        chosen, _, codes = compiled(function)(*inputs)
    bits = [each.view(torch.uint8) for each in inputs[:2]]
    expected = torch.where(
        inputs[2], bits[0], torch.where(inputs[2].flip(0), bits[1], bits[0].flip(0))
    )
    assert_same_bits([chosen.view(torch.uint8), codes], [expected, expected + 1])


def test_other_ops_on_float8_stay_in_pytorch_and_their_neighbours_fuse(device):
    def function(x):
        return ((x * 2).to(E4M3) == (x + 1).to(E4M3)).float() + x

    assert_fuses_exactly(function, torch.randn(64, device=device), launches=2, unfused=["eq"])


def test_the_checks_take_float8(device):
    def function(x, codes):
        return (x * codes.float()).to(E4M3), x.to(E5M2).float() + 1

    inputs = torch.randn(8, 16, device=device), torch.randn(8, 16, device=device).to(E5M2)
    with assert_fused():
        assert_same_bits(compiled(function, options={"check": True})(*inputs), function(*inputs))


@pytest.mark.parametrize("gpu", ["sm_80", "sm_89", "sm_90"])
def test_every_conversion_compiles(gpu):
    def function(x):
        return [x.to(dtype) for dtype in FLOAT8], sum(x.to(dtype).float() for dtype in FLOAT8)

    report = torch_fuser.explain(function, torch.empty(1 << 20, device="meta"), gpu=gpu)
    assert [kernel.spill_bytes for kernel in report.kernels] == [0] and not report.unfused
