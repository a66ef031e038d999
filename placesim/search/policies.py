"""The simple ways to place a workload, which a search has to beat."""

from contextlib import suppress
from dataclasses import replace
from math import inf

from placesim.errors import PlacesimError
from placesim.schedule.workload import Assignment, Workload
from placesim.search import packing
from placesim.search.budget import Budget
from placesim.search.list_scheduling import Listed, Lister


def heft(work: Workload, budget: Budget) -> Listed:
    """HEFT, within the memories. Where nothing fits, it is HEFT without them."""
    lister = Lister(work)
    listed = lister.heft()
    with suppress(PlacesimError):
        listed = listed or lister.heft(packing.packed(work, budget))
    return listed or heft(replace(work, room=[inf] * len(work.room)), budget)


def fill(work: Workload) -> Assignment:
    """The devices are filled one after another. What finds no room goes where there is most."""
    left, full, devices = list(work.room), set[int](), {}
    for group, size in work.group_sizes.items():
        options = work.options[group]
        roomy = [device for device in options if size <= left[device]]
        still_open = (device for device in roomy if device not in full)
        devices[group] = device = next(still_open, max(options, key=left.__getitem__))
        full.update(each for each in options if each < device)
        left[device] -= size
    return [devices[group] for group in work.groups]


def on_one(work: Workload, device: int) -> Assignment:
    """One device, whatever its memory. What cannot run there goes where it is quickest."""
    devices = {
        group: min(
            work.options[group],
            key=lambda d: (d != device, sum(work.costs_ms[n][d] for n in tasks)),
        )
        for group, tasks in work.members.items()
    }
    return [devices[group] for group in work.groups]
