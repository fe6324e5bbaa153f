"""The torch.compile backend: options, mutation, dynamic shapes, randomness and the rest."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from compiling import (
    assert_like_eager,
    compiled,
    random,
    results_and_gradients,
    saved_tensors,
    unfused_ops,
)
from helpers import assert_fused, assert_same_layout
from torch.utils.checkpoint import checkpoint
from workloads import rms_norm

import torch_fuser
from torch_fuser._fx.training.min_cut import cheapest_cut


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "fastest"}, "Valid modes: default, reduce-overhead"),
        ({"options": {"fast": True}}, "Valid options: check, chunk_losses, cuda_graphs, eager"),
        ({"options": {"check": "yes"}}, "takes True or False"),
        ({"options": {"exclude": "tanh"}}, "takes a list of op names"),
        ({"options": {"exclude": ["tahn"]}}, "'tahn', which is no ATen op"),
    ],
)
def test_bad_settings_list_the_valid_ones(settings, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **settings)(torch.ones(2))


def test_cpu_tensors_stay_with_pytorch_without_the_emulator(monkeypatch):
    monkeypatch.delenv("TORCH_FUSER_EMULATE", raising=False)
    inputs = [random(4, 8, device="cpu"), random(8, device="cpu")]
    with assert_fused(launches=0):
        actual = results_and_gradients(compiled(rms_norm), inputs)
    assert all(map(torch.equal, actual, results_and_gradients(rms_norm, inputs)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="only CPU tensors can lie at any byte")
def test_weights_mapped_at_an_odd_address():
    weight = torch.frombuffer(bytearray(257), dtype=torch.float32, offset=1).copy_(torch.randn(64))
    assert_like_eager(rms_norm, [random(4, 64, device="cpu"), weight])


def test_what_is_not_supported_passes_through(device):
    def function(x, flag):
        spectrum = torch.fft.rfft(x.tanh() * 2).abs().sort().values.cumsum(-1)
        return torch.cond(flag, lambda t: t + 1, lambda t: t - 1, (spectrum,)).sigmoid() * 3

    x, flag = random(3, 16, device=device, grad=False), torch.tensor(True, device=device)
    with assert_fused(unfused=["abs", "cond", "cumsum", "fft_r2c", "sort"]):
        torch.testing.assert_close(compiled(function)(x, flag), function(x, flag))


def test_ops_outside_the_table_use_pytorchs_decompositions(device):
    def function(x, y):
        return F.huber_loss(F.mish(x), torch.special.entr(y.abs())) + x.norm(dim=-1)

    inputs = [random(5, 24, device=device) for _ in range(2)]
    assert_like_eager(function, inputs)
    assert unfused_ops(function, *inputs) == []


def test_excluded_ops_stay_unfused(device):
    def function(x):
        return F.layer_norm((x * 2).tanh() + 1, (8,))

    options = {"exclude": ["tanh", "aten.layer_norm"]}
    x = random(4, 8, device=device, grad=False)
    assert unfused_ops(function, x, options=options) == ["aten.tanh", "aten.native_layer_norm"]


def test_check_passes_right_kernels_and_names_a_wrong_one(device):
    from torch_fuser._fx.execute.check import run_and_check

    inputs = [random(4, 32, device=device), random(32, device=device)]
    assert_like_eager(rms_norm, inputs, compiled(rms_norm, options={"check": True}))
    program = "fuser 1\n%x = tensor\n%y = aten.neg.default(%x)\nreturn %y\n"
    with pytest.raises(RuntimeError, match=r"(?s)result 0 of a fused region.*aten\.neg"):
        run_and_check(lambda _, tensors, scalars: tensors, program, [inputs[0].detach()], [])


@pytest.mark.parametrize("failing", ["rewrite", "partition", "fuse_graph"])
def test_a_failing_pass_falls_back_unless_strict(failing, device, monkeypatch):
    def fail(*_, **__):
        raise KeyError("broken on purpose")

    inputs = [random(4, 32, device=device), random(32, device=device)]
    monkeypatch.setattr(f"torch_fuser._fx.autograd.{failing}", fail)
    with pytest.raises(Exception, match="broken on purpose"):
        compiled(rms_norm)(*inputs)
    monkeypatch.setenv("TORCH_FUSER_STRICT", "0")
    before = torch_fuser.stats().fallbacks
    with pytest.warns(UserWarning, match="broken on purpose"):
        actual = results_and_gradients(compiled(rms_norm), inputs)
    torch.testing.assert_close(actual, results_and_gradients(rms_norm, inputs))
    assert torch_fuser.stats().fallbacks == before + 1


def test_one_of_several_gradients_may_have_other_strides(device):
    def function(x, weight):
        return (x.view(12, 5) @ weight).view(3, 4, 5), x.sum()

    x, weight = random(3, 4, 5, device=device), random(5, 5, device=device, grad=False)
    gradients = torch.randn(4, 3, 5, device=device).transpose(0, 1), torch.ones((), device=device)
    with assert_fused(unfused=["matmul"]):
        actual = torch.autograd.grad(compiled(function)(x, weight), x, gradients)
    torch.testing.assert_close(actual, torch.autograd.grad(function(x, weight), x, gradients))


def test_a_failure_in_backward_alone_falls_back(device, monkeypatch):
    x = random(40, device=device)
    loss = compiled(lambda x: x.sin().sum())(x)
    monkeypatch.setenv("TORCH_FUSER_STRICT", "0")
    monkeypatch.setattr("torch_fuser._fx.autograd.Recipe", None)
    with pytest.warns(UserWarning, match="PyTorch runs its ops"):
        loss.backward()
    torch.testing.assert_close(x.grad, x.cos())


def test_eager_rounding_gives_eagers_bits(device):
    def function(x, y):
        return ((x * y + x) * y - 0.25) * x

    x, y = (random(1000, device=device, dtype=torch.bfloat16, grad=False) for _ in range(2))
    with assert_fused():
        assert torch.equal(
            compiled(function, options={"eager_rounding": True})(x, y), function(x, y)
        )


def test_backward_finds_the_maximum_that_forward_saved(device):
    def function(x, y):
        return (x * y * 3).amax(-1)

    inputs = [random(8, 200, device=device, dtype=torch.bfloat16) for _ in range(2)]
    with assert_fused():
        actual = results_and_gradients(compiled(function), inputs)
    assert all(gradient.isfinite().all() and gradient.any(-1).all() for gradient in actual[1:])


def test_autocast(device):
    linear, norm = torch.nn.Linear(32, 24).to(device), torch.nn.LayerNorm(24).to(device)

    def function(x, target):
        with torch.autocast(device, torch.bfloat16):
            return F.cross_entropy(norm(F.gelu(linear(x))), target)

    inputs = [random(6, 32, device=device), torch.arange(6, device=device)]
    with assert_fused(unfused=["matmul"]):
        actual = results_and_gradients(compiled(function), inputs)
    torch.testing.assert_close(
        actual, results_and_gradients(function, inputs), rtol=0.02, atol=5e-3
    )


def test_graph_can_be_retained(device):
    x = random(4, 8, device=device)
    with assert_fused(unfused=["matmul"]):
        loss = compiled(lambda x: (x @ x.t()).softmax(-1).square().sum())(x)
        first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_unused_results_get_no_gradient_of_zeros(device):
    def function(x):
        logits = (x * 2).t()
        return logits.logsumexp(0).sum(), logits.sin()

    x, fused = random(6, 50, device=device), compiled(function)
    for used in ([0], [1], [0, 1], [0]):
        gradients = []
        for run in (function, fused):
            results = run(x)
            loss = sum(results[index].sum() for index in used)
            with torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CPU]
            ) as profile:
                gradients.append(torch.autograd.grad(loss, x))
        torch.testing.assert_close(*gradients)
    assert [event.name for event in profile.events()].count("fuser::run") == 1
    assert "aten::zeros" not in [event.name for event in profile.events()]


def test_saved_activations_are_freed_during_backward(device):
    alive_at_the_end, saved = [], []

    @torch.library.custom_op("fuser_test::probe", mutates_args=())
    def probe(x: torch.Tensor) -> torch.Tensor:
        alive_at_the_end[:] = [reference() is not None for reference in saved]
        return x.clone()

    probe.register_fake(torch.empty_like)
    probe.register_autograd(lambda _, grad: probe(grad))

    def record(tensor):
        if tensor.shape == (5, 8):
            saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    x, weight = random(5, 8, device=device), random(8, 8, device=device, grad=False)
    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        loss = compiled(lambda x: ((probe(x) @ weight).sin() @ weight).sin().sum())(x)
    with assert_fused(unfused=["matmul", "probe"]):
        loss.backward()
    assert alive_at_the_end == [False, False]


class StraightThrough(torch.autograd.Function):
    """An op of PyTorch's that hands its gradient on, so that we can see where that lies."""

    @staticmethod
    def forward(ctx, x):
        return x @ (x.new_ones(256, 256).tril() / 16)

    @staticmethod
    def backward(ctx, grad):
        return grad


