"""The records that go into the simulator and come out of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from placesim.ir.repeats import Repeat


class Buffer(NamedTuple):
    """Bytes in one memory. If no task writes it, it is there when its first reader starts."""

    name: str
    size_bytes: int
    memory: str
    kept: bool = False
    """It stays to the end, and unless a task writes it, is there from the start."""


class Task(NamedTuple):
    """Work of a known length on one device. It waits for the writers of what it reads."""

    name: str
    device: str
    duration_ms: float
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    launch_ms: float = 0.0
    """What its device waits just before it, even within a segment."""


@dataclass(frozen=True, slots=True)
class Link:
    """A one-way path between two devices, which copies one buffer at a time into `memory`."""

    latency_ms: float
    bytes_per_ms: float
    memory: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    """Tasks, with every writer listed before its readers, and the machine that runs them.

    A segment is a run of tasks that a device is handed at once. Starting one costs the device's
    `launch_ms`, and `switch_ms` too if it takes over from another device. In a serial problem a
    segment starts wherever the device changes. In a concurrent one it starts at a device's first
    task and at each task that waits for another device.
    """

    tasks: tuple[Task, ...]
    buffers: Mapping[str, Buffer] = field(default_factory=dict)
    """What takes room, or a link's time. Any other name only makes its readers wait."""
    concurrent: bool = False
    launch_ms: Mapping[str, float] = field(default_factory=dict)
    switch_ms: float = 0.0
    links: Mapping[tuple[str, str], Link] = field(default_factory=dict)
    """By source and target device. Devices without a link share their memory."""
    in_order: bool = False
    """Each device takes its tasks as they are listed, and waits rather than pass one over."""
    transit_ms: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """By buffer and reading device: the time of a copy that occupies nothing, in place of a link's.
    It takes no room either. Only for a problem that is `in_order`."""
    repeats: Sequence[Repeat] = ()
    """Stretches of tasks that run several times in a row. Only for a problem that `is_serial`."""

    @property
    def is_serial(self) -> bool:
        """Whether tasks run one after another, with nothing to copy between devices."""
        return not (self.concurrent or self.links or self.transit_ms)


class Slot(NamedTuple):
    """When a task ran. Its device spent the switch and the launch just before `start_ms`."""

    start_ms: float
    end_ms: float
    launch_ms: float = 0.0
    switch_ms: float = 0.0
    opens_segment: bool = False

    @property
    def overhead_ms(self) -> float:
        """The launch and the switch together."""
        return self.launch_ms + self.switch_ms


class Transfer(NamedTuple):
    """One copy of a buffer from one device to another."""

    buffer: str
    source: str
    target: str
    start_ms: float
    end_ms: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    """What happened when."""

    slots: tuple[Slot, ...]
    """One for each task, in the problem's order. A repeated task has that of its first run."""
    transfers: tuple[Transfer, ...]
    latency_ms: float
    critical_path: Sequence[int]
    """Tasks, by index, each of which held up the next, up to the one that ends last."""
