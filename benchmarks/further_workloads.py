"""Other formulas, layouts and sizes than the reference workloads, to test that rules carry over.

The floor counts each input and result once, so what needs two passes over memory cannot reach it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import workloads as reference
from benchmarks.workloads import BF16, F32, Input, Workload

Tensors = tuple[Tensor, ...]


def geglu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = (x + bias).chunk(2, -1)
    return value * F.gelu(gate)


def interleaved_swiglu(x: Tensor) -> Tensor:
    gate, value = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return (value + 1) * gate * torch.sigmoid(1.702 * gate)


def channel_scale(x: Tensor, scale: Tensor) -> Tensor:
    return x * scale.sigmoid()[:, :, None, None]


def column_moments(x: Tensor) -> Tensors:
    return torch.var_mean(x.float(), 0)


def argmax(x: Tensor) -> Tensor:
    return x.argmax(-1)


def middle_sum(x: Tensor, weight: Tensor) -> Tensor:
    return (x * weight[..., None]).sum(1)


def average_pool(x: Tensor) -> Tensor:
    return x.relu().mean((2, 3))


def cosine_similarity(x: Tensor, y: Tensor) -> Tensor:
    return F.cosine_similarity(x.float(), y.float(), dim=-1)


def quantize_rows(x: Tensor) -> Tensors:
    scale = x.abs().amax(-1, keepdim=True).float() / 127
    return (x / scale).round().to(torch.int8), scale


def quantize_groups(x: Tensor) -> Tensors:
    return quantize_rows(x.unflatten(-1, (-1, 32)))


def adaptive_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]


def channel_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = x - x.mean(1, keepdim=True)
    normal = centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6)
    return weight[:, None, None] * normal + bias[:, None, None]


def response_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    size = x.norm(dim=(1, 2), keepdim=True)
    return weight * (x * (size / (size.mean(-1, keepdim=True) + 1e-6))) + bias + x


def instance_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.instance_norm(x, weight=weight, bias=bias)


def outer_softmax(x: Tensor) -> Tensor:
    return x.softmax(1)


def causal_softmax(x: Tensor) -> Tensor:
    position = torch.arange(x.shape[-1], device=x.device)
    capped = 30 * torch.tanh(x / 30)
    return capped.masked_fill(position[:, None] < position, -torch.inf).softmax(-1)


def biased_softmax(x: Tensor, bias: Tensor) -> Tensor:
    return (x + bias).softmax(-1)


def kl_divergence(x: Tensor, y: Tensor) -> Tensor:
    student, teacher = x.float().log_softmax(-1), y.float().log_softmax(-1)
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def rope_interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[:, None], sin[:, None]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)


def rope_partial(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, kept = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat(
        (turned * cos[:, None] + reference.rotate_half(turned) * sin[:, None], kept), -1
    )


def token_shift(x: Tensor, mix: Tensor) -> Tensor:
    return x + (F.pad(x, (0, 0, 1, -1)) - x) * mix


def shifted_windows(x: Tensor) -> Tensor:
    rolled = x.roll((-3, -3), (1, 2)).unflatten(2, (-1, 7)).unflatten(1, (-1, 7))
    return rolled.transpose(2, 3).reshape(-1, 49, x.shape[-1])


def merge_patches(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    merged = torch.cat([x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], -1)
    return F.layer_norm(merged, merged.shape[-1:], weight, bias)


def pixel_shuffle(x: Tensor) -> Tensor:
    return F.pixel_shuffle(x.relu(), 2)


def upsample_add(x: Tensor, y: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0) + y


def bilinear(x: Tensor) -> Tensor:
    return F.interpolate(x.relu(), scale_factor=2.0, mode="bilinear")


def halve(x: Tensor) -> Tensor:
    return F.avg_pool2d(F.silu(x), 2)


def max_pool(x: Tensor) -> Tensor:
    return F.max_pool2d(x.relu(), 3, 2, 1)


def token_log_probabilities(x: Tensor, tokens: Tensor) -> Tensor:
    return x.float().log_softmax(-1).gather(-1, tokens[:, None])


def transposed_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x.permute(0, 2, 3, 1), weight.shape, weight, bias)


def softmax_by_hand(x: Tensor) -> Tensor:
    future = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
    scores = x.float().masked_fill(future, -torch.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)


def short_convolution(x: Tensor, weight: Tensor) -> Tensor:
    taps = len(weight)
    padded = F.pad(x, (0, 0, taps - 1, 0))
    terms = [padded[:, tap : tap + x.shape[1]] * weight[tap] for tap in range(taps)]
    return F.silu(sum(terms[1:], terms[0]))


def distances(a: Tensor, b: Tensor) -> Tensor:
    return ((a[:, :, None] - b[:, None]).square().sum(-1) + 1e-6).sqrt()


def unit_vectors(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1)


def gray(x: Tensor, weight: Tensor) -> Tensor:
    return (x * weight).sum(-1)


def attention_pool(x: Tensor, scores: Tensor) -> Tensor:
    return (x * scores.softmax(1)[..., None]).sum(1)


def complex_rope(x: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(turns)[:, None]).flatten(-2).to(x.dtype)


def class_token(patches: Tensor, token: Tensor, positions: Tensor) -> Tensor:
    return torch.cat([token.expand(len(patches), 1, -1), patches.flatten(2).mT], 1) + positions


def reflect(x: Tensor) -> Tensor:
    return F.pad(F.leaky_relu(x, 0.2), (1, 1, 1, 1), mode="reflect")


def smooth(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x


def _input(*shape: int, dtype: torch.dtype = BF16, **settings: Any) -> Input:
    """At test size the first axis is cut down, unless it is a table's."""
    small = (
        (min(shape[0], 2), *shape[1:]) if len(shape) > 1 and settings.get("grad", True) else shape
    )
    return Input(shape, small, dtype, **settings)


