"""Tests run in strict mode with a cache of their own: on CUDA if there is a GPU, else emulated."""

import os
import shutil
import sys
import tempfile

import pytest

# A cached graph would skip the passes that a test watches. test_graph_cache.py turns this on.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"

import torch

os.environ["TORCH_FUSER_STRICT"] = "1"
os.environ["TORCH_FUSER_DEBUG"] = os.environ.get("TORCH_FUSER_DEBUG", "") + ",validate"
if not torch.cuda.is_available():
    os.environ["TORCH_FUSER_EMULATE"] = "1"
    torch.set_num_threads(1)

pytest.register_assert_rewrite("helpers")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    if "TORCH_FUSER_CACHE_DIR" not in os.environ:
        cache = tempfile.mkdtemp(prefix="torch_fuser_test_")
        os.environ["TORCH_FUSER_CACHE_DIR"] = cache
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow: run with --slow")


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def fresh_start():
    from helpers import UNFUSED

    UNFUSED.names.clear()
    torch.manual_seed(0)
    yield
    if "torch._dynamo.eval_frame" in sys.modules:
        torch._dynamo.reset()
