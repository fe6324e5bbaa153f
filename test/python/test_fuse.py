"""torch_fuser.fuse."""

import copy

import pytest
import torch
import torch.nn.functional as F
from declining import expect_declined
from helpers import assert_accurate, assert_fused, run_python
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

import torch_fuser


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(16, 24), torch.nn.LayerNorm(24)
        self.register_buffer("scale", torch.rand(24))

    def forward(self, x):
        y = F.gelu(self.linear(x))
        y += 1
        return {"normalized": self.norm(y) * self.scale, "mean": y.sum(0) / x.size(0)}


TRACERS = {
    "symbolic_trace": lambda module, x: symbolic_trace(module),
    "make_fx": lambda module, x: make_fx(module)(x),
    "export": lambda module, x: torch.export.export(module, (x,)),
    "export_module": lambda module, x: torch.export.export(module, (x,)).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
@torch.no_grad()
def test_every_tracer(tracer, device):
    module, x = Block().to(device), torch.randn(5, 16, device=device)
    fused = torch_fuser.fuse(TRACERS[tracer](module, x), [x])
    assert "torch.ops.fuser.run" in fused.code
    assert "torch.ops.aten.gelu" not in fused.code
    with assert_fused(unfused=["matmul"]):
        torch.testing.assert_close(fused(x), module(x))


@torch.no_grad()
def test_other_sizes_work_and_broken_assumptions_raise(device):
    module = Block().to(device)
    fused = torch_fuser.fuse(symbolic_trace(module), [torch.randn(5, 16, device=device)])
    x = torch.randn(9, 16, device=device)
    with assert_fused(unfused=["matmul"]):
        torch.testing.assert_close(fused(x), module(x))
    with pytest.raises(AssertionError, match=r"needs x to be torch\.float32"):
        fused(x.double())
    with pytest.raises(AssertionError, match="needs size 1 of x to be 16"):
        fused(x[:, :8])


def test_gradients_reach_the_shared_parameters(device):
    module, x = Block().to(device).bfloat16(), torch.randn(5, 16, device=device).bfloat16()
    fused = torch_fuser.fuse(symbolic_trace(module), [x])

    def gradients(run, x):
        run.zero_grad()
        run(x)["normalized"].sum().backward()
        return [p.grad for p in (module if run is fused else run).parameters()]

    exact = gradients(copy.deepcopy(module).double(), x.double())
    assert_accurate(gradients(fused, x), gradients(module, x), exact)


def test_writes_to_inputs(device):
    def update(weight, gradient):
        weight.sub_(gradient.tanh() * 0.5)
        return weight.sum()

    weight, gradient = torch.randn(2, 40, device=device).unbind()
    expected = weight.clone()
    fused = torch_fuser.fuse(symbolic_trace(update), [weight, gradient])
    assert "torch.ops.fuser.run_" in fused.code
    with assert_fused():
        actual = fused(weight, gradient)
    torch.testing.assert_close((actual, weight), (update(expected, gradient), expected))


def test_runs_in_another_process(device, tmp_path):
    module, x = Block().to(device), torch.randn(5, 16, device=device)
    torch.save((torch_fuser.fuse(symbolic_trace(module), [x]), x, module(x)), tmp_path / "saved.pt")
    script = """
import sys, torch, torch_fuser
fused, x, expected = torch.load(sys.argv[1], weights_only=False)
with torch.no_grad():
    torch.testing.assert_close(fused(x), expected)
print(torch_fuser.stats().launches)
"""
    assert int(run_python("-c", script, tmp_path / "saved.pt")) > 0


def test_a_plain_module_is_refused():
    with pytest.raises(TypeError, match="Trace it first"):
        torch_fuser.fuse(Block(), [torch.randn(5, 16)])


class Masked(torch.nn.Module):
    def forward(self, x, *, mask, scale):
        return (x * mask * scale).softmax(-1)


def test_keyword_arguments_of_an_exported_program(device):
    x, mask = torch.randn(2, 5, 16, device=device).unbind()
    program = torch.export.export(Masked(), (x,), {"scale": 2.0, "mask": mask})
    fused = torch_fuser.fuse(program, [x, 2.0, mask])
    with assert_fused():
        actual = fused(mask, mask=x + 1, scale=2.0)
    torch.testing.assert_close(actual, Masked()(mask, mask=x + 1, scale=2.0))
    with pytest.raises(TypeError, match="takes x, scale, mask"):
        torch_fuser.fuse(program, [x])


def test_inputs_in_containers(device):
    def function(batch, pair):
        return batch["x"].sin() + pair[1] * pair[0].indices

    x = torch.randn(5, 16, device=device)
    inputs = [{"x": x}, (x.max(0), x + 1)]
    fused = torch_fuser.fuse(symbolic_trace(function), inputs)
    with assert_fused():
        torch.testing.assert_close(fused(*inputs), function(*inputs))


@torch.no_grad()
def test_a_language_model_takes_new_sizes_and_keeps_its_result_class(device, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 50}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.BertModel(config).to(device).eval()
    example = {"input_ids": torch.randint(50, (2, 6), device=device)}
    free = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    program = torch.export.export(model, (), example, dynamic_shapes={"input_ids": free})
    torch.save(torch_fuser.fuse(program, [*example.values()]), tmp_path / "saved.pt")
    fused = torch.load(tmp_path / "saved.pt", weights_only=False)
    tokens = torch.randint(50, (3, 9), device=device)
    with assert_fused(unfused=["matmul", "attention"]):
        actual, expected = fused(input_ids=tokens), model(input_ids=tokens)
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual.last_hidden_state, expected.last_hidden_state)


