"""Chains of _foreach ops: one kernel for a whole list, whatever its sizes."""

import random
import re

import pytest
import torch
from compiling import assert_like_eager, compiled
from disassembly import disassemble
from helpers import assert_accurate, assert_fused, assert_same_layout, to_float64
from torch.utils._pytree import tree_map_only

import torch_fuser
from benchmarks.wider_workloads import WIDER_WORKLOADS, adamw_over_a_model, clip_gradients

# One element, a partial vector, a matrix, a whole chunk, and one element more.
SHAPES = [(1,), (7,), (5, 12), (8192,), (3, 2731)]
SMALL = [(1,), (7,), (5, 12), (2, 3, 4)]


def tensors(device, shapes=SMALL, dtype=torch.float32):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def assert_updates_like_eager(function, *inputs, launches=None, unfused=(), **settings):
    """Compares the results, and the inputs as they are afterwards."""

    def outcome(run, given):
        return run(*given), given

    exact = outcome(function, to_float64(inputs))
    eager = outcome(function, tree_map_only(torch.Tensor, torch.clone, inputs))
    with assert_fused(launches, unfused):
        actual = outcome(compiled(function, **settings), inputs)
    assert_same_layout(actual[0], eager[0])
    assert_accurate(actual, eager, exact)


def schedulers(function, *inputs):
    return [kernel.scheduler for kernel in torch_fuser.explain(function, *inputs).kernels]


def adamw_inputs(device, shapes):
    weights, means, squares, gradients = (tensors(device, shapes) for _ in range(4))
    return *weights, *means, *map(torch.abs, squares), *gradients, torch.rand((), device=device)


def test_an_optimizer_is_one_launch(device):
    assert_updates_like_eager(adamw_over_a_model, *adamw_inputs(device, SHAPES), launches=1)


def test_clipping_is_four_launches(device):
    assert_updates_like_eager(clip_gradients, *tensors(device, SHAPES), launches=4)


def test_kernels_do_not_grow_with_the_list(device):
    def scale(values, others):
        torch._foreach_mul_(values, others)

    for count, launches, most_compiles in ((5, 1, 1), (171, 2, 0)):
        before = torch_fuser.stats().compiles
        shapes = [(size + 1,) for size in range(count)]
        lists = tensors(device, shapes), tensors(device, shapes)
        assert_updates_like_eager(scale, *lists, launches=launches, dynamic=False)
        assert torch_fuser.stats().compiles - before <= most_compiles


@pytest.mark.slow
def test_partial_results_of_a_list_that_takes_several_launches(device):
    shapes = [(9000 if size % 50 == 0 else size,) for size in range(180)]
    assert_updates_like_eager(clip_gradients, *tensors(device, shapes), launches=6)


@pytest.mark.slow
def test_fifty_tensors_and_five_hundred_have_the_same_kernels():
    def step(*state):
        count = len(state) // 4
        return clip_gradients(*state[3 * count : -1]), adamw_over_a_model(*state)

    def kernels(count):
        shapes = [(37 * size + 5, size % 7 + 1) for size in range(count)]
        report = torch_fuser.explain(step, *adamw_inputs("meta", shapes), gpu="sm_90")
        assert not report.unfused
        return {(kernel.scheduler == "list", kernel.source) for kernel in report.kernels}

    few, many = kernels(50), kernels(500)
    assert len(few) == len(many) == 4
    assert [is_list for is_list, _ in few & many].count(True) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "launches", "megabytes"),
    [("clip_gradients", 4, 1484), ("adamw_over_a_model", 2, 3462)],
)
def test_gpt2_on_an_h100(name, launches, megabytes):
    (workload,) = (each for each in WIDER_WORKLOADS if each.name == name)
    report = torch_fuser.explain(workload.fn, *workload.build("meta"), gpu="sm_90")
    moved = sum(kernel.bytes_moved for kernel in report.kernels)
    assert (len(report.kernels), round(moved / 1e6)) == (launches, megabytes)
    assert not report.unfused and not any(kernel.spill_bytes for kernel in report.kernels)


def test_the_table_is_not_copied_to_local_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FUSER_CACHE_DIR", str(tmp_path / "cache"))
    torch_fuser.explain(lambda xs: torch._foreach_erf_(xs), tensors("meta"), gpu="sm_90")
    (code,) = disassemble(tmp_path / "cache")
    assert "LDG.E.128" in code and "STG.E.128" in code
    assert not re.search(r"\b(LDL|STL)\b", code)


