"""Autograd's modes, saved tensors, control flow, optimizers and TorchScript."""

import copy

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import nn
from torch.jit._script import script

import torch_fuser
from program_cases.common import agree, both, case, compare, leaf, raises

# ---- Autograd


@case("pytorch/pytorch#114189", unfused=["matmul"])
def whole_step_with_compiled_autograd(device, compile):
    """The backend cannot compile the graph that compiled autograd captures."""

    def program(compile):
        layer = nn.Linear(4, 4).to(device)
        with torch._dynamo.config.patch(compiled_autograd=True):
            compile(lambda x: layer(x).tanh().sum().backward())(torch.randn(3, 4, device=device))
        return layer.weight.grad, layer.bias.grad

    both(program, compile, "gradient")


@case("pytorch/pytorch#131794")
def unused_result_under_compiled_autograd(device, compile):
    """Compiled autograd is handed None for the gradient of a result that the loss ignores."""

    def forward(logits, target):
        logits = logits * 2
        return F.cross_entropy(logits, target), logits

    logits, target = leaf(4, 5, device=device), torch.arange(4, device=device)
    expected = torch.autograd.grad(forward(logits, target)[0], logits)
    loss, _ = compile(forward)(logits, target)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    agree(logits.grad, expected, "gradient")


@case("pytorch/pytorch#138422")
def vectorized_jacobian_of_a_compiled_function(device, compile):
    """Backward cannot take a batch of gradients."""

    def program(compile):
        function = compile(lambda x: (x.sin() * x).softmax(0))
        x = torch.randn(4, device=device)
        return torch.autograd.functional.jacobian(function, x, vectorize=True)

    both(program, compile)


@case("pytorch/pytorch#187284", launches=0)
def forward_mode_tangent_of_a_compiled_function(device, compile):
    """The tangent of a dual tensor is dropped without a word."""
    dual = torch.autograd.forward_ad

    def program(compile):
        x, direction = torch.randn(2, 6, device=device)
        with dual.dual_level():
            y = compile(lambda x: x.exp().mean())(dual.make_dual(x, direction))
            return dual.unpack_dual(y).tangent

    both(program, compile, "tangent")


@case("pytorch/pytorch#186396", unfused=["matmul"])
def offloaded_activations_come_back_contiguous(device, compile):
    """Backward relies on the strides of a saved tensor, which an offloading hook changes."""

    def block(x, weight):
        sequence_first = F.gelu(x.transpose(0, 1) * 2)
        return (sequence_first.transpose(0, 1) @ weight).sin()

    def program(compile):
        x, weight = leaf(3, 4, 8, device=device), leaf(8, 8, device=device)
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            y = compile(block)(x, weight)
        return torch.autograd.grad(y.sum(), (x, weight))

    both(program, compile, "gradient")


@case(
    "pytorch/pytorch#136662",
    unfused=[
        "convolution",
        "empty_permuted",
        "max_pool2d_with_indices",
        "max_pool2d_with_indices_backward",
        "new_empty",
    ],
)
def per_sample_gradients_through_the_rewrites(device, compile):
    """A functorch gradient, with a write to a slice, is wrong when compiled."""

    def loss(weight, x, target):
        y = F.max_pool2d(F.group_norm(F.conv2d(x[None], weight, padding=1), 2), 2)
        y = F.interpolate(y, scale_factor=2, mode="bilinear").flatten(1).clone()
        y[:, 0] += x[0, 0, 2].abs()
        return F.cross_entropy(y, target[None])

    gradients = torch.vmap(torch.func.grad(loss, (0, 1)), (None, 0, 0))
    weight, x = torch.randn(4, 2, 3, 3, device=device), torch.randn(3, 2, 4, 4, device=device)
    target = torch.tensor([0, 5, 7], device=device)
    compare(gradients, compile(gradients, fullgraph=True), weight, x, target, tolerance=5e-3)


# ---- Saved tensors


