"""@torch_fuser.op, and the ready ops."""

import warnings

import pytest
import torch
import torch.nn.functional as F
import workloads
from compiling import assert_like_eager, random, results_and_gradients
from helpers import assert_fused
from torch.jit._script import script

import torch_fuser
from torch_fuser import ops


def plain(x: torch.Tensor, bias: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    return F.gelu(x + bias) * scale / x.shape[0]


fused = torch_fuser.op(plain)


@torch_fuser.op
def noisy(x: torch.Tensor) -> torch.Tensor:
    return F.dropout(x, 0.5)


def inputs(device, rows=5, **settings):
    return [random(rows, 24, device=device, **settings), random(24, device=device, **settings)]


def test_is_an_operator():
    assert fused is torch.ops.fuser.plain
    assert torch._C._dispatch_has_kernel_for_dispatch_key("fuser::plain", "CUDA")


@pytest.mark.parametrize("grad", [False, True])
def test_any_shapes_and_dtypes(grad, device):
    for rows in (5, 7, 9, 1):
        assert_like_eager(plain, inputs(device, rows, grad=grad), fused)
    assert_like_eager(plain, [*inputs(device, dtype=torch.bfloat16, grad=grad), 0.5], fused)


def test_opcheck(device):
    results = torch.library.opcheck(fused.default, (*inputs(device), 2.0))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "fuser"])
def test_under_torch_compile(backend, device):
    run = torch.compile(lambda x, bias: fused(x, bias) * 2, backend=backend, fullgraph=True)
    assert_like_eager(lambda x, bias: plain(x, bias) * 2, inputs(device), run)


def test_fuses_with_its_neighbours(device):
    assert (
        len(torch_fuser.explain(lambda *t: fused(*t).sin(), *inputs(device, grad=False)).kernels)
        == 1
    )


