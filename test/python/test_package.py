"""The examples, the command line and the installed package, as a new user meets them."""

import os
import runpy
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, assert_fused, run_python

import torch_fuser
from torch_fuser import _library
from torch_fuser.__main__ import main

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("name", ["compile_model", "torchscript", "fuse_fx_graph", "custom_op"])
def test_example(name):
    with assert_fused(unfused=["attention", "matmul"]):
        runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_an_op_may_be_the_first_thing_that_a_process_traces():
    # glibc then fills freed memory, so that a dangling pointer shows.
    checks = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    assert "launches=0" not in run_python(EXAMPLES / "custom_op.py", **checks)


def test_explain_example(capsys):
    runpy.run_path(str(EXAMPLES / "explain.py"))
    assert "2 left to PyTorch" in capsys.readouterr().out


def test_demo(capsys):
    with assert_fused(unfused=["attention", "matmul"]):
        main(["demo"])
    printed = capsys.readouterr().out
    assert "Relative error against eager" in printed
    assert ("emulator" in printed) != torch.cuda.is_available()


def test_info(capsys):
    main(["info"])
    printed = capsys.readouterr().out
    assert torch.__version__ in printed
    assert "libnvrtc" in printed


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    script, cache = EXAMPLES / "compile_model.py", str(tmp_path / "cache")
    variables = {"TORCH_FUSER_CACHE_DIR": cache, "TORCHINDUCTOR_AUTOGRAD_CACHE": "1"}
    first, second = (run_python(script, **variables) for _ in range(2))
    assert ("graph_hits=0" in second) != _library.KNOWS_AOT_AUTOGRAD
    assert "compiles=0," not in first
    assert "compiles=0," in second


def test_cache_size_and_clear(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_FUSER_CACHE_DIR", str(tmp_path / "cache"))
    program = "fuser 1\n%x = tensor\n%y = aten.atan.default(%x)\nreturn %y\n"
    torch.ops.fuser.run(program, [torch.ones(1237, device=device)], [])
    main(["cache"])
    assert " 1 kernels" in capsys.readouterr().out
    main(["cache", "clear"])
    assert " 0 kernels" in capsys.readouterr().out


def test_another_pytorch_gives_a_clear_message():
    _library.check_version("2.11.0+cu130", "2.11.0+cpu")
    with pytest.raises(ImportError, match=r"built for PyTorch 2\.11\.0, but PyTorch 2\.12\.1 is"):
        _library.check_version("2.11.0", "2.12.1")
    assert _library.built_for() == torch.__version__


@pytest.mark.slow
def test_wheel_from_the_sdist_runs_outside_the_checkout(tmp_path):
    run_python(
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        tmp_path,
        ROOT,
        CMAKE_ARGS="-DFUSER_OPTIMIZATION=-O1",
    )
    (wheel,) = tmp_path.glob("*.whl")
    run_python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel)
    for name in ("py.typed", "cmake/torch_fuserConfig.cmake", "include/torch_fuser/torch_fuser.h"):
        assert (tmp_path / "site/torch_fuser" / name).exists()
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-m", "torch_fuser", "demo"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"torch_fuser {torch_fuser.__version__}\n"


@pytest.mark.parametrize("mode", ["max-autotune", "max-autotune-no-cudagraphs"])
def test_the_modes_that_autotune_under_inductor(mode, device):
    x = torch.randn(8, device=device)
    with assert_fused():
        actual = torch.compile(lambda x: x.sin() + 1, backend="fuser", mode=mode)(x)
    torch.testing.assert_close(actual, x.sin() + 1)


def test_output_code_and_misspelled_variables(device):
    script = f"""
import os, torch, torch_fuser
os.dup2(1, 2)
torch.compile(lambda x: x.sin() + 1, backend="fuser")(torch.ones(8, device="{device}"))
"""
    variables = {"TORCH_FUSER_DISABLE": "move_repeat", "TORCH_FUSER_STRICT": "yse"}
    printed = run_python("-c", script, TORCH_LOGS="output_code", **variables)
    assert "FUSER_KERNEL" in printed and "fuser_sin_add" in printed
    assert printed.count("DISABLE has 'move_repeat', but its values are move_repeats, ending") == 1
    assert "STRICT has 'yse', but its values are 1, true, on, 0, false, off" in printed
