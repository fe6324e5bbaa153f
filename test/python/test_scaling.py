"""Compile time and memory grow with the size of a program, and memory not with the calls made."""

import ctypes
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from helpers import assert_fused

import torch_fuser
from torch_fuser._library import native

_texts = itertools.count()


def repeated(steps, *lines):
    """The lines make %x{next} from %x{i}."""
    body = [line.format(i=i, next=i + 1) for i in range(steps) for line in lines]
    return ["%x0 = tensor", "%w = tensor", *body, f"return %x{steps}"]


def side_by_side(steps):
    return [
        *(f"%x{i} = tensor" for i in range(steps)),
        *(f"%a{i} = aten.neg.default(%x{i})" for i in range(steps)),
        *(f"%y{i} = aten.tanh.default(%a{i})" for i in range(steps)),
        *(f"return %y{i}" for i in range(steps)),
    ]


SHAPES = {
    "chain": lambda steps: repeated(
        steps, "%a{i} = aten.mul.Tensor(%x{i}, %w)", "%x{next} = aten.relu.default(%a{i})"
    ),
    "diamonds": lambda steps: repeated(
        steps,
        "%a{i} = aten.mul.Tensor(%x{i}, %w)",
        "%b{i} = aten.relu.default(%x{i})",
        "%x{next} = aten.add.Tensor(%a{i}, %b{i})",
    ),
    "side by side": side_by_side,
    "norms": lambda steps: repeated(
        steps // 3,
        "%a{i} = aten.sum.dim_IntList(%x{i}, [1], keepdim=True)",
        "%b{i} = aten.sub.Tensor(%x{i}, %a{i})",
        "%c{i} = aten.sum.dim_IntList(%b{i}, [0], keepdim=True)",
        "%x{next} = aten.sub.Tensor(%b{i}, %c{i})",
    ),
}


class HeapReport(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


_libc = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(not hasattr(_libc, "mallinfo2"), reason="needs glibc 2.33")


def heap_kib():
    """What malloc has handed out. Resident memory would hide what is reused from its free lists."""
    _libc.mallinfo2.restype = HeapReport
    report = _libc.mallinfo2()
    return (report.uordblks + report.hblkhd) // 1024


def cost_of_compiling(lines):
    """Seconds and peak KiB of our own work: a first run puts the kernels in the cache."""
    tensors = [torch.empty(256, 256, device="meta") for line in lines if line.endswith("= tensor")]

    def compile_anew():
        text = "\n".join(["fuser 1", *lines, f"# {next(_texts)}: a new text has no plans"])
        start = time.thread_time()
        assert native.plan_call(text, [], tensors, [], None, "sm_90")
        return time.thread_time() - start

    compile_anew()
    before = peak = heap_kib()
    with ThreadPoolExecutor(1) as pool:
        seconds = pool.submit(compile_anew)
        while wait([seconds], timeout=0.01).not_done:
            peak = max(peak, heap_kib())
    return seconds.result(), max(peak, heap_kib()) - before


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_ten_times_the_ops_cost_at_most_fifteen_times_as_much(shape):
    seconds, kib = cost_of_compiling(SHAPES[shape](300))
    more_seconds, more_kib = cost_of_compiling(SHAPES[shape](3000))
    print(f"{shape}: {seconds:.3f} s and {kib} KiB, then {more_seconds:.3f} s and {more_kib} KiB")
    assert more_seconds <= 15 * seconds
    assert more_kib <= 15 * kib


@pytest.mark.slow
def test_ten_times_the_layers_cost_at_most_twelve_times_as_much(monkeypatch):
    """Our share of a Llama's first training step: the passes, the plans and NVRTC."""
    import transformers as hf

    from torch_fuser._fx import autograd
    from torch_fuser._inspect import explain

    spent = []

    def timed(function):
        def call(*args, **kwargs):
            start = time.process_time()
            result = function(*args, **kwargs)
            spent[-1] += time.process_time() - start
            return result

        return call

    for name in ("rewrite", "partition", "fuse_graph"):
        monkeypatch.setattr(autograd, name, timed(getattr(autograd, name)))
    monkeypatch.setattr(explain, "plan_calls", timed(explain.plan_calls))
    # One layer pays for the imports. Each depth has its own length, and so its own kernels.
    for layers, length in (1, 32), (8, 64), (80, 128):
        with torch.device("meta"):
            model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, use_cache=False))
            tokens = torch.zeros(2, length, dtype=torch.int64)
        spent.append(0)
        assert torch_fuser.explain(model, input_ids=tokens, labels=tokens).kernels
    print(f"8 layers: {spent[1]:.1f} s, and 80: {spent[2]:.1f} s")
    assert spent[2] <= 12 * spent[1]


@pytest.mark.parametrize("calls", [10_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_memory_stays_flat_over_changing_shapes(calls, device):
    program = "fuser 1\n%x = tensor\n%y = aten.neg.default(%x)\nreturn %y"
    storage, sizes = torch.ones(1 << 16, device=device), random.Random(0)

    def call(count):
        for _ in range(count):
            shape = sizes.randint(2, 5), sizes.randint(2, 9)
            x = storage.as_strided(shape, (sizes.randint(9, 9000), 1))  # 290,000 kinds of call
            torch.ops.fuser.run(program, [x], [])

    call(2000)
    before = heap_kib()
    with assert_fused(launches=calls):
        call(calls)
    print(f"{calls} calls: {heap_kib() - before} KiB more")
    assert heap_kib() - before < 1024
