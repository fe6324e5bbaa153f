"""The tables of dtypes and op traits, against PyTorch."""

import itertools

import torch
from helpers import assert_fused

from torch_fuser._library import native

DTYPES = [getattr(torch, name) for name in native.supported_dtypes() if "float8" not in name]


def test_the_front_end_can_read_them():
    traits = native.op_traits()
    assert sorted(traits) == native.supported_ops()
    assert traits["aten.sum.default"] == {
        "family": "reduction",
        "role": "compute",
        "reduces": True,
        "takes_float8": False,
    }
    assert traits["aten.cat.default"]["takes_float8"]
    assert traits["aten._softmax.default"]["reduces"]
    assert traits["aten.permute.default"]["role"] == "view"
    for name in ("aten.add.Tensor", "aten.embedding.default", "aten.nll_loss_backward.default"):
        assert not traits[name]["reduces"]
    computed_as = native.supported_dtypes()
    assert (computed_as["bfloat16"], computed_as["int8"]) == ("float32", "int8")


def test_every_pair_of_dtypes_promotes_as_in_eager(device):
    pairs = list(itertools.combinations(range(len(DTYPES)), 2))
    lines = [f"%{i} = tensor" for i in range(len(DTYPES))]
    lines += [f"%m{a}_{b} = aten.maximum.default(%{a}, %{b})" for a, b in pairs]
    lines += [f"return %m{a}_{b}" for a, b in pairs]
    inputs = [torch.tensor([-1, 0, 100], device=device).to(dtype) for dtype in DTYPES]
    with assert_fused():
        results = torch.ops.fuser.run("\n".join(["fuser 1", *lines]), inputs, [])
    torch.testing.assert_close(results, [torch.maximum(inputs[a], inputs[b]) for a, b in pairs])
