"""Products of a few tokens: what joins their kernels, and which stay with cuBLAS."""

import pytest
import torch
import torch.nn.functional as F
import weight_fuzzing
from compiling import assert_like_eager, compiled, unfused_ops
from helpers import assert_accurate, assert_fused, to_float64
from product_fuzzing import CODES, WEIGHTS, check_seed, draw_weight, emulating
from workloads import rms_norm, rotate_half

import torch_fuser

BF16 = torch.bfloat16


def values(*shape, device, dtype=BF16):
    return torch.randn(shape, device=device, dtype=dtype)


def check(function, inputs, schedulers):
    report = torch_fuser.explain(function, *inputs, gpu="sm_90")
    assert [kernel.scheduler for kernel in report.kernels] == schedulers
    assert_like_eager(function, inputs)
    return [kernel.source for kernel in report.kernels]


@pytest.mark.parametrize(
    ("tokens", "dtype", "transposed", "kind"),
    [
        (1, BF16, False, "FmaProduct"),
        (32, BF16, False, "MmaProduct"),
        (5, torch.float16, True, "MmaProduct"),
        (3, torch.float32, True, "FmaProduct"),
    ],
)
def test_a_linear_layer_and_its_neighbours_are_one_kernel(tokens, dtype, transposed, kind, device):
    x, weight, bias = (
        values(*s, device=device, dtype=dtype) for s in ((tokens, 200), (37, 200), (37,))
    )
    weight = weight.t().contiguous().t() if transposed else weight
    (source,) = check(
        lambda x, w, b: F.linear(x * 2, w, b).tanh(), [x, weight / 16, bias], ["product"]
    )
    assert kind in source


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("kind", [kind for kind in CODES if kind != "codebook"])
def test_codes_are_dequantized_two_at_a_time_with_eagers_bits(kind, dtype, device):
    def select(x, weight, scale):
        return F.linear(x, WEIGHTS[kind](weight, scale))

    # Each token picks one weight of each row.
    x = torch.eye(256, device=device, dtype=dtype)[[0, 1, 2, 3, 5, 100, 130, 255]]
    scale = torch.tensor([[1 / 4], [1 / 16], [1 / 64]] * 8).to(x)
    inputs = [x, draw_weight(kind, 24, 256, dtype, False), scale]
    with assert_fused(launches=1):
        assert torch.equal(compiled(select)(*inputs), select(*inputs))
    (kernel,) = torch_fuser.explain(select, *inputs, gpu="sm_90").kernels
    assert "pairsOf" in kernel.source


@pytest.mark.parametrize("seed", range(12))
def test_a_random_formula_of_codes(seed):
    weight_fuzzing.check_seed(seed)


