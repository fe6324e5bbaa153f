"""The table of ops: PyTorch's schemas, its page in the docs, and the ops that no OpInfo has.

`python test/python/test_op_table.py` rewrites that page.
"""

import ast
import itertools

import pytest
import torch
from helpers import ROOT, assert_fused
from op_calls import Call, check

from torch_fuser._library import native

aten = torch.ops.aten
PAGE = ROOT / "docs/ops.md"
INTRODUCTION = """\
# Supported ops

This page is generated from the table in `csrc/program/ops/`. A [program](programs.md) can name
these ops, and the front ends fuse them. `torch.compile` and `@torch_fuser.op` also fuse every op
that PyTorch decomposes into them. Overloads are in brackets, unless the only one is `default`.

Kernels take float64, float32, float16, bfloat16, int64, int32, int16, int8, uint8 and bool. A call
that they cannot take runs in PyTorch and gives eager's result: `index` with a mask, `arange` of
int64 with fractional bounds, norms of empty tensors, and batch norm of a permuted tensor if the
program gives no `order` for its results.

They also take float8_e4m3fn, float8_e5m2 and float8_e8m0fnu, in `where` and in the families cast,
view, resize, indexing and factory, except for `tril`, `triu`, `diff`, `arange` and padding by
reflection or replication. Any other op on float8, and any promotion of it, is left to PyTorch.

A program cannot name `one_hot` without `num_classes`, `dropout` in training (see `fuser.dropout`),
`view.dtype` to bool, or `index_put` with `accumulate`, which the FX passes spell out in other ops.

| Left to PyTorch | Why |
|---|---|
| A matmul, but of tiny matrices, of [a few tokens](decoding.md), or \
[with an epilogue](large_matmuls.md) | cuBLAS is faster. |
| A sort of over 4,096 elements, or a `topk` of over 256 from so many | Its kernels are faster. |
| The positions of a sort of 64-bit elements | They do not fit in one key with the element. |
| `embedding_bag` with offsets, padding or `mode="max"` | Bags must be plain sums of one size. |
| `associative_scan` that captures tensors, or has over four or mixed dtypes | A state is small. |
| Every scatter, under `use_deterministic_algorithms` | See [Numerics](numerics.md#scatters). |

| Family | Ops |
|---|---|
"""


def page():
    def entry(name, overloads):
        listed = "" if overloads in (["default"], []) else f" ({', '.join(overloads)})"
        return f"`{name.removeprefix('aten.')}`{listed}"

    rows = []
    by_family = sorted(native.op_table(), key=lambda op: op[1])
    for family, ops in itertools.groupby(by_family, key=lambda op: op[1]):
        names = itertools.groupby((op[0].split(".") for op in ops), key=lambda parts: parts[:2])
        entries = [entry(".".join(key), [o for p in parts for o in p[2:]]) for key, parts in names]
        rows.append(f"| {family} | {', '.join(entries)} |\n")
    return INTRODUCTION + "".join(rows)


def test_the_page_lists_the_table():
    assert PAGE.read_text() == page(), f"run `python {__file__}`"


def test_parameters_and_defaults_are_pytorchs():
    """The interpreter passes operands by position, and the printer leaves defaults out."""
    for name, _, parameters in native.op_table():
        if name.startswith("scalar."):
            continue
        namespace, op, overload = name.split(".")
        schema = getattr(getattr(getattr(torch.ops, namespace), op), overload)._schema
        ours = ast.parse(f"lambda {parameters}: 0", mode="eval").body.args
        theirs = schema.arguments[: len(ours.args)]
        assert [argument.arg for argument in ours.args] == [p.name for p in theirs], name
        assert all(p.has_default_value() for p in schema.arguments[len(theirs) :]), name
        defaults = [ast.literal_eval(default) for default in ours.defaults]
        defaults = [0 if default == "contiguous_format" else default for default in defaults]
        assert defaults == [p.default_value for p in theirs if p.has_default_value()], name


