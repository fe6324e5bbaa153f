"""Large matmuls of random sizes and layouts, with random math after them.

python -m epilogue_fuzzing FIRST_SEED END
"""

import contextlib
import random
from unittest import mock

import torch
import torch.nn.functional as F
from compiling import compiled, results_and_gradients
from helpers import DEVICE, assert_accurate, assert_fused, assert_same_layout, to_float64
from seed_range import run_seeds

import torch_fuser
from torch_fuser._fx.execute import large_products
from torch_fuser._fx.optimize import library_ops

OPTIONS = {"large_matmuls": True}
# Each takes the value so far, and inputs for each element, each column and each row.
STEPS = {
    "gelu": lambda y, full, columns, rows: F.gelu(y),
    "silu": lambda y, full, columns, rows: F.silu(y),
    "tanh": lambda y, full, columns, rows: y.tanh(),
    "softplus": lambda y, full, columns, rows: F.softplus(y),
    "squared": lambda y, full, columns, rows: y.relu().square() / 4,
    "residual": lambda y, full, columns, rows: y + full,
    "gate": lambda y, full, columns, rows: y * full.sigmoid(),
    "select": lambda y, full, columns, rows: torch.where(full > 0, y, rows),
    "shift": lambda y, full, columns, rows: y + columns,
    "scale": lambda y, full, columns, rows: y * columns,
    "rows": lambda y, full, columns, rows: y * rows,
}
ENDS = {
    "one": lambda y, first: [y],
    "both": lambda y, first: [y, first],
    "wide": lambda y, first: [y.float(), y * 2],
    "sums": lambda y, first: [y, y.flatten(0, -2).sum(0)],
    "only_sums": lambda y, first: [y.flatten(0, -2).float().mean(0)],
    "peaks": lambda y, first: [y, y.detach().flatten(0, -2).amax(0)],
    "row_sums": lambda y, first: [y, y.float().square().sum(-1)],
    "row_peaks": lambda y, first: [y.detach().amax(-1), y.float().mean(-1, keepdim=True) * 2],
    "logsumexp": lambda y, first: [y.float().logsumexp(-1), first],
    "loss": lambda y, first: [y, _loss(y.flatten(0, -2).float())],
    "all_sums": lambda y, first: [y.float().sum(-1), y.float().flatten(0, -2).sum(0)],
    "norm": lambda y, first: [F.layer_norm(y, y.shape[-1:])],
    "transposed": lambda y, first: [y.mT.contiguous()],
    "slice": lambda y, first: [y[..., 3:, 8:] + 1],
}
PRODUCTS = {
    "plain": lambda x, w, v, b: F.linear(x, w),
    "bias": lambda x, w, v, b: F.linear(x, w, b),
    "computed": lambda x, w, v, b: F.linear(x.tanh(), w * 2),
    "gated": lambda x, w, v, b: F.silu(F.linear(x, w)) * F.linear(x, v),
    "gated_bias": lambda x, w, v, b: F.gelu(F.linear(x, w, b)) * F.linear(x, v),
    "merged": lambda x, w, v, b: F.glu(F.linear(x, torch.cat((w, v)))),
    "two_layers": lambda x, w, v, b: F.linear(F.gelu(F.linear(x, w, b)) @ v, w),
}


def _loss(logits):
    """One for each row: in a lone number, eager's error can be small by luck."""
    rows, words = logits.shape
    target = torch.arange(rows, device=logits.device) * 7 % words
    return F.cross_entropy(logits, target, reduction="none")


@contextlib.contextmanager
def at_test_sizes():
    """Matmuls are treated as if they were large enough to fill a GPU."""
    with (
        mock.patch.multiple(large_products, LEAST_FILL=0, SHORT_DEPTH=0, LEAST_REDUCED=0),
        mock.patch.object(library_ops, "_MOST_WIDE_ELEMENTS", 0),
    ):
        yield


def matrix(rows, columns, dtype=torch.bfloat16, layout="rows"):
    """Laid out by "rows" or by "columns", or as a "slice" of a wider one."""
    whole = torch.randn(rows, columns + 24 * (layout == "slice"), device=DEVICE).to(dtype)
    if layout == "slice":
        return whole[:, 8 : 8 + columns]
    return whole.t().contiguous().t() if layout == "columns" else whole


def _case(rng):
    dtype = rng.choice([torch.bfloat16, torch.bfloat16, torch.float16])
    product, end = rng.choice(list(PRODUCTS)), rng.choice(list(ENDS))
    steps = rng.choices(list(STEPS), k=rng.randint(1, 4))
    m, n, k = (
        rng.choice([40, 66, 136, 258]),
        rng.choice([40, 72, 136, 264]),
        rng.choice([8, 40, 72]),
    )
    k = rng.choice([k, k, 328]) if m * n < 6000 else k
    layouts = rng.choices(["rows", "rows", "columns", "slice"], k=3)
    batch = rng.choice([(), (), (2,)])

    def function(x, w, v, bias, full, columns, rows):
        y = first = PRODUCTS[product](x, w, v, bias)
        for step in steps:
            y = STEPS[step](y, full, columns, rows)
        return ENDS[end](y, first)

    x, full, rows = (
        each.unflatten(0, (*batch, -1))
        for each in (
            matrix(m, k, dtype, layouts[0]),
            matrix(m, n, dtype, layouts[1]),
            matrix(m, 1, dtype),
        )
    )
    w, v = (matrix(n, k, dtype, layouts[2]).mul_(k**-0.5) for _ in range(2))
    inputs = [x, w, v, matrix(1, n, dtype)[0], full, matrix(1, n, dtype)[0], rows]
    if trains := rng.random() < 0.4 and "squared" not in steps:
        inputs[:2] = [each.detach().requires_grad_() for each in inputs[:2]]
    if trains and "bias" in product:
        inputs[3] = inputs[3].detach().requires_grad_()
    return function, inputs, (dtype, product, steps, end, m, n, k, layouts, batch, trains)


def check_seed(seed):
    """Returns how many of its kernels are large matmuls."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch._dynamo.reset()
    function, inputs, choices = _case(rng)
    try:
        with at_test_sizes():
            report = torch_fuser.explain(function, *inputs, options=OPTIONS, gpu="sm_90")
            if rng.random() < 0.25:
                for tensor in (inputs[0], inputs[4], inputs[6]):
                    torch._dynamo.maybe_mark_dynamic(tensor, tensor.dim() - 2)
            fused = compiled(function, options=OPTIONS)
            with assert_fused(unfused=["matmul"]):
                actual = results_and_gradients(fused, inputs)
            if DEVICE == "cuda":
                assert all(map(torch.equal, actual, results_and_gradients(fused, inputs)))
        matmuls = [kernel for kernel in report.kernels if kernel.scheduler == "matmul"]
        assert not any(kernel.spill_bytes for kernel in matmuls), "a matmul spills"
        eager = results_and_gradients(function, inputs)
        assert_same_layout(actual[0], eager[0])
        assert_accurate(actual, eager, results_and_gradients(function, to_float64(inputs)))
    except Exception as error:
        raise AssertionError(f"seed {seed}: {choices}: {error}") from error
    return len(matmuls)


if __name__ == "__main__":
    run_seeds(check_seed, "ran a large matmul")