def unless_refused(call):
    """The result, or None where autograd refuses because a saved tensor was written."""
    try:
        return call()
    except RuntimeError as error:
        if "inplace" not in str(error).replace("-", ""):
            raise
        return None


@case("PyTorch's autograd notes: in-place correctness checks", unfused=["matmul"])
def edit_returned_view_before_backward(device, compile):
    """A result shares memory with a saved tensor. Editing it must be harmless or refused."""

    def fn(x, w):
        return F.linear(x, w).relu().view(2, 3, 4, 2)

    def gradient(fn):
        torch.manual_seed(0)
        x, w = (
            torch.randn(2, 3, 5, device=device),
            torch.randn(8, 5, device=device, requires_grad=True),
        )
        out = fn(x, w)
        loss = out.sum()
        with torch.no_grad():
            out.sub_(10)
        return torch.autograd.grad(loss, w)

    if (got := unless_refused(lambda: gradient(compile(fn)))) is not None:
        agree(got, gradient(lambda x, w: fn(x, w).clone()))


@case("PyTorch's autograd notes: in-place correctness checks", unfused=["matmul"])
def scale_logits_before_backward(device, compile):
    """A language model returns loss and logits, and the caller scales the logits in place."""

    def fn(x, w, labels):
        logits = F.linear(x, w)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits

    def gradient(fn):
        torch.manual_seed(0)
        x, w = (
            torch.randn(2, 3, 5, device=device),
            torch.randn(8, 5, device=device, requires_grad=True),
        )
        loss, logits = fn(x, w, torch.randint(8, (2, 3), device=device))
        logits.detach().div_(0.5)
        return torch.autograd.grad(loss, w)

    if (got := unless_refused(lambda: gradient(compile(fn)))) is not None:
        agree(got, gradient(fn))


@case("torch.autograd.backward", unfused=["matmul"])
def retain_graph_after_a_plain_backward(device, compile):
    """The first step frees its graph, and a later one asks to keep it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2)).to(device)
    x = torch.randn(4, 6, device=device)

    def steps(run, model):
        run(x).sum().backward()
        out = run(x)
        out[:, 0].sum().backward(retain_graph=True)
        out[:, 1].square().sum().backward()
        return [p.grad for p in model.parameters()]

    twin = copy.deepcopy(model)
    agree(steps(compile(twin), twin), steps(model, model))


# ---- Sizes that depend on data, and control flow


@case("pytorch/pytorch#114123", unfused=["index", "index_put", "unsafe_index_put"])
def nearest_upsampling_of_selected_images(device, compile):
    """A batch that a mask selects cannot be traced through an op."""

    def enlarge(images, keep):
        return F.interpolate(images[keep], scale_factor=2)

    keep = torch.tensor([True, False, True, True], device=device)
    compare(enlarge, compile(enlarge, fullgraph=True), leaf(4, 2, 3, 3, device=device), keep)


@case("pytorch/pytorch#169712", unfused=["invoke_subgraph"])
def nested_region_with_an_unbacked_size(device, compile):
    """Sizes reach the backward of a nested region in the wrong order."""

    @torch.compiler.nested_compile_region
    def block(x, weight):
        return x + F.gelu(F.layer_norm(x, (8,)) @ weight)

    def net(x, first, second):
        return block(block(torch.cat([x, x]), first), second)

    def program(compile):
        inputs = [leaf(rows, 8, device=device) for rows in (5, 8, 8)]
        torch._dynamo.decorators.mark_unbacked(inputs[0], 0)
        y = compile(net, fullgraph=True)(*inputs)
        return y, torch.autograd.grad(y.square().sum(), inputs)

    both(program, compile)


@case("pytorch/pytorch#183017", unfused=["while_loop", "while_loop_stack_output"])
def gradient_through_a_while_loop(device, compile):
    """The expanded gradient of a sum does not have the strides that a loop's backward expects."""

    def relax(x):
        start = torch.zeros((), dtype=torch.long, device=device), x * 2
        return torch.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, y.sin()), start)[1].sum()

    compare(relax, compile(relax, fullgraph=True), leaf(4, 8, device=device))


