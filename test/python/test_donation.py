"""A result overwrites an input only if the caller donates it and nobody else holds it."""

import pytest
import torch
from donating import run_donating
from helpers import assert_fused
from torch import Tensor
from torch.jit._script import script

import torch_fuser

ADD = "fuser 1\n%a = tensor\n%b = tensor\n%c = aten.add.Tensor(%a, %b)\nreturn %c"


def operands(device):
    tensors = [torch.full((4, 64), value, device=device) for value in (1.0, 2.0)]
    return tensors, [tensor.data_ptr() for tensor in tensors]


@pytest.mark.parametrize("donated", [[True, True], [False, False], None], ids=str)
def test_only_what_is_donated_is_overwritten(donated, device):
    tensors, addresses = operands(device)
    with assert_fused(launches=1):
        (result,) = run_donating(ADD, [], tensors, [], donated, 1)
    assert result.eq(3).all()
    assert (result.data_ptr() in addresses) == any(donated or [])


@pytest.mark.parametrize("kept", [0, 1])
def test_a_flag_holds_for_its_own_tensor(kept, device):
    tensors, addresses = operands(device)
    (result,) = run_donating(ADD, [], tensors, [], [kept != 0, kept != 1], 1)
    assert result.data_ptr() != addresses[kept]


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[1:]], ids=["itself", "a view"])
def test_a_donated_tensor_that_is_still_held_survives(hold, device):
    tensors, _ = operands(device)
    held = [hold(tensor) for tensor in tensors]
    run_donating(ADD, [], tensors, [], [True, True], 1)
    assert [tensor.unique().item() for tensor in held] == [1, 2]


def test_each_tensor_needs_a_flag(device):
    with pytest.raises(ValueError, match="2 tensors, but `donated` has 1 flags"):
        run_donating(ADD, [], operands(device)[0], [], [True], 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_donates_nothing(device):
    def fn(x: Tensor) -> tuple[Tensor, int]:
        y = x @ x
        address = torch.ops.fuser_test.address(y)
        return y.tanh() + 1, address

    with torch.library._scoped_library("fuser_test", "FRAGMENT") as library:
        library.define("address(Tensor x) -> int")
        library.impl("address", Tensor.data_ptr, "CompositeExplicitAutograd")
        scripted, x = script(fn), torch.randn(16, 16, device=device)
        with torch_fuser.enabled():
            scripted(x)
            with assert_fused(launches=1):
                result, address = scripted(x)
    assert result.data_ptr() != address


@pytest.mark.parametrize("order", [1, -1])
def test_other_readers_of_a_large_input_run_before_it_is_overwritten(order):
    def function(x):
        parts = [lambda: x.exp(), lambda: x[:, 5:].sum(0)]
        return [part() for part in parts[::order]]

    report = torch_fuser.explain(function, torch.empty(4096, 4096, device="meta"))
    assert report.kernels[-1].name == "fuser_exp" and len(report.kernels) > 1
