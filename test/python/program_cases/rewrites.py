"""Modes, losses, matmuls, attention, random numbers and resampling."""

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_fuser
from program_cases.common import agree, as_accurate, both, case, compare, default_dtype, leaf

# ---- Global modes


@case("pytorch/pytorch#138015")
def bilinear_gradient_under_a_16_bit_default(device, compile):
    """The default dtype leaks into a rewrite's own arithmetic."""

    def enlarge(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    x = leaf(1, 1, 4, 256, device=device)
    with default_dtype(torch.bfloat16):
        compare(enlarge, compile(enlarge), x)


@case("pytorch/pytorch#138015")
def op_after_the_default_dtype_changes(device, compile):
    """A cached trace outlives the default dtype that it was made under."""

    def fractions(steps: torch.Tensor) -> torch.Tensor:
        return steps / 7 + torch.ones(steps.shape, device=steps.device)

    fused, steps = torch_fuser.op(fractions), torch.arange(6, device=device)
    agree(fused(steps), fractions(steps))
    with default_dtype(torch.float64):
        agree(fused(steps), fractions(steps))


@case("pytorch/pytorch#137274", unfused=["matmul"])
def float32_island_in_a_fused_module(device, compile):
    """Autocast reaches a product that the model had shielded from it."""

    class Rotary(nn.Module):
        def forward(self, positions, frequencies):
            with torch.autocast(device, enabled=False):
                return (positions @ frequencies).cos()

    inputs = torch.arange(2000.0, 2032, device=device)[:, None], torch.rand(1, 8, device=device)
    fused = torch_fuser.fuse(torch.export.export(Rotary(), inputs).module(), inputs)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        agree(fused(*inputs), Rotary()(*inputs), tolerance=1e-3)


@case("pytorch/pytorch#90882", unfused=["convolution"])
def image_rewrites_in_inference_mode(device, compile):
    """Inference mode changes what is traced, and has no version counters."""

    def net(x, weight, target):
        y = F.group_norm(F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), weight), 2).relu()
        y = F.max_pool2d(F.conv2d(F.interpolate(y, scale_factor=2), weight, padding=1), 3, 2, 1)
        return F.cross_entropy(F.avg_pool2d(y, 3, 1, 1), target), F.adaptive_avg_pool2d(y, 4)

    with torch.inference_mode():
        x = torch.randn(2, 8, 6, 6, device=device).bfloat16()
        weight = torch.randn(8, 8, 3, 3, device=device).bfloat16() / 8
        compare(net, compile(net), x, weight, torch.randint(8, (2, 6, 6), device=device))


# ---- Losses and products


@case("pytorch/pytorch#171282", unfused=["convolution"])
def log_probabilities_beside_a_pixel_loss(device, compile):
    """A 16-bit result comes back as float32."""
    net = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 1))
    net.to(device, torch.bfloat16)

    def step(x, target):
        log_probabilities = net(x).log_softmax(1)
        return F.nll_loss(log_probabilities, target), log_probabilities

    x = leaf(2, 8, 6, 6, device=device, dtype=torch.bfloat16)
    compare(step, compile(step), x, torch.randint(8, (2, 6, 6), device=device))


@case("pytorch/pytorch#122025", unfused=["matmul"])
def log_probabilities_feed_a_linear_layer(device, compile):
    """A dtype error that only the compiled program has."""
    first, second = (nn.Linear(8, 8).to(device, torch.bfloat16) for _ in range(2))

    def cascade(x, target):
        guess = first(x).log_softmax(1)
        return F.nll_loss(guess, target), second(guess).tanh()

    x = leaf(6, 8, device=device, dtype=torch.bfloat16)
    compare(cascade, compile(cascade), x, torch.randint(8, (6,), device=device))


@case("pytorch/pytorch#176848", unfused=["matmul"])
def bias_that_cancels_most_of_the_product(device, compile):
    """The product is rounded to 16 bits before the bias is added."""

    def layer(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias))

    weight = (torch.randn(16, 64, device=device) / 8).bfloat16()
    x = (torch.randn(32, 64, device=device) + 20).bfloat16()
    inputs = x, weight, (-20 * weight.float().sum(1)).bfloat16()  # the bias centres the input
    exact = layer(*(each.double() for each in inputs))
    as_accurate(compile(layer)(*inputs), layer(*inputs), exact)


