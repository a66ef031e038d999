"""The orders in which a workload's groups could pass through a pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

import networkx

from placesim.schedule.workload import Workload


class TopologicalOrders:
    """The topological orders of a workload's groups, in blocks of groups that need each other.

    What joins a backward pass to the forward one sets no order. Its own edges point against the
    stages, though some files list them in the forward sense, so both readings are tried.
    """

    def __init__(self, work: Workload, unit_of: Sequence[int]) -> None:
        readings = (False, True) if work.backward else (False,)
        condensed = max((_condense(work, unit_of, each) for each in readings), key=len)
        self.blocks = [sorted(condensed.nodes[n]["members"]) for n in range(len(condensed))]
        self.needs = [sorted(condensed.predecessors(n)) for n in range(len(condensed))]
        self.serves = [sorted(condensed.successors(n)) for n in range(len(condensed))]

    def steps(self) -> int:
        """Return the budget steps that drawing one order takes."""
        return 5 * len(self.blocks) + 2 * sum(map(len, self.needs))

    def in_task_order(self) -> list[list[int]]:
        """Return the order that is nearest to that of the tasks."""
        roots = sorted(range(len(self.blocks)), key=self.blocks.__getitem__)
        return [self.blocks[n] for n in _depth_first(roots, self.needs, None)]

    def draw(self, random: Random, stages: Sequence[int] = ()) -> list[list[int]]:
        """Draw a depth-first order from either end, which keeps each branch together.

        Given the `stages` of the groups, it keeps those, and varies which groups are at their
        edges.
        """
        is_from_start = random.random() < 0.5
        onward, back = (self.serves, self.needs) if is_from_start else (self.needs, self.serves)
        roots = list(range(len(self.blocks)))
        random.shuffle(roots)
        if not stages or random.random() < 0.5:
            roots.sort(key=lambda block: bool(back[block]))
        order = _depth_first(roots, onward, random)[:: -1 if is_from_start else 1]
        if stages:
            order.sort(key=lambda block: stages[self.blocks[block][0]])
        return [self.blocks[n] for n in order]


def _condense(work: Workload, unit_of: Sequence[int], in_task_order: bool) -> networkx.DiGraph[int]:
    graph: networkx.DiGraph[int] = networkx.DiGraph()
    graph.add_nodes_from(unit_of)
    for source, targets, _ in work.flows:
        is_backward = source in work.backward
        for target in (task for task in targets if (task in work.backward) == is_backward):
            ends = (source, target) if in_task_order or not is_backward else (target, source)
            graph.add_edge(unit_of[ends[0]], unit_of[ends[1]])
    return networkx.condensation(graph)


def _depth_first(roots: list[int], onward: list[list[int]], random: Random | None) -> list[int]:
    """Return the blocks in post-order: each comes after all that it leads on to."""
    order, seen, stack = [], set(), [(root, False) for root in reversed(roots)]
    while stack:
        block, is_done = stack.pop()
        if is_done:
            order.append(block)
        elif block not in seen:
            seen.add(block)
            others = [(each, False) for each in onward[block] if each not in seen]
            if random and len(others) > 1:
                random.shuffle(others)
            stack += [(block, True), *others]
    return order