class TestMemoryReuse:
    @staticmethod
    def step(device, holder):
        """Whether the gradient of the logits took their place."""
        target = torch.arange(8, device=device)

        def function(x):
            logits = StraightThrough.apply(x)
            return F.cross_entropy(logits, target), logits.detach() if holder == "caller" else None

        x = random(8, 256, device=device)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
        with assert_fused(unfused=["matmul"]):
            with hooks if holder == "hook" else contextlib.nullcontext():
                loss = compiled(function)(x)[0]
            (address,) = [t.data_ptr() for t in loss.grad_fn.saved_tensors if t.shape == x.shape]
            (gradient,) = torch.autograd.grad(loss, x, retain_graph=holder == "graph")
        torch.testing.assert_close(gradient, torch.autograd.grad(function(x)[0], x)[0])
        return gradient.data_ptr() == address

    def test_the_gradient_overwrites_logits_that_never_left(self, device):
        assert self.step(device, holder=None)

    @pytest.mark.parametrize("holder", ["caller", "hook", "graph"])
    def test_what_somebody_has_held_survives(self, holder, device):
        """Even after it is dropped, another stream may be reading it."""
        assert not self.step(device, holder)

    def test_an_input_outlives_the_load_for_another_result(self, device):
        def joined(x, weight):
            return torch.cat([(x @ weight)[:, :3], (x @ weight.t())[:, 3:]], 1) @ weight

        assert_like_eager(
            joined, [random(rows, 8, device=device) for rows in (48, 8)], unfused=["matmul"]
        )

    def test_borrowed_memory_survives(self, device):
        owner = torch.randn(8, 256, device=device)
        expected, weight = owner.clone(), random(8, 256, device=device)
        loss = compiled(lambda x, w: (x * w).sin().sum())(torch.from_dlpack(owner), weight)
        with assert_fused():
            loss.backward()
        assert torch.equal(owner, expected)


