"""The protocol that a device family implements, and the records that pass through it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, NamedTuple, Protocol, runtime_checkable

from placesim.hardware import Profile
from placesim.ir import Choice, Graph, Op, Tensor
from placesim.ir.kernel_catalog import Catalog
from placesim.schedule import Buffer, Link


@dataclass(frozen=True, slots=True)
class Reason:
    """Why an op is not on a device, and what a user can do about it."""

    reason: str
    rewrite: str | None = None


@dataclass(frozen=True, slots=True)
class KernelCounters:
    """All that a kernel's time depends on. Equal work on one device is costed once."""

    matrix_flops: int = 0
    vector_flops: int = 0
    weight_bytes: int = 0
    """Constants fetched from the device's main memory."""
    activation_bytes: int = 0
    """Everything else that is read from it or written to it."""
    launches: int = 1
    _: KW_ONLY
    cost_class: str = "unknown"
    """Whose fitted factors apply: a kind of op, or a variant of one."""
    dtype: str = ""
    padding_flops: int = 0
    """What the matrix units spend on partly filled blocks."""
    refetched_bytes: int = 0
    """Traffic beyond one pass over each operand."""
    crosses_bus: ClassVar[bool] = False
    """It is a copy between a card and its host."""

    @property
    def flops(self) -> int:
        """The arithmetic that tells its size."""
        return self.matrix_flops or self.vector_flops

    @property
    def bytes(self) -> int:
        """The traffic of one pass."""
        return self.weight_bytes + self.activation_bytes


class Kernel(NamedTuple):
    """What a device really runs."""

    name: str
    kind: str
    device: str
    ops: tuple[str, ...]
    """The ops that it runs, the main one first. Several if fused, none if inserted."""
    work: KernelCounters
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    tiles: int = 1
    reason: str = ""
    """Why an inserted kernel is there, or how a main one runs."""
    launch_ms: float = 0.0
    """The gap before it, which no profiler counts as the kernel's."""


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
    """How full a memory is, by the family's own allocator."""

    device: str
    level: str
    held_bytes: Mapping[str, int]
    """During each kernel, by its name."""
    capacity_bytes: int
    fits: bool
    per_core: bool = False


@dataclass(frozen=True, slots=True)
class KernelProgram:
    """A graph as kernels, writers before readers, and the buffers that they name."""

    kernels: tuple[Kernel, ...]
    buffers: Mapping[str, Buffer]
    notes: tuple[str, ...] = ()
    _: KW_ONLY
    warnings: tuple[str, ...] = ()
    memory: tuple[Occupancy, ...] = ()
    """The memories that the family accounts for itself. Any other has the sum of its buffers."""
    failures: tuple[Failure, ...] = ()


@dataclass(frozen=True, slots=True)
class Terms:
    """The named parts of a kernel's time at the profile's rates, in milliseconds."""

    lanes: tuple[Mapping[str, float], ...]
    """The terms of one lane add up. Lanes run at once, so the longest counts."""
    serial: Mapping[str, float] = field(default_factory=dict)
    limit_ms: float = 0.0
    """The physical limit: no kernel that does this work is faster."""

    def timed(self, factors: Mapping[str, float], floor: float = 0) -> tuple[float, str | None]:
        """The time with each term times its factor, and the largest term that counts in it.

        The lanes take at least `floor` times the limit.
        """
        longest: dict[str, float] = {}
        longest_ms = -1.0
        for lane in self.lanes:
            scaled = {name: ms * factors.get(name, 1.0) for name, ms in lane.items()}
            if (lane_ms := sum(scaled.values())) > longest_ms:
                longest, longest_ms = scaled, lane_ms
        serial = {name: ms * factors.get(name, 1.0) for name, ms in self.serial.items()}
        duration_ms = max(longest_ms, self.limit_ms * floor) + sum(serial.values())
        counted = longest | serial
        return duration_ms, max(counted, key=counted.__getitem__) if duration_ms else None


class Target(Protocol):
    """A kind of chip and its vendor's runtime, set up from one profile."""

    profile: Profile

    def usable_devices(self, compute_units: str | None) -> tuple[str, ...]:
        """The devices that a runtime setting allows, best first. None is the default setting."""

    def convert(self, graph: Graph) -> Graph:
        """What the vendor's converter makes of a graph."""

    def weight_bytes(self, tensor: Tensor, device: str) -> int:
        """The room that a weight takes in a device's own layout."""

    def refusal(self, op: Op, device: str) -> Reason | None:
        """Why the profile's rules keep an op off a device, or None if they do not."""

    def recorded_refusal(self, op: Op, device: str) -> Reason:
        """The best account of why a file says that a device does not support an op."""

    def vendor_placement(self, graph: Graph, candidates: Sequence[Sequence[str]]) -> list[str]:
        """The device that the vendor's runtime would pick for each op, of its candidates."""

    def not_chosen(self, graph: Graph, devices: Sequence[str], run: range, device: str) -> Reason:
        """Why the runtime passed over `device` for a run of ops that it supports."""

    def lower(self, graph: Graph, choices: Mapping[str, Choice]) -> KernelProgram:
        """The kernels that run the graph, given a choice for every op."""

    def terms(self, device: str, work: KernelCounters) -> Terms:
        """The time that some work takes, before any fitted factors."""


@runtime_checkable
class Precompiled(Protocol):
    """A family whose runtime looks its kernels up in tables, of which a user may have copies."""

    def with_kernels(self, catalog: Catalog, warnings: Sequence[str]) -> Target:
        """The same chip, on which these tables decide. `warnings` come from reading them."""


@runtime_checkable
class Hosted(Protocol):
    """A family of cards, which insert their own copies to and from the host."""

    def bus(self, to_host: bool) -> Link:
        """What such a copy takes at the least."""
