"""Every case of fault_cases.py through torch.compile."""

import pytest
import torch
from declining import expect_declined
from fault_cases import CASES
from helpers import assert_fused, assert_same_layout
from torch.utils._pytree import tree_leaves

# Dynamo alone takes many seconds over these.
SLOW = {"very_deep_chain", "hundreds_of_inputs"}
# Kernels take a written tensor to share no memory with another.
DECLINED = {"overlapping_views_as_inputs": 1}
UNFUSED = {
    "overlapping_views_as_inputs": ["as_strided_scatter"],
    "python_number_changes": ["convert_element_type"],
}


def shared_storage(results, inputs):
    tensors = [item for item in inputs if isinstance(item, torch.Tensor)]
    return [[torch._C._is_alias_of(result, tensor) for tensor in tensors] for result in results]


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, id=c.name, marks=[pytest.mark.slow] * (c.name in SLOW)) for c in CASES],
)
def test_matches_eager(case, device):
    function, calls = case.build(device)
    fused = torch.compile(function, backend="fuser")
    unfused = UNFUSED.get(case.name, ())
    with assert_fused(unfused=unfused), expect_declined(DECLINED.get(case.name, 0)):
        for inputs, eager_inputs in zip(calls, case.build(device)[1], strict=True):
            results, expected = tree_leaves(fused(*inputs)), tree_leaves(function(*eager_inputs))
            assert_same_layout(results, expected)
            torch.testing.assert_close(results, expected, equal_nan=True)
            torch.testing.assert_close(inputs, eager_inputs, equal_nan=True)
            assert shared_storage(results, inputs) == shared_storage(expected, eager_inputs)
