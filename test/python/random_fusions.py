"""A random fusion with a random schedule, from a seed, beside the same ops in PyTorch."""

import contextlib
import math
import random

import torch
import torch.nn.functional as F

from torch_fuser import Fusion

MOST_ELEMENTS = 400
GRAPHS = ["almost_exact", "almost_exact_split", "broadcast", "permissive"]
HARDWARE = ["block_x", "block_y", "cluster", "thread_x", "thread_x", "thread_y"]


class Case:
    """All values are small whole numbers, so any order of summation gives PyTorch's bits."""

    def __init__(self, seed, device):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.device = device
        self.dtype = self.random.choice([torch.float32, torch.float32, torch.int16, torch.int64])
        while True:
            self.fusion = Fusion()
            self.inputs, self.expected = [], []
            self.values = []  # each is (the fusion's tensor, PyTorch's)
            self.define()
            try:
                self.schedule()
                return
            except ValueError as error:
                if "bytes" not in str(error):  # anything but a lack of memory is a finding
                    raise

    def chance(self, probability):
        return self.random.random() < probability

    # ---- The fusion

    def define(self):
        rank = self.random.randint(1, 3)
        self.values.append(self.input(self.random.choices([1, 2, 3, 4, 4, 5, 6, 8], k=rank)))
        ops = [self.reshape, self.combine] * 2
        ops += [self.broadcast, self.slice, self.pad, self.cat, self.reduce, self.permute]
        for _ in range(self.random.randint(1, 6)):
            value = self.values[-1] if self.chance(0.8) else self.random.choice(self.values)
            result = self.random.choice(ops if value[1].dim() else [self.broadcast])(value)
            if result[1].numel() <= MOST_ELEMENTS and result[1].dim() <= 4:
                self.values.append(result)
        for ours, theirs in [self.values[-1], *(v for v in self.values if self.chance(0.1))]:
            self.fusion.output(ours)
            self.expected.append(theirs)

    def input(self, shape):
        spare = int(self.chance(0.2) and len(shape) > 0)  # a misaligned view with gaps
        data = torch.randint(-99, 100, [size + spare for size in shape], generator=self.generator)
        data = data.to(self.device, self.dtype)[(slice(spare, None),) * len(shape)]
        self.inputs.append(data)
        return self.fusion.input(data), data

    def axis(self, value):
        return self.random.randrange(value[1].dim())

    @staticmethod
    def both(value, op):
        return op(value[0]), op(value[1])

    def reshape(self, value):
        rest, shape = value[1].numel(), []
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([d for d in range(1, rest + 1) if rest % d == 0]))
            rest //= shape[-1]
        shape.insert(self.random.randint(0, len(shape)), rest)
        return self.both(value, lambda x: x.reshape(shape))

    def permute(self, value):
        order = self.random.sample(range(value[1].dim()), value[1].dim())
        return self.both(value, lambda x: x.permute(order))

    def broadcast(self, value):
        axis = self.random.randint(0, value[1].dim())
        value = self.both(value, lambda x: x[(slice(None),) * axis + (None,)])
        shape = list(value[1].shape)
        shape[axis] = self.random.randint(2, 5)
        if self.chance(0.3):
            return self.both(value, lambda x: x.expand(shape))
        return self.combine(value, self.input(shape))

    def combine(self, value, other=None):
        def fits(candidate):
            sizes = zip(reversed(candidate[1].shape), reversed(value[1].shape))
            return candidate is not value and all(a == b or 1 in (a, b) for a, b in sizes)

        earlier = list(filter(fits, self.values))
        if other is None and earlier and self.chance(0.7):
            other = self.random.choice(earlier)
        if other is None:
            shape = [1 if self.chance(0.3) else size for size in value[1].shape]
            other = self.both(self.input(shape[self.axis(value) :]), lambda x: -x)
        return value[0] - other[0], value[1] - other[1]

    def slice(self, value):
        axis = self.axis(value)
        if self.chance(0.2):
            return self.both(value, lambda x: x.flip(axis))
        start = self.random.randrange(value[1].shape[axis])
        stop = self.random.randint(start + 1, value[1].shape[axis])
        key = (slice(None),) * axis + (slice(start, stop, self.random.choice([1, 1, 2, 3])),)
        return self.both(value, lambda x: x[key])

    def pad(self, value):
        axis = self.axis(value)
        least = -1 if value[1].shape[axis] > 2 else 0
        widths = [0, 0] * (value[1].dim() - 1 - axis)
        widths += [self.random.randint(least, 3), self.random.randint(least, 3)]
        filler = self.random.choice([0, 7])
        return value[0].pad(widths, filler), F.pad(value[1], widths, value=filler)

    def cat(self, value):
        axis = self.axis(value)
        shape = list(value[1].shape)
        shape[axis] = self.random.randint(1, 4)
        parts = [value, self.input(shape) if self.chance(0.5) else self.both(value, lambda x: -x)]
        self.random.shuffle(parts)
        ours, theirs = zip(*parts)
        return self.fusion.cat(ours, axis), torch.cat(theirs, axis)

    def reduce(self, value):
        axes = sorted(
            {self.axis(value), self.axis(value)} if self.chance(0.3) else {self.axis(value)}
        )
        name, keepdim = self.random.choice(["sum", "sum", "amax"]), self.chance(0.6)
        return self.both(value, lambda x: getattr(x, name)(axes, keepdim))

    # ---- The schedule

    def schedule(self):
        fusion = self.fusion
        for ours, _ in self.values:
            if self.chance(0.25):
                ours.cache(self.random.choice(["registers", "shared", "shared"]))
        if self.chance(0.2):
            self.add_extra_id()
        self.random.choice([self.follow_reference] * 2 + [self.in_lockstep, self.each_alone])()
        for tensor in fusion.tensors:
            if tensor.loop and self.chance(0.15):
                tensor.parallelize(-1, self.random.choice(["vectorize", "vectorize", "unroll"]))
        fusion.inline_most()
        self.went_too_far = self.is_refused()
        for tensor in fusion.tensors if self.went_too_far else ():
            tensor.inline_at(0)
        fusion.source()  # so far it is valid by construction

        # The rest may not be. What is refused is taken back, and what is accepted must be right.
        for tensor in fusion.tensors:
            if (position := tensor.inline_position) and self.chance(0.2):
                tensor.inline_at(self.random.randrange(position))
                if self.is_refused():
                    tensor.inline_at(position)
        for _ in range(self.random.randint(0, 4)):
            self.try_parallel_type()

    def some_id(self):
        return self.random.choice(self.random.choice(self.fusion.graph().groups()))

    def add_extra_id(self):
        like = self.some_id()
        for tensor in self.fusion.tensors:
            if self.chance(0.7) and iterations(tensor) * like.extent <= 2 * MOST_ELEMENTS:
                tensor.set_loop_domain([*tensor.loop, tensor.extra_id(like)])

    def is_refused(self):
        try:
            self.fusion.source()
        except ValueError:
            return True
        return False

    def try_parallel_type(self):
        tensors = [tensor for tensor in self.fusion.tensors if tensor.loop]
        if not tensors:
            return
        kind = self.random.choice([*HARDWARE, "unswitch"])
        axis = self.random.randrange(len(self.random.choice(tensors).loop))
        if self.chance(0.4):
            tensors = [self.random.choice(tensors)]
        tensors = [t for t in tensors if axis < len(t.loop) and "@" not in repr(t.loop[axis])]
        for tensor in tensors:
            tensor.parallelize(axis, kind)
        if self.is_refused():
            for tensor in tensors:
                tensor.parallelize(axis, "serial")

    def transform(self, tensors, most):
        """The same steps for each of the tensors, which have equally many loops."""
        for _ in range(self.random.randint(1, most)):
            rank = len(tensors[0].loop)
            if rank == 0:
                return
            order = self.random.sample(range(rank), rank)
            if rank > 1 and self.chance(0.5):
                order[:2] = sorted(order[:2])
            kind = self.random.choice(["split"] * 4 + ["merge"] * 4 + ["reorder"] * 2 + ["swizzle"])
            factor, outer = self.random.choice([1, 2, 2, 3, 4, 4, 5, 8]), self.chance(0.3)
            swizzle = self.random.choice(["swizzle", "swizzle2d"])
            for tensor in tensors:
                # A merge of a reduced axis with another is refused, as are some swizzles.
                with contextlib.suppress(ValueError):
                    if kind == "split" and iterations(tensor) * factor <= 4 * MOST_ELEMENTS:
                        tensor.split(order[0], factor, outer=outer)
                    elif kind == "reorder":
                        tensor.reorder(*order)
                    elif kind != "split" and rank > 1:
                        getattr(tensor, swizzle if kind == "swizzle" else kind)(*order[:2])

    def follow_reference(self):
        tensors = self.fusion.tensors
        reference = max(self.random.choices(tensors, k=3), key=iterations)
        keep = self.chance(0.3)
        if keep:
            self.transform([self.random.choice(tensors)], 2)
        self.transform([reference], 5)
        kind = self.random.choice([None] * 3 + GRAPHS)
        graph = kind and self.fusion.graph(kind)
        for _ in range(6 if graph and self.chance(0.3) else 0):  # false claims must do no harm
            a, b = self.some_id(), self.some_id()
            if a.extent == b.extent:
                graph.map(a, b)
        for tensor in tensors:
            with contextlib.suppress(ValueError):  # a reduction that the reference cuts across
                self.fusion.schedule_loop_domains_like(
                    reference, [tensor], update_loop_domain_only=keep, graph=graph
                )

    def in_lockstep(self):
        """Broadcasts are merged with real axes, which calls for forwarding and promotion."""
        state = self.random.getstate()
        by_rank = {}
        for tensor in self.fusion.tensors:
            by_rank.setdefault(len(tensor.loop), []).append(tensor)
        flatten = self.chance(0.4)
        for tensors in by_rank.values():
            self.random.setstate(state)
            for tensor in tensors if flatten else ():
                with contextlib.suppress(ValueError):
                    while len(tensor.loop) > 1:
                        tensor.merge(0, 1)
            self.transform(tensors, 4)

    def each_alone(self):
        for tensor in self.fusion.tensors:
            if self.chance(0.3):
                with contextlib.suppress(ValueError):  # a slice's root is not its own to loop over
                    tensor.set_loop_domain(tensor.root)
            if self.chance(0.5):
                self.transform([tensor], 3)


def iterations(tensor):
    return math.prod(axis.extent for axis in tensor.loop)
