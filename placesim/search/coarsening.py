"""Making a workload smaller: contracting groups of tasks, and finding interchangeable devices."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from random import Random

from placesim.schedule.workload import Assignment, Flow, Workload


def contract(work: Workload) -> tuple[Workload, list[int]]:
    """Return a workload with a task for each group, and each task's place in it.

    Loads and bytes are the same as in `work`. Its flows may form cycles, so it has no schedule.
    """
    place = {group: at for at, group in enumerate(work.members)}
    unit_of = [place[group] for group in work.groups]
    flows = []
    for source, targets, size in work.flows:
        if others := sorted({unit_of[task] for task in targets} - {unit_of[source]}):
            flows.append(Flow(unit_of[source], tuple(others), size))
    units = Workload(
        tasks=[work.tasks[group] for group in place],
        devices=work.devices,
        costs_ms=[
            [sum(column) for column in zip(*(work.costs_ms[task] for task in tasks), strict=True)]
            for tasks in work.members.values()
        ],
        flows=flows,
        routes=work.routes,
        sizes=list(work.group_sizes.values()),
        room=work.room,
        groups=range(len(place)),
    )
    return units, unit_of


def coarsen(
    work: Workload, assignment: Assignment, most_ms: float, random: Random
) -> tuple[Workload, list[int]]:
    """Contract the clusters that the largest flows tie together within each device.

    No cluster takes more than `most_ms`. The result is as for `contract`.
    """
    firsts = list(range(len(work.tasks)))
    own_ms = [min(costs) for costs in work.costs_ms]

    def first_of(task: int) -> int:
        while firsts[task] != task:
            firsts[task] = firsts[firsts[task]]
            task = firsts[task]
        return task

    for source, targets, _ in sorted(work.flows, key=lambda flow: (-flow.size, random.random())):
        ends = sorted({first_of(task) for task in (source, *targets)})
        is_local = all(assignment[end] == assignment[source] for end in ends)
        if is_local and (total_ms := sum(own_ms[end] for end in ends)) <= most_ms:
            own_ms[ends[0]] = total_ms
            for end in ends:
                firsts[end] = ends[0]
    return contract(replace(work, groups=[first_of(task) for task in range(len(firsts))]))


def expand(assignment: Assignment, unit_of: Sequence[int]) -> list[int]:
    """Return the device of each task, from the devices of the contracted groups."""
    return [assignment[unit] for unit in unit_of]


def device_kinds(work: Workload) -> list[int]:
    """Return, for each device, the first device that has the same costs and memory."""
    first: dict[tuple[float, ...], int] = {}
    columns = zip(*work.costs_ms, work.room, strict=True)
    return [first.setdefault(column, device) for device, column in enumerate(columns)]


def twins(work: Workload) -> list[int | None]:
    """Return, for each device, the last earlier one that is interchangeable with it, if any."""
    kind, routes = device_kinds(work), work.routes

    def are_twins(a: int, b: int) -> bool:
        others = (each for each in range(len(kind)) if each not in (a, b))
        return (kind[a], routes[a][b]) == (kind[b], routes[b][a]) and all(
            (routes[a][each], routes[each][a]) == (routes[b][each], routes[each][b])
            for each in others
        )

    return [
        next((a for a in reversed(range(b)) if are_twins(a, b)), None) for b in range(len(kind))
    ]


def least_ms(work: Workload, prices: Sequence[float]) -> list[float]:
    """Return the least that each task adds to the loads, weighted by the devices' prices."""
    return [
        min((prices[device] * costs[device] for device in options), default=inf)
        for costs, options in zip(work.costs_ms, work.options, strict=True)
    ]