def _both(name: str, function: Callable[..., Any], *inputs: Input) -> list[Workload]:
    return [
        Workload(name + ".train" * train, "further", function, inputs, train)
        for train in (False, True)
    ]


def _forward(name: str, function: Callable[..., Any], *inputs: Input) -> list[Workload]:
    return _both(name, function, *inputs)[:1]


def _affine(name: str, function: Callable[..., Any], x: Input, width: int) -> list[Workload]:
    dtype = F32 if function is reference.batch_norm_relu else x.dtype
    return _both(name, function, x, *[_input(width, dtype=dtype)] * 2)


_GROUP_NORM, _BATCH_NORM = reference.group_norm_silu, reference.batch_norm_relu
_HEADS = _input(4, 4096, 32, 128)

FURTHER_WORKLOADS: list[Workload] = [
    *_both("geglu", geglu, _input(16384, 5120), _input(5120)),
    *_both("interleaved_swiglu", interleaved_swiglu, _input(16384, 5760)),
    *_both("channel_scale", channel_scale, _input(256, 512, 14, 14), _input(256, 512)),
    *_forward("column_moments", column_moments, _input(50000, 1000)),
    *_forward("argmax", argmax, _input(1024, 50257)),
    *_both("middle_sum", middle_sum, _input(4096, 8, 2048), _input(4096, 8)),
    *_both("average_pool", average_pool, _input(512, 2048, 7, 7)),
    *_both("cosine_similarity", cosine_similarity, *[_input(65536, 384)] * 2),
    *_forward("quantize_rows", quantize_rows, _input(8192, 7168)),
    *_forward("quantize_groups", quantize_groups, _input(8192, 7168)),
    *_both(
        "adaptive_layer_norm", adaptive_layer_norm, _input(32, 1024, 1152), *[_input(32, 1152)] * 2
    ),
    *_affine("channel_layer_norm", channel_layer_norm, _input(128, 96, 56, 56), 96),
    *_affine("response_norm", response_norm, _input(128, 28, 28, 384), 384),
    *_affine("instance_norm", instance_norm, _input(16, 128, 128, 128), 128),
    *_affine("group_norm_320", _GROUP_NORM, _input(32, 320, 64, 64), 320),
    *_affine("group_norm_nhwc", _GROUP_NORM, _input(32, 320, 64, 64, channels_last=True), 320),
    *_affine("group_norm_huge", _GROUP_NORM, _input(2, 128, 512, 512), 128),
    *_affine("batch_norm_56", _BATCH_NORM, _input(128, 128, 56, 56), 128),
    *_affine("batch_norm_7", _BATCH_NORM, _input(256, 2048, 7, 7), 2048),
    *_affine("layer_norm_1001", reference.layer_norm, _input(32768, 1001), 1001),
    *_affine("transposed_layer_norm", transposed_layer_norm, _input(128, 96, 56, 56), 96),
    *_both("rms_norm_67", reference.rms_norm, _input(250406, 67, dtype=F32), _input(67, dtype=F32)),
    *_both("outer_softmax_21", outer_softmax, _input(16, 21, 256, 512)),
    *_both("outer_softmax_4096", outer_softmax, _input(8, 4096, 1024)),
    *_both("softmax_197", reference.softmax, _input(128, 12, 197, 197)),
    *_both("causal_softmax", causal_softmax, _input(64, 1024, 1024)),
    *_forward(
        "biased_softmax",
        biased_softmax,
        _input(4, 16, 1024, 1024),
        _input(16, 1024, 1024, grad=False),
    ),
    *_both("kl_divergence", kl_divergence, *[_input(2048, 32000)] * 2),
    *_both("rope_interleaved", rope_interleaved, _HEADS, *[_input(4096, 64, grad=False)] * 2),
    *_both("rope_partial", rope_partial, _HEADS, *[_input(4096, 32, grad=False)] * 2),
    *_both("token_shift", token_shift, _input(8, 2048, 2048), _input(2048)),
    *_both("shifted_windows", shifted_windows, _input(128, 56, 56, 96)),
    *_affine("merge_patches", merge_patches, _input(128, 56, 56, 96), 384),
    *_both("pixel_shuffle", pixel_shuffle, _input(16, 256, 96, 96)),
    *_both("bilinear", bilinear, _input(16, 256, 48, 48)),
    *_both("max_pool", max_pool, _input(64, 64, 112, 112)),
    *_both("max_pool_nhwc", max_pool, _input(64, 64, 112, 112, channels_last=True)),
    *_both("halve", halve, _input(32, 256, 96, 96)),
    *_both(
        "token_log_probabilities",
        token_log_probabilities,
        _input(2048, 32000),
        Input((2048,), (2,), indexes=True),
    ),
    *_both("softmax_49", reference.softmax, _input(8192, 3, 49, 49)),
    *_affine("batch_norm_14", _BATCH_NORM, _input(256, 1024, 14, 14), 1024),
    *_affine("layer_norm_150", reference.layer_norm, _input(262144, 150), 150),
    *_both("upsample_add", upsample_add, _input(16, 256, 48, 48), _input(16, 256, 96, 96)),
    *_both("softmax_by_hand", softmax_by_hand, _input(64, 1024, 1024)),
    *_both(
        "short_convolution", short_convolution, _input(8, 4096, 2048), Input((4, 2048), (4, 2048))
    ),
    *_both("distances_3", distances, *[_input(16, 2048, 3, dtype=F32)] * 2),
    *_both("unit_vectors_3", unit_vectors, _input(10_000_000, 3, dtype=F32)),
    *_forward("gray", gray, _input(400, 224, 224, 3), _input(3)),
    *_both("softmax_2", reference.softmax, _input(30_000_000, 2)),
    *_both("attention_pool", attention_pool, _input(512, 200, 512), _input(512, 200)),
    *_both("complex_rope", complex_rope, _HEADS, _input(4096, 64, 2, dtype=F32, grad=False)),
    *_both("class_token", class_token, _input(256, 768, 14, 14), _input(768), _input(1, 197, 768)),
    *_both("reflect", reflect, _input(16, 128, 128, 128)),
    *_both("smooth", smooth, _input(128, 128, 56, 56)),
]