def rare_calls(device):
    def randn(*shape):
        return torch.randn(shape, device=device)

    x, gradient, weight = randn(4, 6, 5), randn(4, 6, 5), randn(6)
    whole, statistics = (x * 9).int(), (randn(6), randn(6).exp())
    masked = x.masked_fill(torch.arange(4, device=device)[:, None, None] == 0, -torch.inf)
    return {
        aten._safe_softmax.default: (masked, -1),
        aten._native_batch_norm_legit_functional.default: (
            *(x, weight, weight, *statistics),
            *(True, 0.1, 1e-5),
        ),
        aten.__lshift__.Tensor: (whole, whole.flip(0) * 2),
        aten.__rshift__.Scalar: (whole, 3),
        aten.__xor__.Scalar: (whole, 21),
        aten.copy.default: (x.transpose(0, 1).half(), randn(5)),
        aten.div.Scalar_mode: (whole, -4),
        aten.masked_fill.Tensor: (x, x > 0, randn()),
        aten.pow.Scalar: (2, x),
        aten.to.other: (x, whole),
        aten.view.dtype: (x, torch.int16),
        aten.where.Scalar: (x > 0, 1, 2.5),
        aten.select_backward.default: (gradient, [4, 3, 6, 5], 1, -2),
        aten.slice_backward.default: (gradient, [4, 13, 5], 1, 1, 2**63 - 1, 2),
        torch.ops.prims.convert_element_type.default: (x, torch.bfloat16),
        torch.ops.fuser.dropout.default: (x.transpose(0, 2), torch.tensor([7], device=device), 0.3),
    }


@pytest.mark.parametrize("op", list(rare_calls("meta")), ids=str)
def test_ops_that_no_opinfo_reaches(op, device):
    keywords = {"rounding_mode": "floor"} if op is aten.div.Scalar_mode else {}
    assert check(Call(op, rare_calls(device)[op], keywords))


@pytest.mark.parametrize("order", [(0, 2, 1), (0, 3, 1, 2), (0, 1, 3, 2), (0, 4, 1, 2, 3)])
def test_a_stack_of_permuted_tensors_has_eagers_strides(order, device):
    x = torch.randn((2, 3, 4, 5, 2)[: len(order)], device=device).permute(order)
    for axis in range(x.dim() + 1):
        call = Call(aten.stack.default, ([x, -x], axis), {})
        assert check(call)
        assert call.run([True])[0].stride() == call.eager()[0].stride()


def test_a_factor_read_beside_and_after_a_reduction(device):
    """The inverse deviation scales the full-size gradient, and also the sum for the weight's."""
    gradient, x = (torch.randn(3, 2, 3, 4, device=device) for _ in range(2))
    weight, mean, variance = (torch.rand(2, device=device) for _ in range(3))
    unused = torch.empty(0, device=device)
    arguments = (gradient, x, weight, mean, variance, unused, unused, False, 0.5, [True] * 3)
    assert check(Call(aten.native_batch_norm_backward.default, arguments, {}), dynamic=True)


def test_fused_rms_norm_and_its_backward(device):
    """Eager has these two only on a GPU."""
    program = """fuser 1
        %gradient = tensor
        %x = tensor
        %weight = tensor
        %y, %scale = aten._fused_rms_norm.default(%x, [16], %weight, 1e-06)
        %dx, %dw = aten._fused_rms_norm_backward.default(%gradient, %x, [16], %scale, %weight, [True, True])
        return %y
        return %dx
        return %dw"""  # noqa: E501
    gradient, x, weight = (torch.randn(s, device=device) for s in ((5, 16), (5, 16), (16,)))
    with assert_fused():
        found = torch.ops.fuser.run(program, [gradient, x, weight], [])
    y = torch.rms_norm(x.requires_grad_(), [16], weight.requires_grad_(), 1e-6)
    torch.testing.assert_close(found, [y, *torch.autograd.grad(y, (x, weight), gradient)])


if __name__ == "__main__":
    PAGE.write_text(page())