@case("pytorch/pytorch#147282")
def assertions_on_values_still_fire(device, compile):
    """An assertion is removed as dead code."""

    def checked(x, count):
        assert (x > 0).all(), "x must be positive"
        torch._check(count.item() < 4)
        return x.log()

    compiled = compile(checked, fullgraph=True)
    for needs_gradient in (False, True):
        good, bad = (
            torch.full((4,), x, device=device, requires_grad=needs_gradient) for x in (2.0, -1.0)
        )
        compare(checked, compiled, good, torch.tensor(1))
        if device == "cpu":  # a failed assertion on a GPU ends the context
            assert raises(compiled, bad, torch.tensor(1)), "the assert did not fire"
        assert raises(compiled, good, torch.tensor(9)), "the check did not fire"


# ---- Optimizers


@case("pytorch/pytorch#185382")
def step_size_read_with_item(device, compile):
    """A number that changes on each call is baked into an in-place op."""

    def update(weight, grad, mean, step):
        step += 1
        mean.lerp_(grad, 0.1)
        weight.addcdiv_(mean, grad.abs() + 1, value=-0.1 / (1 - 0.9 ** step.item()))

    def program(compile):
        weight, mean = (torch.zeros(8, device=device) for _ in range(2))
        compiled, step = compile(update), torch.zeros(())
        for _ in range(5):
            compiled(weight, torch.randn(8, device=device), mean, step)
        return weight

    both(program, compile)


@case("pytorch/pytorch#133898")
def schedule_that_changes_rate_and_momentum(device, compile):
    """A compiled optimizer under a one-cycle schedule."""

    def program(compile):
        weights = [nn.Parameter(torch.randn(shape, device=device)) for shape in ((4, 5), (3,))]
        optimizer = torch.optim.AdamW(weights, torch.tensor(0.1), amsgrad=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        step = compile(lambda: optimizer.step())
        for _ in range(4):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
            schedule.step()
        return weights

    both(program, compile)


# ---- TorchScript


@case("pytorch/pytorch#49299")
def training_after_calls_without_gradients(device, compile):
    """A graph that was optimized without gradients cannot give them later."""
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2)).to(device)
    with torch_fuser.enabled():
        scripted = script(model)
        with torch.no_grad():
            for _ in range(3):
                scripted(torch.randn(3, 4, device=device))
        compare(model, scripted, leaf(3, 4, device=device), tolerance=1e-3)


@case("pytorch/pytorch#38958")
def autocast_rule_of_a_fused_op(device, compile):
    """An op that autocast runs in float32 stays in 16 bits once it is fused."""

    def head(x, weight):
        y = (x @ weight).relu()
        return F.pad(y, (1, 1), "reflect"), y.square()  # float32 on a CPU, and on a GPU

    inputs = torch.randn(2, 4, 8, device=device), torch.randn(8, 8, device=device)
    with torch_fuser.enabled():
        scripted = script(head)
        with torch.autocast(device, torch.bfloat16):
            for call in range(4):
                agree(scripted(*inputs), head(*inputs), f"call {call}, result", 3e-2)


@case("pytorch/pytorch#108670")
def handwritten_norm_trained_for_several_steps(device, compile):
    """Gradients go wrong once the graph is optimized, or when broadcasting changes."""

    def norm(x, gain):
        centred = x - x.mean(1, keepdim=True)
        return gain * centred * (centred.square().mean(1, keepdim=True) + 1e-5).rsqrt()

    with torch_fuser.enabled():
        scripted = script(norm)
        for shapes in (((2, 6, 5), (1, 6, 1)), ((1, 6, 1), (3, 6, 4))):
            for _ in range(4):
                compare(norm, scripted, *(leaf(*shape, device=device) for shape in shapes))
