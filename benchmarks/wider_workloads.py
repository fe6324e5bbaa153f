"""Workloads beyond pointwise math and reductions: scatters, scans, selections, float8, lists."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.further_workloads import distances
from benchmarks.workloads import BF16, F32, Input, Workload, rms_norm

FP8 = torch.float8_e4m3fn
Tensors = tuple[Tensor, ...]
Shapes = list[tuple[int, ...]]
_EXPERTS_PER_TOKEN, _EDGES_PER_NODE = 4, 20


def scaled_embedding(table: Tensor, ids: Tensor) -> Tensor:
    return F.embedding(ids, table) * 45.25


def combine_experts(results: Tensor, gates: Tensor, owner: Tensor) -> Tensor:
    total = results.new_zeros(len(results) // _EXPERTS_PER_TOKEN, results.shape[1])
    return total.index_add(0, owner, results * gates[:, None])


def pass_messages(x: Tensor, weight: Tensor, source: Tensor, target: Tensor) -> Tensor:
    messages = x.index_select(0, source) * weight[:, None]
    return torch.zeros_like(x).scatter_add(0, target[:, None].expand_as(messages), messages).relu()


def softmax_by_segment(scores: Tensor, target: Tensor) -> Tensor:
    empty = scores.new_zeros(len(scores) // _EDGES_PER_NODE, 8)
    index = target[:, None].expand_as(scores)
    peaks = empty.scatter_reduce(0, index, scores, "amax", include_self=False)
    shifted = (scores - peaks[target]).exp()
    return shifted / empty.index_add(0, target, shifted)[target]


def decay_along_rows(x: Tensor) -> Tensor:
    return (-F.softplus(x)).cumsum(-1).exp()


def decay_between_steps(a: Tensor) -> Tensor:
    steps = a.shape[1]
    below = torch.ones(steps, steps, dtype=torch.bool, device=a.device).tril(-1)
    return a[..., None].expand(-1, -1, steps).masked_fill(~below, 0).cumsum(-2).exp().tril()


def render_rays(density: Tensor, colour: Tensor) -> Tensor:
    alpha = 1 - torch.exp(-0.05 * F.softplus(density))
    passed = F.pad(1 - alpha + 1e-10, (1, -1), value=1.0).cumprod(-1)
    return ((alpha * passed)[..., None] * colour.sigmoid()).sum(1)


def route_tokens(logits: Tensor) -> Tensors:
    gates, experts = logits.softmax(-1).topk(8)
    return gates / gates.sum(-1, keepdim=True), experts


def keep_top_fifty(logits: Tensor) -> Tensor:
    logits = logits / 0.8
    return logits.masked_fill(logits < logits.topk(50).values[:, -1:], -torch.inf).softmax(-1)


def sort_short_rows(x: Tensor) -> Tensor:
    return x.abs().sort(-1).values.diff()


def _to_fp8(x: Tensor) -> Tensors:
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 448
    return (x.float() / scale).clamp(-448, 448).to(FP8), scale


def rms_norm_to_fp8(x: Tensor, weight: Tensor) -> Tensors:
    return _to_fp8(rms_norm(x, weight))


def swiglu_to_fp8_blocks(gate_up: Tensor) -> Tensors:
    gate, up = gate_up.chunk(2, -1)
    values, scales = _to_fp8((F.silu(gate) * up).unflatten(-1, (-1, 128)))
    return values.flatten(-2), scales.squeeze(-1)


def fp8_in_both_orders(x: Tensor, scale: Tensor) -> Tensors:
    values = (x.float() * scale).clamp(-448, 448).to(FP8)
    return values, values.t().contiguous(), x.abs().amax()


def unpack_int4(packed: Tensor, scales: Tensor) -> Tensor:
    nibbles = torch.stack((packed & 15, packed >> 4), -1).view(*scales.shape, 128)
    return ((nibbles.to(scales.dtype) - 8) * scales[..., None]).flatten(1)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x[rows] * 2


def row_peaks(x: Tensor) -> Tensor:
    return x.max(-1).values


def bilinear_to_odd_size(x: Tensor) -> Tensor:
    return F.interpolate(x, (x.shape[2] * 2 - 1, x.shape[3] * 2 - 1), mode="bilinear")


def circular_padding(x: Tensor) -> Tensor:
    return F.pad(x.relu(), (1, 1, 1, 1), mode="circular")


def gated_block(x: Tensor, weight: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    h = rms_norm(x, weight)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


def int8_weights(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype)) * scale


def int4_weights(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, unpack_int4(packed, scales))


def _draw_weight(position: int, dtype: torch.dtype, shapes: Shapes, device: str) -> Tensor:
    shape = shapes[position]
    if dtype.is_floating_point:
        return torch.randn(shape, device=device, dtype=dtype) * shape[1] ** -0.5
    return torch.randint(256, shape, device=device, dtype=torch.uint8).view(dtype)


def _weight(
    position: int, shape: tuple[int, int], small: tuple[int, int], dtype: torch.dtype = BF16
) -> Input:
    return Input(shape, small, draw=functools.partial(_draw_weight, position, dtype))


def _gated_block(name: str, rows: int) -> Workload:
    wide = [_weight(position, (14336, 4096), (80, 32)) for position in (2, 3)]
    inputs = Input((rows, 4096), (rows, 32)), Input((4096,), (32,)), *wide
    return Workload(name, "decode", gated_block, (*inputs, _weight(4, (4096, 14336), (32, 80))))


def gelu_block(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
    return x + F.linear(F.gelu(F.linear(x, up, up_bias), approximate="tanh"), down, down_bias)


def swiglu_block(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def mlp_workloads(gates: bool, tokens: int, width: int, hidden: int) -> list[Workload]:
    """Forward, and forward with backward."""
    x, wide, narrow = Input((tokens, width), (72, 40)), (hidden, width), (width, hidden)
    up, down = _weight(1, wide, (48, 40)), _weight(3, narrow, (40, 48))
    if gates:
        return _make("epilogue", swiglu_block, x, up, up, down, modes=_BOTH)
    biases = Input((hidden,), (48,)), Input((width,), (40,))
    return _make("epilogue", gelu_block, x, up, biases[0], down, biases[1], modes=_BOTH)


def head(weight: Tensor, x: Tensor, targets: Tensor) -> Tensors:
    logits = F.linear(x, weight)
    return logits, F.cross_entropy(logits.float(), targets, reduction="none")


def head_workload(tokens: int, width: int, words: int) -> Workload:
    inputs = _weight(0, (words, width), (136, 40)), Input((tokens, width), (72, 40))
    return Workload("head", "epilogue", head, (*inputs, _rows_of_first(tokens, 72)))


def _positions(fraction: int, shapes: Shapes, device: str) -> Tensor:
    return torch.randint(shapes[0][0] // fraction, shapes[-1], device=device)


def _rows_of_first(count: int, small_count: int, fraction: int = 1) -> Input:
    """Random positions among the rows of the first input, or among that fraction of them."""
    return Input((count,), (small_count,), draw=functools.partial(_positions, fraction))


def _owners(shapes: Shapes, device: str) -> Tensor:
    return torch.randperm(shapes[0][0], device=device) % (shapes[0][0] // _EXPERTS_PER_TOKEN)


def adamw_over_a_model(*tensors: Tensor) -> Tensors:
    *lists, rate = tensors
    count = len(lists) // 4
    weights, means, squares, gradients = (lists[i * count : (i + 1) * count] for i in range(4))
    torch._foreach_mul_(weights, 0.999)
    torch._foreach_lerp_(means, gradients, 0.1)
    torch._foreach_mul_(squares, 0.999)
    torch._foreach_addcmul_(squares, gradients, gradients, 0.001)
    roots = torch._foreach_add(torch._foreach_sqrt(squares), 1e-8)
    torch._foreach_sub_(weights, torch._foreach_mul(torch._foreach_div(means, roots), rate))
    return ()


def clip_gradients(*gradients: Tensor) -> Tensor:
    total = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, (1.0 / (total + 1e-6)).clamp(max=1.0))
    return total


def _gpt2_shapes(width: int, vocabulary: int) -> Shapes:
    layer = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [(vocabulary, width), *[*layer, (3 * width,), (4 * width,), *[(width,)] * 6] * 12]


def _positive(position: int, shapes: Shapes, device: str) -> Tensor:
    return torch.rand(shapes[position], device=device) * 1e-3


def _list_workloads() -> list[Workload]:
    shapes = [*zip(_gpt2_shapes(768, 50257), _gpt2_shapes(8, 21))]
    model, count = [Input(*pair, F32) for pair in shapes], len(shapes)
    squares = [
        Input(*pair, draw=functools.partial(_positive, index)) for index, pair in enumerate(shapes)
    ]
    state = *model, *model, *squares, *model, Input((), (), draw=functools.partial(_positive, -1))
    return [
        Workload("adamw_over_a_model", "lists", adamw_over_a_model, state, writes=3 * count),
        Workload("clip_gradients", "lists", clip_gradients, tuple(model), writes=count),
    ]


def _bytes(shapes: Shapes, device: str) -> Tensor:
    return torch.randint(256, shapes[0], device=device, dtype=torch.uint8)


def _small_steps(shapes: Shapes, device: str) -> Tensor:
    return torch.randn(shapes[0], device=device) * 0.05


def _make(
    family: str,
    function: Callable[..., Any],
    *inputs: Input,
    modes: str = "forward",
    repeats: bool = True,
) -> list[Workload]:
    names = {"forward": function.__name__, "train": f"{function.__name__}.train"}
    return [
        Workload(names[m], family, function, inputs, m == "train", repeats) for m in modes.split()
    ]


_BOTH = "forward train"
WIDER_WORKLOADS = [
    *_list_workloads(),
    *_make(
        "scatter",
        scaled_embedding,
        Input((32000, 2048), (11, 24)),
        _rows_of_first(32768, 30),
        modes="train",
    ),
    *_make(
        "scatter",
        combine_experts,
        Input((32768, 4096), (28, 24)),
        Input((32768,), (28,)),
        Input((32768,), (28,), draw=_owners),
        modes=_BOTH,
        repeats=False,
    ),
    *_make(
        "scatter",
        pass_messages,
        Input((200_000, 128), (9, 8), F32),
        Input((1_000_000,), (40,), F32, grad=False),
        *[_rows_of_first(1_000_000, 40)] * 2,
        modes=_BOTH,
        repeats=False,
    ),
    *_make(
        "scatter",
        softmax_by_segment,
        Input((4_000_000, 8), (100, 8), F32),
        _rows_of_first(4_000_000, 100, _EDGES_PER_NODE),
        repeats=False,
    ),
    *_make(
        "other",
        take_rows,
        Input((100_000, 512), (11, 24)),
        _rows_of_first(131072, 30),
        modes="train",
    ),
    *_make("other", row_peaks, Input((32768, 4096), (5, 70))),
    *_make("other", distances, *[Input((16, 2048, 16), (2, 9, 16), F32)] * 2, modes=_BOTH),
    *_make("other", bilinear_to_odd_size, Input((16, 256, 65, 65), (2, 3, 5, 5)), modes=_BOTH),
    *_make("other", circular_padding, Input((16, 128, 128, 128), (2, 3, 8, 8)), modes=_BOTH),
    *_make("scan", decay_along_rows, Input((16384, 2048), (5, 70), F32), modes=_BOTH),
    *_make("scan", decay_between_steps, Input((4096, 128), (3, 9), draw=_small_steps)),
    *_make(
        "scan",
        render_rays,
        Input((65536, 192), (6, 40), F32),
        Input((65536, 192, 3), (6, 40, 3), F32),
        modes=_BOTH,
    ),
    *_make("select", route_tokens, Input((262144, 128), (6, 20), F32), modes=_BOTH),
    *_make("select", keep_top_fifty, Input((256, 128256), (3, 300), F32)),
    *_make("select", sort_short_rows, Input((131072, 256), (5, 20), F32)),
    *_make("quantize", rms_norm_to_fp8, Input((16384, 7168), (5, 96)), Input((7168,), (96,))),
    *_make("quantize", swiglu_to_fp8_blocks, Input((8192, 28672), (3, 512))),
    *_make("quantize", fp8_in_both_orders, Input((16384, 8192), (48, 80)), Input((), (), F32)),
    *_make(
        "quantize",
        unpack_int4,
        Input((14336, 4096), (5, 128), draw=_bytes),
        Input((14336, 64), (5, 2)),
    ),
    _gated_block("gated_block_one_row", 1),
    _gated_block("gated_block_sixteen_rows", 16),
    *_make(
        "decode",
        int8_weights,
        Input((4, 8192), (4, 64)),
        _weight(1, (28672, 8192), (40, 64), torch.int8),
        Input((28672,), (40,)),
    ),
    *_make(
        "decode",
        int4_weights,
        Input((1, 8192), (1, 256)),
        _weight(1, (28672, 4096), (24, 128), torch.uint8),
        Input((28672, 64), (24, 2)),
    ),
    *mlp_workloads(False, 16384, 768, 3072),
    *mlp_workloads(True, 8192, 1024, 3072),
]
