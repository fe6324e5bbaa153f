"""Draws a case that is shaped like a layer's backward: tensors, factors and sums on the same axes.

Such values meet in one kernel far more often than those of the general generator.
"""

import contextlib

import torch

from fuzzing.case import Case, Input
from fuzzing.generator import EAGER_ERRORS, NAMES, Builder
from fuzzing.reference import NoReference


def generate_layer(seed, elements=1 << 14):
    b = Builder(seed, elements)
    b.names = list(NAMES[: b.choice([2, 3, 3, 4])])
    b.sizes, rank = b.draw_sizes({}), len(b.names)
    dtype, dynamic = b.choice([torch.float32, torch.bfloat16]), b.chance(0.3)
    orders = [tuple(b.random.sample(range(rank), rank)), None]
    sums = [b.random.sample(range(rank), b.random.randint(1, rank - 1)) for _ in range(2)]

    def tensor(lacks):
        dims = tuple(1 if axis in lacks else name for axis, name in enumerate(b.names))
        return b.add(Input(dims, dtype, orders[b.chance(0.1)], dynamic=dynamic))

    values = [tensor([]) for _ in range(b.choice([1, 2, 3]))]
    values += [tensor(b.choice(sums)) for _ in range(b.choice([1, 2, 3]))]
    inputs, unread = len(values), set()
    for _ in range(b.random.randint(4, 12)):
        x, y = b.choice(values[-3:] if b.chance(0.5) else values), b.choice(values)
        with contextlib.suppress(*EAGER_ERRORS, NoReference):
            if b.chance(0.3):
                op, axes = b.choice(["sum.dim_IntList"] * 4 + ["amax"]), sums[b.chance(0.25)]
                values.append(b.call(op, x, axes, True))
            elif b.chance(0.2):
                values.append(b.call(b.choice(["tanh", "sigmoid"]), x, rounds=True))
            else:
                values.append(b.call(b.choice(["add.Tensor", "sub.Tensor", "mul.Tensor"]), x, y))
                unread.discard(y.number)
            unread = unread - {x.number} | {values[-1].number}
    outputs = unread | {ref.number for ref in values[inputs:] if b.chance(0.1)} or {0}
    calls = (b.sizes, *(b.draw_sizes(b.sizes) for _ in range(b.choice([0, 0, 2]))))
    return Case(
        b.nodes, tuple(sorted(outputs)), None, calls, b.choice(["tiny", "H100"]), 3 * elements
    )
