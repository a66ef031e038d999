"""List scheduling: each task in turn goes where it ends first, in an idle gap if one is free.

With tasks in the order of their upward rank, that is HEFT (Topcuoglu, Hariri and Wu, 2002).
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from math import inf
from operator import sub
from typing import NamedTuple

from placesim.schedule.workload import Assignment, Workload

Penalties = Sequence[Sequence[float] | None]
"""By task, what is added to its end on each device to choose one. None leaves it where it is."""

_NEAR = 8
_STRETCH = 48


class ListSchedule(NamedTuple):
    """Each task's device, start and end. If `is_reversed`, time runs from the last task back."""

    devices: list[int]
    starts_ms: list[float]
    ends_ms: list[float]
    makespan_ms: float
    is_reversed: bool = False

    def by_start(self) -> list[int]:
        """Return the tasks in an order that respects both the flows and each device's sequence."""
        tasks = range(len(self.devices))
        spans = list(zip(self.starts_ms, self.ends_ms, strict=True))
        return sorted(reversed(tasks) if self.is_reversed else tasks, key=spans.__getitem__)


class ListScheduler:
    """A reusable list scheduler for one workload, or for its mirror image in time."""

    def __init__(self, work: Workload, is_reversed: bool = False) -> None:
        self.work, self.is_reversed = work, is_reversed
        self.inputs = work.outputs if is_reversed else work.inputs
        routes = list(zip(*work.routes, strict=True)) if is_reversed else work.routes
        self.latency_ms = [[route.latency_ms for route in row] for row in routes]
        self.rates = [[route.ms_per_size for route in row] for row in routes]
        self._shortest_ms = [min(column) for column in zip(*work.costs_ms, strict=True)]

    def ready_ms(self, task: int, device: int, devices: Assignment, ends_ms: list[float]) -> float:
        """Return when all of a task's inputs would have reached a device."""
        ready_ms = 0.0
        for source, size in self.inputs[task]:
            at = devices[source]
            time_ms = ends_ms[source] + (
                self.latency_ms[at][device] + size * self.rates[at][device]
            )
            if time_ms > ready_ms:
                ready_ms = time_ms
        return ready_ms

    def run(
        self, order: Iterable[int], penalties: Penalties, given: Assignment | None = None
    ) -> ListSchedule | None:
        """Schedule the tasks in `order`, or return None if memory runs out.

        That cannot happen from a `given` assignment that fits.
        """
        work, count = self.work, len(self.work.tasks)
        devices, starts_ms, ends_ms = [0] * count, [0.0] * count, [0.0] * count
        held = work.held_bytes(given) if given else [0] * len(work.devices)
        slots = [IdleSlots(ms) for ms in self._shortest_ms]
        settled: dict[int, int] = {}
        for task in order:
            group, penalty, costs = work.groups[task], penalties[task], work.costs_ms[task]
            size, is_first = work.group_sizes[group], group not in settled
            if not is_first:
                options = [settled[group]]
            elif given and penalty is None:
                options, size = [given[task]], 0
            elif size:
                if given:
                    held[given[task]] -= size
                options = [d for d in work.options[task] if held[d] + size <= work.room[d]]
            else:
                options = work.options[task]
            best = (inf, -1, 0, 0.0)
            for device in options:
                ready_ms = self.ready_ms(task, device, devices, ends_ms)
                at, start_ms = slots[device].find(ready_ms, costs[device])
                score = start_ms + costs[device] + (penalty[device] if penalty else 0.0)
                if score < best[0]:
                    best = (score, device, at, start_ms)
            _, device, at, start_ms = best
            if device < 0:
                return None
            settled[group] = devices[task] = device
            held[device] += size * is_first
            starts_ms[task], ends_ms[task] = start_ms, start_ms + costs[device]
            slots[device].fill(at, start_ms, ends_ms[task])
        return ListSchedule(devices, starts_ms, ends_ms, max(ends_ms), self.is_reversed)

    def by_rank(self) -> list[int]:
        """Return the tasks by upward rank: their longest path to the end, at mean costs."""
        work, count = self.work, len(self.work.devices)
        pairs = max(count * (count - 1), 1)
        latency_ms, rate = (sum(map(sum, each)) / pairs for each in (self.latency_ms, self.rates))
        tasks = range(len(work.tasks))[:: -1 if self.is_reversed else 1]
        ranks = [0.0] * len(tasks)
        for task in reversed(tasks):
            costs = [work.costs_ms[task][device] for device in work.options[task]]
            ranks[task] += sum(costs) / len(costs)
            for source, size in self.inputs[task]:
                ranks[source] = max(ranks[source], ranks[task] + latency_ms + size * rate)
        # Rounding lets ranks that are equal on paper keep the order of the tasks.
        return sorted(tasks, key=lambda task: -float(f"{ranks[task]:.12g}"))

    def heft(self, given: Assignment | None = None) -> ListSchedule | None:
        """Schedule by HEFT. With `given`, a task takes only memory that later ones can spare."""
        return self.run(self.by_rank(), [()] * len(self.work.tasks), given)

    def schedule_fixed(self, given: Assignment, order: Iterable[int] | None = None) -> ListSchedule:
        """Return a schedule in which every task keeps its device."""
        schedule = self.run(self.by_rank() if order is None else order, [None] * len(given), given)
        assert schedule is not None
        return schedule


