"""The reference workloads at full size, compiled by NVRTC and never run.

A change that costs a kernel, a pass over memory or a spill fails here, without a GPU.
"""

import pytest
import torch
from workloads import WORKLOADS, rms_norm

import torch_fuser

BY_NAME = {workload.name: workload for workload in WORKLOADS}

# The kernels, and the most megabytes that they may move together.
PLANS = {
    "bias_gelu": (1, 269),
    "bias_gelu.train": (3, 672),
    "swiglu": (1, 705),
    "swiglu.train": (2, 1880),
    "lstm_cell": (1, 235),
    "adam_update": (1, 470),
    "modulate": (1, 303),
    "bias_gelu_odd": (1, 269),
    "row_sum_of_squares": (1, 269),
    "column_sum": (2, 270),
    "mse": (2, 269),
    "rms_norm": (1, 269),
    "rms_norm.train": (3, 677),
    "add_rms_norm": (1, 537),
    "add_rms_norm.train": (3, 1084),
    "layer_norm_768": (1, 202),
    "layer_norm_768.train": (3, 509),
    "layer_norm_16k": (1, 269),
    "layer_norm_16k.train": (3, 688),
    "dropout_add_layer_norm.train": (3, 543),
    "masked_softmax": (1, 537),
    "masked_softmax.train": (2, 1343),
    "softmax_128k": (1, 1074),
    "softmax_128k.train": (2, 2685),
    "rms_norm_64k": (1, 1074),
    "cross_entropy_128k.train": (3, 3153),
    "cross_entropy_50257.train": (3, 2471),
    "group_norm_silu": (1, 537),
    "group_norm_silu.train": (3, 1343),
    "batch_norm_relu_nhwc.train": (6, 1648),
    "rope": (2, 353),
    "rope.train": (4, 705),
    "rope_repeat_kv": (1, 609),
    "rope_repeat_kv.train": (2, 1217),
    "qk_norm_rope": (1, 273),
    "qk_norm_rope.train": (3, 685),
    "repeat_then_math": (1, 269),
    "transpose_add": (1, 403),
    "to_channels_last": (1, 412),
}


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_kernels_traffic_and_spills(workload):
    report = torch_fuser.explain(workload.fn, *workload.build("meta"), gpu="sm_90")
    kernels, megabytes = PLANS[workload.name]
    assert len(report.kernels) == kernels
    assert sum(kernel.bytes_moved for kernel in report.kernels) <= megabytes * 1e6
    assert all(kernel.registers > 0 and kernel.spill_bytes == 0 for kernel in report.kernels)
    # PyTorch draws the seed of a dropout.
    assert {item.op for item in report.unfused} <= {"aten.randint"}


# Between them these take every scheduler and every place to hold a row.
EVERY_SHAPE = [
    "layer_norm_16k.train",
    "softmax_128k.train",
    "cross_entropy_50257.train",
    "group_norm_silu.train",
    "transpose_add",
]


@pytest.mark.parametrize("gpu", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
def test_compiles_within_the_limits_of_other_gpus(gpu):
    for workload in map(BY_NAME.get, EVERY_SHAPE):
        kernels = torch_fuser.explain(workload.fn, *workload.build("meta"), gpu=gpu).kernels
        assert kernels
        assert all(kernel.registers > 0 and kernel.spill_bytes == 0 for kernel in kernels)
        if gpu.startswith("sm_8"):
            assert not any("clusterArrive" in kernel.source for kernel in kernels)


@pytest.mark.parametrize(("rows", "index"), [(1 << 17, "int32_t"), (1 << 20, "int64_t")])
def test_indices_are_wide_only_where_they_must_be(rows, index):
    x, weight = torch.empty(rows, 4096, device="meta"), torch.empty(4096, device="meta")
    (kernel,) = torch_fuser.explain(rms_norm, x, weight).kernels
    assert f"using Index = {index};" in kernel.source
