"""For tests that compare bits, which tell zeros and NaNs apart."""

import torch
from helpers import assert_fused, assert_same_layout
from torch.utils._pytree import tree_leaves

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def every_code(dtype, device):
    """Of a dtype of one or two bytes."""
    return torch.arange(256**dtype.itemsize, device=device).to(_WORDS[dtype.itemsize]).view(dtype)


def assert_same_bits(actual, eager):
    assert_same_layout(actual, eager)
    for position, pair in enumerate(zip(tree_leaves(actual), tree_leaves(eager), strict=True)):
        got, want = (tensor.view(_WORDS[tensor.itemsize]).flatten() for tensor in pair)
        wrong = (got != want).nonzero().flatten()
        assert not len(wrong), (
            f"result {position} differs in {len(wrong)} elements: at {wrong[:4].tolist()}, "
            f"{got[wrong[:4]].tolist()} for {want[wrong[:4]].tolist()}"
        )


def assert_fuses_exactly(function, *inputs, launches=None, unfused=(), dynamic=False):
    fused = torch.compile(function, backend="fuser", fullgraph=True, dynamic=dynamic)
    with assert_fused(launches, unfused):
        actual = fused(*inputs)
    assert_same_bits(actual, function(*inputs))
