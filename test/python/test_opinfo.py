"""PyTorch's own OpInfo samples, for every op in the table.

Each call of a table op that a sample makes, forward or backward, becomes a program of its own.
By default a few calls of each op run. `--slow` runs every dtype, the special values and the errors.
"""

import collections
import contextlib
import itertools

import backend_sweep
import pytest
import torch
from declining import allow_declined
from helpers import DEVICE, assert_fused
from op_calls import DTYPES, TABLE, Recorder, check
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.filterwarnings("ignore")

SHORT_NAMES = {name.split(".")[1] for name in TABLE}
# OpInfos that reach the table's ops under another name.
SHORT_NAMES |= {"cross_entropy", "vector_norm", "prelu", "logsigmoid", "__getitem__", "__rpow__"}
SHORT_NAMES |= {"float", "half", "bfloat16", "int", "byte", "bool", "__rmod__", "__rand__"}
SHORT_NAMES |= {"erfcx", "i0e", "i1", "i1e"}
OPS = [
    op
    for op in op_db
    if {op.name.split(".")[-1], op.aten_name} & SHORT_NAMES
    and not op.name.startswith(("masked.", "sparse."))
    and set(DTYPES) & set(op.supported_dtypes(DEVICE))
]


def dtypes_of(call):
    return {tensor.dtype for tensor in call.tensors}


# Calls that a program may refuse, or leave to PyTorch, and why.
LEFT_TO_PYTORCH = {
    "a mask as an index gives a size that depends on the data": lambda call: (
        call.name in ("aten.index.Tensor", "aten.index_put.default")
        and dtypes_of(call) & {torch.bool, torch.uint8}
    ),
    "PyTorch's versions differ on a range of int64 with fractional bounds": lambda call: (
        "arange" in call.name
        and call.kwargs.get("dtype") == torch.int64
        and any(bound % 1 for bound in call.args)
    ),
    "nobody needs these on integers or bools": lambda call: (
        call.name in ("aten.native_dropout_backward.default", "aten.square.default")
        and not call.args[0].is_floating_point()
    ),
    "the layout of a permuted batch norm depends on the library that eager picks": lambda call: (
        "batch_norm" in call.name and not torch.empty_like(call.args[0]).is_contiguous()
    ),
    "a position does not fit beside 64 bits, and PyTorch is faster at a long sort": lambda call: (
        TABLE[call.name] == "sort"
        and (call.args[0].element_size() == 8 or max(call.args[0].shape, default=0) > 4096)
    ),
    "an empty input has no statistics": lambda call: (
        "norm" in call.name and not call.args[0].numel()
    ),
}
REFUSALS = ("needs train=False", "needs num_classes", "cannot accumulate")

# Where eager on a CPU differs from eager on a GPU, which kernels follow.
STATISTICS_DIFFER = ("native_layer_norm.", "native_batch_norm.", "_native_batch_norm_legit")


def cpu_is_wrong(call):
    """Its vectorized remainder is NaN where the quotient overflows."""
    if not call.name.startswith(("aten.fmod.", "aten.remainder.")) or len(call.tensors) < 2:
        return False
    a, b = (tensor.float() for tensor in call.tensors)
    return bool(((a / b).isinf() & a.isfinite() & (b != 0)).any())


def cpu_has_another_layout(call):
    differs = call.name.startswith(("aten.log_sigmoid.", "aten.native_dropout_backward."))
    return differs and not torch.empty_like(call.args[0]).is_contiguous()


def divides_an_integer_by_zero(call):
    """A CPU raises, and a GPU gives what its division routine happens to leave."""
    divides = call.name.startswith(("aten.fmod.", "aten.remainder.", "aten.floor_divide."))
    if not divides or any(tensor.is_floating_point() for tensor in call.tensors):
        return False
    return bool(torch.as_tensor(call.args[1] == 0).any())


def may_pick_another_of_equals(call):
    """Which of equal elements `topk` takes, and in what order, is up to the kernel."""
    is_stable = call.name == "aten.sort.stable" and call.kwargs["stable"]
    return TABLE[call.name] == "sort" and not is_stable


def stores_twice(call):
    """Any of the values for one element may win."""
    if call.name not in ("aten.scatter.src", "aten.index_copy.default", "aten.index_put.default"):
        return False
    base, *middle, source = call.args[: 3 if "put" in call.name else 4]
    is_masked = "put" in call.name and dtypes_of(call) & {torch.bool, torch.uint8}
    adding = {"scatter": torch.scatter_add, "index_copy": torch.index_add}.get(
        call.name.split(".")[1], lambda *args: torch.ops.aten.index_put(*args, True)
    )
    ones = torch.ones_like(source, dtype=torch.int64)
    return not is_masked and bool((adding(torch.zeros_like(base).long(), *middle, ones) > 1).any())


def is_unsorted(call):
    return call.name == "aten.topk.default" and call.args[4:] == (False,)


counts = collections.Counter()
checked = set()


@pytest.fixture(scope="module", autouse=True)
def report_counts():
    """`pytest -s` shows them."""
    yield
    print(f"\nOpInfo calls: {dict(counts)}")


