"""The recorded backward of a program, under each thing that a caller can ask of autograd."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, random, saved_tensors
from declining import expect_declined
from helpers import assert_fused
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

import torch_fuser


def program(inputs, *lines):
    """A function of the named tensors."""
    text = "\n".join(["fuser 1", *(f"%{name} = tensor" for name in inputs.split()), *lines])
    return lambda *tensors: tuple(torch.ops.fuser.run(text, list(tensors), []))


fused_layer = program(
    "x w",
    "%h = aten.mul.Tensor(%x, %w)",
    "%a = aten.silu.default(%h)",
    "%y = aten.layer_norm.default(%a, [8])",
    "return %y",
)


def layer(x, w):
    return (F.layer_norm(F.silu(x * w), [8]),)


@pytest.fixture
def inputs(device):
    return [random(*shape, device=device, dtype=torch.float64) for shape in ((3, 8), (8,))]


def gradients(fn, inputs, **settings):
    return grad(fn(*inputs)[0].pow(3).sum(), inputs, **settings)


def test_backward_can_be_differentiated_again(inputs):
    def second(fn):
        first = gradients(fn, inputs, create_graph=True)
        return grad(sum(each.square().sum() for each in first), inputs)

    with assert_fused(), expect_declined(0):
        found = second(fused_layer)
    torch.testing.assert_close(found, second(layer))


def test_a_saved_result_can_be_differentiated_again(inputs):
    fused = program("x", "%y = aten.tanh.default(%x)", "return %y")
    (y,) = fused(inputs[1])
    assert y.grad_fn is not None and torch.equal(saved_tensors(fused, inputs[1])[0], y)
    assert torch.autograd.gradgradcheck(fused, inputs[1:], fast_mode=True)


def test_a_graph_is_freed_unless_it_is_retained(inputs):
    loss = fused_layer(*inputs)[0].pow(3).sum()
    first = grad(loss, inputs, retain_graph=True)
    assert all(map(torch.equal, first, grad(loss, inputs)))
    (y,) = fused_layer(*inputs)
    grad(y, inputs, y)
    with pytest.raises(RuntimeError, match="a second time"):
        grad(y, inputs, y)


def test_hooks_may_return_saved_tensors_with_other_strides(inputs):
    def pack(x):
        return torch.stack([x, x], -1)

    expected = gradients(layer, inputs)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x[..., 1]), assert_fused():
        torch.testing.assert_close(gradients(fused_layer, inputs), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, inputs):
    with assert_fused():
        checkpoint(fused_layer, *inputs, use_reentrant=reentrant)[0].pow(3).sum().backward()
    torch.testing.assert_close([x.grad for x in inputs], gradients(layer, inputs))


def test_editing_a_saved_input_raises_and_editing_the_result_does_not(inputs):
    def doubled(fn):
        return lambda *inputs: (fn(*inputs)[0].mul_(2),)

    def copied(*inputs):
        return (layer(*inputs)[0].clone(),)

    found = gradients(doubled(fused_layer), inputs)
    torch.testing.assert_close(found, gradients(doubled(copied), inputs))
    x = inputs[0].clone()
    (y,) = fused_layer(x, inputs[1])
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_sum_saves_nothing_and_passes_its_gradient_on(device):
    fused = program("a b", "%c = aten.add.Tensor(%a, %b)", "return %c")
    a, b, gradient = (random(4, 8, device=device) for _ in range(3))
    assert saved_tensors(fused, a, b) == []
    with assert_fused(launches=1):
        found = grad(fused(a, b), [a, b], gradient)
    assert all(torch.equal(each, gradient) for each in found)


def test_an_unused_result_has_no_gradient_rather_than_zeros(device):
    fused = program(
        "x w",
        "%root = aten.sqrt.default(%x)",
        "%both = aten.mul.Tensor(%root, %w)",
        "%twice = aten.mul.Tensor(%x, 2)",
        "%sign = aten.gt.Scalar(%x, 0)",
        "%fixed = aten.detach.default(%w)",
        *(f"return %{name}" for name in ("both", "twice", "sign", "fixed")),
    )
    x, w = (torch.zeros(4, device=device, requires_grad=True) for _ in range(2))
    results = fused(x, w)
    assert [result.requires_grad for result in results] == [True, True, False, False]
    with assert_fused(launches=1):
        of_x, of_w = grad(results[1].sum(), [x, w], allow_unused=True)
    assert (of_x.tolist(), of_w) == ([2] * 4, None)


def test_a_gradient_of_zeros_is_on_the_device(device):
    x = random(4, device=device)
    (y,) = program("x", "%y = aten.floor.default(%x)", "return %y")(x)
    with assert_fused(launches=1):
        assert torch.equal(grad(y, x, y)[0], torch.zeros_like(x))


def test_only_the_gradients_that_are_asked_for_are_computed(inputs):
    with assert_fused():
        for leaf in inputs:
            found, expected = (
                grad(fn(*inputs)[0].pow(3).sum(), leaf) for fn in (fused_layer, layer)
            )
            torch.testing.assert_close(found, expected)


def test_any_strides_of_inputs_and_gradients(device):
    fused = program(
        "x", "%s = aten.sin.default(%x)", "%y = aten.reshape.default(%s, [4, 6])", "return %y"
    )
    x = random(8, 3, device=device).t()
    memory = torch.randn(6, 12, device=device)
    for gradient in memory[:, :4].t(), memory[0, :6].expand(4, 6), memory[:4, ::2]:
        with assert_fused(launches=2), expect_declined(0):
            (found,) = grad(fused(x), x, gradient)
        torch.testing.assert_close(found, x.cos() * gradient.reshape(3, 8))
        assert found.stride() == x.stride()


def test_tangents_are_left_to_pytorch(inputs):
    def tangent(fn):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(inputs[0], inputs[0].detach().cos())
            return forward_ad.unpack_dual(fn(dual, inputs[1])[0]).tangent

    with expect_declined(1):
        torch.testing.assert_close(tangent(fused_layer), tangent(layer))


def test_batches_of_gradients_and_function_transforms(inputs):
    def jacobians(fn):
        (y,), seeds = fn(*inputs), torch.eye(24).to(inputs[0]).view(24, 3, 8)[:3]
        return (
            grad(y, inputs, seeds, is_grads_batched=True, retain_graph=True),
            torch.vmap(lambda seed: grad(y, inputs, seed, retain_graph=True))(seeds),
            torch.func.jacrev(fn)(*inputs),
        )

    with assert_fused():
        torch.testing.assert_close(jacobians(fused_layer), jacobians(layer))


def test_an_input_from_inference_mode(inputs):
    fused = program("x m", "%h = aten.add.Tensor(%x, %m)", "%y = aten.sin.default(%h)", "return %y")
    with torch.inference_mode():
        mask = torch.ones_like(inputs[0])
    torch.testing.assert_close(
        grad(fused(inputs[0], mask)[0].sum(), inputs[0])[0], (inputs[0] + 1).cos()
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_maximum_finds_its_operand_again(dtype, device):
    fused = program(
        "x", "%s = aten.softmax.int(%x, 0)", "%y = aten.amax.default(%s, [1])", "return %y"
    )
    inputs = [random(40, 24, device=device, dtype=dtype)]
    assert_like_eager(lambda x: x.softmax(0).amax(1), inputs, fused)


def test_backward_follows_the_default_dtype_of_forward(device):
    fused = program(
        "x n", "%f = aten.div.Tensor(%n, 7)", "%y = aten.mul.Tensor(%x, %f)", "return %y"
    )
    x, n = random(8, device=device), torch.arange(8, device=device)
    loss = fused(x, n)[0].sum()
    torch.set_default_dtype(torch.bfloat16)
    try:
        (found,) = grad(loss, x)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, n / 7)


def test_a_number_that_keeps_changing_stops_compiling(device):
    text = "fuser 1\n%x = tensor\n%s = float\n%h = aten.mul.Tensor(%x, %s)\n"
    text += "%y = aten.sin.default(%h)\nreturn %y"
    x, counts = random(8, device=device), []
    for scale in 0.5, 1.5, 2.5, 3.5:
        (found,) = grad(torch.ops.fuser.run(text, [x], [scale])[0].sum(), x)
        torch.testing.assert_close(found, (x * scale).cos() * scale)
        counts.append(torch_fuser.stats().compiles + torch_fuser.stats().disk_hits)
    assert counts[1] == counts[-1]


def test_an_op_whose_backward_scatters_leaves_the_rest_fused(device):
    fused = program(
        "table at",
        "%scaled = aten.mul.Tensor(%table, 3)",
        "%rows = aten.embedding.default(%scaled, %at)",
        "%width = aten.sym_size.int(%table, 1)",
        "%y = aten.layer_norm.default(%rows, [%width])",
        "return %y float64",
    )
    inputs = [random(5, 8, device=device), torch.tensor([4, 0, 4], device=device)]
    with assert_fused(launches=4), expect_declined(1):
        found = grad(fused(*inputs)[0].pow(3).sum(), inputs[0])
    y = F.layer_norm(F.embedding(inputs[1], inputs[0] * 3), [8]).double()
    torch.testing.assert_close(found, grad(y.pow(3).sum(), inputs[0]))


def test_an_invalid_call_raises_eagers_error(device):
    with (
        pytest.raises(RuntimeError, match=r"size of tensor a \(3\) must match"),
        expect_declined(0),
    ):
        fused_layer(random(3, device=device), random(4, device=device))


def test_a_fused_module_trains_fused(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU())
    x = random(4, 8, device=device)
    fused = torch_fuser.fuse(torch.fx.symbolic_trace(model.to(device)), [x.detach()])
    leaves = [x, *model.parameters()]
    loss = fused(x).square().sum()
    with assert_fused(unfused=["matmul"]), expect_declined(0):
        found = grad(loss, leaves)
    torch.testing.assert_close(found, grad(model(x).square().sum(), leaves))
