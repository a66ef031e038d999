"""Costed tasks in, a schedule out. Knows no file format and no vendor."""

from placesim.schedule.check import violations
from placesim.schedule.problem import Buffer, Link, Problem, Schedule, Slot, Task, Transfer
from placesim.schedule.simulator import find_longest_chain_ms, run

__all__ = [
    "Buffer",
    "Link",
    "Problem",
    "Schedule",
    "Slot",
    "Task",
    "Transfer",
    "find_longest_chain_ms",
    "run",
    "violations",
]
