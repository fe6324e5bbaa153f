"""Threads, forks, signals and failures, as Python sees them. The cache's are in cache_test.cpp."""

import contextlib
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_fused, run_python

import torch_fuser

_offsets = itertools.count(1)


def new_op():
    """A row sum whose kernel no test has compiled, and the same in eager."""
    offset = next(_offsets) + 0.125
    program = f"""fuser 1
        %x = tensor
        %shifted = aten.add.Tensor(%x, {offset})
        %sum = aten.sum.dim_IntList(%shifted, [1])
        return %sum"""
    return lambda x: torch.ops.fuser.run(program, [x], [])[0], lambda x: (x + offset).sum(1)


def test_eight_threads_call_one_op_on_their_own_streams(device):
    fused, eager = new_op()
    start = threading.Barrier(8)

    def work(number):
        on_gpu = device == "cuda"
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            start.wait()
            for call in range(20):
                if on_gpu:
                    torch.cuda._sleep(1_000_000)  # a launch on another stream would overtake it
                x = torch.full((4, 96), float(number * call), device=device)
                assert torch.equal(fused(x), eager(x))

    before = torch_fuser.stats().compiles
    with assert_fused(launches=160), ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert torch_fuser.stats().compiles <= before + 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="a forked child cannot use CUDA")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_compiles():
    x = torch.ones(4, 96)
    ops = [new_op() for _ in range(3)]
    ops[0][0](x)
    compiling = threading.Thread(target=ops[1][0], args=(x,))
    compiling.start()
    time.sleep(0.02)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)  # a deadlock fails the test
            with assert_fused(launches=3):
                status = not all(torch.equal(fused(x), eager(x)) for fused, eager in ops)
        except BaseException:
            status = 2
        os._exit(status)
    compiling.join()
    assert os.waitpid(child, 0)[1] == 0
    with assert_fused():
        assert torch.equal(ops[2][0](x), ops[2][1](x))


@pytest.fixture
def interruptible():
    """A shell starts a background job with SIGINT ignored, and Python then leaves it so."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_during_a_compile_leaves_the_op_working(device, interruptible):
    fused, eager = new_op()
    x = torch.ones(4, 96, device=device)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
        fused(x)
        time.sleep(10)
    with assert_fused():
        assert torch.equal(fused(x), eager(x))


def test_a_broken_compiler_costs_one_warning_and_no_result(device, tmp_path):
    script = f"""if True:
        import warnings, torch, torch_fuser
        program = "fuser 1\\n%x = tensor\\n%y = aten.neg.default(%x)\\nreturn %y"
        x = torch.ones(4, device="{device}")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                assert torch.equal(torch.ops.fuser.run(program, [x], [])[0], -x)
        assert torch_fuser.stats().fallbacks > 0 and torch_fuser.stats().launches == 0
        (warning,) = caught
        print(warning.message)"""
    broken = {"TORCH_FUSER_NVRTC": str(tmp_path / "missing.so"), "CXX": "false"}
    warning = run_python(
        "-c", script, TORCH_FUSER_STRICT="0", TORCH_FUSER_CACHE_DIR=str(tmp_path), **broken
    )
    assert ("missing.so" if device == "cuda" else "could not compile") in warning


@pytest.mark.gpu
def test_running_out_of_memory_raises_and_the_next_call_works():
    program = "fuser 1\n%a = tensor\n%b = tensor\n%c = aten.add.Tensor(%a, %b)\nreturn %c"
    row = torch.ones(1 << 20, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.ops.fuser.run(program, [row[:, None], row], [])
    with assert_fused():
        assert torch.ops.fuser.run(program, [row[:8, None], row], [])[0].eq(2).all()


@pytest.mark.gpu
def test_a_first_call_can_be_captured_in_a_cuda_graph():
    fused, eager = new_op()
    x, graph = torch.zeros(4, 96, device="cuda"), torch.cuda.CUDAGraph()
    with assert_fused(), torch.cuda.graph(graph):
        result = fused(x)
    x.fill_(3)
    graph.replay()
    assert torch.equal(result, eager(x))


@pytest.mark.gpu
def test_an_index_out_of_range_is_a_device_side_assert():
    script = """if True:
        import torch, torch_fuser
        program = "fuser 1\\n%x = tensor\\n%i = tensor\\n"
        program += "%y = aten.gather.default(%x, 0, %i)\\nreturn %y"
        inputs = [torch.ones(4, device="cuda"), torch.tensor([4], device="cuda")]
        try:
            torch.ops.fuser.run(program, inputs, [])
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(torch_fuser.stats().launches, error)"""
    assert run_python("-c", script).startswith("1 CUDA error: device-side assert triggered")
