"""A fused graph as plain data, from which its runner can be made without the graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule

from torch_fuser._fx.execute.inductor_ops import compile_inductor_ops
from torch_fuser._fx.execute.plans import Signature, plan_signatures, signature_of
from torch_fuser._fx.execute.regions import program_calls
from torch_fuser._fx.execute.runner import BoxedFunction, Steps, boxed, list_steps
from torch_fuser._options import Options


@dataclass
class Recipe:
    signatures: list[Signature]
    steps: Steps

    @staticmethod
    def of_graph(graph: Graph, owner: GraphModule, options: Options) -> "Recipe":
        signatures = list(dict.fromkeys(map(signature_of, program_calls(graph))))
        compile_inductor_ops(graph, owner)
        return Recipe(signatures, list_steps(graph, owner, options))

    def build(
        self, donates: bool = True, meanwhile: Callable[[], object] = lambda: None
    ) -> BoxedFunction:
        # A failure shows when the region is first called.
        plan_signatures(self.signatures, meanwhile=meanwhile)
        run: Any = boxed(self.steps.make_runner(donates).run)
        run.recipe = self
        return run


def recipe_of(run: BoxedFunction) -> Recipe | None:
    """None for a function that does more than its recipe says."""
    return getattr(run, "recipe", None)
