"""The reference workloads through torch.compile, at test size."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, results_and_gradients, saved_tensors
from helpers import assert_accurate, assert_fused, to_float64
from workloads import WORKLOADS, layer_norm

BY_NAME = {workload.name: workload for workload in WORKLOADS}
DROPOUT = BY_NAME["dropout_add_layer_norm.train"]


@pytest.mark.parametrize("name", [name for name in BY_NAME if name != DROPOUT.name])
def test_matches_eager(name, device):
    assert_like_eager(BY_NAME[name].fn, BY_NAME[name].build(device, small=True))


def test_dropout_add_layer_norm_matches_eager_under_its_own_mask(device):
    inputs = DROPOUT.build(device, small=True)
    with assert_fused(unfused=["randint"]):
        actual = results_and_gradients(compiled(DROPOUT.fn), inputs)
    kept = actual[1] != 0
    assert 0.8 < kept.float().mean() < 0.97

    def with_mask(x, residual, weight, bias):
        return layer_norm(x * kept * (1 / 0.9) + residual, weight, bias)

    eager = results_and_gradients(with_mask, inputs)
    assert_accurate(actual, eager, results_and_gradients(with_mask, to_float64(inputs)))


# Each saved tensor is an input by its position, or else its dtype and shape at test size.
BF16, F32 = torch.bfloat16, torch.float32
ROW = (F32, 5)
SAVED = {
    "bias_gelu.train": [0, 1],
    "swiglu.train": [0],
    "rms_norm.train": [0, 1, ROW],
    "add_rms_norm.train": [2, (BF16, 5 * 96), ROW],
    "layer_norm_768.train": [0, 1, ROW, ROW],
    "dropout_add_layer_norm.train": [2, (BF16, 5 * 96), ROW, ROW, (torch.int64, 1)],
    "masked_softmax.train": [(BF16, 2 * 3 * 5 * 40)],
    "softmax_128k.train": [(BF16, 5 * 96)],
    "cross_entropy_50257.train": [0, 1, ROW, ROW, (F32, 1)],
    "group_norm_silu.train": [0, 1, 2, (F32, 2 * 32), (F32, 2 * 32)],
    "batch_norm_relu_nhwc.train": [0, 1, 2, (F32, 16), (F32, 16)],
    "rope.train": [2, 3],
    "rope_repeat_kv.train": [1, 2],
    "qk_norm_rope.train": [0, 1, 2, 3, (F32, 2 * 6 * 4)],
}


def describe_saved(function, inputs):
    positions = {tensor.data_ptr(): index for index, tensor in enumerate(inputs)}
    saved = saved_tensors(compiled(function), *inputs)
    return sorted((positions.get(t.data_ptr(), (t.dtype, t.numel())) for t in saved), key=str)


@pytest.mark.parametrize("name", SAVED)
def test_saves_the_least(name, device):
    inputs = BY_NAME[name].build(device, small=True)
    assert describe_saved(BY_NAME[name].fn, inputs) == sorted(SAVED[name], key=str)


CROSS_ENTROPY_OPTIONS = [
    {"reduction": "none", "ignore_index": 3},
    {"reduction": "sum", "weight": True},
    {"label_smoothing": 0.1, "ignore_index": 3},
    {"label_smoothing": 0.2, "weight": True, "reduction": "none"},
]


@pytest.mark.parametrize("options", CROSS_ENTROPY_OPTIONS, ids=str)
def test_cross_entropy_keeps_no_float32_logits(options, device):
    logits = torch.randn(6, 40, device=device, dtype=BF16, requires_grad=True)
    target = torch.tensor([3, 0, 39, 3, 7, 21], device=device)
    weight = torch.rand(40, device=device)

    def loss(logits, target, weight):
        settings = {**options, "weight": weight if "weight" in options else None}
        return F.cross_entropy(logits.to(weight.dtype), target, **settings)

    assert_like_eager(loss, [logits, target, weight])
    large = [t for t in saved_tensors(compiled(loss), logits, target, weight) if t.numel() > 40]
    assert [tensor.data_ptr() for tensor in large] == [logits.data_ptr()]


@pytest.mark.parametrize("shape", [(7,), (3, 7, 5), (2, 7, 3, 4)], ids=str)
def test_cross_entropy_of_other_ranks(shape, device):
    logits = torch.randn(shape, device=device, requires_grad=True)
    target = torch.randint(7, shape[:1] + shape[2:] if len(shape) > 1 else (), device=device)
    assert_like_eager(F.cross_entropy, [logits, target])


def test_cross_entropy_with_every_target_ignored(device):
    logits = torch.randn(4, 9, device=device, requires_grad=True)
    assert_like_eager(F.cross_entropy, [logits, torch.full((4,), -100, device=device)])
