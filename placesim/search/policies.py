"""Placing a workload without a search: the baseline policies, and any packing that fits."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf

from placesim.errors import PlacesimError
from placesim.formatting import list_names
from placesim.schedule.workload import Assignment, Workload
from placesim.search import serial
from placesim.search.budget import Budget
from placesim.search.coarsening import contract, expand
from placesim.search.list_scheduling import ListSchedule, ListScheduler

_NONE = "no placement is feasible"


def heft(work: Workload, budget: Budget) -> ListSchedule:
    """Schedule by HEFT within the memories, or without them if nothing fits."""
    scheduler = ListScheduler(work)
    schedule = scheduler.heft()
    with suppress(PlacesimError):
        schedule = schedule or scheduler.heft(pack(work, budget))
    return schedule or heft(replace(work, room=[inf] * len(work.room)), budget)


def fill(work: Workload) -> Assignment:
    """Fill the devices one after another. A group that fits nowhere goes where most is free."""
    left, full, devices = list(work.room), set[int](), {}
    for group, size in work.group_sizes.items():
        options = work.options[group]
        roomy = [device for device in options if size <= left[device]]
        still_open = (device for device in roomy if device not in full)
        devices[group] = device = next(still_open, max(options, key=left.__getitem__))
        full.update(each for each in options if each < device)
        left[device] -= size
    return [devices[group] for group in work.groups]


def put_on_one(work: Workload, device: int) -> Assignment:
    """Put every task on one device, whatever its memory, or else where it is quickest."""
    devices = {
        group: min(
            work.options[group],
            key=lambda d: (d != device, sum(work.costs_ms[n][d] for n in tasks)),
        )
        for group, tasks in work.members.items()
    }
    return [devices[group] for group in work.groups]


def check_support(work: Workload) -> None:
    """Refuse a workload with a task that can run nowhere, whatever the memories."""
    for group, tasks in work.members.items():
        if not work.options[group]:
            cause = "have no device in common" if tasks[1:] else "has no device left to run on"
            raise PlacesimError(f"{_NONE}: {_name_tasks(work, tasks)} {cause}")


def pack(work: Workload, budget: Budget) -> Assignment:
    """Return an assignment that fits, with no regard to time, or raise what prevents one."""
    check_support(work)
    for group, size in work.group_sizes.items():
        roomiest = max(work.options[group], key=work.room.__getitem__)
        if size > work.room[roomiest]:
            tasks = work.members[group]
            raise PlacesimError(
                f"{_NONE}: {_name_tasks(work, tasks)} need{'' if tasks[1:] else 's'} {size:,} "
                f"bytes, and the largest memory that could serve, {work.devices[roomiest]}'s, "
                f"holds {work.room[roomiest]:,}"
            )
    units, unit_of = contract(work)
    options = [
        [device for device in able if size <= work.room[device]]
        for able, size in zip(units.options, units.sizes, strict=True)
    ]
    for choose in (max, min):
        if assignment := _pack_greedily(units, options, choose):
            return expand(assignment, unit_of)
    _check_totals(units, options)
    return expand(_pack_exactly(units, options, budget), unit_of)


def _pack_greedily(
    units: Workload, options: Sequence[Sequence[int]], choose: Callable[..., int]
) -> Assignment | None:
    """Pack the most constrained and largest groups first, by worst or best fit as `choose` says."""
    left, assignment = list(units.room), [0] * len(options)
    for unit in sorted(range(len(options)), key=lambda at: (len(options[at]), -units.sizes[at])):
        able = [device for device in options[unit] if left[device] >= units.sizes[unit]]
        if not able:
            return None
        boundless = (device for device in able if left[device] == inf)
        assignment[unit] = next(boundless, choose(able, key=left.__getitem__))
        left[assignment[unit]] -= units.sizes[unit]
    return assignment


def _check_totals(units: Workload, options: Sequence[Sequence[int]]) -> None:
    sets = [frozenset(each) for each in options]
    limited = frozenset(device for device, room in enumerate(units.room) if room < inf)
    for devices in sorted(dict.fromkeys((*sets, limited)), key=len):
        held = [unit for unit, able in enumerate(sets) if able <= devices and units.sizes[unit]]
        need, room = sum(units.sizes[n] for n in held), sum(units.room[d] for d in devices)
        if need > room:
            raise PlacesimError(
                f"{_NONE}: {_name_memories(units, devices)} holds {room:,} bytes, and the ops "
                f"that can go nowhere else need {need:,}: {_name_largest(units, held)}"
            )


def _pack_exactly(units: Workload, options: Sequence[Sequence[int]], budget: Budget) -> Assignment:
    devices = range(len(units.devices))
    free = [[0.0 if device in able else inf for device in devices] for able in options]
    problem = serial.Serial(
        replace(units, costs_ms=free, flows=()), [0.0] * len(devices), 0, devices
    )
    assignment, bound = serial.solve_integer_program(problem, budget)
    if assignment is not None:
        return assignment
    tight = [n for n, able in enumerate(options) if all(units.room[d] < inf for d in able)]
    memories = _name_memories(units, {device for unit in tight for device in options[unit]})
    if bound == inf:
        raise PlacesimError(
            f"{_NONE}: {_name_largest(units, tight)} cannot be packed whole into {memories}"
        )
    raise PlacesimError(
        f"no placement was found in time: {_name_largest(units, tight)} barely fit {memories}, "
        "if at all. Try a longer --time-limit"
    )


def _name_tasks(work: Workload, tasks: Sequence[int]) -> str:
    names = list_names(f"'{work.tasks[task]}'" for task in tasks)
    return f"the ops {names}, which must share a device," if tasks[1:] else f"op {names}"


def _name_largest(units: Workload, some: Iterable[int]) -> str:
    return list_names(f"'{units.tasks[n]}'" for n in sorted(some, key=lambda n: -units.sizes[n]))


def _name_memories(work: Workload, devices: Iterable[int]) -> str:
    return f"the memory of {list_names((work.devices[d] for d in sorted(devices)), 8)}"
