"""Lower bounds on the makespan and the period of a workload."""

from math import inf

from placesim.schedule.workload import Workload
from placesim.search.budget import Budget
from placesim.search.coarsening import device_kinds, least_ms
from placesim.search.solvers import MinCut

_PRICE_ROUNDS = 300
_PRICED_COSTS = 3e7


def prices(work: Workload) -> list[float]:
    """Return a weight for each device, such that the weights add up to 1.

    The busiest device's load is at least any such mean of all loads, and that mean is least with
    each task where it is cheapest. These weights make it as large as they can, by raising the price
    of whichever devices that choice would overload.
    """
    import numpy

    kind = device_kinds(work)
    firsts = sorted(set(kind))
    counts = numpy.array([kind.count(first) for first in firsts])
    costs = numpy.array(work.costs_ms)[:, firsts]
    # Where devices differ only in speed, weights in proportion to it are the best already.
    totals_ms = costs[(costs < inf).all(axis=1)].sum(axis=0)
    speeds = counts / totals_ms if totals_ms.min() > 1e-100 else counts
    weights = best = speeds / speeds.sum()
    most_ms, rows = 0.0, numpy.arange(len(costs))
    for iteration in range(min(_PRICE_ROUNDS, int(_PRICED_COSTS / costs.size) + 1)):
        priced = costs * (weights / counts)
        choice = priced.argmin(axis=1)
        if (mean_ms := priced[rows, choice].sum()) > most_ms:
            most_ms, best = mean_ms, weights
        loads = numpy.bincount(choice, costs[rows, choice], len(firsts)) / counts
        weights = weights * numpy.exp(0.97**iteration * loads / (loads.max() or 1.0))
        weights /= weights.sum()
    return [float((best / counts)[firsts.index(each)]) for each in kind]


def tails_ms(work: Workload) -> list[list[float]]:
    """Return, by task and device, the least time from its start to the end if no device is busy."""
    tails = [[inf] * len(work.devices) for _ in work.tasks]
    for task in reversed(range(len(work.tasks))):
        for device in work.options[task]:
            routes, after_ms = work.routes[device], 0.0
            for target, size in work.outputs[task]:
                ways = zip(routes, tails[target], strict=True)
                after_ms = max(after_ms, min([r[0] + size * r[1] + ms for r, ms in ways]))
            tails[task][device] = work.costs_ms[task][device] + after_ms
    return tails


def makespan_ms(work: Workload, weights: list[float], tails: list[list[float]] | None) -> float:
    """Bound the makespan by mean load and longest path. Without `tails`, copies are free."""
    if tails:
        return max(sum(least_ms(work, weights)), *map(min, tails))
    ends_ms: list[float] = []
    for costs, inputs in zip(work.costs_ms, work.inputs, strict=True):
        ends_ms.append(min(costs) + max((ends_ms[task] for task, _ in inputs), default=0.0))
    return max(sum(least_ms(work, weights)), *ends_ms)


def period_ms(work: Workload, weights: list[float], budget: Budget) -> float:
    """Bound the period by the mean load, and by the least load of a device with a heavy task.

    That device pays for each neighbour of the task, either by running it or by a copy.
    """
    bound_ms = max(sum(least_ms(work, weights)), *map(min, work.costs_ms))
    firsts = sorted(set(device_kinds(work)))
    if len(work.devices) == 1 or not budget.spend():
        return bound_ms
    transfers = {first: _transfers_ms(work, first) for first in firsts}
    alone = {first: _alone_ms(work, first, transfers[first]) for first in firsts}
    most_ms = [min(each) for each in zip(*alone.values(), strict=True)]
    cuts: dict[int, MinCut] = {}
    for task in sorted(range(len(most_ms)), key=lambda task: -most_ms[task]):
        if most_ms[task] <= bound_ms or not budget.spend(
            len(firsts) * (1500 + 3 * len(work.flows))
        ):
            break
        cuts = cuts or {first: _cut(work, first, transfers[first]) for first in firsts}
        able = (first for first in firsts if work.costs_ms[task][first] < inf)
        bound_ms = max(bound_ms, min(cuts[d].solve(task, alone[d][task])[0] for d in able))
    return bound_ms


def _transfers_ms(work: Workload, first: int) -> list[tuple[float, float]]:
    """Return, by flow, the least that a device of one kind pays to send it and to receive it."""
    kind = device_kinds(work)
    pairs = [(a, b) for a in range(len(kind)) for b in range(len(kind)) if a != b]
    out = {work.routes[a][b] for a, b in pairs if kind[a] == first}
    into = {work.routes[a][b] for a, b in pairs if kind[b] == first}
    return [
        (
            min(route.sender * route.time_ms(flow.size) for route in out),
            min(route.receiver * route.time_ms(flow.size) for route in into),
        )
        for flow in work.flows
    ]


def _alone_ms(work: Workload, device: int, transfers: list[tuple[float, float]]) -> list[float]:
    loads = [costs[device] for costs in work.costs_ms]
    for flow, (send_ms, receive_ms) in zip(work.flows, transfers, strict=True):
        loads[flow.source] += send_ms
        for target in flow.targets:
            loads[target] += receive_ms
    return loads


def _cut(work: Workload, device: int, transfers: list[tuple[float, float]]) -> MinCut:
    cut = MinCut([(costs[device], 0.0) for costs in work.costs_ms])
    for flow, (send_ms, receive_ms) in zip(work.flows, transfers, strict=True):
        cut.add_flow(flow, send_ms, receive_ms)
    return cut
