"""The times at which a device is idle, while a schedule is filled in."""

from bisect import bisect_left, bisect_right
from math import inf
from operator import sub

_NEAR = 8
_STRETCH = 48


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