def test_in_torchscript(device):
    def call(x, bias):
        return torch.ops.fuser.plain(x, bias)

    assert_like_eager(plain, inputs(device), script(call))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_backward_of_a_random_op_uses_forwards_numbers(backend, device):
    x = torch.ones(200, device=device, requires_grad=True)
    y = (torch.compile(lambda x: noisy(x), backend=backend) if backend else noisy)(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_results_are_fresh(device):
    @torch_fuser.op
    def same(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return x, x.t()

    x = random(3, 4, device=device, grad=False)
    first, second = same(x)
    assert len({tensor.data_ptr() for tensor in (x, first, second)}) == 3
    assert torch.equal(second, x.t())


def test_bad_functions_are_refused(device):
    def untyped(x):
        return x

    def run(x: torch.Tensor) -> torch.Tensor:
        return x

    def writes(x: torch.Tensor) -> torch.Tensor:
        return x.add_(1)

    with pytest.raises(ValueError, match="type annotation"):
        torch_fuser.op(untyped)
    with pytest.raises(ValueError, match="is taken"):
        torch_fuser.op(run)
    with pytest.raises(RuntimeError, match="must not write"):
        torch_fuser.op(writes)(torch.ones(3, device=device))


def test_what_a_trace_would_get_wrong_is_refused(device):
    def branches(x: torch.Tensor) -> torch.Tensor:
        return x if x.sum() > 0 else -x

    def leaves_pytorch(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.cpu().numpy() * 2)

    def one_for_two(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return x + 1

    def two_for_one(x: torch.Tensor) -> torch.Tensor:
        return x, x + 1

    x = torch.ones(2, 3, device=device)
    with pytest.raises(RuntimeError, match="branches must not branch on a tensor's values"):
        torch_fuser.op(branches)(x)
    with pytest.raises(RuntimeError, match="to another library, through numpy"):
        torch_fuser.op(leaves_pytorch)(x)
    with pytest.raises(TypeError, match="return 2 Tensors, but returned Tensor"):
        torch_fuser.op(one_for_two)(x)
    with pytest.raises(TypeError, match=r"return a Tensor, but returned \(Tensor, Tensor\)"):
        torch_fuser.op(two_for_one)(x)
    with pytest.raises(TypeError, match="takes a function, not ReLU"):
        torch_fuser.op(torch.nn.ReLU())


def test_a_captured_parameter_warns_that_it_gets_no_gradient(device):
    weight = torch.nn.Parameter(torch.full([3], 2.0, device=device))

    def captures(x: torch.Tensor) -> torch.Tensor:
        return x * weight

    def detaches(x: torch.Tensor) -> torch.Tensor:
        return x.view(weight.shape) * weight.detach()

    x = torch.ones(3, device=device)
    with pytest.warns(UserWarning, match="gets no gradient"), assert_fused():
        assert torch_fuser.op(captures)(x).tolist() == [2] * 3
    with warnings.catch_warnings(), assert_fused():
        warnings.filterwarnings("error", ".*gets no gradient")
        assert torch_fuser.op(detaches)(x).tolist() == [2] * 3


def test_an_error_names_the_sizes_of_the_call(device):
    x, bias = inputs(device, grad=False)
    fused(x, bias)
    with pytest.raises(RuntimeError, match=r"length 7\b"):
        fused(x, bias[:7])


@pytest.mark.parametrize("grad", [False, True])
def test_a_dtype_as_an_argument(grad, device):
    def cast(x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return x.sin().to(dtype or x.dtype)

    op, x = torch_fuser.op(cast), random(5, 8, device=device, grad=grad)
    for dtype in (torch.float64, torch.bfloat16, None):
        with assert_fused():
            torch.testing.assert_close(op(x, dtype), cast(x, dtype), atol=1e-6, rtol=0.01)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@pytest.mark.parametrize("backend", [None, "aot_eager", "fuser"])
def test_an_autograd_function_keeps_its_backward(backend, device):
    def rounded(x: torch.Tensor, unused: torch.Tensor) -> torch.Tensor:
        return Doubled.apply(x * 4).sin()

    op = torch_fuser.op(rounded)
    run = torch.compile(lambda x: op(x, x), backend=backend) if backend else lambda x: op(x, x)
    for grad in (False, True):
        assert_like_eager(lambda x: rounded(x, x), [random(5, 8, device=device, grad=grad)], run)


def test_a_random_op_takes_new_sizes(device):
    for size in (400, 500):
        with assert_fused(unfused=["randint"]):
            assert 0.8 < noisy(torch.ones(size, 3, device=device)).mean() < 1.2


def test_a_new_definition_replaces_the_old(device):
    for factor in (2, 3):

        @torch_fuser.op
        def scaled(x: torch.Tensor, factor: int = factor) -> torch.Tensor:
            return x * factor + 1

        with assert_fused():
            assert torch.ops.fuser.scaled(torch.ones(4, device=device)).tolist() == [factor + 1] * 4


ROWS, ROW = (5, 32), (32,)
READY = {
    "rms_norm": (workloads.rms_norm, [ROWS, ROW]),
    "add_rms_norm": (workloads.add_rms_norm, [ROWS, ROWS, ROW]),
    "layer_norm": (workloads.layer_norm, [ROWS, ROW, ROW]),
    "swiglu": (workloads.swiglu, [ROWS]),
    "rope": (
        lambda x, cos, sin: x * cos + workloads.rotate_half(x) * sin,
        [(2, *ROWS), ROWS, ROWS],
    ),
    "softmax": (workloads.softmax, [ROWS]),
}


@pytest.mark.parametrize("name", READY)
def test_ready_op(name, device):
    reference, shapes = READY[name]
    tensors = [random(*shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    assert_like_eager(reference, tensors, getattr(torch.ops.fuser, name))


def test_ready_cross_entropy(device):
    tensors = [random(*ROWS, device=device, dtype=torch.bfloat16), torch.arange(5, device=device)]
    with assert_fused():
        actual = results_and_gradients(ops.cross_entropy, tensors)
    torch.testing.assert_close(actual, results_and_gradients(workloads.cross_entropy, tensors))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("part", [..., 0])
def test_a_write_to_a_captured_tensor_is_refused_before_it_happens(part, grad, device):
    calls = torch.zeros(2, device=device)

    @torch_fuser.op
    def counted(x: torch.Tensor) -> torch.Tensor:
        (calls if part is ... else calls[part]).add_(1)
        return x * 2

    with pytest.raises(RuntimeError, match="counted writes to a tensor that it captured"):
        counted(random(4, device=device, grad=grad))
    assert not calls.any()


@pytest.mark.parametrize("grad", [False, True])
def test_a_captured_tensor_is_returned_as_a_copy(grad, device):
    table = torch.ones(2, 4, device=device)

    @torch_fuser.op
    def with_table(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return x * table, table, table[0]

    for value in (1, 2):
        with assert_fused():
            _, whole, row = with_table(random(4, device=device, grad=grad))
        assert whole.unique().tolist() == row.unique().tolist() == [value]
        whole.zero_(), row.zero_(), table.add_(1)