def lion_with_master_weights(weights, masters, momenta, gradients, rate):
    wide = [gradient.float() for gradient in gradients]
    signs = [update.sign() for update in torch._foreach_lerp(momenta, wide, 0.1)]
    torch._foreach_sub_(masters, torch._foreach_mul(signs, rate))
    torch._foreach_lerp_(momenta, wide, 0.01)
    torch._foreach_copy_(weights, masters)
    torch._foreach_zero_(gradients)


def test_a_users_optimizer_with_mixed_dtypes(device):
    weights, gradients = (tensors(device, dtype=torch.bfloat16) for _ in range(2))
    inputs = weights, tensors(device), tensors(device), gradients, torch.rand((), device=device)
    eager = tree_map_only(torch.Tensor, torch.clone, inputs)
    lion_with_master_weights(*eager)
    with assert_fused(launches=1):
        compiled(lion_with_master_weights)(*inputs)
    torch.testing.assert_close(inputs, eager)


def test_each_dtype_of_a_list_has_its_launch(device):
    def average(averages, weights):
        torch._foreach_lerp_(averages, weights, 0.01)

    def mixed():
        return [x for pair in zip(tensors(device), tensors(device, dtype=torch.half)) for x in pair]

    assert_updates_like_eager(average, mixed(), mixed(), launches=2)


def test_each_item_waits_for_its_own_norms(device):
    def lars(weights, gradients):
        ratios = torch._foreach_div(torch._foreach_norm(weights), torch._foreach_norm(gradients))
        torch._foreach_sub_(weights, torch._foreach_mul(gradients, ratios), alpha=0.1)
        return ratios

    assert_updates_like_eager(lars, tensors(device, SHAPES), tensors(device, SHAPES), launches=3)


def test_totals_of_every_kind(device):
    def totals(values):
        halves = torch._foreach_mul(values, 0.5)
        means = torch.stack([half.mean() for half in halves][::-1])
        return halves, means, torch._foreach_norm(values, torch.inf), torch._foreach_norm(values, 1)

    assert_updates_like_eager(totals, tensors(device, SHAPES), launches=3)


def test_each_item_may_have_its_own_number(device):
    def decay(values):
        return torch._foreach_add(torch._foreach_mul(values, [0.5, 2.0, -1.5, 0.25]), 1.0)

    assert_updates_like_eager(decay, tensors(device), launches=1)


def test_each_item_may_have_its_own_scalar_on_the_host():
    def adagrad(weights, steps):
        torch._foreach_mul_(weights, [1 / (1 + step) for step in steps])

    report = torch_fuser.explain(adagrad, tensors("meta"), tensors("cpu", [()] * 4), gpu="sm_90")
    (kernel,) = (each for each in report.kernels if each.scheduler == "list")
    assert "item.a0" in kernel.source and not report.unfused


def triple(values):
    torch._foreach_mul_(values, 3.0)
    return torch._foreach_neg(values)


def test_layouts(device):
    values = [torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)]
    values += [torch.randn(6, 5, device=device).T, *tensors(device)]
    assert_updates_like_eager(triple, values, launches=1)


def test_items_of_a_flat_buffer_need_not_be_aligned(device):
    flat = torch.randn(40, device=device)
    expected = flat * 3
    with assert_fused(launches=2):
        results = compiled(triple)(list(flat.split([8, 5, 9, 2, 16])))
    torch.testing.assert_close((flat, torch.cat(results)), (expected, -expected))


def test_items_that_do_not_fit_take_ordinary_kernels(device):
    def inputs():
        odd = [torch.randn(4, 6, device=device)[:, ::2], torch.randn((), device=device)]
        return [*odd, torch.randn(0, device=device), *tensors(device)]

    assert schedulers(triple, inputs()).count("list") == 1
    assert_updates_like_eager(triple, inputs())


def test_items_that_read_each_other_see_the_old_values(device):
    def rotate(values):
        old = torch._foreach_mul(values[1:] + values[:1], 2.0)
        kept = values[0].flip(0)
        torch._foreach_add_(values, old)
        return kept

    assert_updates_like_eager(rotate, tensors(device, [(9,)] * 5))


