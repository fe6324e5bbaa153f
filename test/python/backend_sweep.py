"""Runs samples of every op in PyTorch's OpInfo through torch.compile, forward and backward.

The OpInfo suite checks the table's ops as programs. This checks the FX passes, on ops outside the
table too. A fault that the aot_eager backend has as well is PyTorch's, and is not reported.

    python test/python/backend_sweep.py --samples 2 'nn.functional.*'
"""

import argparse
import collections
import fnmatch
import functools
import random
import sys
from unittest import mock

import sweep_pool
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = (torch.float32, torch.bfloat16, torch.int64)


def _outcome(function, tensors):
    """The results, and the gradients under fixed cotangents."""
    inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]
    results = [leaf for leaf in tree_leaves(function(*inputs)) if isinstance(leaf, torch.Tensor)]
    roots = [result for result in results if result.requires_grad]
    if not roots:
        return results
    cotangents = [torch.arange(r.numel()).cos().view(r.shape).to(r) for r in roots]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [*results, *torch.autograd.grad(roots, leaves, cotangents, materialize_grads=True)]


def _fault(backend, function, tensors, expected, is_random, dynamic):
    torch._dynamo.reset()
    try:
        actual = _outcome(torch.compile(function, backend=backend, dynamic=dynamic), tensors)
        for ours, eager in zip(actual, expected, strict=True):
            assert (ours.dtype, ours.shape) == (eager.dtype, eager.shape), "dtype or shape differs"
            if is_random or not eager.numel() or eager.layout != torch.strided:
                continue
            # Loose, as the ops themselves are held to the accuracy rule elsewhere.
            is_narrow = any(tensor.dtype == torch.bfloat16 for tensor in (eager, *tensors))
            share = (0.05 if is_narrow else 1e-3) * eager.is_floating_point()
            size = float(eager.detach().nan_to_num(0, 0, 0).abs().max()) if share else 0
            settings = {"atol": share * max(size, 1), "rtol": 0} if share else {}
            torch.testing.assert_close(ours, eager, equal_nan=True, **settings)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def check_sample(info, sample, dynamic=False):
    """What is wrong with our backend's result, or None."""
    from torch_fuser._inspect.measure import draws_random_numbers

    leaves, layout = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = [leaves[index] for index in places]

    def function(*inputs):
        given = dict(zip(places, inputs))
        args, kwargs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], layout)
        return info.op(*args, **kwargs)

    try:
        expected = _outcome(function, tensors)
    except Exception:
        torch.zeros((), device=DEVICE).item()  # raises if an earlier sample broke the device
        return None
    is_random = "empty" in info.name or "resize" in info.name
    is_random |= draws_random_numbers(lambda: _outcome(function, tensors), torch.device(DEVICE))
    arguments = function, tensors, expected, is_random, dynamic
    fault = _fault("fuser", *arguments)
    return fault if fault and not _fault("aot_eager", *arguments) else None


def _ops():
    """They are slow to import, and start CUDA, so only workers do."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def _names(patterns):
    return [name for name in _ops() if any(fnmatch.fnmatch(name, p) for p in patterns)]


# Seeding inside an op would break the graph, and hide that the op is random.
@mock.patch(
    "torch.testing._internal.common_methods_invocations.wrapper_set_seed",
    lambda op, *args, **kwargs: op(*args, **kwargs),
)
def check_op(name, count, seed=0, dynamic=False):
    """The number of calls, and the faults."""
    info, calls, faults = _ops()[name], 0, []
    for dtype in DTYPES:
        if dtype not in info.supported_dtypes(DEVICE):
            continue
        grad = info.supports_autograd and dtype in info.supported_backward_dtypes(DEVICE)
        samples = list(info.sample_inputs(DEVICE, dtype, requires_grad=grad))
        for sample in random.Random(f"{seed} {dtype}").sample(samples, min(count, len(samples))):
            calls += 1
            if fault := check_sample(info, sample, dynamic):
                faults.append(f"{name}, {dtype}, {sample.summary()[:300]}\n    {fault}")
    return calls, faults


def _count_op(name, flags):
    calls, faults = check_op(name, flags.samples, flags.seed, flags.dynamic)
    return collections.Counter(passed=calls - len(faults), failed=len(faults)), faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="OpInfo names, with wildcards")
    parser.add_argument("--samples", type=int, default=2, help="for each op and dtype")
    parser.add_argument("--dynamic", action="store_true", help="with symbolic sizes")
    sweep_pool.add_flags(parser)
    flags = parser.parse_args()
    names, check = functools.partial(_names, flags.names), functools.partial(_count_op, flags=flags)
    totals = sweep_pool.sweep(names, check, flags.workers)
    print(f"{totals.total()} calls on {DEVICE}, {totals['failed']} faults")
    sys.exit(bool(totals["failed"]))


if __name__ == "__main__":
    main()
