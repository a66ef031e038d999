"""An independent check of a schedule against its problem. It shares no code with the simulator."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import pairwise

from placesim.schedule.problem import Problem, Schedule


def violations(problem: Problem, schedule: Schedule) -> list[str]:
    """Return every rule that the schedule breaks. A valid schedule gives an empty list."""
    if len(schedule.slots) != len(problem.tasks):
        return [f"{len(problem.tasks)} tasks have {len(schedule.slots)} slots"]
    checks = (_lengths, _dependencies, _overheads, _overlaps, _order, _repeats)
    return [message for check in checks for message in check(problem, schedule)]


def _differ(a_ms: float, b_ms: float) -> bool:
    return not math.isclose(a_ms, b_ms, rel_tol=1e-12, abs_tol=1e-9)


def _earlier(a_ms: float, b_ms: float) -> bool:
    return a_ms < b_ms and _differ(a_ms, b_ms)


def _lengths(problem: Problem, schedule: Schedule) -> Iterator[str]:
    for task, slot in zip(problem.tasks, schedule.slots, strict=True):
        if _differ(slot.start_ms + task.duration_ms, slot.end_ms):
            yield f"{task.name} does not last its duration"
        if _earlier(slot.start_ms, slot.launch_ms + slot.switch_ms):
            yield f"{task.name} begins before time 0"
    for copy in schedule.transfers:
        if (copy_ms := problem.transit_ms.get((copy.buffer, copy.target))) is None:
            link = problem.links[copy.source, copy.target]
            copy_ms = link.latency_ms + problem.buffers[copy.buffer].size_bytes / link.bytes_per_ms
        if _differ(copy.start_ms + copy_ms, copy.end_ms):
            yield f"the copy of {copy.buffer} does not last as its link says"
    if _differ(schedule.latency_ms, max((slot.end_ms for slot in schedule.slots), default=0.0)):
        yield "the latency is not the end of the last task"


def _dependencies(problem: Problem, schedule: Schedule) -> Iterator[str]:
    placed = list(zip(problem.tasks, schedule.slots, strict=True))
    written = {name: (task.device, slot.end_ms) for task, slot in placed for name in task.writes}
    copies = {(copy.buffer, copy.source, copy.target): copy for copy in schedule.transfers}
    for task, slot in placed:
        for name in written.keys() & task.reads:
            source, ready_ms = written[name]
            if (source, task.device) in problem.links or (name, task.device) in problem.transit_ms:
                copy = copies.get((name, source, task.device))
                if copy is None or _earlier(copy.start_ms, ready_ms):
                    yield f"{name} is not copied to {task.device} after it is written"
                    continue
                ready_ms = copy.end_ms
            if _earlier(slot.start_ms - slot.launch_ms - slot.switch_ms, ready_ms):
                yield f"{task.name} begins before {name} is ready"


def _overheads(problem: Problem, schedule: Schedule) -> Iterator[str]:
    home = {name: task.device for task in problem.tasks for name in task.writes}
    placed = list(zip(problem.tasks, schedule.slots, strict=True))
    if problem.concurrent:
        placed.sort(key=lambda pair: (pair[1].start_ms, not pair[1].opens_segment))
    started: set[str] = set()
    for index, (task, slot) in enumerate(placed):
        if problem.concurrent:
            handed = any(home.get(name, task.device) != task.device for name in task.reads)
        else:
            handed = index > 0 and placed[index - 1][0].device != task.device
        opens = handed or task.device not in started
        started.add(task.device)
        launch_ms = problem.launch_ms.get(task.device, 0.0) * opens + task.launch_ms
        if _differ(slot.launch_ms, launch_ms):
            yield f"{task.name} pays the wrong launch cost"
        if _differ(slot.switch_ms, problem.switch_ms * handed):
            yield f"{task.name} pays the wrong switch cost"


def _overlaps(problem: Problem, schedule: Schedule) -> Iterator[str]:
    busy: dict[Hashable, list[tuple[float, float, str]]] = defaultdict(list)
    for task, slot in zip(problem.tasks, schedule.slots, strict=True):
        begin_ms = slot.start_ms - slot.launch_ms - slot.switch_ms
        busy[problem.concurrent and task.device].append((begin_ms, slot.end_ms, task.name))
    for copy in schedule.transfers:
        if (copy.buffer, copy.target) in problem.transit_ms:
            continue
        link = problem.concurrent and (copy.source, copy.target)
        busy[link].append((copy.start_ms, copy.end_ms, f"the copy of {copy.buffer}"))
    for spans in busy.values():
        spans.sort(key=lambda span: span[0] + span[1])
        for (_, end_ms, first), (begin_ms, _, second) in pairwise(spans):
            if _earlier(begin_ms, end_ms):
                yield f"{first} and {second} overlap"


def _order(problem: Problem, schedule: Schedule) -> Iterator[str]:
    free_ms: dict[str, float] = {}
    for task, slot in zip(problem.tasks, schedule.slots, strict=True):
        if problem.in_order and _earlier(slot.start_ms, free_ms.get(task.device, 0.0)):
            yield f"{task.name} runs out of its turn"
        free_ms[task.device] = slot.end_ms


def _repeats(problem: Problem, schedule: Schedule) -> Iterator[str]:
    slots = schedule.slots
    for start, stop, times in problem.repeats:
        begin_ms = slots[start].start_ms - slots[start].overhead_ms
        end_ms = begin_ms + times * (slots[stop - 1].end_ms - begin_ms)
        if not math.isclose(end_ms, slots[stop].start_ms - slots[stop].overhead_ms, rel_tol=1e-6):
            yield f"{problem.tasks[stop].name} does not wait for {times} runs of its repeat"
