"""Tensor parallelism with DTensor, and the order of collectives: two ranks with gloo, or NCCL."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from compiling import compiled
from helpers import DEVICE, assert_fused, run_python
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel
from torch.fx.experimental.proxy_tensor import make_fx

from torch_fuser._fx.graph.buffers import is_collective, is_wait
from torch_fuser._fx.pipeline import fuse_graph, rewrite
from torch_fuser._options import Options

RANKS = min(2, torch.cuda.device_count()) if DEVICE == "cuda" else 2
WIDTH, HEAD = 16, 4
COLLECTIVES = ["all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "wait_tensor"]
EXTERN = ["matmul", "attention", *COLLECTIVES]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.attention, self.mlp = Attention(), Mlp()

    def forward(self, x, cache=None, position=None):
        x = x + self.attention(self.first_norm(x), cache, position)
        return x + self.mlp(self.second_norm(x))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x, cache, position):
        q, k, v = (f(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        if cache is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            k, v = (part.index_copy_(2, position, new) for part, new in zip(cache, (k, v)))
            mask = torch.arange(k.size(2), device=x.device) <= position[:, None]
            y = F.scaled_dot_product_attention(q, k, v, mask)
        return self.out(y.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def parallelized(block, mesh, shards_sequence=False):
    between = Shard(1) if shards_sequence else Replicate()
    columns = ["attention.q", "attention.k", "attention.v", "mlp.gate", "mlp.up"]
    plan = {name: parallel.ColwiseParallel() for name in columns}
    for name in ("attention.out", "mlp.down"):
        plan[name] = parallel.RowwiseParallel(output_layouts=between)
    if shards_sequence:
        plan |= {name: parallel.SequenceParallel() for name in ("first_norm", "second_norm")}
        for name, others in (("attention", (None, None)), ("mlp", ())):
            plan[name] = parallel.PrepareModuleInput(
                input_layouts=(between, *others), desired_input_layouts=(Replicate(), *others)
            )
    return parallel.parallelize_module(copy.deepcopy(block), mesh, plan)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(model, eager):
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad, atol=1e-4, rtol=1e-4)


def training(mesh, shards_sequence=False):
    eager, x = Block().to(DEVICE), torch.randn(2, 4, WIDTH, device=DEVICE, requires_grad=True)
    model = parallelized(eager, mesh, shards_sequence)

    def ours(tensor):
        return tensor.chunk(RANKS, 1)[mesh.get_local_rank()] if shards_sequence else tensor

    part, expected = ours(x).detach().contiguous().requires_grad_(), eager(x)
    expected.square().sum().backward()
    with assert_fused(unfused=EXTERN):
        y = compiled(model)(part)
    with assert_fused(unfused=EXTERN):
        y.square().sum().backward()
    torch.testing.assert_close((y, part.grad), (ours(expected), ours(x.grad)))
    assert_same_gradients(model, eager)


def sequence_parallel(mesh):
    training(mesh, shards_sequence=True)


@torch.no_grad()
def decoding(mesh):
    eager, x = Block().to(DEVICE), torch.randn(2, 3, WIDTH, device=DEVICE)
    step, expected = compiled(parallelized(eager, mesh)), eager(x)
    cache = [torch.zeros(2, WIDTH // HEAD // RANKS, 4, HEAD, device=DEVICE) for _ in "kv"]
    for at in range(3):
        with assert_fused(unfused=EXTERN):
            y = step(x[:, [at]], cache, torch.tensor([at], device=DEVICE))
        torch.testing.assert_close(y, expected[:, [at]])


def beside_fsdp(_):
    """Two ranks fill only one axis of the mesh, so each axis has them in turn."""
    from torch.distributed.fsdp import fully_shard

    for shape in ((1, RANKS), (RANKS, 1)):
        mesh = dist.init_device_mesh(DEVICE, shape, mesh_dim_names=("data", "tensor"))
        eager, batches = Block().to(DEVICE), torch.randn(shape[0], 2, 4, WIDTH, device=DEVICE)
        model = parallelized(eager, mesh["tensor"])
        model.compile(backend="fuser")
        fully_shard(model, mesh=mesh["data"])
        eager(batches.flatten(0, 1)).square().mean().backward()
        with assert_fused(unfused=EXTERN):
            model(batches[mesh["data"].get_local_rank()]).square().mean().backward()
        assert_same_gradients(model, eager)


def optimizer(mesh):
    eager, x = Mlp().to(DEVICE), torch.randn(4, WIDTH, device=DEVICE)
    plan = {"gate": parallel.ColwiseParallel(), "up": parallel.ColwiseParallel()}
    plan["down"] = parallel.RowwiseParallel()
    model = parallel.parallelize_module(copy.deepcopy(eager), mesh, plan)
    optimizers = [torch.optim.AdamW(each.parameters(), 0.1) for each in (model, eager)]
    for each in (model, eager):
        each(x).square().sum().backward()
    with assert_fused(unfused=EXTERN):
        torch.compile(optimizers[0].step, backend="fuser")()
    optimizers[1].step()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(whole(ours), theirs)


def uneven_shards(mesh):
    """DTensors in and out, whose shards differ in size, and one of them is empty."""

    def function(x, row):
        y = (x.sin() * 2).redistribute(mesh, [Shard(1)])
        return y.softmax(0) + row.exp().sum()

    tensors = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((5, 3), (1, 3))]
    shards = [distribute_tensor(x.detach(), mesh, [Shard(0)]).requires_grad_() for x in tensors]
    expected = (tensors[0].sin() * 2).softmax(0) + tensors[1].exp().sum()
    expected.square().sum().backward()
    with assert_fused(unfused=[*EXTERN, "shard_dim_alltoall"]):
        y = compiled(function)(*shards).full_tensor()
        y.square().sum().backward()
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close([whole(x.grad) for x in shards], [x.grad for x in tensors])


def overlap(mesh):
    def function(x, weight):
        total = collectives.all_reduce(x.sin(), "sum", mesh)
        gathered = collectives.all_gather_tensor(x.cos(), 0, mesh)
        y = (x @ weight).relu() @ weight
        x.mul_(2)
        return total.t() @ y + gathered.sum()

    x, weight = torch.randn(4, 4, device=DEVICE) + dist.get_rank(), torch.randn(4, 4, device=DEVICE)
    with assert_fused(unfused=EXTERN):
        actual = compiled(function)(x.clone(), weight)
    torch.testing.assert_close(actual, function(x.clone(), weight), atol=1e-4, rtol=1e-4)


def run_ranks(folder, *cases):
    def launch(rank):
        names = (case.__name__ for case in cases)
        return run_python(__file__, rank, folder / "store", *names, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(RANKS) as pool:
        return [printed.split() for printed in pool.map(launch, range(RANKS))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases",
    [(training, decoding, overlap), (sequence_parallel, beside_fsdp, optimizer, uneven_shards)],
    ids=["plain", "combined"],
)
def test_ranks_match_the_whole_model_in_eager(tmp_path, cases):
    assert run_ranks(tmp_path, *cases) == [[case.__name__ for case in cases]] * RANKS


c10d = torch.ops._c10d_functional


def start(x):
    """As a functional collective is traced: with its wait at once."""
    return c10d.wait_tensor(c10d.all_reduce(x, "sum", "group"))


def steps_of(function):
    """The calls of the fused graph, in order. Nothing runs, so no process group is needed."""
    inputs = [torch.empty(4, 4, device=DEVICE) for _ in range(2)]
    module = make_fx(function, tracing_mode="fake")(*inputs)
    rewrite(module, Options())
    nodes = fuse_graph(module, Options()).graph.nodes
    names = {"mm": "mm", "run": "fused", "run_": "write"}
    steps = (
        "wait" if is_wait(n) else "start" if is_collective(n) else names.get(name)
        for n in nodes
        for name in [getattr(n.target, "__name__", "").partition(".")[0]]
    )
    return " ".join(filter(None, steps))


def hidden_by_matmuls(x, w):
    total = start(x).t()
    return ((x @ w).relu() @ w).tanh() + total


def two_in_flight(x, w):
    first, second = start(x), start(w)
    return (x @ w + first) @ w + second


def only_pointwise_work(x, w):
    total = start(x)
    return w.tanh() + total


def waited_for_by_hand(x, w):
    total, y = start(x), w.tanh()
    return c10d.wait_tensor(total) @ y


def read_without_the_waits_result(x, w):
    total = c10d.all_reduce(x, "sum", "group")
    c10d.wait_tensor(total)
    return (x @ w) @ total @ w


def written_operand(x, w):
    total = start(x)
    x.copy_(w)
    return total + w @ w


def equal_and_unused(x, w):
    start(x), start(x)
    return x @ w


def many(x, w):
    return [start(x) for _ in range(6)], x @ w


ORDERS = {
    hidden_by_matmuls: "start mm fused mm wait fused",
    two_in_flight: "start start mm wait fused mm wait fused",
    only_pointwise_work: "start wait fused",
    waited_for_by_hand: "start fused wait wait mm",
    read_without_the_waits_result: "start mm wait mm mm",
    written_operand: "start wait write mm fused",
    equal_and_unused: "start start mm wait wait",
    many: "start start start start wait start wait start mm wait wait wait wait",
}


@pytest.mark.parametrize("function", ORDERS, ids=lambda function: function.__name__)
def test_collectives_keep_their_order_and_waits_come_late(function):
    assert steps_of(function) == ORDERS[function]


def run_rank(rank, store, names):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=RANKS)
    mesh = dist.init_device_mesh(DEVICE, (RANKS,))
    for name in names:
        torch.manual_seed(0)
        torch._dynamo.reset()
        globals()[name](mesh)
        print(name)
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