def test_attention_has_gradients(device):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q).tanh()

    q = torch.randn(2, 2, 6, 16, device=device, requires_grad=True)
    fused = torch_fuser.fuse(symbolic_trace(attend), [q])
    torch.testing.assert_close(*(torch.autograd.grad(f(q).sum(), q) for f in (fused, attend)))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@torch.no_grad()
def test_an_lstms_states_have_eagers_shapes(device):
    # In float32 the CPU would take another path than the GPU.
    module, x = torch.nn.LSTM(8, 8, 2).to(device).double(), torch.randn(3, 1, 8).to(device).double()
    fused = torch_fuser.fuse(torch.export.export(module, (x,)), [x])
    with assert_fused(unfused=["matmul"]):
        torch.testing.assert_close(fused(x), module(x))


def test_dropout_in_training(device):
    module = symbolic_trace(torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.ReLU()))
    fused = torch_fuser.fuse(module, [torch.ones(5, 16, device=device)])
    with assert_fused(unfused=["randint"]):
        result = fused(torch.ones(50, 40, device=device))
    assert set(result.unique().tolist()) == {0, 2}
    assert 0.9 < result.mean() < 1.1


def test_no_gradient_flows_through_a_no_grad_block(device):
    class Scaled(torch.nn.Module):
        def forward(self, x):
            with torch.no_grad():
                scale = x.abs().amax(-1, keepdim=True)
            return x / scale

    x = torch.randn(5, 16, device=device, requires_grad=True)
    fused = torch_fuser.fuse(torch.export.export(Scaled(), (x,)), [x])
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (fused, Scaled())))
    with torch.no_grad(), assert_fused(launches=1):
        torch.testing.assert_close(fused(x), Scaled()(x))


def test_inputs_with_other_strides(device):
    def function(x):
        return (x.reshape(-1) * 2).sin(), x.cumsum(0).flatten().cos()

    fused = torch_fuser.fuse(symbolic_trace(function), [torch.randn(5, 16, device=device)])
    x = torch.randn(16, 5, device=device).t()
    with assert_fused(unfused=["cumsum"]):
        torch.testing.assert_close(fused(x), function(x))


def test_a_written_input_is_returned_itself(device):
    x = torch.ones(8, device=device)
    fused = torch_fuser.fuse(symbolic_trace(lambda x: x.mul_(2).add_(1)), [x])
    with assert_fused():
        assert fused(x) is x
    assert x.tolist() == [3] * 8


