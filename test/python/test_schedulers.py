"""Each kernel shape, for its structure and then its values.

In the emulator the device is a tiny one, so that small tensors take the paths of large ones. On a
GPU the tensors are scaled up to take the same paths.
"""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, random
from helpers import assert_fused
from workloads import batch_norm_relu, layer_norm, rms_norm, rope, rotate_half

import torch_fuser
from torch_fuser._library import native

BF16 = torch.bfloat16
ON_GPU = torch.cuda.is_available()
WIDER = 8 if ON_GPU else 1  # a multiprocessor holds this many times as much
MORE = 256 if ON_GPU else 1  # and the whole GPU this many times as many threads


@pytest.fixture(autouse=True)
def tiny_device():
    native.set_emulated_device("tiny")
    yield
    native.set_emulated_device("sm_90")


def kernels_of(function, inputs):
    return torch_fuser.explain(function, *inputs, gpu=None if ON_GPU else "tiny").kernels


def check(function, inputs, schedulers):
    kernels = kernels_of(function, inputs)
    assert [kernel.scheduler for kernel in kernels] == schedulers
    assert_like_eager(function, inputs)
    return [kernel.source for kernel in kernels]


def softmax(x):
    return x.softmax(-1)


def by_hand_softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


@pytest.mark.parametrize("function", [softmax, by_hand_softmax])
@pytest.mark.parametrize(
    ("width", "scheduler", "has", "lacks"),
    [
        (256, "normalization", "loadVector<4>", "clusterArrive"),
        (3000, "normalization", "clusterArrive", "sharedMemory"),
        (96000, "streaming normalization", "LogSumExp", "sharedMemory"),
    ],
)
def test_a_row_stays_on_the_chip_while_it_fits(function, width, scheduler, has, lacks, device):
    x = random(8 * WIDER, width * WIDER, device=device, grad=False)
    (source,) = check(function, [x], [scheduler])
    assert has in source
    assert lacks not in source


@pytest.mark.gpu
def test_a_row_past_the_registers_goes_to_shared_memory(device):
    x = random(64, 200_000, device=device, dtype=BF16, grad=False)
    (source,) = check(softmax, [x], ["normalization"])
    assert "copyAsync" in source


