"""How long a search may go on.

A search counts its work in steps, and stops at a count that the time limit sets. So it gives the
same result on every run. The clock and Ctrl-C only stop it sooner.
"""

from __future__ import annotations

import time
from dataclasses import dataclass

# A step is about a microsecond of the machine in docs/performance.md, so one that is half as fast
# still gets through them all.
_STEPS_PER_S = 400_000
_CLOCK_SHARE = 0.9
DEFAULT_S = 10.0


@dataclass(slots=True)
class _Clock:
    deadline_s: float
    stopped_by: str | None = None


class Budget:
    """The steps and the time that a search has left."""

    def __init__(self, limit_s: float, whole: Budget | None = None) -> None:
        self.steps = limit_s * _STEPS_PER_S
        self._whole = whole
        self._clock: _Clock = (
            whole._clock if whole else _Clock(time.monotonic() + _CLOCK_SHARE * limit_s)
        )

    @property
    def stopped_by(self) -> str | None:
        """Return 'clock' or 'interrupt' if either has cut the search short, or else None."""
        return self._clock.stopped_by

    @property
    def seconds(self) -> float:
        """Return the time that is left until the deadline."""
        return max(self._clock.deadline_s - time.monotonic(), 0.0)

    def part(self, share: float) -> Budget:
        """Return a budget with a share of the remaining steps, which also spends from this one."""
        return Budget(share * self.steps / _STEPS_PER_S, self)

    def spend(self, steps: float = 0) -> bool:
        """Count some steps, and return whether the search may go on."""
        self.steps -= steps
        if self._whole:
            return self._whole.spend(steps) and self.steps > 0
        clock = self._clock
        if self.steps > 0 and not clock.stopped_by and time.monotonic() > clock.deadline_s:
            clock.stopped_by = "clock"
        return self.steps > 0 and not clock.stopped_by

    def interrupt(self, *_: object) -> None:
        """Stop the search, which keeps its best result. This can serve as a signal handler."""
        self._clock.stopped_by = "interrupt"
