"""Runs a case as kernels and in PyTorch, and makes a failing one small."""

import itertools
from dataclasses import replace

import torch
from declining import allow_declined
from donating import run_donating
from helpers import DEVICE
from torch.utils._pytree import tree_map_only

import torch_fuser
from fuzzing.case import Call, Input, Ref, move
from fuzzing.generator import EAGER_ERRORS
from fuzzing.reference import NoReference, evaluate, same
from torch_fuser._fx.graph.nodes import is_dense

use_device = torch_fuser._library.native.set_emulated_device
_attempts = itertools.count()


def _run(op, text, case, reference):
    """The results, and all the memory of the inputs."""
    written, tensors, scalars = ([reference.values[n].eager for n in g] for g in case.parameters())
    written, tensors = ([move(tensor, DEVICE) for tensor in group] for group in (written, tensors))
    results = op(text, written, tensors, scalars)
    return results, [t.new_empty(0).set_(t.untyped_storage()) for t in (*written, *tensors)]


def _run_on_donated_inputs(text, case, reference):
    """As a compiled graph does, so that results may take the memory of the inputs."""

    def own(tensor):
        if tensor.storage_offset() or not is_dense(tensor):
            return move(tensor, DEVICE)
        layout = tensor.shape, tensor.stride()
        return torch.empty_strided(*layout, dtype=tensor.dtype, device=DEVICE).copy_(tensor)

    written, tensors, scalars = ([reference.values[n].eager for n in g] for g in case.parameters())
    written, tensors = ([own(tensor) for tensor in group] for group in (written, tensors))
    return run_donating(text, written, tensors, scalars, [True] * len(tensors), len(case.outputs))


def _layout(tensor, with_strides):
    matter = with_strides and tensor.numel()
    strides = [step for size, step in zip(tensor.shape, tensor.stride()) if size > 1 and matter]
    return tensor.dtype, tuple(tensor.shape), strides


def _promotes_an_expanded_tensor(case, reference):
    """The CPU first makes a dense copy of it, which changes the result's strides. CUDA does not."""
    for number, node in case.live.items():
        values = (
            [reference.values[n].eager for n in (number, *node.operands())]
            if isinstance(node, Call)
            else []
        )
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if len({t.dtype for t in tensors}) > 1 and any(0 in t.stride() for t in tensors):
            return True
    return False


def _check_call(case, text, sizes):
    try:
        reference = evaluate(case, sizes)
        eager, eager_memory = _run(torch.ops.fuser._interpret, text, case, reference)
    except (*EAGER_ERRORS, NoReference):
        return None  # the program does not hold for these sizes
    if case.write and not reference.values[case.write[2]].exact:
        return None
    before = torch_fuser.stats()
    try:
        actual, memory = _run(torch.ops.fuser.run_, text, case, reference)
    except EAGER_ERRORS as error:
        return f"{type(error).__name__}: {str(error).partition('fuser 1')[0].strip()}"
    with_strides = DEVICE == "cuda" or not _promotes_an_expanded_tensor(case, reference)
    for number, result, wanted in zip(case.outputs, actual, eager, strict=True):
        if (got := _layout(result, with_strides)) != (want := _layout(wanted, with_strides)):
            return f"wrong layout of %{number}: {got} for {want}"
        if problem := reference.disagreement(number, result.cpu()):
            return f"wrong result %{number}: {problem}"
    if not all(same(got, want).all() for got, want in zip(memory, eager_memory)):
        return "wrong contents of an input after the call"
    again = _run_on_donated_inputs(text, case, reference)
    if not all(same(got, want).all() for got, want in zip(again, actual, strict=True)):
        return "other results where they may overwrite the inputs"
    if torch_fuser.stats().fallbacks > before.fallbacks:
        return "it fell back"
    is_empty = any(
        isinstance(v.eager, torch.Tensor) and not v.eager.numel() for v in reference.values.values()
    )
    if torch_fuser.stats().launches == before.launches and not is_empty:
        return "no fused kernel ran"
    return None


def find_failure(case):
    """What went wrong, or None."""
    # A text that is new to the process has no plans, and has seen no sizes change.
    text = f"{case.text()}# {next(_attempts)}\n"
    use_device(case.device)
    try:
        with allow_declined():  # `_check_call` knows which calls may be
            failures = (_check_call(case, text, sizes) for sizes in case.calls)
            return next(filter(None, failures), None)
    finally:
        use_device("H100")


def _with_node(case, number, node):
    return replace(case, nodes=case.nodes | {number: node})


def _bypass(case, number, operand):
    def swap(ref):
        return Ref(operand) if ref.number == number else ref

    nodes = {
        n: replace(node, args=tree_map_only(Ref, swap, node.args))
        if isinstance(node, Call)
        else node
        for n, node in case.nodes.items()
    }
    return replace(
        case, nodes=nodes, outputs=tuple(operand if n == number else n for n in case.outputs)
    )


def _simpler_cases(case):
    try:
        values = {n: value.eager for n, value in evaluate(case, case.calls[-1]).values.items()}
    except (*EAGER_ERRORS, NoReference):
        values = {}
    tensors = [n for n, value in values.items() if isinstance(value, torch.Tensor)]
    computed = [n for n in tensors if isinstance(case.nodes[n], Call)]
    for i in range(len(case.calls) if len(case.calls) > 1 else 0):
        yield replace(case, calls=case.calls[:i] + case.calls[i + 1 :])
    if case.outputs:
        yield replace(case, write=None)
    yield from (replace(case, outputs=(n,), write=None) for n in computed)
    for i in range(len(case.outputs) if case.write or len(case.outputs) > 1 else 0):
        yield replace(case, outputs=case.outputs[:i] + case.outputs[i + 1 :])
    for n in reversed(computed):
        if n not in (case.write or ())[:2]:
            yield _with_node(case, n, Input(tuple(values[n].shape), values[n].dtype))
            yield from (_bypass(case, n, k) for k in case.nodes[n].operands() if k in tensors)
    for n, node in case.live.items():
        if isinstance(node, Input):
            plain = Input(node.dims, torch.float32)
            for name in ("dynamic", "special", "offset", "expanded", "gap", "order", "dtype"):
                yield _with_node(case, n, replace(node, **{name: getattr(plain, name)}))
    yield replace(case, device="H100")
    for i, sizes in enumerate(case.calls):
        for name, size in sizes.items():
            for smaller in (n for n in (2, 3, 8, size // 2) if 1 < n < size):
                yield replace(
                    case, calls=(*case.calls[:i], sizes | {name: smaller}, *case.calls[i + 1 :])
                )


def shrink(case, find_failure=find_failure):
    """A case that fails too, and that no single simplification keeps failing."""
    seen = {case.script()}
    while True:
        for simpler in _simpler_cases(case):
            if (script := simpler.script()) not in seen:
                seen.add(script)
                if find_failure(simpler):
                    case = simpler
                    break
        else:
            return case
