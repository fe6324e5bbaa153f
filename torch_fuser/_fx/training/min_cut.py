"""The cheapest set of values that separates two parts of a graph."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

Item = TypeVar("Item", bound=Hashable)
_SINK = "sink"


def cheapest_cut(
    costs: Mapping[Item, float],
    producers: Callable[[Item], Iterable[Item]],
    needed: Iterable[Item],
) -> list[Item]:
    """The cheapest items that break every path to `needed` from an item without producers.

    Of equally cheap sets, it is the one nearest to `needed`. The flow runs backwards, from one
    needed item at a time, and a path ends at the nearest source. So each search stays local, which
    a general solver's would not.
    """
    # Each item is an edge (item, 0) -> (item, 1), with its cost as the capacity.
    capacity: dict[Any, dict[Any, float]] = defaultdict(dict)

    def connect(tail: Any, head: Any, amount: float) -> None:
        capacity[tail][head] = amount
        capacity[head].setdefault(tail, 0)

    for item, cost in costs.items():
        connect((item, 0), (item, 1), cost)
        heads: list[Any] = [(producer, 0) for producer in producers(item)]
        for head in heads or [_SINK]:
            connect((item, 1), head, math.inf)

    # No later path leaves what a failed search has reached, so none needs to enter it.
    exhausted: set[Any] = set()
    for item in needed:
        while (item, 0) not in exhausted:
            parents = _search(capacity, (item, 0), exhausted)
            if _SINK in parents:
                _augment(capacity, parents)
            else:
                exhausted.update(parents)
    return [item for item in costs if (item, 0) in exhausted and (item, 1) not in exhausted]


def _search(capacity: dict[Any, dict[Any, float]], start: Any, skipped: set[Any]) -> dict[Any, Any]:
    parents, queue = {start: None}, deque([start])
    while queue and _SINK not in parents:
        tail = queue.popleft()
        for head, amount in capacity[tail].items():
            if amount > 0 and head not in parents and head not in skipped:
                parents[head] = tail
                queue.append(head)
    return parents


def _augment(capacity: dict[Any, dict[Any, float]], parents: dict[Any, Any]) -> None:
    path, head = [], _SINK
    while parents[head] is not None:
        path.append((parents[head], head))
        head = parents[head]
    amount = min(capacity[tail][head] for tail, head in path)
    if amount == math.inf:
        raise ValueError("no cut has a finite cost")
    for tail, head in path:
        capacity[tail][head] -= amount
        capacity[head][tail] += amount
