"""Attention over a cache, dependent launch, and whole models a token at a time."""

import copy
import re
import runpy
import sys

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, unfused_ops
from disassembly import disassemble
from helpers import ROOT, assert_accurate, assert_fused, run_python
from test_products import BF16, values

import torch_fuser
from benchmarks.decode_zoo import MODELS, SMALL, build_model
from benchmarks.wider_workloads import gated_block


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize(("positions", "launches"), [(40, 1), (600, 2)])
def test_masked_positions_are_not_read(positions, launches, device):
    q, (k, v) = values(2, 4, 1, 64, device=device), values(2, 2, 2, positions, 64, device=device)
    visible = (torch.arange(positions, device=device) < 23)[None]
    expected = attend(q, k, v, visible), attend(q.double(), k.double(), v.double(), visible)
    k[:, :, 23:], v[:, :, 23:] = torch.nan, torch.nan
    with assert_fused(launches=launches):
        assert_accurate(compiled(attend)(q, k, v, visible), *expected)
    source = torch_fuser.explain(attend, q, k, v, visible, gpu="sm_90").kernels[0].source
    assert (
        len(re.findall(r"if \(.*\) \{\s*loadVector<8>", source)) == 2
    )  # of the keys and the values


@pytest.mark.parametrize("positions", [40, 600])
def test_a_query_that_sees_nothing(positions, device):
    def both(q, k, v, mask):
        by_hand = (q @ k.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ v
        return attend(q, k, v, mask), by_hand

    mask = torch.arange(2 * positions, device=device).view(2, -1) < 5
    inputs = [
        values(1, 2, length, 32, device=device, dtype=torch.float32)
        for length in (2, positions, positions)
    ]
    with assert_fused():
        zeros, nans = compiled(both)(*inputs, mask)
    assert not zeros[:, :, 1].any() and nans[:, :, 1].isnan().all()
    assert_like_eager(both, [*inputs, mask])


def test_pytorch_keeps_attention_of_many_queries():
    q, k = values(1, 2, 5, 32, device="meta"), values(1, 2, 64, 32, device="meta")
    assert unfused_ops(attend, q[:, :, :4], k, k, None) == []
    assert unfused_ops(attend, q, k, k, None) == ["aten._scaled_dot_product_flash_attention"]


def block_inputs(device, width=64, inner=96):
    shapes = (1, width), (width,), (inner, width), (inner, width), (width, inner)
    return [values(*shape, device=device) for shape in shapes]


def test_only_sm_90_and_later_overlap_launches():
    def waits(gpu):
        kernels = torch_fuser.explain(gated_block, *block_inputs("meta"), gpu=gpu).kernels
        return ["waitForPreviousKernel" in kernel.source for kernel in kernels]

    assert (waits("sm_80"), waits("sm_90")) == ([False] * 2, [True] * 2)


def test_ptxas_leaves_the_weights_before_the_wait_and_the_rest_behind_it(tmp_path):
    script = """
import torch, torch_fuser
from benchmarks.wider_workloads import gated_block
shapes = (1, 2048), (2048,), (8192, 2048), (8192, 2048), (2048, 8192)
inputs = [torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in shapes]
twice = lambda x, *rest: gated_block(gated_block(x, *rest), *rest)
torch_fuser.explain(twice, *inputs, gpu="sm_90")
"""
    run_python("-c", script, TORCH_FUSER_CACHE_DIR=str(tmp_path / "cache"))
    listings = disassemble(tmp_path / "cache")
    loads = [tuple(part.count(" LDG") for part in sass.split("ACQBULK")) for sass in listings]
    # 16 vectors of weights. The norm's weight is early too, and so is the first block's x.
    assert sorted(loads) == [(16, 5), (17, 1), (17, 4), (18, 0)]


def test_an_input_that_the_program_writes_is_loaded_after_the_wait(device):
    def function(x, weight, rows):
        weight.index_copy_(0, rows, x.tanh())
        return F.linear(x, weight)

    x, weight, rows = (
        values(2, 64, device=device),
        values(64, 64, device=device),
        torch.tensor([5, 9], device=device),
    )
    last = torch_fuser.explain(function, x, weight, rows, gpu="sm_90").kernels[-1].source
    early, _ = last.split("waitForPreviousKernel")
    assert early.count("loadVector") <= 1  # of x
    expected = function(x, weight.clone(), rows), function(x.double(), weight.double(), rows)
    with assert_fused():
        assert_accurate(compiled(function)(x, weight, rows), *expected)


def prefilled(model, prompt, length=32):
    from transformers import StaticCache

    cache = StaticCache(model.config, max_cache_len=length)
    model(prompt, past_key_values=cache)
    return lambda token: model(token, past_key_values=cache).logits


SLOW = pytest.mark.slow
ARCHITECTURES = [
    ("llama", {}, "", 1),
    ("gpt2", {}, "", 3),
    pytest.param("qwen3", {}, "int4", 2, marks=SLOW),
    pytest.param("gemma", {}, "int8", 5, marks=SLOW),
    pytest.param(
        "gemma2", {"sliding_window": 64, "attn_implementation": "eager"}, "", 1, marks=SLOW
    ),
    pytest.param("phi3", {}, "", 2, marks=SLOW),
    pytest.param("gpt_neox", {}, "", 1, marks=SLOW),
]


@pytest.mark.parametrize(("kind", "settings", "weights", "batch"), ARCHITECTURES)
@torch.no_grad()
def test_a_model_decodes_without_pytorchs_kernels(kind, settings, weights, batch, device):
    with torch.device(device):
        model = build_model(kind, SMALL | settings | {"num_hidden_layers": 1}, BF16, weights)
        prompt, tokens = torch.randint(96, (batch, 6)), torch.randint(96, (2, batch, 1))
    fused = compiled(prefilled(model, prompt))
    eager, exact = prefilled(model, prompt), prefilled(copy.deepcopy(model).double(), prompt)
    for token in tokens:
        with assert_fused():
            actual = fused(token)
        assert_accurate(actual, eager(token), exact(token))


@torch.no_grad()
def test_a_layer_of_llama_is_six_kernels_that_read_its_weights_once():
    from transformers import StaticCache

    kind, settings = MODELS["llama_1b"]
    with torch.device("meta"):
        model = build_model(kind, settings | {"num_hidden_layers": 2}, BF16)
        cache, token = (
            StaticCache(model.config, max_cache_len=1024),
            torch.zeros(1, 1, dtype=torch.long),
        )
        cache.early_initialization(1, 8, 64, BF16, "meta")
    report = torch_fuser.explain(
        lambda t: model(t, past_key_values=cache).logits, token, gpu="sm_90"
    )
    layer = ["product", "attention", "outer normalization", "product", "product", "product"]
    assert [kernel.scheduler for kernel in report.kernels] == [
        "pointwise",
        *layer * 2,
        "product",
        "pointwise",
    ]
    moved = sum(kernel.bytes_moved for kernel in report.kernels if kernel.scheduler == "product")
    assert moved < 1.005 * sum(weight.nbytes for weight in model.parameters())
    assert not report.unfused and not any(kernel.spill_bytes for kernel in report.kernels)


@pytest.mark.slow
@torch.no_grad()
def test_the_example_generates_eagers_tokens(monkeypatch, capsys):
    arguments = ["distilbert/distilgpt2", "The capital of France is", "--tokens=6", "--top-k=1"]
    monkeypatch.setattr(sys, "argv", ["generate.py", *arguments])
    with assert_fused(unfused=["randint"]):  # the seed
        made = runpy.run_path(str(ROOT / "examples/generate.py"))
    expected = made["model"].generate(made["prompt"], max_new_tokens=6, do_sample=False)
    assert torch.equal(torch.cat(made["made"], 1), expected[:, -6:])
    assert "tokens a second" in capsys.readouterr().out