def test_rows_of_odd_width_are_read_in_vectors(device):
    native.set_emulated_device("sm_90")
    inputs = [random(1200, 4099, device=device, dtype=BF16)]
    inputs += [random(4099, device=device, dtype=BF16) for _ in range(2)]
    forward, backward, _ = torch_fuser.explain(layer_norm, *inputs).kernels
    assert backward.scheduler == "rows and columns"
    for kernel in forward, backward:
        assert "loadVector<8>" in kernel.source
        assert "storeVector<8>" in kernel.source
    assert_like_eager(layer_norm, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("width", [7, 49, 150])
def test_short_rows_of_odd_width_pass_through_shared_memory(width, dtype, device):
    native.set_emulated_device("sm_90")
    inputs = [
        random(203, width, device=device, dtype=dtype),
        random(width, device=device, dtype=dtype),
    ]
    for kernel in torch_fuser.explain(rms_norm, *inputs).kernels[:2]:
        assert "copyAsync" in kernel.source
        assert "storeVector" in kernel.source
    assert_like_eager(rms_norm, inputs)
    assert_like_eager(lambda x: x.relu().mean(-1), inputs[:1])


def test_staged_rows_fit_in_shared_memory(device):
    def function(*rows):
        return [row - sum(rows).amax(-1, keepdim=True) for row in rows]

    width = 501 if ON_GPU else 7
    inputs = [random(64, width, device=device, dtype=torch.float64, grad=False) for _ in range(9)]
    assert_like_eager(function, inputs)


def test_a_total_over_normalized_rows_reads_them_once(device):
    def entropy(x):
        return (x.softmax(-1) * x.log_softmax(-1)).sum()

    x = random(300 * MORE, 256, device=device, grad=False)
    rows, *rest = kernels_of(entropy, [x])
    assert rows.scheduler == "normalization"
    assert sum(kernel.bytes_moved for kernel in rest) < x.nbytes / 100
    assert_like_eager(entropy, [x])


def test_short_runs_are_summed_as_columns_first(device):
    inputs = [random(80, 16 * MORE, 3, 3, device=device)]
    inputs += [random(16 * MORE, device=device) for _ in range(2)]
    assert kernels_of(batch_norm_relu, inputs)[0].scheduler == "outer reduction"
    assert_like_eager(batch_norm_relu, inputs)


def test_a_channels_factor_may_be_read_beside_and_after_its_sum(device):
    def excite_backward(grad, x, logit):
        gate = logit.sigmoid()
        return grad * gate, (grad * x).sum(1, keepdim=True) * gate * (1 - gate)

    grad, x = (random(2, 700 * WIDER, 16 * MORE, device=device, grad=False) for _ in range(2))
    inputs = [grad, x, random(2, 1, 16 * MORE, device=device, grad=False)]
    assert_like_eager(excite_backward, inputs, compiled(excite_backward, dynamic=True))
    assert not any(kernel.spill_bytes for kernel in kernels_of(excite_backward, inputs))


def test_a_total_of_column_sums_is_planned():
    def totals(x, y, weight):
        sums = x.sum(0, keepdim=True)
        return sums.sum(1), y * weight, (weight - sums).amax(1)

    x, weight = (random(rows, 16384, device="meta", grad=False) for rows in (1024, 1))
    kernels = torch_fuser.explain(totals, x, x.clone(), weight).kernels
    assert "rows and columns" not in [kernel.scheduler for kernel in kernels]


def test_the_gradient_of_packed_heads_and_its_sum_do_not_spill():
    def heads(x, bias):
        return [part.transpose(1, 2) * 2 for part in (x + bias).unflatten(2, (3, 3, 32)).unbind(2)]

    def selected(x, bias):
        packed = (x + bias).unflatten(2, (3, 3, 32)).permute(2, 0, 3, 1, 4)
        return [packed[part].contiguous() for part in range(3)]

    inputs = [random(*shape, device="meta", dtype=BF16) for shape in ((4096, 49, 288), (288,))]
    for function in heads, selected:
        assert not any(k.spill_bytes for k in torch_fuser.explain(function, *inputs).kernels)


def test_the_bias_gradient_of_a_gated_unit_takes_no_pass_of_its_own(device):
    def gated(x, bias):
        return F.glu(x + bias)

    inputs = [random(2, 50 * MORE, 64, device=device), random(64, device=device)]
    backward = [k.bytes_moved for k in kernels_of(gated, inputs) if k.phase == "backward"]
    assert sum(backward) < 2.8 * inputs[0].nbytes
    assert_like_eager(gated, inputs)


@pytest.mark.parametrize("function", [torch.add, lambda x, y: softmax(x + y)])
def test_the_readers_of_a_large_table_run_together(function, device, monkeypatch, capfd):
    table = random(64 * MORE, 256, device=device, grad=False)
    x = random(3, *table.shape, device=device, grad=False)
    monkeypatch.setenv("TORCH_FUSER_DEBUG", "segments")
    assert len(kernels_of(function, [x, table])) == 1
    assert "axes tile < " in capfd.readouterr().err
    assert_like_eager(function, [x, table])


@pytest.mark.parametrize("width", [24, 256, 768])
def test_row_and_column_sums_take_one_pass(width, device):
    inputs = [random(75 * MORE, width * WIDER, device=device), random(width * WIDER, device=device)]
    check(rms_norm, inputs, ["normalization", "rows and columns", "outer reduction"])


def test_column_sums_within_a_batch_take_the_same_pass(device):
    def modulated_norm(x, scale):
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None])

    inputs = [random(2, 150 * MORE, 64, device=device), random(2, 64, device=device)]
    check(modulated_norm, inputs, ["normalization", "rows and columns", "outer reduction"])


