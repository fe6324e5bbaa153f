"""Quantization as models write it: its values, and at full size its kernels, bytes and spills."""

import re

import pytest
import torch
import torch.nn.functional as F
from bitwise import assert_fuses_exactly
from compiling import compiled
from helpers import assert_fused

import torch_fuser

BF16, E4M3, E8M0 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu


def by_rows(x):
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) * (1 / 448)
    return (x.float() / scale).clamp(-448, 448).to(E4M3), scale


def by_blocks(x):
    values, scales = by_rows(x.unflatten(-1, (-1, 128)))
    return values.flatten(-2), scales.squeeze(-1)


def by_powers_of_two(x):
    """Microscaling: each 32 elements share an exponent."""
    blocks = x.unflatten(-1, (-1, 32)).float()
    largest = blocks.abs().amax(-1, keepdim=True)
    scales = ((largest.view(torch.int32) >> 23) - 8).clamp(0, 254).to(torch.uint8).view(E8M0)
    values = (blocks / scales.float()).clamp(-448, 448).to(E4M3)
    return values.flatten(-2), scales.squeeze(-1)


def in_both_orders(x, scale):
    values = (x.float() * scale).clamp(-448, 448).to(E4M3)
    return values, values.t().contiguous()


def in_both_orders_with_maximum(x, scale):
    return *in_both_orders(x, scale), x.abs().amax()


def norm_by_rows(x, weight):
    wide = x.float()
    return by_rows(
        weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(BF16)
    )


def swiglu_by_blocks(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return by_blocks(F.silu(gate) * up)


def from_blocks(values, scales):
    return (values.unflatten(-1, (-1, 128)).float() * scales[..., None]).flatten(-2).to(BF16)


def from_nibbles(packed, scales):
    nibbles = torch.stack((packed & 15, packed >> 4), -1).view(*scales.shape, 128)
    return ((nibbles.to(scales.dtype) - 8) * scales[..., None]).flatten(1)


def inputs_of(function, rows, width, device):
    def values(*shape, dtype=BF16):
        return (torch.randn(shape, device=device) * 5).to(dtype)

    if function is from_blocks:
        return values(rows, width, dtype=E4M3), values(rows, width // 128, dtype=torch.float32)
    if function is from_nibbles:
        packed = torch.randint(256, (rows, width // 2), device=device, dtype=torch.uint8)
        return packed, values(rows, width // 128)
    if function in (in_both_orders, in_both_orders_with_maximum):
        return values(rows, width), values(dtype=torch.float32)
    return (values(rows, width), values(width))[: 2 if function is norm_by_rows else 1]


def name(function):
    return function.__name__


EXACT = [by_rows, by_blocks, by_powers_of_two, in_both_orders, from_blocks, from_nibbles]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("function", [*EXACT, in_both_orders_with_maximum], ids=name)
def test_values_are_eagers(function, dynamic, device):
    assert_fuses_exactly(function, *inputs_of(function, 48, 384, device), dynamic=dynamic)


@pytest.mark.parametrize("function", [norm_by_rows, swiglu_by_blocks], ids=name)
def test_values_after_inexact_math_are_within_a_code(function, device):
    inputs = inputs_of(function, 5, 512, device)
    with assert_fused(1):
        values, scales = compiled(function)(*inputs)
    eager_values, eager_scales = function(*inputs)
    torch.testing.assert_close(scales, eager_scales, rtol=2**-6, atol=0)
    torch.testing.assert_close(values.float(), eager_values.float(), rtol=2**-3, atol=2**-9)


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])
@pytest.mark.parametrize("function", [*EXACT, norm_by_rows, swiglu_by_blocks], ids=name)
def test_one_kernel_moves_each_byte_once(function, gpu):
    inputs = inputs_of(function, 16384, 7168, "meta")
    results = function(*inputs)
    least = sum(t.nbytes for t in (*inputs, *(results if type(results) is tuple else [results])))
    report = torch_fuser.explain(function, *inputs, gpu=gpu)
    (kernel,) = report.kernels
    assert not report.unfused and kernel.spill_bytes == 0
    assert kernel.bytes_moved <= 1.001 * least
    assert re.search(r"(loadVector|storeVector|copyAsync)<8>", kernel.source)


def test_both_orders_and_a_maximum_read_the_input_once():
    x, scale = inputs_of(in_both_orders_with_maximum, 16384, 8192, "meta")
    report = torch_fuser.explain(in_both_orders_with_maximum, x, scale, gpu="sm_90")
    assert not report.unfused and not any(kernel.spill_bytes for kernel in report.kernels)
    assert len(report.kernels) == 2
    assert sum(kernel.bytes_moved for kernel in report.kernels) <= 1.001 * 2 * x.nbytes


def linear_in_float8(x, weight, weight_scale):
    scale = x.abs().amax().float() * (1 / 448)
    values = (x.float() / scale).clamp(-448, 448).to(E4M3)
    y = torch._scaled_mm(values, weight.t(), scale, weight_scale, out_dtype=BF16)
    return by_rows(y.relu())


def test_both_sides_of_a_scaled_matmul_fuse(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8 tensor cores")
    x, weight = torch.randn(32, 64, device=device).to(BF16), torch.randn(48, 64, device=device)
    inputs = x, weight.to(E4M3), torch.tensor(0.5, device=device)
    assert_fuses_exactly(linear_in_float8, *inputs, unfused=["scaled_mm"])
