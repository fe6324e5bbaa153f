"""The benchmark commands, at test sizes."""

import json
import os
import time
from dataclasses import dataclass

import pytest
from helpers import run_python

from benchmarks.workers import Job, run_jobs


def benchmark(name, *flags, folder):
    path = folder / "results.json"
    table = run_python("-m", f"benchmarks.{name}", *flags, "--json", path)
    return table, json.loads(path.read_text())["results"]


def test_kernels(tmp_path):
    flags = "--small", "--backends=eager,fuser", "--workers=1", "--registers"
    table, results = benchmark("kernels", "add_rms_norm*", *flags, folder=tmp_path)
    assert "normalization (2)" in table
    rows, weight = 5 * 96 * 2, 96 * 2
    forward, train = results["add_rms_norm"]["fuser"], results["add_rms_norm.train"]["fuser"]
    assert (forward["bytes"], train["bytes"]) == (4 * rows + weight, 9 * rows + 3 * weight)
    assert forward["launches"] == 1 and forward["kernels"][0]["registers"] > 0
    assert 0 < train["share_of_allowed"] <= 1


@pytest.mark.slow
def test_sweep(tmp_path):
    flags = "--small", "--backends=fuser", "--widths=32,67", "--few-rows=2x64"
    plot = tmp_path / "sweep.png"
    table, results = benchmark("sweep", "softmax/*", *flags, "--plot", plot, folder=tmp_path)
    assert len(results) == 6 and "0 of 6 points" in table and plot.exists()


@pytest.mark.slow
def test_models(tmp_path):
    flags = "--small", "--backends=fuser", "--check"
    _, results = benchmark("models", "llama.train", *flags, folder=tmp_path)
    first, second = results["llama.train"].values()
    assert first["compiles"] > 0 and second["compiles"] == 0
    assert second["gradients"]["share_of_allowed"] <= 1


@pytest.mark.slow
def test_overhead(tmp_path):
    _, results = benchmark("overhead", "*fuser*", folder=tmp_path)
    assert {way["launches"] for ways in results.values() for way in ways.values()} == {1}


@pytest.mark.slow
def test_jobs(tmp_path):
    table, results = benchmark("jobs", "dit", "--small", "--backends=eager,fuser", folder=tmp_path)
    assert "distance" in table and 0 <= results["dit"]["fuser"]["distance"] < 0.05


@pytest.mark.slow
def test_decode(tmp_path):
    plot, variant = tmp_path / "decode.png", "TORCH_FUSER_DISABLE=dependent_launch"
    flags = "--small", "--backends=fuser", "--check=2", "--variant", variant, "--plot", plot
    _, results = benchmark("decode", "llama_1b.b2", *flags, folder=tmp_path)
    overlapped, plain = results["llama_1b.b2"].values()
    assert (
        overlapped["digest"] == plain["digest"] and overlapped["distance"] < 0.02 and plot.exists()
    )


@pytest.mark.slow
def test_large_matmuls(tmp_path):
    table, results = benchmark("large_matmuls", "gelu_block", "--seconds=0.01", folder=tmp_path)
    assert "gelu_block" in table and all(results["gelu_block"][way]["us"] for way in ("off", "on"))


@pytest.mark.slow
def test_losses(tmp_path):
    table, results = benchmark("losses", "llama", "--no-inductor", folder=tmp_path)
    assert "peak GB" in table
    assert list(results["llama"]) == ["whole", "whole, cuBLAS", "fuser", "op"]
    assert all(way["distance"] < 0.01 for way in results["llama"].values())


def test_script_training(tmp_path):
    table, results = benchmark("script_training", "swiglu", folder=tmp_path)
    assert "speedup" in table and len(results) == 2
    for ways in results.values():
        launches = {way: result["launches"] for way, result in ways.items()}
        assert launches == {"eager": 0, "scripted": 2, "traced": 2}


@dataclass
class Fragile(Job):
    def prepare(self):
        self.process = os.getpid()
        return {}

    def run(self):
        if self.name == "crashes":
            os._exit(1)
        time.sleep(600 if self.name == "hangs" else 0)
        return {"same_process": self.process == os.getpid(), "value": os.environ["VALUE"]}


@pytest.mark.slow
def test_a_job_that_crashes_or_hangs_costs_no_other():
    jobs = [Fragile(name, "", {"VALUE": "set"}) for name in ("crashes", "hangs", "works")]
    run_jobs(jobs, ["run"], workers=1, timeout=30, on_result=lambda: None)
    assert [job.result for job in jobs] == [
        {"failure": "the worker process died"},
        {"failure": "no answer in 30 s"},
        {"same_process": True, "value": "set"},
    ]
