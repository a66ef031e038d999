"""Exact solvers from SciPy: minimum cuts, and mixed-integer linear programs.

HiGHS can overrun a time limit, ignores Ctrl-C and may print to standard output, so it runs in a
worker that can be killed at any moment. The pool is loky's, because the standard library's imports
`__main__` again, which would rerun a script that has no guard.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from placesim.schedule.workload import Flow
from placesim.signals import defer_interrupt

_POLL_S = 0.02
# An idle worker ends after this long, so none outlives a parent that was killed.
_IDLE_S = 30
_MOST_NODES = 2000
_INFEASIBLE = 2

_idle_pools: dict[int, Any] = {}
"""A pool that has SciPy loaded, by the id of the process that owns it. A fork cannot use it."""

# SciPy's capacities are 32-bit integers.
_MOST = 2**30 - 1


@dataclass
class Program:
    """A linear program that minimises the sum of its costs, over variables from 0 to 1."""

    costs: list[float] = field(default_factory=list)
    integrality: list[bool] = field(default_factory=list)
    coefficients: list[tuple[int, int, float]] = field(default_factory=list)
    """The constraint matrix, as its rows, columns and values."""
    limits: list[tuple[float, float]] = field(default_factory=list)

    def add_variable(self, cost: float, *, is_integer: bool = False) -> int:
        """Add a variable, and return its index."""
        self.costs.append(cost)
        self.integrality.append(is_integer)
        return len(self.costs) - 1

    def add_constraint(self, terms: Iterable[tuple[int, float]], low: float, high: float) -> None:
        """Hold a sum of variables, each times its coefficient, between two limits."""
        self.coefficients += [(len(self.limits), variable, factor) for variable, factor in terms]
        self.limits.append((low, high))


class Solution(NamedTuple):
    """The best values found, and a lower bound. An infinite bound proves infeasibility."""

    values: list[float] | None
    bound: float


def solve(program: Program, may_continue: Callable[[], bool]) -> Solution | None:
    """Return the solution, or None as soon as `may_continue` is false.

    A solution never depends on the clock, so it is the same on every run.
    """
    if not may_continue():
        return None
    from concurrent.futures import BrokenExecutor, wait

    pool, solution = _idle_pools.pop(os.getpid(), None) or _create_pool(), None
    try:
        with defer_interrupt(), _allow_children():
            future = pool.submit(_run_highs, program)
        while not future.done() and may_continue():
            wait([future], _POLL_S)
        solution = future.result() if future.done() else None
    except BrokenExecutor:
        pass  # The worker was killed, perhaps for its memory. The search has other methods.
    finally:
        if solution is None or _idle_pools.setdefault(os.getpid(), pool) is not pool:
            pool.shutdown(kill_workers=True)
    return solution


def close_idle_pool() -> None:
    """End the worker that this process keeps for its next program."""
    if pool := _idle_pools.pop(os.getpid(), None):
        pool.shutdown(kill_workers=True)


def _create_pool() -> Any:
    from multiprocessing import get_context, util

    from loky import ProcessPoolExecutor

    # The first lock starts multiprocessing's resource tracker, which would unblock Ctrl-C later.
    get_context("spawn").Lock()
    # A sweep's worker joins its children before it ends, and runs no `atexit` handler.
    util.Finalize(None, close_idle_pool, exitpriority=100)
    return ProcessPoolExecutor(1, timeout=_IDLE_S, initializer=_silence_worker)


@contextmanager
def _allow_children() -> Iterator[None]:
    """Let a daemonic process, such as a worker of Dask, start a process in this block."""
    from multiprocessing import current_process

    process = current_process()
    was_daemon, process.daemon = process.daemon, False
    try:
        yield
    finally:
        process.daemon = was_daemon


def _silence_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run_highs(program: Program) -> Solution:
    import numpy
    from scipy import optimize, sparse

    rows, columns, factors = zip(*program.coefficients, strict=True)
    shape = (len(program.limits), len(program.costs))
    result = optimize.milp(
        program.costs,
        integrality=program.integrality,
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(
            sparse.csr_matrix((factors, (rows, columns)), shape), *numpy.array(program.limits).T
        ),
        options={"node_limit": _MOST_NODES, "mip_rel_gap": 1e-9},
    )
    if result.x is None:
        return Solution(None, numpy.inf if result.status == _INFEASIBLE else 0.0)
    return Solution(result.x.tolist(), float(result.mip_dual_bound))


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
