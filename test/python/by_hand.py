"""What the tests of hand schedules share."""

import torch
from helpers import assert_fused

from torch_fuser import Fusion


class Trial(Fusion):
    """A fusion that makes up its inputs, and keeps them to compare with PyTorch."""

    def __init__(self, device):
        super().__init__()
        self.device = device
        self.examples = []

    def given(self, tensor):
        self.examples.append(tensor.to(self.device))
        return self.input(self.examples[-1])

    def random(self, *shape):
        return self.given(torch.randn(shape))

    def check(self, reference):
        with assert_fused(1):
            results = self.run(*self.examples)
        expected = reference(*self.examples)
        torch.testing.assert_close(results, expected if type(expected) is tuple else (expected,))


def extents(domain):
    return [axis.extent for axis in domain]


def loops_map(graph, first, *others):
    return all(
        len(other.loop) == len(first.loop) and all(map(graph.mapped, first.loop, other.loop))
        for other in others
    )
