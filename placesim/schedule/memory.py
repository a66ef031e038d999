"""How full each memory is along a schedule."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from placesim.schedule.problem import Problem, Schedule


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
        changes[memory][start_ms] += size_bytes
        changes[memory][end_ms] -= size_bytes
    usage = {}
    for memory, change_at in changes.items():
        held, timeline = 0, []
        for time_ms in sorted(change_at):
            held += change_at[time_ms]
            if change_at[time_ms] and time_ms != math.inf:
                timeline.append((time_ms, held))
        usage[memory] = Usage(tuple(timeline))
    return usage


def _lifetimes(problem: Problem, schedule: Schedule) -> Iterator[tuple[str, int, float, float]]:
    # A buffer's original is keyed (name, None), and its copy on a device (name, device).
    spans: dict[tuple[str, str | None], tuple[float, float]] = {
        (name, None): (0.0, 0.0) for name in problem.buffers
    }
    copy_memory: dict[tuple[str, str | None], str] = {}
    timed = list(zip(problem.tasks, schedule.slots, strict=True))
    for task, slot in sorted(timed, key=lambda pair: -pair[1].start_ms):
        fetched = (name for name in task.reads if not problem.buffers[name].kept)
        spans.update({(name, None): (slot.start_ms, slot.start_ms) for name in fetched})
    for task, slot in timed:
        spans.update({(name, None): (slot.start_ms, slot.end_ms) for name in task.writes})
    uses: list[tuple[tuple[str, str | None], float]] = []
    for copy in schedule.transfers:
        if (copy.buffer, copy.target) in problem.transit_ms:
            continue
        spans[copy.buffer, copy.target] = (copy.start_ms, copy.end_ms)
        copy_memory[copy.buffer, copy.target] = problem.links[copy.source, copy.target].memory
        uses.append(((copy.buffer, None), copy.end_ms))
    for task, slot in timed:
        for name in task.reads:
            place = task.device if (name, task.device) in copy_memory else None
            uses.append(((name, place), slot.end_ms))
    for key, until_ms in uses:
        spans[key] = (spans[key][0], max(spans[key][1], until_ms))
    for key, (start_ms, end_ms) in spans.items():
        buffer = problem.buffers[key[0]]
        kept = buffer.kept and key not in copy_memory
        memory = copy_memory.get(key, buffer.memory)
        yield memory, buffer.size_bytes, start_ms, math.inf if kept else end_ms