def test_a_code_that_passes_through_bool_is_0_or_1(device):
    def project(x, codes):
        return F.linear(x, (codes & 6).bool().to(x.dtype))

    codes = draw_weight("uint8", 24, 256, BF16, False)
    assert_like_eager(project, [values(2, 256, device=device), codes])


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_codebook_is_read_as_the_weights_are_used(tokens, device):
    def project(x, codes, books):
        nibbles = torch.stack((codes >> 4, codes & 15), -1).flatten(1)
        return F.linear(x, books.gather(1, nibbles.long()))

    def inputs(rows, width, device):
        codes = torch.randint(256, (rows, width // 2), device=device, dtype=torch.uint8)
        return [values(tokens, width, device=device), codes, values(rows, 16, device=device)]

    with assert_fused(launches=1):
        assert_like_eager(project, inputs(24, 256, device))
    (kernel,) = torch_fuser.explain(project, *inputs(4096, 4096, "meta"), gpu="sm_90").kernels
    assert "checkIndex" not in kernel.source
    assert kernel.registers <= 128 and kernel.spill_bytes <= 16  # what two blocks at once may cost


def test_a_block_takes_several_small_tiles_and_normalizes_once(device):
    def project(x, gain, weight):
        return F.linear(rms_norm(x, gain), weight.to(x.dtype))

    weight = torch.randint(-128, 128, (1001, 256), device=device, dtype=torch.int8)
    inputs = [values(1, 256, device=device), values(256, device=device), weight]
    with emulating("tiny"):
        assert_like_eager(project, inputs)
    inputs = [values(1, 2048, device="meta"), values(2048, device="meta")]
    weight = torch.empty(100_000, 2048, device="meta", dtype=torch.int8)
    (kernel,) = torch_fuser.explain(project, *inputs, weight, gpu="sm_90").kernels
    before, loop = kernel.source.split("FUSER_NO_UNROLL")
    assert "reduceAlongK" in before and "::finish" in loop


@pytest.mark.parametrize("tokens", [1, 2, 3])
def test_two_products_share_one_barrier_for_each_tile(tokens, device):
    def gate(x, gain, first, second):
        y = rms_norm(x, gain)
        return F.silu(F.linear(y, first.to(x.dtype)) / 1024) * F.linear(y, second.to(x.dtype))

    def inputs(rows, width, device):
        weights = (torch.randint(-128, 128, (rows, width), device=device).char() for _ in range(2))
        return [values(tokens, width, device=device), values(width, device=device), *weights]

    with emulating("tiny"), assert_fused(launches=1):
        assert_like_eager(gate, inputs(1001, 512, device))
    (kernel,) = torch_fuser.explain(gate, *inputs(14336, 2048, "meta"), gpu="sm_90").kernels
    _, loop = kernel.source.split("FUSER_NO_UNROLL")
    assert (loop.count("::finish"), loop.count("syncThreads")) == (2, 1)


@pytest.mark.parametrize(
    ("tokens", "width", "group", "scales_sums"),
    [
        *((1, 2048, 64, True), (2, 1152, 128, True), (4, 8192, 128, True), (1, 33024, 256, True)),
        (1, 2048, 32, False),  # the lanes of one mma have two scales
        (8, 2048, 128, False),
    ],
)
def test_a_scale_of_a_long_group_multiplies_its_sums(tokens, width, group, scales_sums, device):
    def project(x, codes, scales):
        nibbles = torch.stack((codes & 15, codes >> 4), -1).view(len(codes), -1, group)
        return F.linear(x, ((nibbles.to(x.dtype) - 8) * scales).flatten(1))

    rows = width // 64 + 5
    codes = torch.randint(256, (rows, width // 2), device=device, dtype=torch.uint8)
    scales = values(rows, width // group, 1, device=device)
    inputs = [values(tokens, width, device=device), codes, scales]
    with assert_fused(launches=1):
        assert_like_eager(project, inputs)
    (kernel,) = torch_fuser.explain(project, *inputs, gpu="sm_90").kernels
    assert ("ScaledSums" in kernel.source) == scales_sums


def test_siblings_share_a_launch_and_each_redoes_the_norm(device):
    def project(x, gain, *weights):
        h = rms_norm(x, gain)
        return [F.linear(h, weight) for weight in weights]

    weights = [values(rows, 64, device=device) for rows in (48, 16, 16)]
    (source,) = check(
        project, [values(2, 64, device=device), values(64, device=device), *weights], ["product"]
    )
    assert source.count("reduceAlongK") == 3


@pytest.mark.parametrize(
    "rotate",
    [
        rotate_half,
        lambda q: q.roll(16, -1),
        lambda q: torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2),
    ],
)
def test_a_rotation_reads_its_weight_once_and_lands_in_the_cache(rotate, device):
    def write(x, weight, cos, sin, cache, position):
        keys = F.linear(x, weight).unflatten(-1, (2, 1, 32))
        cache.index_copy_(2, position, keys * cos + rotate(keys) * sin)

    shapes = (3, 128), (64, 128), (32,), (32,), (3, 2, 9, 32)
    inputs = [
        *(values(*shape, device=device) for shape in shapes),
        torch.tensor([4], device=device),
    ]
    (kernel,) = torch_fuser.explain(write, *inputs, gpu="sm_90").kernels
    assert kernel.source.count("MmaProduct") == 2
    eager, exact = [x.clone() for x in inputs], to_float64(inputs)
    with assert_fused(launches=1):
        compiled(write)(*inputs)
    write(*eager), write(*exact)
    assert_accurate(inputs[4], eager[4], exact[4])


@pytest.mark.parametrize("along_k", [True, False])
def test_eight_weights_in_a_word_are_never_written_out(along_k, device):
    def multiply(x, words, zeros, scales):
        shifts = torch.arange(0, 32, 4, device=x.device, dtype=torch.int32)
        codes = words[:, None] >> shifts[:, None] if along_k else words[..., None] >> shifts
        groups = (codes & 15).view(4, 64, 48).to(x.dtype)
        return x @ ((groups - zeros) * scales).flatten(0, 1)

    words = torch.randint(
        2**31, (32, 48) if along_k else (256, 6), device=device, dtype=torch.int32
    )
    zeros, scales = (
        torch.full((4, 1, 48), 8, device=device, dtype=BF16),
        values(4, 1, 48, device=device),
    )
    check(multiply, [values(2, 256, device=device), words, zeros, scales], ["product"])


def test_each_token_takes_the_weights_of_its_own_expert(device):
    inputs = [values(3, 1, 64, device=device), values(5, 24, 64, device=device)]
    check(
        lambda x, w, chosen: x @ w[chosen].mT,
        [*inputs, torch.tensor([4, 0, 4], device=device)],
        ["product"],
    )


def test_an_infinite_weight_spoils_only_its_own_row(device):
    x, weight = values(3, 72, device=device), values(19, 72, device=device)
    weight[4, 70], weight[7, 0] = torch.inf, torch.nan
    assert_like_eager(F.linear, [x, weight])


@pytest.mark.parametrize(("beta", "alpha"), [(0, 1), (2, -0.5)])
def test_addmm_with_factors(beta, alpha, device):
    bias = (
        values(2, 1, device=device)
        if beta
        else torch.full((2, 1), torch.nan, device=device, dtype=BF16)
    )
    inputs = [bias, values(2, 64, device=device), values(64, 16, device=device)]
    assert_like_eager(lambda *operands: torch.addmm(*operands, beta=beta, alpha=alpha), inputs)


def test_cublas_keeps_many_tokens_training_and_what_is_excluded(device):
    x, weight = values(33, 64, device=device), values(64, 64, device=device)
    assert unfused_ops(F.linear, x[:32], weight) == []
    assert unfused_ops(F.linear, x, weight) == ["aten.mm"]
    assert unfused_ops(F.linear, x[:2], weight, options={"exclude": ["mm"]}) == ["aten.mm"]
    assert unfused_ops(F.linear, x[:2], weight.requires_grad_()) == ["aten.mm"] * 2


def test_a_guard_hands_a_growing_batch_to_cublas(device):
    fused, weight = (
        compiled(lambda x, w: F.linear(x, w).relu(), dynamic=True),
        values(48, 64, device=device),
    )
    for tokens, unfused in [(2, []), (7, []), (40, ["matmul"])]:
        inputs = [values(tokens, 64, device=device), weight]
        assert_like_eager(lambda x, w: F.linear(x, w).relu(), inputs, fused, unfused=unfused)


def test_a_promised_range_of_sizes_is_not_narrowed(device):
    def function(x, weight):
        return (x @ weight).relu(), x.t().sort().values

    x = values(4, 64, device=device)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=10_000)
    assert_like_eager(function, [x, values(64, 64, device=device)], unfused=["matmul", "sort"])


@pytest.mark.parametrize(
    ("left", "right"),
    [((4, 768), (768, 50257)), ((4, 32768), (32768, 256)), ((900, 16, 64), (900, 64, 16))],
)
def test_cublas_keeps_awkward_shapes(left, right):
    assert (
        len(unfused_ops(torch.matmul, values(*left, device="meta"), values(*right, device="meta")))
        == 1
    )


@pytest.mark.parametrize(("left", "right"), [((70, 3, 3), (70, 3, 1)), ((9, 2, 32), (9, 32, 3))])
def test_a_batch_of_tiny_matmuls_fuses_in_training_too(left, right, device):
    inputs = [values(*shape, device=device).requires_grad_() for shape in (left, right)]
    assert_like_eager(lambda a, b: (a.tanh() @ b).sin(), inputs)


def test_a_stored_program_runs_any_number_of_tokens(device):
    program = """fuser 1
%0 = tensor
%1 = tensor
%2 = aten.mm.default(%0, %1)
return %2 float32 order(0, 1)
"""
    left, right = (
        values(*shape, device=device, dtype=torch.float32) for shape in ((70, 40), (40, 66))
    )
    with assert_fused(launches=1):
        (actual,) = torch.ops.fuser.run(program, [left, right], [])
    assert_accurate(actual, left @ right, left.double() @ right.double())


@pytest.mark.parametrize("seed", range(9))
def test_random_products_and_attention(seed):
    check_seed(seed)
