"""The verifier and the option "check" catch a pass that is wrong on purpose, and name it."""

import threading

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, random, results_and_gradients
from helpers import assert_fused
from torch.fx.experimental.proxy_tensor import make_fx

from torch_fuser._fx import pipeline
from torch_fuser._fx.graph import buffers
from torch_fuser._fx.graph.contract import Pass
from torch_fuser._fx.graph.rewrite import copy_in_order
from torch_fuser._fx.patches.dispatch import our_formulas
from torch_fuser._fx.trace import fake_like, new_fake_mode, trace

aten = torch.ops.aten


def find(rewriter, target):
    return rewriter.graph.find_nodes(op="call_function", target=target)


def change_a_dtype(rewriter):
    (old,) = find(rewriter, aten.tanh.default)
    old.replace_all_uses_with(rewriter.call(old, lambda x: x.double().tanh(), old.args[0]))


def turn_a_result(rewriter):
    output = rewriter.graph.output_node()
    old = output.args[0][0]
    output.replace_input_with(old, rewriter.call(output, copy_in_order, old, [1, 0]))


def turn_an_extern_operand(rewriter):
    (product,) = find(rewriter, aten.mm.default)
    product.update_arg(0, rewriter.call(product, copy_in_order, product.args[0], [1, 0]))


def merge_two_results(rewriter):
    first, second = find(rewriter, aten.cos.default)
    second.replace_all_uses_with(first)


def drop_a_write(rewriter):
    (write,) = find(rewriter, aten.copy_.default)
    rewriter.graph.erase_node(write)


def use_before_definition(rewriter):
    find(rewriter, aten.tanh.default)[0].prepend(find(rewriter, aten.mm.default)[0])


def read_the_default_dtype(rewriter):
    (old,) = find(rewriter, aten.tanh.default)
    rewriter.call(old, lambda x: x * (torch.arange(4, device=x.device) / 3), old.args[0])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (change_a_dtype, "after the pass change_a_dtype, mm"),
        (turn_a_result, r"turn_a_result changed result 0 from .*\[4, 1\] to .*\[1, 4\]"),
        (turn_an_extern_operand, "turn_an_extern_operand changed operand 0 of mm"),
        (merge_two_results, "merge_two_results changed the memory of result 1"),
        (drop_a_write, r"drop_a_write changed the access to input \d from a write to a read"),
        (use_before_definition, "use_before_definition left a malformed graph"),
        (read_the_default_dtype, "must name each dtype"),
    ],
)
def test_the_verifier_names_a_pass_that_breaks_the_contract(fault, message, device, monkeypatch):
    def function(x, count):
        count.add_(1)
        y = x.tanh() @ x
        return y.cos(), y.cos()

    monkeypatch.setattr(pipeline, "REWRITES", [*pipeline.REWRITES, Pass(fault)])
    with pytest.raises(Exception, match=message):
        compiled(function)(*(torch.randn(4, 4, device=device) for _ in range(2)))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("grad", "target"), [(False, aten.sin.default), (True, aten.cos.default)])
def test_check_names_the_pass_that_changes_a_result(grad, target, dynamic, device, monkeypatch):
    def swap_a_function(rewriter):
        for node in find(rewriter, target):
            node.target = aten.tanh.default

    passes = [*pipeline.REWRITES[:6], Pass(swap_a_function), *pipeline.REWRITES[6:]]
    monkeypatch.setattr(pipeline, "REWRITES", passes)
    fused = compiled(lambda x: F.dropout(x.sin(), 0.2), options={"check": True}, dynamic=dynamic)
    with pytest.raises(RuntimeError, match=r"after the pass swap_a_function, result \d "):
        fused(random(4, 8, device=device, grad=grad))


def test_check_names_the_rewrite_of_masks(device, monkeypatch):
    def attend(q):
        mask = torch.ones(4, 4, dtype=torch.bool, device=device).triu()
        return F.scaled_dot_product_attention(q, q, q, mask) * 2

    monkeypatch.setattr("torch_fuser._fx.optimize.attention._classify", lambda *_: "causal")
    with pytest.raises(RuntimeError, match="after the pass simplify_masks, result 0"):
        compiled(attend, options={"check": True})(torch.randn(1, 2, 4, 8, device=device))


def test_check_accepts_right_passes_and_changes_nothing(device):
    def step(x, weight, bias, count):
        count.add_(1)
        hidden = F.batch_norm(F.linear(x, weight, bias), None, None, training=True)
        return F.cross_entropy(F.dropout(hidden.relu(), 0.1), torch.arange(16, device=device))

    shapes = (16, 8), (16, 8), (16,)
    inputs = [random(*shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    count, outcomes = torch.zeros((), device=device), []
    for check in (True, False):
        torch.manual_seed(0)
        with assert_fused(unfused=["matmul", "randint"]):
            fused = compiled(step, options={"check": check})
            outcomes.append(results_and_gradients(fused, [*inputs, count]))
    assert all(map(torch.equal, *outcomes))
    assert count == 2


def test_who_else_touches_a_buffer():
    def function(given, adopter):
        private, through_view, through_list, adopted, returned = (given + n for n in range(5))
        through_view.t().unsafe_split(1)[0].mul_(2)
        torch._foreach_add_([through_list[0]], 1)
        adopter.set_(adopted)
        return returned.max(0).values, returned[1:], private @ private

    graph = make_fx(function)(torch.ones(2, 2), torch.ones(2, 2)).graph
    sums = graph.find_nodes(op="call_function", target=aten.add.Tensor)
    assert [*map(buffers.is_written, sums)] == [False, True, True, False, False]
    assert [*map(buffers.is_kept, sums)] == [False, False, False, True, True]
    assert [*map(buffers.is_private, sums)] == [True, True, True, False, False]
    assert not any(map(buffers.is_input, sums))
    with graph.inserting_before(graph.output_node()):
        graph.call_function(print, (sums[0],))
    assert buffers.is_written(sums[0])
    assert not buffers.is_private(sums[0])


def test_upsampling_stays_whole_in_one_thread_only():
    def is_whole():
        with torch._dispatch.python.enable_python_dispatcher():
            traced = make_fx(lambda x: F.interpolate(x, scale_factor=3))(torch.ones(1, 1, 2))
        return "upsample" in traced.code

    others = []
    with our_formulas():
        mode = new_fake_mode()
        trace(lambda x: [x + 1], [fake_like(mode, torch.ones(2), "x", False)], mode)  # a nested use
        thread = threading.Thread(target=lambda: others.append(is_whole()))
        thread.start()
        thread.join()
        assert is_whole()
    assert others == [False]
    assert not is_whole()


FOREACH = {
    "norm": lambda pair: torch._foreach_norm(pair, float("inf"), torch.float64),
    "lerp": lambda pair: torch._foreach_lerp(pair, pair[::-1], [0.25, 0.75]),
    "addcdiv": lambda pair: torch._foreach_addcdiv(pair, pair, pair[::-1], [2.0, 3.0]),
    "clamp": lambda pair: torch._foreach_clamp_min(pair, pair[::-1]),
    "div": lambda pair: torch._foreach_div(pair, pair[0].sum()),
}


@pytest.mark.parametrize("name", FOREACH)
def test_each_form_of_a_list_op(name, device):
    inputs = [random(6, device=device, grad=False) for _ in range(2)]
    assert_like_eager(lambda *pair: FOREACH[name](list(pair)), inputs)