def test_one_tensor_as_two_inputs_is_refused_only_where_order_matters(device):
    x, y = torch.ones(8, device=device), torch.ones(8, device=device)
    reads_first = torch_fuser.fuse(symbolic_trace(lambda a, b: a.add_(b * 2)), [x, y])
    with assert_fused():
        assert reads_first(y, x).tolist() == [3] * 8
    with expect_declined(1):
        assert reads_first(x, x).tolist() == [3] * 8
    writes_first = torch_fuser.fuse(symbolic_trace(lambda a, b: a.add_(1) * b), [x, y])
    with pytest.raises(AssertionError, match="writes to a, so b must be another tensor"):
        writes_first(x, x)
    assert x.tolist() == [3] * 8


def test_bad_examples_name_their_sizes(device):
    with pytest.raises(RuntimeError, match=r"\[5, 7\]"):
        torch_fuser.fuse(symbolic_trace(Block().to(device)), [torch.ones(5, 7, device=device)])
    with pytest.raises(RuntimeError, match="change to the shape of an input"):
        torch_fuser.fuse(symbolic_trace(lambda x: x.unsqueeze_(0)), [torch.ones(5, device=device)])


def test_views_of_one_buffer_are_refused_only_if_they_overlap(device):
    def function(a, b):
        result = b @ b.t()
        return a.mul_(2) + b + result

    x = torch.randn(4, 8, device=device)
    fused = torch_fuser.fuse(symbolic_trace(function), [x[:, :4].clone(), x[:, 4:].clone()])
    with pytest.raises(AssertionError, match="writes to a, so b must be another tensor"):
        fused(x[:, :4], x[:, 2:6])
    expected = function(*x.clone().chunk(2, 1))
    with expect_declined(1):  # a kernel takes no tensors that interleave
        torch.testing.assert_close(fused(*x.chunk(2, 1)), expected)


def reloaded(module, tmp_path):
    torch.save(module, tmp_path / "saved.pt")
    return torch.load(tmp_path / "saved.pt", weights_only=False)


@pytest.mark.parametrize("way", ["as it is", "copied", "saved"])
@torch.no_grad()
def test_eval_and_train_are_followed(way, device, tmp_path):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.0), torch.nn.Tanh())
    eager, x = copy.deepcopy(model.to(device)), torch.randn(6, 8, device=device) * 3
    fused = torch_fuser.fuse(symbolic_trace(model), [x])
    fused = reloaded(fused, tmp_path) if way == "saved" else fused
    fused = copy.deepcopy(fused) if way == "copied" else fused
    for training in (True, False, True, False):
        with assert_fused():
            torch.testing.assert_close(fused.train(training)(x), eager.train(training)(x))
    torch.testing.assert_close(fused.state_dict(), eager.state_dict())
    assert model.training


@torch.no_grad()
def test_a_mode_that_could_not_be_saved_raises(device, tmp_path):
    model, x = torch.nn.Sequential(torch.nn.BatchNorm1d(8)).to(device), torch.ones(1, 8).to(device)
    fused = reloaded(torch_fuser.fuse(symbolic_trace(model.eval()), [x]), tmp_path)
    with pytest.raises(RuntimeError, match="saved with no graph for training=True"):
        fused.train()(x)


@torch.no_grad()
def test_autocast_is_followed(device):
    module, x = Block().to(device), torch.randn(5, 16, device=device)
    fused = torch_fuser.fuse(symbolic_trace(module), [x])
    for enabled in (True, False):
        with torch.autocast(device, torch.bfloat16, enabled), assert_fused(unfused=["matmul"]):
            torch.testing.assert_close(fused(x), module(x), rtol=0.03, atol=0.03)


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(9, 8), torch.nn.Linear(8, 9, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("scale", torch.full((8,), 2.0))

    def forward(self, tokens):
        return self.head(self.table(tokens) * self.scale).softmax(-1)


@pytest.mark.parametrize("tracer", ["symbolic_trace", "export"])
@torch.no_grad()
def test_a_state_dict_with_tied_weights_loads(tracer, device, tmp_path):
    tokens, other = torch.arange(5, device=device), Tied().to(device)
    fused = torch_fuser.fuse(TRACERS[tracer](Tied().to(device), tokens), [tokens])
    for module in (fused, reloaded(fused, tmp_path)):
        module.load_state_dict(other.state_dict())
        with assert_fused(unfused=["matmul"]):
            torch.testing.assert_close(module(tokens), other(tokens))
        module.load_state_dict({"table.weight": torch.zeros(9, 8), "scale": other.scale})
        assert not module.head.weight.any()