def test_gradients_of_any_strides(device):
    def function(x):
        return (x * 2).transpose(0, 1).sin()

    x, fused = random(4, 6, 8, device=device), compiled(function)
    dense = torch.randn(6, 4, 16, device=device)
    for cotangent in (dense[..., :8].clone(), dense[..., ::2], dense[:1, :, :8].expand(6, 4, 8)):
        with assert_fused():
            actual = torch.autograd.grad(fused(x), x, cotangent)
        torch.testing.assert_close(actual, torch.autograd.grad(function(x), x, cotangent))


def test_views_follow_the_offset_of_each_call(device):
    def function(x, weight):
        return (x[1:, 2:].t() @ weight).tanh()

    fused, weight = compiled(function), random(3, 5, device=device, grad=False)
    for x in random(3, 4, 8, device=device, grad=False):
        with assert_fused(unfused=["matmul"]):
            torch.testing.assert_close(fused(x, weight), function(x, weight))


def test_min_cut_prefers_the_set_nearest_to_backward():
    producers = {"x": [], "y": [], "sum": ["x", "y"], "wide": ["sum"]}

    def cut(**costs):
        return cheapest_cut(costs, producers.get, ["wide"])

    assert cut(x=1, y=1, sum=2, wide=4) == ["sum"]
    assert cut(x=1, y=1, sum=3, wide=4) == ["x", "y"]


