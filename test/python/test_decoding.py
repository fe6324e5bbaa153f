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


torch.library.define("decoding::attend", "(Tensor q, Tensor k, Tensor v, Tensor mask) -> Tensor")


@torch.library.impl("decoding::attend", "CompositeImplicitAutograd")
def _attend_as_for_cudnn(q, k, v, mask):
    """What PyTorch makes of the call on Hopper."""
    hidden = torch.scalar_tensor(-65504.0, dtype=q.dtype, device=q.device)
    bias = torch.where(mask, 0.0, hidden).expand(len(q), 1, 1, -1)
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, bias, False)[0]


def attend_as_for_cudnn(*inputs):
    return torch.ops.decoding.attend(*inputs)


@pytest.mark.parametrize(
    ("function", "dtype", "positions", "launches"),
    [
        (attend, BF16, 40, 1),
        (attend, BF16, 600, 1),
        (attend, torch.float32, 600, 2),
        (attend_as_for_cudnn, BF16, 40, 1),
    ],
)
def test_masked_positions_are_not_read(function, dtype, positions, launches, device):
    q = values(2, 4, 1, 64, device=device, dtype=dtype)
    k, v = values(2, 2, 2, positions, 64, device=device, dtype=dtype)
    visible = (torch.arange(positions, device=device) < 23)[None]
    expected = attend(q, k, v, visible), attend(q.double(), k.double(), v.double(), visible)
    k[:, :, 23:], v[:, :, 23:] = torch.nan, torch.nan
    with assert_fused(launches=launches):
        assert_accurate(compiled(function)(q, k, v, visible), *expected)
    source = torch_fuser.explain(function, q, k, v, visible, gpu="sm_90").kernels[0].source
    guarded = re.findall(r"if \(.*g\d+ >= 1.*\) \{\s*loadVector", source)
    assert len(guarded) == 2  # the keys and the values


@pytest.mark.parametrize(
    ("batch", "positions", "shape", "kernels"),
    [(1, 1024, "4, 8", 1), (16, 1024, "8, 2", 1), (128, 1024, "2, 1", 1), (1, 65536, "8, 1", 2)],
)
def test_warps_then_a_cluster_then_chunks_share_a_cache(batch, positions, shape, kernels):
    q, k = values(batch, 32, 1, 64, device="meta"), values(batch, 8, positions, 64, device="meta")
    mask = torch.ones(1, positions, dtype=torch.bool, device="meta")
    found = torch_fuser.explain(attend, q, k, k.clone(), mask, gpu="sm_90").kernels
    assert f"MmaSoftmax<BFloat16, {shape}," in found[0].source
    assert len(found) == kernels and not any(kernel.spill_bytes for kernel in found)


def test_chunks_of_a_long_cache_are_combined(device):
    q, (k, v) = values(1, 3, 1, 32, device=device), values(2, 1, 1, 20000, 32, device=device)
    inputs = [q, k, v, torch.arange(20000, device=device)[None] < 700]
    with assert_fused(launches=2):
        assert_like_eager(attend, inputs)


def test_a_float32_result_is_not_computed_from_rounded_weights(device):
    def wide(q, k, v):
        q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k, v))
        return (q @ k.mT / 8).softmax(-1) @ v

    q, (k, v) = values(1, 2, 1, 64, device=device), values(2, 1, 2, 90, 64, device=device)
    assert_like_eager(wide, [q, k, v])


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


@pytest.mark.parametrize(("weights", "is_over_keys"), [("bhgqk", True), ("bhgkq", False)])
def test_attention_that_is_written_with_einsum(weights, is_over_keys, device):
    def function(q, k, v):
        shares = torch.einsum(f"bqhgd,bkhd->{weights}", q, k).softmax(-1)
        return torch.einsum(f"{weights},bkhd->bqhgd", shares, v)

    q, (k, v) = values(2, 2, 2, 3, 32, device=device), values(2, 2, 40, 2, 32, device=device)
    report = torch_fuser.explain(function, q, k, v, gpu="sm_90")
    assert ([kernel.scheduler for kernel in report.kernels] == ["attention"]) == is_over_keys
    assert_like_eager(function, [q, k, v])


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


@pytest.mark.parametrize(("stored", "is_late"), [(torch.bfloat16, False), (torch.int8, True)])
def test_kernels_that_compute_their_weights_start_the_next_after_their_wait(stored, is_late):
    def block(x, gain, *weights):
        return gated_block(x, gain, *(weight.to(x.dtype) for weight in weights))

    x, gain, *weights = block_inputs("meta")
    report = torch_fuser.explain(block, x, gain, *(w.to(stored) for w in weights), gpu="sm_90")
    sources = [kernel.source for kernel in report.kernels]
    assert [s.index("startNextKernel") > s.index("waitForPrevious") for s in sources] == [
        is_late
    ] * 2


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


@pytest.mark.parametrize("name", ["int8_weights", "int4_weights"])
def test_a_quantized_weight_takes_few_instructions(name, tmp_path):
    script = f"""
import torch_fuser
from benchmarks.wider_workloads import WIDER_WORKLOADS
workload = next(each for each in WIDER_WORKLOADS if each.name == {name!r})
torch_fuser.explain(workload.fn, *workload.build("meta", False), gpu="sm_90")
"""
    run_python("-c", script, TORCH_FUSER_CACHE_DIR=str(tmp_path / "cache"))
    (sass,) = disassemble(tmp_path / "cache")
    weights = 8 * sass.count(" HMMA")
    assert len(re.findall(r"/\*[0-9a-f]{4}\*/", sass)) < 3.5 * weights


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
def test_a_layer_of_llama_is_five_kernels_that_read_its_weights_once():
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
    layer = ["product", "attention", "product", "product", "product"]
    assert [kernel.scheduler for kernel in report.kernels] == [
        "pointwise",
        *layer * 2,
        "product",
        "pointwise",
    ]
    moved = sum(kernel.bytes_moved for kernel in report.kernels if kernel.scheduler == "product")
    assert moved < 1.005 * sum(weight.nbytes for weight in model.parameters())
    assert not report.unfused and not any(kernel.spill_bytes for kernel in report.kernels)
    # The cache is being written, and the position is not.
    early, _ = report.kernels[2].source.split("waitForPreviousKernel")
    assert early.count("prefetch(") == 2 and "loadVector" not in early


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