def test_group_norm_reduces_pixels_and_then_channels_in_one_kernel(device):
    def group_norm(x, weight):
        return F.silu(F.group_norm(x, 2, weight))

    inputs = [random(4 * WIDER, 8, 16 * WIDER, 16, device=device), random(8, device=device)]
    assert [k.scheduler for k in kernels_of(group_norm, inputs)][:2] == ["normalization"] * 2
    assert_like_eager(group_norm, inputs)


def test_a_long_sum_is_split_among_blocks(device):
    x = random(50_001 * MORE, device=device, grad=False)
    check(lambda x: (x * x).sum(), [x], ["reduction", "reduction"])


def test_each_scheduler_gives_its_own_reason_for_a_second_kernel():
    def reasons(function, *inputs):
        return [kernel.cuts for kernel in torch_fuser.explain(function, *inputs).kernels]

    x = random(8192, 4096, device="meta", grad=False)
    ([], [partial]) = reasons(lambda x: x.sum(0), x)
    assert "adds up their partial results" in partial
    ([], [split], *_) = reasons(lambda x: (x.softmax(-1) * x).sum(), x)
    assert "reduces some of the axes" in split
    y = random(4096, 8192, device="meta", grad=False)
    ([], [transposed]) = reasons(lambda x, y: softmax(x + y.t()), x, y)
    assert "the kernel before it transposes" in transposed


def test_batch_norm_takes_its_statistics_in_one_pass(device):
    x = random(40 * MORE, 8, 7, 9, device=device, grad=False)
    inputs = [x.contiguous(memory_format=torch.channels_last) + 100]
    inputs += [random(8, device=device, grad=False) for _ in range(2)]
    first = kernels_of(batch_norm_relu, inputs)[0]
    assert first.scheduler.startswith("outer")
    assert "Welford" in first.source
    assert_like_eager(batch_norm_relu, inputs)


@pytest.mark.parametrize("rows", [5, 24])
def test_short_columns_are_normalized_in_registers(rows, device):
    x = random(3 * MORE, rows, 100, device=device)
    check(lambda x: x.softmax(1), [x], ["outer normalization"] * 2)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("shape", [(48, 80), (37, 53)], ids=str)
def test_tiles_are_transposed_in_swizzled_shared_memory(shape, dtype, device):
    def transposes(x, y):
        both = x.t() + y
        return both.contiguous(), (y * 2).t().contiguous(), y - 1

    inputs = [
        random(*size, device=device, dtype=dtype, grad=False) for size in (shape[::-1], shape)
    ]
    (source,) = check(transposes, inputs, ["transpose"])
    assert " ^ " in source
    assert "syncThreads" in source


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_a_masked_load_goes_through_a_tile_too(dtype, device):
    def with_class_token(patches, token):
        return torch.cat([token.expand(len(patches), 1, -1), patches.mT], 1) * 2

    inputs = [
        random(*shape, device=device, dtype=dtype, grad=False) for shape in ((3, 72, 196), (72,))
    ]
    check(with_class_token, inputs, ["transpose"])
    check(lambda x: F.pad(x.mT, (8, 3, 1, -2), value=3).contiguous() * 2, inputs[:1], ["transpose"])


def test_the_softmax_of_a_weighted_sum_is_not_repeated_by_every_tile(device):
    def pool(x, scores):
        return (x * scores.softmax(1)[..., None]).sum(1)

    inputs = [random(8 * MORE, 50, *width, device=device, grad=False) for width in ((512,), ())]
    check(pool, inputs, ["normalization", "outer reduction"])


