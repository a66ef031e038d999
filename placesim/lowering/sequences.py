"""The kernels that run one fusion group, over numbered slots and without any names."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from placesim.lowering.counters import KernelCounters
from placesim.lowering.knobs import KernelConfig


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
    asked: KernelConfig[Any] = field(default_factory=KernelConfig)
    config: KernelConfig[Any] = field(default_factory=KernelConfig)
    """The config that gives these launches again, whatever the defaults are."""
    ignored: Sequence[str] = ()
    """The words of the asked config that mean nothing to these kernels."""

    def explain(self, launch: Launch, op: str) -> str:
        """Say how a launch of an op runs, or why it was inserted."""
        return ""


class SingleKernel(NamedTuple):
    """The signature of a group on a target that has no layouts or tilings to choose."""

    kind: str
    device: str
    counters: KernelCounters
    inputs: tuple[Storage, ...]
    outputs: tuple[Storage, ...]
    is_in_place: bool
    """Its outputs are the bytes of its first input, as those of a view or an update are."""
    tiles: int = 1
    copies: tuple[tuple[int, KernelCounters, str], ...] = ()
    """For each input that is first copied into another layout: its slot, the work, the layout."""

    def to_sequence(self) -> KernelSequence:
        """Return the kernel, after its copies."""
        count = len(self.inputs)
        results = tuple(range(count, count + len(self.outputs)))
        writes = () if self.is_in_place else results
        main = Launch(self.kind, self.device, self.counters, tuple(range(count)), writes)
        main.tiles = self.tiles
        copies = [
            Launch("copy", self.device, counters, (slot,), is_inserted=True, shared_as=layout)
            for slot, counters, layout in self.copies
        ]
        return _CopiesThenKernel(
            input_count=count,
            launches=(*copies, main),
            main=main,
            storage=self.inputs + self.outputs,
            roots=dict.fromkeys(results, 0) if self.is_in_place else {},
            results=results,
        )


class _CopiesThenKernel(KernelSequence):
    __slots__ = ()

    def explain(self, launch: Launch, op: str) -> str:
        return f"inserted: {op} works on {launch.shared_as}" if launch.is_inserted else ""
