"""The cheapest way to part tasks in two, as a minimum cut (Stone, 1977)."""

from collections.abc import Sequence
from math import inf

from placesim.schedule.workload import Flow

# SciPy's capacities are 32-bit integers.
_MOST = 2**30 - 1


class MinCut:
    """The cheapest split of tasks in two, as a minimum cut (Stone, 1977).

    Each task is inside or outside, and `costs_ms` has what it costs in each place.
    """

    def __init__(self, costs_ms: Sequence[tuple[float, float]]) -> None:
        self.count = len(costs_ms)
        self.source, self.sink, self.nodes = self.count, self.count + 1, self.count + 2
        self.base_ms = sum(min(pair) for pair in costs_ms)
        self.arcs: list[tuple[int, int, float]] = []
        for task, (inside_ms, outside_ms) in enumerate(costs_ms):
            if inside_ms > outside_ms:
                self.add(task, self.sink, inside_ms - outside_ms)
            else:
                self.add(self.source, task, outside_ms - inside_ms)

    def add(self, inner: int, outer: int, cost_ms: float) -> None:
        """Add a cost that is due if task `inner` is inside and task `outer` is outside."""
        self.arcs.append((inner, outer, cost_ms))

    def add_flow(self, flow: Flow, outward_ms: float, inward_ms: float) -> None:
        """Add a flow's cost, which is due once for all of its targets on the other side."""
        leaving, entering, self.nodes = self.nodes, self.nodes + 1, self.nodes + 2
        self.add(flow.source, leaving, outward_ms)
        self.add(entering, flow.source, inward_ms)
        for target in flow.targets:
            self.add(leaving, target, inf)
            self.add(target, entering, inf)

    def solve(self, inside: int | None, most_ms: float) -> tuple[float, list[bool]]:
        """Return the least cost, rounded down, and which tasks are then inside.

        `inside` is a task that must be. `most_ms` is the cost of any one way that is allowed.
        """
        import numpy
        from scipy.sparse import csgraph, csr_array

        forced = [] if inside is None else [(self.source, inside, inf)]
        tails, heads, costs_ms = numpy.array([*self.arcs, *forced]).T
        scale = _MOST / 2 / max(most_ms - self.base_ms, 1e-12 * most_ms, 1e-200)
        ends = (tails.astype(numpy.int32), heads.astype(numpy.int32))
        room = csr_array((costs_ms, ends), shape=(self.nodes, self.nodes))
        room.data = numpy.minimum(room.data, _MOST / scale) * scale
        room = room.astype(numpy.int32)
        flow = csgraph.maximum_flow(room, self.source, self.sink)
        left = room - flow.flow
        left.eliminate_zeros()
        reached = set(csgraph.breadth_first_order(left, self.source, return_predecessors=False))
        cost_ms = self.base_ms + int(flow.flow_value) / scale
        return cost_ms, [task in reached for task in range(self.count)]
