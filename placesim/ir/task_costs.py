"""A user's own costs, with which a graph needs no profile."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from placesim.errors import PlacesimError, unknown_name

MOST_DEVICES = 256
_MOST_MS = 1e15
_MOST_BYTES = 2**62


@dataclass(frozen=True, slots=True, kw_only=True)
class Processor:
    """A device that runs one task at a time."""

    name: str
    memory_bytes: int | None = None
    copies: bool = False
    """Under the rule 'producers', it spends time on what crosses its boundary."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskCost:
    """What one task takes."""

    cost_ms: Mapping[str, float]
    """By device. It runs nowhere else."""
    bytes: int = 0
    group: str | None = None
    """The tasks of a group share a device."""
    backward: bool = False
    """It is of a training graph's backward pass, which goes through a pipeline in reverse."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Edge:
    """`target` needs the result of `source`."""

    source: str
    target: str
    transfer_ms: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Costs:
    """The devices, and the costs of every op of a graph."""

    devices: tuple[Processor, ...]
    tasks: Mapping[str, TaskCost]
    edges: tuple[Edge, ...] = ()
    rule: Literal["edges", "producers"] = "edges"
    """'edges': an edge between two devices delays its target, and occupies neither.
    'producers': a device that `copies` pays once for each result that enters or leaves it."""

    def check(self, ops: Collection[str]) -> None:
        """Raise if the costs do not match the graph's ops, or contradict each other."""
        names = self._check_devices()
        if odd := self.tasks.keys() ^ set(ops):
            raise PlacesimError(f"'{min(odd)}' must be both an op and a task with costs")
        for name, task in self.tasks.items():
            if not task.cost_ms:
                raise PlacesimError(f"task '{name}' has a cost on no device, so it cannot run")
            for device, cost_ms in task.cost_ms.items():
                if device not in names:
                    raise PlacesimError(f"task '{name}': {unknown_name('device', device, names)}")
                _check(cost_ms, _MOST_MS, "the cost of task", name)
            _check(task.bytes, _MOST_BYTES, "the size of task", name)
        for edge in self.edges:
            for end in (edge.source, edge.target):
                if end not in self.tasks:
                    place = f"the edge from '{edge.source}' to '{edge.target}'"
                    raise PlacesimError(f"{place}: {unknown_name('task', end, self.tasks)}")
            _check(edge.transfer_ms, _MOST_MS, "the time of an edge from", edge.source)

    def _check_devices(self) -> dict[str, None]:
        if not 1 <= len(self.devices) <= MOST_DEVICES:
            raise PlacesimError(
                f"it has {len(self.devices):,} devices, and needs from 1 to {MOST_DEVICES}"
            )
        names: dict[str, None] = {}
        for device in self.devices:
            if device.name in names:
                raise PlacesimError(f"two devices are named '{device.name}'")
            _check(device.memory_bytes or 0, _MOST_BYTES, "the memory of", device.name)
            names[device.name] = None
        return names


def _check(value: float, most: float, what: str, name: str) -> None:
    if not 0 <= value <= most:
        raise PlacesimError(f"{what} '{name}' must be from 0 to {most:.0e}, not {value}")
