"""Random formulas on the logits are chunked rightly, or stay whole. PyTorch runs the graphs."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, results_and_gradients
from torch.fx import Interpreter

from torch_fuser._fx import autograd, dynamo
from torch_fuser._fx.chunks import losses
from torch_fuser._fx.execute.runner import boxed
from torch_fuser._fx.graph.fusibility import STARTS_SPAN

B, S, WIDTH, WORDS = 6, 12, 4, 72  # as many rows as words, so that no size gives a mistake away


def pattern(*shape):
    count = torch.Size(shape).numel()
    return torch.arange(count, dtype=torch.float64).sin().view(shape)


# Each takes the logits so far, an axis, and a vector that needs a gradient.
STEPS = [
    lambda x, axis, v: x.tanh() * 3,
    lambda x, axis, v: x.softmax(axis) * 5,
    lambda x, axis, v: x.log_softmax(-1),
    lambda x, axis, v: x - x.mean(axis, keepdim=True),
    lambda x, axis, v: x / (1 + x.square().sum(-1, keepdim=True)).sqrt(),
    lambda x, axis, v: x + x.amax(-1) if x.dim() == 2 and len(x) == x.shape[1] else x,
    lambda x, axis, v: x.transpose(axis, -1),
    lambda x, axis, v: x.flatten(0, -2),
    lambda x, axis, v: x.unsqueeze(axis),
    lambda x, axis, v: x.narrow(axis, 1, x.shape[axis] - 1) if x.shape[axis] > 2 else x,
    lambda x, axis, v: x[::2],
    lambda x, axis, v: x[..., :-3] if x.shape[-1] > 9 else x,
    lambda x, axis, v: x * pattern(*x.shape[:-1], 1),
    lambda x, axis, v: x + pattern(x.shape[axis], *[1] * (x.dim() - axis - 1)),
    lambda x, axis, v: x + v[: x.shape[-1]] if x.shape[-1] <= WORDS else x,
    lambda x, axis, v: x * v[0],
    lambda x, axis, v: x.masked_fill(pattern(*x.shape) > 0.5, -3),
    lambda x, axis, v: x.cumsum(axis) / 9,
    lambda x, axis, v: torch.cat([x, x.sum(-1, keepdim=True)], -1),
    lambda x, axis, v: F.pad(x, (1, 2)),
    lambda x, axis, v: x.unflatten(-1, (2, -1)) if x.shape[-1] % 2 == 0 else x,
]
LOSSES = [
    lambda x, axis: x.logsumexp(-1),
    lambda x, axis: x.logsumexp(-1).square().mean(),
    lambda x, axis: x.logsumexp(-1).mean().exp(),
    lambda x, axis: x.sin().sum(axis).cos().sum(),
    lambda x, axis: x.square().mean((axis, -1) if axis < x.dim() - 1 else -1),
    lambda x, axis: (x.softmax(-1) * x).sum(),
    lambda x, axis: x.max(-1).values.mean() + x[..., 0].mean(),
    lambda x, axis: x.topk(min(3, x.shape[-1])).values.sin().sum() + x.detach().max(),
    lambda x, axis: (x.var(-1, correction=0).sum(), x.detach().argmax(-1)),
    lambda x, axis: (x.softmax(-1) @ pattern(x.shape[-1], 3)).square().sum(),
]


def formula(seed):
    generator = random.Random(seed)
    steps = [(generator.choice(STEPS), generator.randrange(6)) for _ in range(seed % 5)]
    loss, last_axis = generator.choice(LOSSES), generator.randrange(6)

    def function(hidden, weight, vector):
        x = F.linear(hidden, weight, vector if seed % 2 else None)
        for step, axis in steps:
            x = step(x, axis % x.dim(), vector)
        return loss(x, last_axis % x.dim())

    return function


@pytest.mark.slow
def test_random_formulas(monkeypatch, seeds=range(60)):
    chunked = set()

    def interpret(module, owner, options):
        if any(STARTS_SPAN in node.meta for node in module.graph.nodes):
            chunked.add(seed)
        return boxed(lambda inputs: list(Interpreter(module).boxed_run(inputs)))

    for name, size in {"LEAST_COLUMNS": 9, "CHUNK_ROWS": 18, "CHUNK_BYTES": 0, "LONGER": 1}.items():
        monkeypatch.setattr(losses, name, size)
    monkeypatch.setattr(losses, "refusal", lambda *_: "")
    monkeypatch.setattr(autograd, "fuse_graph", lambda module, *_: module)
    monkeypatch.setattr(dynamo, "compile_graph", interpret)
    for seed in seeds:
        torch._dynamo.reset()
        shapes = (B, S, WIDTH), (WORDS, WIDTH), (WORDS,)
        inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        function = formula(seed)

        def using_all(*given, function=function):
            return function(*given), given[2].sin()

        fused = compiled(using_all, options={"chunk_losses": True}, dynamic=seed % 7 == 0)
        actual, expected = (results_and_gradients(each, inputs) for each in (fused, using_all))
        torch.testing.assert_close(actual, expected, msg=f"seed {seed}: {{}}".format)
    assert len(chunked) > len(seeds) / 3
