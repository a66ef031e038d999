"""How full each memory is along a schedule."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from placesim.schedule.problem import Problem, Schedule, Transfer


@dataclass(frozen=True, slots=True)
class Usage:
    """The bytes held in one memory."""

    timeline: tuple[tuple[float, int], ...]
    """(time_ms, bytes): each level holds until the next entry."""

    @property
    def peak_bytes(self) -> int:
        """The most that is held at once."""
        return max((held for _, held in self.timeline), default=0)


def memory_usage(problem: Problem, schedule: Schedule) -> dict[str, Usage]:
    """Usage by memory. A buffer is held from its writer's start to its last reader's end."""
    changes: dict[str, dict[float, int]] = defaultdict(lambda: defaultdict(int))
    for memory, size_bytes, start_ms, end_ms in _lifetimes(problem, schedule):
        change_at = changes[memory]
        change_at[start_ms] += size_bytes
        change_at[end_ms] -= size_bytes
    usage = {}
    for memory, change_at in changes.items():
        times_ms = sorted(ms for ms, change in change_at.items() if change and ms != math.inf)
        levels = accumulate(map(change_at.__getitem__, times_ms))
        usage[memory] = Usage(tuple(zip(times_ms, levels, strict=True)))
    return usage


def _lifetimes(problem: Problem, schedule: Schedule) -> Iterator[tuple[str, int, float, float]]:
    copies = {
        (copy.buffer, copy.target): copy
        for copy in (schedule.transfers if problem.links else ())
        if (copy.buffer, copy.target) not in problem.transit_ms
    }
    spans, held_until_ms = _spans(problem, schedule, copies)
    for copy in copies.values():
        spans[copy.buffer][1] = max(spans[copy.buffer][1], copy.end_ms)
    for name, size_bytes, memory, kept in problem.buffers.values():
        start_ms, end_ms = spans.get(name, (0.0, 0.0))
        yield memory, size_bytes, start_ms, math.inf if kept else end_ms
    for key, copy in copies.items():
        memory = problem.links[copy.source, copy.target].memory
        yield memory, problem.buffers[copy.buffer].size_bytes, copy.start_ms, held_until_ms[key]


def _spans(
    problem: Problem, schedule: Schedule, copies: dict[tuple[str, str], Transfer]
) -> tuple[dict[str, list[float]], dict[tuple[str, str], float]]:
    """The first and the last time that tasks use each buffer, and the last for each copy."""
    buffers, timed = problem.buffers, list(zip(problem.tasks, schedule.slots, strict=True))
    spans = {
        name: [slot.start_ms, slot.end_ms]
        for task, slot in timed
        for name in task.writes
        if name in buffers
    }
    until_ms = {key: copy.end_ms for key, copy in copies.items()}
    for task, slot in sorted(timed, key=lambda pair: pair[1].start_ms):
        for name in task.reads:
            if copies and (key := (name, task.device)) in copies:
                until_ms[key] = max(until_ms[key], slot.end_ms)
            elif span := spans.get(name):
                span[1] = max(span[1], slot.end_ms)
            elif name in buffers and not buffers[name].kept:
                spans[name] = [slot.start_ms, slot.end_ms]
    return spans, until_ms
