"""Large matmuls with epilogues: their results, their kernels, and which stay with cuBLAS."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled
from disassembly import disassemble
from epilogue_fuzzing import OPTIONS, at_test_sizes, check_seed, matrix
from helpers import assert_fused
from peak_memory import explain_with_peak

import torch_fuser
from benchmarks.wider_workloads import WIDER_WORKLOADS
from torch_fuser._fx.execute import epilogues
from torch_fuser._fx.optimize import library_ops

BF16 = torch.bfloat16
BLOCKS = {each.name: each for each in WIDER_WORKLOADS if each.family == "epilogue"}
hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
    reason="needs Hopper",
)


def explain(function, *inputs, gpu="sm_90", **options):
    return torch_fuser.explain(function, *inputs, gpu=gpu, options=OPTIONS | options)


def matmul_kernels(report):
    assert not any(kernel.spill_bytes for kernel in report.kernels)
    return [kernel for kernel in report.kernels if kernel.scheduler == "matmul"]


def check(function, inputs, matmuls=1, unfused=()):
    with at_test_sizes():
        kernels = matmul_kernels(explain(function, *inputs))
        assert len(kernels) == matmuls
        assert_like_eager(function, inputs, compiled(function, options=OPTIONS), unfused=unfused)
    return kernels


def meta(*shape, dtype=BF16):
    return torch.empty(shape, device="meta", dtype=dtype)


def activation(x, weight):
    return F.gelu(F.linear(x, weight))


def after(reader):
    return lambda x, weight: reader(activation(x, weight))


@hopper
@pytest.mark.parametrize(
    ("dtype", "left", "right"),
    [
        (BF16, "rows", "rows"),
        (torch.float16, "rows", "columns"),
        (BF16, "columns", "columns"),
        (torch.float16, "columns", "slice"),
    ],
)
def test_each_layout_of_the_operands(dtype, left, right):
    check(activation, [matrix(72, 72, dtype, left), matrix(136, 72, dtype, right) / 8])


@hopper
def test_ragged_tiles_whose_steps_go_around_the_stages():
    check(activation, [matrix(259, 136), matrix(264, 136) / 12])


@hopper
def test_a_bias_is_added_before_the_product_is_rounded():
    x, weight = matrix(40, 64) / 64 + 1, matrix(48, 64) / 64 + 1
    check(
        lambda *operands: F.linear(*operands).tanh(), [x, weight, torch.full_like(x[0, :48], -64)]
    )


@hopper
def test_an_operand_that_turns_out_misaligned_is_copied():
    weight, fused = matrix(48, 64) / 8, compiled(activation, options=OPTIONS)
    with at_test_sizes():
        for first, launches in ((8, 2), (1, 3)):
            x = matrix(41, 64).flatten()[first : first + 40 * 64].view(40, 64)
            assert_like_eager(activation, [x, weight], fused)
            with assert_fused(launches):
                fused(x, weight)


@hopper
@pytest.mark.parametrize("name", ["gelu_block.train", "swiglu_block.train"])
def test_an_mlp_has_an_epilogue_in_forward_and_in_backward(name, device):
    kernels = check(BLOCKS[name].fn, BLOCKS[name].build(device, small=True), 4, ["matmul"])
    assert {kernel.phase for kernel in kernels} == {"forward", "backward"}


def head(x, weight, targets):
    logits = F.linear(x, weight)
    return F.cross_entropy(logits.float(), targets, reduction="none"), logits


@hopper
def test_a_loss_takes_its_statistics_from_the_tiles_of_its_head(device):
    inputs = [matrix(72, 64).requires_grad_(), (matrix(296, 64) / 2).requires_grad_()]
    check(head, [*inputs, torch.randint(296, (72,), device=device)], unfused=["matmul"])


def capped_head(x, weight, targets):
    logits = F.linear(x.view(2, -1, x.shape[-1]), weight)
    logits = (torch.tanh(logits / 30) * 30).float()
    return F.cross_entropy(logits.flatten(0, 1), targets), logits.logsumexp(-1)


def smoothed_head(x, weight, targets):
    return F.cross_entropy(F.linear(x, weight).float(), targets, label_smoothing=0.1)


@hopper
@pytest.mark.parametrize(("function", "matmuls"), [(capped_head, 1), (smoothed_head, 0)])
def test_the_padding_of_an_odd_vocabulary_is_no_part_of_a_loss(
    function, matmuls, device, monkeypatch
):
    monkeypatch.setattr(library_ops, "MIN_PADDED_SIDE", 8)
    inputs = [matrix(72, 64).abs(), -matrix(291, 64).abs() / 8]  # every logit is negative
    inputs = [*(each.requires_grad_() for each in inputs), torch.randint(291, (72,), device=device)]
    check(function, inputs, matmuls, unfused=["matmul"])


@hopper
def test_a_logsumexp_of_rows_that_are_masked_or_not_finite(device):
    def function(x, weight, places, fills):
        is_filled = torch.arange(264, device=x.device) < places
        return torch.where(is_filled, fills, F.linear(x, weight)).float().logsumexp(-1)

    places = (torch.arange(40, device=device)[:, None] * 8).clamp(max=264)
    fills = torch.tensor([-torch.inf, torch.inf, torch.nan, torch.finfo(BF16).min], device=device)
    fills = fills.to(BF16).repeat(10)[:, None]
    check(function, [matrix(40, 64), matrix(264, 64) / 8, places, fills])


@hopper
def test_a_head_that_is_one_tile_wide(device):
    inputs = [matrix(72, 64), matrix(200, 64) / 2, torch.randint(200, (72,), device=device)]
    check(head, inputs)


@hopper
@pytest.mark.parametrize("rows", [35, 313])  # which end in a warp's first half, and in its second
def test_the_rows_of_two_gated_matmuls_are_reduced(rows, monkeypatch):
    monkeypatch.setattr(epilogues.Epilogue, "_loads_rows", lambda *_: False)  # as a program may ask

    def function(x, gate, up, bias):
        gated = F.linear(x, gate, bias).sigmoid() * F.linear(x, up)
        return gated, gated.amax(-1)

    check(function, [matrix(rows, 64), *(matrix(2 * 136, 64) / 8).chunk(2), matrix(1, 136)[0]])


def test_the_logits_are_not_read_again_for_the_loss():
    report = explain(head, meta(8192, 1024), meta(32000, 1024), meta(8192, dtype=torch.long))
    (product,) = matmul_kernels(report)
    assert not report.unfused
    assert sum(kernel.bytes_moved for kernel in report.kernels) < 1.5 * 2 * 8192 * 32000
    # The rows' statistics are read once: 8 bytes for each tile that a row has.
    assert report.kernels[report.kernels.index(product) + 1].bytes_moved < 8192 * 125 * 8 * 1.1


def test_nor_are_those_of_a_padded_head():
    inputs = meta(8192, 768), meta(50257, 768), meta(8192, dtype=torch.long)
    report = explain(lambda *given: head(*given)[0], *inputs)
    assert len(matmul_kernels(report)) == 1 and not report.unfused
    assert sum(kernel.bytes_moved for kernel in report.kernels) < 1.5 * 2 * 8192 * 50257


@hopper
def test_a_cast_to_float8_rounds_as_eager_does():
    def quantize(x, weight):
        return (F.linear(x, weight).float() * 0.37).to(torch.float8_e4m3fn)

    inputs = [(matrix(rows, 64) * 2).round() for rows in (40, 72)]
    inputs = [each.clamp(-2, 2) for each in inputs]  # so that the product is exact
    with at_test_sizes(), assert_fused(launches=2):
        actual = compiled(quantize, options=OPTIONS)(*inputs)
    assert torch.equal(actual.float(), quantize(*inputs).float())


@hopper
def test_dropout_draws_the_same_mask_as_in_a_kernel_of_its_own():
    def drop(x, weight):
        return F.dropout(activation(x, weight).abs() + 1, 0.25)

    inputs, results = [matrix(40, 64), matrix(72, 64) / 8], []
    for options, unfused in (({}, ["matmul", "randint"]), (OPTIONS, ["randint"])):
        torch.manual_seed(0)
        with at_test_sizes(), assert_fused(unfused=unfused):
            results.append(compiled(drop, options=options)(*inputs))
    assert 0.2 < (results[0] == 0).float().mean() < 0.3
    torch.testing.assert_close(*results)


@hopper
def test_one_kernel_serves_any_number_of_tokens():
    weight, fused = matrix(48, 64) / 8, compiled(activation, options=OPTIONS)
    compiles = []
    for tokens in (41, 135):
        x = matrix(tokens, 64)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        with at_test_sizes():
            assert_like_eager(activation, [x, weight], fused)
        compiles.append(torch_fuser.stats().compiles)
    assert compiles[0] == compiles[1]


@hopper
@pytest.mark.parametrize("seed", range(4))
def test_random_epilogues(seed):
    check_seed(seed)


@pytest.mark.parametrize(
    ("name", "megabytes"),
    [
        ("gelu_block", [130, 155]),
        ("gelu_block.train", [231, 155, 231, 155]),
        ("swiglu_block", [79, 90]),
        ("swiglu_block.train", [180, 90, 224, 106]),
    ],
)
def test_the_traffic_of_an_mlp_at_full_size(name, megabytes):
    kernels = matmul_kernels(explain(BLOCKS[name].fn, *BLOCKS[name].build("meta")))
    assert [kernel.bytes_moved // 10**6 for kernel in kernels] == megabytes


def test_explain_finds_whole_logits_in_a_kernel_too_and_no_cut_before_it():
    inputs = meta(24576, 1024), meta(32000, 1024), meta(24576, dtype=torch.long)
    report = explain(head, *inputs, chunk_losses=True)
    assert len(matmul_kernels(report)) == 1
    assert [each.kind for each in report.findings if each.subject == "aten.mm"] == ["logits"]


def test_a_norm_after_a_later_matmul_keeps_its_rows():
    def block(x, weight, down, up, residual):
        y = F.linear(x, weight) + residual + F.linear(F.linear(x, down), up)
        return F.rms_norm(y, (3072,))

    inputs = meta(16384, 768), meta(3072, 768), meta(64, 768), meta(3072, 64), meta(16384, 3072)
    schedulers = [kernel.scheduler for kernel in explain(block, *inputs).kernels]
    assert schedulers == ["pointwise", "matmul", "normalization"]


def test_what_an_operand_is_made_from_is_freed_before_the_matmul():
    def block(x, first, second):
        return activation(F.layer_norm(x @ first, (768,)), second)

    inputs = meta(16384, 768), meta(768, 768), meta(3072, 768)
    report, peak = explain_with_peak(block, *inputs, gpu="sm_90")
    assert len(matmul_kernels(report)) == 1
    assert peak == 2 * 16384 * (768 + 3072)


def test_a_matmul_starts_beside_the_kernel_that_zeroes_its_counter():
    zeroing, _ = explain(activation, meta(16384, 768), meta(3072, 768)).kernels
    assert zeroing.source.index("startNextKernel") < zeroing.source.index("store")


@pytest.mark.parametrize("epilogue", [F.mish, lambda y: y.float().logsumexp(-1)])
def test_ptxas_does_not_wait_for_each_wgmma(epilogue, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FUSER_CACHE_DIR", str(tmp_path / "cache"))
    explain(lambda x, weight: epilogue(F.linear(x, weight)), meta(16384, 768), meta(3072, 768))
    (sass,) = [each for each in disassemble(tmp_path / "cache") if "HGMMA" in each]
    # In the epilogue and after it, a fence and a wait for the step before. And one at the end.
    assert (sass.count("HGMMA"), sass.count("WARPGROUP.")) == (2 * 4, 2 * 2 + 1)


@pytest.mark.parametrize(
    ("function", "inputs", "settings", "reason"),
    [
        (activation, (meta(2048, 768), meta(3072, 768)), {}, "a tenth of the GPU idle"),
        (activation, (meta(1024, 1024), meta(4096, 1024)), {}, "one short wave"),
        (activation, (meta(16384, 32768), meta(3072, 32768)), {}, "too little beside"),
        (activation, (meta(16384, 772)[:, 4:], meta(3072, 768)), {}, "multiples of 16 bytes"),
        (activation, (meta(16384, 768), meta(3072, 768)), {"gpu": "sm_80"}, "only on Hopper"),
        (activation, (meta(16384, 768), meta(3072, 768)), {"gpu": "sm_100"}, "only on Hopper"),
        (activation, (meta(16384, 768), meta(3072, 768)), {"exclude": ["mm"]}, "exclude"),
        (activation, (meta(16384, 768), meta(3072, 768)), {"large_matmuls": False}, "libraries"),
        (activation, (meta(16384, 768).float(), meta(3072, 768).float()), {}, "only in bfloat16"),
        (after(lambda y: y.sum(1)), (meta(256, 4096), meta(32768, 4096)), {}, "at this size"),
        (F.linear, (meta(16384, 768), meta(3072, 768)), {}, "no fused op follows"),
        *(
            (after(reader), (meta(16384, 768), meta(3072, 768)), {}, "needed anyway")
            for reader in (
                lambda y: y.softmax(-1),
                lambda y: y * y.square().mean(-1, keepdim=True).rsqrt(),
                lambda y: (y - y.amax(-1, keepdim=True)).exp(),
                lambda y: (y * meta(16384, 3072)).sum(-1),
                lambda y: (y.sum(0), y.sum(1)),
                lambda y: y.gather(1, y.new_zeros(len(y), 1, dtype=torch.long)),
            )
        ),
    ],
)
def test_explain_says_why_cublas_keeps_a_matmul(function, inputs, settings, reason):
    report = explain(function, *inputs, **settings)
    (kept,) = report.unfused
    assert kept.op == "aten.mm" and reason in kept.reason and not matmul_kernels(report)


@pytest.mark.parametrize("function", [activation, lambda x, _: x.t().contiguous() + 1])
def test_64_bit_indices_leave_stores_whole(function, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FUSER_CACHE_DIR", str(tmp_path / "cache"))
    *_, kernel = explain(function, meta(5 << 17, 4096), meta(4096, 4096)).kernels
    (sass,) = [each for each in disassemble(tmp_path / "cache") if "STG.E.128" in each]
    assert "Index = int64_t" in kernel.source and sass.count("STG.") == sass.count("STG.E.128")