class TestMutation:
    def test_optimizer_step(self, device):
        def parameters_after(wrap):
            torch.manual_seed(0)
            parameters = [random(6, 8, device=device), random(8, device=device)]
            optimizer = torch.optim.AdamW(parameters, lr=0.1, foreach=True)
            step = wrap(optimizer.step)
            for _ in range(3):
                for parameter in parameters:
                    parameter.grad = torch.randn_like(parameter)
                step()
            return parameters

        with assert_fused():
            actual = parameters_after(lambda step: torch.compile(step, backend="fuser"))
        torch.testing.assert_close(actual, parameters_after(lambda step: step))

    def test_running_statistics(self, device):
        fused, eager = (torch.nn.BatchNorm2d(6).to(device) for _ in range(2))
        x = random(4, 6, 3, 5, device=device)
        for training in (True, False):
            with assert_fused():
                actual = results_and_gradients(compiled(fused.train(training)), [x])
            torch.testing.assert_close(actual, results_and_gradients(eager.train(training), [x]))
            torch.testing.assert_close(fused.state_dict(), eager.state_dict())

    def test_cache_update_writes_only_the_new_slice(self, device):
        def decode(cache, keys, query):
            cache[:, 7:8] = keys * 2
            return query @ cache.transpose(1, 2)

        cache, keys, query = (random(2, n, 16, device=device, grad=False) for n in (512, 1, 1))
        expected_cache = cache.clone()
        with assert_fused(launches=2):
            actual = compiled(decode)(cache, keys, query)
        torch.testing.assert_close(actual, decode(expected_cache, keys, query))
        assert torch.equal(cache, expected_cache)
        write, _ = torch_fuser.explain(decode, cache, keys, query).kernels
        assert write.bytes_moved == 2 * keys.nbytes

    def test_cache_update_at_given_positions_is_in_place(self, device):
        def decode(cache, position, keys):
            cache.index_copy_(1, position, keys.tanh() * 2)
            return cache.sum(1)

        cache, keys = (random(2, n, 16, device=device, grad=False) for n in (64, 1))
        position, expected_cache = torch.tensor([9], device=device), cache.clone()
        with assert_fused(launches=2):
            actual = compiled(decode)(cache, position, keys)
        torch.testing.assert_close(
            (actual, cache), (decode(expected_cache, position, keys), expected_cache)
        )

    def test_a_read_of_the_old_value_keeps_it(self, device):
        def function(cache, new):
            old = cache.clone()
            cache[2] = new
            return (old @ old.t()).sum(0) + cache.sum(1)

        cache, new = random(5, 8, device=device, grad=False), random(8, device=device, grad=False)
        expected_cache = cache.clone()
        with assert_fused(unfused=["matmul"]):
            actual = compiled(function)(cache, new)
        torch.testing.assert_close((actual, cache), (function(expected_cache, new), expected_cache))

    def test_backward_sees_a_buffer_as_forward_did(self, device):
        def function(x, counter):
            y = x * (counter + 1)
            counter.add_(5)
            return y

        x, counter = random(16, device=device), torch.ones(16, device=device)
        with assert_fused():
            compiled(function)(x, counter).sum().backward()
        assert x.grad.tolist() == [2] * 16
        assert counter.tolist() == [6] * 16


