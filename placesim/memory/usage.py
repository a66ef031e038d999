"""How full each memory gets along a schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from placesim.hardware import Profile
from placesim.memory.liveness import find_live_ranges
from placesim.memory.plans import MemoryPlan, Occupancy
from placesim.on_demand import OnDemand, defer
from placesim.schedule import Buffer, Problem, Schedule

Timeline = tuple[tuple[float, int], ...]
"""Pairs of a time in ms and the bytes that are held from then until the next pair."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryUse(OnDemand):
    """How full one memory gets."""

    device: str
    """'shared' where several devices use it."""
    level: str
    peak_bytes: int | None
    capacity_bytes: int
    fits: bool | None
    timeline: Timeline
    per_core: bool = False


def account_memory(
    profile: Profile, plan: MemoryPlan, problem: Problem, schedule: Schedule, is_known: bool
) -> Iterator[MemoryUse]:
    """Yield the use of each memory: first the sums of buffers, then the target's own accounts."""
    planned = {each.level for each in plan.occupancy}
    summed = {name: each for name, each in profile.memories.items() if each.level not in planned}
    timelines = sum_buffers(problem, schedule) if summed else {}
    for name, memory in summed.items():
        users = [
            key for key, each in profile.devices.items() if name in (each.memory, each.on_chip)
        ]
        peak_bytes = max([0, *[held for _, held in timelines.get(name, ())]])
        yield MemoryUse(
            device=users[0] if len(users) == 1 else "shared",
            level=memory.level,
            peak_bytes=peak_bytes if is_known else None,
            capacity_bytes=memory.capacity_bytes,
            fits=peak_bytes <= memory.capacity_bytes if is_known else None,
            timeline=timelines.get(name, ()),
        )
    for each in plan.occupancy:
        yield defer(
            MemoryUse,
            {"timeline": partial(_trace_occupancy, each, schedule)},
            device=each.device,
            level=each.level,
            peak_bytes=max(each.held_bytes, default=0),
            capacity_bytes=each.capacity_bytes,
            fits=each.fits,
            per_core=each.per_core,
        )


def sum_buffers(problem: Problem, schedule: Schedule) -> dict[str, Timeline]:
    """Return the bytes in each memory over time, by the memory's name.

    A buffer is held from the start of the first task that uses it to the end of the last.
    """
    buffers: dict[Hashable, Buffer] = dict(problem.buffers.items())
    uses: list[Sequence[Hashable]] = [task.reads + task.writes for task in problem.tasks]
    starts_ms, ends_ms = ([slot[side] for slot in schedule.slots] for side in (0, 1))
    if problem.links:
        _add_copies(problem, schedule, buffers, uses, starts_ms, ends_ms)
    if problem.links or problem.concurrent:
        first = find_live_ranges(_sort_by(starts_ms, uses)).first
        last = find_live_ranges(_sort_by(ends_ms, uses)).last
        starts_ms, ends_ms = sorted(starts_ms), sorted(ends_ms)
    else:
        first, last = find_live_ranges(uses)
    written = {name for task in problem.tasks for name in task.writes}
    changes: dict[str, dict[float, int]] = defaultdict(lambda: defaultdict(int))
    for key, (_, size_bytes, memory, kept) in buffers.items():
        if kept:
            changes[memory][starts_ms[first[key]] if key in written else 0.0] += size_bytes
        elif size_bytes and key in first:
            change_at = changes[memory]
            change_at[starts_ms[first[key]]] += size_bytes
            change_at[ends_ms[last[key]]] -= size_bytes
    timelines = {}
    for memory, change_at in changes.items():
        times_ms = sorted([time_ms for time_ms, change in change_at.items() if change])
        levels = accumulate(map(change_at.__getitem__, times_ms))
        timelines[memory] = tuple(zip(times_ms, levels, strict=True))
    return timelines


def _add_copies(
    problem: Problem,
    schedule: Schedule,
    buffers: dict[Hashable, Buffer],
    uses: list[Sequence[Hashable]],
    starts_ms: list[float],
    ends_ms: list[float],
) -> None:
    """Make each copy over a link a step that writes a buffer, which the tasks there then read."""
    for copy in schedule.transfers:
        if (key := (copy.buffer, copy.target)) not in problem.transit_ms:
            memory = problem.links[copy.source, copy.target].memory
            buffers[key] = Buffer(copy.buffer, buffers[copy.buffer].size_bytes, memory)
            uses.append((copy.buffer, key))
            starts_ms.append(copy.start_ms)
            ends_ms.append(copy.end_ms)
    for at, task in enumerate(problem.tasks):
        keys = [(name, task.device) for name in task.reads]
        uses[at] = (*(key if key in buffers else key[0] for key in keys), *task.writes)


def _sort_by(times_ms: Sequence[float], uses: list[Sequence[Hashable]]) -> list[Sequence[Hashable]]:
    return [uses[at] for at in sorted(range(len(uses)), key=times_ms.__getitem__)]


def _trace_occupancy(occupancy: Occupancy, schedule: Schedule) -> Timeline:
    timeline: list[tuple[float, int]] = []
    for slot, held_bytes in zip(schedule.slots, occupancy.held_bytes, strict=True):
        if held_bytes != (timeline[-1][1] if timeline else 0):
            timeline.append((slot.start_ms, held_bytes))
    return tuple(timeline)
