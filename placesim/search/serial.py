"""Optimal placement where one task runs at a time, in a fixed order.

The latency is then a sum: each task's cost, an overhead wherever the device changes, and each copy.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf

from placesim.schedule.workload import Assignment, Workload
from placesim.search import solvers
from placesim.search.budget import Budget
from placesim.search.solution import Solution
from placesim.search.solvers import MinCut

# HiGHS has absolute tolerances, so the least that all tasks take is scaled to this.
_SCALED_TOTAL = 1e5


@dataclass(frozen=True)
class Serial:
    """A workload without groups, on a runtime that runs one task at a time."""

    work: Workload
    launch_ms: Sequence[float]
    switch_ms: float
    pools: Sequence[int]
    """For each device, the first device that shares its memory."""

    def overhead_ms(self, before: int | None, device: int) -> float:
        """Return the cost of going on from one device to another. None is the start of the run."""
        if before == device:
            return 0.0
        return self.launch_ms[device] + (0.0 if before is None else self.switch_ms)

    def latency_ms(self, assignment: Assignment) -> float:
        """Return the sum of an assignment's task costs, launches, switches and copies."""
        work, before = self.work, (None, *assignment)
        total_ms = sum(costs[d] for costs, d in zip(work.costs_ms, assignment, strict=True))
        total_ms += sum(map(self.overhead_ms, before, assignment))
        for source, targets, size in work.flows:
            routes = work.routes[assignment[source]]
            total_ms += sum(routes[d].time_ms(size) for d in {assignment[n] for n in targets})
        return total_ms

    def fits(self, assignment: Assignment) -> bool:
        """Return whether every memory holds its tasks' bytes."""
        held: dict[int, int] = defaultdict(int)
        for pool, size in zip(self.pools, self.work.held_bytes(assignment), strict=True):
            held[pool] += size
        return all(size <= self.work.room[pool] for pool, size in held.items())

    def tails_ms(self) -> list[list[float]]:
        """Return, by task and device, the least time of it and all later tasks, without copies."""
        devices = range(len(self.work.devices))
        entry_ms = [self.launch_ms[device] + self.switch_ms for device in devices]
        tails = [[0.0] * len(devices)]
        for costs in reversed(self.work.costs_ms):
            after = tails[-1]
            away_ms = min([overhead + ms for overhead, ms in zip(entry_ms, after, strict=True)])
            tails.append([cost + min(ms, away_ms) for cost, ms in zip(costs, after, strict=True)])
        return tails[:0:-1]


def minimise_latency(serial: Serial, budget: Budget) -> Solution | None:
    """Return the optimum by the cheapest method that gives it, or None if nothing fits.

    If the solver has to stop, it is the optimum without copies and memories, which may not fit.
    """
    best = _shortest_path(serial)
    used = sorted({device for options in serial.work.options for device in options})
    budget.spend(4 * len(serial.work.tasks) * len(used) + 3 * len(serial.work.flows))
    has_copies = best.value_ms > best.bound_ms * (1 + 1e-12)
    if has_copies and len(used) == 2:
        best, has_copies = _minimum_cut(serial, used, best.value_ms), False
        budget.spend(40 * len(serial.work.tasks))
    if not has_copies and serial.fits(best.assignment):
        return best
    solved, bound_ms = solve_integer_program(serial, budget)
    if solved is None:
        return None if bound_ms == inf else best
    return Solution(solved, serial.latency_ms(solved), max(bound_ms, best.bound_ms), "HiGHS")


def _shortest_path(serial: Serial) -> Solution:
    path: list[int] = []
    bound_ms = 0.0
    for tails in serial.tails_ms():
        before = path[-1] if path else None
        ways = [serial.overhead_ms(before, device) + ms for device, ms in enumerate(tails)]
        bound_ms = bound_ms if path else min(ways)
        path.append(ways.index(min(ways)))
    return Solution(path, serial.latency_ms(path), bound_ms, "dynamic programming")


def _minimum_cut(serial: Serial, used: Sequence[int], most_ms: float) -> Solution:
    work, (inner, outer) = serial.work, used
    costs_ms = [(costs[inner], costs[outer]) for costs in work.costs_ms]
    first = costs_ms[0]
    costs_ms[0] = (first[0] + serial.launch_ms[inner], first[1] + serial.launch_ms[outer])
    cut = MinCut(costs_ms)
    for before, after in pairwise(range(len(costs_ms))):
        cut.add(before, after, serial.overhead_ms(inner, outer))
        cut.add(after, before, serial.overhead_ms(outer, inner))
    for flow in work.flows:
        routes = (work.routes[inner][outer], work.routes[outer][inner])
        cut.add_flow(flow, *(route.time_ms(flow.size) for route in routes))
    bound_ms, inside = cut.solve(None, most_ms)
    assignment = [inner if each else outer for each in inside]
    return Solution(assignment, serial.latency_ms(assignment), bound_ms, "a minimum cut")


def solve_integer_program(serial: Serial, budget: Budget) -> tuple[Assignment | None, float]:
    """Solve the placement as an integer program, and return any assignment and a lower bound.

    The bound is infinite if no assignment fits.
    """
    work, program = serial.work, solvers.Program()
    scale = _SCALED_TOTAL / (sum(map(min, work.costs_ms)) + max(serial.launch_ms) or 1.0)
    chosen = [
        {d: program.add_variable(scale * work.costs_ms[task][d], is_integer=True) for d in options}
        for task, options in enumerate(work.options)
    ]
    for task, variables in enumerate(chosen):
        program.add_constraint(((each, 1) for each in variables.values()), 1, 1)
        for device, variable in variables.items():
            if overhead_ms := serial.launch_ms[device] + serial.switch_ms * bool(task):
                stays = (
                    [(chosen[task - 1][device], 1)] if task and device in chosen[task - 1] else []
                )
                overhead = program.add_variable(scale * overhead_ms)
                program.add_constraint([(overhead, 1), (variable, -1), *stays], 0, inf)
    _add_copies(program, work, chosen, scale)
    for pool in (each for each in set(serial.pools) if work.room[each] < inf):
        held = (
            (variable, size / max(work.room[pool], 1))
            for size, variables in zip(work.sizes, chosen, strict=True)
            for device, variable in variables.items()
            if serial.pools[device] == pool
        )
        program.add_constraint(held, 0, min(work.room[pool], 1))
    solution = solvers.solve(program, budget.spend)
    budget.spend(30 * len(program.costs))
    if solution is None or (values := solution.values) is None:
        return None, solution.bound if solution else 0.0
    assignment = [max(each, key=lambda device: values[each[device]]) for each in chosen]
    return assignment if serial.fits(assignment) else None, solution.bound / scale


def _add_copies(
    program: solvers.Program, work: Workload, chosen: Sequence[dict[int, int]], scale: float
) -> None:
    """Add a variable for each possible copy, which is due if its source and a target are apart."""
    for source, targets, size in work.flows:
        for device in sorted({each for task in targets for each in chosen[task]}):
            by_time = defaultdict(list)
            for origin, variable in chosen[source].items():
                by_time[work.routes[origin][device].time_ms(size)].append((variable, -1))
            for time_ms in filter(None, by_time):
                copy = program.add_variable(scale * time_ms)
                for there in (chosen[task][device] for task in targets if device in chosen[task]):
                    program.add_constraint([(copy, 1), (there, -1), *by_time[time_ms]], -1, inf)