class TestDynamicShapes:
    def test_sixty_sizes_compile_few_kernels(self, device):
        fused, weight = compiled(rms_norm, dynamic=True), random(64, device=device, grad=False)
        before = torch_fuser.stats()
        for batch in range(2, 8):
            for length in range(3, 43, 4):
                x = random(batch, length, 64, device=device, grad=False)
                with assert_fused():
                    torch.testing.assert_close(fused(x, weight), rms_norm(x, weight))
        after = torch_fuser.stats()
        assert after.compiles + after.disk_hits - before.compiles - before.disk_hits <= 6

    def test_training(self, device):
        def function(x, weight, target):
            hidden = F.layer_norm(x, x.shape[-1:]).flatten(0, 1) / x.shape[1]
            return F.cross_entropy(hidden @ weight, target.flatten())

        fused, weight = compiled(function), random(16, 11, device=device)
        for batch, length in [(2, 5), (3, 7), (4, 6)]:
            target = torch.randint(11, (batch, length), device=device)
            assert_like_eager(
                function,
                [random(batch, length, 16, device=device), weight, target],
                fused,
                unfused=["matmul"],
            )

    def test_sizes_that_depend_on_data(self, device):
        def function(x):
            return (x[x > 0] * 2).exp().sum(0)

        fused = compiled(function)
        for _ in range(2):
            assert_like_eager(
                function, [random(50, device=device)], fused, unfused=["index", "index_put"]
            )


class TestRandomOps:
    def test_dropout_follows_the_seed_and_backward_draws_the_same_mask(self, device):
        fused = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
        x = torch.ones(100, 100, device=device, requires_grad=True)
        with assert_fused(unfused=["randint"]):
            torch.manual_seed(3)
            first, second = fused(x)
            (first + 2 * second).sum().backward()
        torch.testing.assert_close(x.grad, (first + 2 * second).detach())
        assert abs((first == 0).float().mean() - 0.25) < 0.02
        assert not torch.equal(first, second)
        assert not torch.equal(fused(x)[0], first)
        torch.manual_seed(3)
        assert torch.equal(fused(x)[0], first)
        assert [tensor.numel() for tensor in saved_tensors(fused, x)] == [1]

    def test_distributions(self, device):
        def function(x):
            return torch.rand_like(x.bfloat16()), torch.randn_like(x), torch.bernoulli(x, 0.3)

        x = torch.ones(2, 50, 10, 20, device=device).contiguous(memory_format=torch.channels_last)
        with assert_fused(unfused=["randint"]):
            uniform, normal, coins = compiled(function)(x)
        assert_same_layout((uniform, normal), function(x)[:2])
        assert uniform.min() >= 0
        assert uniform.max() < 1
        moments = [uniform.float().mean(), normal.mean(), normal.std(), coins.mean()]
        assert [float(moment) for moment in moments] == pytest.approx([0.5, 0, 1, 0.3], abs=0.025)

    def test_checkpointing_saves_inputs_only_and_draws_the_same_mask(self, device):
        def block(x, weight):
            return F.dropout((x @ weight).exp(), 0.5)

        x, weight = random(6, 8, device=device), torch.eye(8, device=device)
        fused = compiled(lambda x: checkpoint(block, x, weight, use_reentrant=False))
        with assert_fused(unfused=["matmul", "randint"]):
            y = fused(x)
            y.sum().backward()
        torch.testing.assert_close(x.grad, y.detach())
        large = {tensor.data_ptr() for tensor in saved_tensors(fused, x) if tensor.numel() > 1}
        assert large == {x.data_ptr(), weight.data_ptr()}

    def test_checkpointed_attention(self, device):
        def block(q):
            return F.scaled_dot_product_attention(q.sin(), q, q).tanh() * 2

        def function(q):
            return checkpoint(block, q, use_reentrant=False)

        q = random(1, 2, 8, 16, device=device)
        with assert_fused(unfused=["attention"]):
            actual = results_and_gradients(compiled(function), [q])
        torch.testing.assert_close(
            actual, results_and_gradients(function, [q]), rtol=1e-4, atol=1e-4
        )


