"""The protocol that a device family implements, and the records that pass through it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from placesim.graph import Choice, Graph, Op, Tensor
from placesim.hardware import Profile
from placesim.schedule import Buffer


@dataclass(frozen=True, slots=True)
class Why:
    """Why an op is not on a device, and what a user can do about it."""

    reason: str
    rewrite: str | None = None


@dataclass(frozen=True, slots=True)
class Work:
    """All that a kernel's time depends on. Equal work on one device is costed once."""

    matrix_flops: int = 0
    vector_flops: int = 0
    weight_bytes: int = 0
    """Constants fetched from the device's main memory."""
    activation_bytes: int = 0
    """Everything else that is read from it or written to it."""
    launches: int = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Kernel:
    """What a device really runs."""

    name: str
    kind: str
    device: str
    ops: tuple[str, ...]
    """The ops that it runs, the main one first. Several if fused, none if inserted."""
    work: Work
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    tiles: int = 1
    reason: str = ""
    """Why an inserted kernel is there."""


@dataclass(frozen=True, slots=True)
class Lowered:
    """A graph as kernels, writers before readers, and the buffers that they name."""

    kernels: tuple[Kernel, ...]
    buffers: Mapping[str, Buffer]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Terms:
    """The named parts of a kernel's time."""

    overlapping_ms: Mapping[str, float]
    """These run at once, so the longest counts."""
    serial_ms: Mapping[str, float] = field(default_factory=dict)

    @property
    def duration_ms(self) -> float:
        """The kernel's time."""
        return max(self.overlapping_ms.values(), default=0.0) + sum(self.serial_ms.values())

    @property
    def bound(self) -> str | None:
        """The largest term, or None for a kernel that takes no time."""
        terms = {**self.overlapping_ms, **self.serial_ms}
        return max(terms, key=terms.__getitem__) if self.duration_ms else None


class Family(Protocol):
    """A kind of chip and its vendor's runtime, set up from one profile."""

    profile: Profile

    def usable_devices(self, compute_units: str | None) -> tuple[str, ...]:
        """The devices that a runtime setting allows, best first. None is the default setting."""

    def convert(self, graph: Graph) -> Graph:
        """What the vendor's converter makes of a graph that `needs_conversion`."""

    def weight_bytes(self, tensor: Tensor, device: str) -> int:
        """The room that a weight takes in a device's own layout."""

    def refusal(self, op: Op, device: str) -> Why | None:
        """Why the profile's rules keep an op off a device, or None if they do not."""

    def recorded_refusal(self, op: Op, device: str) -> Why:
        """The best account of why a file says that a device does not support an op."""

    def vendor_placement(self, graph: Graph, candidates: Sequence[Sequence[str]]) -> list[str]:
        """The device that the vendor's runtime would pick for each op, of its candidates."""

    def not_chosen(self, graph: Graph, devices: Sequence[str], run: range, device: str) -> Why:
        """Why the runtime passed over `device` for a run of ops that it supports."""

    def lower(self, graph: Graph, choices: Mapping[str, Choice]) -> Lowered:
        """The kernels that run the graph, given a choice for every op."""

    def terms(self, device: str, work: Work) -> Terms:
        """The time that some work takes."""
