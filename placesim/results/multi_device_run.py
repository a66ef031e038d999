"""The run of a task graph, or of a model whose ops are placed over the chips of a system."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from placesim.pipeline import Run

if TYPE_CHECKING:
    from placesim.hardware.system import System
    from placesim.memory.usage import MemoryUse
    from placesim.results.simulation import Load


@dataclass(frozen=True, kw_only=True)
class MultiDeviceRun(Run):
    """A run on devices of equal rank, which work at once."""

    loads: tuple[Load, ...]

    @property
    def fallback_pct(self) -> float | None:
        """None, as there is no target to fall back from."""
        return None


@dataclass(frozen=True, kw_only=True)
class SystemRun(MultiDeviceRun):
    """A run on a system, with the runs that its ops' costs are from."""

    system: System
    members: Mapping[str, Run]
    """By member, the run of the whole model on one such chip."""

    @property
    def busy_members(self) -> dict[str, Run]:
        """The runs of the members that have any op, the one with the most work first."""
        loads_ms, member_of = defaultdict[str, float](float), self.system.devices
        for load in (each for each in self.loads if each.op_count):
            loads_ms[member_of[load.device]] += load.load_ms
        return {name: self.members[name] for name in sorted(loads_ms, key=lambda n: -loads_ms[n])}

    @property
    def main_member(self) -> str:
        """The busiest member that has an accelerator, or else the busiest one."""
        return min(self.busy_members, key=self.is_host)

    @property
    def fullest(self) -> MemoryUse:
        """The memory of which the model takes the largest part."""
        return max(self.memory, key=lambda use: (use.peak_bytes or 0) / max(use.capacity_bytes, 1))

    @property
    def peak_bytes(self) -> int | None:
        """The most that the fullest chip holds."""
        return self.fullest.peak_bytes

    @property
    def fallback_pct(self) -> float:
        """The share of the ops' time that is on a CPU, in a system that has accelerators too."""
        if all(map(self.is_host, self.members)):
            return 0.0
        member_of, tasks = self.system.devices, self.estimate.timing.problem.tasks
        hosts = {device for device, member in member_of.items() if self.is_host(member)}
        host_ms = sum(task.duration_ms for task in tasks if task.device in hosts)
        return min(100 * host_ms / (sum(task.duration_ms for task in tasks) or 1.0), 100.0)

    def is_host(self, member: str) -> bool:
        """Return whether a member's chip has no accelerator."""
        runtime = self.members[member].profile.runtime
        return runtime.accelerator == runtime.fallback


def find_chip_run(run: Run) -> Run:
    """Return a run on one chip as it is, and of a run on a system that of its main member."""
    return run.members[run.main_member] if isinstance(run, SystemRun) else run
