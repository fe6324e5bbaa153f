"""DistributedDataParallel and FSDP2: two ranks with gloo, or one with NCCL. They share a cache."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from helpers import DEVICE, assert_fused, run_python
from torch import nn

RANKS = 1 if DEVICE == "cuda" else 2


def test_gradients_are_averaged_over_the_ranks(tmp_path):
    def launch(rank):
        return run_python(__file__, rank, tmp_path / "store", GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(RANKS) as pool:
        assert all("matches" in printed for printed in pool.map(launch, range(RANKS)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, x):
        return x + self.norm(self.linear(x)).tanh()


def replicated(model):
    return torch.compile(nn.parallel.DistributedDataParallel(model), backend="fuser")


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(DEVICE, (RANKS,))
    for block in model:
        block.compile(backend="fuser")
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def run_rank(rank, store):
    torch.manual_seed(0)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=RANKS)
    eager = nn.Sequential(Block(), Block()).to(DEVICE)
    batches = torch.randn(RANKS, 4, 16, device=DEVICE)
    models = {wrap: copy.deepcopy(eager) for wrap in (replicated, sharded)}
    eager(batches).square().mean().backward()
    for wrap, model in models.items():
        run = wrap(model)
        with assert_fused(unfused=["matmul"]):
            run(batches[rank]).square().mean().backward()
        for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
            gradient = ours.grad.full_tensor() if wrap is sharded else ours.grad
            torch.testing.assert_close(gradient, theirs.grad)
    dist.destroy_process_group()
    print("matches")


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
