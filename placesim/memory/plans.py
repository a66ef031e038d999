"""What a runtime's own allocator makes of a program: how full its memories are, and what fails."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """An allocation or a launch at which the runtime would stop. Bytes are those of one bank."""

    op: str
    memory: str | None = None
    error: str
    needed_bytes: int | None = None
    available_bytes: int | None = None
    message: str
    change: str | None = None
    """The smallest change that was found to get past it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Occupancy:
    """The bytes that one memory holds during each kernel of a program."""

    device: str
    level: str
    held_bytes: Sequence[int]
    capacity_bytes: int
    fits: bool
    per_core: bool = False


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """The memories that a target accounts for itself. Any other holds the sum of its buffers."""

    occupancy: tuple[Occupancy, ...] = ()
    failures: tuple[Failure, ...] = ()
