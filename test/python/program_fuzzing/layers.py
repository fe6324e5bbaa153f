"""The lines that a fuzzed module is made of, and the names that they use.

Every activation is [batch, 4, 16], so any layer can follow any other. A layer reads the earlier
activations {a} and {b}, and defines {y}. What it assigns to {out} or {twin} is returned too.
"""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

# Rounding to 16 bits can put a value on either side of a kink, so these run in float32 only.
KINKED = [
    "{y} = {a}.relu()",
    "{y} = F.linear({a}, like(weight, {a})).relu().view(-1, 4, 16)",
    "{y} = {a} - {b}.amax(-1, keepdim=True)",
    "{y} = F.max_pool2d({a}[:, None] + {b}[:, None].sin(), 3, 1, 1)[:, 0]",
    "{out} = ({a} + like(bias, {a})).topk(3).values; "
    "{y} = ({a} + like(table, {a})).sort(stable=True).values",
    "{out}, {twin} = {a}.max(1).values, {a}.max(1).values; {y} = {a} * 2",
]

SMOOTH = {
    "pointwise": [
        "{y} = F.gelu({a} + like(bias, {a}))",
        "{y} = F.silu({a}) * {b}",
        "{y} = ({a}.float() * 2).tanh().to({a}.dtype)",
        "{y} = {a} * torch.linspace(0, 1, 16, device={a}.device, dtype={a}.dtype)",
        "{y} = {a}.softmax(-1) + {b}",
        "{y} = {a} / {a}.shape[0] + {b}.mean(0)",
        "{y} = ({a} * like(table[0], {a}).exp()).sin()",
        "{y} = {a}.cumsum(1).cos()",
    ],
    "norm": [
        "{y} = F.layer_norm({a}, (16,), like(weight[0], {a}), like(bias, {a}))",
        "{y} = F.rms_norm({a}, (16,), like(bias, {a}), 1e-3)",
        "{y} = F.silu(F.group_norm({a}.contiguous(), 2))",
        "{y} = F.batch_norm({a}.reshape(-1, 16), like(mean, {a}), like(variance, {a}), None, "
        "like(bias, {a}), True, 0.1, 0.1).view(-1, 4, 16)",
    ],
    "linear": [
        "{y} = F.linear({a}, like(weight, {a}), like(bias, {a}))",
        "{y} = F.gelu(F.linear({a}, like(weight, {a}), like(bias, {a})))",
        "{y} = F.gelu({a}.transpose(0, 1) * 2).transpose(0, 1) @ like(weight, {a})",
        "{y} = {a}.repeat(1, 9, 1); {out} = {y} @ like(bias.expand(16, 16), {a}); "
        "{y} = (F.linear({y}, like(weight, {a})) * ({y} @ like(weight, {a})).tanh())[:, :4]",
        "{y} = F.conv1d({a}, like(weight[:4, :12].reshape(4, 4, 3), {a}), like(bias[:4], {a}), "
        "padding=1)",
    ],
    "loss": [
        "{out} = F.cross_entropy({a}.flatten(0, 1), target.flatten()); {y} = {a}",
        "{y} = F.linear({a}, like(weight, {a})); "
        "{out} = F.cross_entropy({y}.flatten(0, 1).float(), target.flatten(), label_smoothing=0.1)",
        "{twin} = {a}.reshape(-1, 16).log_softmax(1); "
        "{out} = F.nll_loss({twin}, target.flatten()); "
        "{y} = ({twin} @ like(weight, {twin})).view(-1, 4, 16)",
        "{y} = {a}.log_softmax(1); {out} = F.nll_loss({y}, codes[:, :1].expand(-1, 16))",
        "{out} = F.mse_loss({a}, like(F.embedding(codes, table), {a})); {y} = {a} + {b}",
        "{out} = F.nll_loss({a}.flatten(0, 1).log_softmax(1).cpu(), target.flatten().cpu()); "
        "{y} = {a}",
    ],
    "attention": [
        "{y} = attend({a}, {b}, None)",
        "{y} = attend({a}, {b}, torch.ones(4, 4, dtype=torch.bool, device={a}.device).tril())",
        "{y} = attend({a}, {b}, torch.ones(4, 4, dtype=torch.bool, device={a}.device).tril(1))",
        "{y} = attend({a}, {b}, like(scores, {a}))",
        "{y} = attend({a}, {b}, like(scores, {a}).mT.expand({a}.shape[0], 2, 4, 4))",
        *(
            "mask = torch.zeros(4, 4, dtype={a}.dtype, device={a}.device); "
            + edit
            + "; {y} = attend({a}, {b}, mask)"
            for edit in (
                "mask[:, 2:] = -torch.inf",
                "mask.data[:, 2:].fill_(-torch.inf)",
                "torch._foreach_add_([mask[1:, :2]], -30.0)",
                "add_to_row(mask.t(), mask.new_full((4,), -30.0))",
            )
        ),
    ],
    "custom op": [
        "{y} = {a} * row_stride({b}.detach().transpose(1, 2).sin())",
        "{y} = {a} + row_stride(padded({b}.detach().sin()))",
        "add_to_row(state, like({a}.detach()[0, 0].sin(), state)); {y} = {a} * like(state, {a})",
        "{out} = {a}.detach().cos(); add_to_row({out}[0], like({b}.detach()[0, 1], {out})); "
        "{y} = {a} * {a}.detach().cos()",
        "{y} = CountedInBackward.apply({a}.sin(), calls)",
    ],
    "write": [
        "{y} = {a} + like(previous @ previous.t() @ previous, {a}) / 16; state.mul_(0.5)",
        "state.mul_(0.5); {y} = {a} * like(previous, {a}).cos()",
        "state[1] = {a}.detach().mean((0, 1)); {y} = {a} + like(state, {a})",
        "{y} = {a} * like(state, {a}).sin(); state.add_(1)",
        "{y} = {a}.clone(); {y}[:, 0] += {b}[:, 1]",
        "{y} = {a} * 2; {y}.transpose(1, 2)[:, :8].mul_(3)",
        "mean.data = torch.ones_like(bias); variance.data = torch.ones_like(bias); {y} = {a}",
        "torch._foreach_mul_([state, calls], 0.5); {y} = {a} + like(state, {a})",
    ],
    "view": [
        "{y} = {a}.transpose(1, 2).contiguous().transpose(1, 2)",
        "{y} = {a}.tanh().view({a}.shape); {out} = {y}[:, 1:]",
        "{y} = {a}[:1].expand({a}.shape)",
        "{y} = torch.cat([-{a}[..., 8:], {a}[..., :8]], -1)",
        "{y} = padded({a}.sin())",
        "{y} = {a}.exp(); {out} = {y}.detach()",
    ],
    "repeated": [
        "{out}, {twin} = torch.zeros_like({a}), torch.zeros_like({a}); {y} = {a} + {b}",
        "{out}, {twin} = torch.var_mean({a}, 1)[1], torch.var_mean({a}, 1)[1]; {y} = {a}",
        "{out}, {twin} = ({a} * 3).split(8, 2)[0], ({a} * 3).split(8, 2)[0]; {y} = {a} * 3",
        "{out} = {a}.sigmoid(); {y} = {a}.sigmoid().clone() * {b}",
        "{out} = torch.stack(torch._foreach_norm([{a}.detach(), {b}.detach()], 2, "
        "dtype=torch.float64)); {y} = {a}",
    ],
    "resample": [
        "{y} = F.interpolate({a}[:, None], scale_factor=(1.5, 7), mode='bilinear')"
        "[:, 0, 1:5, -16:]",
        "{y} = F.avg_pool2d(F.interpolate({a}[:, None], scale_factor=2), 2)[:, 0]",
        "{y} = F.interpolate({a}.mT, scale_factor=1.2).mT",
        "{y} = F.avg_pool2d(F.pad({a}[:, None], (1, 1, 1, 1), 'reflect'), 3, 1)[:, 0]",
    ],
    "ordered": [
        "{y} = ({a}.tanh() * 0.25 + 1).cumprod(2) + {b}.flip(1).cumsum(1)",
        "{y} = {a}.float().logcumsumexp(2).to({a}.dtype)",
        "{y} = {a}.index_add(1, codes[0], like({b}, {a}).sin())",
        "{y} = {a}[:, codes[0]] * like(F.embedding(target, weight), {a})",
        "{y} = {a}.clone(); {y}[:, torch.arange(2, device={a}.device) * 3] = like({b}[:, :2], {a})",
    ],
    "random": ["{y} = drop({a}.sigmoid() + 1, '{y}'); masks['{y}'] = {y} != 0"],
    "nested": [
        "{y} = checkpoint(lambda t: F.gelu(t @ like(weight, t)), {a}, use_reentrant=False)",
        "{y} = checkpoint(lambda t: drop(t.sigmoid() + 1, '{y}'), {a}, use_reentrant=False); "
        "masks['{y}'] = {y} != 0",
    ],
}


