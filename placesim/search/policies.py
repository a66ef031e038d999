"""The simple ways to place a workload, which a search has to beat."""

from contextlib import suppress
from dataclasses import replace
from math import inf

from placesim.errors import PlacesimError
from placesim.schedule.workload import Assignment, Workload
from placesim.search import packing
from placesim.search.budget import Budget
from placesim.search.list_scheduling import ListSchedule, ListScheduler


def heft(work: Workload, budget: Budget) -> ListSchedule:
    """Schedule by HEFT within the memories, or without them if nothing fits."""
    scheduler = ListScheduler(work)
    schedule = scheduler.heft()
    with suppress(PlacesimError):
        schedule = schedule or scheduler.heft(packing.pack(work, budget))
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
