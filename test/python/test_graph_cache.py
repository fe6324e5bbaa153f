"""A warm start: a graph from the cache is the one that compiling would give, or it is a miss.

Most tests stand in for a second process by resetting Dynamo. The last ones start real ones.
"""

import contextlib
import json
import logging
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, random, results_and_gradients
from helpers import assert_fused, run_python
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_fuser
from torch_fuser import _library
from torch_fuser._fx import autograd
from torch_fuser._fx.cache import key
from torch_fuser._library import native

pytestmark = pytest.mark.skipif(
    not _library.KNOWS_AOT_AUTOGRAD, reason="graphs are cached only under PyTorch 2.11"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FUSER_CACHE_DIR", str(tmp_path / "cache"))
    switch = torch._functorch.config._config["enable_autograd_cache"]  # which conftest.py has set
    monkeypatch.setattr(switch, "env_value_force", True)
    return tmp_path / "cache"


def graph_files(folder):
    return [path for path in folder.glob("*.kernel") if b"graph " in path.read_bytes()[:48]]


@contextlib.contextmanager
def restarted(hits, unfused=()):
    """Dynamo starts afresh. With hits, no pass runs."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    before = torch_fuser.stats().graph_hits
    passes = mock.patch.object(autograd, "fuse_graph", None if hits else autograd.fuse_graph)
    with passes, assert_fused(unfused=unfused):
        yield
    assert torch_fuser.stats().graph_hits - before == hits


def assert_restarts_alike(run, hits=1, unfused=()):
    """The second start gives the first one's bits, in as many launches. Returns them."""
    outcomes = []
    for expected in (0, hits):
        before = torch_fuser.stats().launches
        with restarted(expected, unfused):
            outcomes.append((run(), torch_fuser.stats().launches - before))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    return outcomes[1][0]


def wave(x):
    return x.sin() * 2


def head(x, weight):
    logits = F.dropout(x @ weight, 0.25) * x.new_tensor([1.0, 2.0, 3.0])
    return logits.square().mean(), logits


def head_inputs(device):
    return random(4, 6, device=device), random(6, 3, device=device)


def test_training(device):
    def run():
        return results_and_gradients(compiled(head), head_inputs(device))

    assert_restarts_alike(run, unfused=["matmul", "randint"])


def test_writes_and_views_of_inputs(device):
    def update(state, values):
        state[1:3] += 1
        torch._foreach_mul_(values, 2.0)
        return state[0], state.sum()

    def run():
        state, values = torch.ones(4, 4, device=device), [*torch.ones(4, 8, device=device)]
        values = [value.clone() for value in values]
        view, total = compiled(update)(state, values)
        assert view._base is state and state._version > 0
        return total, state, values

    total, _, values = assert_restarts_alike(run)
    assert total == 24 and values[3][0] == 2


def test_a_view_of_a_batched_product_that_is_returned_too(device, folder):
    def function(x, weight):
        product = x.sin() @ weight  # an _unsafe_view, which PyTorch pickles from freed memory
        return product[:1].expand(product.shape), product

    def run():
        torch.manual_seed(0)
        inputs = random(2, 4, 6, device=device), random(6, 3, device=device)
        view, product = compiled(function)(*inputs)
        assert view.data_ptr() == product.data_ptr()
        found = view, *torch.autograd.grad(view.square().sum(), inputs)
        expected, _ = function(*inputs)
        torch.testing.assert_close(
            found, (expected, *torch.autograd.grad(expected.square().sum(), inputs))
        )

    for hits in 0, 1:
        with restarted(hits, unfused=["matmul"]):
            run()
    (entry,) = graph_files(folder)
    assert b"_unsafe_view_ViewMeta" not in entry.read_bytes()


def test_an_optimizer_updates_its_own_tensors(device):
    def train(wrap, start):
        weights = [torch.full((n,), start, device=device, requires_grad=True) for n in range(2, 6)]
        for weight in weights:
            weight.grad = weight.detach() / 2
        step = wrap(torch.optim.SGD(weights, lr=0.5, momentum=0.5, foreach=True).step)
        step(), step()
        return weights

    for hits, start in ((0, 1.0), (2, 3.0)):
        with restarted(hits):
            actual = train(lambda step: torch.compile(step, backend="fuser"), start)
        torch.testing.assert_close(actual, train(lambda step: step, start))


def test_the_guards_of_each_call_still_run(device):
    def add_first(x, y):
        x += 1
        return x + y

    for hits in (0, 1):
        with restarted(hits):
            function, x = compiled(add_first), torch.zeros(5, device=device)
            function(torch.zeros(4, device=device), torch.zeros(4, device=device))
    with pytest.warns(UserWarning, match="overlaps the others"):
        assert function(x[:4], x[1:]).tolist() == [2, 2, 2, 1]


def test_symbolic_sizes_keep_the_guards_of_tracing(device):
    def smallest(x):
        return (x.sort(-1).values[:, : x.shape[0] // 2] * (x.shape[0] / 4)).sum(0)

    def run():
        function, x = compiled(smallest, dynamic=True), random(6, 9, device=device, grad=False)
        results = function(x), function(torch.cat([x, x], 1))
        (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(smallest.__code__)
        assert "4096" in str(entry.guard_manager)  # which a pass of ours has asked for
        torch.testing.assert_close(results[0], smallest(x))
        return results

    assert_restarts_alike(run)


def test_training_with_symbolic_sizes_and_a_checkpoint(device):
    def block(x):
        return checkpoint(wave, x.exp(), use_reentrant=False).flatten().sum()

    def run():
        function = compiled(block, dynamic=True)
        return [results_and_gradients(function, [random(n, 3, device=device)]) for n in (4, 7)]

    assert_restarts_alike(run)


def test_the_backward_of_an_autograd_function_is_in_the_key(device):
    for factor, hits in ((2, 0), (3, 0), (2, 1)):

        class Scaled(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x.sin())
            backward = staticmethod(lambda _, gradient, by=factor: gradient * by)

        with restarted(hits):
            x = random(1, device=device)
            compiled(lambda x: Scaled.apply(x))(x).backward()
        assert x.grad == factor


def test_a_float_that_changes_is_not_remembered(device):
    def leak(x, slope):
        return F.leaky_relu(x, slope) * slope

    x = -torch.ones(3, device=device)
    for slopes in ((0.5, 0.25, 2.0), (0.5, 4.0, 0.25)):
        torch._dynamo.reset()
        function = compiled(leak)
        with assert_fused(unfused=["local_scalar_dense"]):
            assert [function(x, slope)[0] for slope in slopes] == [-(s**2) for s in slopes]


class TestBackward:
    @staticmethod
    def pair(x):
        return x.sin().sum(), x.exp()

    def gradient(self, device, uses, function=None):
        x = random(5, device=device)
        results = (function or compiled(self.pair))(x)
        sum(results[index].sum() for index in uses).backward()
        return x.grad

    def test_other_results_may_be_used_than_at_first(self, device):
        with restarted(hits=0):
            self.gradient(device, [0])
        for uses in ([0], [1], [0, 1]):
            with restarted(hits=1):
                actual = self.gradient(device, uses)
            torch.manual_seed(0)
            torch.testing.assert_close(actual, self.gradient(device, uses, self.pair))

    def test_nothing_is_stored_before_it_has_run(self, device, folder):
        with restarted(hits=0):
            compiled(wave)(random(5, device=device))
        assert not graph_files(folder)

    def test_what_a_hook_keeps_is_not_overwritten(self, device):
        def chain(x):
            return (x @ x).sin()

        with restarted(hits=0, unfused=["matmul"]):
            results_and_gradients(compiled(chain), [random(4, 4, device=device)])
        with restarted(hits=1):
            function, x, kept = compiled(chain), random(4, 4, device=device), []
            function(x)

            def pack(tensor):
                kept.append((tensor, tensor.clone()))
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                result = function(x)
            result.sum().backward()
        assert kept and all(torch.equal(*pair) for pair in kept)

    def test_compiled_autograd_takes_a_cached_graph(self, device):
        expected = self.gradient(device, [0])
        with restarted(hits=1):
            x = random(5, device=device)
            loss, _ = compiled(self.pair)(x)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="fuser")):
            loss.backward()
        torch.testing.assert_close(x.grad, expected)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_each_part_of_the_key_makes_a_miss(device):
    def start(hits, function=wave, make=lambda x: x, **settings):
        x = make(torch.ones(4, 4, device=device, dtype=torch.float32))
        with restarted(hits):
            result = compiled(function, **settings)(x)
        torch.testing.assert_close(result, function(x))

    start(0)
    start(1)
    start(1, lambda renamed: renamed.sin() * 2)
    start(0, lambda x: x.sin() * 3)
    start(0, lambda x: x.cos() * 2)
    for make in (torch.Tensor.double, torch.t, torch.flatten, torch.Tensor.requires_grad_):
        start(0, make=make)
    start(0, dynamic=True)
    start(0, dynamic=True, make=lambda x: x.repeat(2, 2))
    start(0, options={"eager_rounding": True})
    start(0, options={"exclude": ["cos"]})
    for setting in (
        torch.no_grad,
        lambda: torch.autocast(device, torch.bfloat16),
        lambda: torch.autocast(device, torch.float16),
        lambda: default_dtype(torch.float64),
        deterministic,
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: torch.backends.cudnn.flags(enabled=False),
        lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
        lambda: torch.compiler.config.patch(cache_key_tag="other"),
        lambda: mock.patch.dict(os.environ, TORCH_FUSER_DISABLE="lists"),
        lambda: mock.patch.object(key, "describe_build", lambda: "another build"),
        lambda: mock.patch.object(key, "describe_devices", lambda _: "another GPU"),
    ):
        with setting():
            start(0)
    start(1)


def test_inputs_that_share_memory_are_another_graph(device):
    def add_first(x, y):
        x += 1
        return x + y

    def start(x, y):
        with restarted(hits=0, unfused=["as_strided_scatter"]):
            return compiled(add_first)(x, y).tolist()

    assert (
        start(*(torch.zeros(5, device=device)[part] for part in (slice(4), slice(1, 5)))) == [1] * 4
    )
    for _ in range(2):
        x = torch.zeros(5, device=device)
        assert start(x[:4], x[1:]) == [2, 2, 2, 1]


def test_the_build_covers_each_source_file(tmp_path, monkeypatch):
    monkeypatch.setattr(key, "PACKAGE_DIR", tmp_path)
    (tmp_path / "passes").mkdir()
    digests = set()
    for text in ("limit = 1", "limit = 2"):
        (tmp_path / "passes" / "one.py").write_text(text)
        digests.add(key.describe_build.__wrapped__())
    assert len(digests) == 2


def test_a_custom_op_may_have_changed(device, caplog):
    caplog.set_level(logging.INFO, "torch_fuser.cache")
    for factor in (2, 3):

        @torch_fuser.op
        def cached_scale(x: torch.Tensor) -> torch.Tensor:
            return x * factor  # noqa: B023

        with restarted(hits=0):
            assert compiled(lambda x: cached_scale(x))(torch.ones(1, device=device)) == factor
    assert "since it calls the custom op fuser.cached_scale" in caplog.text


@torch.compiler.allow_in_graph
def opaque_wave(x):
    return wave(x)


@pytest.mark.parametrize(
    ("function", "settings", "reason"),
    [
        (wave, {"options": {"check": True}}, "the option 'check' is on"),
        (lambda x: opaque_wave(x), {}, "it calls test_graph_cache.opaque_wave"),
        (lambda x: wave(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))), {}, "it calls cond"),
        (lambda x: wave(x.nonzero()), {}, "a size in it depends on data"),
    ],
)
def test_what_cannot_be_stored_is_not(function, settings, reason, device, folder, caplog):
    caplog.set_level(logging.INFO, "torch_fuser.cache")
    with restarted(hits=0, unfused=["cond", "nonzero"]):
        compiled(function, **settings)(torch.ones(4, device=device))
    assert reason in caplog.text and not graph_files(folder)


