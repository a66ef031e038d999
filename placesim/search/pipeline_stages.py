"""Contiguous pipelines: topological orders of tasks, and the best way to cut one into stages."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import inf, prod
from random import Random
from typing import Any

import networkx
import numpy

from placesim.schedule.workload import Assignment, Workload
from placesim.search.coarsening import device_kinds

_MOST_CUTS = 500
_MOST_STATES = 400


class StageSplitter:
    """A dynamic program over the places of the cuts, and the devices of each kind that are used.

    It takes a device's cheapest route for all its copies, so it is exact where they are alike.
    """

    def __init__(self, work: Workload) -> None:
        self.work = work
        kind, count = device_kinds(work), len(work.devices)
        self.pools = [[d for d in range(count) if kind[d] == first] for first in sorted(set(kind))]
        self.costs_ms = numpy.array(work.costs_ms)
        self.sizes = numpy.array(work.sizes, dtype=float)
        self.flow_sizes = numpy.array([flow.size for flow in work.flows], dtype=float)
        ends = [(n, task) for n, flow in enumerate(work.flows) for task in (flow[0], *flow[1])]
        self.end_flows, self.end_tasks = numpy.array(ends, dtype=int).reshape(-1, 2).T
        self.states: list[tuple[int, ...]] = self._states()

    def steps(self) -> float:
        """Return the budget steps that splitting one order takes."""
        cells = min(len(self.work.tasks), _MOST_CUTS) ** 2
        tables = len(self.states) * len(self.pools)
        return (
            500
            + 12 * tables
            + cells * (0.03 * len(self.pools) + 0.002 * tables)
            + len(self.end_flows)
        )

    def split(self, blocks: Sequence[Sequence[int]]) -> tuple[Assignment, list[int]] | None:
        """Return each task's device and stage, for ordered blocks, or None if no split fits."""
        places = numpy.empty(len(self.work.tasks), dtype=int)
        places[[task for block in blocks for task in block]] = numpy.repeat(
            numpy.arange(len(blocks)), [len(block) for block in blocks]
        )
        places = self._thin(places, len(blocks))
        loads = self._loads_ms(places, count := int(places.max()) + 1)
        best = {self.states[0]: numpy.array([0.0] + [inf] * count)}
        for state in self.states[1:]:
            ways = [
                numpy.maximum(best[before][:, None], loads[pool]).min(axis=0)
                for pool, before in self._before(state, best)
            ]
            best[state] = numpy.minimum.reduce(ways)
        if best[state := self.states[-1]][count] == inf:
            return None
        devices, stages = numpy.zeros(count, dtype=int), numpy.zeros(count, dtype=int)
        while count:
            _, start, pool, state = min(
                (worst.min(), int(worst.argmin()), pool, before)
                for pool, before in self._before(state, best)
                for worst in [numpy.maximum(best[before], loads[pool][:, count])]
            )
            devices[start:count], stages[start:count] = self.pools[pool][state[pool]], sum(state)
            count = start
        return devices[places].tolist(), stages[places].tolist()

    def _states(self) -> list[tuple[int, ...]]:
        """Return the counts of used devices by kind.

        If all mixes are too many, devices go in order.
        """
        if prod(len(pool) + 1 for pool in self.pools) <= _MOST_STATES:
            return list(product(*(range(len(pool) + 1) for pool in self.pools)))
        used = range(len(self.work.devices) + 1)
        return [tuple(sum(d < n for d in pool) for pool in self.pools) for n in used]

    def _before(self, state: tuple[int, ...], known: Any) -> list[tuple[int, tuple[int, ...]]]:
        fewer = ((at, (*state[:at], n - 1, *state[at + 1 :])) for at, n in enumerate(state))
        return [each for each in fewer if each[1] in known]

    def _thin(self, places: Any, count: int) -> Any:
        """Merge places until few cuts remain: in each stretch of like weight, that of least
        traffic.
        """
        if count <= _MOST_CUTS:
            return places
        first, last = self._spans(places)
        passing = numpy.cumsum(
            numpy.bincount(first, self.flow_sizes, count)
            - numpy.bincount(last, self.flow_sizes, count)
        )
        shares = (self.costs_ms.min(axis=1), self.sizes, numpy.ones(len(places)))
        weight = sum(each / (each.sum() or 1.0) for each in shares)
        ends = numpy.cumsum(numpy.bincount(places, weight, count))
        stretch = (ends * (_MOST_CUTS - 2) / ends[-1]).astype(int)
        ranked = numpy.lexsort((passing, stretch))
        is_cut = numpy.zeros(count, dtype=int)
        is_cut[ranked[numpy.unique(stretch[ranked], return_index=True)[1]]] = 1
        return (numpy.cumsum(is_cut) - is_cut)[places]

    def _spans(self, places: Any) -> tuple[Any, Any]:
        """Return the first and the last place of each flow's tasks."""
        starts = numpy.searchsorted(self.end_flows, numpy.arange(len(self.flow_sizes)))
        ends = places[self.end_tasks]
        return numpy.minimum.reduceat(ends, starts), numpy.maximum.reduceat(ends, starts)

    def _loads_ms(self, places: Any, count: int) -> list[Any]:
        """Return, by kind of device, the load of the stage from each place up to each other."""

        def between(values: Any) -> Any:
            sums = numpy.concatenate(([0.0], numpy.cumsum(numpy.bincount(places, values, count))))
            return sums[None, :] - sums[:, None]

        held, is_backwards = between(self.sizes), numpy.tri(count + 1, k=-1, dtype=bool)
        loads = []
        for device, *_ in self.pools:
            costs = self.costs_ms[:, device]
            load = between(numpy.where(costs < inf, costs, 0.0))
            load += self._crossing(places, count, self._transfers_ms(device))
            load[is_backwards | (held > self.work.room[device]) | (between(costs == inf) > 0)] = inf
            numpy.fill_diagonal(load, 0.0)
            loads.append(load)
        return loads

    def _transfers_ms(self, device: int) -> Any:
        routes = {route for at, route in enumerate(self.work.routes[device]) if at != device}
        transfers = [each.sender * (each[0] + self.flow_sizes * each[1]) for each in routes]
        return numpy.minimum.reduce(transfers or [0 * self.flow_sizes])

    def _crossing(self, places: Any, count: int, transfers_ms: Any) -> Any:
        """Return the transfer costs of the flows that have tasks both in and out of each stage.

        A stage from i to j has some of a flow's tasks if, for just one task at p and the one before
        it at q, q < i <= p < j. Those are rectangles, and so is the case that it has them all.
        """
        if not transfers_ms.any():
            return 0.0
        order = numpy.lexsort((places[self.end_tasks], self.end_flows))
        flows, at = self.end_flows[order], places[self.end_tasks][order]
        before = numpy.where(numpy.diff(flows, prepend=-1), -1, numpy.roll(at, 1))
        first, last = self._spans(places)
        corners = numpy.zeros((count + 1, count + 1))
        numpy.add.at(corners, (before + 1, at + 1), transfers_ms[flows])
        numpy.add.at(corners, (at + 1, at + 1), -transfers_ms[flows])
        numpy.add.at(corners, (0 * first, last + 1), -transfers_ms)
        numpy.add.at(corners, (first + 1, last + 1), transfers_ms)
        return corners.cumsum(axis=0).cumsum(axis=1)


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
