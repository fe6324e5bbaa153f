"""Aliases, writes, strides, custom ops and streams."""

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from program_cases.common import agree, agrees_without_a_fallback, both, case, data, leaf

# ---- Aliasing and writes


@case("pytorch/pytorch#114344")
def equal_calls_with_several_results(device, compile):
    """Two results that are equal become one tensor."""

    def start(scores):
        return scores.max(1).values, scores.max(1).values

    def program(compile):
        first, running = compile(start)(torch.randn(4, 5, device=device))
        running.mul_(0.5)
        return first, running

    both(program, compile)


@case("pytorch/pytorch#113030", unfused=["set_"])
def equal_values_assigned_to_data(device, compile):
    """Two tensors whose `.data` get equal values end up sharing memory."""

    def reset(mean, square, like):
        mean.data = torch.zeros_like(like)
        square.data = torch.zeros_like(like)

    def program(compile):
        mean, square, grad = (torch.randn(8, device=device) for _ in range(3))
        compile(reset)(mean, square, grad)
        mean.lerp_(grad, 0.1)
        square.lerp_(grad * grad, 0.01)
        return mean, square

    both(program, compile)


@case("pytorch/pytorch#197039")
def codebook_updated_before_backward(device, compile):
    """Backward looks a value up again, in a table that has changed since forward."""

    def commitment(x, codebook, codes):
        return F.mse_loss(x, F.embedding(codes, codebook))

    def program(compile):
        x, codebook = leaf(16, 8, device=device), torch.randn(4, 8, device=device)
        loss = compile(commitment)(x, codebook, torch.randint(4, (16,), device=device))
        codebook.data.mul_(0.5)
        loss.backward()
        return x.grad

    both(program, compile, "gradient")


@case("pytorch/pytorch#155242")
def buffer_written_in_backward(device, compile):
    """A write that a custom function's backward makes is lost."""

    class DelayedScale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale, calls):
            ctx.save_for_backward(scale, calls)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            scale, calls = ctx.saved_tensors
            result = grad * scale
            scale.copy_(grad.abs().amax())
            calls.add_(torch.zeros_like(calls) + 1)
            return result, None, None

    def program(compile):
        x, state = leaf(8, device=device), [torch.ones((), device=device) for _ in range(2)]
        step = compile(lambda x, *state: DelayedScale.apply(x.sin(), *state), fullgraph=True)
        for _ in range(2):
            step(x, *state).square().sum().backward()
        return x.grad, state

    both(program, compile)


@case("pytorch/pytorch#120188", unfused=["matmul"])
def jagged_input_beside_a_written_one(device, compile):
    """A tensor subclass and a written input confuse the count of forward's results."""

    def program(compile):
        layer = nn.Linear(8, 8).to(device)

        def step(batch, scale):
            scale.add_(1)
            return F.gelu(layer(batch)).values() * scale

        step, scale, results = compile(step), torch.ones(8, device=device), []
        for offsets in ([0, 3, 7], [0, 2, 5, 11]):
            values = leaf(offsets[-1], 8, device=device)
            offsets = torch.tensor(offsets, device=device)
            y = step(torch.nested.nested_tensor_from_jagged(values, offsets), scale)
            results += [y, torch.autograd.grad(y.square().sum(), [values, layer.weight])]
        return results, scale

    both(program, compile)


# ---- Custom ops


@case("torch.Tag.needs_exact_strides", unfused=["copy", "empty_strided", "row_pitch"])
def custom_op_gets_the_strides_of_eager(device, compile):
    """An extension wants rows padded to 8 elements, and the caller allocates them so."""

    @torch.library.custom_op(
        "cases::row_pitch", mutates_args=(), tags=(torch.Tag.needs_exact_strides,)
    )
    def row_pitch(x: torch.Tensor) -> torch.Tensor:
        return x.new_full((), x.stride(0))

    row_pitch.register_fake(lambda x: x.new_empty(()))

    def fn(x):
        padded = torch.empty_strided((4, 6), (8, 1), device=x.device).copy_(x.sin())
        return row_pitch(padded) + 1

    x = torch.randn(4, 6, device=device)
    agree(compile(fn)(x), fn(x))


@case("torch.library.custom_op: mutates_args", unfused=["append_row"])
def custom_op_writes_a_cache_in_place(device, compile):
    """An op that updates one row of a large cache must get that cache, not a copy of it."""
    addresses = []

    @torch.library.custom_op("cases::append_row", mutates_args=("cache",))
    def append_row(cache: torch.Tensor, row: torch.Tensor) -> None:
        addresses.append(cache.data_ptr())
        cache[0] = row

    def fn(cache, x):
        append_row(cache, x.sin() * 2)
        return cache[:2].sum(0) + 1

    cache, x = torch.zeros(512, 16, device=device), torch.randn(16, device=device)
    agree(compile(fn)(cache, x), x.sin() * 2 + 1)
    assert addresses == [cache.data_ptr()], "the cache was copied"


# ---- Aliases, strides and numbers