def like(tensor, other):
    return tensor.to(other.dtype)


def padded(tensor):
    """A copy whose rows lie 24 elements apart."""
    settings = {"dtype": tensor.dtype, "device": tensor.device}
    return torch.empty_strided(tensor.shape, (96, 24, 1), **settings).copy_(tensor)


def attend(x, other, mask):
    query, key = (like(t, x).unflatten(-1, (2, 8)).transpose(1, 2) for t in (x, other))
    return F.scaled_dot_product_attention(query, key, query, mask).transpose(1, 2).flatten(2)


@torch.library.custom_op("fuzz::row_stride", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def row_stride(x: torch.Tensor) -> torch.Tensor:
    return x.new_full((), x.stride(1) / 16)


row_stride.register_fake(lambda x: x.new_empty(()))


@torch.library.custom_op("fuzz::add_to_row", mutates_args=("rows",))
def add_to_row(rows: torch.Tensor, row: torch.Tensor) -> None:
    rows[0] += row


class CountedInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, calls):
        ctx.calls = calls
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.calls.add_(torch.ones_like(ctx.calls))
        return grad * 2, None


NAMES = {
    "torch": torch,
    "F": F,
    "checkpoint": checkpoint,
    "like": like,
    "padded": padded,
    "attend": attend,
    "row_stride": row_stride,
    "add_to_row": add_to_row,
    "CountedInBackward": CountedInBackward,
}
