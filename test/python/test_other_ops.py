"""Other people's ops in a compiled graph: custom ops, Triton kernels and flex_attention."""

import pytest
import torch
import triton
import triton.language as tl
from compiling import assert_like_eager, compiled, random, results_and_gradients
from helpers import assert_fused
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_fuser

ADDRESSES = []


@torch.library.custom_op("fuser_test::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, step: torch.Tensor) -> None:
    ADDRESSES.append(total.data_ptr())
    total += step


@torch.library.custom_op("fuser_test::locate_row", mutates_args=())
def locate_row(x: torch.Tensor) -> torch.Tensor:
    ADDRESSES.append(x.data_ptr())
    return x.new_full((), x.stride(0))


locate_row.register_fake(lambda x: x.new_empty(()))


def in_a_view(cache, x):
    accumulate(cache[1:3, ::2], x[:2, :4].sin())
    return cache.sum(0)


def between_slice_writes(cache, x):
    cache[0] = x[0].exp()
    accumulate(cache, x * 2)
    cache[1] = x[1].cos()
    accumulate(cache[2], x[3] * 3)
    return cache.sum(0)


def old_value_is_read_later(cache, x):
    before = cache.clone()
    accumulate(cache, x.sin())
    return before * cache


def operand_is_the_destination(cache, x):
    y = x.sin()
    accumulate(y, y.flip(0))
    accumulate(cache, y)
    return y + 1


def equal_buffers(cache, x):
    first, second = torch.zeros_like(x), torch.zeros_like(x)
    accumulate(first, x)
    return first + 2 * second + cache


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        in_a_view,
        between_slice_writes,
        old_value_is_read_later,
        operand_is_the_destination,
        equal_buffers,
    ],
)
def test_a_custom_op_writes_in_place(function, dynamic, device):
    caches, x = random(3, 4, 8, device=device, grad=False), random(4, 8, device=device, grad=False)
    expected_caches, fused = caches.clone(), compiled(function, dynamic=dynamic)
    for layer in (2, 1, 0):  # one graph serves each offset
        expected = function(expected_caches[layer], x)
        ADDRESSES.clear()
        with assert_fused(unfused=["accumulate"]):
            actual = fused(caches[layer], x)
        torch.testing.assert_close((actual, caches), (expected, expected_caches))
    in_cache = [0 <= address - caches.data_ptr() < caches.nbytes for address in ADDRESSES]
    temporaries = function in (operand_is_the_destination, equal_buffers)
    assert in_cache.count(False) == temporaries


def test_a_custom_op_writes_in_place_in_training(device):
    def function(x, count):
        accumulate(count, x.detach().abs())
        return x.sin() * 2

    x, count = random(8, device=device), torch.zeros(8, device=device)
    with assert_fused(unfused=["accumulate"]):
        compiled(function)(x, count).sum().backward()
    torch.testing.assert_close((count, x.grad), (x.abs(), 2 * x.cos()))
    assert ADDRESSES[-1] == count.data_ptr()


def test_a_custom_op_gets_eagers_strides_around_convolutions(device):
    def function(x, weight):
        y = torch.conv2d(torch.conv2d(x, weight).relu(), weight).tanh()
        return locate_row(y.permute(1, 0, 2, 3)), locate_row(y[..., ::2].transpose(0, 3))

    shapes = (2, 8, 5, 5), (8, 8, 1, 1)
    inputs = [random(*shape, device=device, dtype=torch.bfloat16, grad=False) for shape in shapes]
    with assert_fused(unfused=["convolution", "locate_row"]):
        assert compiled(function)(*inputs) == function(*inputs)


def test_a_custom_op_that_asks_for_contiguous_operands(device):
    tags = (torch.Tag.needs_contiguous_strides,)

    @torch.library.custom_op("fuser_test::is_packed", mutates_args=(), tags=tags)
    def is_packed(x: torch.Tensor) -> torch.Tensor:
        return x.new_full((), x.is_contiguous())

    is_packed.register_fake(lambda x: x.new_empty(()))
    with assert_fused(unfused=["is_packed"]):
        assert compiled(lambda x: is_packed(x.t().sin()))(torch.ones(3, 4, device=device)) == 1


@triton.jit
def scale_rows(source, result, row_stride, width: tl.constexpr):
    at = tl.program_id(0) * row_stride + tl.arange(0, width)
    tl.store(result + at, tl.load(source + at) * 2)


tuned_scale_rows = triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], [])(scale_rows)


class ScaleRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kernel):
        result = torch.empty_like(x)
        (tuned_scale_rows if kernel else scale_rows)[(x.shape[0],)](x, result, x.stride(0), 64)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


