"""The workloads beyond pointwise math: results at test size, and kernels at full size."""

import pytest
from compiling import assert_like_eager

import torch_fuser
from benchmarks.wider_workloads import WIDER_WORKLOADS

TESTED_ELSEWHERE = ("other", "lists", "epilogue")
BY_NAME = {each.name: each for each in WIDER_WORKLOADS if each.family not in TESTED_ELSEWHERE}
# The kernels for an H100, and the megabytes that they move. An atomic add counts as a store.
PLANS = {
    "scaled_embedding.train": (5, 850),
    "combine_experts": (2, 604),
    "combine_experts.train": (3, 1209),
    "pass_messages": (3, 942),
    "pass_messages.train": (5, 1781),
    "softmax_by_segment": (4, 896),
    "decay_along_rows": (1, 268),
    "decay_along_rows.train": (2, 671),
    "decay_between_steps": (1, 271),
    "render_rays": (1, 202),
    "render_rays.train": (2, 606),
    "route_tokens": (2, 193),
    "route_tokens.train": (4, 509),
    "keep_top_fifty": (3, 397),
    "sort_short_rows": (2, 536),
    "rms_norm_to_fp8": (1, 352),
    "swiglu_to_fp8_blocks": (1, 591),
    "fp8_in_both_orders": (2, 537),
    "unpack_int4": (1, 295),
    "gated_block_one_row": (2, 352),
    "gated_block_sixteen_rows": (3, 354),
    "int8_weights": (1, 235),
    "int4_weights": (1, 121),
}


@pytest.mark.parametrize("name", BY_NAME)
def test_kernels_traffic_and_spills(name):
    report = torch_fuser.explain(BY_NAME[name].fn, *BY_NAME[name].build("meta"), gpu="sm_90")
    moved = sum(kernel.bytes_moved for kernel in report.kernels)
    assert (len(report.kernels), round(moved / 1e6)) == PLANS[name]
    assert not any(kernel.spill_bytes for kernel in report.kernels)
    assert [item.op for item in report.unfused] == ["aten.sort"] * ("embedding" in name)


# Those with a cast to float8 are checked bit for bit in test_quantization.py.
@pytest.mark.parametrize("name", [name for name in BY_NAME if "fp8" not in name])
def test_matches_eager(name, device):
    assert_like_eager(BY_NAME[name].fn, BY_NAME[name].build(device, small=True))