def test_a_columns_divisor_is_inverted_once(device):
    inputs = [random(*shape, device=device, grad=False) for shape in ((40, 64), (64,))]
    (source,) = check(lambda x, y: (x / y).sum(0), inputs, ["outer reduction"])
    assert "divideByShared" in source


def test_a_rows_mean_of_symbolic_width_is_a_plain_division(device, monkeypatch, capfd):
    """A reciprocal would cost the backward of a norm the registers for a second block."""
    monkeypatch.setenv("TORCH_FUSER_DEBUG", "cuda")
    inputs = [random(*shape, device=device) for shape in ((46, 136), (136,), (136,))]
    assert_like_eager(layer_norm, inputs, compiled(layer_norm, dynamic=True))
    printed = "".join(capfd.readouterr())
    assert printed.count("FUSER_KERNEL(") >= 2
    assert "divideByShared" not in printed


def test_rotate_half_is_one_more_vector_load(device):
    inputs = [random(64, 32, device=device, dtype=BF16, grad=False)]
    (source,) = check(lambda x: x + rotate_half(x), inputs, ["resize"])
    assert source.count("loadVector<8>") == 2
    assert "load(" not in source


def test_small_kernels_share_a_launch(device):
    def update(*parameters):
        return [parameter * 0.5 + 1 for parameter in parameters]

    check(update, [random(40, device=device, grad=False) for _ in range(5)], ["pointwise"])
    shapes = [(1, 3, 8, 16), (1, 3, 2, 16), (1, 3, 16), (1, 3, 16)]
    check(rope, [random(*shape, device=device, grad=False) for shape in shapes], ["resize"])


def test_a_refusal_is_explained(device):
    def both_ways(x):
        return x.softmax(0).softmax(1)

    inputs = [random(40, 50, device=device, grad=False)]
    assert "would wait for the column sums" in str(torch_fuser.explain(both_ways, *inputs))
    assert_like_eager(both_ways, inputs)


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements(device):
    x = torch.randn(2**19 + 8, 4096, device=device, dtype=BF16)
    weight = torch.randn(4096, device=device, dtype=BF16)

    def three_ways(x, weight):
        return rms_norm(x, weight), x.flip(0) + 1, x.amax(0)

    with assert_fused():
        normed, flipped, largest = compiled(three_ways)(x, weight)
    for rows in (slice(0, 64), slice(-64, None)):
        torch.testing.assert_close(normed[rows], rms_norm(x[rows], weight), rtol=0.02, atol=0.02)
    assert torch.equal(flipped, x.flip(0) + 1)
    assert torch.equal(largest, x.amax(0))


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("side", [8, 9])
def test_rows_that_are_columns_in_memory_go_through_a_tile(side, dtype, device):
    def function(x, weight):
        return layer_norm(x.permute(0, 2, 3, 1), weight, weight)

    inputs = (
        random(3, 16, side, 8 * WIDER + side % 2, device=device, dtype=dtype),
        random(16, device=device, dtype=dtype),
    )
    forward = kernels_of(function, inputs)[0]
    assert (forward.scheduler, "sharedMemory" in forward.source) == ("normalization", True)
    assert_like_eager(function, inputs)


def test_a_thread_keeps_its_points_for_many_partners(device):
    def distances(a, b):
        return (a[:, None] - b).square().sum(-1).sqrt()

    a, b = (random(n * WIDER**2, 12, device=device, grad=False) for n in (100, 128))
    (source,) = check(distances, [a, b], ["pointwise"])
    assert "< 32; ++" in source


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_transpose_behind_a_few_tokens_loads_vectors(tokens, device):
    def function(patches, first, positions):
        return torch.cat([first.expand(2, -1, -1), patches.mT], 1) + positions

    shapes = (2, 24, 44), (tokens, 24), (44 + tokens, 24)
    inputs = [random(*shape, device=device, dtype=BF16, grad=False) for shape in shapes]
    (source,) = check(function, inputs, ["transpose"])
    assert "loadVector<4>" in source