def test_pytorchs_switch_turns_it_off(device, folder, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("TORCH_FUSER_CACHE_DIR", str(folder))
    with restarted(hits=0):
        compiled(wave)(torch.ones(4, device=device))
    assert not graph_files(folder)


def test_a_damaged_or_foreign_entry_is_a_miss_and_is_replaced(device, folder):
    def start(hits, function=wave):
        x = torch.ones(4, device=device)
        with restarted(hits):
            torch.testing.assert_close(compiled(function)(x), function(x))

    start(0, lambda x: x.cos())
    (other,) = graph_files(folder)
    start(0)
    (entry,) = set(graph_files(folder)) - {other}
    whole = entry.read_bytes()
    name = whole[whole.index(b"graph ") :][:70].decode()
    assert native.read_cache(name) and b"aten.sin." in whole
    for damage in (
        lambda: entry.write_bytes(whole[:-20]),
        lambda: entry.write_bytes(b""),
        lambda: entry.write_bytes(whole.replace(b"aten.sin.", b"aten.tan.")),
        lambda: entry.write_bytes(other.read_bytes()),
        lambda: entry.chmod(0o666),
        lambda: native.write_cache(name, pickle.dumps({"of": "another program"})),
    ):
        damage()
        start(0)
    start(1)


def test_a_later_bundle_holds_the_earlier_graphs_too(device, folder, monkeypatch):
    def start(hits, function):
        with restarted(hits):
            compiled(function)(torch.ones(4, device=device))

    for function in (wave, lambda x: x.cos()):
        start(0, function)
        bundle, _ = torch.compiler.save_cache_artifacts()
    entry = graph_files(folder)[0].read_bytes()
    monkeypatch.setenv("TORCH_FUSER_CACHE_DIR", str(folder / "other"))
    assert not any(native.import_entry(entry[:length]) for length in (0, 30, 60, -1))
    assert not graph_files(folder / "other")
    assert torch.compiler.load_cache_artifacts(bundle).artifacts["torch_fuser"]
    start(1, wave)
    start(1, lambda x: x.cos())


SCRIPT = """
import dataclasses, json, pathlib, sys, torch, torch_fuser
device, action, bundle = sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])
if action == "load":
    torch.compiler.load_cache_artifacts(bundle.read_bytes())
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.GELU()).to(device)
torch.compile(model, backend="fuser")(torch.randn(4, 6, device=device)).sum().backward()
if action == "save":
    bundle.write_bytes(torch.compiler.save_cache_artifacts()[0])
print(json.dumps([dataclasses.asdict(torch_fuser.stats()), model[0].weight.grad.tolist()]))
"""


def start_process(device, folder, action="run", bundle=""):
    variables = {"TORCH_FUSER_CACHE_DIR": str(folder), "TORCHINDUCTOR_AUTOGRAD_CACHE": "1"}
    stats, gradient = json.loads(run_python("-c", SCRIPT, device, action, bundle, **variables))
    assert stats["launches"] > 0 and stats["fallbacks"] == 0
    return stats["graph_hits"], stats["compiles"] > 0, gradient


@pytest.mark.slow
def test_artifacts_carry_graphs_and_kernels_to_another_machine(device, tmp_path):
    *cold, gradient = start_process(device, tmp_path / "here", "save", tmp_path / "bundle")
    assert cold == [0, True]
    assert start_process(device, tmp_path / "there", "load", tmp_path / "bundle") == (
        1,
        False,
        gradient,
    )


@pytest.mark.slow
def test_processes_that_start_at_once_share_a_folder(device, folder):
    with ThreadPoolExecutor(3) as pool:
        gradients = [found[2] for found in pool.map(lambda _: start_process(device, folder), "abc")]
    assert gradients == gradients[:1] * 3 and len(graph_files(folder)) == 1
    assert start_process(device, folder) == (1, False, gradients[0])