def test_a_swap_loads_before_it_stores(device):
    def swap(first, second):
        old = torch._foreach_mul(first, 1.0)
        torch._foreach_copy_(first, second)
        torch._foreach_copy_(second, old)

    assert_updates_like_eager(swap, tensors(device, SHAPES), tensors(device, SHAPES), launches=1)


def test_a_list_keeps_its_place_among_side_effects(device):
    seen = []

    @torch.library.custom_op("test_lists::halve", mutates_args=["x"])
    def halve(x: torch.Tensor) -> None:
        seen.append(x.clone())
        x.mul_(0.5)

    def step(values):
        torch._foreach_add_(values, 1.0)
        halve(values[2])
        torch._foreach_mul_(values, values)

    assert_updates_like_eager(step, tensors(device), unfused=["halve"])
    torch.testing.assert_close(seen[-1], seen[-2])


def test_gradients_flow_through_a_list(device):
    def squares(*values):
        return torch._foreach_mul(torch._foreach_sigmoid(values), values)

    inputs = [x.requires_grad_() for x in tensors(device)]
    assert_like_eager(squares, inputs)
    assert schedulers(squares, *inputs) == ["list", "list"]


def test_symbolic_sizes_and_the_check(device):
    for shapes in ([(3,), (4,), (5, 6), (7,)], [(9,), (11,), (2, 12), (13,)]):
        inputs, settings = tensors(device, shapes), {"dynamic": True, "options": {"check": True}}
        assert_updates_like_eager(clip_gradients, *inputs, launches=4, **settings)


def test_lists_can_be_turned_off(device, monkeypatch):
    monkeypatch.setenv("TORCH_FUSER_DISABLE", "lists")
    assert "list" not in schedulers(triple, tensors(device))


@pytest.mark.parametrize("overflows", [False, True])
def test_unscaling(overflows, device):
    def unscale(gradients, found, inverse_scale):
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, inverse_scale)

    gradients = tensors(device, SHAPES)
    gradients[-1][-1, -1] = torch.nan if overflows else 1
    inputs = gradients, torch.zeros(1, device=device), torch.full((1,), 0.25, device=device)
    eager = tree_map_only(torch.Tensor, torch.clone, inputs)
    unscale(*eager)
    with assert_fused(launches=3):
        compiled(unscale)(*inputs)
    torch.testing.assert_close(inputs, eager, equal_nan=True)
    assert inputs[1].item() == overflows


STEPS = [
    "{a} = torch._foreach_add({b}, {c}, alpha=0.5)",
    "{a} = [x.tanh() for x in {b}]",
    "{a} = [x.tanh() for x in {b}[:2]] + list({c}[2:])",
    "torch._foreach_lerp_({a}, {b}, 0.25)",
    "torch._foreach_mul_({a}, [0.5, -1.0, 0.75, 0.25, 1.5])",
    "torch._foreach_copy_({a}, torch._foreach_neg({b}))",
    "torch._foreach_add_({a}, torch._foreach_sin({b}[1:] + {b}[:1]))",
    "torch._foreach_zero_({a})",
    "torch._foreach_div_({a}, torch._foreach_add(torch._foreach_norm({b}), 1.0))",
    "torch._foreach_div_({a}, torch.stack(torch._foreach_norm({b}, 1)).mean() + 1)",
    "torch._foreach_add_({a}, {b}[1].mean(), alpha=0.5)",
    "{a}[2][1:].add_(1)",
    "kept.append({a}[3].cumsum(0))",
    "kept.extend(torch._foreach_abs({a}))",
]


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 60))]
)
def test_random_chains(seed, device):
    chooser, namespace = random.Random(seed), {"torch": torch}
    lines = [
        chooser.choice(STEPS).format(**{name: chooser.choice("pqr") for name in "abc"})
        for _ in range(7)
    ]
    lines = ["def chain(p, q, r):", "kept = []", "torch._foreach_mul_(p, q)", *lines, "return kept"]
    exec("\n    ".join(lines), namespace)
    assert_updates_like_eager(namespace["chain"], *(tensors(device, [(6,)] * 5) for _ in range(3)))


