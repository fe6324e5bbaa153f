"""A program is a module's layers and its caller's habits. A seed draws both."""

import dataclasses
import random
from typing import NamedTuple

from program_fuzzing.layers import KINKED, SMOOTH

INPUTS = "x, z, weight, bias, scores, table, codes, target, state, previous, mean, variance, calls"

# What a caller may do, and how often it does. caller.py says what each means.
HABITS = {
    "bfloat16": 0.25,
    "autocast": 0.12,
    "default bfloat16": 0.12,
    "no_grad": 0.15,
    "inference_mode": 0.08,
    "several steps": 0.3,
    "growing batch": 0.04,
    "transposed input": 0.15,
    "one tensor twice": 0.08,
    "aliased inputs": 0.06,
    "inputs aliased later": 0.15,
    "edit results": 0.15,
    "edit inputs": 0.06,
    "edit state through data": 0.15,
    "hooks": 0.1,
    "retain_graph": 0.12,
    "contiguous saved tensors": 0.12,
    "transposed saved tensors": 0.08,
    "checkpoint": 0.06,
    "reentrant checkpoint": 0.04,
    "unused results": 0.25,
    "expanded gradients": 0.15,
    "batched gradients": 0.05,
    "compiled autograd": 0.03,
    "forward mode": 0.03,
    "no memory budget": 0.03,
}


class Layer(NamedTuple):
    text: str
    a: str
    b: str
    y: str

    def line(self):
        return self.text.format(**self._asdict(), out=f"{self.y}_out", twin=f"{self.y}_twin")

    def side_results(self):
        return [f"{self.y}_{name}" for name in ("out", "twin") if f"{{{name}}}" in self.text]


@dataclasses.dataclass(frozen=True)
class Program:
    layers: tuple[Layer, ...]
    returned: tuple[str, ...]
    habits: frozenset[str]

    def source(self):
        results = [*self.returned, *(name for it in self.layers for name in it.side_results())]
        lines = [layer.line() for layer in self.layers]
        body = ["masks = {}", *lines, f"return [{', '.join(results)}], masks"]
        return "\n    ".join([f"def module({INPUTS}):", *body]) + "\n"

    def __str__(self):
        return f"{self.source()}# The caller: {', '.join(sorted(self.habits)) or 'plain'}"

    def simpler(self):
        """Each program that lacks one habit, one result or one layer of this one."""
        for habit in sorted(self.habits):
            yield dataclasses.replace(self, habits=self.habits - {habit})
        for name in self.returned[1:]:
            yield dataclasses.replace(self, returned=tuple(r for r in self.returned if r != name))
        for gone in self.layers if len(self.layers) > 1 else ():
            names = {gone.y: gone.a}
            layers = (
                layer._replace(a=names.get(layer.a, layer.a), b=names.get(layer.b, layer.b))
                for layer in self.layers
                if layer is not gone
            )
            returned = tuple(names.get(name, name) for name in self.returned)
            yield Program(tuple(layers), returned, self.habits)


def generate(seed):
    draw = random.Random(seed)
    habits = frozenset(habit for habit, chance in HABITS.items() if draw.random() < chance)
    kinds = [*SMOOTH.values(), *[KINKED] * habits.isdisjoint({"bfloat16", "autocast"})]
    names, layers = ["z", "x"], []
    for number in range(draw.choice((1, 2, 2, 3, 4))):
        a = names[-1] if draw.random() < 0.8 else draw.choice(names)
        layers.append(Layer(draw.choice(draw.choice(kinds)), a, draw.choice(names), f"y{number}"))
        names.append(layers[-1].y)
    earlier = [name for name in names[2:-1] if draw.random() < 0.3]
    if "compiled autograd" in habits and draw.random() < 0.4:
        habits |= {"eager forward"}
    return Program(tuple(layers), (names[-1], *earlier), habits)