def launched_kernels(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return [event.name.split("_")[0] for event in sorted(events, key=lambda e: e.time_range.start)]


@pytest.mark.gpu
@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_triton_kernel_runs_between_ours_with_no_copy(is_tuned):
    def function(x):
        return ScaleRows.apply(x.sin() * 3, is_tuned).tanh() + 1

    x, fused = random(16, 64, device="cuda"), compiled(function)
    unfused = ["triton_kernel_wrapper_mutation"]
    assert_like_eager(function, [x], fused, lambda x: (x.sin() * 6).tanh() + 1, unfused)
    assert launched_kernels(lambda: fused(x)) == ["fuser", "scale", "fuser"]


@pytest.mark.gpu
def test_a_triton_kernel_writes_to_an_input_in_place():
    def function(cache, x):
        scale_rows[(16,)](x.cos(), cache, 64, 64)
        return cache.sum(1)

    cache, x, fused = *torch.randn(2, 16, 64, device="cuda"), compiled(function)
    with assert_fused(unfused=["triton_kernel_wrapper_mutation"]):
        torch.testing.assert_close((fused(cache, x), cache), (2 * x.cos().sum(1), 2 * x.cos()))
    assert launched_kernels(lambda: fused(cache, x)) == ["fuser", "scale", "fuser"]


def windowed_attention(length, device):
    mask = create_block_mask(
        lambda b, h, q, k: (q >= k) & (q - k < 48), None, None, length, length, device=device
    )

    def attend(q, k, v, slopes):
        def biased(score, b, h, row, column):
            return score + slopes[h] * (column - row)

        return flex_attention(q.sin(), k, v, biased, mask).tanh() * 2

    return attend


def test_explain_leaves_flex_attention_to_inductor(device):
    inputs = [*torch.randn(3, 1, 2, 128, 16, device=device), torch.rand(2, device=device)]
    report = torch_fuser.explain(windowed_attention(128, device), *inputs)
    assert [(item.op, item.reason) for item in report.unfused] == [
        ("flex_attention", "Inductor compiles it")
    ]
    assert len(report.kernels) == 2


@pytest.mark.parametrize(
    "length", [pytest.param(2048, marks=pytest.mark.gpu), pytest.param(128, marks=pytest.mark.slow)]
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_stores_no_scores(length, device):
    trains = device == "cuda"  # PyTorch has no backward for a CPU
    inputs = [random(1, 2, length, 16, device=device, grad=trains) for _ in range(3)]
    inputs.append((torch.rand(2, device=device) / 8).requires_grad_(trains))
    attend = windowed_attention(length, device)
    fused = compiled(attend)
    with assert_fused(unfused=["flex_attention", "flex_attention_backward"]):
        actual = results_and_gradients(fused, inputs)
    with torch.profiler.profile(record_shapes=True) as profile:
        results_and_gradients(fused, inputs)
    assert not any([1, 2, length, length] in event.input_shapes for event in profile.events())
    # Eager's flex_attention gives no gradient to a tensor that its score function captures.
    expected = results_and_gradients(torch.compile(attend, backend="aot_eager"), inputs)
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.gpu
class TestCudaGraphs:
    @staticmethod
    def replays(function, x):
        """Whether the last of several steps, each like eager's, launched nothing itself."""
        fused = compiled(function, mode="reduce-overhead")
        for step in range(6):
            torch.compiler.cudagraph_mark_step_begin()
            inputs, before = [(x + step).requires_grad_()], torch_fuser.stats().launches
            actual = [result.clone() for result in results_and_gradients(fused, inputs)]
            torch.testing.assert_close(actual, results_and_gradients(function, inputs))
        return torch_fuser.stats().launches == before

    def test_an_op_that_waits_for_the_gpu_is_not_captured(self):
        @torch.library.custom_op("fuser_test::read_peak", mutates_args=())
        def read_peak(x: torch.Tensor) -> torch.Tensor:
            return x.new_full((), x.max().item())

        read_peak.register_fake(lambda x: x.new_empty(()))
        with pytest.warns(UserWarning, match="without a CUDA graph: one of its ops makes the host"):
            assert not self.replays(
                lambda x: x.sin() * read_peak(x.detach()), torch.rand(64).cuda()
            )

    def test_a_tensor_on_the_cpu_is_named(self):
        with pytest.warns(UserWarning, match="it has tensors on cpu and cuda:0"):
            assert not self.replays(lambda x: (x.sin() * 2).cpu(), torch.rand(64).cuda())

    def test_a_kernel_that_is_tuned_at_first_is_captured_later(self):
        tuned_scale_rows.cache.clear()
        assert self.replays(lambda x: ScaleRows.apply(x.sin(), True) + 1, torch.rand(8, 64).cuda())


@pytest.mark.gpu
def test_flex_attention_takes_inputs_at_any_address():
    fused = compiled(lambda q, k, v: flex_attention(q, k, v) * 2)
    inputs = torch.randn(3, 1, 2, 128, 16, device="cuda", dtype=torch.bfloat16)
    shifted = inputs.new_empty(inputs.numel() + 1)[1:].view_as(inputs).copy_(inputs)
    with assert_fused(unfused=["flex_attention"]):
        assert torch.equal(fused(*inputs), fused(*shifted))


@pytest.mark.gpu
def test_flex_attention_needs_no_more_memory_than_under_inductor():
    def loss(q, k, v):
        return flex_attention(q, k, v).float().square().sum()

    inputs = [random(2, 4, 2048, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
    gradients, peaks = [], []
    for backend in ("inductor", "fuser"):
        run = torch.compile(loss, backend=backend)
        gradients.append(torch.autograd.grad(run(*inputs), inputs))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(run(*inputs), inputs)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0.02)
    assert peaks[1] <= 1.1 * peaks[0]