OPTIMIZERS = {
    "SGD": ({"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}, 1),
    "Adam": ({"amsgrad": True}, 2),
    "AdamW": ({}, 2),
    "RMSprop": ({"centered": True, "momentum": 0.5}, 2),
    "Adagrad": ({"lr_decay": 0.01}, 2),
    "Adafactor": ({"eps": (1e-7, 1e-3)}, None),
}


def optimizer_for(name, device):
    torch.manual_seed(0)
    weights = [x.requires_grad_() for x in tensors(device, [(3,), (7,), (5, 12), (2, 3, 4)])]
    optimizer = getattr(torch.optim, name)(weights, lr=0.01, foreach=True, **OPTIMIZERS[name][0])
    return weights, optimizer


def loss_of(weights):
    return sum(((weight - torch.randn_like(weight)) ** 2).sum() for weight in weights)


@pytest.mark.parametrize(
    "name",
    [
        n if n in ("AdamW", "Adagrad") else pytest.param(n, marks=pytest.mark.slow)
        for n in OPTIMIZERS
    ],
)
def test_optimizers_follow_eager_for_a_hundred_steps(name, device):
    def train(wrap):
        weights, optimizer = optimizer_for(name, device)
        step = wrap(optimizer.step)
        for _ in range(100):
            optimizer.zero_grad()
            loss_of(weights).backward()
            before = torch_fuser.stats().launches
            step()
        return weights, torch_fuser.stats().launches - before

    # Adafactor calls item() on each tensor, where Dynamo would otherwise give up.
    is_factored = name == "Adafactor"
    with (
        torch._dynamo.config.patch(capture_scalar_outputs=is_factored),
        assert_fused(unfused=["matmul"] * is_factored),
    ):
        weights, launches = train(lambda step: torch.compile(step, backend="fuser"))
    assert OPTIMIZERS[name][1] in (launches, None)
    torch.testing.assert_close(weights, train(lambda step: step)[0], rtol=1e-4, atol=1e-5)


def test_a_learning_rate_that_changes_compiles_nothing_more(device):
    def train(wrap):
        weights, optimizer = optimizer_for("SGD", device)
        optimizer.param_groups[0]["lr"] = torch.tensor(0.01)
        schedule, step = (
            torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
            wrap(optimizer.step),
        )
        for index in range(6):
            optimizer.zero_grad()
            loss_of(weights).backward()
            with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
                step()
            schedule.step()
        return weights

    with assert_fused():
        weights = train(lambda step: torch.compile(step, backend="fuser"))
    torch.testing.assert_close(weights, train(lambda step: step))


def test_a_step_that_the_scaler_skips_changes_nothing(device):
    weights, optimizer = optimizer_for("AdamW", device)
    optimizer.step = torch.compile(optimizer.step, backend="fuser")
    scaler = torch.amp.GradScaler(device)

    def state_after(factor):
        optimizer.zero_grad()
        scaler.scale(loss_of(weights) + weights[1][3] * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        state = weights, list(optimizer.state.values())
        return tree_map_only(torch.Tensor, torch.clone, state)

    with assert_fused(launches=2):
        first = state_after(1.0)
    with assert_fused(launches=0):
        torch.testing.assert_close(state_after(torch.inf), first, rtol=0, atol=0)
    with assert_fused(launches=2):
        assert [each["step"] for each in state_after(1.0)[1]] == [2] * 4


class TestTheOp:
    PROGRAM = (
        "fuser 1\n%x = written tensor\n%y = tensor\n%z = aten.add.Tensor(%x, %y)\nwrite %x = %z"
    )

    def run(self, written, others, items=2, stacked=()):
        return torch.ops.fuser._run_each(
            self.PROGRAM, written, others, [], items=items, stacked=stacked
        )

    def test_items_that_share_memory_run_in_turn(self, device):
        x, y = torch.ones(5, device=device), torch.ones(5, device=device)
        with assert_fused(launches=2):
            self.run([x, y], [y, x])
        assert (x[0].item(), y[0].item()) == (2, 3)

    def test_errors(self, device):
        x = tensors(device, [(3,)] * 4)
        with pytest.raises(RuntimeError, match="3 operands cannot be divided among 2 items"):
            self.run(x[:3], x[2:])
        with pytest.raises(RuntimeError, match="cannot be divided among 0 items"):
            self.run([], [], items=0)
        with pytest.raises(RuntimeError, match=re.escape("has 0 results, but `stacked` has 1")):
            self.run(x[:2], x[2:], stacked=[True])
