"""The kernels that run one fusion group, over numbered slots and without any names."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from placesim.hardware import Profile
from placesim.lowering.counters import KernelCounters
from placesim.lowering.knobs import NO_CONFIG, KernelConfig
from placesim.passes.fusion import FusionGroup


class Storage(NamedTuple):
    """The room that a tensor takes, and the name of the memory that holds it."""

    size_bytes: int
    memory: str


@dataclass(slots=True, eq=False)
class Launch:
    """One kernel of a sequence. A target's subclass adds what its allocator and reports need."""

    kernel: str
    device: str
    counters: KernelCounters
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    """The slots that it fills. A view or an update in place fills none."""
    is_inserted: bool = False
    """It converts a tensor between two ops, and belongs to neither."""
    gap_ms: float = 0.0
    """The wait before it, which no profiler counts as the kernel's."""
    tiles: int = 1
    shared_as: Hashable = None
    """If set, the conversion runs once for each tensor, and later readers use that copy."""


@dataclass(slots=True, eq=False, kw_only=True)
class KernelSequence:
    """The launches of one group for one config and one layout of its inputs.

    The first slots are the group's inputs. Groups that are alike share one sequence.
    """

    input_count: int
    launches: Sequence[Launch] = ()
    main: Launch | None = None
    """The launch that does the ops' own work. A view has one that costs nothing."""
    storage: Sequence[Storage] = ()
    """The room of each slot."""
    roots: dict[int, int] = field(default_factory=dict)
    """For a slot that is a view, the slot that owns its bytes."""
    results: tuple[int, ...] = ()
    """The slot of each of the group's outputs."""
    layouts: tuple[Hashable, ...] = ()
    """The layout in which each output is left, if later sequences depend on it."""
    asked: KernelConfig[Any] = NO_CONFIG
    config: KernelConfig[Any] = NO_CONFIG
    """The config that gives these launches again, whatever the defaults are."""
    ignored: Sequence[str] = ()
    """The words of the asked config that mean nothing to these kernels."""

    def explain(self, launch: Launch, op: str) -> str:
        """Say how a launch of an op runs, or why it was inserted."""
        return ""


Copies = Sequence[tuple[int, KernelCounters, str]]
"""For each input that is first copied into another layout: its slot, the work and the layout."""


class SingleKernel(KernelSequence):
    """One kernel after any copies of its inputs. It has no config, so it is its own signature.

    `storage` is that of the group's inputs and then its outputs. The outputs of a view or an update
    are the bytes of its first input.
    """

    __slots__ = ()

    def __init__(
        self,
        group: FusionGroup,
        counters: KernelCounters,
        storage: Sequence[Storage],
        tiles: int = 1,
        copies: Copies = (),
    ) -> None:
        kind, device = group.head.kind, group.device
        reads, self.results = number_slots(len(group.inputs), len(group.outputs))
        is_in_place = reads and (group.is_view or kind == "update")
        writes = () if is_in_place else self.results
        self.main = Launch(kind, device, counters, reads, writes, False, 0.0, tiles)
        self.launches = [self.main]
        for slot, work, layout in copies:
            copy = Launch("copy", device, work, (slot,), is_inserted=True, shared_as=layout)
            self.launches.insert(-1, copy)
        self.input_count, self.storage = len(reads), storage
        self.roots = dict.fromkeys(self.results, 0) if is_in_place else {}
        self.layouts = self.ignored = ()
        self.asked = self.config = NO_CONFIG

    @classmethod
    def of(
        cls, group: FusionGroup, profile: Profile, counters: KernelCounters, copies: Copies = ()
    ) -> SingleKernel:
        """Return the kernel of a group whose tensors are all in its device's main memory."""
        memory = profile.devices[group.device].memory
        storage = [Storage(each.stored_bytes, memory) for each in (*group.inputs, *group.outputs)]
        return cls(group, counters, storage, 1, copies)

    def explain(self, launch: Launch, op: str) -> str:
        """Say which layout a copy is for."""
        return f"inserted: {op} works on {launch.shared_as}" if launch.is_inserted else ""


@cache
def number_slots(inputs: int, outputs: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the slots of the inputs and of the outputs, in a sequence that has no others."""
    return tuple(range(inputs)), tuple(range(inputs, inputs + outputs))