@case("pytorch/pytorch#180499", unfused=["matmul"])
def padded_product_keeps_its_strides(device, compile):
    """Padding of a product shows in the strides of its result."""

    def products(x, weight, bias):
        return F.linear(x, weight, bias), x.t() @ x

    shapes = (260, 257), (259, 257), (259,)
    inputs = [leaf(*shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    compiled = compile(products)
    compare(products, compiled, *inputs)
    strides = [[y.stride() for y in function(*inputs)] for function in (compiled, products)]
    assert strides[0] == strides[1], f"strides {strides[0]}, eager has {strides[1]}"


# ---- Attention


@case("pytorch/pytorch#139424", unfused=["matmul"])
def gradient_of_an_expanded_attention_bias(device, compile):
    """Making a mask's rows dense moves its whole gradient into the first sample."""

    def program(compile):
        query, key, value = torch.randn(3, 2, 2, 8, 8, device=device)
        bias = leaf(8, 8, 2, device=device).permute(2, 0, 1).expand(2, 2, 8, 8)
        attend = compile(lambda *inputs: F.scaled_dot_product_attention(*inputs))
        return torch.autograd.grad(attend(query, key, value, bias).square().sum(), bias)

    both(program, compile, "gradient", 1e-3)


@case("pytorch/pytorch#110832", unfused=["attention", "lift_fresh_copy", "matmul"])
def constant_masks_with_unequal_lengths(device, compile):
    """Queries, keys and values of different shapes, under masks that are nearly causal."""

    def attend(query, key, value):
        def past(rows, shift):
            return torch.ones(rows, 8, dtype=torch.bool, device=device).tril(shift)

        edited = torch.zeros(4, 8, device=device).masked_fill(~past(4, 0), -torch.inf)
        edited[:, 0] = -1
        masks = past(4, 0), past(4, 4), past(1, 0), past(4, 0).float(), edited
        return [F.scaled_dot_product_attention(query, key, value, mask) for mask in masks]

    inputs = [leaf(2, 2, *shape, device=device) for shape in ((4, 8), (8, 8), (8, 16))]
    compare(attend, compile(attend), *inputs, tolerance=1e-3)


@case("pytorch/pytorch#195383", unfused=["matmul"])
def handwritten_attention_over_other_axes(device, compile):
    """Something that only looks like attention is taken for it."""

    def attend(query, key, value):
        scores = query @ key.permute(0, 2, 3, 1) / 2
        return scores.softmax(-1) @ value, scores.softmax(-2) @ value

    compare(attend, compile(attend), *(leaf(2, 4, 4, 4, device=device) for _ in range(3)))


# ---- Random numbers. With inputs of ones, a dropout's gradient equals its result.


@case("pytorch/pytorch#190758", unfused=["randint"])
def dropout_with_no_memory_budget(device, compile):
    """Backward draws a new mask."""
    x = torch.ones(16, 16, device=device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        y = compile(lambda x: F.dropout(x * 3, 0.5))(x)
        y.sum().backward()
    agree(x.grad, y, "gradient")


@case("pytorch/pytorch#121966", unfused=["randint"])
def checkpoint_around_a_compiled_dropout(device, compile):
    """The second forward of a checkpoint draws other numbers than the first."""
    block = compile(lambda x: F.dropout(F.dropout(x * 2, 0.3).t().contiguous(), 0.3).t())
    for is_reentrant in (True, False):
        x = torch.ones(8, 16, device=device, requires_grad=True)
        y = checkpoint(block, x, use_reentrant=is_reentrant)
        y.sum().backward()
        agree(x.grad, y, "gradient")


@case("huggingface/peft#3020", unfused=["matmul", "mul", "randint"])
def checkpointed_adapter_with_dropout(device, compile):
    """Random ops on a frozen input, inside a checkpoint, break the partition."""

    def adapter(x, weight):
        gate = torch.bernoulli(torch.full_like(x, 0.8))
        return x + (F.dropout(x, 0.5) * gate) @ weight

    step = compile(lambda *inputs: checkpoint(adapter, *inputs, use_reentrant=False))
    weight = torch.eye(8, device=device, requires_grad=True)
    y = step(torch.ones(8, 8, device=device), weight)
    y.sum().backward()
    agree(weight.grad[:, 0], (y - 1).sum(0), "gradient")


# ---- Resampling


@case("pytorch/pytorch#198201", unfused=["upsample_nearest2d"], launches=0)
def scale_factor_that_keeps_the_size(device, compile):
    """Eager copies an image whose size does not change. The decomposition resamples it."""

    def jitter(x):
        return F.interpolate(x, scale_factor=1.2)

    compare(jitter, compile(jitter), torch.randn(1, 2, 4, 4, device=device))


@case("pytorch/pytorch#185509", unfused=["convolution"])
def stretch_convolve_and_pool(device, compile):
    """Overlapping max pooling after a fractional upsampling gets a wrong gradient."""

    def net(x, weight, keep):
        y = F.interpolate(x, scale_factor=(1.75, 1.4), mode="bilinear")[..., 1:, 2:]
        y = F.conv2d(y, weight, padding=1)
        return y.where(keep, F.max_pool2d(y, 3, 1, 1))

    x, weight = leaf(2, 3, 4, 5, device=device), leaf(3, 3, 3, 3, device=device)
    keep = torch.rand(6, 5, device=device) < 0.5
    compare(net, compile(net), x, weight, keep, tolerance=5e-3)


# ---- Masks that are written


def attend_with_edited_mask(device, compile, edit):
    def fn(q):
        mask = torch.zeros(6, 6, device=q.device)
        edit(mask)
        return F.scaled_dot_product_attention(q, q, q, attn_mask=mask) * 2

    q = torch.randn(1, 2, 6, 8, device=device)
    agree(compile(fn)(q), fn(q))


@case("Tensor.data", unfused=["attention"])
def mask_written_through_data(device, compile):
    """A mask is taken for a constant because its version counter did not move."""
    attend_with_edited_mask(device, compile, lambda mask: mask.data[:, 3:].fill_(-torch.inf))


@case("torch._foreach_add_", unfused=["attention"])
def mask_written_by_a_list_op(device, compile):
    """The same, through an op on a list of tensors."""
    attend_with_edited_mask(device, compile, lambda mask: torch._foreach_add_([mask[:, 3:]], -30.0))