class TestLibraryCalls:
    @staticmethod
    def calls(function, *inputs):
        """The shapes given to each ATen op in one run."""
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            results_and_gradients(function, inputs)
        return [(event.name, event.input_shapes) for event in profile.events()]

    def test_odd_products_are_padded(self, device, monkeypatch):
        monkeypatch.setattr("torch_fuser._fx.optimize.library_ops.MIN_PADDED_SIDE", 16)

        def head(x, weight):
            logits = F.linear(x, weight)
            return logits, logits.float().logsumexp(-1)

        inputs = [random(rows, 32, device=device, dtype=torch.bfloat16) for rows in (16, 37)]
        fused = compiled(head)
        assert_like_eager(head, inputs, fused, unfused=["matmul"])
        products = [shapes for name, shapes in self.calls(fused, *inputs) if name == "aten::mm"]
        assert len(products) == 3
        assert all(side % 8 == 0 for shapes in products for shape in shapes for side in shape)

    def test_biases_join_the_next_kernel(self, device):
        def function(x, kernel, bias, weight):
            return F.linear(F.conv1d(x, kernel, bias).relu(), weight, bias).tanh()

        shapes = [(2, 3, 8), (6, 3, 1), (6,), (6, 8)]
        inputs = [random(*shape, device=device) for shape in shapes]
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert_like_eager(function, inputs, unfused=["convolution", "matmul"])
        assert "aten.addmm" not in unfused_ops(function, *inputs)

    @pytest.mark.parametrize("kind", ["full", "causal", "window", "written", "expanded"])
    def test_only_masks_that_say_nothing_are_left_out(self, kind, device):
        def attend(q, flags):
            rows = torch.arange(6, device=device)[:, None]
            mask = rows >= (0 if kind in ("full", "written") else rows.t())
            mask = mask & (rows - rows.t() < 3) if kind == "window" else mask
            mask = (flags if kind == "expanded" else mask).expand(2, 1, 6, 6)
            if kind == "written":
                mask = mask.clone()
                mask[..., 2] = False
            return F.scaled_dot_product_attention(q.sin() * 2, q, q, attn_mask=mask)

        q = random(2, 2, 6, 16, device=device, grad=False)
        flags, fused = torch.ones(6, 1, dtype=torch.bool, device=device), compiled(attend)
        with assert_fused(unfused=["attention", "lift_fresh_copy"]):
            torch.testing.assert_close(fused(q, flags), attend(q, flags), rtol=1e-4, atol=1e-4)
        shapes = [s for name, s in self.calls(fused, q, flags) if "_scaled_dot_product" in name]
        has_mask = any(shape[-2:] == [6, 6] for shape in shapes[0])
        assert has_mask == (kind not in ("full", "causal"))


class TestCudaGraphs:
    def test_reduce_overhead_trains(self, device):
        fused, weight = compiled(rms_norm, mode="reduce-overhead"), random(64, device=device)
        launches = []
        for _ in range(5):
            inputs, before = [random(8, 64, device=device), weight], torch_fuser.stats().launches
            torch.compiler.cudagraph_mark_step_begin()
            actual = [result.clone() for result in results_and_gradients(fused, inputs)]
            torch.testing.assert_close(actual, results_and_gradients(rms_norm, inputs))
            launches.append(torch_fuser.stats().launches - before)
        assert launches[0] > 0
        assert (launches[-1] == 0) == (device == "cuda")  # a replay is not counted

    @pytest.mark.gpu
    def test_capture_in_the_users_own_graph(self):
        fused, x = compiled(lambda x: F.dropout(x * 2, 0.5)), torch.ones(4096, device="cuda")
        fused(x)
        graph = torch.cuda.CUDAGraph()
        with assert_fused(unfused=["randint"]), torch.cuda.graph(graph):
            y = fused(x)
        graph.replay()
        first = y.clone()
        x.fill_(2)
        graph.replay()
        assert y.unique().tolist() == [0, 8]
        assert not torch.equal(first == 0, y == 0)


def test_each_stage_of_a_network_keeps_its_own_constant_sizes(device):
    def stages(x):
        return (x.softmax(-1) @ x.new_ones(24, 40)).softmax(-1) @ x.new_ones(40, 16)

    x = random(16, 24, device=device, grad=False)
    sources = [k.source for k in torch_fuser.explain(stages, x).kernels if "softmax" in k.name]
    assert len(set(sources)) == 2
    assert not any("Index n0" in source for source in sources)
    assert_like_eager(stages, [x], unfused=["matmul"])