def verify(call, dynamic):
    on_cpu = DEVICE == "cpu"
    if (
        (on_cpu and (cpu_is_wrong(call) or cpu_has_another_layout(call)))
        or divides_an_integer_by_zero(call)
        or stores_twice(call)
        or is_unsorted(call)
    ):
        counts["no reference"] += 1
        return
    results = 1 if on_cpu and any(name in call.name for name in STATISTICS_DIFFER) else None
    results = 1 if may_pick_another_of_equals(call) else results
    try:
        with torch.no_grad(), allow_declined():  # LEFT_TO_PYTORCH names those that may be
            fused = check(call, results, dynamic)
    except RuntimeError as error:
        reasons = [reason for reason in REFUSALS if reason in str(error)]
        if "in the program, line" not in str(error) or not reasons:
            raise AssertionError(str(call)) from error
        counts[reasons[0]] += 1
    except AssertionError as error:
        raise AssertionError(str(call)) from error
    else:
        reasons = ["fused"] if fused else [r for r, rule in LEFT_TO_PYTORCH.items() if rule(call)]
        assert reasons, f"not fused: {call}"
        counts[reasons[0]] += 1


def calls_of(op, sample):
    """Composite ops whole, and then their parts with those of backward."""
    try:
        with Recorder() as whole, torch.inference_mode():
            op(sample.input, *sample.args, **sample.kwargs)
    except RuntimeError:  # on a GPU, eager refuses a few of its own samples
        return []
    with Recorder() as forward:
        results = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
    results = [result for result in results if torch.is_tensor(result) and result.requires_grad]
    gradients = [torch.randn_like(result) for result in results]
    # Some ops have no derivative for some of their samples.
    with Recorder() as backward, contextlib.suppress(RuntimeError):
        torch.autograd.backward(results, gradients)
    return whole.calls + forward.calls + backward.calls


def samples_of(op, dtype, kind):
    gradients = op.supports_autograd and dtype in op.supported_backward_dtypes(DEVICE)
    generate = op.reference_inputs if kind == "reference" else op.sample_inputs
    for sample in generate(DEVICE, dtype, requires_grad=gradients and kind != "reference"):
        yield sample.noncontiguous() if kind == "strided" else sample


def quick_dtype(position, op):
    """Ops take turns, so that the quick run meets every dtype."""
    turn = (torch.float32, torch.bfloat16, DTYPES[position % len(DTYPES)])[position % 3]
    return next(d for d in (turn, *DTYPES) if d in op.supported_dtypes(DEVICE))


@pytest.mark.parametrize("position", range(len(OPS)), ids=[op.full_name for op in OPS])
def test_the_largest_call_of_each_new_op(position):
    op = OPS[position]
    largest = {}
    kind = "strided" if position % 2 else "plain"
    for sample in itertools.islice(samples_of(op, quick_dtype(position, op), kind), 12):
        for call in calls_of(op, sample):
            size = sum(tensor.numel() for tensor in call.tensors)
            name = call.name.split(".")[1]
            if name not in checked and largest.get(name, (-1,))[0] < size < 10_000:
                largest[name] = (size, call)
    if not largest:
        pytest.skip("the ops that it calls were checked above")
    for name, (_, call) in largest.items():
        checked.add(name)
        verify(call, dynamic=position % 5 == 0)


def in_reverse_order(item):
    if not torch.is_tensor(item) or item.layout != torch.strided:
        return item
    axes = list(reversed(range(item.dim())))
    turned = item.detach().permute(axes).contiguous().permute(axes)
    return turned.requires_grad_(item.requires_grad)


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_operands_whose_axes_lie_in_reverse(op):
    """PyTorch's strided samples have gaps but keep the order, which hides a result's wrong one."""
    samples = itertools.islice(samples_of(op, quick_dtype(0, op), "plain"), 40)
    ranked = {s.input.dim(): s for s in samples if torch.is_tensor(s.input) and s.input.numel() > 4}
    for sample in (sample for rank, sample in ranked.items() if rank > 1):
        for call in distinct_calls(op, sample.transform(in_reverse_order)):
            verify(call, dynamic=False)


def every_sample(op, wants_group=lambda: True):
    """Each with whether to declare its sizes dynamic. A group is those of one dtype and kind."""
    dtypes = [dtype for dtype in DTYPES if dtype in op.supported_dtypes(DEVICE)]
    for dtype, kind in itertools.product(dtypes, ["plain", "strided", "reference"]):
        for sample in samples_of(op, dtype, kind) if wants_group() else ():
            yield sample, kind == "strided"


def distinct_calls(op, sample):
    return {str(call): call for call in calls_of(op, sample)}.values()


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_every_sample(op):
    for sample, dynamic in every_sample(op):
        for call in distinct_calls(op, sample):
            verify(call, dynamic)


@pytest.mark.parametrize(
    "op", [op for op in OPS if op.error_inputs_func], ids=lambda op: op.full_name
)
def test_what_eager_refuses_is_refused(op):
    for case in op.error_inputs(DEVICE):
        sample = case.sample_input
        with Recorder() as recorder, torch.inference_mode(), contextlib.suppress(Exception):
            op(sample.input, *sample.args, **sample.kwargs)
        for call in recorder.calls[-1:]:
            try:
                call.eager()
            except Exception:
                results = [True] * max(len(call.op._schema.returns), 1)
                errors = RuntimeError, IndexError, ValueError, TypeError
                with pytest.raises(errors), allow_declined():
                    call.run(results)
                    pytest.fail(f"accepted {call}")
                counts["refused as in eager"] += 1


@pytest.mark.parametrize("name", ["eye", "nn.functional.avg_pool2d", "logaddexp"])
def test_samples_through_the_backend(name):
    with assert_fused(unfused=[name.split(".")[-1]]):  # of empty tensors, or of integers
        calls, faults = backend_sweep.check_op(name, count=2)
    assert calls > 0
    assert faults == []