@case("the same tensor as two arguments", unfused=["matmul"])
def write_passes_a_read_of_an_alias(device, compile):
    """A write moves ahead of a read of another input, which in a later call is the same memory."""

    def fn(state, previous):
        result = previous @ previous + previous
        state.mul_(0.5)
        return result

    def use(function):
        function(data(device, 4, 4), data(device, 4, 4, seed=1))
        state = data(device, 4, 4)
        return function(state, state.detach()), state

    assert_close(use(compile(fn)), use(fn))


@case("PyTorch's test_exact_stride", unfused=["copy", "empty_strided"])
def copy_into_padded_rows(device, compile):
    """A buffer from empty_strided loses the gaps between its rows once it is filled."""

    def fn(x):
        padded = torch.empty_strided((5, 6), (8, 1), device=device)
        return padded.copy_(x.exp())

    x = data(device, 5, 6)
    assert_close(compile(fn)(x), fn(x), check_stride=True)


@case("symbolic integers")
def python_integer_wraps_at_64_bits(device, compile):
    """Arithmetic on a symbolic Python integer wraps where Python's does not."""

    def fn(x, step):
        return x / (step * step * step / 7)

    x, compiled = data(device, 4), compile(fn)
    for step in (3, 5, 2**22 + 1):
        assert_close(compiled(x, step), fn(x, step), atol=0, rtol=1e-5)


@case("PyTorch's test_tmp_not_defined_issue3")
def layer_norm_of_a_constant_row(device, compile):
    """The mean of equal values is rounded, and the norm blows that up. Eager gives exactly 0."""

    def fn(x):
        return F.layer_norm(x, x.shape[-1:])

    x = (1000 * data(device, 16, 1)).repeat(1, 4190)
    assert_close(compile(fn)(x), fn(x), atol=1e-4, rtol=0)


@case("gradient clipping")
def foreach_norm_with_a_dtype(device, compile):
    """_foreach_norm's dtype is passed on as `dim`, and the whole graph falls back."""

    def fn(grads):
        return torch.stack(torch._foreach_norm(grads, 2, dtype=torch.float32)).norm()

    grads = [data(device, size, dtype=torch.bfloat16) for size in (5, 16)]
    agrees_without_a_fallback(compile(fn), fn, grads)


# ---- Faults that show only on a GPU. A failed capture can break the cases after it.


def agrees_after_eager_backward(compile, fn, x):
    """Eager goes first. The likely cause: cuDNN's cached plan ignores the gradient's strides."""
    result = fn(x)
    grad = data(x.device, *result.shape, dtype=x.dtype, seed=1)
    expected = torch.autograd.grad(result, x, grad)
    assert_close(torch.autograd.grad(compile(fn)(x), x, grad), expected, atol=0.1, rtol=0.1)


@case("attention as the last op of a graph", unfused=["attention"])
def attention_gradient_in_another_layout(device, compile):
    """Backward gives attention its gradient in other strides than eager, and gets a wrong one."""

    def fn(x):
        q, k, v = (x * 2)[..., 1:].unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v)

    x = data(device, 2, 9, 49, dtype=torch.float16).requires_grad_()
    agrees_after_eager_backward(compile, fn, x)


def copy_on_a_slow_stream(tensor):
    """As an offloader does. After record_stream, the caller may drop the tensor."""
    if not tensor.is_cuda:
        return tensor.detach().clone()
    side = torch.cuda.Stream()
    copy = torch.empty_like(tensor)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        copy.copy_(tensor.detach())
    tensor.record_stream(side)
    return copy


def offloaded_during_backward(function, *inputs):
    for _ in range(3):  # the first steps compile, which gives the other stream time
        result, loss = function(*inputs)
        copy = copy_on_a_slow_stream(result)
        del result
        loss.backward()
        if copy.is_cuda:
            torch.cuda.synchronize()
    return copy


@case("Tensor.record_stream", unfused=["matmul"])
def result_overwritten_while_another_stream_reads(device, compile):
    """Backward stores a gradient over a tensor that another stream has yet to read."""

    def fn(hidden, weight, target):
        logits = hidden @ weight
        return logits, F.cross_entropy(logits, target)

    target = torch.arange(64, device=device)
    inputs = data(device, 64, 32), data(device, 32, 512, seed=1).requires_grad_(), target
    expected = offloaded_during_backward(fn, *inputs)
    assert_close(offloaded_during_backward(compile(fn), *inputs), expected, atol=1e-3, rtol=1e-3)


def agrees_when_replayed(compile, fn, calls):
    compiled = compile(fn, mode="reduce-overhead")
    for arguments in calls:
        assert_close(compiled(*arguments), fn(*arguments))


@case("torch.cond under reduce-overhead", unfused=["cond"])
def control_flow_in_a_cuda_graph(device, compile):
    """A graph that reads a predicate on the host is captured all the same."""

    def fn(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x * 2,)) + 1

    agrees_when_replayed(compile, fn, [(data(device, 8, 8) + shift,) for shift in (3, -3) * 3])


@case("a loss on the host", unfused=["to_copy"])
def loss_on_another_device(device, compile):
    """The cross-entropy rewrite looks through a copy between devices, and the graph falls back."""

    def fn(logits, target):
        return F.nll_loss(logits.log_softmax(1).cpu(), target)

    logits = data(device, 3, 5).requires_grad_()
    agrees_without_a_fallback(compile(fn), fn, logits, torch.arange(3))