class IdleSlots:
    """A device's idle slots, in order of time.

    The last has no end, and any slot shorter than `shortest_ms` is dropped.
    """

    __slots__ = ("_longest_ms", "_marks_ms", "ends_ms", "shortest_ms", "starts_ms")

    def __init__(self, shortest_ms: float) -> None:
        self.starts_ms, self.ends_ms, self.shortest_ms = [0.0], [inf], shortest_ms
        # Where each stretch of gaps begins, and a length that none of its gaps is above.
        self._marks_ms, self._longest_ms = [0.0], [inf]

    def find(self, ready_ms: float, cost_ms: float) -> tuple[int, float]:
        """Return the first slot that can hold a task, and when the task would start there."""
        starts_ms, ends_ms = self.starts_ms, self.ends_ms
        at = nearest = bisect_left(ends_ms, ready_ms + cost_ms)
        while starts_ms[at] + cost_ms > ends_ms[at]:
            at = at + 1 if at < nearest + _NEAR else self._scan(at, cost_ms)
        return at, starts_ms[at] if starts_ms[at] > ready_ms else ready_ms

    def fill(self, at: int, start_ms: float, end_ms: float) -> None:
        """Mark a span of one slot as busy."""
        starts_ms, ends_ms, before_ms = self.starts_ms, self.ends_ms, self.starts_ms[at]
        if end_ms + self.shortest_ms <= ends_ms[at]:
            starts_ms[at] = end_ms
        else:
            del starts_ms[at], ends_ms[at]
        if before_ms + self.shortest_ms <= start_ms:
            starts_ms.insert(at, before_ms)
            ends_ms.insert(at, start_ms)

    def _scan(self, at: int, cost_ms: float) -> int:
        """Return the first slot from `at` on that is long enough.

        Slots only shrink, so a stretch whose longest was once too short is skipped.
        """
        starts_ms, ends_ms, marks_ms = self.starts_ms, self.ends_ms, self._marks_ms
        added = starts_ms[bisect_left(starts_ms, marks_ms[-1]) + _STRETCH :: _STRETCH]
        marks_ms += added
        longest_ms = self._longest_ms
        longest_ms += [inf] * len(added)
        for stretch in range(bisect_right(marks_ms, starts_ms[at]) - 1, len(marks_ms) - 1):
            if longest_ms[stretch] >= cost_ms:
                low, high = (bisect_left(starts_ms, ms) for ms in marks_ms[stretch : stretch + 2])
                for each in range(max(low, at), high):
                    if starts_ms[each] + cost_ms <= ends_ms[each]:
                        return each
                lengths_ms = map(sub, ends_ms[low:high], starts_ms[low:high])
                longest_ms[stretch] = max(lengths_ms, default=0.0)
        rest = range(max(bisect_left(starts_ms, marks_ms[-1]), at), len(starts_ms))
        return next(each for each in rest if starts_ms[each] + cost_ms <= ends_ms[each])
